"""How near published checkpoints stay to float32 in FP8, on public texts."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import corpora
import numpy as np
from timing import ON_GPU

from jaxops.models import AutoModelForTokenClassification, Predictor
from jaxops.text import Classifier, Embedder, tokenize_words

TEXTS = 1000
BOTH: list[dict[str, Any]] = [
    {"dtype": "float32", "implementation": "xla", "precision": None},
    {"dtype": "float16" if ON_GPU else "float32", "precision": "fp8"},
]


def sample(texts: list[Any], labels: list[Any]) -> tuple[list[Any], list[Any]]:
    order = np.random.default_rng(0).permutation(len(texts))[:TEXTS]
    return [texts[i] for i in order], [labels[i] for i in order]


def cosines(name: str) -> list[str]:
    texts, _ = sample(*corpora.sentences())
    a, b = (Embedder(name, **each).encode(texts, normalize_embeddings=True) for each in BOTH)
    found = (a * b).sum(1)
    return [f"cosine {found.mean():.4f} on average, {found.min():.4f} at least", "", ""]


def compared(exact: Any, rounded: Any, *are_right: Any) -> list[str]:
    same = np.mean(np.equal(exact, rounded))
    return [f"same label for {same:.1%}", *(f"{np.mean(each):.1%}" for each in are_right)]


def classes(name: str, corpus: Callable[[], Any], positive: str) -> list[str]:
    texts, truths = sample(*corpus())
    found = [np.array([next(iter(x)) for x in Classifier(name, **each)(texts)]) for each in BOTH]
    return compared(*found, *((labels == positive) == truths for labels in found))


def word_labels(name: str) -> list[str]:
    sentences, tags = sample(*corpora.tagged_sentences())

    def labels(precision: Any, **options: Any) -> tuple[np.ndarray, np.ndarray]:
        model = AutoModelForTokenClassification.from_pretrained(name, **options)
        ids, starts = tokenize_words(model, sentences, 512)
        logits = np.concatenate(Predictor(model, precision=precision)(ids))
        found = [model.config.id2label[i] for i in logits.argmax(1)[np.concatenate(starts) >= 0]]
        truths = [own[i] for own, words in zip(tags, starts, strict=True) for i in words if i >= 0]
        return np.array(found), np.equal(found, truths)

    (exact, first), (rounded, second) = (labels(**each) for each in BOTH)
    return compared(exact, rounded, first, second)


CHECKPOINTS: dict[str, Callable[[str], list[str]]] = {
    "sentence-transformers/all-MiniLM-L6-v2": cosines,
    "sentence-transformers/all-mpnet-base-v2": cosines,
    "cross-encoder/nli-deberta-v3-xsmall": partial(
        classes, corpus=corpora.entailments, positive="entailment"
    ),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": partial(
        classes, corpus=corpora.sentences, positive="POSITIVE"
    ),
    "dslim/bert-base-NER": word_labels,
}


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["Checkpoint", "FP8 against float32", "Accuracy in float32", "in FP8"]
    for name, measure in CHECKPOINTS.items():
        if wanted(name):
            yield [name.partition("/")[2], *measure(name)]
