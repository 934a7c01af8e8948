"""A batch on its way to a device, as one array of ids, token types, offsets and prompt lengths."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._engine.ladder import Size
from jaxops._engine.queue import Part
from jaxops._layers.batch import Batch


class Inputs(NamedTuple):
    """In each row the texts lie end to end, and zeros follow them."""

    # `[rows, length]`. Segments number a row's texts from 1, and positions restart in each.
    ids: jax.Array
    type_ids: jax.Array
    segments: jax.Array
    positions: jax.Array
    # `[rows, texts + 1]` and `[rows, texts]`. A text that is absent is empty.
    offsets: jax.Array
    prompt_lengths: jax.Array

    @property
    def batch(self) -> Batch:
        return Batch.end_to_end(*self[:5])


def shape_of(size: Size) -> tuple[int, int]:
    return size.rows, 2 * size.length + 2 * size.texts


def write(joined: np.ndarray, size: Size, parts: Sequence[Part]) -> None:
    """Tokens go by memoryview, since NumPy would give up the GIL for each copy."""
    row, end, text, width = -1, 0, 0, size.length
    joined[:, 2 * width :] = 0
    for part in parts:
        if part.row != row:
            row, end, text = part.row, 0, 2 * width
        (ids, types, prompts), tokens, target = part.entry.texts, part.tokens, joined[row]
        ends = part.entry.offsets[part.start + 1 : part.stop + 1] + (end - tokens.start)
        start, end = end, end + tokens.stop - tokens.start
        target.data[start:end] = ids.tokens.data[tokens]
        zeros = memoryview(bytes(4 * (end - start))).cast("i")
        target.data[width + start : width + end] = types.tokens.data[tokens] if types else zeros
        target[text : text + ends.size] = ends
        if prompts is not None:
            target[size.texts + text :][: ends.size] = prompts[part.start : part.stop]
        text += ends.size


def read(joined: jax.Array, size: Size) -> Inputs:
    """On the device. Each token finds its text by a binary search of the offsets."""
    edges = np.cumsum([size.length, size.length, size.texts])
    ids, type_ids, ends, prompt_lengths = jnp.split(joined, edges, axis=1)
    # The host leaves the end of an absent text at 0.
    ends = jnp.where(ends > 0, ends, ends.max(1, keepdims=True))
    offsets, columns = jnp.pad(ends, ((0, 0), (1, 0))), jnp.arange(size.length, dtype=jnp.int32)
    texts = jax.vmap(lambda row: row.searchsorted(columns, "right", method="scan_unrolled"))(ends)
    positions = columns[None] - jnp.take_along_axis(offsets, texts, axis=1, mode="clip")
    ids, type_ids, segments, positions = (
        jnp.where(texts < size.texts, x, 0) for x in (ids, type_ids, texts + 1, positions)
    )
    inputs = Inputs(ids, type_ids, segments, positions, offsets, prompt_lengths)
    # Or XLA would repeat the search in each kernel that reads them.
    return jax.lax.optimization_barrier(inputs)
