"""Servers on loopback in this process, and a small client for them."""

import contextlib
import functools
import http.client
import json
import threading
import time
from typing import Any, NamedTuple
from unittest import mock

import jax
import text_oracles
from published_layouts import causal_reranker
from retrieval_checkpoints import splade, stanford
from text_checkpoints import checkpoint, classifier, tagger

from jaxops._engine import ladder
from jaxops.cli.commands import parse
from jaxops.serve import Model, Settings
from jaxops.serve._app import App
from jaxops.serve._server import http_server, listen
from jaxops.text.auto import task_class

# In float32, which a GPU computes in TF32.
TOLERANCE = 1e-4 if jax.default_backend() == "cpu" else 1e-2
DEVICES = jax.local_devices()[:2]
PROMPTS = {"query": "query: ", "document": ""}


@functools.cache
def embedder():
    """A sentence-transformers folder that has prompts and ends in Normalize."""
    model = text_oracles.sentence_model(checkpoint())
    from sentence_transformers.sentence_transformer.modules import Normalize

    model.append(Normalize())
    model.prompts = PROMPTS
    model.save(str(folder := checkpoint().with_name("served embedder")), create_model_card=False)
    return folder


FOLDERS = {
    "embedder": embedder,
    "reranker": lambda: classifier("score"),
    "classifier": lambda: classifier("red", "green", "blue"),
    "tagger": tagger,
    "splade": splade,
    "colbert": stanford,
    "other": lambda: checkpoint(family="roberta"),
    "causal": causal_reranker,
    "regressor": lambda: classifier("stars", problem_type="regression"),
}


@functools.cache
def task(name):
    folder = FOLDERS[name]()
    devices = DEVICES if name == "embedder" else DEVICES[:1]
    # A server compiles every size of batch, so these have only two.
    few_sizes = mock.patch.multiple(ladder, _CPU_SIZES=(64,), _CPU_SPARE_SIZES=())
    # A GPU's further workers would each take a batch from the queue that `stalled` holds up.
    with few_sizes, mock.patch("jaxops._engine.engine._WORKERS_PER_GPU", 1):
        return task_class(folder)(
            folder, dtype="float32", implementation="xla", max_batch_tokens=512, devices=devices
        )


class Answer(NamedTuple):
    status: int
    headers: Any
    body: Any


class Server:
    def __init__(self, port, app=None):
        self.port, self.app, self.address = port, app, f"http://127.0.0.1:{port}"

    def send(self, path, body=None, method=None, **headers):
        """Returns the connection, without waiting for the answer."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def ask(self, *arguments, **headers):
        return receive(self.send(*arguments, **headers))

    def post(self, path, **fields):
        answer = self.ask(path, fields)
        assert answer.status == 200, answer.body
        return answer.body

    def metrics(self):
        lines = self.ask("/metrics").body.splitlines()
        return {line.split()[0]: float(line.split()[1]) for line in lines if line[0] != "#"}


def receive(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        body = response.read().decode()
    is_json = body and response.headers["content-type"] == "application/json"
    return Answer(response.status, response.headers, json.loads(body) if is_json else body)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def serving(*names, flags=()):
    settings = Settings.from_options(parse(["serve", "--port", "0", *flags]))
    app = App(settings)
    if names:
        app.start([Model(task(name), str(FOLDERS[name]()), name, settings) for name in names])
    server = http_server(app)
    with listen(settings) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield Server(listener.getsockname()[1], app)
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def nothing_compiles():
    compiled = []

    def listener(event, *_, **__):
        compiled.extend([event] * ("compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert not compiled


@contextlib.contextmanager
def stalled(server):
    """Holds the embedder's devices, each at the end of a batch, so that later requests queue."""
    engine, gate, held = task("embedder").engine, threading.Event(), []
    before, engine.on_batch = engine.on_batch, lambda *_: (held.append(1), gate.wait())
    try:
        connections = []
        while len(held) < len(DEVICES):
            connections.append(server.send("/embed", {"inputs": ["a", "b"]}))
            wait_until(lambda: len(held) == len(connections))
        yield engine
    finally:
        engine.on_batch = before
        gate.set()
    assert {receive(connection).status for connection in connections} == {200}
