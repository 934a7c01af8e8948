"""Checks a caller's examples, and names the first that is bad."""

import math
import numbers
import re
import reprlib
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from jaxops.text.training import is_sequence, read_items

T = TypeVar("T")

_SURROGATE = re.compile("[\ud800-\udfff]")


class ExampleError(ValueError):
    """One example is at fault, and `index` says which."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(index, cause)
        self.index, self.cause = index, cause

    def __str__(self) -> str:
        return f"The example at index {self.index}: {self.cause}."


class Spellings:
    """Refuses a second spelling of a label, since that would be trained as another class."""

    def __init__(self, ending: str = r"\.+|(?<=\d)\.0+") -> None:
        """Labels that differ only by such an `ending` are one, as are "yes" and "Yes"."""
        self._ending = re.compile(f"({ending})$")
        self._firsts: dict[str, str] = {}
        self._known: set[str] = set()

    def read(self, label: str) -> str:
        if label not in self._known:
            plain = unicodedata.normalize("NFKC", read_text(label, "the label")).casefold().strip()
            if (first := self._firsts.setdefault(self._ending.sub("", plain), label)) != label:
                raise ValueError(f"the label {label!r} was spelt {first!r} before")
            self._known.add(label)
        return label


def read_columns(**columns: Any) -> list[list[Any]]:
    """Each as a list, with an entry for each example."""
    for name, column in columns.items():
        if isinstance(column, str):
            raise TypeError(f"{name} must be a list, with an entry for each example, not a str.")
    # The entries of any library's array become Python's own values.
    lists = {
        name: read_items(name, column.tolist() if hasattr(column, "tolist") else column)
        for name, column in columns.items()
    }
    if len({*map(len, lists.values())}) > 1:
        counts = ", ".join(f"{name} has {len(each)}" for name, each in lists.items())
        raise ValueError(f"Each list must have an entry for each example, but {counts}.")
    if not any(lists.values()):
        raise ValueError("There are no examples to train on.")
    return list(lists.values())


def each(read: Callable[..., T], *columns: Iterable[Any]) -> list[T]:
    """`map`, where a `ValueError` says what is wrong with an example."""
    values: list[T] = []
    try:
        for example in zip(*columns, strict=True):
            values.append(read(*example))
    except ValueError as error:
        raise ExampleError(len(values), str(error)) from None
    return values


def wrong(subject: str, wanted: str, value: Any) -> ValueError:
    if is_missing(value):
        return ValueError(f"{subject} is missing")
    return ValueError(f"{subject} must be {wanted}, but is {reprlib.repr(value)}")


def is_missing(value: Any) -> bool:
    """Tables leave None, NaN or a blank in an empty cell."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float | np.floating) and math.isnan(value))


def is_number(value: Any) -> bool:
    """One that float32 holds."""
    return isinstance(value, numbers.Real | np.bool_) and abs(float(value)) < 3e38


def read_text(value: Any, subject: str = "the text") -> str:
    if not isinstance(value, str) or not value:
        raise wrong(subject, "a str", value)
    if _SURROGATE.search(value):
        raise ValueError(f"{subject} is not valid Unicode, since it has a lone surrogate")
    return value


def read_pair(value: Any) -> tuple[str, str]:
    if not is_sequence(value) or len(value) != 2:
        raise wrong("the pair", "two texts", value)
    return read_text(value[0], "the first text"), read_text(value[1], "the second text")


def check_variety(subject: str, values: Iterable[Any]) -> None:
    if len(distinct := {*values}) < 2:
        raise ValueError(
            f"Every example has the {subject} {reprlib.repr(distinct.pop())}, so there is nothing "
            "to learn. Training needs two that differ."
        )
