"""Which texts go into which batch, and in what shape."""

import dataclasses
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops.core.arguments import is_count
from jaxops.models._packing import Layout

# A longer row costs more for each token, so it takes only the texts that need it.
ORDINARY_ROW = 512
# Up to here, the host takes as long to launch a batch as a GPU to run it.
FEW_TOKENS = 1024
_MOST_JOINED_ROWS = 8
_SMALL_SHAPES = ((1, 32), (1, 64), (1, 128), (1, 256), (1, 512), (8, 128), (2, 512))
_LARGE_SHAPES = ((1, 128), (2, 512), (8, 512), (16, 512), (32, 512))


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


def with_longer_rows(shapes: list[Shape]) -> dict[Shape, Shape]:
    """The same tokens for texts that pack badly: those of 300 tokens fill 59% of a row of 512."""
    large = (s for s in shapes if s.tokens >= FEW_TOKENS and s.length <= ORDINARY_ROW)
    counts = {shape: min(shape.rows, _MOST_JOINED_ROWS) for shape in large}
    return {s: Shape(s.rows // count, s.length * count) for s, count in counts.items()}


@dataclasses.dataclass(frozen=True)
class Planner:
    """`shapes` run from the fewest tokens to the most. `texts_in_row` takes a row's length.

    Besides its own tokens, a batch takes as long as `launch_tokens` more would.
    """

    shapes: list[Shape]
    texts_in_row: Callable[[int], int]
    launch_tokens: int
    longer_rows: Mapping[Shape, Shape]

    def plan(
        self, lengths: np.ndarray, compiled: Container[Shape], *, is_whole_call: bool
    ) -> Iterator[Batch]:
        """Batches that hold every text once.

        A call that fits in one batch takes the smallest shape that will do. Otherwise a partly
        filled batch moves only to shapes that are `compiled`, since compiling costs far more.
        """
        waiting = np.arange(lengths.size)
        if is_whole_call and (whole := self._smallest(waiting, lengths, self.shapes)):
            yield from self._divided(whole, compiled)
            return
        for shape in sorted(self.shapes, key=self._preference):
            fits = lengths[waiting] <= shape.length
            texts, waiting = waiting[fits], waiting[~fits]
            if texts.size:
                *full, last = self._fill(texts, lengths[texts], shape, self.longer_rows.get(shape))
                yield from full
                yield from self._shrunk(last, compiled)

    def smallest_for(self, length: int) -> Shape:
        return next(shape for shape in self.shapes if length <= shape.length)

    def _fill(
        self, texts: np.ndarray, lengths: np.ndarray, shape: Shape, longer: Shape | None
    ) -> list[Batch]:
        """Batches of that shape, or of the longer rows if those save a tenth of the tokens."""
        layout = self._lay_out(lengths, shape)
        limit = 0.9 * layout.row_count * shape.length
        if longer and layout.row_count > shape.rows and lengths.sum() < limit:
            other = self._lay_out(lengths, longer)
            if (other.rows * longer.length + other.starts + lengths).max() < limit:
                shape, layout = longer, other
        return [Batch(shape, texts[members], part) for members, part in layout.split(shape.rows)]

    def _shrunk(self, batch: Batch, compiled: Container[Shape]) -> list[Batch]:
        moved = self._smallest(batch.texts, batch.layout.lengths, self._below(batch, compiled))
        return self._divided(moved or batch, compiled)

    def _divided(self, batch: Batch, compiled: Container[Shape]) -> list[Batch]:
        """The batch, or several of the next shape down if those are quicker."""
        lengths = batch.layout.lengths
        smaller = self._suited(lengths, self._below(batch, compiled))
        if not smaller or lengths.sum() + self.launch_tokens >= batch.shape.tokens:
            return [batch]
        longer = self.longer_rows.get(smaller[-1])
        *full, last = self._fill(
            batch.texts, lengths, smaller[-1], longer if longer in compiled else None
        )
        return min([batch], [*full, *self._shrunk(last, compiled)], key=self._cost)

    def _below(self, batch: Batch, compiled: Container[Shape]) -> list[Shape]:
        return [s for s in self.shapes if s.tokens < batch.shape.tokens and s in compiled]

    def _cost(self, batches: list[Batch]) -> int:
        return sum(batch.shape.tokens + self.launch_tokens for batch in batches)

    def _preference(self, shape: Shape) -> tuple[int, ...]:
        packs = self.texts_in_row(shape.length) > 1
        return max(shape.length, ORDINARY_ROW * packs), -shape.tokens, shape.length

    def _lay_out(self, lengths: np.ndarray, shape: Shape) -> Layout:
        return Layout.first_fit(lengths, shape.length, self.texts_in_row(shape.length))

    def _smallest(
        self, texts: np.ndarray, lengths: np.ndarray, shapes: list[Shape]
    ) -> Batch | None:
        """One batch for all these texts, if any shape holds them."""
        for shape in self._suited(lengths, shapes):
            if lengths.sum() <= shape.tokens:
                layout = self._lay_out(lengths, shape)
                if layout.row_count <= shape.rows:
                    return Batch(shape, texts, layout)
        return None

    def _suited(self, lengths: np.ndarray, shapes: list[Shape]) -> list[Shape]:
        longest = lengths.max()
        needed = min(shape.length for shape in self.shapes if shape.length >= longest)
        return [shape for shape in shapes if longest <= shape.length <= max(needed, ORDINARY_ROW)]
