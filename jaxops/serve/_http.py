"""Bodies in and out of ASGI."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import numpy as np
import orjson

from jaxops.serve._errors import ClientGone, Refusal

Headers = list[tuple[bytes, bytes]]
Receive = Callable[[], Awaitable[dict[str, Any]]]
Send = Callable[[dict[str, Any]], Awaitable[None]]

_JSON = b"application/json"
# A large answer gives the loop a turn after each chunk of this many bytes.
_CHUNK = 2**17
_dumps = functools.partial(orjson.dumps, default=list, option=orjson.OPT_SERIALIZE_NUMPY)


async def read_json(receive: Receive, stated_length: bytes, limit: int) -> Any:
    body, has_more = bytearray(), True
    while max(len(body), int(stated_length)) <= limit:
        if not has_more:
            try:
                return orjson.loads(body)
            except orjson.JSONDecodeError as error:
                raise Refusal(400, f"The body is not valid JSON in UTF-8: {error}.") from None
        if (message := await receive())["type"] == "http.disconnect":
            raise ClientGone
        body += message["body"]
        has_more = message.get("more_body", False)
    raise Refusal(413, f"A body may have {limit} bytes. Send fewer inputs in each request.")


async def until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def send_bytes(send: Send, status: int, headers: Headers, body: bytes, media: bytes) -> None:
    headers = [*headers, (b"content-type", media), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def send_json(send: Send, status: int, headers: Headers, value: Any) -> Awaitable[None]:
    return send_bytes(send, status, headers, _dumps(value), _JSON)


async def stream_json(receive: Receive, send: Send, headers: Headers, value: Any) -> None:
    """Writes a large value in chunks, no faster than the client reads them, and until it leaves."""
    headers = [*headers, (b"content-type", _JSON)]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    # It ends by itself, since a finished answer reads as a disconnection too.
    chunk, gone = bytearray(), asyncio.create_task(until_gone(receive))
    for piece in _pieces(value, splits_dict=True):
        chunk += piece
        if len(chunk) >= _CHUNK:
            await send({"type": "http.response.body", "body": bytes(chunk), "more_body": True})
            chunk.clear()
            await asyncio.sleep(0)
            if gone.done():
                return
    await send({"type": "http.response.body", "body": bytes(chunk)})


def _pieces(value: Any, *, splits_dict: bool = False) -> Iterator[bytes]:
    """Its JSON, a vector or a record at a time."""
    if splits_dict and type(value) is dict:
        for index, (key, each) in enumerate(value.items()):
            yield b"%c%b:" % (b"," if index else b"{", _dumps(key))
            yield from _pieces(each)
        yield b"}"
    elif isinstance(value, list | Iterator) or (type(value) is np.ndarray and value.ndim > 1):
        yield b"["
        for index, each in enumerate(value):
            if index:
                yield b","
            yield from _pieces(each)
        yield b"]"
    else:
        yield _dumps(value)
