"""The command's arguments. Mistakes in them are found before any model is loaded."""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from jaxops._version import __version__
from jaxops.cli._jobs import JOBS, Job

# `check` reads as the jobs do, and finds out from the checkpoint which one to run.
_CHECK = dataclasses.replace(
    JOBS["classify"], summary="what a precision costs and gains", fields=(), first="query"
)
_COMMANDS = JOBS | {"check": _CHECK}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See {self.prog} --help.")


class _JobParser(_Parser):
    """Lets INPUT come after an option, which older versions of argparse would not."""

    _is_intermixing = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self._is_intermixing:
            return super().parse_known_args(args, namespace)
        self._is_intermixing = True
        return self.parse_known_intermixed_args(args, namespace)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(
        prog="jaxops", description="Runs an encoder over texts, and writes JSON Lines."
    )
    parser.add_argument("--version", action="version", version=f"jaxops {__version__}")
    commands = parser.add_subparsers(dest="job", required=True, parser_class=_JobParser)
    parsers = {
        name: commands.add_parser(name, help=job.summary, description=f"Gives {job.summary}.")
        for name, job in _COMMANDS.items()
    }
    commands.add_parser("describe", help="what is installed, and which kernels will run")
    for name, job in _COMMANDS.items():
        _add_common(parsers[name], job)
    add = parsers["embed"].add_argument
    add("--prompt", help="goes before each text")
    add("--prompt-name", help="picks one of the model's prompts, such as query")
    add("--normalize", action="store_true", help="scale each vector to a length of 1")
    add = parsers["zero-shot"].add_argument
    add("--label", action="append", required=True, help="may be repeated")
    add("--template", default="This example is {}.", help="the hypothesis, with {} for a label")
    add("--multi-label", action="store_true", help="score each label by itself")
    parsers["check"].add_argument(
        "--limit", type=int, default=2000, help="how many texts to take, by default 2000"
    )
    parsers["check"].set_defaults(output=None, prompt=None, prompt_name=None, normalize=False)
    options = parser.parse_args(arguments)
    if options.job in _COMMANDS and (mistake := _mistake(options, _COMMANDS[options.job])):
        parsers[options.job].error(mistake)
    return options


def _add_common(parser: argparse.ArgumentParser, job: Job) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a repository on the Hugging Face Hub, or a folder")
    add(
        "input",
        metavar="INPUT",
        nargs="?",
        type=Path,
        help=".txt, .jsonl, .csv, .tsv or .parquet; by default lines from standard input",
    )
    add("--text", action="append", help="stands in for INPUT, and may be repeated")
    if job.fields:
        formats = ".jsonl, .parquet" + " or .npy" * ("embedding" in job.fields)
        add("-o", "--output", type=Path, help=f"{formats}; by default standard output")
        add("--progress", action=argparse.BooleanOptionalAction, help="by default on a terminal")
    add(
        "--column",
        metavar="NAME",
        action="append",
        default=[],
        help="by default text, or the only one" + "; twice for pairs" * (2 in job.texts),
    )
    parser.set_defaults(first=None)
    if job.first:
        add(f"--{job.first}", dest="first", metavar="TEXT", help="the same for every record")
    add("--skip-bad", action="store_true", help="give a bad record a null result, and go on")
    add(
        "--dtype",
        choices=("float32", "float16", "bfloat16"),
        help="by default 16 bits on a GPU, which the kernels need",
    )
    add("--precision", choices=("fp8",), help="faster on an H100, and less exact: see check")
    add("--max-length", type=int, metavar="TOKENS", help="by default the model's own")
    add("--too-long", choices=("truncate", "error"), help="by default what suits the job")
    add("--revision", help="a branch, tag or commit of the repository")


def _mistake(options: argparse.Namespace, job: Job) -> str | None:
    if options.input and options.text:
        return "give INPUT or --text, but not both"
    count = max(len(options.column), 1) + (options.first is not None)
    if count not in job.texts:
        if job.first:
            return f"give --{job.first} and at most one --column, or else two of --column"
        return f"give at most {max(job.texts)} of --column"
    allowed = [".jsonl", ".parquet", *[".npy"] * ("embedding" in job.fields)]
    if options.output and options.output.suffix.lower() not in allowed:
        return f"OUTPUT must end in {' or '.join(allowed)}, but is {options.output}"
    for name in "max_length", "limit":
        if (value := getattr(options, name, None)) is not None and value < 1:
            return f"--{name.replace('_', '-')} must be positive, but is {value}"
    if options.job == "zero-shot":
        from jaxops.text._zero_shot import hypotheses_for  # Which needs the models' extra.

        hypotheses_for(options.label, options.template)
    return None
