"""Examples as packed rows, in one shape for a whole run, so that each program compiles once."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxops.models import Epoch
from jaxops.train._objective import Objective

# Attention works in tiles of this many tokens.
_TILE = 64


class Rows(NamedTuple):
    """A batch's texts, in parts that the devices run one after another."""

    # `[parts, rows, length]`
    ids: Any
    segments: Any
    types: Any
    # `[parts, rows, max_texts]`
    prompt_lengths: Any


class Step(NamedTuple):
    """B examples. The last batch of an epoch repeats some, which are not real."""

    rows: Rows
    # `[B, K]`: where each example's outputs lie among those of all rows.
    places: Any
    targets: Any
    is_real: Any


class Batches:
    """
    Args:
        orders: every list of examples that will be asked for.
        devices: among which each part's rows are shared.
        most_tokens: that a device is given at once, unless one row has more.
    """

    def __init__(
        self,
        objective: Objective,
        orders: Iterable[np.ndarray],
        batch_size: int,
        *,
        is_per_text: bool,
        devices: int,
        most_tokens: int,
    ) -> None:
        self._objective, self._is_per_text = objective, is_per_text
        self.size = min(batch_size, len(objective.texts))
        self._longest = int(objective.tokens.ids.lengths.max())
        self._length = math.ceil(self._longest / _TILE) * _TILE
        needs = [(epoch.rows, epoch.max_texts) for epoch in map(self._packed, orders)]
        rows, self._max_texts = map(max, zip(*needs, strict=True))
        each_device = math.ceil(rows / devices)
        parts = math.ceil(each_device / max(1, most_tokens // self._length))
        self.shape = parts, devices * math.ceil(each_device / parts), self._length

    def of(self, order: np.ndarray, skipped: int = 0) -> Iterator[Step]:
        """The batches of these examples, without the first few."""
        epoch = self._packed(order)
        epoch.rows = self.shape[0] * self.shape[1]
        for index in range(skipped, len(epoch)):
            yield self._step(order[index * self.size :][: self.size], epoch[index][1])

    def _packed(self, order: np.ndarray) -> Epoch:
        texts = self._objective.texts[order]
        ids = self._objective.tokens.ids[texts.ravel()]
        return Epoch(ids, self._length, batch_size=self.size * texts.shape[1], seed=None)

    def _step(self, examples: np.ndarray, packed: Any) -> Step:
        tokens, texts = self._objective.tokens, self._objective.texts[examples].ravel()
        rows = Rows(
            packed.input_ids,
            packed.attention_mask,
            tokens.types and packed.spread(map(tokens.types.of, texts)),
            packed.by_row(tokens.prompt_lengths[texts], self._max_texts),
        )
        in_parts = Rows(*(x if x is None else x.reshape(*self.shape[:2], -1) for x in rows))
        slots = np.arange(self.size)
        repeated = slots % examples.size
        places = self._places(packed).reshape(examples.size, -1)[repeated]
        targets = self._objective.targets[examples[repeated]]
        return Step(in_parts, places, targets, slots < examples.size)

    def _places(self, packed: Any) -> np.ndarray:
        rows, starts, stops = packed.spans.T[..., None]
        if self._is_per_text:
            return rows * self._max_texts + packed.attention_mask[rows, starts] - 1
        columns = starts + np.arange(self._longest, dtype=np.int32)
        return rows * self._length + np.minimum(columns, stops - 1)
