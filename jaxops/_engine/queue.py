"""The texts that wait for a device, in order of arrival but with small calls first."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops._engine.token_lists import Texts

# The queue is full once this many of the largest batches wait.
_MOST_BATCHES = 64


class QueueFull(RuntimeError):
    pass


class Computation(NamedTuple):
    """`function(weights, inputs)` gives `[rows, texts, ...]` or else `[rows, length, ...]`."""

    function: Callable[[Any, Any], jax.Array]
    is_per_text: bool


class Kind(NamedTuple):
    """What the entries of a batch have in common. JAX keeps its precision for each thread."""

    computation: Computation
    matmul_precision: str | None


class Results(NamedTuple):
    """`values` has a row for each text, or for each token of the texts end to end."""

    values: np.ndarray
    is_finite: np.ndarray
    queue_seconds: float
    inference_seconds: float


class Entry:
    """One caller's texts, how many of them have been taken and are done, and their results."""

    def __init__(
        self,
        kind: Kind,
        texts: Texts,
        *,
        out: np.ndarray | None = None,
        on_progress: Callable[[int], object] | None = None,
        continues: bool = False,
    ) -> None:
        self.kind, self.texts, self.values, self.on_progress = kind, texts, out, on_progress
        self.continues, self.offsets = continues, texts.ids.offsets
        self.count, self.taken, self.done = self.offsets.size - 1, 0, 0
        self.is_finite = np.ones(self.count, bool)
        self.future: Future[Results] | None = None
        self.arrived = self.started = time.perf_counter()

    @property
    def tokens_left(self) -> int:
        return int(self.offsets[-1] - self.offsets[self.taken])

    def make_room_for(self, output: jax.Array) -> None:
        """Allocates the results, now that a batch's show their shape."""
        if self.values is None:
            rows = self.count if self.kind.computation.is_per_text else self.offsets[-1]
            self.values = np.empty((rows, *output.shape[2:]), output.dtype)

    def results(self) -> Results:
        assert self.values is not None
        waited, ran = self.started - self.arrived, time.perf_counter() - self.started
        return Results(self.values, self.is_finite, waited, ran)


class Part(NamedTuple):
    """The texts of an entry that are in one batch."""

    entry: Entry
    start: int
    stop: int

    @property
    def text_count(self) -> int:
        return self.stop - self.start

    @property
    def tokens(self) -> slice:
        return slice(self.entry.offsets[self.start], self.entry.offsets[self.stop])

    @property
    def results(self) -> np.ndarray:
        """Its own rows of the entry's."""
        assert self.entry.values is not None
        is_per_text = self.entry.kind.computation.is_per_text
        return self.entry.values[slice(self.start, self.stop) if is_per_text else self.tokens]

    def spoilt(self) -> list[int]:
        """The texts whose results are not finite."""
        values, offsets = self.results, self.entry.offsets
        rows, is_per_text = values.reshape(len(values), -1), self.entry.kind.computation.is_per_text
        if not is_per_text and rows.itemsize == 2:
            # NumPy is slow in 16 bits. Past a norm, a vector that has overflowed is NaN throughout.
            rows = rows[:, :1]
        if (is_finite := np.isfinite(rows)).all():
            return []
        (found,) = np.nonzero(~is_finite.all(1))
        if is_per_text:
            return (self.start + found).tolist()
        return np.unique(offsets.searchsorted(offsets[self.start] + found, "right") - 1).tolist()


def offsets_of(parts: Iterable[Part]) -> np.ndarray:
    """Where each text starts if they are laid end to end, and where the last one ends."""
    lengths = (part.entry.texts.ids.lengths[part.start : part.stop] for part in parts)
    return np.concatenate([[0], *lengths]).cumsum()


def between(parts: Iterable[Part], first: int, end: int) -> Iterator[Part]:
    """Their texts from `first` up to `end`, counted over all of them."""
    for entry, start, stop in parts:
        part = Part(entry, start + max(first, 0), min(stop, start + end))
        if part.start < part.stop:
            yield part
        first, end = first - (stop - start), end - (stop - start)


@dataclasses.dataclass
class _Line:
    # An ordered set, from which a cancelled entry can leave at once.
    entries: dict[Entry, None] = dataclasses.field(default_factory=dict)
    tokens: int = 0


class Queue:
    """Entries that fit in a quarter of a batch go before the bulk ones. It needs a lock around it.

    Each kind has its own bound, so neither shuts the other out.
    """

    def __init__(self, batch_tokens: int, batch_texts: int) -> None:
        self._batch_tokens, self._batch_texts = batch_tokens, batch_texts
        self._small, self._bulk = _Line(), _Line()
        self._is_bulks_turn = False
        self.texts = 0

    def has_room(self, entry: Entry) -> bool:
        return self._line_of(entry).tokens < _MOST_BATCHES * self._batch_tokens

    def add(self, entry: Entry) -> None:
        self._line_of(entry).entries[entry] = None
        self._count(entry, entry.count, entry.tokens_left)

    def discard(self, entry: Entry) -> None:
        if entry in (entries := self._line_of(entry).entries):
            del entries[entry]
            self._count(entry, entry.taken - entry.count, -entry.tokens_left)

    def front(self) -> list[Part]:
        """The next texts: all of them, or more than the largest batch holds."""
        lines = (self._bulk, self._small) if self._is_bulks_turn else (self._small, self._bulk)
        parts: list[Part] = []
        room = self._batch_tokens
        for entry in itertools.chain(*(line.entries for line in lines)):
            if parts and entry.kind != parts[0].entry.kind:
                continue
            past = entry.offsets.searchsorted(entry.offsets[entry.taken] + room, "right")
            stop = min(int(past), entry.count, entry.taken + self._batch_texts + 1)
            parts.append(Part(entry, entry.taken, stop))
            room -= entry.offsets[stop] - entry.offsets[entry.taken]
            if room < 0 or stop < entry.count:
                break
        return parts

    def take(self, parts: list[Part]) -> None:
        """Removes texts from the start of the `front`."""
        for part in parts:
            entry, tokens = part.entry, part.tokens
            if not entry.taken:
                entry.started = time.perf_counter()
            entry.taken = part.stop
            self._count(entry, -part.text_count, int(tokens.start - tokens.stop))
            if entry.taken == entry.count:
                self.discard(entry)
        # However many small calls come, bulk work gets at least every other batch.
        has_bulk = any(self._line_of(part.entry) is self._bulk for part in parts)
        self._is_bulks_turn = bool(self._bulk.entries) and not has_bulk

    def _line_of(self, entry: Entry) -> _Line:
        is_small = 4 * entry.texts.ids.tokens.size <= self._batch_tokens and not entry.continues
        return self._small if is_small else self._bulk

    def _count(self, entry: Entry, texts: int, tokens: int) -> None:
        self.texts += texts
        self._line_of(entry).tokens += tokens
