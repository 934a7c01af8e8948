"""Each route's answers, against the oracles."""

import base64

import numpy as np
import pytest
import text_oracles
from servers import FOLDERS, TOLERANCE, embedder, serving
from text_checkpoints import AWKWARD, LONG, MAX_LENGTH, TEXTS, checkpoint

import jaxops


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, 0, TOLERANCE)
    assert np.shape(ours) == np.shape(theirs)


def tokenizer():
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(embedder())


def test_embed(server):
    expected = text_oracles.embeddings(embedder(), TEXTS)
    status, headers, vectors = server.ask("/embed", {"inputs": TEXTS, "unknown": 1})
    assert_close(vectors, expected)
    assert_close(server.post("/embed", inputs=TEXTS[0]), expected[:1])
    tokens = sum(map(len, tokenizer()(TEXTS, truncation=True).input_ids))
    assert int(headers["x-compute-tokens"]) == tokens
    assert int(headers["x-compute-characters"]) == sum(map(len, TEXTS))
    assert (status, headers["x-truncated-inputs"], headers["x-served-model"]) == (
        200,
        "1",
        "embedder",
    )
    parts = (int(headers[f"x-{part}-time"]) for part in ("tokenization", "queue", "inference"))
    assert int(headers["x-total-time"]) >= sum(parts)
    assert "x-truncated-inputs" not in server.ask("/embed", {"inputs": "a"}).headers


def test_the_options_of_embed(server):
    def embed(**fields):
        return server.post("/embed", inputs=TEXTS, **fields)

    plain = text_oracles.embeddings(checkpoint(), TEXTS)
    assert_close(embed(normalize=False), plain)
    assert_close(embed(normalize=False, dimensions=5), plain[:, :5])
    assert_close(embed(dimensions=5), plain[:, :5] / np.linalg.norm(plain[:, :5], 2, 1, True))
    assert_close(
        embed(prompt_name="query"), text_oracles.embeddings(embedder(), TEXTS, prompt="query: ")
    )
    from_the_left = text_oracles.sentence_model(embedder())
    from_the_left.tokenizer.truncation_side = "left"
    assert_close(embed(truncation_direction="Left"), from_the_left.encode(TEXTS))


def test_ids_are_inputs_too(server):
    ids, expected = tokenizer()(TEXTS[:3]).input_ids, text_oracles.embeddings(embedder(), TEXTS[:3])
    assert_close(server.post("/embed", inputs=ids[0]), expected[:1])
    assert_close(server.post("/embed", inputs=[ids[0], TEXTS[1], ids[2]]), expected)


def test_embed_all(server):
    expected = text_oracles.embeddings(embedder(), TEXTS, output_value="token_embeddings")
    for texts in TEXTS, TEXTS[6:7]:
        for text, ours in zip(texts, server.post("/embed_all", inputs=texts), strict=True):
            assert_close(ours, expected[TEXTS.index(text)].numpy())


def test_a_large_answer_comes_in_chunks(server):
    expected = np.tile(text_oracles.embeddings(embedder(), TEXTS[4:8]), (512, 1))
    _, headers, answer = server.ask("/v1/embeddings", {"input": TEXTS[4:8] * 512})
    assert headers["transfer-encoding"] == "chunked"
    assert [each["index"] for each in answer["data"]] == [*range(2048)]
    assert_close([each["embedding"] for each in answer["data"]], expected)


@pytest.mark.parametrize("path", ["/v1/embeddings", "/embeddings"])
def test_openais_embeddings(server, path):
    answer = server.post(
        path, input=TEXTS[0], model="text-embedding-3-small", encoding_format="base64"
    )
    vector = np.frombuffer(base64.b64decode(answer["data"][0].pop("embedding")), "<f4")
    assert_close(vector, text_oracles.embeddings(embedder(), TEXTS[0]))
    tokens = len(tokenizer()(TEXTS[0]).input_ids)
    assert answer == {
        "object": "list",
        "data": [{"object": "embedding", "index": 0}],
        "model": "embedder",
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def test_similarity(server):
    inputs = {"source_sentence": TEXTS[0], "sentences": TEXTS[1:]}
    for parameters in {}, {"prompt_name": "query"}:
        first, *others = text_oracles.embeddings(embedder(), TEXTS, **parameters)
        assert_close(
            server.post("/similarity", inputs=inputs, parameters=parameters), others @ first
        )


def test_a_causal_reranker_with_its_instructions():
    texts = ["the cat", "{{ a }}", "New York " * 90]
    oracle = text_oracles.sentence_model(FOLDERS["causal"](), "CrossEncoder")
    with serving("causal") as server:
        server.app.models[0].warmup()
        for fields, options in [
            ({}, {}),
            ({"instruction": "York"}, {"prompt": "York"}),
            ({"prompt_name": "code"}, {"prompt_name": "code"}),
        ]:
            expected = oracle.predict([("cats", text) for text in texts], **options)
            hits = server.post("/rerank", query="cats", texts=texts, **fields)
            assert_close([hit["score"] for hit in hits], expected[[hit["index"] for hit in hits]])
            hits = server.post("/v2/rerank", query="cats", documents=texts, **fields)["results"]
            assert_close([hit["relevance_score"] for hit in hits], np.sort(expected)[::-1])
        for path, body in [
            ("/rerank", {"query": "cats", "texts": texts, "truncate": False}),
            ("/rerank", {"query": "cats", "texts": texts, "prompt_name": "none"}),
            ("/predict", {"inputs": "a text that is no pair"}),
        ]:
            assert server.ask(path, body).status == 422


def test_rerank(server):
    scores = text_oracles.relevance(FOLDERS["reranker"](), [("Who?", x) for x in TEXTS[:6]])
    order = np.argsort(-scores).tolist()
    hits = server.post("/rerank", query="Who?", texts=TEXTS[:6])
    assert hits == [{"index": i, "score": pytest.approx(scores[i], abs=TOLERANCE)} for i in order]
    hits = server.post("/rerank", query="Who?", texts=TEXTS[:6], raw_scores=True, return_text=True)
    assert [hit["text"] for hit in hits] == [TEXTS[i] for i in order]
    assert_close([1 / (1 + np.exp(-hit["score"])) for hit in hits], scores[order])
    for path in "/rerank", "/v1/rerank", "/v2/rerank":
        documents = [{"text": TEXTS[0]}, *TEXTS[1:6]]
        answer = server.post(path, query="Who?", documents=documents, top_n=2)
        assert answer.keys() == {"id", "model", "usage", "results"}
        assert_close([hit.pop("relevance_score") for hit in answer["results"]], scores[order[:2]])
        assert answer["results"] == [
            {"index": i, "document": {"text": TEXTS[i]}} for i in order[:2]
        ]


def test_coheres_limit_on_a_documents_tokens_is_followed(server):
    documents, kept = ["red cat red cat red", "cat", ""], ["red cat", "cat", ""]
    scores = text_oracles.relevance(FOLDERS["reranker"](), [("Who?", x) for x in kept])
    hits = server.post("/v2/rerank", query="Who?", documents=documents, max_tokens_per_doc=2)
    found = {hit["document"]["text"]: hit["relevance_score"] for hit in hits["results"]}
    assert_close([found[document] for document in documents], scores)


def test_predict(server):
    def predict(inputs, **fields):
        return server.post("/predict", inputs=inputs, model="classifier", **fields)

    def scores(*answers):
        return [{each["label"]: each["score"] for each in answer} for answer in answers]

    one, pair = (text_oracles.classes(FOLDERS["classifier"](), [x])[0] for x in ("a", ("b", "c")))
    found = scores(predict("a"), predict(["a"]), predict(["b", "c"]), *predict([["b", "c"], ["a"]]))
    text_oracles.assert_same_scores(found, [one, one, pair, pair, one], TOLERANCE)
    powers = np.exp([each["score"] for each in predict("a", raw_scores=True)])
    assert_close(powers / powers.sum(), [*one.values()])
    (score,) = text_oracles.relevance(FOLDERS["reranker"](), [("b", "c")])
    found = server.post("/predict", inputs=["b", "c"])
    assert found == [{"label": "score", "score": pytest.approx(score, abs=TOLERANCE)}]


def test_a_regression_predicts_its_own_values_and_ranks_as_a_cross_encoder():
    folder, items = FOLDERS["regressor"](), ["a", ("b", "c")]
    with serving("regressor") as server:
        found = server.post("/predict", inputs=[["a"], ["b", "c"]])
        (ranked,) = server.post("/rerank", query="b", texts=["c"])
    expected = [each["stars"] for each in text_oracles.classes(folder, items)]
    assert_close([each["score"] for (each,) in found], expected)
    assert_close([ranked["score"]], text_oracles.relevance(folder, items[1:]))


def test_tag(server):
    expected = text_oracles.entities(FOLDERS["tagger"](), AWKWARD)
    found = server.post("/tag", inputs=AWKWARD) + server.post("/tag", inputs=AWKWARD[0])
    for ours, theirs in zip(found, expected + expected[:1], strict=True):
        text_oracles.assert_same_spans(ours, theirs, TOLERANCE)


def test_tokenize_and_decode(server):
    (tokens,) = server.post("/tokenize", inputs="東 red", prompt_name="query")
    ids = tokenizer()("query: 東 red").input_ids
    assert [token.pop("id") for token in tokens] == ids
    assert tokens[-3:] == [
        {"text": "東", "special": False, "start": 7, "stop": 10},
        {"text": "red", "special": False, "start": 11, "stop": 14},
        {"text": "[SEP]", "special": True, "start": None, "stop": None},
    ]
    long, empty = server.post("/tokenize", inputs=[LONG, ""], add_special_tokens=False)
    assert ([token["id"] for token in long], empty) == (tokenizer()(LONG).input_ids[1:-1], [])
    ids = tokenizer()("red cat").input_ids
    assert server.post("/decode", ids=ids) == ["red cat"]
    assert server.post("/decode", ids=[ids, []], skip_special_tokens=False) == [
        "[CLS] red cat [SEP]",
        "",
    ]


def test_a_request_goes_to_the_model_that_it_names():
    with serving("reranker", "embedder", "other") as server:
        for name, folder in (None, "embedder"), ("embedder", "embedder"), ("other", "other"):
            answer = server.post("/v1/embeddings", input="a", model=name)
            expected = text_oracles.embeddings(FOLDERS[folder](), "a", normalize_embeddings=True)
            assert_close(answer["data"][0]["embedding"], expected)
            assert answer["model"] == folder
        assert server.ask("/embed", {"inputs": "a", "model": "reranker"}).status == 404
        assert server.post("/", query="a", documents=["b"], model="any")["model"] == "reranker"
        assert server.ask("/tag", {"inputs": "a"})[::2] == (
            424,
            {
                "error": "This route is for taggers. The server has the reranker reranker, "
                "the embedder embedder, the embedder other.",
                "error_type": "Backend",
            },
        )
        labels = {"id2label": {"0": "score"}, "label2id": {"score": 0}}
        assert server.ask("/info").body["model_type"] == {"reranker": labels}


def test_the_servers_defaults_apply_until_a_request_says_otherwise():
    flags = "--default-prompt-name", "query", "--auto-truncate", "false"
    with serving("embedder", "tagger", flags=flags) as server:
        prompted, plain = text_oracles.embeddings(embedder(), ["query: a", "a"])
        assert_close(server.post("/embed", inputs="a"), [prompted])
        assert_close(server.post("/embeddings", input="a")["data"][0]["embedding"], prompted)
        assert_close(server.post("/embed", inputs="a", prompt_name="document"), [plain])
        assert server.ask("/embed", {"inputs": LONG, "truncate": None}).status == 422
        assert server.ask("/embed", {"inputs": LONG, "truncate": True}).status == 200
        assert server.ask("/tag", {"inputs": LONG}).status == 200


def test_info(server):
    assert server.ask("/info").body == {
        "model_id": str(embedder()),
        "model_sha": None,
        "model_dtype": "float32",
        "served_model_name": "embedder",
        "model_type": {"embedding": {"pooling": "mean"}},
        "max_concurrent_requests": 512,
        "max_input_length": MAX_LENGTH,
        "max_batch_tokens": 512,
        "max_client_batch_size": 2048,
        "auto_truncate": True,
        "version": jaxops.__version__,
    }


def test_each_example_in_the_openapi_document_fits_its_schema_and_is_answered(server):
    jsonschema, paths = pytest.importorskip("jsonschema"), server.ask("/openapi.json").body["paths"]
    assert {"/embed", "/v1/embeddings", "/v2/rerank", "/metrics"} <= paths.keys()
    assert [each["name"] for each in paths["/v1/models/{id}"]["get"]["parameters"]] == ["id"]
    for path, methods in paths.items():
        assert server.ask(path.format(id="tagger")).status == (200 if "get" in methods else 405)
        if "post" in methods:
            body = methods["post"]["requestBody"]["content"]["application/json"]
            jsonschema.validate(body["example"], body["schema"])
            assert server.ask(path, body["example"]).status == (424 if "sparse" in path else 200)


def test_metrics():
    with serving("embedder") as server:
        for inputs in "a", ["a b", "a b c"], [], 1:
            server.ask("/embed", {"inputs": inputs})
        found = server.metrics()
    expected = {
        "te_request_count": 4,
        "te_request_success": 2,
        'te_request_failure{err="empty"}': 1,
        'te_request_failure{err="validation"}': 1,
        "te_queue_size": 0,
        "te_request_duration_count": 2,
        "te_request_queue_duration_count": 2,
        "te_request_inference_duration_count": 2,
        'te_request_input_length_bucket{le="4.0"}': 2,
        "te_request_input_length_sum": 12,
        "te_batch_next_size_sum": 3,
        "te_batch_next_tokens_sum": 12,
    }
    assert {name: found.get(name) for name in expected} == expected
