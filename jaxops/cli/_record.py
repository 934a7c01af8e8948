"""One record of the input, whatever kind of file it came from."""

import dataclasses
import re
import reprlib
from collections.abc import Iterable
from typing import Any

LONGEST_RECORD = 2**24  # characters
DEFAULT_COLUMN = "text"
# What reading leaves of bytes that are not UTF-8. UTF-16 is full of zeros.
UNDECODED = re.compile("[\udc80-\udcff\0]")
TOO_LONG = f"a record may have at most {LONGEST_RECORD:,} characters"
NOT_UTF8 = "it is not UTF-8, or holds a NUL. Save the file as UTF-8 text"


class MissingColumnError(ValueError):
    pass


@dataclasses.dataclass
class Record:
    """`place` names the file and line. `problem` says why a record is bad, if it is."""

    place: str
    fields: dict[str, Any]
    problem: str | None = None
    # The line itself, so that its numbers are written back digit for digit.
    json: str | None = None
    is_row: bool = False

    def value(self, column: str | None) -> Any:
        """By its name in any letter case. None stands for `text`, or for the only one."""
        if self.problem:
            raise ValueError(f"{self.place}: {self.problem}.")
        name = matching(self.fields, column)
        if name is None and column is None and len(self.fields) == 1:
            (name,) = self.fields
        if name is None:
            raise MissingColumnError(
                f'{self.place}: no column "{column or DEFAULT_COLUMN}" among {list(self.fields)}.'
            )
        return self.fields[name]

    def text(self, column: str | None) -> str:
        """`value`, which must be a text. An empty cell of a table is a missing one."""
        text = self.value(column)
        if not isinstance(text, str) or (self.is_row and not text):
            shown = reprlib.repr(text)
            raise ValueError(
                f'{self.place}: "{column or DEFAULT_COLUMN}" must be some text, but is {shown}.'
            )
        if len(text) > LONGEST_RECORD:
            raise ValueError(f"{self.place}: {TOO_LONG}.")
        return text


def matching(names: Iterable[str], column: str | None) -> str | None:
    wanted = column or DEFAULT_COLUMN
    found = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
    return wanted if wanted in found else next(iter(found), None)
