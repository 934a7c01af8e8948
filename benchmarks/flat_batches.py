"""The same texts in one long row and in rows of 512, from the ids to a vector for each."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from encoders import bound, in_turns, random_model
from timing import ON_GPU, check_agreement, compared

from jaxops._layers import pooling
from jaxops._layers.batch import Batch

ROWS = [("MiniLM-L6", 16384), ("MiniLM-L6", 65536), ("BERT-base", 16384), ("BERT-base", 65536)]
ROWS += [("DeBERTa-v3-base", 16384), ("ModernBERT-base", 16384)]
# These fill a row of 512 exactly, so neither side has any padding.
LENGTHS = 200, 130, 75, 50, 33, 24


def embed(model: Any, *arrays: jax.Array) -> jax.Array:
    batch = Batch.end_to_end(*arrays)
    return jax.lax.collapse(pooling.mean(model._apply(batch), batch), 0, 2)


def compiled(name: str, tokens: int, length: int) -> Callable[[], jax.Array]:
    lengths = np.tile(LENGTHS, length // 512)
    offsets = np.concatenate([[0], lengths.cumsum()])
    segments = np.repeat(np.arange(1, lengths.size + 1), lengths)
    of_row = 0 * segments, segments, np.arange(length) - offsets[segments - 1], offsets
    ids = np.random.default_rng(0).integers(1, 30_000, (tokens // length, length))
    arrays = ids, *(np.tile(x, (len(ids), 1)) for x in of_row)
    return bound(embed, random_model(name).for_inference(), *jax.device_put(arrays))


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["Mean-pooled encoder, wall time", "Tokens", "One row", "Rows of 512", "One row/rows"]
    rows = [row for row in ROWS if ON_GPU and wanted(f"{row[0]} {row[1]}")]
    for name, _ in rows:
        random_model(name)
    with ThreadPoolExecutor() as pool:
        ready = [[pool.submit(compiled, *row, length) for length in (row[1], 512)] for row in rows]
    for (name, tokens), futures in zip(rows, ready, strict=True):
        sides = [future.result() for future in futures]
        check_agreement(*(side() for side in sides))
        times = in_turns(*((side, jax.block_until_ready) for side in sides), calls=10)
        yield compared(name, f"{tokens:,}", *times)
