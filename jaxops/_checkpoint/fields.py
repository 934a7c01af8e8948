"""Dataclass fields that know which JSON values they accept."""

import dataclasses
import math
import numbers
import reprlib
from collections.abc import Callable, Collection
from typing import Any


def read(field: dataclasses.Field[Any], value: Any) -> Any:
    """The value in its one hashable spelling, or a ValueError that says what was expected."""
    if value is None and field.metadata.get("nullable", field.default is None):
        return None
    if not field.metadata["accepts"](value):
        raise ValueError(
            f"{field.name} must be {field.metadata['expected']}, but got {reprlib.repr(value)}."
        )
    return field.metadata["convert"](value)


def integer(default: int | None, lowest: int, highest: int) -> Any:
    return _field(
        default,
        f"an integer from {lowest} to {highest}",
        lambda value: _is_number(value, numbers.Integral) and lowest <= value <= highest,
        int,
    )


def fraction(default: float | None) -> Any:
    return _field(
        default,
        "a number of at least 0 and below 1",
        lambda value: _is_number(value, numbers.Real) and 0 <= value < 1,
        float,
    )


def positive(default: float | None) -> Any:
    return _field(
        default,
        "a finite number above 0",
        lambda value: _is_number(value, numbers.Real) and 0 < value < math.inf,
        float,
    )


def flag(default: bool | None) -> Any:
    return _field(
        default, "true or false", lambda value: isinstance(value, int) and value in (0, 1), bool
    )


def one_of(default: str, choices: Collection[str]) -> Any:
    return _field(
        default,
        f"one of {', '.join(choices)}",
        lambda value: isinstance(value, str) and value in choices,
        str,
    )


def some_of(choices: Collection[str]) -> Any:
    """A set of names, written as a list, as a string such as `a|b`, or as null if it is empty."""

    def names(value: Any) -> Any:
        if isinstance(value, str):
            return [name.strip() for name in value.lower().split("|")]
        return [] if value is None else value

    def accepts(value: Any) -> bool:
        given = names(value)
        return isinstance(given, list | tuple) and len(given) == sum(c in given for c in choices)

    return _field(
        (),
        f"any of {', '.join(choices)}, each at most once, in a list or joined by '|'",
        accepts,
        lambda value: tuple(sorted(names(value))),
    )


def list_of(choices: Collection[str]) -> Any:
    return _field(
        None,
        f"a list of {' and '.join(choices)}",
        lambda value: isinstance(value, list | tuple) and all(v in (*choices,) for v in value),
        tuple,
    )


def or_null(field: Any) -> Any:
    """Accepts null too, as every field does whose default it is."""
    return dataclasses.field(default=field.default, metadata=field.metadata | {"nullable": True})


def _field(
    default: Any, expected: str, accepts: Callable[[Any], bool], convert: Callable[[Any], Any]
) -> Any:
    return dataclasses.field(
        default=default, metadata={"expected": expected, "accepts": accepts, "convert": convert}
    )


def _is_number(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
