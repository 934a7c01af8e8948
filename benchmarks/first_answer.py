"""Seconds from starting Python to MiniLM's first embedding."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

from feeding import MINILM
from huggingface_hub.constants import HF_HOME

OURS = "-m", "jaxops", "embed", MINILM, "--text", "It rained."
THEIRS = (
    "-c",
    f"import sentence_transformers as s; s.SentenceTransformer({MINILM!r}).encode('It rained.')",
)


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["First answer, in s", "jaxops, cold", "jaxops, cached", "sentence-transformers"]
    if not wanted("MiniLM-L6"):
        return
    with tempfile.TemporaryDirectory() as cache:

        def seconds(arguments: tuple[str, ...]) -> str:
            start, environment = time.perf_counter(), os.environ | {"XDG_CACHE_HOME": cache}
            environment["HF_HOME"] = HF_HOME
            command = sys.executable, "-P", *arguments
            subprocess.run(command, env=environment, check=True, capture_output=True)
            return f"{time.perf_counter() - start:.1f}"

        yield ["MiniLM-L6", *map(seconds, (OURS, OURS, THEIRS))]
