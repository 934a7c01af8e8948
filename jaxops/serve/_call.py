"""A route, and one call of it."""

import dataclasses
import operator
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from jaxops.serve._errors import Refusal, too_many
from jaxops.serve._fields import MODEL, Field, Json
from jaxops.serve._http import Headers, Receive, until_gone
from jaxops.serve._models import Model
from jaxops.serve._settings import Settings
from jaxops.text.task import TextError

# Even an empty text has its special tokens and its answer, which cost as much as these characters.
_SIZE_OF_A_TEXT = 64
# A request that gets an answer for each token counts as this many times its size.
PER_TOKEN = 16


class Call:
    """Runs a request's texts on its model, and keeps the figures for headers and metrics."""

    model: Model

    def __init__(self, settings: Settings, receive: Receive) -> None:
        self.settings, self._receive, self.started = settings, receive, time.perf_counter()
        self.token_counts: list[int] = []
        self.seconds: Sequence[float] = (0, 0, 0)
        self._characters = self._cut = self._size = self._reserved = 0

    @property
    def is_large(self) -> bool:
        return self._reserved > 0

    def admit(self, items: list[Any], cost: int = 1) -> None:
        """Refuses too few or too many texts, pairs or lists of ids, or those that find no room."""
        if not items:
            raise Refusal(400, "There are no inputs: the list is empty.")
        if len(items) > (most := self.settings.max_client_batch_size):
            raise too_many(len(items), most)
        before = self._characters
        for item in items:
            self._characters += len(item[0]) + len(item[1]) if type(item) is tuple else len(item)
        self._size = cost * (self._characters - before) + _SIZE_OF_A_TEXT * len(items)
        if self._size > self.model.batcher.small_size:
            self.model.batcher.reserve(self._size)
            self._reserved += self._size

    def close(self) -> None:
        """Once the answer is sent, since it takes memory until then."""
        if self._reserved:
            self.model.batcher.release(self._reserved)

    async def compute(self, function: Callable[[], Any]) -> Any:
        """Work on the admitted items that needs no device."""
        return await self.model.batcher.compute(self._size, function)

    async def run(self, items: list[Any], options: Json, cost: int = 1) -> Any:
        """An answer for each item. The `options` are `Task.prepare`'s."""
        self.admit(items, cost)
        if options.get("truncate") is None:
            options["truncate"] = self.settings.auto_truncate
        if len(items) == 1 or len(types := dict.fromkeys(map(type, items))) == 1:
            return await self._run(items, range(len(items)), options)
        answers: dict[int, Any] = {}
        for kind in types:
            places = [place for place, item in enumerate(items) if type(item) is kind]
            found = await self._run([items[place] for place in places], places, options)
            answers.update(zip(places, found, strict=True))
        return [answers[place] for place in range(len(items))]

    def headers(self) -> Headers:
        tokenizing, queued, running = self.seconds
        headers = [
            self.model.header,
            (b"x-compute-tokens", b"%d" % sum(self.token_counts)),
            (b"x-compute-characters", b"%d" % self._characters),
            (b"x-total-time", b"%d" % (1e3 * (time.perf_counter() - self.started))),
            (b"x-tokenization-time", b"%d" % (1e3 * tokenizing)),
            (b"x-queue-time", b"%d" % (1e3 * queued)),
            (b"x-inference-time", b"%d" % (1e3 * running)),
        ]
        return [*headers, (b"x-truncated-inputs", b"%d" % self._cut)] if self._cut else headers

    async def _run(self, items: list[Any], places: Sequence[int], options: Json) -> Any:
        try:
            answered = await self.model.batcher.submit(items, self._size, options, self._until_gone)
        except TextError as error:
            raise Refusal(422, f"The input at index {places[error.index]} {error.cause}") from None
        if not all(answered.is_finite):
            raise Refusal(
                424,
                f"The input at index {places[answered.is_finite.index(False)]} gives a result that "
                "is not finite. If float16 overflowed, start the server with --dtype bfloat16.",
            )
        self.token_counts += answered.token_counts
        self._cut += sum(answered.is_cut)
        self.seconds = [*map(operator.add, self.seconds, answered.seconds)]
        return answered.answers

    async def _until_gone(self) -> None:
        await until_gone(self._receive)


@dataclasses.dataclass
class Route:
    """A POST route.

    Attributes:
        kinds: of the models that fit it.
        answer: takes the call and the fields' values. Its result may hold arrays and generators.
        example: a body, for the OpenAPI document and the line that the server prints.
    """

    summary: str
    kinds: Sequence[str]
    fields: Mapping[str, Field]
    answer: Callable[[Call, Json], Awaitable[Any]]
    example: Json

    def __post_init__(self) -> None:
        self.fields = {**self.fields, **MODEL}
