"""One queue of texts, and workers for each device that fill batches from it and run them."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxops._engine import sparse
from jaxops._engine.ladder import Ladder, Size
from jaxops._engine.queue import Computation, Entry, Part, Queue, QueueFull, Results, finite_rows
from jaxops._engine.replica import ReadStack, Replica, platform_of
from jaxops._engine.token_lists import Texts, TokenLists
from jaxops._engine.transfers import Launch
from jaxops.core import forks

# While one's batch runs, the others collect results and prepare the next batch. With more, a small
# call would wait longer.
_WORKERS_PER_GPU = 3
# A worker's thread ends after this long without work, so that it keeps nothing alive.
_IDLE_SECONDS = 0.25


class Engine:
    """Runs functions of fixed `weights` over texts, for any number of threads.

    Args:
        read_stack: from the weights, the encoder that all functions run on `inputs.batch`.

    Attributes:
        failure: the error of the last batch, if it failed.
        on_batch: is told how many texts and tokens each batch has.
    """

    def __init__(
        self, weights: Any, ladder: Ladder, devices: list[Any], read_stack: ReadStack = None
    ) -> None:
        self.failure: Exception | None = None
        self.on_batch: Callable[[int, int], object] | None = None
        self._ladder, self._queue = ladder, Queue(ladder)
        self._lock, self._inline = threading.RLock(), threading.Lock()
        self._has_room = threading.Condition(self._lock)
        self._replicas = [Replica(weights, device, read_stack) for device in devices]
        # A CPU has no idle time to fill, and programs that span devices must start in one order.
        overlaps = devices[0] and devices[0].platform != "cpu"
        self._workers = range(len(devices) * (_WORKERS_PER_GPU if overlaps else 1))
        # The workers that have batches, and how to wake each that has a thread.
        self._busy: set[int] = set()
        self._wakes: dict[int, threading.Condition] = {}

    @property
    def most_tokens(self) -> int:
        """In the largest batch."""
        return self._ladder.most_tokens

    @property
    def is_idle(self) -> bool:
        return not self._busy

    @property
    def waiting(self) -> int:
        """How many texts are in the queue."""
        with self._lock:
            return sum(entry.count - entry.taken for entry in self._queue)

    def submit(
        self, computation: Computation, texts: Texts, *, block: bool = True, **options: Any
    ) -> Future[Results]:
        """A full queue waits, or raises `QueueFull`. Cancelling drops what has not run."""
        entry = self._entry(computation, texts, options)
        with self._lock:
            while not self._queue.add(entry):
                if not block:
                    raise QueueFull("The queue is full.")
                self._has_room.wait()
            entry.add_done_callback(self._remove)
            self._wake_a_worker()
        return entry

    def run(self, computation: Computation, texts: Texts, **options: Any) -> Results:
        """Submits and waits. A lone caller runs one batch itself, as waking a thread takes long."""
        entry, tokens = self._entry(computation, texts, options), texts.ids.tokens.size
        size = self._ladder.smallest_for(entry.count, tokens, entry.kind)
        is_snug = size and (entry.count == 1 or size.tokens <= tokens + self._ladder.launch_tokens)
        # A caller's mesh would clash with the replica's one device. A worker has none.
        is_free = (
            self.is_idle and self._replicas[0].device and jax.sharding.get_abstract_mesh().empty
        )
        if size and is_snug and is_free and self._inline.acquire(blocking=False):
            try:
                self._run_batch(self._replicas[0], size, [Part(entry, 0, entry.count)])
                return entry.results()
            finally:
                self._inline.release()
        future = self.submit(computation, texts, job=object(), **options)
        try:
            return future.result()
        finally:
            future.cancel()

    def warmup(self, computations: Iterable[Computation]) -> None:
        """Compiles every size for every device. Only the first computation gets the spare ones."""
        token = Texts(TokenLists.end_to_end(np.zeros(1, np.int32), np.ones(1, np.int64)))
        entries = [self._entry(computation, token, {}) for computation in computations]

        def run(replica: Replica, size: Size) -> None:
            # A CPU would spend minutes and gigabytes on the sizes for a decoder's longest texts.
            is_dear = platform_of([replica.device]) == "cpu" and size.tokens > self.most_tokens
            for entry in entries[:1] if size in self._ladder.spare else entries:
                with _callers_context(entry):
                    if is_dear:
                        replica.compile(entry.kind[0], size)
                    else:
                        self._launch(replica, size, [Part(entry, 0, 1)]).wait()

        # Side by side, and then once more, since compiling may evict other programs' CUDA graphs.
        for replica in self._replicas:
            for threads in None if replica.device else 1, 1:
                with ThreadPoolExecutor(threads) as pool:
                    list(pool.map(functools.partial(run, replica), self._ladder.sizes))

    def _entry(self, computation: Computation, texts: Texts, options: dict[str, Any]) -> Entry:
        forks.check()
        mesh = None if self._replicas[0].device else jax.sharding.get_mesh()
        return Entry(computation, texts, mesh, **options)

    def _remove(self, entry: Any) -> None:
        with self._lock:
            self._queue.remove(entry)
            if entry.cancelled():  # Only this tells `concurrent.futures.wait`.
                entry.set_running_or_notify_cancel()
            self._has_room.notify_all()

    def _wake_a_worker(self) -> None:
        idle = (x for x in self._workers if x not in self._busy and self._is_needed(x))
        if (worker := next(idle, None)) is not None:
            if worker not in self._wakes:
                threading.Thread(target=self._work, args=[worker], name="jaxops worker").start()
            self._wakes.setdefault(worker, threading.Condition(self._lock)).notify()
            self._busy.add(worker)

    def _is_needed(self, worker: int) -> bool:
        """For a few calls, a device's further workers would only make the batches smaller."""
        return worker < len(self._replicas) or self._queue.is_deep

    def _work(self, worker: int) -> None:
        while batch := self._take(worker):
            self._deliver(self._replicas[worker % len(self._replicas)], *batch)

    def _take(self, worker: int) -> tuple[Size, list[Part]] | None:
        with self._lock:
            while not (batch := self._queue.take() if self._is_needed(worker) else None):
                self._busy.remove(worker)
                if any(self._queue):
                    self._wake_a_worker()
                if not self._wakes[worker].wait_for(lambda: worker in self._busy, _IDLE_SECONDS):
                    del self._wakes[worker]
                    return None
            if any(self._queue):
                self._wake_a_worker()
            return batch

    def _deliver(self, replica: Replica, size: Size, parts: list[Part]) -> None:
        """A batch's error goes to its caller. Several callers first try again, each alone."""
        # An entry that has been cancelled takes no result.
        unless_cancelled = contextlib.suppress(InvalidStateError)
        try:
            with _callers_context(parts[0].entry):
                self._run_batch(replica, size, parts)
        except Exception as error:
            self.failure = error
            if parts[0].entry is parts[-1].entry:
                with unless_cancelled:
                    parts[0].entry.set_exception(error)
            else:
                for part in parts:
                    self._deliver(replica, size, [part._replace(row=0)])
            return
        for entry, start, stop, _ in parts:
            with self._lock, unless_cancelled:
                entry.finished += stop - start
                if entry.finished == entry.count:
                    entry.set_result(entry.results())

    def _run_batch(self, replica: Replica, size: Size, parts: list[Part]) -> None:
        launch = self._launch(replica, size, parts)
        texts = sum(part.stop - part.start for part in parts)
        is_finite = finite_rows(_land(parts, launch), parts[0].entry.is_per_text)
        is_sound = np.count_nonzero(is_finite) == is_finite.size
        for part in parts:
            # A text that overflows may spoil its neighbours, so each then gets a batch to itself.
            for text in () if is_sound else part.spoilt():
                alone, length = Part(part.entry, text, text + 1), part.entry.texts.ids.lengths[text]
                if texts > 1:
                    smallest = self._ladder.smallest_for(1, length, part.entry.kind) or size
                    _land([alone], self._launch(replica, smallest, [alone]))
                part.entry.is_finite[text] = not alone.spoilt()
            part.entry.on_progress(part.stop - part.start)
        if self.on_batch:
            self.on_batch(texts, sum(part.tokens.stop - part.tokens.start for part in parts))
        self.failure = None

    def _launch(self, replica: Replica, size: Size, parts: list[Part]) -> Launch:
        kind = parts[0].entry.kind
        launch = replica.launch(kind[0], size, parts)
        # The device is at work by now, so the rest costs no time.
        self._ladder.compiled[kind].add(size)
        with self._lock:
            for entry in (part.entry for part in parts if part.entry.values is None):
                rows = entry.count if entry.is_per_text else entry.offsets[-1]
                shape, dtype = launch.output.shape[2:], launch.output.dtype
                entry.values = np.empty((rows, *shape), object if kind[0].is_sparse else dtype)
        return launch


@contextlib.contextmanager
def _callers_context(entry: Entry) -> Iterator[None]:
    _, precision, mesh = entry.kind
    with (
        jax.default_matmul_precision(precision),
        jax.set_mesh(mesh) if mesh else contextlib.nullcontext(),
    ):
        yield


def _land(parts: list[Part], launch: Launch) -> np.ndarray:
    """Copies a batch's results to its entries, and returns them. A lone part's go directly."""
    if parts[0].entry.kind[0].is_sparse:
        edges = np.cumsum([part.stop - part.start for part in parts])
        values = sparse.fetch(launch.copy_to, edges[-1])
        for part, own in zip(parts, np.split(values, edges[:-1]), strict=True):
            part.results[:] = own
        return values
    if len(parts) == 1:
        launch.copy_to(values := parts[0].results)
        return values
    output, targets, ends = launch.output, [], collections.Counter[int]()
    for part in parts:
        targets.append((part.results, part.row * output.shape[1] + ends[part.row]))
        ends[part.row] += len(targets[-1][0])
    count = targets[-1][1] + len(targets[-1][0])
    launch.copy_to(values := np.empty((count, *output.shape[2:]), output.dtype))
    for target, start in targets:  # By memoryview, which keeps the GIL.
        _bytes_of(target)[:] = _bytes_of(values[start : start + len(target)])
    return values


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
