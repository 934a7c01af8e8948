"""Fine-tunes a token tagger on packed batches, over all devices, and saves it.

    pip install '.[models]' optax
    python examples/train_tagger.py sentences.jsonl tagger --epochs 3
    jaxops tag tagger --text "Ada went to Paris."

Each record has a list of words as "tokens", and one of names such as B-LOC or O as "labels".
"""

import argparse
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
import training
from flax import nnx

from jaxops.cli import read_records
from jaxops.models import AutoModelForTokenClassification, Predictor
from jaxops.text import tokenize_words

UNLABELLED = -1


def read_sentence(record: Any) -> tuple[list[str], list[str]]:
    words, labels = record.value("tokens"), record.value("labels")
    are_lists = isinstance(words, list) and isinstance(labels, list)
    if not are_lists or len(words) != len(labels) or not all(isinstance(w, str) for w in words):
        raise ValueError(f"{record.place}: tokens must be a list of words, and labels one as long.")
    return words, list(map(str, labels))


def load(name: str, labels: set[str]) -> Any:
    """The checkpoint keeps its head only for its own labels."""
    load = AutoModelForTokenClassification.from_pretrained
    model = load(name, dtype=training.DTYPE)
    if labels <= set(model.config.label2id):
        return model
    return load(name, dtype=training.DTYPE, id2label=dict(enumerate(sorted(labels))), new_head=True)


def loss_of(model: Any, batch: Any, rngs: nnx.Rngs) -> jax.Array:
    ids, mask, targets = batch
    logits = model(ids, mask, deterministic=False, rngs=rngs).logits
    is_labelled = targets != UNLABELLED
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets * is_labelled)
    return losses.sum(where=is_labelled) / is_labelled.sum().clip(1)


def batches(ids: list[Any], targets: list[Any], arguments: argparse.Namespace) -> Iterator[Any]:
    for epoch in training.epochs(ids, arguments):
        for indices, packed in epoch:
            spread = packed.spread([targets[i] for i in indices], UNLABELLED)
            yield packed.input_ids, packed.attention_mask, spread


def main() -> None:
    arguments = training.parse(
        training.common_arguments(__doc__, "distilbert/distilbert-base-uncased")
    )
    sentences = list(map(read_sentence, read_records(arguments.file, ["tokens", "labels"])))
    seen, unseen = training.split(len(sentences), arguments.held_out)
    model = load(arguments.model, {label for _, labels in sentences for label in labels})
    length, label2id = training.longest_text(model, arguments), model.config.label2id
    ids, starts = tokenize_words(model, [words for words, _ in sentences], length)
    # A word's first piece has its label. The other tokens' -1 picks the last entry.
    targets = [
        np.array([*map(label2id.get, labels), UNLABELLED])[started]
        for (_, labels), started in zip(sentences, starts, strict=True)
    ]

    run = training.Run(training.adapted(model, arguments), loss_of, arguments, len(seen))
    run.train(batches([ids[i] for i in seen], [targets[i] for i in seen], arguments))
    training.save(model, arguments)
    if unseen.size:
        logits = Predictor(model, [(8, max(map(len, ids)))])([ids[i] for i in unseen])
        found = np.concatenate(logits).argmax(1)
        wanted = np.concatenate([targets[i] for i in unseen])
        print(
            f"held-out accuracy by word: {np.mean(found == wanted, where=wanted != UNLABELLED):.4f}"
        )


if __name__ == "__main__":
    training.run(main)
