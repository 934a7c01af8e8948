"""A file for each subcommand. To add one, write its `COMMAND`, and give it a line below."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from jaxops._version import __version__
from jaxops.cli.commands import (
    answer,
    check,
    classify,
    describe,
    embed,
    rerank,
    serve,
    tag,
    train,
    zero_shot,
)

COMMANDS = {
    "embed": embed.COMMAND,
    "classify": classify.COMMAND,
    "zero-shot": zero_shot.COMMAND,
    "rerank": rerank.COMMAND,
    "tag": tag.COMMAND,
    "answer": answer.COMMAND,
    "train": train.COMMAND,
    "serve": serve.COMMAND,
    "check": check.COMMAND,
    "describe": describe.COMMAND,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See {self.prog} --help.")


class _CommandParser(_Parser):
    """Lets INPUT come after an option, which older versions of argparse would not."""

    _is_intermixing = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self._is_intermixing:
            return super().parse_known_args(args, namespace)
        self._is_intermixing = True
        return self.parse_known_intermixed_args(args, namespace)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    """The options, whose `run` is their subcommand's."""
    parser = _Parser(prog="jaxops", description="Runs an encoder over texts.")
    parser.add_argument("--version", action="version", version=f"jaxops {__version__}")
    parsers = parser.add_subparsers(dest="command", required=True, parser_class=_CommandParser)
    for name, command in COMMANDS.items():
        description = f"{command.summary[0].upper()}{command.summary[1:]}."
        own = parsers.add_parser(name, help=command.summary, description=description)
        own.set_defaults(run=command.run)
        command.add_arguments(own)
    return parser.parse_args(arguments)
