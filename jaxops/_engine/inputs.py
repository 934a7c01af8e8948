"""A batch on its way to a device. Its arrays lie side by side in one, which is one transfer."""

import itertools
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np

from jaxops._engine.ladder import Size
from jaxops._engine.queue import Part
from jaxops._layers.batch import Batch

Array = TypeVar("Array", np.ndarray, jax.Array)


class Inputs(NamedTuple, Generic[Array]):
    """In each row the texts lie end to end, and zeros follow them."""

    # `[rows, length]`. Segments number a row's texts from 1, and positions restart in each.
    ids: Array
    type_ids: Array
    segments: Array
    positions: Array
    # `[rows, texts + 1]` and `[rows, texts]`. A text that is absent is empty.
    offsets: Array
    prompt_lengths: Array

    @property
    def batch(self: "Inputs[jax.Array]") -> Batch:
        return Batch.end_to_end(*self[:5])


def shape_of(size: Size) -> tuple[int, int]:
    return size.rows, 4 * size.length + 2 * size.texts + 1


def split(joined: Array, size: Size) -> Inputs[Array]:
    edges = itertools.accumulate((*[size.length] * 4, size.texts + 1, size.texts), initial=0)
    return Inputs(*(joined[..., start:stop] for start, stop in itertools.pairwise(edges)))


def write(joined: np.ndarray, size: Size, parts: Sequence[Part]) -> None:
    joined.fill(0)
    for row, of_row in itertools.groupby(parts, lambda part: part.row):
        ids, type_ids, segments, positions, offsets, prompt_lengths = split(joined[row], size)
        count = end = 0
        for part in of_row:
            entry, tokens, first = part.entry, part.tokens, count
            ends = entry.offsets[part.start + 1 : part.stop + 1] + (end - tokens.start)
            columns, count, end = slice(end, ends[-1]), count + ends.size, ends[-1]
            ids[columns] = entry.texts.ids.tokens[tokens]
            type_ids[columns] = entry.texts.types.tokens[tokens] if entry.texts.types else 0
            offsets[first + 1 : count + 1] = ends
            prompt_lengths[first:count] = entry.texts.prompt_length
        offsets[count + 1 :] = end
        lengths = offsets[1 : count + 1] - offsets[:count]
        segments[:end] = np.arange(1, count + 1, dtype=np.int32).repeat(lengths)
        positions[:end] = np.arange(end, dtype=np.int32) - offsets[:count].repeat(lengths)
