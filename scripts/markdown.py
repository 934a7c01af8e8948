"""The pieces of Markdown that both references are made of."""

import inspect
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any


def signature(name: str, function: Callable[..., Any]) -> str:
    """As a block of code, without `self` or types."""
    parameters = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    call = re.sub(r"<class '(?:jax\.numpy\.)?(\w+)'>", r"\1", f"{name}{inspect.Signature(plain)}")
    return f"```text\n{textwrap.fill(call, 96, subsequent_indent='    ')}\n```"


def code(items: Iterable[object]) -> str:
    return ", ".join(f"`{item}`" for item in items)


def paragraph(text: str) -> str:
    return textwrap.fill(" ".join(text.split()), 100)


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A Markdown table, or nothing if it has no rows."""
    top, *lines = (
        "| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |"
        for row in (heading, *rows)
    )
    return "\n".join([top, "|" + "---|" * len(heading), *lines]) if lines else ""
