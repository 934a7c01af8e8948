"""Fine-tunes an embedder with in-batch negatives, over all devices, and saves it.

    pip install '.[models]' optax
    python examples/train_embedder.py pairs.csv embedder --epochs 1
    jaxops embed embedder --text "It rained all night."

Each record has an "anchor" and a "positive" that goes with it. The other positives of its batch are
its negatives. The result takes its tokens' mean, and sentence-transformers loads it too.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import training
from flax import nnx

from jaxops.cli import read_records
from jaxops.models import AutoModel
from jaxops.text import Embedder, tokenize

COLUMNS = ("anchor", "positive")
INVERSE_TEMPERATURE = 20


def embed(model: Any, side: Any, rngs: nnx.Rngs) -> jax.Array:
    """A unit vector for each text, which is given by its row and its number there."""
    ids, mask, rows, numbers = side
    hidden = model(ids, mask, deterministic=False, rngs=rngs).last_hidden_state
    in_row = rows[:, None] == jnp.arange(len(ids))
    members = in_row[:, :, None] & (mask == numbers[:, None, None])
    sums = jnp.einsum(
        "trs,rse->te", members.astype(hidden.dtype), hidden, preferred_element_type=jnp.float32
    )
    return sums * jax.lax.rsqrt(jnp.square(sums).sum(1, keepdims=True) + 1e-12)


def loss_of(model: Any, batch: Any, rngs: nnx.Rngs) -> jax.Array:
    anchors, positives, is_pair = batch
    scores = INVERSE_TEMPERATURE * embed(model, anchors, rngs) @ embed(model, positives, rngs).T
    scores = jnp.where(is_pair[None], scores, -1e9)
    losses = optax.softmax_cross_entropy_with_integer_labels(scores, jnp.arange(len(scores)))
    return losses.mean(where=is_pair)


def batches(
    anchors: list[Any], positives: list[Any], arguments: argparse.Namespace
) -> Iterator[Any]:
    size = arguments.batch_per_device * jax.device_count()

    def side(packed: Any) -> tuple[np.ndarray, ...]:
        rows, starts, _ = np.resize(packed.spans, (size, 3)).T  # The last batch repeats itself.
        return packed.input_ids, packed.attention_mask, rows, packed.attention_mask[rows, starts]

    # Epochs with one seed take their texts in one order.
    for both in zip(
        training.epochs(anchors, arguments), training.epochs(positives, arguments), strict=True
    ):
        for (indices, first), (_, second) in zip(*both, strict=True):
            yield side(first), side(second), np.arange(size) < len(indices)


def write_pipeline(folder: Path, width: int, max_length: int) -> None:
    """In place of any that the checkpoint had, the one that was trained."""
    modules = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
    files = {
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (kind, path) in enumerate(modules)
        ],
        "1_Pooling/config.json": {
            "word_embedding_dimension": width,
            "pooling_mode_mean_tokens": True,
        },
        "sentence_bert_config.json": {"max_seq_length": max_length},
        "config_sentence_transformers.json": {},
    }
    (folder / "1_Pooling").mkdir(exist_ok=True)
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents, indent=2))


def main() -> None:
    arguments = training.parse(
        training.common_arguments(__doc__, "sentence-transformers/all-MiniLM-L6-v2")
    )
    pairs = [tuple(map(record.text, COLUMNS)) for record in read_records(arguments.file, COLUMNS)]
    seen, unseen = training.split(len(pairs), arguments.held_out)
    model = AutoModel.from_pretrained(arguments.model, dtype=training.DTYPE)
    length = training.longest_text(model, arguments)
    sides = (tokenize(model, [pairs[i][side] for i in seen], length)[0] for side in (0, 1))

    training.Run(model, loss_of, arguments, len(seen)).train(batches(*sides, arguments))
    training.save(
        model, arguments, lambda folder: write_pipeline(folder, model.config.hidden_size, length)
    )
    if unseen.size:
        embedder = Embedder(arguments.output)
        anchors, positives = ([pairs[i][side] for i in unseen] for side in (0, 1))
        nearest = (embedder.encode(anchors) @ embedder.encode(positives).T).argmax(1)
        share = np.mean(
            [positives[found] == own for found, own in zip(nearest, positives, strict=True)]
        )
        print(f"held-out share of anchors whose nearest positive is their own: {share:.4f}")


if __name__ == "__main__":
    training.run(main)
