"""The trainer knows no family, so each kind of model must work through the same calls."""

import numpy as np
import published_layouts as layouts
import pytest
import text_oracles
from training_data import COLOURS, PHRASES, QUIET, TEXTS, weights_in

from jaxops import train

pytestmark = pytest.mark.full
SHORT = {"epochs": 4, "batch_size": 12, "learning_rate": 0.002, "held_out": 0, **QUIET}
NEW = ["red cat dog wet", "blue night Paris wet"]


def saved_after_learning(result, folder):
    assert result.history[-1]["loss"] < result.history[1]["loss"]
    result.save(folder)
    return folder


@pytest.mark.parametrize(
    ("layout", "head", "lora"),
    [
        ("qwen2.5", "ForCausalLM", False),
        ("llama-2", "ForCausalLM", True),
        ("nomic-embed", "", 4),
        ("gte-multilingual", "", False),
    ],
)
def test_a_classifier(tmp_path, layout, head, lora):
    folder = layouts.model_folder(layout, head)
    result = train.classifier(folder, TEXTS[:24], COLOURS[:24], lora=lora, **SHORT)
    expected = text_oracles.classes(saved_after_learning(result, tmp_path), NEW)
    text_oracles.assert_same_scores(result(NEW), expected)


def test_a_regressor_whose_head_has_no_bias():
    folder, labels = layouts.model_folder("qwen2.5", "ForCausalLM"), [900.0, 300.0] * 12
    result = train.classifier(folder, TEXTS[:24], labels, **SHORT | {"epochs": 30})
    assert [x["score"] for x in result(TEXTS[:24])] == pytest.approx(labels, abs=150)


@pytest.mark.parametrize("layout", ["qwen3-embedding", "embeddinggemma", "qwen2.5"])
def test_an_embedder(tmp_path, layout):
    """The last is a bare causal LM with a chat template."""
    is_bare = layout == "qwen2.5"
    folder = (
        layouts.model_folder(layout, "ForCausalLM") if is_bare else layouts.embedder_folder(layout)
    )
    anchors, positives, once = PHRASES[:12], TEXTS[:24:2], SHORT | {"max_length": 96}
    result = train.embedder(folder, anchors, positives, **once)
    before = text_oracles.sentence_model(folder)
    queries = before.encode_query(anchors, batch_size=1)
    scores = 20 * before.similarity(queries, before.encode_document(positives, batch_size=1))
    loss = -scores.log_softmax(1).diag().mean().item()
    assert result.history[1]["loss"] == pytest.approx(loss, rel=1e-4)
    after = text_oracles.sentence_model(saved_after_learning(result, tmp_path))
    expected = after.encode_query(NEW, batch_size=1)
    np.testing.assert_allclose(result.encode_query(NEW), expected, 1e-4, 1e-4)


@pytest.mark.parametrize(("is_bare", "lora"), [(False, False), (False, True), (True, False)])
def test_a_causal_reranker(tmp_path, is_bare, lora):
    torch = pytest.importorskip("torch")
    bare = layouts.model_folder("qwen3-reranker", "ForCausalLM")
    folder = bare if is_bare else layouts.causal_reranker()
    pairs, scores = [("cat", x) for x in TEXTS[:12]], [1.0, 0.0] * 6
    result = train.reranker(folder, pairs, scores, lora=lora, **SHORT)
    before = text_oracles.sentence_model(folder, "CrossEncoder")
    logits = before.predict(pairs, activation_fn=torch.nn.Identity(), convert_to_tensor=True)
    loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, torch.tensor(scores))
    assert result.history[1]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    expected = text_oracles.relevance(saved_after_learning(result, tmp_path), pairs)
    np.testing.assert_allclose(result.predict(pairs), expected, 1e-4, 1e-4)
    assert weights_in(tmp_path).keys() == weights_in(folder).keys()
