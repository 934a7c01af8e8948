"""Checks the texts that a task is called with."""

import itertools
import reprlib
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

NOT_FINITE = 'gives a result that is not finite. If float16 overflowed, pass dtype="bfloat16".'


class TextError(ValueError):
    """One text is at fault, and `index` says which."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(index, cause)
        self.index, self.cause = index, cause

    def __str__(self) -> str:
        return f"The text at index {self.index} {self.cause}"


class CutWarning(UserWarning):
    def __init__(self, count: int, max_length: int) -> None:
        super().__init__(count, max_length)
        self.count, self.max_length = count, max_length

    def __str__(self) -> str:
        subject = "1 text was" if self.count == 1 else f"{self.count} texts were"
        return f"{subject} cut to max_length, which is {self.max_length} tokens."


def read_items(name: str, items: Any) -> list[Any]:
    """One `str` is a list of one."""
    if isinstance(items, str):
        return [items]
    if (
        not isinstance(items, Iterable)
        or isinstance(items, bytes | Mapping | Set)
        or hasattr(items, "columns")
    ):
        raise TypeError(f"{name} must be a str or a list, but got {reprlib.repr(items)}.")
    return list(items)


def read_texts(name: str, texts: Any) -> list[str]:
    texts = read_items(name, texts)
    # By their types, so that no Python runs for each text.
    if not all(issubclass(kind, str) for kind in set(map(type, texts))):
        index = next(i for i, text in enumerate(texts) if not isinstance(text, str))
        raise TypeError(f"{name}[{index}] must be a str, but is {reprlib.repr(texts[index])}.")
    return texts


def is_sequence(item: Any) -> bool:
    return isinstance(item, tuple | list | np.ndarray)


def read_pairs(name: str, pairs: Any) -> list[tuple[str, str]]:
    pairs = read_items(name, pairs)
    if (
        set(map(type, pairs)) <= {tuple, list}
        and set(map(len, pairs)) <= {2}
        and set(map(type, itertools.chain.from_iterable(pairs))) <= {str}
    ):
        return pairs
    for index, pair in enumerate(pairs):
        if not (
            is_sequence(pair) and len(pair) == 2 and all(isinstance(text, str) for text in pair)
        ):
            raise TypeError(f"{name}[{index}] must be a pair of str, but is {reprlib.repr(pair)}.")
    return pairs


def read_texts_or_pairs(given: Any) -> list[Any]:
    items = read_items("texts", given)
    if isinstance(given, tuple) and len(given) == 2 and all(isinstance(x, str) for x in given):
        raise ValueError(
            "A tuple of two str may be two texts or one pair. Pass [a, b] for two texts, or "
            "[(a, b)] for one pair."
        )
    return (
        read_pairs("pairs", items)
        if items and is_sequence(items[0])
        else read_texts("texts", items)
    )
