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


def word_edges(text):
    """Where a word may start or end: by BERT's pre-tokenizer, and by Unicode's own properties."""
    regex = pytest.importorskip("regex")
    scripts = ["Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar"]
    without_spaces = "".join(rf"\p{{scx={script}}}" for script in scripts)
    splitter = pytest.importorskip("tokenizers").pre_tokenizers.BertPreTokenizer()
    # A mark goes with the character before it, so it is given that one's kind.
    bases = regex.sub(r"\S\p{M}+", lambda x: x[0][0] * len(x[0]), text)
    edges = {edge for _, span in splitter.pre_tokenize_str(bases) for edge in span}
    edges |= {edge for x in regex.finditer(f"[{without_spaces}]", bases) for edge in x.span()}
    return edges - {x.start() for x in regex.finditer(r"(?<=\S)\p{M}", text)}


def _whole_words(text, start, end):
    """A span without its outer spaces, widened to the edges of words. None if it is blank."""
    if not (span := text[start:end]).strip():
        return None
    start, end = end - len(span.lstrip()), start + len(span.rstrip())
    edges = word_edges(text)
    return max(x for x in edges if x <= start), min(x for x in edges if x >= end)


def entities(name, texts):
    """transformers labels the tokens and groups the words. It splits words wrongly, so we do."""
    tag = pipeline("token-classification", name)

    def words_of(text):
        words, marker = [], None
        for token in tag(text, ignore_labels=[]):
            if token["word"] in ("▁", "Ġ"):
                marker = token if token["entity"] != "O" else None
                continue
            if span := _whole_words(text, token["start"], token["end"]):
                if words and span[0] < words[-1]["end"]:
                    words[-1]["end"] = span[1]
                else:
                    first = marker if marker and marker["end"] >= span[0] else token
                    words.append(first | {"start": span[0], "end": span[1]})
            marker = None
        return words

    def sliced(text, group):
        return group | {"word": text[group["start"] : group["end"]]}

    found = [[sliced(text, x) for x in tag.group_entities(words_of(text))] for text in texts]
    return [[entity for entity in each if entity["entity_group"] != "O"] for each in found]


def answer(name, question, context):
    """By trying every span, since transformers has no pipeline for this any more."""
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(name, **EXACT)
    inputs = tokenizer(question, context, return_offsets_mapping=True, return_tensors="pt")
    offsets = inputs.pop("offset_mapping")[0].tolist()
    inside = [index for index, part in enumerate(inputs.sequence_ids()) if part == 1]
    starts, ends = (x[0, [0, *inside]].softmax(0)[1:].tolist() for x in model(**inputs)[:2])
    spans = [_whole_words(context, *offsets[index]) for index in inside]
    score, words = max(
        (starts[i] * ends[j], words)
        for i in range(len(inside))
        for j in range(i, min(i + 30, len(inside)))
        if (words := [span for span in spans[i : j + 1] if span])
    )
    start, end = words[0][0], words[-1][1]
    # A token may reach from the answer's last word into the next.
    for span in filter(None, spans):
        end = max(end, span[1]) if span[0] < end else end
    return {"answer": context[start:end], "score": score, "start": start, "end": end}


def assert_same_scores(ours, theirs, tolerance=1e-4):
    assert list(map(list, ours)) == list(map(list, theirs))
    np.testing.assert_allclose(
        *([[*x.values()] for x in side] for side in (ours, theirs)), 0, tolerance
    )


def assert_same_spans(ours, theirs, tolerance=1e-4):
    assert ours == [x | {"score": pytest.approx(float(x["score"]), abs=tolerance)} for x in theirs]
