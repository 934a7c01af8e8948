"""Sparse and multi-vector embedders over HTTP, against sentence-transformers."""

import functools
import threading

import numpy as np
import pytest
import text_oracles
from retrieval_checkpoints import QUERY_LENGTH, splade, stanford
from servers import TOLERANCE, nothing_compiles, receive, serving, wait_until
from text_checkpoints import LONG, TEXTS

from jaxops.text import _late_interaction

assert_close = functools.partial(np.testing.assert_allclose, rtol=0, atol=TOLERANCE)


@pytest.fixture(scope="module")
def server():
    with serving("splade", "colbert") as server:
        yield server


@functools.cache
def colbert():
    return text_oracles.sentence_model(stanford(), "MultiVectorEncoder")


# The second is large enough to be streamed.
@pytest.mark.parametrize(("path", "prompt"), [("/embed_sparse", None), ("/", "query")])
def test_embed_sparse(server, path, prompt):
    texts = TEXTS if prompt else TEXTS[:2]
    theirs = text_oracles.sentence_model(splade(), "SparseEncoder").encode(texts, prompt)
    with nothing_compiles():
        found = server.post(path, inputs=texts, prompt_name=prompt)
    for entries, expected in zip(found, theirs.to_dense().numpy(), strict=True):
        indices, values = ([x[key] for x in entries] for key in ("index", "value"))
        assert indices == sorted({*indices})
        assert all(values)
        assert_close(np.bincount(indices, values, len(expected)), expected)


@pytest.mark.parametrize("prompt", [None, "document", "query"])
def test_embed_all_gives_documents_unless_the_prompt_is_the_querys(server, prompt):
    encode = colbert().encode_query if prompt == "query" else colbert().encode_document
    with nothing_compiles():
        found = server.post("/embed_all", inputs=TEXTS, prompt_name=prompt)
    for ours, theirs in zip(found, encode(TEXTS), strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize(("query", "texts"), [("Where is Paris?", TEXTS[:3]), (LONG, TEXTS)])
def test_the_rerank_routes_give_max_sim(server, query, texts):
    vectors = colbert().encode_query([query]), colbert().encode_document(texts)
    expected = colbert().similarity(*vectors)[0].numpy()
    with nothing_compiles():
        hits = server.post("/rerank", query=query, texts=texts)
        coheres = server.post("/v2/rerank", query=query, documents=texts)["results"]
    for found, key in (hits, "score"), (coheres, "relevance_score"):
        assert_close([x[key] for x in found], np.sort(expected)[::-1])
        assert_close([x[key] for x in found], expected[[x["index"] for x in found]])


def test_scoring_holds_up_no_other_client(server, monkeypatch):
    started, gate, scores = threading.Event(), threading.Event(), _late_interaction.scores

    def slow_scores(*arguments):
        started.set()
        assert gate.wait(20)
        return scores(*arguments)

    monkeypatch.setattr(_late_interaction, "scores", slow_scores)
    ranking = server.send("/rerank", {"query": "a", "texts": ["b"]})
    wait_until(started.is_set)
    assert server.ask("/health").status == 200
    gate.set()
    assert receive(ranking).status == 200


def test_a_large_query_and_large_documents_give_their_room_back(server):
    batcher = server.app.models[1].batcher
    wait_until(lambda: not server.app._open_calls)
    room = batcher._large_room
    answer = server.ask("/rerank", {"query": LONG, "texts": [LONG, "red"]})
    assert answer.headers["x-truncated-inputs"] == "2"
    wait_until(lambda: not server.app._open_calls)
    assert batcher._large_room == room


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/embed", {"inputs": "a"}, 424, "the sparse embedder splade"),
        ("/v1/embeddings", {"input": "a"}, 424, "the multi-vector embedder colbert"),
        ("/embed_sparse", {"inputs": "a", "prompt_name": "title"}, 422, "title"),
        ("/rerank", {"query": "a", "texts": []}, 400, "empty"),
        (
            "/rerank",
            {"query": LONG, "texts": ["a"], "truncate": False},
            422,
            f"The query is longer than max_length, which is {QUERY_LENGTH}",
        ),
    ],
)
def test_refusals(server, path, body, status, message):
    answer = server.ask(path, body)
    assert answer.status == status
    assert message in str(answer.body)


def test_info(server):
    assert server.ask("/info").body["model_type"] == {"embedding": {"pooling": "splade"}}
