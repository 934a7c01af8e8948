"""`Reranker`, `Classifier` and `ZeroShotClassifier`, against their oracles."""

import shutil

import numpy as np
import pytest
import text_oracles
import tokenizers
from packaging.version import Version
from text_checkpoints import AWKWARD, LONG, NLI, TEXTS, checkpoint, classifier, each_tokenizer
from text_oracles import EXACT, assert_same_scores

from jaxops.text import Classifier, Reranker, ZeroShotClassifier

HALF = "red cat " * 20
PAIRS = [
    *(("Where is Paris?", text) for text in TEXTS if text),
    (LONG, "red cat"),
    (LONG, LONG + "blue dog"),
    ("a " + HALF, HALF),
]
# Before this version, the library cut each text to the limit first, and so lost which was longer.
if Version(tokenizers.__version__) >= Version("0.23.3"):
    PAIRS.append(("a " + LONG, LONG))


@each_tokenizer
def test_pairs_have_their_types_and_lose_the_longer_text_first(family):
    folder = classifier("score", family=family)
    ours = Reranker(folder, **EXACT).predict(PAIRS)
    np.testing.assert_allclose(ours, text_oracles.relevance(folder, PAIRS), 0, 1e-4, strict=True)


def test_ranking_under_the_checkpoints_own_activation():
    folder = classifier(
        "score", sbert_ce_default_activation_function="torch.nn.modules.linear.Identity"
    )
    documents, reranker = AWKWARD[:6], Reranker(folder, **EXACT)
    expected = text_oracles.sentence_model(folder, "CrossEncoder").rank("Who?", documents, top_k=3)
    text_oracles.assert_same_spans(reranker.rank("Who?", documents, top_k=3), expected)
    assert reranker.rank("Who?", []) == []


@pytest.mark.parametrize(
    ("labels", "problem"),
    [("abc", None), ("a", None), ("a", "regression"), ("abc", "multi_label_classification")],
)
def test_scores_suit_the_problem(labels, problem):
    folder = classifier(*labels, problem_type=problem)
    classify = Classifier(folder, **EXACT)
    for items in TEXTS, PAIRS:
        assert_same_scores(classify(items), text_oracles.classes(folder, items))
    assert_same_scores([classify("red")], text_oracles.classes(folder, ["red"]))
    assert classify([]) == []


@pytest.mark.parametrize(
    ("names", "labels", "options"),
    [
        (NLI, ["red", "blue cat", "dog"], {}),
        (NLI, ["red", "blue cat"], {"multi_label": True, "hypothesis_template": "{} is wet"}),
        (("entailment", "not_entailment"), ["red"], {}),
    ],
)
def test_zero_shot(names, labels, options):
    folder, texts = classifier(*names), [text for text in TEXTS if text]
    ours = ZeroShotClassifier(folder, **EXACT)(texts, labels, **options)
    assert_same_scores(ours, text_oracles.zero_shot(folder, texts, labels, **options))


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([], {}, "labels must be one or more different names"),
        (["a", "a"], {}, "labels must be one or more different names"),
        (["a"], {"hypothesis_template": "no place"}, "hypothesis_template must have one"),
        (["a", LONG], {}, r"labels\[1\] leaves no room"),
    ],
)
def test_bad_labels_are_refused(labels, options, message):
    with pytest.raises(ValueError, match=message):
        ZeroShotClassifier(classifier(*NLI))("red", labels, **options)


def test_a_model_for_another_job_is_refused():
    with pytest.raises(ValueError, match="A reranker has one logit, but this model has 3"):
        Reranker(classifier(*NLI))
    with pytest.raises(ValueError, match="Zero-shot needs an NLI model"):
        ZeroShotClassifier(classifier(*"abc"))
    with pytest.raises(ValueError, match="no trained"):
        Classifier(checkpoint())


def with_logits_near(folder, target, logits):
    """A copy whose logits are too large for a sigmoid or a softmax to tell apart."""
    model = pytest.importorskip("transformers").AutoModelForSequenceClassification
    model = model.from_pretrained(folder)
    model.classifier.bias.data += model.classifier.bias.new_tensor(logits)
    model.save_pretrained(shutil.copytree(folder, target))
    return target


def test_ranking_goes_by_logits_that_a_sigmoid_rounds_to_one(tmp_path):
    folder, documents = with_logits_near(classifier("score"), tmp_path / "a", [20]), AWKWARD[:6]
    theirs = text_oracles.sentence_model(folder, "CrossEncoder")
    logits = theirs.predict([("Who?", text) for text in documents], activation_fn=lambda x: x)
    hits = Reranker(folder, **EXACT).rank("Who?", documents)
    assert [hit["corpus_id"] for hit in hits] == np.argsort(-logits).tolist() != [*range(6)]
    assert {hit["score"] for hit in hits} == {1}


@pytest.mark.parametrize(
    ("problem", "logits"), [("multi_label_classification", [30, 50, 40]), (None, [0, 400, 200])]
)
def test_so_does_the_order_of_labels(tmp_path, problem, logits):
    folder = with_logits_near(classifier(*"abc", problem_type=problem), tmp_path / "a", logits)
    assert list(Classifier(folder, **EXACT)("red")) == ["b", "c", "a"]


def test_one_string_of_labels_is_split_at_commas():
    folder, labels = classifier(*NLI), "dog, blue cat,"
    ours = ZeroShotClassifier(folder, **EXACT)
    assert_same_scores(ours(["red"], labels), text_oracles.zero_shot(folder, ["red"], labels))
    assert list(ours("red", [labels])) == [labels]


def test_a_tuple_that_may_be_a_pair_is_refused():
    with pytest.raises(ValueError, match="two texts or one pair"):
        Classifier(classifier(*NLI))(("red", "cat"))
