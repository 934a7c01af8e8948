"""A task's two steps, from items to tokens and from the model's results to answers."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxops._engine.queue import Results
from jaxops._engine.token_lists import Texts


class Outcome(NamedTuple):
    """Each has an entry for each item. Where an item is not finite, its answer means nothing."""

    answers: Any
    is_finite: np.ndarray
    is_cut: np.ndarray
    token_counts: np.ndarray


@dataclasses.dataclass
class Request:
    """What the model is to run on for some items, and how to read its results."""

    texts: Texts
    # It takes an array of a row for each text, or else a list of an array for each text's tokens.
    decode: Callable[[Any], Any]
    # For each item, whether it is longer than `max_length`.
    is_long: np.ndarray
    # For each of `texts`, its item, if they are not one to one.
    items: np.ndarray | None = None
    # Whether those that are long lose tokens, for all items or for each.
    loses_tokens: bool | np.ndarray = True
    # The engine's `Computation`. `Task.prepare` makes it the whole pipeline by default.
    computation: Any = None

    @property
    def is_cut(self) -> np.ndarray:
        return self.is_long & self.loses_tokens

    @property
    def token_counts(self) -> np.ndarray:
        return self._by_item(self.texts.ids.lengths)

    def finish(self, results: Results) -> Outcome:
        values: Any = results.values
        if not (is_finite := results.is_finite).all():
            np.nan_to_num(values, copy=False, posinf=0, neginf=0)
        if self.items is not None:
            is_finite = self._by_item(~is_finite) == 0
        if not self.computation.is_per_text:
            values = self.texts.ids.split(values)
        return Outcome(self.decode(values), is_finite, self.is_cut, self.token_counts)

    def _by_item(self, counts: np.ndarray) -> np.ndarray:
        if self.items is None:
            return counts
        return np.bincount(self.items, counts, self.is_long.size).astype(np.int64)
