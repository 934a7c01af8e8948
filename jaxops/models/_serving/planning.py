"""Which texts go into which batch, and in what shape."""

import dataclasses
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops.core.arguments import is_count
from jaxops.models._serving.packing import Layout

# A longer row costs more for each token, so it takes only the texts that need it.
ORDINARY_ROW = 512
_SMALL_SHAPES = ((1, 32), (1, 128), (8, 128), (2, 512))
_LARGE_SHAPES = ((1, 128), (2, 512), (8, 512), (32, 512))


class Shape(NamedTuple):
    rows: int
    length: int

    @property
    def tokens(self) -> int:
        return self.rows * self.length


@dataclasses.dataclass(frozen=True)
class Batch:
    shape: Shape
    texts: np.ndarray
    layout: Layout


def default_shapes(*, are_results_large: bool = False) -> list[tuple[int, int]]:
    is_small = are_results_large or jax.default_backend() == "cpu"
    return list(_SMALL_SHAPES if is_small else _LARGE_SHAPES)


def read_shapes(shapes: Any, longest_text: int | None) -> list[Shape]:
    """The shapes that the model can run, from the fewest tokens to the most."""

    def is_shape(pair: Any) -> bool:
        return np.shape(pair) == (2,) and all(map(is_count, pair))

    pairs = list(shapes) if isinstance(shapes, Iterable) else []
    if not pairs or not all(map(is_shape, pairs)):
        raise ValueError(
            "Predictor: shapes must be a list of (rows, length) pairs of positive integers, "
            f"such as [(1, 128), (32, 512)], but got {shapes!r}."
        )
    distinct = {
        Shape(int(rows), int(min(length, longest_text or length))) for rows, length in pairs
    }
    return sorted(distinct, key=lambda shape: (shape.tokens, shape.length))


@dataclasses.dataclass(frozen=True)
class Planner:
    """`shapes` run from the fewest tokens to the most. `texts_in_row` takes a row's length."""

    shapes: list[Shape]
    texts_in_row: Callable[[int], int]

    def plan(
        self, lengths: np.ndarray, compiled: Container[Shape], *, is_whole_call: bool
    ) -> Iterator[Batch]:
        """Batches that hold every text once.

        A call that fits in one batch takes the smallest shape that will do. Otherwise a partly
        filled batch moves only to a shape that is `compiled`, since compiling costs far more.
        """
        waiting = np.arange(lengths.size)
        if is_whole_call and lengths.size == 1:  # Packing it would take as long as running it.
            yield self.alone(0, lengths[0])
            return
        if is_whole_call and (whole := self._smallest(waiting, lengths, self.shapes)):
            yield whole
            return
        for shape in sorted(self.shapes, key=self._preference):
            fits = lengths[waiting] <= shape.length
            texts, waiting = waiting[fits], waiting[~fits]
            for members, layout in self._lay_out(lengths[texts], shape).split(shape.rows):
                smaller = [s for s in self.shapes if s.tokens < shape.tokens and s in compiled]
                moved = self._smallest(texts[members], layout.lengths, smaller)
                yield moved or Batch(shape, texts[members], layout)

    def alone(self, text: int, length: int) -> Batch:
        shape, zero = next(s for s in self.shapes if length <= s.length), np.zeros(1, int)
        layout = Layout(rows=zero, starts=zero, lengths=zero + length, ranks=zero)
        return Batch(shape, zero + text, layout)

    def _preference(self, shape: Shape) -> tuple[int, ...]:
        packs = self.texts_in_row(shape.length) > 1
        return max(shape.length, ORDINARY_ROW * packs), -shape.tokens, shape.length

    def _lay_out(self, lengths: np.ndarray, shape: Shape) -> Layout:
        return Layout.first_fit(lengths, shape.length, self.texts_in_row(shape.length))

    def _smallest(
        self, texts: np.ndarray, lengths: np.ndarray, shapes: list[Shape]
    ) -> Batch | None:
        """One batch for all these texts, if any shape holds them."""
        longest = lengths.max()
        needed = min(shape.length for shape in self.shapes if shape.length >= longest)
        for shape in shapes:
            is_suited = longest <= shape.length <= max(needed, ORDINARY_ROW)
            if is_suited and lengths.sum() <= shape.tokens:
                layout = self._lay_out(lengths, shape)
                if layout.row_count <= shape.rows:
                    return Batch(shape, texts, layout)
        return None
