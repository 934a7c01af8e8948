"""Many requests at once. A gate holds the device, so nothing here depends on speed."""

import asyncio
import contextlib
import json
import threading

import numpy as np
import pytest
import text_oracles
from servers import (
    DEVICES,
    TOLERANCE,
    embedder,
    nothing_compiles,
    receive,
    serving,
    stalled,
    task,
    wait_until,
)
from text_checkpoints import LONG, MAX_LENGTH

from jaxops.serve import _server
from jaxops.serve._http import stream_json

WORDS = [a + b for a in "abcde" for b in "ilnrstcd"]


def assert_right(answers, texts):
    expected = text_oracles.embeddings(embedder(), texts)
    np.testing.assert_allclose([answer[0] for answer in answers], expected, 0, TOLERANCE)


def test_requests_share_batches_with_no_thread_for_each():
    with serving("embedder") as server:
        with stalled(server) as engine:
            threads = threading.active_count()
            connections = [server.send("/embed", {"inputs": word}) for word in WORDS]
            wait_until(lambda: engine.waiting == len(WORDS))
            assert threading.active_count() <= threads
            assert server.metrics()["te_queue_size"] == len(WORDS)
        assert_right([receive(connection).body for connection in connections], WORDS)
        assert server.metrics()["te_batch_next_size_count"] < len(WORDS) / 4


@pytest.fixture
def group_sizes(monkeypatch):
    """How many texts are tokenised each time."""
    sizes, prepare = [], task("embedder").prepare

    def counted(items, **options):
        sizes.append(len(items))
        return prepare(items, **options)

    monkeypatch.setitem(vars(task("embedder")), "prepare", counted)
    return sizes


def embed_in_one_turn(server, inputs, **fields):
    """The statuses and bodies of requests that all arrive in one turn of the loop."""

    async def ask(each):
        sent, body = [], json.dumps({"inputs": each, **fields}).encode()
        messages = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})

        async def send(message):
            sent.append(message)

        await server.app({"method": "POST", "path": "/embed", "headers": []}, messages.get, send)
        return sent[0]["status"], json.loads(sent[1]["body"])

    async def all_at_once():
        return await asyncio.gather(*map(ask, inputs))

    return zip(*asyncio.run(all_at_once()), strict=True)


def test_a_bad_request_does_not_touch_those_that_are_tokenised_with_it(server, group_sizes):
    inputs = ["a", "," * 47, [5], [400], "b", "c"]
    statuses, bodies = embed_in_one_turn(server, inputs, truncate=False)
    assert statuses == (200, 422, 200, 422, 200, 200) and max(group_sizes) > 1
    assert "index 0" in bodies[1]["error"]
    assert_right([bodies[i] for i in (0, 4, 5)], ["a", "b", "c"])


@pytest.mark.parametrize(
    ("count", "is_idle", "expected"), [(9, True, [4, 5]), (9, False, [9]), (3, True, [3])]
)
def test_only_an_idle_device_gets_over_half_a_batch_in_halves(
    server, group_sizes, monkeypatch, count, is_idle, expected
):
    monkeypatch.setattr(type(task("embedder").engine), "is_idle", is_idle)
    # Half a batch is 1,024 characters here.
    texts = [f"{word} " * 50 for word in WORDS[:count]]
    statuses, bodies = embed_in_one_turn(server, texts)
    assert (set(statuses), sorted(group_sizes)) == ({200}, expected)
    assert_right(bodies, texts)


def test_one_large_request_stays_whole(server, group_sizes, monkeypatch):
    monkeypatch.setattr(type(task("embedder").engine), "is_idle", True)
    statuses, _ = embed_in_one_turn(server, [["a " * 75] * 9])
    assert (statuses, group_sizes) == ((200,), [9])


def test_past_the_limit_each_request_is_refused_at_once_and_then_it_recovers():
    limit = 4 + len(DEVICES)
    with serving("embedder", flags=["--max-concurrent-requests", str(limit)]) as server:
        with stalled(server) as engine:
            taken = [server.send("/embed", {"inputs": word}) for word in WORDS[:4]]
            wait_until(lambda: engine.waiting == 4)
            for word in WORDS:
                status, headers, body = server.ask("/embed", {"inputs": word})
                assert (status, headers["retry-after"], body["error_type"]) == (
                    429,
                    "1",
                    "Overloaded",
                )
            assert (server.ask("/health").status, engine.waiting) == (200, 4)
        assert_right([receive(connection).body for connection in taken], WORDS[:4])
        assert_right([server.post("/embed", inputs="a")], ["a"])


def test_bulk_work_has_its_own_bound_and_a_short_query_overtakes_it():
    with serving("embedder") as server:
        batches = []
        task("embedder").engine.on_batch = lambda _, tokens: batches.append(tokens)
        with stalled(server) as engine:
            bulk = server.send("/embed", {"inputs": [LONG] * 300})
            wait_until(lambda: engine.waiting == 300)
            assert server.ask("/embed", {"inputs": [LONG] * 2}).status == 429
            query = server.send("/embed", {"inputs": "a"})
            wait_until(lambda: engine.waiting == 301)
        assert_right([receive(query).body, receive(bulk).body], ["a", LONG])
        # The query's batch is the only one that is not made of whole long texts.
        place = next(place for place, tokens in enumerate(batches) if tokens % MAX_LENGTH)
        assert place < len(batches) / 2
        assert server.ask("/embed", {"inputs": [LONG] * 2}).status == 200


@pytest.mark.parametrize("inputs", [["a"], [LONG] * 300])
def test_a_request_whose_client_has_gone_leaves_the_queue(inputs):
    with serving("embedder") as server:
        with stalled(server) as engine:
            connection = server.send("/embed", {"inputs": inputs})
            wait_until(lambda: engine.waiting == len(inputs))
            connection.close()
            wait_until(lambda: engine.waiting == 0)
        assert server.ask("/embed", {"inputs": inputs}).status == 200
        assert server.metrics()['te_request_failure{err="dropped"}'] == 1


def test_a_client_that_stalls_in_its_body_is_cut_off(monkeypatch):
    monkeypatch.setattr(_server, "_STALL_SECONDS", 0.2)
    with serving("embedder") as server, pytest.raises(ConnectionError):
        receive(server.send("/embed", b"{", **{"Content-Length": "9"}))


def test_a_client_that_stalls_in_its_answer_gives_up_its_room(monkeypatch):
    monkeypatch.setattr(_server, "_STALL_SECONDS", 2)
    with serving("embedder") as server:
        connection = server.send("/tokenize", {"inputs": "a " * 300_000})
        with contextlib.closing(connection), contextlib.closing(connection.getresponse()):
            wait_until(lambda: server.ask("/embed", {"inputs": [LONG] * 2}).status == 200)


def test_no_more_of_an_answer_is_written_once_its_client_has_gone():
    async def gone(*_):
        return {"type": "http.disconnect"}

    records = iter(["a" * 1000] * 1000)
    asyncio.run(stream_json(gone, gone, [], records))
    assert len([*records]) > 500


def test_no_request_waits_for_the_compiler(server):
    with nothing_compiles():
        for path in "/embed", "/embed_all", "/predict", "/tag":
            for count in 1, 3, 9, 30, 100:
                server.post(path, inputs=[["a b c"] if path == "/predict" else "a b c"] * count)
        server.post("/embed", inputs=LONG, normalize=False, dimensions=3, prompt_name="query")
        server.post("/rerank", query="a", texts=[LONG] * 9)
