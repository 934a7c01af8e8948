"""One queue of texts, and a worker for each device that fills batches from it and runs them."""

import collections
import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxops._engine import forks
from jaxops._engine.ladder import Ladder, Size
from jaxops._engine.queue import (
    Computation,
    Entry,
    Kind,
    Part,
    Queue,
    QueueFull,
    Results,
    between,
    offsets_of,
)
from jaxops._engine.replica import Replica
from jaxops._engine.token_lists import Texts, TokenLists
from jaxops._engine.transfers import Launch

# One runs while the host prepares the next. More would only make a small call wait longer.
_BATCHES_IN_FLIGHT = 2
# A worker's thread ends after this long without work, so that it keeps nothing alive.
_IDLE_SECONDS = 0.25


@dataclasses.dataclass
class _Plan:
    """A batch's size, and which texts go in each row."""

    size: Size
    rows: list[list[Part]]

    @property
    def parts(self) -> Iterator[Part]:
        return itertools.chain.from_iterable(self.rows)


@dataclasses.dataclass
class _Worker:
    replica: Replica
    wakes: threading.Condition
    is_busy: bool = False
    has_thread: bool = False


class Engine:
    """Runs functions of fixed `weights` over texts from any number of threads.

    A device of None stands for wherever weights that span several devices lie. Such a call runs in
    its caller's thread, whose mesh it may need.

    Attributes:
        failure: the error of the last batch, if it failed.
        on_batch: is told how many texts and tokens each batch has.
    """

    def __init__(self, weights: Any, ladder: Ladder, devices: list[Any]) -> None:
        self.failure: Exception | None = None
        self.on_batch: Callable[[int, int], object] | None = None
        self._ladder, self._queue = ladder, Queue(ladder.most_tokens, ladder.most_texts)
        self._compiled: dict[Kind, set[Size]] = collections.defaultdict(set)
        self._lock, self._inline = threading.RLock(), threading.Lock()
        self._has_room = threading.Condition(self._lock)
        self._workers = [
            _Worker(Replica(weights, device), threading.Condition(self._lock)) for device in devices
        ]

    @property
    def waiting(self) -> int:
        """How many texts are in the queue."""
        return self._queue.texts

    def submit(
        self, computation: Computation, texts: Texts, *, block: bool = True, **options: Any
    ) -> Future[Results]:
        """Cancelling the future drops what has not run. There must be a text, and each must fit.

        Args:
            block: whether to wait for room in the queue, rather than raise `QueueFull`.
            out: the array for the results, if the caller has one.
            on_progress: is told how many more texts are done.
            continues: whether these are a later chunk of a large job.
        """
        return self._submit(_entry(computation, texts, options), block)

    def run(self, computation: Computation, texts: Texts, **options: Any) -> Results:
        """Submits and waits. A lone caller runs one batch itself, as waking a thread takes long."""
        entry, worker = _entry(computation, texts, options), self._workers[0]
        if not worker.is_busy and self._inline.acquire(blocking=False):
            try:
                if plan := self._as_one_batch(entry):
                    self._finish(worker.replica, plan, self._launch(worker.replica, plan))
                    return entry.results()
            finally:
                self._inline.release()
        future = self._submit(entry, block=True)
        try:
            return future.result()
        finally:
            future.cancel()

    def warmup(self, computations: Iterable[Computation]) -> None:
        """Compiles every size for every device, side by side."""
        one_token = Texts(TokenLists.end_to_end(np.zeros(1, np.int32), np.ones(1, np.int64)))
        plans = [
            _Plan(size, [[Part(_entry(computation, one_token, {}), 0, 1)]])
            for computation in computations
            for size in reversed(self._ladder.sizes)
        ]

        def run(plan: _Plan, replica: Replica) -> None:
            self._launch(replica, plan).output.block_until_ready()

        for replica in (worker.replica for worker in self._workers):
            if replica.device is not None:
                with ThreadPoolExecutor() as pool:
                    list(pool.map(run, plans, itertools.repeat(replica)))
            # Compiling a program may evict the others' CUDA graphs, so each runs once more.
            for plan in plans:
                run(plan, replica)

    def _submit(self, entry: Entry, block: bool) -> Future[Results]:
        entry.future = future = Future[Results]()
        future.add_done_callback(lambda _: self._forget(entry))
        with self._lock:
            while not self._queue.has_room(entry):
                if not block:
                    raise QueueFull(f"The queue is full, with {self.waiting} texts.")
                self._has_room.wait()
            self._queue.add(entry)
            if (replica := self._workers[0].replica).device is None:
                self._drain(replica)
            else:
                self._wake_a_worker()
        return future

    def _wake_a_worker(self) -> None:
        if worker := next((each for each in self._workers if not each.is_busy), None):
            if not worker.has_thread:
                threading.Thread(target=self._work, args=[worker], name="jaxops worker").start()
            worker.is_busy = worker.has_thread = True
            worker.wakes.notify()

    def _work(self, worker: _Worker) -> None:
        while True:
            self._drain(worker.replica)
            with self._lock:
                worker.is_busy = bool(self.waiting)
                if not worker.wakes.wait_for(lambda: worker.is_busy, _IDLE_SECONDS):
                    worker.has_thread = False
                    return

    def _drain(self, replica: Replica) -> None:
        """Runs batches until the queue is empty."""
        in_flight: collections.deque[tuple[_Plan, Launch]] = collections.deque()
        while (plan := self._take()) or in_flight:
            if plan:
                with self._recovering(replica, plan):
                    in_flight.append((plan, self._launch(replica, plan)))
            if in_flight and (not plan or len(in_flight) == _BATCHES_IN_FLIGHT):
                with self._recovering(replica, in_flight[0][0]):
                    self._finish(replica, *in_flight.popleft())

    def _take(self) -> _Plan | None:
        with self._lock:
            if not (front := self._queue.front()):
                return None
            plan = self._plan(front)
            self._queue.take(list(plan.parts))
            self._has_room.notify_all()
            if self.waiting and self._workers[1:]:
                self._wake_a_worker()
        return plan

    def _plan(self, parts: list[Part]) -> _Plan:
        """The batch for as many of these texts as suit one."""
        (entry, start, _), offsets = parts[0], offsets_of(parts)
        is_remainder = start > 0 or entry.continues
        size = self._ladder.choose(offsets, self._compiled[entry.kind], is_remainder=is_remainder)
        edges = itertools.pairwise(size.fill(offsets))
        return _Plan(size, [list(between(parts, *row)) for row in edges])

    def _as_one_batch(self, entry: Entry) -> _Plan | None:
        if entry.count == 1:
            return self._alone(entry, 0)
        if entry.tokens_left > self._ladder.most_tokens:
            return None
        plan = self._plan([Part(entry, 0, entry.count)])
        return plan if any(part.stop == entry.count for part in plan.parts) else None

    def _alone(self, entry: Entry, text: int) -> _Plan:
        size = self._ladder.smallest_for(entry.texts.ids.lengths[text], self._compiled[entry.kind])
        return _Plan(size, [[Part(entry, text, text + 1)]])

    def _launch(self, replica: Replica, plan: _Plan) -> Launch:
        kind = plan.rows[0][0].entry.kind
        with jax.default_matmul_precision(kind.matmul_precision):
            launch = replica.launch(kind.computation.function, plan.size, plan.rows)
        self._compiled[kind].add(plan.size)
        with self._lock:
            for part in plan.parts:
                part.entry.make_room_for(launch.output)
        return launch

    def _finish(self, replica: Replica, plan: _Plan, launch: Launch) -> None:
        parts = list(plan.parts)
        _land(plan, launch)
        is_shared = len(parts) > 1 or parts[0].text_count > 1
        for part in parts:
            # A text that overflows may spoil its neighbours, so each then gets a batch to itself.
            for text in part.spoilt():
                alone = self._alone(part.entry, text)
                if is_shared:
                    _land(alone, self._launch(replica, alone))
                part.entry.is_finite[text] = np.isfinite(alone.rows[0][0].results).all()
            if part.entry.on_progress:
                part.entry.on_progress(part.text_count)
        if self.on_batch:
            self.on_batch(sum(part.text_count for part in parts), int(offsets_of(parts)[-1]))
        self.failure = None
        for part in parts:
            with self._lock:
                part.entry.done += part.text_count
                future = part.entry.future if part.entry.done == part.entry.count else None
            if future:
                with contextlib.suppress(InvalidStateError):  # It has been cancelled.
                    future.set_result(part.entry.results())

    @contextlib.contextmanager
    def _recovering(self, replica: Replica, plan: _Plan) -> Iterator[None]:
        """A batch's error goes to its caller. Several callers first try again, each alone."""
        try:
            yield
        except Exception as error:
            self.failure = error
            if len({part.entry for part in plan.parts}) > 1:
                for alone in (_Plan(plan.size, [[part]]) for part in plan.parts):
                    with self._recovering(replica, alone):
                        self._finish(replica, alone, self._launch(replica, alone))
            elif future := plan.rows[0][0].entry.future:
                with contextlib.suppress(InvalidStateError):
                    future.set_exception(error)

    def _forget(self, entry: Entry) -> None:
        with self._lock:
            self._queue.discard(entry)
            entry.future = None
            self._has_room.notify_all()


def _entry(computation: Computation, texts: Texts, options: dict[str, Any]) -> Entry:
    forks.check()
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return Entry(Kind(computation, precision), texts, **options)


def _land(plan: _Plan, launch: Launch) -> None:
    """Copies a batch's results to its entries. Those of a lone part go there with no stop."""
    first, *others = plan.parts
    if not others:
        return launch.copy_to(first.results)
    output, targets = launch.output, [[part.results for part in row] for row in plan.rows]
    used = output.shape[1] if plan.size.rows > 1 else sum(map(len, targets[0]))
    launch.copy_to(values := np.empty((plan.size.rows, used, *output.shape[2:]), output.dtype))
    for row, of_row in zip(values, targets, strict=True):
        for target in of_row:
            target[...], row = row[: len(target)], row[len(target) :]
