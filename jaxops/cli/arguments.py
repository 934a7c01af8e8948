"""What a subcommand is, and the arguments that several of them share."""

import argparse
import dataclasses
import importlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from jaxops.cli.records.files import TEXT_FORMATS

POOLING_HELP = "mean or splade, for a masked LM that has no modules.json"


@dataclasses.dataclass(frozen=True)
class Command:
    """`run` reports a user's mistake by raising `ValueError` or `OSError`."""

    summary: str
    run: Callable[[argparse.Namespace], None]
    add_arguments: Callable[[argparse.ArgumentParser], None] = lambda parser: None


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a positive whole number, but is {text}")
    return int(text)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """MODEL, and the options that `load` follows."""
    add = parser.add_argument
    add("model", metavar="MODEL", help="a repository on the Hugging Face Hub, or a folder")
    add = parser.add_argument_group("the model").add_argument
    add(
        "--dtype",
        choices=("float32", "float16", "bfloat16"),
        help="by default 16 bits on a GPU, which the kernels need",
    )
    add("--precision", choices=("fp8",), help="faster on an H100, and less exact: see check")
    add("--max-length", type=positive, metavar="TOKENS", help="by default the model's own")
    add("--too-long", choices=("truncate", "error"), help="by default what suits the job")
    add("--revision", help="a branch, tag or commit of the repository")


def add_pooling_argument(parser: argparse.ArgumentParser) -> None:
    """`load` needs it for an embedder."""
    parser.add_argument("--pooling", choices=("mean", "splade"), help=POOLING_HELP)


def check_pooling(pooling: str | None, tasks: Iterable[Any]) -> None:
    if pooling and all(getattr(task, "pooling", None) != pooling for task in tasks):
        raise ValueError(
            f"--pooling {pooling} is for a masked LM that has no modules.json. Leave it out, since "
            "any other model's files decide that."
        )


def load(class_name: str, options: argparse.Namespace, **changes: Any) -> Any:
    """One of the text classes. They need the models' extra, which `--help` does not.

    "Embedder" stands for whichever of the three the checkpoint calls for.
    """
    names = "dtype", "precision", "max_length", "too_long", "revision"
    keywords = {name: getattr(options, name) for name in names} | changes
    if keywords["dtype"] == "float32" and not keywords["precision"]:
        # The attention kernels take none, and their warning's advice is for Python.
        keywords["implementation"] = "xla"
    task_class = getattr(importlib.import_module("jaxops.text"), class_name)
    if class_name == "Embedder":
        from jaxops.text.auto import embedder_class

        task_class = embedder_class(options.model, options.revision, options.pooling)
    return task_class(options.model, **keywords)


def add_file_arguments(parser: argparse.ArgumentParser) -> None:
    """How INPUT is read. They match the keywords of `read_records`."""
    add = parser.add_argument_group("files").add_argument
    add("--format", choices=TEXT_FORMATS, help="for standard input, or a file with another ending")
    add("--encoding", metavar="NAME", default="utf-8", help="by default utf-8")
    add("--no-header", dest="header", action="store_false", help="name the columns 1, 2 and so on")


def add_input_arguments(parser: argparse.ArgumentParser, first: str | None) -> None:
    """Those that `Input` follows. The option `first` stands for the first text of each pair."""
    add = parser.add_argument
    add(
        "inputs",
        metavar="INPUT",
        nargs="*",
        type=Path,
        help=".txt, .jsonl, .csv, .tsv, .parquet or a folder of them; by default standard input",
    )
    add("--text", action="append", help="stands in for INPUT, and may be repeated")
    add(
        "--column",
        metavar="NAME",
        action="append",
        default=[],
        help="by default text, or the only one; twice for pairs",
    )
    parser.set_defaults(first=None)
    if first:
        add(f"--{first}", dest="first", metavar="TEXT", help="the same for every record")
    add("--skip-bad", action="store_true", help="give a bad record a null result, and go on")
    add_file_arguments(parser)
