"""`jaxops train`."""

import argparse
import decimal
import math
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from jaxops._engine.program_cache import keep_compiled_programs
from jaxops.cli.arguments import Command, add_file_arguments, positive
from jaxops.cli.records.record import Record, read_records

_KEYWORDS = (
    *("epochs", "batch_size", "learning_rate", "max_length", "held_out", "seed"),
    *("checkpoints", "dtype", "max_batch_tokens", "revision", "dimensions"),
)
_NEGATIVE = re.compile(r"negatives?(_?\d+)?")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?inf", re.IGNORECASE)
# Also as people write numbers: 0,5 or 50% or $1,200.
_LIKE_A_NUMBER = re.compile(r"\W*\d[\d.,\s]*(e[-+]?\d+)?\W*", re.IGNORECASE)
_LIST_OF_TEXTS = re.compile(r"""\[['"].*['"]\]""", re.DOTALL)
# What programs write in a cell for a missing value, and nobody for a name.
_MISSING = ("", "nan", "NaN", "<NA>", "#N/A", "\\N")

Columns = list[str]


def _texts_and_labels(records: list[Record], columns: Columns, options: Any) -> list[Any]:
    *texts, label = columns
    items = [tuple(map(x.text, texts)) if texts[1:] else x.text(texts[0]) for x in records]
    if options.regression or (options.regression is None and _is_regression(records, label)):
        return [items, [_as_float(_number(record, label)) for record in records]]
    labels = [_label(record, label) for record in records]
    is_named = options.regression is False
    return [items, [str(x) if is_named and isinstance(x, float) else x for x in labels]]


def _is_regression(records: list[Record], column: str) -> bool:
    """Floats make it one. A table's cells have no type, so some leave it open."""
    cells = [(x, cell) for x in records if x.is_row and (cell := _label(x, column))]
    if 2 * sum(bool(_LIKE_A_NUMBER.fullmatch(cell)) for _, cell in cells) > len(cells):
        for record, cell in cells:
            if not _NUMBER.fullmatch(cell):
                raise ValueError(
                    f"{record.place}: most labels look like numbers, but {cell!r} is not one such "
                    "as 2 or 0.5. Mend it, or pass --no-regression if all are names of classes."
                )
    values = [_number(record, column) for record in records]
    floats = [(x, value) for x, value in zip(records, values, strict=True) if type(value) is float]
    if not floats or any(isinstance(value, str) for value in values):
        return False
    if all(record.is_row and value.is_integer() for record, value in floats):
        record = floats[0][0]
        raise ValueError(
            f"{record.place}: whole numbers written like {_label(record, column)} may be classes "
            "or amounts. Pass --no-regression for classes, or --regression."
        )
    return True


def _anchors_and_documents(records: list[Record], columns: Columns, options: Any) -> list[Any]:
    anchor, positive, *negatives = columns
    if not options.column:
        names = dict.fromkeys(name.strip().casefold() for x in records for name in x.fields)
        negatives = [*filter(_NEGATIVE.fullmatch, names)]

    def listed(record: Record, column: str) -> list[Any]:
        value = record.value(column)
        if record.is_row and _LIST_OF_TEXTS.fullmatch(value.strip()):
            raise _no_lists(record)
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
    return [[record.label(column) for record in records] for column in columns]


def _label(record: Record, column: str) -> Any:
    """A table's cell is a name. A missing label is None."""
    label = record.label(column)
    if not record.is_row:
        return None if isinstance(label, float) and math.isnan(label) else label
    if (label := label.strip()).startswith("[") and label.endswith("]"):
        raise _no_lists(record)
    return None if label in _MISSING else label


def _number(record: Record, column: str) -> Any:
    """A table's cell has no type, so it is a number if it is written as one."""
    if not record.is_row:
        value = record.value(column)
        return float(value) if isinstance(value, decimal.Decimal) else value
    if not (cell := _label(record, column)) or not _NUMBER.fullmatch(cell):
        return cell
    return int(cell) if cell.lstrip("+-").isdecimal() else float(cell)


def _no_lists(record: Record) -> ValueError:
    return ValueError(f"{record.place}: a cell cannot hold a list. Use JSON Lines or Parquet.")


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
        help="for a classifier; by default if the labels are numbers and any is a fraction",
    )
    add = parser.add_argument_group("training").add_argument
    add("--epochs", type=positive, metavar="N", help="by default 3, or more for few examples")
    add("--batch-size", type=positive, metavar="N", help="over all devices; by default 32")
    add("--learning-rate", type=float, metavar="RATE", help="by default what suits the model")
    add("--lora", action="store_true", help="train adapters, and save them merged")
    add("--lora-rank", type=positive, metavar="N", help="implies --lora; by default 8")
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


def _records(options: argparse.Namespace, columns: Columns) -> list[Record]:
    reading = {name: getattr(options, name) for name in ("format", "encoding", "header")}
    files = options.inputs or [None]
    try:
        return [record for file in files for record in read_records(file, columns, **reading)]
    except ValueError as error:
        # The reader knows only of --column, which would make the labels a second text.
        if _TASKS[options.task].label and f'no column "{columns[-1]}"' in str(error):
            raise ValueError(str(error).replace("--column", "--label-column")) from None
        raise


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
    records = _records(options, columns)
    arguments = _TASKS[options.task].read(records, columns, options)
    from jaxops import train  # Which needs its extra.

    keywords = {name: x for name in _KEYWORDS if (x := getattr(options, name)) is not None}
    keywords["lora"] = options.lora_rank or options.lora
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
