"""Bad requests, keys and origins."""

import json
import logging
import random

import numpy as np
import pytest
import text_oracles
from servers import TOLERANCE, embedder, serving, task
from text_checkpoints import LONG

from jaxops.serve import _batching
from jaxops.serve._app import ROUTES
from jaxops.text.request import Request

SECRET = "hunter2"


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/embed", b"", 400, "not valid JSON"),
        ("/embed", b'{"inputs": ["a", NaN]}', 400, "not valid JSON"),
        ("/embed", b'{"inputs": "\\ud800"}', 400, "not valid JSON"),
        ("/embed", b'{"inputs": "\xff"}', 400, "not valid JSON"),
        pytest.param("/embed", b"[" * 10**5 + b"]" * 10**5, 400, "not valid JSON", id="deep"),
        ("/embed", {"inputs": []}, 400, "empty"),
        ("/rerank", {"query": "a", "texts": []}, 400, "empty"),
        ("/predict", {"inputs": []}, 400, "empty"),
        ("/decode", {"ids": []}, 400, "empty"),
        ("/similarity", {"inputs": {"source_sentence": "a", "sentences": []}}, 400, "empty"),
        ("/nowhere", {}, 404, "no such route"),
        ("/info", {}, 405, "takes GET"),
        ("/embed", {"inputs": "a" * 2 * 10**6}, 413, "2000000 bytes"),
        ("/embed", ["a"], 422, "The body must be a JSON object"),
        ("/embed", {}, 422, "inputs is missing"),
        ("/embed", {"inputs": ["a", None]}, 422, "inputs must be a string or"),
        ("/embed", {"inputs": [True]}, 422, "inputs must be"),
        ("/embed", {"inputs": ["a"] * 2049}, 422, "2048 inputs"),
        ("/embed", {"inputs": [[5], "a", LONG], "truncate": False}, 422, "index 2 is longer"),
        ("/rerank", {"query": "a", "documents": [LONG], "truncate": False}, 422, "is longer"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "rank_fields": ["id"]}, 422, '["text"]'),
        ("/embed", {"inputs": "a", "truncation_direction": "up"}, 422, "left or right"),
        ("/embed", {"inputs": "a", "dimensions": 0}, 422, "above 0"),
        ("/embed", {"inputs": "a", "dimensions": 33}, 422, "vectors have 32"),
        ("/embed", {"inputs": "a", "prompt_name": "none"}, 422, "one of ['document', 'query']"),
        ("/embed", {"inputs": [5], "prompt_name": "query"}, 422, "no prompt_name"),
        ("/embed", {"inputs": [400]}, 422, "holds 400"),
        ("/embed", {"inputs": [[-1]]}, 422, "holds -1"),
        ("/embed", {"inputs": [[]]}, 422, "is empty"),
        ("/embed", {"inputs": ["a", "b", [5, 400]]}, 422, "index 2 must hold ids"),
        ("/embed", {"inputs": ["a", [5], [-1]]}, 422, "index 2 must hold ids"),
        ("/embed", {"inputs": ["a", []]}, 422, "index 1 is empty"),
        ("/embed_all", {"inputs": ["a " * 46] * 1400}, 422, "65536 tokens"),
        ("/decode", {"ids": [2**40]}, 422, "not in the vocabulary"),
        ("/predict", {"inputs": ["a", "b", "c"]}, 422, "inputs must be"),
        ("/similarity", {"inputs": {"sentences": ["a"]}}, 422, "inputs.source_sentence is missing"),
        ("/embed_sparse", {"inputs": "a"}, 424, "sparse"),
    ],
)
def test_a_refusal_names_its_cause(server, path, body, status, message):
    answer = server.ask(path, body)
    kind = {400: "Empty", 404: "NotFound", 405: "MethodNotAllowed", 424: "Backend"}
    assert (answer.status, answer.body["error_type"]) == (status, kind.get(status, "Validation"))
    assert message in answer.body["error"]


def test_openais_routes_refuse_in_their_own_form(server):
    status, _, body = server.ask("/v1/embeddings", {"input": [[5, 6]]})
    assert status == 422 and "check_embedding_ctx_length=False" in body["error"]["message"]
    status, _, body = server.ask("/v1/embeddings", b'{"input": ["a", NaN]}')
    assert (status, body["error"]["type"]) == (400, "Empty")


def test_a_body_in_chunks_has_the_same_limit(server):
    assert server.ask("/embed", iter([b'{"inputs":', b" " * 10**6, b'"a"}'])).status == 200
    assert server.ask("/embed", iter([b'{"inputs":', *[b" " * 10**6] * 2, b'"a"}'])).status == 413


def drawn(rng, depth=0):
    leaves = [None, True, False, 0, 1, 5, -1, 400, 2**32, 2**63, 10**30, 0.5, 1e308, "", SECRET]
    leaves += ["left", "query", "base64", "classifier", "\0\r\n", "🙂\u0301", f"{SECRET} " * 30]
    if depth > 2 or (kind := rng.random()) < 0.5:
        return rng.choice(leaves)
    if kind < 0.7:
        return [drawn(rng, depth + 1)] * rng.randrange(4)
    if kind < 0.9:
        return [drawn(rng, depth + 1) for _ in range(rng.randrange(4))]
    return {key: drawn(rng, depth + 1) for key in ("text", "source_sentence", "sentences")}


def test_no_body_gives_a_500_and_no_text_leaves_but_in_the_body(server, caplog, capfd):
    rng, statuses = random.Random(0), set()
    caplog.set_level(logging.DEBUG)
    for path, route in [*ROUTES.items(), ("/", ROUTES["/similarity"])] * 80:
        names = rng.sample([*route.fields], rng.randint(1, 2))
        body = json.dumps(route.example | {name: drawn(rng) for name in names}).encode()
        if rng.random() < 0.1:
            body = body.replace(bytes([rng.choice(body)]), rng.randbytes(1), 1)
        answer = server.ask(path, body)
        assert answer.status < 500 and SECRET not in str(answer.headers), (path, body)
        statuses.add(answer.status)
    assert statuses == {200, 400, 404, 422, 424}
    assert SECRET not in "".join([server.ask("/metrics").body, caplog.text, *capfd.readouterr()])


def test_a_bug_is_logged_without_its_message(server, monkeypatch, caplog):
    monkeypatch.setattr(Request, "finish", lambda *_: {}[SECRET.lower()])
    assert server.ask("/embed", {"inputs": SECRET}).status == 500
    assert "KeyError" in caplog.text and SECRET not in caplog.text


def test_a_result_that_is_not_finite_is_refused(server, monkeypatch):
    finish = Request.finish

    def spoilt(request, results):
        return finish(request, results._replace(is_finite=np.array([True, False])))

    monkeypatch.setattr(Request, "finish", spoilt)
    status, _, body = server.ask("/embed", {"inputs": ["a", "b"]})
    assert status == 424 and "index 1 gives a result that is not finite" in body["error"]


@pytest.mark.parametrize("quick_seconds", [0, 60], ids=["queued", "on the loop"])
def test_health_follows_the_device(server, monkeypatch, quick_seconds):
    def fail(*_):
        raise RuntimeError("It is gone.")

    monkeypatch.setattr(_batching, "_QUICK_SECONDS", quick_seconds)
    found, expected = server.post("/embed", inputs="a"), text_oracles.embeddings(embedder(), ["a"])
    np.testing.assert_allclose(
        [found, server.post("/embed", inputs="a")], [expected] * 2, 0, TOLERANCE
    )
    with monkeypatch.context() as patch:
        patch.setattr(task("embedder").engine, "_launch", fail)
        assert server.ask("/embed", {"inputs": "a"}).status == 424
        status, _, body = server.ask("/health")
        assert (status, body["error"]) == (503, "A device has failed: It is gone.")
    assert server.ask("/health").status == 200


def test_one_models_page_takes_the_methods_of_any_other_page(server):
    assert server.ask("/v1/models/tagger", None, "HEAD").status == 200
    answer = server.ask("/v1/models/tagger", {})
    assert (answer.status, answer.headers["allow"]) == (405, "GET")


def test_nothing_is_served_before_the_models_are_ready():
    with serving() as server:
        assert {server.ask(path).status for path in ("/health", "/ping", "/", "/info")} == {503}
        assert server.ask("/embed", {"inputs": "a"}).status == 503


def test_a_key_guards_all_but_health_and_metrics():
    with serving("embedder", flags=["--api-key", "key"]) as server:
        for header in {}, {"Authorization": "Bearer ke"}, {"Authorization": "Basic key"}:
            assert {server.ask(path, {}, **header).status for path in [*ROUTES, "/"]} == {401}
            pages = "/info", "/v1/models", "/v1/models/embedder"
            assert {server.ask(path, **header).status for path in pages} == {401}
        assert {server.ask(path).status for path in ("/health", "/ping", "/", "/metrics")} == {200}
        assert server.ask("/embed", {"inputs": "a"}, Authorization="Bearer key").status == 200


def test_only_the_origins_that_are_named_are_allowed(server):
    def allowed(server, origin):
        answers = (server.ask("/embed", *rest, Origin=origin) for rest in [(None, "OPTIONS"), [{}]])
        return [answer.headers["access-control-allow-origin"] for answer in answers]

    assert allowed(server, "http://a.test") == [None, None]
    with serving(
        "embedder", flags=["--cors-allow-origin", "http://a.test", "--api-key", "k"]
    ) as own:
        for path in "/embed", "/v1/models/embedder":
            assert own.ask(path, None, "OPTIONS", Origin="http://a.test").status == 200
        assert allowed(own, "http://a.test") == ["http://a.test"] * 2
        assert allowed(own, "http://b.test") == [None, None]
