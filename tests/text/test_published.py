"""Published checkpoints for each job, against the oracles in float32."""

import numpy as np
import pytest
import text_oracles
from text_checkpoints import AWKWARD, LONG
from text_oracles import EXACT, assert_same_scores, assert_same_spans

from jaxops import text

TEXTS = [*AWKWARD, LONG * 5]
STORY = "Zoë Müller 🙂 left Düsseldorf for 東京 in May, and joined the United Nations."


def published(*names):
    marks = [
        [pytest.mark.hub(name), *[pytest.mark.full] * ("MiniLM" not in name)] for name in names
    ]
    cases = [pytest.param(name, marks=own) for name, own in zip(names, marks, strict=True)]
    return pytest.mark.parametrize("name", cases)


@published(
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
    "ibm-granite/granite-embedding-small-english-r2",
)
def test_embeddings(name):
    ours = text.Embedder(name, **EXACT).encode(TEXTS)
    np.testing.assert_allclose(ours, text_oracles.embeddings(name, TEXTS), 0, 1e-4)


@published("cross-encoder/ms-marco-MiniLM-L6-v2", "mixedbread-ai/mxbai-rerank-xsmall-v1")
def test_relevance(name):
    pairs = [("Where did Ada go?", document) for document in TEXTS]
    ours = text.Reranker(name, **EXACT).predict(pairs)
    np.testing.assert_allclose(ours, text_oracles.relevance(name, pairs), 0, 1e-3)


@published("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
def test_classes(name):
    ours = text.Classifier(name, **EXACT)(TEXTS)
    assert_same_scores(ours, text_oracles.classes(name, TEXTS), 1e-3)


@published("cross-encoder/nli-deberta-v3-xsmall")
def test_zero_shot(name):
    arguments = [x for x in TEXTS if x], ["travel", "weather"]
    ours = text.ZeroShotClassifier(name, **EXACT)(*arguments)
    assert_same_scores(ours, text_oracles.zero_shot(name, *arguments), 1e-3)


@published("dslim/bert-base-NER")
def test_entities(name):
    *found, long = text.EntityTagger(name, **EXACT)([STORY, *TEXTS])
    for ours, theirs in zip(found, text_oracles.entities(name, [STORY, *AWKWARD]), strict=True):
        assert_same_spans(ours, theirs, 1e-3)
    assert [entity["word"] for entity in long] == ["Paris"] * 60
    theirs = text_oracles.pipeline("token-classification", name)(
        STORY, aggregation_strategy="first"
    )
    assert [(x["start"], x["end"]) for x in found[0]] == [(x["start"], x["end"]) for x in theirs]


@published("distilbert/distilbert-base-cased-distilled-squad")
def test_answers(name):
    answerer, questions = text.QuestionAnswerer(name, **EXACT), ["Who left?", "What did she join?"]
    expected = [text_oracles.answer(name, question, STORY) for question in questions]
    assert_same_spans(answerer(questions, STORY), expected, 1e-3)


@published("dslim/bert-base-NER")
def test_an_odd_character_shifts_no_entity(name):
    found = text.EntityTagger(name)("Breaking‼️ Ada Lovelace went to Paris with Charles Babbage.")
    assert [entity["word"] for entity in found] == ["Ada Lovelace", "Paris", "Charles Babbage"]


@published("distilbert/distilbert-base-cased-distilled-squad")
def test_a_fact_is_found_wherever_it_stands(name):
    town = [
        "The town lies in a wide valley between two ranges of hills.",
        "Farmers bring apples and pears to the market every autumn.",
        "The old bridge was repaired after a flood in 1902.",
        "In winter the road over the pass is often closed.",
    ] * 15
    fact, answerer = "The railway arrived in 1887.", text.QuestionAnswerer(name)
    contexts = [" ".join([*town[:at], fact, *town[at:]]) for at in range(0, 61, 6)]
    found = answerer("When did the railway arrive?", contexts)
    assert answerer.max_length == 384
    assert [each["answer"] for each in found] == ["1887"] * len(contexts)
