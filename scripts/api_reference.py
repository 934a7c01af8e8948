"""Writes docs/api.md from the docstrings of the models, the text classes and training.

Run `python -m scripts.api_reference` in the root, which reads the checkout and not a wheel.
"""

import collections
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxops import models, text, train
from scripts.markdown import code, signature, table

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
PACKAGES = text, train, models

_INTRODUCTION = """\
<!-- Written by `python -m scripts.api_reference`. Edit a docstring, and run it again. -->

# API reference

This page lists every public class and function above the ops, which have
[their own reference](reference.md). What several classes share is described under the first."""

# Most readers come for these, so what they share with other classes is described under them.
_LEADING = "Embedder", "AutoModel", "DebertaModel"
# Other parts of jaxops call these, and they may change in any release.
_INTERNAL = {"prepare", "submit", "run", "length_for", "prompt_for", "activation", "first_position"}


def render() -> str:
    blocks, described = [_INTRODUCTION], dict[Any, str]()
    for package in PACKAGES:
        links = ", ".join(map(_link, package.__all__))
        blocks += [f"## {package.__name__}", *_docstring(package), textwrap.fill(links, 100)]
        for name in sorted(package.__all__, key=lambda name: name not in _LEADING):
            blocks += [f"### {name}", *_section(name, getattr(package, name), described)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _section(name: str, subject: Any, described: dict[Any, str]) -> Iterator[str]:
    """`described` has each member that an earlier class has shown, and that class's name."""
    if not inspect.isclass(subject):
        yield from (signature(name, subject), *_docstring(subject))
        return
    own, shared = {}, collections.defaultdict(list)
    for member, function in _members(subject):
        if (first := described.setdefault(function, name)) == name:
            own[member] = function
        else:
            shared[first].append(member)
    constructor = own.pop("__init__", None)
    if constructor:
        yield signature(name, constructor)
    yield from _docstring(subject)
    if constructor and "__init__" not in vars(subject):
        yield from _docstring(next(base for base in subject.__mro__ if "__init__" in vars(base)))
    for first, members in shared.items():
        yield textwrap.fill(f"As in {_link(first)}: {code(members)}.", 100)
    properties = [member for member in own if isinstance(getattr(subject, member), property)]
    yield table(["Property", "Meaning"], ([f"`{x}`", *_docstring(own.pop(x))] for x in properties))
    for member, function in own.items():
        yield from (signature(f"{name}.{member}", function), *_docstring(function))


def _members(subject: type) -> Iterator[tuple[str, Any]]:
    """A constructor that users call, and our other public members that have a docstring."""
    for member, value in inspect.getmembers_static(subject):
        function = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
        if not inspect.isfunction(function) or not function.__module__.startswith("jaxops."):
            continue
        if member == "__init__":
            is_shown = not any(x.startswith("_") for x in inspect.signature(function).parameters)
        else:
            is_public = member == "__call__" or not member.startswith("_")
            is_shown = is_public and bool(function.__doc__) and member not in _INTERNAL
        if is_shown:
            yield member, function


def _docstring(subject: Any) -> Iterator[str]:
    """A list of arguments or attributes becomes a table, and indented text a block of code."""
    prose = inspect.cleandoc(subject.__doc__ or "")
    # An indented block goes on over blank lines.
    for block in re.findall(r"^ .*(?:\n+ .*)*|^\S.*(?:\n.+)*", prose, re.MULTILINE):
        heading, _, rest = block.partition("\n")
        if column := {"Args:": "Argument", "Attributes:": "Attribute"}.get(heading):
            entries = (x.split(":", 1) for x in re.split(r"\n(?=\S)", textwrap.dedent(rest)))
            yield table([column, "Meaning"], ([f"`{n}`", " ".join(x.split())] for n, x in entries))
        elif block.startswith(" "):
            yield f"```text\n{textwrap.dedent(block)}\n```"
        else:
            yield block


def _link(name: str) -> str:
    return f"[`{name}`](#{name.lower()})"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
