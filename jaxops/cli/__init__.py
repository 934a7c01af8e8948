"""The `jaxops` command."""

import os
import sys
import warnings
from collections.abc import Sequence

from jaxops._describe import describe
from jaxops.cli._arguments import parse
from jaxops.cli._checking import check
from jaxops.cli._reading import read_records
from jaxops.cli._running import run

__all__ = ["main", "read_records"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status. A user's mistake is one line, and 2."""
    try:
        options = parse(arguments)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            if options.job == "describe":
                describe()
            else:
                (check if options.job == "check" else run)(options)
    except BrokenPipeError:  # As after `| head`. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OSError, ValueError, ImportError) as error:
        _say(f"error: {error}")
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def _say(message: str) -> None:
    print("jaxops:", *message.split(), file=sys.stderr)
