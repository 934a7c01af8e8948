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


def run(arguments: tuple[str, ...], cache: str) -> None:
    settings = {"XDG_CACHE_HOME": cache, "HF_HOME": HF_HOME, "PYTHONDONTWRITEBYTECODE": ""}
    command = sys.executable, "-P", *arguments
    subprocess.run(command, env=os.environ | settings, check=True, capture_output=True)


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["First answer, in s", "jaxops, cold", "jaxops, cached", "sentence-transformers"]
    if not wanted("MiniLM-L6"):
        return
    with tempfile.TemporaryDirectory() as spare, tempfile.TemporaryDirectory() as cache:
        for arguments in OURS, THEIRS:
            run(arguments, spare)  # Which writes any bytecode that the installer left out.

        def seconds(arguments: tuple[str, ...]) -> str:
            start = time.perf_counter()
            run(arguments, cache)
            return f"{time.perf_counter() - start:.1f}"

        yield ["MiniLM-L6", *map(seconds, (OURS, OURS, THEIRS))]
