"""Lets calls from many threads share batches, with no thread of its own.

A caller that finds a device free runs at once. Others queue, and whichever of them gets the next
free device runs the queue for all.
"""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")


@dataclasses.dataclass(eq=False)
class _Call(Generic[T, R]):
    request: T
    size: int
    result: R | None = None
    is_abandoned: bool = False


class Sharing(Generic[T, R]):
    """`run(requests, device)` gives their results. Their sizes add up to at most `capacity`."""

    def __init__(
        self, run: Callable[[list[T], int], Sequence[R]], devices: int, capacity: int
    ) -> None:
        self._run, self._capacity = run, capacity
        self._changed = threading.Condition()
        self._leaders: list[_Call[T, R] | None] = [None] * devices
        self._taken: dict[_Call[T, R], list[_Call[T, R]]] = {}
        self._queue: list[_Call[T, R]] = []

    def __call__(self, request: T, size: int) -> R:
        call: _Call[T, R] = _Call(request, size)
        try:
            with self._changed:
                self._queue.append(call)
                while call.result is None and not (call in self._queue and None in self._leaders):
                    self._changed.wait()
                if call.result is not None:
                    return call.result
                device, calls = self._lead(call)
            results = self._run([each.request for each in calls], device)
            for each, result in zip(calls, results, strict=True):
                each.result = result
            return results[0]
        finally:
            self._leave(call)

    def _lead(self, leader: _Call[T, R]) -> tuple[int, list[_Call[T, R]]]:
        device = self._leaders.index(None)
        self._leaders[device] = leader
        calls, room = [leader], self._capacity - leader.size
        for call in self._queue:
            if call is not leader and call.size <= room:
                calls.append(call)
                room -= call.size
        self._taken[leader] = calls
        self._queue = [call for call in self._queue if call not in calls]
        return device, calls

    def _leave(self, call: _Call[T, R]) -> None:
        """After an error or an interrupt too, when the calls that it took go back in the queue."""
        with self._changed:
            call.is_abandoned = True
            unserved = [c for c in self._taken.pop(call, ()) if c not in self._queue]
            self._queue = [
                c for c in unserved + self._queue if c.result is None and not c.is_abandoned
            ]
            if call in self._leaders:
                self._leaders[self._leaders.index(call)] = None
                self._changed.notify_all()
