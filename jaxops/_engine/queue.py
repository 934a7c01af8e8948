"""The texts that wait for a device, in order of arrival but with small calls first."""

import itertools
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops._engine.ladder import Ladder, Size
from jaxops._engine.token_lists import Texts

# The queue is full once it holds this many of the largest batches.
_MOST_BATCHES = 64


class QueueFull(RuntimeError):
    pass


class Computation(NamedTuple):
    """`function(weights, inputs)` gives `[rows, texts, ...]` or else `[rows, length, ...]`.

    If it `is_sparse`, it gives each text's vector through `sparse.compress`. If it `limits_keys`,
    only as many tokens of each text as its prompt length says are attended to.
    """

    function: Callable[[Any, Any], jax.Array]
    is_per_text: bool
    is_sparse: bool = False
    limits_keys: bool = False


class Results(NamedTuple):
    """`values` has a row for each text, or for each token of the texts end to end."""

    values: np.ndarray
    is_finite: np.ndarray
    queue_seconds: float
    inference_seconds: float


class Entry(Future[Results]):
    """One call's texts, of which there is at least one, and their results.

    Args:
        out: the array for the results, if the caller has one.
        on_progress: is told how many more texts are done.
        job: stands for a call that waits for its results, and may come in several chunks.
        continues: whether this is one of its later chunks.
        is_small: whether they go before bulk work whatever their size, as joined small calls do.
    """

    def __init__(
        self,
        computation: Computation,
        texts: Texts,
        mesh: Any,
        out: Any = None,
        on_progress: Callable[[int], object] = int,
        job: object = None,
        continues: bool = False,
        is_small: bool = False,
    ) -> None:
        super().__init__()
        # Only entries of one kind share a batch. JAX keeps the other two for each thread.
        precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
        self.kind = computation, precision, mesh
        self.texts, self.values, self.on_progress = texts, out, on_progress
        self.job, self.continues, self.is_small = job, continues, is_small
        self.offsets = texts.ids.offsets
        self.is_per_text, self.count = computation.is_per_text, texts.ids.lengths.size
        self.is_finite, self.taken, self.finished = np.ones(self.count, bool), 0, 0
        self.arrived = self.started = time.perf_counter()

    def results(self) -> Results:
        waited, ran = self.started - self.arrived, time.perf_counter() - self.started
        return Results(self.values, self.is_finite, waited, ran)


class Part(NamedTuple):
    """The texts of an entry that lie in one row of a batch."""

    entry: Entry
    start: int
    stop: int
    row: int = 0

    @property
    def tokens(self) -> slice:
        return slice(self.entry.offsets.item(self.start), self.entry.offsets.item(self.stop))

    @property
    def results(self) -> np.ndarray:
        entry = self.entry
        return entry.values[slice(self.start, self.stop) if entry.is_per_text else self.tokens]

    def spoilt(self) -> list[int]:
        """The texts whose results are not finite."""
        is_finite = finite_rows(self.results, self.entry.is_per_text).all(1)
        if not self.entry.is_per_text:
            starts = self.entry.offsets[self.start : self.stop]
            is_finite = np.logical_and.reduceat(is_finite, starts - starts[0])
        return (self.start + np.flatnonzero(~is_finite)).tolist()


def finite_rows(values: np.ndarray, is_per_text: bool) -> np.ndarray:
    if values.dtype == object:
        return np.array([[np.isfinite(entries["value"]).all()] for entries in values])
    # NumPy is slow in 16 bits. Past a norm, a token that has overflowed is NaN throughout.
    channels = 1 if values.itemsize == 2 and not is_per_text else None
    return np.isfinite(values.reshape(len(values), -1)[:, :channels])


class Queue:
    """Entries that fit in a quarter of a batch go first, and bulk jobs take turns.

    It needs a lock around it.
    """

    def __init__(self, ladder: Ladder) -> None:
        self._ladder, self._is_bulks_turn = ladder, False
        # Small entries and bulk ones. Each line has its own bound, so neither shuts out the other.
        self._lines: tuple[dict[Entry, None], ...] = {}, {}
        self._tokens = [0, 0]

    def __iter__(self) -> itertools.chain[Entry]:
        return itertools.chain(*self._lines[:: -1 if self._is_bulks_turn else 1])

    @property
    def is_deep(self) -> bool:
        """Whether there is bulk work, or more than a batch of small calls."""
        return bool(self._lines[1]) or self._tokens[0] > self._ladder.most_tokens

    def add(self, entry: Entry) -> bool:
        """Whether there was room. The entry holds that until it is removed."""
        line = self._is_bulk(entry)
        has_room = self._tokens[line] < _MOST_BATCHES * self._ladder.most_tokens
        # A job that waited for room would wait for the end of another, and not just for its turn.
        if has_room := has_room or bool(entry.job and all(x.job is not entry.job for x in self)):
            self._lines[line][entry] = None
            self._tokens[line] += entry.offsets[-1]
        return has_room

    def remove(self, entry: Entry) -> None:
        self._lines[self._is_bulk(entry)].pop(entry, None)
        self._tokens[self._is_bulk(entry)] -= entry.offsets[-1]

    def take(self) -> tuple[Size, list[Part]] | None:
        """The next batch."""
        entries: list[Entry] = []
        lengths, room = [np.zeros(1, np.int64)], self._ladder.most_tokens
        for entry in (x for x in self if not entries or x.kind == entries[0].kind):
            entries.append(entry)
            lengths.append(entry.texts.ids.lengths[entry.taken :][: self._ladder.most_texts + 1])
            if (room := room - (entry.offsets[-1] - entry.offsets[entry.taken])) < 0:
                break
        if not entries:
            return None
        offsets, first = np.concatenate(lengths).cumsum(), entries[0]
        size = self._ladder.choose(offsets, first.kind, first.continues or first.taken > 0)
        parts = []
        for row, count in enumerate(size.fill(offsets)):
            while count:
                entry = entries[0]
                start, entry.taken = entry.taken, min(entry.count, entry.taken + count)
                parts.append(Part(entry, start, entry.taken, row))
                count -= entry.taken - start
                entry.started = entry.started if start else time.perf_counter()
                if entry.taken == entry.count:
                    del self._lines[self._is_bulk(entry)][entries.pop(0)]
        served = next((part.entry for part in parts if self._is_bulk(part.entry)), None)
        bulk = self._lines[1]
        for entry in [x for x in bulk if served and (x.job or x) is (served.job or served)]:
            bulk[entry] = bulk.pop(entry)
        # However many small calls come, bulk work gets at least every other batch.
        self._is_bulks_turn = bool(bulk) and not served
        return size, parts

    def _is_bulk(self, entry: Entry) -> bool:
        is_large = 4 * entry.texts.ids.tokens.size > self._ladder.most_tokens
        return entry.continues or (is_large and not entry.is_small)
