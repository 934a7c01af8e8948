"""`EntityTagger` and `QuestionAnswerer`, whose results index the user's own string."""

import numpy as np
import pytest
import text_oracles
from text_checkpoints import (
    AWKWARD,
    ENTITIES,
    LONG,
    checkpoint,
    classifier,
    each_tokenizer,
    reader,
    tagger,
)
from text_oracles import EXACT, assert_same_spans

from jaxops.text import EntityTagger, QuestionAnswerer


@each_tokenizer
def test_entities(family):
    found = EntityTagger(tagger(family), **EXACT)(AWKWARD)
    assert any(found)
    for ours, theirs in zip(found, text_oracles.entities(tagger(family), AWKWARD), strict=True):
        assert_same_spans(ours, theirs)


@each_tokenizer
def test_answers(family):
    found = QuestionAnswerer(reader(family), **EXACT)("Who?", AWKWARD[:6])
    expected = [text_oracles.answer(reader(family), "Who?", text) for text in AWKWARD[:6]]
    assert_same_spans(found, expected)


def windows_of(words):
    """With max_length=26 a window has 24 tokens, and the next starts 12 later."""
    starts = [*range(0, len(words) - 24, 12), len(words) - 24]
    return [(start, " ".join(words[start : start + 24])) for start in starts]


# Each is one token of one character.
WORDS = np.random.default_rng(0).choice(list("abcdeilnrst"), 60).tolist()


def test_each_word_of_a_long_text_goes_by_the_window_that_it_is_deepest_in():
    tag, labels = text_oracles.pipeline("token-classification", tagger()), {}
    for start, window in windows_of(WORDS):
        for index, token in enumerate(tag(window, ignore_labels=[])):
            depth = min(index, 23 - index)
            labels[start + index] = max(labels.get(start + index, (-1,)), (depth, token["entity"]))
    found = ["O"] * len(WORDS)
    for entity in EntityTagger(tagger(), max_length=26, **EXACT)(" ".join(WORDS)):
        for index in range(entity["start"] // 2, entity["end"] // 2 + 1):
            found[index] = entity["entity_group"]
    assert found == [labels[index][1].rpartition("-")[2] for index in range(len(WORDS))]
    assert len(set(found)) > 1 and set(found) <= {x[2:] or x for x in ENTITIES}


def test_a_blank_context_has_an_empty_answer_and_a_long_question_is_cut():
    answerer = QuestionAnswerer(reader())
    assert answerer("Who?", " ") == {"answer": "", "score": 0.0, "start": 0, "end": 0}
    with pytest.warns(UserWarning, match="1 text was cut"):
        answer = answerer(LONG, LONG)
    assert answer["answer"] == LONG[answer["start"] : answer["end"]] != ""
    with pytest.raises(ValueError, match="There are 2 questions, but 1 contexts"):
        answerer(["a", "b"], ["c"])


@pytest.mark.parametrize("job", [EntityTagger, QuestionAnswerer])
def test_another_jobs_head_is_refused_though_it_fits(job):
    with pytest.raises(ValueError, match="no trained"):
        job(classifier("a", "b"))


def test_an_adapter_for_another_job_is_refused(tmp_path):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(str(checkpoint()))
    peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS")).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="ForSequenceClassification, so it has no trained head"):
        EntityTagger(tmp_path)


def test_a_type_may_have_a_hyphen():
    folder = checkpoint("ForTokenClassification", ("B-E-MAIL", "I-E-MAIL"))
    (expected,) = text_oracles.entities(folder, ["red cat"])
    assert_same_spans(EntityTagger(folder, **EXACT)("red cat"), expected)
