"""Reads records from files as people save them, one at a time."""

import io
import itertools
import json
import reprlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

from jaxops.cli._extras import arrow
from jaxops.cli._record import DEFAULT_COLUMN, LONGEST_RECORD, NOT_UTF8, TOO_LONG, UNDECODED, Record
from jaxops.cli._tables import SEPARATORS, read_table


def read_records(
    file: Path | None, columns: Sequence[str | None], *, json_by_default: bool = False
) -> Iterator[Record]:
    """Without a file, the lines of standard input. `columns` tell a header from a title.

    With `json_by_default`, a file of any name but a table's holds JSON Lines.
    """
    suffix = file.suffix.lower() if file else ".txt"
    is_table = suffix in (".parquet", *SEPARATORS)
    if suffix in (".json", ".ndjson") or (json_by_default and not is_table):
        suffix = ".jsonl"
    if suffix not in (".txt", ".jsonl", ".parquet", *SEPARATORS):
        raise ValueError(f"{file} must end in .txt, .jsonl, .csv, .tsv or .parquet.")
    if file and suffix == ".parquet":
        yield from _from_parquet(file)
        return
    name = str(file or "standard input")
    binary = file.open("rb") if file else sys.stdin.buffer
    with io.TextIOWrapper(binary, "utf-8-sig", "surrogateescape", newline="") as stream:
        lines = _lines(name, stream)
        if suffix in SEPARATORS:
            yield from read_table(name, lines, SEPARATORS[suffix], columns)
            return
        for number, line in enumerate(lines, start=1):
            # Joining files leaves a byte-order mark at the start of each.
            place, line = f"{name}, line {number}", line.lstrip("\ufeff").rstrip("\r\n")
            if UNDECODED.search(line):
                yield Record(place, {}, NOT_UTF8)
            elif line.strip():
                yield (
                    _from_json(place, line)
                    if suffix == ".jsonl"
                    else Record(place, {DEFAULT_COLUMN: line})
                )


def _lines(name: str, stream: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(LONGEST_RECORD + 1), ""), start=1):
        if len(line) > LONGEST_RECORD:
            raise ValueError(f"{name}, line {number}: {TOO_LONG}.")
        yield line


def _from_json(place: str, line: str) -> Record:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = f"{reprlib.repr(line)} is not JSON ({getattr(error, 'msg', error)})"
        return Record(place, {}, f"{cause}. Each line must be one whole object")
    if not isinstance(fields, dict):
        return Record(place, {}, "it is not a JSON object")
    return Record(place, fields, json=line.strip())


def _from_parquet(file: Path) -> Iterator[Record]:
    try:
        batches = arrow("pyarrow.parquet").ParquetFile(file, buffer_size=2**20).iter_batches(1024)
        rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
        for number, fields in enumerate(rows, start=1):
            yield Record(f"{file}, row {number}", fields)
    except arrow().ArrowException as error:
        raise ValueError(f"{file} cannot be read as Parquet: {error}") from error
