"""Reads records from files as people save them, one at a time."""

import csv
import dataclasses
import io
import itertools
import json
import re
import reprlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from jaxops.cli._extras import arrow

LONGEST_RECORD = 2**24  # characters
_DEFAULT_COLUMN = "text"
_SEPARATORS = {".csv": ",;\t|", ".tsv": "\t,;|"}
_LINES_ABOVE_HEADER = 20
# What reading leaves of bytes that are not UTF-8. UTF-16 is full of zeros.
_UNDECODED = re.compile("[\udc80-\udcff\0]")
_TOO_LONG = f"a record may have at most {LONGEST_RECORD:,} characters"
_NOT_UTF8 = "it is not UTF-8, or holds a NUL. Save the file as UTF-8 text"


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
        name = _matching(self.fields, column)
        if name is None and column is None and len(self.fields) == 1:
            (name,) = self.fields
        if name is None:
            raise MissingColumnError(
                f'{self.place}: no column "{column or _DEFAULT_COLUMN}" among {list(self.fields)}.'
            )
        return self.fields[name]

    def text(self, column: str | None) -> str:
        """`value`, which must be a text. An empty cell of a table is a missing one."""
        text = self.value(column)
        if not isinstance(text, str) or (self.is_row and not text):
            shown = reprlib.repr(text)
            raise ValueError(
                f'{self.place}: "{column or _DEFAULT_COLUMN}" must be some text, but is {shown}.'
            )
        if len(text) > LONGEST_RECORD:
            raise ValueError(f"{self.place}: {_TOO_LONG}.")
        return text


def read_records(file: Path | None, columns: Sequence[str | None]) -> Iterator[Record]:
    """Without a file, the lines of standard input. `columns` tell a header from a title."""
    suffix = file.suffix.lower() if file else ".txt"
    suffix = ".jsonl" if suffix in (".json", ".ndjson") else suffix
    if suffix not in (".txt", ".jsonl", ".parquet", *_SEPARATORS):
        raise ValueError(f"{file} must end in .txt, .jsonl, .csv, .tsv or .parquet.")
    if file and suffix == ".parquet":
        yield from _from_parquet(file)
        return
    name = str(file or "standard input")
    binary = file.open("rb") if file else sys.stdin.buffer
    with io.TextIOWrapper(binary, "utf-8-sig", "surrogateescape", newline="") as stream:
        lines = _lines(name, stream)
        if suffix in _SEPARATORS:
            yield from _from_table(name, lines, _SEPARATORS[suffix], columns)
            return
        for number, line in enumerate(lines, start=1):
            # Joining files leaves a byte-order mark at the start of each.
            place, line = f"{name}, line {number}", line.lstrip("\ufeff").rstrip("\r\n")
            if _UNDECODED.search(line):
                yield Record(place, {}, _NOT_UTF8)
            elif line.strip():
                yield (
                    _from_json(place, line)
                    if suffix == ".jsonl"
                    else Record(place, {_DEFAULT_COLUMN: line})
                )


def _lines(name: str, stream: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(LONGEST_RECORD + 1), ""), start=1):
        if len(line) > LONGEST_RECORD:
            raise ValueError(f"{name}, line {number}: {_TOO_LONG}.")
        yield line


def _matching(names: Iterable[str], column: str | None) -> str | None:
    wanted = column or _DEFAULT_COLUMN
    found = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
    return wanted if wanted in found else next(iter(found), None)


def _from_json(place: str, line: str) -> Record:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = f"{reprlib.repr(line)} is not JSON ({getattr(error, 'msg', error)})"
        return Record(place, {}, f"{cause}. Each line must be one whole object")
    if not isinstance(fields, dict):
        return Record(place, {}, "it is not a JSON object")
    return Record(place, fields, json=line.strip())


def _from_table(
    name: str, lines: Iterator[str], separators: str, columns: Sequence[str | None]
) -> Iterator[Record]:
    top = list(itertools.islice(lines, _LINES_ABOVE_HEADER + 1))
    if not any(map(str.strip, top)):
        return
    csv.field_size_limit(LONGEST_RECORD)
    skipped, separator = _find_header(name, top, separators, columns)
    rows = csv.reader(
        itertools.chain(top[skipped:], lines),
        delimiter=separator,
        skipinitialspace=f"{separator} " in top[skipped],
        strict=True,
    )
    header: list[str] = []
    place = f"{name}, line {skipped + 1}"
    try:
        for row in rows:
            if not header:
                header = _read_header(place, row)
            elif any(map(str.strip, row)):
                yield _from_row(place, header, row)
            place = f"{name}, line {skipped + rows.line_num + 1}"
    except csv.Error as error:
        raise ValueError(
            f"{place}: a quote is out of place, or a field is too long ({error}). A field that "
            'starts with " must end with one, and double any within it.'
        ) from error


def _find_header(
    name: str, top: list[str], separators: str, columns: Sequence[str | None]
) -> tuple[int, str]:
    """The first line that names the columns, and its separator. Lines above it are a title."""

    def splits(line: str) -> list[tuple[list[str], str]]:
        found = [(next(csv.reader([line], delimiter=each), []), each) for each in separators]
        return sorted(found, key=lambda split: -len(split[0]))

    lines = [(index, line) for index, line in enumerate(top) if line.strip()]
    if _UNDECODED.search(lines[0][1]):
        raise ValueError(f"{name}, line {lines[0][0] + 1}: {_NOT_UTF8}.")
    for index, line in lines:
        for names, separator in splits(line):
            if all(_matching(names, column) for column in columns):
                return index, separator
    if list(columns) == [None] and all(len(splits(line)[0][0]) == 1 for _, line in lines[:2]):
        return lines[0][0], separators[0]
    found = max((splits(line)[0][0] for _, line in lines[:2]), key=len)
    missing = next(column for column in columns if not _matching(found, column))
    raise ValueError(
        f'{name} has no column "{missing or _DEFAULT_COLUMN}" among {found}. '
        "Name one with --column."
    )


def _read_header(place: str, row: list[str]) -> list[str]:
    names = [name or f"column{index}" for index, name in enumerate(row)]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ValueError(f"{place}: the header has {sorted(repeated)} more than once.")
    return names


def _from_row(place: str, header: list[str], row: list[str]) -> Record:
    if _UNDECODED.search("".join(row)):
        return Record(place, {}, _NOT_UTF8)
    record = Record(place, dict(zip(header, row, strict=False)), is_row=True)
    if len(row) < len(header) or any(row[len(header) :]):
        record.problem = (
            f"it has {len(row)} fields, {reprlib.repr(row)}, but the header has {header}. "
            "Put quotes round a text that holds the separator"
        )
    return record


def _from_parquet(file: Path) -> Iterator[Record]:
    try:
        batches = arrow("pyarrow.parquet").ParquetFile(file, buffer_size=2**20).iter_batches(1024)
        rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
        for number, fields in enumerate(rows, start=1):
            yield Record(f"{file}, row {number}", fields)
    except arrow().ArrowException as error:
        raise ValueError(f"{file} cannot be read as Parquet: {error}") from error
