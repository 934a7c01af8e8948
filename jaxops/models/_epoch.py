"""One pass over a data set, in shuffled and packed batches that all have one shape."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxops._engine.token_lists import IdLists, TokenLists
from jaxops.core.arguments import is_count
from jaxops.models._packing import Packed, first_fit, lay_out, read_for_rows


class Epoch(Sequence[Any]):
    """A sequence of `(indices, packed)`, in which each text comes exactly once.

        epoch = Epoch(texts, 128, batch_size=32, seed=0)
        for indices, packed in epoch:
            targets = packed.by_row(labels[indices], epoch.max_texts, fill=-1)

    Args:
        texts: a list of ids for each text, as `pack` takes them.
        length: the tokens in a row.
        batch_size: the texts in a batch. The last may have fewer.
        seed: settles the order, together with the number of texts alone. None keeps theirs.
        row_multiple: what the number of rows must be a multiple of, such as the devices.

    Attributes:
        rows: of every batch, as many as the fullest needs. Raise it to an earlier epoch's, and
            the step need not compile again.
        max_texts: at least as many as any row holds.
    """

    def __init__(
        self,
        texts: IdLists | TokenLists,
        length: int,
        *,
        batch_size: int,
        seed: int | None,
        row_multiple: int = 1,
    ) -> None:
        for name, value in ("batch_size", batch_size), ("row_multiple", row_multiple):
            if not is_count(value):
                raise ValueError(f"Epoch: {name} must be a positive integer, but got {value!r}.")
        if not isinstance(texts, TokenLists):
            texts = read_for_rows("Epoch", texts, length)
        self._ids, self._length = texts, length
        order = np.arange(self._ids.lengths.size)
        if seed is not None:
            np.random.default_rng(seed).shuffle(order)
        self._indices = [order[i : i + batch_size] for i in range(0, order.size, batch_size)]
        self._places = [first_fit(self._ids.lengths[i], length) for i in self._indices]
        last_row, _, last_rank = np.vstack([(-1, 0, 0), *self._places]).max(0).tolist()
        self.rows = -(-(last_row + 1) // row_multiple) * row_multiple
        # A power of two, so that the next epoch probably has the same.
        self.max_texts = 1 << last_rank.bit_length()

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, step: Any) -> Any:
        if isinstance(step, slice):
            return [self._batch(each) for each in range(len(self))[step]]
        return self._batch(step)

    def _batch(self, step: int) -> tuple[np.ndarray, Packed]:
        indices = self._indices[step]
        return indices, lay_out(self._ids[indices], self._places[step], (self.rows, self._length))
