"""Reads .csv and .tsv files, whose header and separator have to be found."""

import csv
import itertools
import reprlib
from collections.abc import Iterable, Iterator, Sequence

from jaxops.cli._record import DEFAULT_COLUMN, LONGEST_RECORD, NOT_UTF8, UNDECODED, Record, matching

SEPARATORS = {".csv": ",;\t|", ".tsv": "\t,;|"}
_LINES_ABOVE_HEADER = 20


def read_table(
    name: str, lines: Iterator[str], separators: str, columns: Sequence[str | None]
) -> Iterator[Record]:
    top = list(itertools.islice(lines, _LINES_ABOVE_HEADER + 1))
    if not any(map(str.strip, top)):
        return
    csv.field_size_limit(LONGEST_RECORD)
    skipped, separator = _find_header(name, top, separators, columns)
    header: list[str] = []
    number = skipped + 1
    for row, own_lines in _rows(itertools.chain(top[skipped:], lines), separator, top[skipped]):
        place = f"{name}, line {number}"
        if separator == "\t" and _has_stray_quotes(row, own_lines, len(header)):
            for offset, line in enumerate(own_lines):
                yield from _from_row(f"{name}, line {number + offset}", header, _at_tabs(line))
        elif isinstance(row, csv.Error):
            problem = (
                f"a quote is out of place, or a field is too long ({row}). A field that starts "
                'with " must end with one, and double any within it'
            )
            if own_lines[1:] or not header:  # Nothing says where the next record starts.
                raise ValueError(f"{place}: {problem}.") from row
            yield Record(place, {}, problem)
        elif header:
            yield from _from_row(place, header, row)
        else:
            header = _read_header(place, row)
        number += len(own_lines)


def _rows(
    lines: Iterable[str], separator: str, header: str
) -> Iterator[tuple[list[str] | csv.Error, list[str]]]:
    """Each row, or what is wrong with it, and the lines that it took."""
    taken: list[str] = []

    def take(line: str) -> str:
        taken.append(line)
        return line

    is_spaced = f"{separator} " in header
    rows = csv.reader(
        map(take, lines), delimiter=separator, skipinitialspace=is_spaced, strict=True
    )
    while True:
        try:
            yield next(rows), taken
        except StopIteration:
            return
        except csv.Error as error:
            yield error, taken
        taken.clear()


def _has_stray_quotes(row: list[str] | csv.Error, lines: list[str], width: int) -> bool:
    """Many writers of TSV never quote. Then every line is a whole row, and a quote is text."""
    is_suspect = isinstance(row, csv.Error) or (len(lines) > 1 and width > 1)
    return is_suspect and all(len(_at_tabs(line)) in (0, width) for line in lines)


def _at_tabs(line: str) -> list[str]:
    return line.rstrip("\r\n").split("\t") if line.strip() else []


def _fields(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator), [])


def _find_header(
    name: str, top: list[str], separators: str, columns: Sequence[str | None]
) -> tuple[int, str]:
    """The first line that names the columns, and its separator. Lines above it are a title."""

    def splits(line: str) -> list[tuple[list[str], str]]:
        found = [(_fields(line, separator), separator) for separator in separators]
        return sorted(found, key=lambda split: -len(split[0]))

    indices, lines = zip(*((i, line) for i, line in enumerate(top) if line.strip()), strict=True)
    if UNDECODED.search(lines[0]):
        raise ValueError(f"{name}, line {indices[0] + 1}: {NOT_UTF8}.")
    wants_any = list(columns) == [None]
    candidates = (
        (index, names, separator)
        for index, line in zip(indices, lines, strict=True)
        for names, separator in splits(line)
        if all(matching(names, column) for column in columns)
    )
    advice = "Name one with --column."
    if candidate := next(candidates, None):
        index, names, separator = candidate
        # A cell can be the word "text" too. Over one column, a title looks just like a row.
        allowed = 0 if names[1:] else 1 if wants_any else index
        if _rows_above(top[:index], names, separator) <= allowed:
            return index, separator
        advice += f" If line {index + 1} is the header, put an empty line above it."
    elif wants_any and len(splits(lines[0])[0][0]) == 1:
        is_title = len(lines) > 1 and _starts_a_table(*splits(lines[1])[0], lines[2:])
        if not is_title:
            return indices[0], separators[0]
    found = max((splits(line)[0][0] for line in lines[:2]), key=len)
    missing = next((column for column in columns if not matching(found, column)), columns[0])
    raise ValueError(f'{name} has no column "{missing or DEFAULT_COLUMN}" among {found}. {advice}')


def _is_prose(fields: list[str]) -> bool:
    """In a sentence, a space follows a comma or a semicolon."""
    return len(fields) > 1 and all(field.startswith(" ") for field in fields[1:])


def _rows_above(lines: list[str], header: list[str], separator: str) -> int:
    """How many of the last lines look like rows of the same table."""

    def is_row(line: str) -> bool:
        fields = _fields(line, separator)
        is_filled = sum(map(bool, fields)) >= min(len(header), 2)
        return is_filled and len(fields) == len(header) and _is_prose(fields) <= _is_prose(header)

    return sum(1 for _ in itertools.takewhile(is_row, reversed(lines)))


def _starts_a_table(fields: list[str], separator: str, later: Sequence[str]) -> bool:
    if _is_prose(fields):
        return bool(later) and all(separator in line for line in later)
    return len(fields) > 1


def _read_header(place: str, row: list[str]) -> list[str]:
    names = [name or f"column{index}" for index, name in enumerate(row)]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ValueError(f"{place}: the header has {sorted(repeated)} more than once.")
    return names


def _from_row(place: str, header: list[str], row: list[str]) -> Iterator[Record]:
    """Nothing for an empty row. A lone "" is none: it is how one column's empty text is saved."""
    if UNDECODED.search("".join(row)):
        yield Record(place, {}, NOT_UTF8)
    elif any(map(str.strip, row)) or (row == [""] and len(header) == 1):
        record = Record(place, dict(zip(header, row, strict=False)), is_row=True)
        if len(row) < len(header) or any(row[len(header) :]):
            record.problem = (
                f"it has {len(row)} fields, {reprlib.repr(row)}, but the header has {header}. "
                "Put quotes round a text that holds the separator"
            )
        yield record
