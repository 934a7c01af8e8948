"""Fine-tunes an embedder with in-batch negatives, over all devices, and saves it.

    pip install '.[models]' optax
    python examples/train_embedder.py pairs.csv embedder --epochs 1
    jaxops embed embedder --text "It rained all night."

Each record has an "anchor", a "positive" that goes with it, and optionally a "negative" that does
not. The other positives and negatives of its batch count as its negatives too. The result keeps the
checkpoint's pooling, Dense layers, prompts and length, and sentence-transformers loads it too.
"""

import argparse
from collections.abc import Iterator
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
from jaxops.text.pipeline import Pipeline

# The checkpoint's prompt for each column.
PROMPTS = {"anchor": "query", "positive": "document", "negative": "document"}
INVERSE_TEMPERATURE = 20


def embed(pipeline: Pipeline, column: Any, rngs: nnx.Rngs) -> jax.Array:
    """A unit vector for each text, which is given by its row and its number there."""
    ids, mask, prompt_lengths, rows, numbers = column
    options = {"max_texts": prompt_lengths.shape[1], "prompt_lengths": prompt_lengths}
    vectors = pipeline(ids, mask, **options, deterministic=False, rngs=rngs)[rows, numbers - 1]
    return vectors * jax.lax.rsqrt(jnp.square(vectors).sum(1, keepdims=True) + 1e-12)


def loss_of(pipeline: Pipeline, batch: Any, rngs: nnx.Rngs) -> jax.Array:
    columns, is_record = batch
    anchors, *candidates = (embed(pipeline, column, rngs) for column in columns)
    scores = INVERSE_TEMPERATURE * anchors @ jnp.concatenate(candidates).T
    scores = jnp.where(jnp.tile(is_record, len(candidates))[None], scores, -1e9)
    losses = optax.softmax_cross_entropy_with_integer_labels(scores, jnp.arange(len(scores)))
    return losses.mean(where=is_record)


def batches(
    pipeline: Pipeline, columns: dict[str, list[str]], arguments: argparse.Namespace
) -> Iterator[Any]:
    size, model = arguments.batch_per_device * jax.device_count(), pipeline.model
    length = training.longest_text(model, arguments)
    length = min(length, pipeline.settings.max_seq_length or length)

    def batches_of(name: str) -> Iterator[Any]:
        prompt = pipeline.prompts.get(PROMPTS[name], "")
        ids, _ = tokenize(model, [prompt + text for text in columns[name]], length)
        # A pooling may leave out the prompt: all its tokens but the special one at the end.
        prompt_length = len(tokenize(model, [prompt], length)[0][0]) - 1 if prompt else 0
        for epoch in training.epochs(ids, arguments):
            prompt_lengths = np.full((epoch.rows, epoch.max_texts), prompt_length)
            for indices, packed in epoch:
                rows, starts, _ = np.resize(packed.spans, (size, 3)).T  # A short batch repeats.
                mask = packed.attention_mask
                column = packed.input_ids, mask, prompt_lengths, rows, mask[rows, starts]
                yield column, np.arange(size) < len(indices)

    # Epochs with one seed take their texts in one order.
    for each in zip(*map(batches_of, columns), strict=True):
        yield [column for column, _ in each], each[0][1]


def main() -> None:
    arguments = training.parse(
        training.common_arguments(__doc__, "sentence-transformers/all-MiniLM-L6-v2")
    )
    names = ["anchor", "positive"]
    records = list(read_records(arguments.file, names))
    if any(name.strip().casefold() == "negative" for record in records for name in record.fields):
        names.append("negative")
    columns = {name: [record.text(name) for record in records] for name in names}
    seen, unseen = training.split(len(records), arguments.held_out)
    model = AutoModel.from_pretrained(arguments.model, dtype=training.DTYPE)
    pipeline = Pipeline.from_model(training.adapted(model, arguments))

    to_train = {name: [texts[i] for i in seen] for name, texts in columns.items()}
    run = training.Run(pipeline, loss_of, arguments, len(seen))
    run.train(batches(pipeline, to_train, arguments))
    training.save(model, arguments, pipeline)
    if unseen.size:
        embedder = Embedder(arguments.output)
        anchors, positives, *rest = ([texts[i] for i in unseen] for texts in columns.values())
        candidates = [text for texts in (positives, *rest) for text in texts]
        queries = embedder.encode_query(anchors, normalize_embeddings=True)
        documents = embedder.encode_document(candidates, normalize_embeddings=True)
        nearest = [candidates[index] for index in (queries @ documents.T).argmax(1)]
        share = np.mean([found == own for found, own in zip(nearest, positives, strict=True)])
        print(f"held-out share of anchors whose nearest candidate is their positive: {share:.4f}")


if __name__ == "__main__":
    training.run(main)
