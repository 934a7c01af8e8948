"""Trains a label for each word."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
import optax  # type: ignore[import-untyped]

from jaxops.text import EntityTagger
from jaxops.text.tagging import UNLABELLED, entities_in, label_tokens
from jaxops.text.training import is_sequence
from jaxops.train._base import Head, Name, describe_head, load
from jaxops.train._examples import (
    Spellings,
    check_variety,
    each,
    is_missing,
    read_columns,
    read_text,
    wrong,
)
from jaxops.train._loop import fit
from jaxops.train._metrics import ratio
from jaxops.train._objective import CHUNK, Metrics, Objective, Tokens, one_each
from jaxops.train._options import Options


def tagger(
    name: Name,
    sentences_as_words: Iterable[Sequence[str]],
    labels: Iterable[Sequence[str]],
    **options: Any,
) -> EntityTagger:
    """Trains an `EntityTagger`. The checkpoint keeps its head if that has all of these labels.

    Args:
        name: a repository on the Hugging Face Hub, or a folder.
        sentences_as_words: a list of words for each example.
        labels: for each word a name, such as O, B-LOC or I-LOC.
        **options: see `Options`.
    """
    settings = Options(**options)
    read = functools.partial(_read, Spellings(ending=""))  # A tag may stand for a full stop.
    sentences = each(read, *read_columns(sentences_as_words=sentences_as_words, labels=labels))
    names = sorted({x for _, own in sentences for x in own}, key=lambda x: (x != "O", x))
    check_variety("label", names)
    task, has_new_head = load(EntityTagger, name, settings, Head(names))
    chunks = [label_tokens(task, sentences[i : i + CHUNK]) for i in range(0, len(sentences), CHUNK)]
    tokens, config = Tokens.joined([x[:2] for x in chunks], task.max_length), task.model.config
    firsts = [each for chunk in chunks for each in chunk.firsts]
    targets = np.full((len(sentences), tokens.ids.lengths.max()), UNLABELLED, np.int16)
    for row, own in zip(targets, (x for chunk in chunks for x in chunk.labels), strict=True):
        row[: own.size] = own

    def score(best: np.ndarray, examples: np.ndarray) -> Metrics:
        words = [firsts[index] for index in examples]
        found, wanted = (
            entities_in(config, (row[own] for row, own in zip(table, words, strict=True)))
            for table in (best, targets[examples])
        )
        hits = len(found & wanted)
        return {
            "f1": ratio(2 * hits, len(found) + len(wanted)),
            "precision": ratio(hits, len(found)),
            "recall": ratio(hits, len(wanted)),
        }

    objective = Objective(
        tokens=tokens,
        texts=one_each(len(sentences)),
        targets=targets,
        loss=_loss,
        score=score,
        summary=describe_head(has_new_head, [*config.id2label.values()]),
        reduce=lambda logits: logits.argmax(2).astype(targets.dtype),
    )
    return fit(task, objective, settings)


def _read(spellings: Spellings, words: Any, labels: Any) -> tuple[list[str], list[str]]:
    if not is_sequence(words) or not len(words):
        raise wrong("the sentence", "a list of words", words)
    if not is_sequence(labels):
        raise wrong("the list of labels", "a list, with one for each word", labels)
    if len(words) != len(labels):
        raise ValueError(f"it has {len(words)} words, but {len(labels)} labels")
    for label in labels:
        # Only a name says whether a word is part of an entity, and which part.
        if is_missing(label) or not isinstance(label, str) or label != label.strip():
            raise wrong("a label", "a name, such as O or B-LOC", label)
    return [read_text(x, "a word") for x in words], [spellings.read(str(x)) for x in labels]


def _loss(logits: jax.Array, targets: jax.Array, is_real: jax.Array) -> jax.Array:
    is_labelled = (targets != UNLABELLED) & is_real[:, None]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets.clip(0))
    return losses.sum(where=is_labelled) / is_labelled.sum().clip(1)
