"""From the event loop to a task's engine, and back.

Python's cost for tokenising, queueing and decoding hardly depends on the number of texts. So short
requests that arrive in one turn of the loop, with the same options, take those steps as one group.
"""

import asyncio
import dataclasses
import functools
import math
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from jaxops._engine.queue import QueueFull, Results
from jaxops.serve._errors import ClientGone, Refusal, overloaded
from jaxops.text.request import Request
from jaxops.text.task import Task, TextError

T = TypeVar("T")

# Sizes here are in characters, since they are needed before anything is tokenised.
_CHARACTERS_PER_TOKEN = 4
_BATCHES_OF_LARGE_REQUESTS = 64
# Up to this size, the work takes less time than handing it to a thread.
_INLINE = 4096
# The loop also tokenises a larger group itself, if the last one says that it takes less than this.
_INLINE_SECONDS = 0.005
# The loop itself waits for a text of up to this many tokens, if the last took under this long.
_FEW_TOKENS, _QUICK_SECONDS = 128, 0.0015
# Watching a connection takes an asyncio task, so it starts once a request has waited this long.
_UNWATCHED_SECONDS = 0.025
# At a width of 1,024, the vectors of this many tokens take 256 MB.
_MOST_TOKEN_VECTORS = 2**16


class Answered(NamedTuple):
    """Each of the first four has an entry for each item."""

    answers: Any
    is_finite: list[bool]
    is_cut: list[bool]
    token_counts: list[int]
    # To tokenise, in the queue and on the device.
    seconds: tuple[float, float, float]


class _Member(NamedTuple):
    items: list[Any]
    size: int
    future: asyncio.Future[Answered]
    until_gone: Callable[[], Awaitable[None]]


@dataclasses.dataclass
class _Group:
    options: dict[str, Any]
    is_small: bool
    members: list[_Member] = dataclasses.field(default_factory=list)
    size: int = 0


class Batcher:
    """A request past `small_size` is large. Those have threads and a bound of their own."""

    def __init__(self, task: Task) -> None:
        self._task, batch_size = task, task.engine.most_tokens * _CHARACTERS_PER_TOKEN
        self.small_size, self._group_size = batch_size // 5, 3 * batch_size // 2
        # Above `small_size`, so a group of small requests that is halved has several.
        self._halved_size = batch_size // 2
        self._seconds_per_character = math.inf
        self._large_room = _BATCHES_OF_LARGE_REQUESTS * batch_size
        self._small_threads, self._large_threads = ThreadPoolExecutor(2), ThreadPoolExecutor(4)
        self._was_quick = False
        self._open: dict[tuple[Any, ...], _Group] = {}
        # The loop holds its tasks only weakly.
        self._running: set[asyncio.Task[None]] = set()

    def reserve(self, size: int) -> None:
        """Makes room for a large request, or refuses it before it has cost anything."""
        if self._large_room <= 0:
            raise overloaded()
        self._large_room -= size

    def release(self, size: int) -> None:
        self._large_room += size

    def submit(
        self,
        items: list[Any],
        size: int,
        options: dict[str, Any],
        until_gone: Callable[[], Awaitable[None]],
    ) -> asyncio.Future[Answered]:
        """The `items` are all of one type. `until_gone` returns once their client has left."""
        loop, key = asyncio.get_running_loop(), (type(items[0]), *options.items())
        if size > self.small_size:  # It goes alone.
            key += (object(),)
        if not (group := self._open.get(key)) or group.size + size > self._group_size:
            group = self._open[key] = _Group(options, is_small=size <= self.small_size)
            self._running.add(running := loop.create_task(self._run(key, group)))
            running.add_done_callback(self._running.discard)
        group.members.append(member := _Member(items, size, loop.create_future(), until_gone))
        group.size += size
        return member.future

    async def compute(self, size: int, function: Callable[[], T]) -> T:
        """In a thread, if it would stall the loop."""
        if size <= min(_INLINE, self.small_size):
            return function()
        return await self.in_thread(function, is_small=size <= self.small_size)

    def in_thread(self, function: Callable[[], T], *, is_small: bool) -> Awaitable[T]:
        threads = self._small_threads if is_small else self._large_threads
        return asyncio.get_running_loop().run_in_executor(threads, function)

    async def _run(self, key: tuple[Any, ...], group: _Group) -> None:
        if self._open.get(key) is group:
            del self._open[key]
        loop, running = asyncio.get_running_loop(), asyncio.current_task()
        watchers: list[asyncio.Task[None]] = []

        async def watch(member: _Member) -> None:
            await member.until_gone()
            _fail([member], ClientGone())
            if running and all(each.future.done() for each in group.members):
                running.cancel()

        def start_watching() -> None:
            watchers.extend(loop.create_task(watch(member)) for member in group.members)

        timer = loop.call_later(_UNWATCHED_SECONDS, start_watching)
        try:
            # Clients that are answered together come back together, and the device idles between
            # rounds. Halves fall out of step, so the device has one while the loop has the other.
            if group.is_small and group.size > self._halved_size and self._task.engine.is_idle:
                await self._answer_halves(group, group.members)
            else:
                await self._answer(group, group.members)
        finally:
            timer.cancel()
            for watcher in watchers:
                watcher.cancel()

    async def _answer(self, group: _Group, members: list[_Member]) -> None:
        """Members that cannot go together, as when one has a bad text, go in two halves."""
        try:
            started = time.perf_counter()
            request = await self._prepare(group, members)
            tokenizing = time.perf_counter() - started
            return await self._deliver(group, members, request, tokenizing)
        except QueueFull:
            return _fail(members, overloaded())
        except Exception as error:
            if not members[1:]:
                return _fail(members, error)
        await self._answer_halves(group, members)

    async def _answer_halves(self, group: _Group, members: list[_Member]) -> None:
        half = len(members) // 2
        await asyncio.gather(*(self._answer(group, x) for x in (members[:half], members[half:])))

    async def _prepare(self, group: _Group, members: list[_Member]) -> Request:
        items, size = [x for each in members for x in each.items], sum(x.size for x in members)

        def prepare() -> Request:
            started = time.perf_counter()
            request = self._task.prepare(items, **group.options)
            if size > _INLINE:
                self._seconds_per_character = (time.perf_counter() - started) / size
            return request

        is_quick = size * self._seconds_per_character < _INLINE_SECONDS
        try:
            if group.is_small and (is_quick or size <= _INLINE):
                request = prepare()
            else:
                request = await self.in_thread(prepare, is_small=group.is_small)
        except TextError:
            raise
        except (TypeError, ValueError) as error:
            raise Refusal(422, str(error)) from None
        tokens = request.texts.ids.tokens.size
        if tokens > _MOST_TOKEN_VECTORS and group.options.get("output") == "tokens":
            raise Refusal(422, f"This route takes {_MOST_TOKEN_VECTORS} tokens, but got {tokens}.")
        return request

    async def _results(self, group: _Group, request: Request) -> Results:
        """A lone client of a quick model is served on the loop, which saves waking two threads."""
        ids, engine = request.texts.ids, self._task.engine
        is_one_text = len(self._running) == len(group.members) == ids.lengths.size == 1
        is_lone = is_one_text and ids.tokens.size <= _FEW_TOKENS
        is_inline, self._was_quick = is_lone and self._was_quick, False
        try:
            if is_inline and request.computation:
                results = engine.run(request.computation, request.texts)
            else:
                future = self._task.submit(request, block=False, is_small=group.is_small)
                results = await asyncio.wrap_future(future)
        except QueueFull:
            raise
        except Exception as error:
            engine.failure = error
            raise Refusal(424, f"The device failed: {error}") from None
        self._was_quick = is_lone and results.inference_seconds < _QUICK_SECONDS
        return results

    async def _deliver(
        self, group: _Group, members: list[_Member], request: Request, tokenizing: float
    ) -> None:
        finish = functools.partial(request.finish, results := await self._results(group, request))
        answers, *arrays = (
            finish() if group.is_small else await self.in_thread(finish, is_small=False)
        )
        is_finite, is_cut, counts = (array.tolist() for array in arrays)
        seconds, own = (tokenizing, results.queue_seconds, results.inference_seconds), slice(0)
        for member in members:
            own = slice(own.stop, own.stop + len(member.items))
            if not member.future.done():
                answered = Answered(answers[own], is_finite[own], is_cut[own], counts[own], seconds)
                member.future.set_result(answered)


def _fail(members: list[_Member], error: Exception) -> None:
    for member in members:
        if not member.future.done():
            member.future.set_exception(error)
