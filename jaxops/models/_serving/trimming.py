"""Shapes that fit a batch closely, for a CPU, on which padding costs as much as tokens do."""

import collections
from collections.abc import Callable, Iterator

from jaxops._engine.ladder import Batch, Shape
from jaxops.models._packing import Layout

# Compiling takes about as long as this many tokens would in a model of width 1. Both times grow
# with the depth, and a token's with the square of the width.
_COMPILE_COST = 2**32
# In a row of this length, attention costs about as much as all the rest.
_ATTENTION_LENGTH = 1024
# Each keeps a program in memory.
_MOST_SHAPES = 32


class Trimmer:
    """A closer shape is taken once the work that it would have saved has cost a compilation.

    So a short job compiles nothing more, and a long one loses at most that much for each shape.
    """

    def __init__(self, texts_in_row: Callable[[int], int], hidden_size: int) -> None:
        self._texts_in_row = texts_in_row
        self._price = _COMPILE_COST / hidden_size**2
        self._savings: dict[Shape, float] = collections.defaultdict(float)
        self._taken: set[Shape] = set()

    def for_one(self, length: int, given: Shape) -> Shape:
        closer = Shape(1, next(_lengths(length, given.length)))
        return closer if self._pays(closer, given) else given

    def trimmed(self, batch: Batch) -> Batch:
        lengths, batches = batch.layout.lengths, []
        for length in _lengths(int(lengths.max()), batch.shape.length):
            layout = Layout.first_fit(lengths, length, self._texts_in_row(length))
            batches.append(Batch(Shape(layout.row_count, length), batch.texts, layout))
        closest = min(batches, key=lambda other: _cost(other.shape))
        return closest if self._pays(closest.shape, batch.shape) else batch

    def _pays(self, closer: Shape, given: Shape) -> bool:
        self._savings[closer] += _cost(given) - _cost(closer)
        if self._savings[closer] >= self._price and len(self._taken) < _MOST_SHAPES:
            self._taken.add(closer)
        return closer in self._taken


def _cost(shape: Shape) -> float:
    """In tokens."""
    return shape.tokens * (1 + shape.length / _ATTENTION_LENGTH)


def _lengths(least: int, most: int) -> Iterator[int]:
    """Multiples of 8, at most sixteen from one power of two to the next, and then `most`."""
    while True:
        step = max(8, 2 ** (least.bit_length() - 5))
        length = -(-least // step) * step
        if length >= most:
            break
        yield length
        least = length + 1
    yield most
