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
    return Inputs(*(joined[:, start:stop] for start, stop in itertools.pairwise(edges)))


def write(joined: np.ndarray, size: Size, rows: Sequence[Sequence[Part]]) -> None:
    joined.fill(0)
    inputs = split(joined, size)
    for row, parts in enumerate(rows):
        text = column = 0
        for entry, start, stop in parts:
            texts, first = entry.texts, entry.offsets[start]
            ends = entry.offsets[start + 1 : stop + 1] + (column - first)
            source, target = slice(first, entry.offsets[stop]), (row, slice(column, ends[-1]))
            inputs.ids[target] = texts.ids.tokens[source]
            if texts.types is not None:
                inputs.type_ids[target] = texts.types.tokens[source]
            if texts.prompt_length:
                inputs.prompt_lengths[row, text : text + stop - start] = texts.prompt_length
            inputs.offsets[row, text + 1 : text + 1 + stop - start] = ends
            text, column = text + stop - start, ends[-1]
        inputs.offsets[row, text + 1 :] = column
        starts = inputs.offsets[row, :text]
        lengths = inputs.offsets[row, 1 : text + 1] - starts
        inputs.segments[row, :column] = np.arange(1, text + 1, dtype=np.int32).repeat(lengths)
        inputs.positions[row, :column] = np.arange(column, dtype=np.int32) - starts.repeat(lengths)
