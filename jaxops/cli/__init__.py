"""The `jaxops` command."""

import os
import sys
import warnings
from collections.abc import Sequence

from jaxops.cli.commands import parse
from jaxops.cli.records.record import read_records

__all__ = ["main", "read_records"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status. A user's mistake is one line, and 2."""
    try:
        options = parse(arguments)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            options.run(options)
    except BrokenPipeError:  # As after `| head`. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OSError, ValueError, ImportError) as error:
        _say(f"error: {error}")
        return 2
    except KeyboardInterrupt:
        if arguments is None:  # Python would wait for the chunks that are still on the devices.
            os._exit(130)
        return 130
    return 0


def _say(message: str) -> None:
    print("jaxops:", *message.split(), file=sys.stderr)
