"""The memory and the time that a large embedder takes, from starting Python to its first batch."""

import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np

from jaxops.text import Embedder

ROWS, LENGTH = 32, 512


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    memory = ["Weights, in GB", "Host's peak when loaded", "Host's peak", "Device's peak"]
    yield ["A large embedder", "Batch", *memory, "Loaded after, in s", "First answer"]
    from encoders import random_model
    from feeding import MINILM, checkpoint
    from timing import ON_GPU

    name, rows, length = ("Qwen3-8B", ROWS, LENGTH) if ON_GPU else ("Qwen3-0.6B", 1, 32)
    if wanted(name):
        folder = checkpoint(name, MINILM)
        random_model.cache_clear()
        # A process of its own, whose peaks are the model's alone.
        command = sys.executable, __file__, folder, str(rows), str(length), str(time.time())
        figures = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        yield [name, f"{rows}x{length}", *figures.split()]


def host_peak() -> int:
    """In bytes. Linux's `ru_maxrss` would start from the parent's."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(folder: str, rows: int, length: int, start: float) -> None:
    embedder = Embedder(folder, dtype="bfloat16", devices=jax.local_devices()[:1])
    loaded, when_loaded = time.time() - start, host_peak()
    vectors = embedder.encode(["word " * (length - 2)] * rows)
    answered = time.time() - start
    if not np.isfinite(vectors).all():
        raise AssertionError("The embeddings are not finite.")
    weights = sum(leaf.nbytes for leaf in jax.tree.leaves(embedder.model))
    device = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    sizes = (
        f"{size / 1e9:.2f}" if size else "-" for size in (weights, when_loaded, host_peak(), device)
    )
    print(*sizes, f"{loaded:.1f}", f"{answered:.1f}")


if __name__ == "__main__":
    measure(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
