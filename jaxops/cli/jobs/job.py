"""What sets one job apart from the others."""

import argparse
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Job:
    """A task, and the fields that it adds to a record.

    Attributes:
        class_name: of the task, in `jaxops.text`.
        fields: from the task and the options, the type of each field that a record gains. A type is
            `str`, `int`, `float`, `[type]` or `{name: type}`.
        columns: from the task's answers, the values of each of those fields.
        keywords: from the options, those of the task's `run`.
        texts: how many texts a record may give.
        first: the option that can stand for the first of two texts.
        outputs: the endings that OUTPUT may have.
        most_records: from the task, how many a chunk may have, if their results are large.
    """

    class_name: str
    fields: Callable[[Any, argparse.Namespace], dict[str, Any]]
    columns: Callable[[Any], Sequence[Any]] = lambda answers: [answers]
    keywords: Callable[[argparse.Namespace], dict[str, Any]] = lambda options: {}
    texts: tuple[int, ...] = (1,)
    first: str | None = None
    outputs: tuple[str, ...] = (".jsonl", ".parquet")
    most_records: Callable[[Any], int | None] = lambda task: None
