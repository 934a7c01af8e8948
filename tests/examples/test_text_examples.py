"""Search and the server, against the oracles."""

import json
import re
import subprocess
import sys
import urllib.error
import urllib.request

import jax
import numpy as np
import pytest
import text_oracles
from text_checkpoints import AWKWARD, checkpoint, classifier

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = AWKWARD[:5]
# On an accelerator the examples compute in 16 bits.
TOLERANCE = 1e-4 if jax.default_backend() == "cpu" else 1e-2


@pytest.mark.hub(EMBEDDER, RERANKER)
def test_search_finds_the_paragraph_that_answers(run, tmp_path):
    (tmp_path / "pets.md").write_text("# Pets\n\nCats sleep all day.\n\nDogs need walks.\n")
    (tmp_path / "more").mkdir()
    (tmp_path / "more" / "rivers.txt").write_bytes(
        b"\xef\xbb\xbfRain.\r\n\r\nThe Seine is in Paris."
    )
    report = run("search.py", tmp_path, "Which river is in the French capital?", "--top", 1)
    assert report.endswith("rivers.txt\nThe Seine is in Paris.\n\n")


def address_in(log):
    lines = []
    for line in log:
        if address := re.search(r"http://127\.0\.0\.1:\d+", line):
            return address[0]
        lines.append(line)
    pytest.fail(f"The server ended before it listened:\n{''.join(lines)}")


@pytest.fixture
def server(examples):
    models = "--embedder", checkpoint(), "--reranker", classifier("score")
    command = sys.executable, examples / "server.py", *models, "--port", "0"
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield address_in(process.stderr)
        finally:
            process.terminate()


def post(address, body, **headers):
    headers |= {"Content-Type": "application/json"}
    request = urllib.request.Request(address, json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        return error.code


def test_the_server_answers_openais_client_and_refuses_too_much(server):
    client = pytest.importorskip("openai").OpenAI(base_url=f"{server}/v1", api_key="unused")
    expected = text_oracles.embeddings(checkpoint(), TEXTS, normalize_embeddings=True)
    for options in {}, {"encoding_format": "float"}:
        data = client.embeddings.create(model="any", input=TEXTS, **options).data
        np.testing.assert_allclose([each.embedding for each in data], expected, 0, TOLERANCE)

    scores = text_oracles.relevance(classifier("score"), [("Who?", text) for text in TEXTS])
    hits = post(f"{server}/rerank", {"query": "Who?", "documents": TEXTS, "top_n": 2})["results"]
    found = [(hit["relevance_score"], scores[hit["index"]]) for hit in hits]
    np.testing.assert_allclose(found, np.sort(scores)[[[-1, -1], [-2, -2]]], 0, TOLERANCE)

    assert post(f"{server}/v1/embeddings", {"input": ["a"] * 2049}) == 422
    assert post(f"{server}/v1/embeddings", {"input": "a"}, **{"Content-Length": 2**23}) == 413
    assert post(f"{server}/rerank", {"query": "a", "documents": [None]}) == 422
