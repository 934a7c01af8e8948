"""What sentence-transformers and transformers answer, in float32 on the CPU."""

import functools

import numpy as np
import pytest

EXACT = {"dtype": "float32"}


@functools.cache
def pipeline(task, name):
    return pytest.importorskip("transformers").pipeline(task, str(name), device="cpu", **EXACT)


def sentence_model(name, kind="SentenceTransformer"):
    library = pytest.importorskip("sentence_transformers")
    return getattr(library, kind)(str(name), device="cpu", model_kwargs=dict(EXACT))


def embeddings(name, texts, **options):
    return sentence_model(name).encode(texts, **options)


def relevance(name, pairs):
    return sentence_model(name, "CrossEncoder").predict(pairs)


def classes(name, items):
    given = [x if isinstance(x, str) else {"text": x[0], "text_pair": x[1]} for x in items]
    found = pipeline("text-classification", name)(given, top_k=None, truncation=True)
    return [{each["label"]: each["score"] for each in scores} for scores in found]


def zero_shot(name, texts, labels, **options):
    found = pipeline("zero-shot-classification", name)(texts, labels, **options)
    return [dict(zip(each["labels"], each["scores"], strict=True)) for each in found]


def entities(name, texts):
    """Ours never include the spaces that some tokenizers count as part of a word."""

    def sliced(text, entity):
        word = text[entity["start"] : entity["end"]]
        start = entity["start"] + len(word) - len(word.lstrip())
        return entity | {"word": word.strip(), "start": start, "end": start + len(word.strip())}

    tag = pipeline("token-classification", name)
    found = [[sliced(text, x) for x in tag(text, aggregation_strategy="first")] for text in texts]
    return [[entity for entity in each if entity["word"]] for each in found]


def answer(name, question, context):
    """By trying every span, since transformers has no pipeline for this any more."""
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(name, **EXACT)
    inputs = tokenizer(question, context, return_offsets_mapping=True, return_tensors="pt")
    offsets = inputs.pop("offset_mapping")[0].tolist()
    inside = [index for index, part in enumerate(inputs.sequence_ids()) if part == 1]
    starts, ends = (x[0, [0, *inside]].softmax(0)[1:].tolist() for x in model(**inputs)[:2])
    score, first, last = max(
        (starts[i] * ends[j], inside[i], inside[j])
        for i in range(len(inside))
        for j in range(i, min(i + 30, len(inside)))
    )
    span = context[offsets[first][0] : offsets[last][1]]
    start = offsets[first][0] + len(span) - len(span.lstrip())
    span = span.strip()
    return {"answer": span, "score": score, "start": start, "end": start + len(span)}


def assert_same_scores(ours, theirs, tolerance=1e-4):
    assert list(map(list, ours)) == list(map(list, theirs))
    np.testing.assert_allclose(
        *([[*x.values()] for x in side] for side in (ours, theirs)), 0, tolerance
    )


def assert_same_spans(ours, theirs, tolerance=1e-4):
    assert ours == [x | {"score": pytest.approx(float(x["score"]), abs=tolerance)} for x in theirs]
