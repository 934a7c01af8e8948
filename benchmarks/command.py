"""`jaxops embed` from Parquet to `.npy` once its model is loaded, beside `encode`."""

import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import corpora
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from feeding import MINILM, checkpoint, warmed_up
from timing import ON_GPU, check_agreement, compared

from jaxops.cli.commands import embed, parse
from jaxops.cli.jobs.running import run_job
from jaxops.text import Embedder


def command(embedder: Embedder, texts: list[str]) -> tuple[float, np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "texts.parquet"), Path(folder, "vectors.npy")
        pq.write_table(pa.table({"id": range(len(texts)), "text": texts}), source)
        options = parse(["embed", "unused", str(source), "-o", str(target), "--no-progress"])
        start = time.perf_counter()
        run_job(embed.JOB, options, embedder)
        return 1e3 * (time.perf_counter() - start), np.load(target)


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["Parquet to .npy, in ms", "Texts", "jaxops embed", "encode", "Command/encode"]
    warnings.filterwarnings("ignore", ".* cut to max_length")
    for work, read in ("sentences", corpora.brown), ("articles", corpora.reuters):
        if not ON_GPU or not wanted(f"MiniLM-L6 {work}"):
            continue
        texts, (first, second) = read(), (warmed_up(checkpoint("MiniLM-L6", MINILM)) for _ in "ab")
        command(first, corpora.sentences()[0])  # The command's start includes its imports.
        taken, written = command(first, texts)
        start = time.perf_counter()
        vectors = second.encode(texts)
        encoding = 1e3 * (time.perf_counter() - start)
        check_agreement(written, vectors)
        yield compared("MiniLM-L6", f"{len(texts):,} {work}", taken, encoding)
