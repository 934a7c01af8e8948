"""Decodes a file into lines, and reads the formats that have a record on each."""

import dataclasses
import decimal
import itertools
import json
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TextIO

from jaxops.cli.records.arrow import schema_of
from jaxops.cli.records.chunk import (
    DEFAULT_COLUMN,
    LONGEST_RECORD,
    TOO_LONG,
    Chunk,
    Columns,
    Row,
    Unparsed,
    as_json,
    batched,
    joined,
    spellings,
)

BLANK = "it is blank, but .npy has a row for each line. With --skip-bad, that row is NaN"
_ARRAY = (
    "it is not a JSON object, but starts a JSON array. Save the file as JSON Lines, with one "
    "object on each line, as `jq -c '.[]'` does"
)
_LINES_THAT_DECIDE = 20
_BYTE_ORDER_MARK = "\ufeff"
# What UTF-8's decoder makes of those of UTF-16 and UTF-32.
_WIDE_MARKS = "\udcff\udcfe", "\udcfe\udcff"


def read_lines(name: str, stream: TextIO) -> Iterator[str]:
    """With their line ends. The stream must leave bytes that it cannot decode as surrogates."""
    pieces = iter(partial(stream.readline, LONGEST_RECORD + 1), "")
    top = list(itertools.islice(pieces, _LINES_THAT_DECIDE))
    ends = [piece[-1] for piece in top]
    # A lone CR is part of a text, or of Windows' CR CR LF, unless it is how most lines end.
    stray = "" if ends.count("\r") > ends.count("\n") else "\r"
    lines = itertools.chain(top, pieces)
    for number, line in enumerate(lines, start=1):
        while line[-1] == stray and len(line) <= LONGEST_RECORD and (rest := next(lines, "")):
            line += rest
        if len(line) > LONGEST_RECORD:
            array = f", and {_ARRAY}" if number == 1 and line.startswith("[") else ""
            raise ValueError(f"{name}, line {number}: {TOO_LONG}{array}.")
        if number == 1:
            if line.startswith(_WIDE_MARKS) or "\0" in line[:2]:  # No later line is any better.
                raise ValueError(f"{name}, line 1: {undecoded(line, stream.encoding)}.")
            line = line.removeprefix(_BYTE_ORDER_MARK)
        yield line


def undecoded(text: str, encoding: str) -> str | None:
    """What is wrong with a text that has bytes which its encoding lacks."""
    try:
        text.encode()
    except UnicodeEncodeError:
        cause = f"it is not {encoding.upper()}"
    else:
        if "\0" not in text:
            return None
        cause = f"it is not {encoding.upper()}, or holds a NUL"
    return f"{cause}. Name the file's encoding with --encoding, such as cp1252 or utf-16"


def _undecoded_among(lines: Sequence[str], encoding: str) -> dict[int, Unparsed]:
    if not undecoded("".join(lines), encoding):
        return {}
    causes = (undecoded(line, encoding) for line in lines)
    return {index: Unparsed(cause, lines[index]) for index, cause in enumerate(causes) if cause}


def _numbered(
    name: str, stream: TextIO, *, keeps_blanks: bool = False
) -> Iterator[tuple[Sequence[int], list[str], dict[int, Unparsed]]]:
    """Each chunk's line numbers, its lines without their ends, and those that are unreadable."""
    start = after_last_text = 1
    for batch in batched(read_lines(name, stream), len):
        # Joining files leaves a byte-order mark at the start of each.
        lines = [line.lstrip(_BYTE_ORDER_MARK).rstrip("\r\n") for line in batch]
        numbers: Sequence[int] = range(start, start + len(lines))
        unparsed = {}
        if after_last_text < start or not all(map(str.strip, lines)):
            texts = {n: line for n, line in zip(numbers, lines, strict=True) if line.strip()}
            numbers = list(texts)
            if keeps_blanks and texts:
                numbers = range(after_last_text, numbers[-1] + 1)
            lines = [texts.get(number, "") for number in numbers]
            unparsed = {i: Unparsed(BLANK, "") for i, line in enumerate(lines) if not line}
        start += len(batch)
        if lines:
            after_last_text = numbers[-1] + 1
            yield numbers, lines, unparsed | _undecoded_among(lines, stream.encoding)


def read_text(name: str, stream: TextIO, *, keeps_blanks: bool) -> Iterator[Chunk]:
    """With `keeps_blanks`, a blank line before the last text is a bad record, and not skipped."""
    for numbers, lines, unparsed in _numbered(name, stream, keeps_blanks=keeps_blanks):
        texts = [None if i in unparsed else x for i, x in enumerate(lines)] if unparsed else lines
        yield Columns(
            file=name, numbers=numbers, names=[DEFAULT_COLUMN], columns=[texts], unparsed=unparsed
        )


def in_columns(name: str, names: list[str], rows: Iterator[Row], encoding: str) -> Iterator[Chunk]:
    """A table's rows. Even if there are none, there is a chunk with the names."""
    nothing = [None] * len(names)
    for batch in batched(rows, lambda row: len(row[2])):
        numbers, parsed, raw = zip(*batch, strict=True) if batch else ((), (), ())
        unparsed = {i: cells for i, cells in enumerate(parsed) if isinstance(cells, Unparsed)}
        unparsed |= _undecoded_among(raw, encoding)
        cells = (nothing if i in unparsed else row for i, row in enumerate(parsed))
        columns = list(zip(*cells, strict=False))[: len(names)] or [()] * len(names)
        yield Columns(
            file=name,
            numbers=numbers,
            names=names,
            unparsed=unparsed,
            columns=columns,
            are_cells=True,
        )


def format_it_resembles(line: str) -> str | None:
    """Of a first line that is more likely a JSON object or a header than a text."""
    if line.startswith('[{"') or isinstance(_parse(line.strip()), dict):
        return "jsonl"
    for format, separator in ("csv", ","), ("csv", ";"), ("csv", "|"), ("tsv", "\t"):
        names = [name.strip('"') for name in line.split(separator) if not name.startswith(" ")]
        if names[1:] and spellings(names, DEFAULT_COLUMN):
            return format
    return None


@dataclasses.dataclass(kw_only=True)
class Objects(Chunk):
    objects: list[dict[str, Any]]
    # They are written back as they came, so that numbers keep every digit.
    lines: list[str]

    def fields(self) -> list[dict[str, Any]]:
        return self.objects

    def names_of_each(self) -> Iterable[Iterable[str]]:
        return self.objects

    def add(self, name: str, value: str | None) -> None:
        self.names = [*self.names, name]
        for index, fields in enumerate(self.objects):
            if index not in self.unparsed:
                fields[name] = value
                self.lines[index] = joined(self.lines[index], as_json({name: value}))

    def json(self) -> list[str]:
        lines = list(self.lines)
        for index in self.unparsed:
            lines[index] = as_json(self.stand_in(index))
        return lines

    def schema(self) -> Any:
        return schema_of(list(map(_parse_exactly, self.json())))

    def _contents(self, rows: slice) -> dict[str, Any]:
        return {"objects": self.objects[rows], "lines": self.lines[rows]}


def read_json_lines(name: str, stream: TextIO) -> Iterator[Chunk]:
    for count, (numbers, raw, unparsed) in enumerate(_numbered(name, stream)):
        lines = list(map(str.strip, raw))
        objects = list(map(_parse, lines))
        # A whole array with more lines after it is only one bad record.
        if not count and lines[0].startswith("[") and (objects[0] is None or not lines[1:]):
            raise ValueError(f"{name}, line {numbers[0]}: {_ARRAY}.")
        if unparsed or set(map(type, objects)) != {dict}:
            for index, parsed in enumerate(objects):
                if not isinstance(parsed, dict):
                    unparsed.setdefault(index, Unparsed(_why_not_json(lines[index]), raw[index]))
            objects = [{} if i in unparsed else parsed for i, parsed in enumerate(objects)]
        names = list(dict.fromkeys(itertools.chain.from_iterable(objects)))
        yield Objects(
            file=name, numbers=numbers, names=names, unparsed=unparsed, objects=objects, lines=lines
        )


# Without the search for white space, which takes `json.loads` as long as a short line does.
_parse_start = json.JSONDecoder().raw_decode


def _parse(line: str) -> Any:
    try:
        value, end = _parse_start(line)
    except (ValueError, RecursionError):
        return None
    return value if end == len(line) else None


def _why_not_json(line: str) -> str:
    try:
        json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        return f"{reprlib.repr(line)} is not JSON ({cause}). Each line must be one whole object"
    return "it is not a JSON object"


def _exact_float(literal: str) -> float:
    """One that gives the same digits back, when it is printed with as many."""
    value, given = float(literal), decimal.Decimal(literal)
    digits = len(given.as_tuple().digits)
    if given not in map(decimal.Decimal, (repr(value), f"{value:.{digits - 1}e}")):
        raise ValueError(f"a float64 cannot hold {literal}")
    return value


def _exact_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError(f"an object has one of {list(fields)} twice")
    return fields


_parse_exactly = json.JSONDecoder(parse_float=_exact_float, object_pairs_hook=_exact_object).decode
