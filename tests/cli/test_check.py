"""`jaxops check` reports the distance of FP8 from what the oracles give in float32."""

import re

import numpy as np
import pytest
import text_oracles
from retrieval_checkpoints import splade, stanford
from text_checkpoints import AWKWARD, NLI, checkpoint, classifier, reader, tagger

from jaxops.cli import main
from jaxops.text import Classifier, Embedder
from jaxops.text.auto import task_class

TEXTS = AWKWARD[:5]
pytestmark = pytest.mark.usefixtures("command")


@pytest.fixture
def check(capfd):
    def check(model, *options):
        texts = [word for text in TEXTS for word in ("--text", text)]
        assert main(["check", str(model), *texts, "--precision", "fp8", *options]) == 0
        report = capfd.readouterr().out
        assert {"float32", "fp8"} <= set(re.findall(r"(\w+): [\d,]+ texts a second", report))
        return [
            float(x) for x in re.findall(r" (\d+\.?\d*(?:e-\d+)?)", report.rpartition("second")[2])
        ]

    return check


def test_an_embedders_cosines(check):
    ours = Embedder(checkpoint(), precision="fp8").encode(TEXTS, normalize_embeddings=True)
    cosines = (ours * text_oracles.embeddings(checkpoint(), TEXTS, normalize_embeddings=True)).sum(
        1
    )
    assert check(checkpoint()) == pytest.approx([cosines.mean(), cosines.min()], abs=2e-4)
    assert 0.99 < cosines.min() < 0.99995


@pytest.mark.parametrize("folder", [splade, stanford])
@pytest.mark.full
def test_those_of_sparse_and_multi_vector_embedders(check, folder):
    kind = "SparseEncoder" if folder is splade else "MultiVectorEncoder"
    theirs = text_oracles.sentence_model(folder(), kind).encode_document(TEXTS)
    ours = task_class(folder())(folder(), precision="fp8").encode_document(TEXTS)
    if folder is splade:
        ours, theirs = ours.toarray(), theirs.to_dense()
    pairs = zip(ours, map(np.asarray, theirs), strict=True)
    cosines = [np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pairs]
    assert check(folder()) == pytest.approx([np.mean(cosines), min(cosines)], abs=2e-4)


def test_a_classifiers_labels_and_scores(check):
    ours = Classifier(classifier(*NLI), precision="fp8")(TEXTS)
    pairs = list(zip(ours, text_oracles.classes(classifier(*NLI), TEXTS), strict=True))
    same = np.mean([next(iter(a)) == next(iter(b)) for a, b in pairs])
    change = max(abs(a[label] - b[label]) for a, b in pairs for label in NLI)
    assert check(classifier(*NLI)) == pytest.approx([100 * same, change], rel=0.05)


def test_one_label_is_a_score_for_texts_or_pairs(check):
    for options in (), ("--query", "Who?"):
        (change,) = check(classifier("score"), *options)
        assert 0 < change < 0.1


def test_spans_are_compared_too(check, command):
    for same, change in check(tagger()), check(reader(), "--query", "Who?"):
        assert same >= 40 and 0 < change < 0.1
    assert "takes pairs" in command("check", reader(), "--text", "a", status=2)[1]
