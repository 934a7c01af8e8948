"""`jaxops train`."""

import argparse
import decimal
import itertools
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxops._engine.program_cache import keep_compiled_programs
from jaxops.cli.arguments import Command, add_file_arguments, positive
from jaxops.cli.records.record import Record, read_records

_KEYWORDS = (
    *("epochs", "batch_size", "learning_rate", "max_length", "lora", "held_out", "seed"),
    *("checkpoints", "dtype", "max_batch_tokens", "revision", "dimensions"),
)
_NEGATIVE = re.compile(r"negatives?(_?\d+)?")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|[-+]?inf", re.IGNORECASE)

Columns = list[str]


def _texts_and_labels(records: list[Record], columns: Columns, options: Any) -> list[Any]:
    *texts, label = columns
    items = [tuple(map(x.text, texts)) if texts[1:] else x.text(texts[0]) for x in records]
    labels = [_label(record, label) for record in records]
    is_regression = options.regression
    if is_regression is None:
        numbers = [_number(record, label) for record in records]
        is_regression = not any(isinstance(x, str) and x for x in numbers) and any(
            isinstance(x, float) for x in numbers
        )
    if is_regression:
        return [items, [_as_float(_number(record, label)) for record in records]]
    is_named = options.regression is False
    return [items, [str(x) if is_named and isinstance(x, float) else x for x in labels]]


def _anchors_and_documents(records: list[Record], columns: Columns, options: Any) -> list[Any]:
    anchor, positive, *negatives = columns
    if not options.column:
        names = dict.fromkeys(name.strip().casefold() for x in records for name in x.fields)
        negatives = [*filter(_NEGATIVE.fullmatch, names)]

    def listed(record: Record, column: str) -> list[Any]:
        value = record.value(column)
        return value if isinstance(value, list) else [record.text(column)]

    return [
        [record.text(anchor) for record in records],
        [record.text(positive) for record in records],
        [[text for column in negatives for text in listed(x, column)] for x in records],
    ]


def _pairs_and_scores(records: list[Record], columns: Columns, options: Any) -> list[Any]:
    pairs = [tuple(map(record.text, columns[:2])) for record in records]
    return [pairs, [_number(record, columns[2]) for record in records]]


def _words_and_labels(records: list[Record], columns: Columns, options: Any) -> list[Any]:
    return [[record.value(column) for record in records] for column in columns]


def _label(record: Record, column: str) -> Any:
    """A table's cell is a name, unless it is what a program writes for a missing value."""
    label = record.value(column)
    if not record.is_row:
        return label
    if (label := label.strip()).startswith("[") and label.endswith("]"):
        raise ValueError(f"{record.place}: a cell cannot hold a list. Use JSON Lines or Parquet.")
    return None if label in ("nan", "NaN") else label


def _number(record: Record, column: str) -> Any:
    """A table's cell has no type, so it is a number if it is written as one."""
    if isinstance(value := record.value(column), decimal.Decimal):
        return float(value)
    if not record.is_row or not _NUMBER.fullmatch(value := value.strip()):
        return value
    return int(value) if value.lstrip("+-").isdecimal() else float(value)


def _as_float(value: Any) -> Any:
    return float(value) if isinstance(value, int) else value


class _Task(NamedTuple):
    """`read` gives the arguments of its function, from the texts' columns and then the label's."""

    read: Callable[[list[Record], Columns, Any], list[Any]]
    texts: Columns
    # How often --column may be given.
    counts: range
    label: str | None


_TASKS = {
    "classifier": _Task(_texts_and_labels, ["text"], range(1, 3), "label"),
    "embedder": _Task(_anchors_and_documents, ["anchor", "positive"], range(2, 1000), None),
    "reranker": _Task(_pairs_and_scores, ["query", "document"], range(2, 3), "score"),
    "tagger": _Task(_words_and_labels, ["tokens"], range(1, 2), "labels"),
}


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("task", choices=_TASKS)
    add("model", metavar="MODEL", help="a repository on the Hugging Face Hub, or a folder")
    add(
        "inputs",
        metavar="INPUT",
        nargs="*",
        type=Path,
        help=".jsonl, .csv, .tsv, .parquet or a folder of them; by default standard input",
    )
    add("-o", "--output", metavar="FOLDER", type=Path, required=True, help="a new or empty one")
    add(
        "--column",
        metavar="NAME",
        action="append",
        default=[],
        help="once for each text, in place of text; anchor, positive and negative; query and "
        "document; or tokens",
    )
    add("--label-column", metavar="NAME", help="in place of label, score or labels")
    add(
        "--regression",
        action=argparse.BooleanOptionalAction,
        help="for a classifier; by default if the labels are numbers and any has a decimal point",
    )
    add = parser.add_argument_group("training").add_argument
    add("--epochs", type=positive, metavar="N", help="by default 3, or more for few examples")
    add("--batch-size", type=positive, metavar="N", help="over all devices; by default 32")
    add("--learning-rate", type=float, metavar="RATE", help="by default what suits the model")
    add("--lora", action="store_true", help="train adapters, and save them merged")
    add("--lora-rank", dest="lora", type=positive, metavar="N", help="implies --lora; by default 8")
    add("--held-out", type=float, metavar="SHARE", help="to score and not train on; by default 0.1")
    add("--seed", type=int, metavar="N", help="by default 0")
    add("--checkpoints", type=Path, metavar="FOLDER", help="lets the same command go on later")
    add(
        "--dimensions",
        type=lambda text: [positive(each.strip()) for each in text.split(",")],
        metavar="N,N",
        help="for an embedder, the lengths to which its vectors may be cut",
    )
    add = parser.add_argument_group("the model").add_argument
    add("--dtype", choices=("float32", "bfloat16"), help="by default bfloat16 on a GPU")
    add("--max-length", type=positive, metavar="TOKENS", help="by default the model's own")
    add("--max-batch-tokens", type=positive, metavar="N", help="lower it if memory runs out")
    add("--revision", help="a branch, tag or commit of the repository")
    add_file_arguments(parser)


def _columns(options: argparse.Namespace) -> Columns:
    task, given = _TASKS[options.task], options.column
    for flag, value, is_known in (
        ("--regression", options.regression, options.task == "classifier"),
        ("--dimensions", options.dimensions, options.task == "embedder"),
        ("--label-column", options.label_column, task.label),
    ):
        if value is not None and not is_known:
            raise ValueError(f"{flag} does not apply to the task {options.task}.")
    if given and len(given) not in task.counts:
        raise ValueError(
            f"--column stands for {' and '.join(task.texts)}, but names {len(given)} columns."
        )
    return [*(given or task.texts), *([options.label_column or task.label] if task.label else [])]


def _records(options: argparse.Namespace, columns: Columns) -> Iterator[Record]:
    reading = {name: getattr(options, name) for name in ("format", "encoding", "header")}
    files = options.inputs or [None]
    return itertools.chain.from_iterable(read_records(x, columns, **reading) for x in files)


def _is_free(folder: Path, checkpoints: Path | None) -> bool:
    """Whether saving there would replace nothing. A save that was killed leaves hidden files."""
    if not folder.is_dir():
        return not folder.exists()
    others = (x for x in folder.iterdir() if not (checkpoints and checkpoints.is_relative_to(x)))
    return all(x.name.startswith(".") for x in others)


def _check_output(folder: Path, checkpoints: Path | None) -> None:
    if folder == checkpoints:
        raise ValueError("--checkpoints and --output must name different folders.")
    if not _is_free(folder, checkpoints):
        raise ValueError(f"{folder} exists already. Name a new or empty folder for the model.")
    nearest = next(filter(Path.exists, (folder, *folder.parents)))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise OSError(f"Cannot write in {nearest}: {error.strerror}.") from error


def _train(options: argparse.Namespace) -> None:
    columns, folder = _columns(options), options.output.expanduser().resolve()
    checkpoints = options.checkpoints and options.checkpoints.expanduser().resolve()
    _check_output(folder, checkpoints)
    records = [*_records(options, columns)]
    arguments = _TASKS[options.task].read(records, columns, options)
    from jaxops import train  # Which needs its extra.

    keywords = {name: x for name in _KEYWORDS if (x := getattr(options, name)) is not None}
    keep_compiled_programs()
    try:
        task = getattr(train, options.task)(options.model, *arguments, **keywords)
    except train.ExampleError as error:
        raise ValueError(f"{records[error.index].place}: {error.cause}.") from None
    if not _is_free(folder, checkpoints):
        print(f"jaxops: warning: {folder} was filled meanwhile, and stays so.", file=sys.stderr)
        folder = Path(tempfile.mkdtemp(prefix=f"{folder.name}-", dir=folder.parent))
    task.save(folder)
    print(f"Saved to {folder}")


COMMAND = Command("a model from a file of examples, for any of four tasks", _train, _add_arguments)
