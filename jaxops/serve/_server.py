"""Listens, loads the models, and serves until it is told to stop."""

import asyncio
import gc
import json
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, cast

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from jaxops.serve._app import ROUTES, App
from jaxops.serve._models import Model
from jaxops.serve._settings import Settings
from jaxops.serve._tei import OWN_PATHS

# Longer than the 60 s for which load balancers keep an idle connection, so they close it first.
_KEEP_ALIVE_SECONDS = 75
# A client that sends or reads nothing for this long, in mid-request, loses its connection.
_STALL_SECONDS = 60
# How long the loop may keep the GIL from a device's worker. Python's 5 ms are several batches.
_SWITCH_SECONDS = 2e-4


def serve(settings: Settings, load: Callable[[], Sequence[Model]]) -> None:
    """It listens while `load` runs, so that a taken port is an error at once and probes get 503."""
    app, errors = App(settings), list[BaseException]()
    server = http_server(app)

    def start() -> None:
        try:
            models = load()
            notice = "Compiling each size of batch can take minutes. Later starts are quicker."
            print(notice, file=sys.stderr)
            app.start(models)
        except BaseException as error:
            errors.append(error)
            server.should_exit = True
            return
        # Or else a full collection walks the models and JAX's caches, and stalls every request.
        gc.freeze()
        sys.setswitchinterval(_SWITCH_SECONDS)
        print(_greeting(app, listener), file=sys.stderr, flush=True)

    with listen(settings) as listener:
        # uvicorn finishes the open requests, and then passes the signal on to this handler.
        signal.signal(signal.SIGTERM, lambda *_: None if app.models else os._exit(0))
        threading.Thread(target=start, daemon=True).start()
        try:
            server.run([listener])
        finally:
            gc.unfreeze()
    if errors:
        raise errors[0]


def listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.hostname else socket.AF_INET
    listener = socket.create_server((settings.hostname, settings.port), family=family)
    # Headers and body are two writes, and the second must not wait for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _JoinedWrites:
    """A transport that sends an answer's head along with its body, which saves a system call."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._head = transport, b""
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        # Only a model's answer is sure to have a body. That to HEAD has none.
        if data.startswith(b"HTTP/") and b"x-compute-tokens" in data:
            self._head = data
        else:
            data, self._head = self._head + data, b""
            self._transport.write(data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class _Protocol(HttpToolsProtocol):
    """uvicorn waits for ever for a stalled client, which keeps its room and holds up SIGTERM."""

    _stall: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(cast(Any, _JoinedWrites(transport)))

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._stall:
            self._stall.cancel()

    def data_received(self, data: bytes) -> None:
        # Java's client offers HTTP/2 by default, and httptools drops the body of any such request.
        if data.startswith(b"POST "):
            data = data.replace(b"\r\nUpgrade: h2c\r\n", b"\r\n", 1)
        super().data_received(data)
        self._watch_for_stall()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_for_stall()

    def _watch_for_stall(self) -> None:
        if self._stall:
            self._stall.cancel()
        if self._waits_for_client():
            self._stall = self.loop.call_later(_STALL_SECONDS, self._end_stall)

    def _end_stall(self) -> None:
        if self._waits_for_client():
            self.transport.abort()

    def _waits_for_client(self) -> bool:
        is_reading = self.cycle and self.cycle.more_body and not self.cycle.response_complete
        return bool(is_reading or self.flow.write_paused)


def http_server(app: App) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http=_Protocol,
        lifespan="off",
        ws="none",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    return uvicorn.Server(config)


def _greeting(app: App, listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    path = OWN_PATHS[app.models[0].kind]
    key = ' -H "Authorization: Bearer $API_KEY"' * (app.settings.api_key is not None)
    body = f"-H 'Content-Type: application/json' -d '{json.dumps(ROUTES[path].example)}'"
    names = ", ".join(model.name for model in app.models)
    return f"Serving {names} at {address}\nTry: curl {address}{path}{key} {body}"
