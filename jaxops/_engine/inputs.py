"""A batch on its way to a device, as one array of ids, token types, offsets and prompt lengths."""

import dataclasses
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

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
    # As in `Computation`, and in `Batch`.
    limits_keys: bool | None = None
    encoded: jax.Array | None = None

    @property
    def batch(self) -> Batch:
        batch = dataclasses.replace(Batch.end_to_end(*self[:5]), encoded=self.encoded)
        return batch.attending_to_first(self.prompt_lengths) if self.limits_keys else batch


def shape_of(size: Size) -> tuple[int, int]:
    return size.rows, 2 * size.length + 2 * size.texts + 1


def split(joined: Any, size: Size) -> list[Any]:
    """The ids, the token types, the offsets and the prompt lengths."""
    edges = itertools.accumulate([0, size.length, size.length, size.texts + 1, size.texts])
    return [joined[:, start:stop] for start, stop in itertools.pairwise(edges)]


def write(joined: np.ndarray, size: Size, parts: Sequence[Part]) -> None:
    """Tokens go by memoryview, since NumPy would give up the GIL for each copy."""
    width, first_prompt = size.length, 2 * size.length + size.texts + 1
    joined[:, 2 * width :] = 0
    for row, own in itertools.groupby(parts, operator.attrgetter("row")):
        target, end, text = joined[row], 0, 2 * width + 1
        view = target.data
        for part in own:
            (ids, types, prompts), tokens = part.entry.texts, part.tokens
            start, end, count = end, end + tokens.stop - tokens.start, part.stop - part.start
            view[start:end] = ids.tokens.data[tokens]
            zeros = memoryview(bytes(4 * (end - start))).cast("i")
            view[width + start : width + end] = types.tokens.data[tokens] if types else zeros
            if count == 1:
                view[text] = end
            else:
                ends = part.entry.offsets[part.start + 1 : part.stop + 1]
                target[text : text + count] = ends + (start - tokens.start)
            if prompts is not None:
                target[size.texts + text :][:count] = prompts[part.start : part.stop]
            text += count
        target[text:first_prompt] = end


def read(joined: jax.Array, size: Size) -> Inputs:
    """On the device. Each token finds its text by a binary search of the offsets."""
    ids, type_ids, offsets, prompt_lengths = split(joined, size)
    ends, columns = offsets[:, 1:], jnp.arange(size.length, dtype=jnp.int32)
    texts = jax.vmap(lambda row: row.searchsorted(columns, "right", method="scan_unrolled"))(ends)
    positions = columns[None] - jnp.take_along_axis(offsets, texts, axis=1, mode="clip")
    ids, type_ids, segments, positions = (
        jnp.where(texts < size.texts, x, 0) for x in (ids, type_ids, texts + 1, positions)
    )
    inputs = Inputs(ids, type_ids, segments, positions, offsets, prompt_lengths)
    # Or XLA would repeat the search in each kernel that reads them.
    return jax.lax.optimization_barrier(inputs)
