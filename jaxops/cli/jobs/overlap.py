"""Reads, computes and writes at the same time, in bounded memory."""

import collections
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")


def overlap(
    items: Iterable[T], compute: Callable[[T], U], write: Callable[[U], None], at_once: int
) -> None:
    """Calls `write(compute(item))` for each item, in order, while this thread reads on.

    After an error, everything before the item at fault has been written, and nothing after it.
    An interrupt waits only for the writing of what has been computed.
    """
    stopped: Future[Any] = Future()

    def write_after(earlier: Future[None] | None, computed: Future[U]) -> None:
        if earlier:
            earlier.result()
        wait([computed, stopped], return_when=FIRST_COMPLETED)
        write(computed.result(timeout=0))

    computing, writing = ThreadPoolExecutor(at_once, "compute"), ThreadPoolExecutor(1, "write")
    pending: collections.deque[Future[None]] = collections.deque()
    try:
        try:
            for item in items:
                earlier = pending[-1] if pending else None
                pending.append(
                    writing.submit(write_after, earlier, computing.submit(compute, item))
                )
                # Beside those that are computed, one is being written and one is ready to start.
                if len(pending) > at_once + 1:
                    pending.popleft().result()
        except Exception:
            for future in pending:
                future.result()
            raise
        for future in pending:
            future.result()
    finally:
        stopped.set_result(None)
        computing.shutdown(wait=False, cancel_futures=True)
        writing.shutdown()
