"""Other people's clients, unchanged. Each gets the server's address, and fetches nothing else."""

import numpy as np
import pytest
import text_oracles
from huggingface_hub import InferenceClient
from servers import FOLDERS, TOLERANCE, embedder, serving
from text_checkpoints import TEXTS


def assert_right(vectors, **options):
    expected = text_oracles.embeddings(embedder(), TEXTS, **options)
    np.testing.assert_allclose(vectors, expected, 0, TOLERANCE)


def test_openai(server):
    openai = pytest.importorskip("openai")
    client = openai.OpenAI(base_url=f"{server.address}/v1", api_key="unused")
    for options in {}, {"encoding_format": "float"}:
        data = client.embeddings.create(model="any", input=TEXTS, **options).data
        assert_right([each.embedding for each in data])
    data = client.embeddings.create(model="any", input=TEXTS, dimensions=8).data
    assert_right([each.embedding for each in data], truncate_dim=8, normalize_embeddings=True)
    assert [model.id for model in client.models.list()] == [*FOLDERS][:4]
    assert client.models.retrieve("tagger").id == "tagger"
    with pytest.raises(openai.NotFoundError, match="no other model"):
        client.models.retrieve("another/model")
    with pytest.raises(openai.UnprocessableEntityError, match="check_embedding_ctx_length"):
        client.embeddings.create(model="any", input=[[5, 6]])


def test_hugging_face(server):
    client = InferenceClient(server.address, token="unused")
    assert_right(client.feature_extraction(TEXTS, prompt_name="query"), prompt="query: ")
    first, *others = text_oracles.embeddings(embedder(), TEXTS)
    cosines = client.sentence_similarity(TEXTS[0], TEXTS[1:])
    np.testing.assert_allclose(cosines, others @ first, 0, TOLERANCE)
    client = InferenceClient(server.address, provider="hf-inference", token="unused")
    assert client.health_check() and client.get_endpoint_info()["served_model_name"] == "embedder"
    with serving("tagger") as own:
        found = InferenceClient(own.address, token="unused").token_classification(TEXTS[0])
    (expected,) = text_oracles.entities(FOLDERS["tagger"](), TEXTS[:1])
    assert [entity.word for entity in found] == [entity["word"] for entity in expected] != []


def test_hugging_face_gets_a_list_of_labels():
    (expected,) = text_oracles.classes(FOLDERS["classifier"](), TEXTS[:1])
    with serving("classifier") as own:
        classify = InferenceClient(own.address, token="unused").text_classification
        found = {each.label: each.score for each in classify(TEXTS[0])}
        text_oracles.assert_same_scores([found], [expected], TOLERANCE)
        assert [each.label for each in classify(TEXTS[0], top_k=2)] == [*expected][:2]
        powers = np.exp([each.score for each in classify(TEXTS[0], function_to_apply="none")])
        np.testing.assert_allclose(powers / powers.sum(), [*expected.values()], 0, TOLERANCE)
        assert [each["label"] for each in own.post("/", inputs=TEXTS[0])] == [*expected]


def test_an_offer_of_http_2_is_passed_over():
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    with serving("embedder") as own:
        status, _, body = own.ask("/embed", {"inputs": TEXTS}, **offer)
    assert status == 200, body
    assert_right(body)


@pytest.mark.full
@pytest.mark.parametrize("version", ["Client", "ClientV2"])
def test_cohere(server, version):
    client = getattr(pytest.importorskip("cohere"), version)("unused", base_url=server.address)
    hits = client.rerank(model="rerank-v3.5", query="Who?", documents=TEXTS[:6], top_n=3).results
    scores = text_oracles.relevance(FOLDERS["reranker"](), [("Who?", x) for x in TEXTS[:6]])
    assert [hit.index for hit in hits] == np.argsort(-scores)[:3].tolist()
    found = [hit.relevance_score for hit in hits]
    np.testing.assert_allclose(found, np.sort(scores)[:-4:-1], 0, TOLERANCE)


@pytest.mark.full
def test_langchain(server):
    # Without the last option it would download OpenAI's tokenizer, and send its ids.
    client = pytest.importorskip("langchain_openai").OpenAIEmbeddings(
        base_url=f"{server.address}/v1", api_key="unused", check_embedding_ctx_length=False
    )
    assert_right(client.embed_documents(TEXTS))
    assert_right([client.embed_query(text) for text in TEXTS])


@pytest.mark.full
def test_llama_index(server):
    module = pytest.importorskip("llama_index.embeddings.text_embeddings_inference")
    client = module.TextEmbeddingsInference("any", base_url=server.address)
    assert_right(client.get_text_embedding_batch(TEXTS))
