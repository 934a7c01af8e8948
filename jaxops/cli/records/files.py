"""From paths to chunks of records, whatever their formats."""

import codecs
import contextlib
import dataclasses
import gzip
import io
import shutil
import sys
import tempfile
import urllib.parse
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from jaxops.cli.records.chunk import DEFAULT_COLUMN, Chunk, Reading, no_column, spellings
from jaxops.cli.records.lines import format_it_resembles, in_columns, read_json_lines, read_text
from jaxops.cli.records.parquet import read_parquet
from jaxops.cli.records.tables import read_table

TEXT_FORMATS = "txt", "jsonl", "csv", "tsv"
# The folder in which a job keeps its work is named after OUTPUT, with this ending.
PARTIAL = ".partial"
_FORMATS = {f".{name}": name for name in TEXT_FORMATS} | {".json": "jsonl", ".ndjson": "jsonl"}
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_SPREADSHEETS = ".xlsx", ".xlsm", ".xls", ".ods"


@dataclasses.dataclass(frozen=True)
class Shard:
    """A file, or standard input if there is none. Of Parquet, it may be only some row groups."""

    file: Path | None
    groups: range | None = None
    # Spark and others keep a column in the names of folders, such as `lang=en`, and not in files.
    partition: dict[str, str | None] = dataclasses.field(default_factory=dict)

    @property
    def name(self) -> str:
        return str(self.file or "standard input")

    @property
    def is_pipe(self) -> bool:
        """Whether it can be read only once."""
        return not self.file or (self.file.exists() and not self.file.is_file())

    def format(self, given: str | None) -> str:
        if given not in (None, *TEXT_FORMATS):
            raise ValueError(f"format must be one of {TEXT_FORMATS}, but is {given!r}.")
        if not self.file:
            return given or "txt"
        suffix = Path(self.file.name.lower().removesuffix(".gz")).suffix
        if suffix in _SPREADSHEETS:
            raise ValueError(f'{self.file} is a spreadsheet\'s workbook. Save it as "CSV UTF-8".')
        if suffix == ".parquet":
            return "parquet"
        if found := given or _FORMATS.get(suffix):
            return found
        raise ValueError(
            f"{self.file} must end in .txt, .jsonl, .csv, .tsv or .parquet, or else --format must "
            "say what it holds."
        )


def find_shards(paths: Iterable[Path]) -> list[Shard]:
    """A folder stands for the files in it and under it, in order of name."""
    shards: list[Shard] = []
    for path in paths:
        if not (found := list(_shards_in(path, {}))):
            raise ValueError(f"The folder {path} has no files of records.")
        shards += found
    return shards


def _shards_in(path: Path, partition: dict[str, str | None]) -> Iterator[Shard]:
    if not path.is_dir():
        yield Shard(path, partition=partition)
        return
    for inner in filter(_holds_records, sorted(path.iterdir())):
        name, equals, value = map(urllib.parse.unquote, inner.name.partition("="))
        own = {name: None if value == _HIVE_NULL else value} if equals and inner.is_dir() else {}
        yield from _shards_in(inner, partition | own)


def _holds_records(path: Path) -> bool:
    """Not what is hidden, nor a marker such as _SUCCESS, a data set's notes or our own work."""
    is_prose = _FORMATS.get(path.suffix.lower(), "txt") == "txt" and path.suffix != ".parquet"
    return not (
        path.name.startswith((".", "_"))
        or path.suffix in (PARTIAL, ".npy")
        or (path.stem.upper() in ("README", "LICENSE") and is_prose and path.is_file())
    )


def read_chunks(shards: Sequence[Shard], reading: Reading) -> Iterator[Chunk]:
    """A column is "the only one" if no record of any shard has another."""
    default = reading.default
    for shard in shards:
        for chunk in _read(shard, reading):
            names = list(chunk.names)
            if default is None and names:
                is_only = len(names) == 1 and not spellings(names, None)
                default = names[0] if is_only else DEFAULT_COLUMN
            elif default and default != DEFAULT_COLUMN and spellings(names, default) != names:
                if None in reading.columns:
                    raise ValueError(
                        f"{shard.name} has the columns {names}, after records with only "
                        f'"{default}". Name one with --column.'
                    )
                default = DEFAULT_COLUMN
            chunk.default = default or DEFAULT_COLUMN
            if chunk.unit == "row":
                for column in reading.columns:
                    if not chunk.name_of(column):
                        cause = no_column(column or default, names)
                        raise ValueError(f"{shard.name}: {cause}. Name one with --column.")
            for name, value in shard.partition.items():
                if name not in names:
                    chunk.add(name, value)
            yield chunk


def _read(shard: Shard, reading: Reading) -> Iterator[Chunk]:
    name, format = shard.name, shard.format(reading.format)
    if shard.file and format == "parquet":
        yield from read_parquet(shard.file, reading, shard.groups)
        return
    with _open(shard, format, reading.encoding) as stream:
        if format == "jsonl":
            yield from read_json_lines(name, stream)
        elif format != "txt":
            names, rows = read_table(name, stream, dataclasses.replace(reading, format=format))
            yield from in_columns(name, names, rows, stream.encoding) if names else ()
        else:
            chunks = read_text(name, stream, keeps_blanks=reading.keeps_blanks)
            yield from chunks if reading.format else _surely_plain(chunks)


def _surely_plain(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """Standard input has no ending, and a spreadsheet gives .txt to a table with tabs."""
    for first in chunks:
        if format := format_it_resembles(first.values(None)[0] or ""):
            raise ValueError(
                f"{first.place(0)} looks like {format.upper()}. Pass --format {format}, or else "
                "--format txt to take each line as a text."
            )
        yield first
        yield from chunks


@contextlib.contextmanager
def _open(shard: Shard, format: str, encoding: str) -> Iterator[TextIO]:
    with contextlib.ExitStack() as stack:
        binary: Any = stack.enter_context(shard.file.open("rb")) if shard.file else sys.stdin.buffer
        if shard.is_pipe and format == "tsv":  # Only the whole of it says whether it is quoted.
            pipe, binary = binary, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, binary)
            binary.seek(0)
        if shard.name.lower().endswith(".gz"):
            binary = stack.enter_context(gzip.open(binary))
        try:
            encoding = codecs.lookup(encoding).name
            stream = io.TextIOWrapper(binary, encoding, "surrogateescape", newline="")
        except LookupError as error:
            raise ValueError(
                f'--encoding must name an encoding of text, not "{encoding}".'
            ) from error
        try:
            yield stack.enter_context(stream)
        except UnicodeError as error:
            raise ValueError(
                f"{shard.name} is not {encoding.upper()} ({error}). Name its own with --encoding."
            ) from error
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{shard.name} cannot be decompressed: {error}.") from error
