"""The search example."""

import runpy
from unittest import mock

import numpy as np
import pytest
import scipy.stats
import text_oracles
from retrieval_checkpoints import splade
from text_checkpoints import checkpoint, classifier

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"


@pytest.mark.hub(EMBEDDER, RERANKER)
def test_search_finds_the_paragraph_that_answers(run, tmp_path):
    (tmp_path / "pets.md").write_text("# Pets\n\nCats sleep all day.\n\nDogs need walks.\n")
    (tmp_path / "more").mkdir()
    (tmp_path / "more" / "rivers.txt").write_bytes(
        b"\xef\xbb\xbfRain.\r\n\r\nThe Seine is in Paris."
    )
    report = run("search.py", tmp_path, "Which river is in the French capital?", "--top", 1)
    assert report.endswith("rivers.txt\nThe Seine is in Paris.\n\n")


def test_passages_with_no_word_of_the_query_all_rank_last(examples):
    ranks = runpy.run_path(str(examples / "search.py"))["ranks"]
    scores = np.float32([0, 2, 0, 0, 5, 0])
    embedder = mock.Mock(**{"similarity.return_value": scores[None]})
    np.testing.assert_array_equal(ranks(embedder, "", []), scipy.stats.rankdata(-scores, "max"))


@pytest.mark.full
def test_hybrid_search_fuses_both_rankings(run, tmp_path):
    words = ["red", "blue", "cat", "dog", "Paris", "wet", "night"]
    texts, query = [f"{a} {b}" for a in words for b in words], "red cat in Paris"
    (tmp_path / "all.txt").write_text("\n\n".join(texts))
    fused = np.zeros(len(texts))
    for name, kind in (checkpoint(), "SentenceTransformer"), (splade(), "SparseEncoder"):
        model = text_oracles.sentence_model(name, kind)
        scores = model.similarity(model.encode_query([query]), model.encode_document(texts))[0]
        fused[scores.argsort(descending=True)] += 1 / np.arange(61, 61 + len(texts))
    models = "--embedder", checkpoint(), "--sparse", splade(), "--reranker", classifier("score")
    found = run("search.py", tmp_path, query, "--top", 99, *models).splitlines()[1::3]
    assert {*found} == {texts[index] for index in np.argsort(-fused)[:30]}
