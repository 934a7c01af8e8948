"""The ASGI application: keys, origins, limits and routing."""

import contextlib
import hmac
import logging
import traceback
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from jaxops.serve import _cohere, _openai, _tei
from jaxops.serve._call import Call, Route
from jaxops.serve._descriptions import info, openapi
from jaxops.serve._errors import ClientGone, Refusal, overloaded, plain_error
from jaxops.serve._fields import read
from jaxops.serve._http import Headers, Receive, Send, read_json, send_bytes, send_json, stream_json
from jaxops.serve._metrics import MEDIA_TYPE, Metrics
from jaxops.serve._models import EMBEDDERS, Model, choose
from jaxops.serve._settings import Settings

ROUTES = _tei.ROUTES | _openai.ROUTES | _cohere.ROUTES
_MODELS = "/v1/models/"
_ONE_MODEL = _MODELS + "{id}"
_OPENAI_PATHS = (*_openai.ROUTES, "/v1/models")
_HEADERS_OF_REFUSALS = {401: [(b"www-authenticate", b"Bearer")], 429: [(b"retry-after", b"1")]}
_log = logging.getLogger("jaxops.serve")


class App:
    """It answers 503 until it is given its models."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.models = settings, list[Model]()
        self.metrics = Metrics(lambda: sum(model.task.engine.waiting for model in self.models))
        self._origins = {origin.encode() for origin in settings.cors_allow_origin or ()}
        self._open_calls = 0

    def start(self, models: Sequence[Model]) -> None:
        """Compiles every size of batch, and only then takes requests."""
        has_prompt = self.settings.default_prompt or self.settings.default_prompt_name
        if has_prompt and all(model.kind not in EMBEDDERS for model in models):
            raise ValueError("A default prompt is for embedders, and none is served.")
        for model in models:
            model.warmup()
            model.task.engine.on_batch = self.metrics.on_batch
        self.models = list(models)

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Send) -> None:
        method, path, given = scope["method"], scope["path"], dict(scope["headers"])
        headers = self._cors_headers(given, method) if self._origins else []
        page = _PAGES.get(_ONE_MODEL if path.startswith(_MODELS) else path)
        try:
            if method == "POST" and (path in ROUTES or path == "/"):
                await self._post(path, given, headers, receive, send)
            elif method in ("GET", "HEAD") and page:
                if not page.is_open:
                    self._check_key(given)
                if isinstance(content := await page.content(self, path, receive), bytes):
                    await send_bytes(send, 200, headers, content, MEDIA_TYPE)
                else:
                    await send_json(send, 200, headers, content)
            elif not (allowed := ["GET"] * bool(page) + ["POST"] * (path in ROUTES)):
                raise Refusal(404, "There is no such route. /openapi.json lists them.")
            elif method == "OPTIONS":
                await send_json(send, 200, headers, {})
            else:
                headers.append((b"allow", ", ".join(allowed).encode()))
                raise Refusal(405, f"This route takes {' or '.join(allowed)}.")
        except ClientGone:
            pass
        except Exception as error:
            refusal = error if isinstance(error, Refusal) else _report(error)
            body = (_openai.error_body if path.startswith(_OPENAI_PATHS) else plain_error)(refusal)
            headers += _HEADERS_OF_REFUSALS.get(refusal.status, [])
            await send_json(send, refusal.status, headers, body)

    def loaded(self) -> list[Model]:
        if not self.models:
            raise Refusal(503, "The models are still loading and compiling.")
        return self.models

    async def _post(
        self, path: str, given: dict[bytes, bytes], headers: Headers, receive: Receive, send: Send
    ) -> None:
        self.metrics.requests += 1
        try:
            self._check_key(given)
            models, settings = self.loaded(), self.settings
            # Before the body, to spare reading it, and after, as a slow sender holds no place.
            self._check_room()
            body = await read_json(
                receive, given.get(b"content-length", b"0"), settings.payload_limit
            )
            self._check_room()
            call, route = Call(settings, receive), _route_for(path, body, models[0])
            self._open_calls += 1
            try:
                values = read(route.fields, body, settings.max_client_batch_size)
                call.model = choose(models, route.kinds, values["model"])
                answer = await route.answer(call, values)
                self.metrics.on_success(call)
                if call.is_large:
                    await stream_json(receive, send, headers + call.headers(), answer)
                else:
                    await send_json(send, 200, headers + call.headers(), answer)
            finally:
                self._open_calls -= 1
                call.close()
        except Exception as error:
            kind = "dropped" if isinstance(error, ClientGone) else getattr(error, "kind", "Backend")
            self.metrics.failures[kind.lower()] += 1
            raise

    def _check_room(self) -> None:
        if self._open_calls >= self.settings.max_concurrent_requests:
            raise overloaded()

    def _check_key(self, given: dict[bytes, bytes]) -> None:
        if self.settings.api_key is None:
            return
        scheme, _, key = given.get(b"authorization", b"").partition(b" ")
        if not (
            scheme.lower() == b"bearer" and hmac.compare_digest(key, self.settings.api_key.encode())
        ):
            raise Refusal(401, "Send the server's key, in the header Authorization: Bearer KEY.")

    def _cors_headers(self, given: dict[bytes, bytes], method: str) -> Headers:
        headers, origin = [(b"vary", b"origin")], given.get(b"origin")
        if origin and (allowed := self._origins & {origin, b"*"}):
            headers += [
                (b"access-control-allow-origin", min(allowed)),
                (b"access-control-expose-headers", b"*"),
            ]
            if method == "OPTIONS":
                # The wildcard does not cover Authorization.
                headers.append((b"access-control-allow-headers", b"*, authorization, content-type"))
                headers.append((b"access-control-allow-methods", b"GET, POST"))
        return headers


def _route_for(path: str, body: Any, first: Model) -> Route:
    route = _tei.root_route(first.kind, body) if path == "/" else ROUTES[path]
    is_coheres = type(body) is dict and "documents" in body and "texts" not in body
    return _cohere.RERANK if is_coheres and route is ROUTES["/rerank"] else route


def _report(error: Exception) -> Refusal:
    """Logs where a bug is, but not its message, which may quote a user's text."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    _log.error("A request ended in %s:\n%s", type(error).__name__, frames)
    return Refusal(500, f"The server failed with {type(error).__name__}. Its log says where.")


async def _health(app: App, path: str, receive: Receive) -> Any:
    for model in app.loaded():
        if model.task.engine.failure:
            # A batch that succeeds clears the failure, and an unhealthy server is sent no others.
            probe = Call(app.settings, receive)
            probe.model = model
            with contextlib.suppress(Refusal), contextlib.closing(probe):
                await probe.run(["a"], {})
        if failure := model.task.engine.failure:
            raise Refusal(503, f"A device has failed: {failure}")
    return {"status": "ok"}


async def _info(app: App, path: str, receive: Receive) -> Any:
    return info(app.loaded()[0], app.settings)


async def _model_list(app: App, path: str, receive: Receive) -> Any:
    return _openai.model_list(app.loaded())


async def _one_model(app: App, path: str, receive: Receive) -> Any:
    return _openai.model_named(app.loaded(), path.removeprefix(_MODELS))


async def _metrics(app: App, path: str, receive: Receive) -> Any:
    return app.metrics.page()


async def _openapi(app: App, path: str, receive: Receive) -> Any:
    routes = ROUTES | {"/": _tei.root_route(app.loaded()[0].kind, None)}
    summaries = {own: page.summary for own, page in _PAGES.items()}
    return openapi(routes, summaries, app.settings.api_key is not None)


class _Page(NamedTuple):
    """A GET route. One that `is_open` needs no key."""

    summary: str
    content: Callable[[App, str, Receive], Awaitable[Any]]
    is_open: bool = False


_PAGES = {
    **dict.fromkeys(
        ("/health", "/ping", "/"), _Page("200 when it can serve, and else 503", _health, True)
    ),
    "/info": _Page("The first model, and the server's limits", _info),
    "/v1/models": _Page("OpenAI's list of models", _model_list),
    _ONE_MODEL: _Page("One entry of OpenAI's list of models", _one_model),
    "/metrics": _Page("Prometheus metrics", _metrics, True),
    "/openapi.json": _Page("This document", _openapi),
}
