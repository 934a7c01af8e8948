"""Fine-tunes a classifier or a regressor on packed batches, over all devices, and saves it.

    pip install '.[models]' optax
    python examples/fine_tune.py examples/pairs.jsonl tuned
    jaxops classify tuned examples/pairs.jsonl --column premise --column hypothesis

Each record has a "label", and a "text" or else a "premise" and a "hypothesis". With --checkpoints,
the same command goes on where a stopped run left off.
The sentences and labels of pairs.jsonl are model-written, and enough only to try the script.
"""

import argparse
import math
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import training
from flax import nnx

from jaxops.cli import read_records
from jaxops.models import AutoModelForSequenceClassification, Predictor
from jaxops.text import tokenize


def parse_arguments() -> argparse.Namespace:
    parser = training.common_arguments(__doc__, "cross-encoder/nli-deberta-v3-xsmall")
    parser.add_argument("--column", action="append", help="the text's; twice for pairs")
    parser.add_argument("--label-column", default="label")
    parser.add_argument(
        "--regression",
        action=argparse.BooleanOptionalAction,
        help="implied by a number such as 0.5",
    )
    parser.add_argument(
        "--checkpoints", type=Path, help="a folder in which to keep the run's state"
    )
    parser.add_argument("--save-every", type=training.positive, default=500, metavar="STEPS")
    return training.parse(parser)


def read_texts(records: list[Any], columns: list[str] | None) -> list[Any]:
    has_pairs = bool(records) and "premise" in map(str.lower, records[0].fields)
    columns = columns or (["premise", "hypothesis"] if has_pairs else ["text"])
    texts = [tuple(map(record.text, columns)) for record in records]
    return texts if columns[1:] else [text for (text,) in texts]


def as_number(label: Any) -> float | None:
    try:
        return float(label) if math.isfinite(float(label)) else None
    except ValueError:
        return None


def may_be_number(record: Any, column: str) -> bool:
    """A string in JSON is a name, whatever it looks like. A table's cell has no type."""
    return record.is_row or not isinstance(record.value(column), str)


def read_labels(records: list[Any], column: str) -> list[str]:
    """Refuses two spellings of one label, which would be trained as two classes."""
    labels, spellings = [], {}
    for record in records:
        value = record.value(column)
        label = str(value).strip() if isinstance(value, str | int | float) else ""
        if label.lower() in ("", "nan"):
            raise ValueError(
                f"{record.place}: the label must be a name or a number, but is {value!r}."
            )
        if may_be_number(record, column) and as_number(label) is not None:
            label = label.removesuffix(".0")
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        if (earlier := spellings.setdefault(plain, label)) != label:
            raise ValueError(f"{record.place}: label {label!r} was {earlier!r} before. Choose one.")
        labels.append(label)
    return labels


def load(
    arguments: argparse.Namespace, labels: list[str], is_numeric: bool
) -> tuple[Any, np.ndarray]:
    """The model and each record's target. The checkpoint keeps its head only for its own labels."""

    def with_head(**fields: Any) -> Any:
        options = {"dtype": training.DTYPE, "new_head": bool(fields)}
        return AutoModelForSequenceClassification.from_pretrained(
            arguments.model, **options, **fields
        )

    numbers = list(map(as_number, labels))
    has_fractions = is_numeric and None not in numbers and any(n % 1 for n in numbers)
    if has_fractions if arguments.regression is None else arguments.regression:
        if None in numbers:
            raise ValueError(
                f"A regression needs numbers, but got {labels[numbers.index(None)]!r}."
            )
        return with_head(id2label={0: "score"}, problem_type="regression"), np.float32(numbers)
    model = with_head()
    if not set(labels) <= set(model.config.label2id):
        names = sorted(set(labels), key=float if is_numeric and None not in numbers else None)
        if len(names) < 2:
            raise ValueError(f"A new classifier needs two labels or more, but got only {names}.")
        model = with_head(
            id2label=dict(enumerate(names)), problem_type="single_label_classification"
        )
    label2id = model.config.label2id
    return model, np.int32([label2id[label] for label in labels])


def loss_of(model: Any, batch: Any, rngs: nnx.Rngs) -> jax.Array:
    *inputs, targets, is_text = batch
    logits = model(*inputs, max_texts=targets.shape[1], deterministic=False, rngs=rngs).logits
    if jnp.issubdtype(targets.dtype, jnp.floating):
        return optax.squared_error(logits[..., 0], targets).mean(where=is_text)
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean(where=is_text)


def batches(
    ids: list[Any], types: list[Any], targets: np.ndarray, arguments: argparse.Namespace
) -> Iterator[Any]:
    for epoch in training.epochs(ids, arguments):
        for indices, packed in epoch:
            yield (
                packed.input_ids,
                packed.attention_mask,
                packed.spread([types[i] for i in indices], 0),
                packed.by_row(targets[indices], epoch.max_texts),
                packed.by_row(np.ones(len(indices), bool), epoch.max_texts),
            )


def train_with_checkpoints(
    run: training.Run, data: Iterator[Any], arguments: argparse.Namespace
) -> None:
    free_to_change = ("output", "checkpoints", "save_every")
    settings = {name: str(x) for name, x in vars(arguments).items() if name not in free_to_change}
    settings["devices"] = str(jax.device_count())
    options = ocp.CheckpointManagerOptions(save_interval_steps=arguments.save_every, max_to_keep=1)
    with ocp.CheckpointManager(
        arguments.checkpoints.resolve(), options=options, metadata=settings
    ) as manager:
        if (step := manager.latest_step()) is not None:
            if (earlier := manager.metadata().custom_metadata) != settings:
                raise ValueError(
                    f"{arguments.checkpoints} is of a run with other settings: {earlier}"
                )
            run.step = step
            run.state = manager.restore(step, args=ocp.args.StandardRestore(run.state))
            print(f"going on from step {step}")
        run.train(data, lambda: manager.save(run.step, args=ocp.args.StandardSave(run.state)))


def report(logits: np.ndarray, targets: np.ndarray) -> None:
    if targets.dtype == np.float32:
        print(
            f"held-out root mean squared error: {np.mean((logits[:, 0] - targets) ** 2) ** 0.5:.4f}"
        )
    else:
        print(f"held-out accuracy: {np.mean(logits.argmax(1) == targets):.4f}")


def main() -> None:
    arguments = parse_arguments()
    records = list(read_records(arguments.file, [arguments.label_column], json_by_default=True))
    texts = read_texts(records, arguments.column)
    labels = read_labels(records, arguments.label_column)
    seen, unseen = training.split(len(records), arguments.held_out)
    is_numeric = all(may_be_number(record, arguments.label_column) for record in records)
    model, targets = load(arguments, labels, is_numeric)
    ids, types = tokenize(model, texts, training.longest_text(model, arguments))
    names = ", ".join(model.config.label2id)
    print(f"{len(records)} records, labels: {names}, devices: {jax.device_count()}")

    def subset(indices: np.ndarray) -> tuple[list[Any], list[Any]]:
        return [ids[i] for i in indices], [types[i] for i in indices]

    run = training.Run(training.adapted(model, arguments), loss_of, arguments, len(seen))
    data = batches(*subset(seen), targets[seen], arguments)
    train_with_checkpoints(run, data, arguments) if arguments.checkpoints else run.train(data)
    training.save(model, arguments)
    if unseen.size:
        predictor = Predictor(model, [(8, max(map(len, ids)))])
        report(np.stack(predictor(*subset(unseen))), targets[unseen])


if __name__ == "__main__":
    training.run(main)
