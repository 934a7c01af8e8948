"""A job's records, and what has to be known of them before any work."""

import argparse
import copy
import dataclasses
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxops.cli.records.arrow import arrow, fitting_parquet, schema_of, unify
from jaxops.cli.records.chunk import (
    BAD_LINE,
    BAD_RECORD,
    DEFAULT_COLUMN,
    Chunk,
    Columns,
    Reading,
    spellings,
)
from jaxops.cli.records.files import Shard, find_shards, read_chunks
from jaxops.cli.records.writing import columns_in_parquet


@dataclasses.dataclass
class Survey:
    """Of all the records, or of the first chunk if they can be read only once."""

    records: int | None = 0
    names: set[str] = dataclasses.field(default_factory=set)
    default: str = DEFAULT_COLUMN
    # Only for Parquet output.
    schema: Any = None


class Input:
    def __init__(self, options: argparse.Namespace, output: str = "") -> None:
        """`output` is OUTPUT's ending."""
        if options.inputs and options.text:
            raise ValueError("Please give INPUT or --text, but not both.")
        self._options, self._output = options, output
        self.shards = find_shards(options.inputs) or [Shard(None)] * (not options.text)
        self._reading = Reading(
            options.column or [None],
            options.format,
            options.encoding,
            options.header,
            keeps_blanks=output == ".npy",
            texts_only=output == ".npy",
        )
        formats = {shard.format(options.format) for shard in self.shards}
        if options.column and (options.text or "txt" in formats):
            raise ValueError(
                "--column needs a file with columns, but these are plain lines. If they are JSON "
                "Lines, CSV or TSV, say so with --format."
            )
        if not options.header and formats.isdisjoint(("csv", "tsv")):
            raise ValueError(
                "--no-header is for CSV and TSV. If this is one, say so with --format."
            )
        self._is_pipe = any(shard.is_pipe for shard in self.shards)
        self._started: Iterator[Chunk] | None = None

    def part(self, shard: Shard, survey: Survey) -> "Input":
        """One shard, which is read as it was among the others."""
        part = copy.copy(self)
        part.shards, part._reading = (
            [shard],
            dataclasses.replace(self._reading, default=survey.default),
        )
        return part

    def chunks(self, **changes: Any) -> Iterator[Chunk]:
        if texts := self._options.text:
            numbers, names = range(1, len(texts) + 1), [DEFAULT_COLUMN]
            chunk = Columns(
                file="--text", unit="number", numbers=numbers, names=names, columns=[texts]
            )
            return iter([chunk])
        reading = dataclasses.replace(self._reading, **changes)
        return self._started or read_chunks(self.shards, reading)

    def faults(self, chunk: Chunk) -> dict[int, str]:
        """Why each bad record is bad, by its index. Without `--skip-bad`, the first is an error."""
        faults: dict[int, str] = {}
        for column in reversed(self._reading.columns):
            faults |= chunk.faults(column)
        if faults and not self._options.skip_bad:
            raise ValueError(f"{chunk.place(min(faults))}: {faults[min(faults)]}.")
        return faults

    def items(self, chunk: Chunk, faults: dict[int, str]) -> list[Any]:
        """The text, or the pair, of each good record."""
        columns: list[Iterable[str]] = list(map(chunk.values, self._reading.columns))
        if self._options.first is not None:
            columns.insert(0, [self._options.first] * len(chunk))
        items = list(zip(*columns, strict=True) if columns[1:] else columns[0])
        return [item for i, item in enumerate(items) if i not in faults] if faults else items

    def survey(self) -> Survey:
        """Reads a file to its end, so that a bad record is found before any work."""
        survey = Survey()
        if self._is_pipe:
            rest = self.chunks()
            chunks: Iterable[Chunk] = list(itertools.islice(rest, 1))
            self._started = itertools.chain(chunks, rest)
        else:
            chunks = self.chunks(texts_only=True)
        count, first_fault, has_columns = 0, None, False
        for chunk in chunks:
            if faults := self.faults(chunk):
                first_fault = first_fault or f"{chunk.place(min(faults))}: {faults[min(faults)]}."
            if len(chunk.unparsed) < len(chunk):
                has_columns |= all(
                    spellings(chunk.names, x or chunk.default) for x in self._reading.columns
                )
            count += len(chunk)
            survey.names.update(chunk.names)
            survey.default = chunk.default
            if self._output == ".parquet":
                with fitting_parquet(chunk.place(0) if len(chunk) else chunk.file):
                    survey.schema = unify(survey.schema, chunk.schema())
        if first_fault and not has_columns:  # That is no bad record, but a wrong reading.
            raise ValueError(first_fault)
        if self._output == ".parquet":
            survey.schema = self._completed(survey.schema)
        survey.records = None if self._is_pipe else count
        return survey

    def identity(self) -> Any:
        """What changes if the input does. Of a pipe that cannot be known, so see `digest`."""
        shards = (x for x in self.shards if not x.is_pipe)
        files = [(stamp(x.file), x.groups, x.partition) for x in shards if x.file]
        return files, self._options.text, self._options.first, self._reading

    def digest(self, chunk: Chunk) -> str:
        """What changes if this chunk of a pipe does."""
        records = "\n".join(chunk.json()) if self._is_pipe else ""
        return records and hashlib.sha256(records.encode(errors="backslashreplace")).hexdigest()

    def _completed(self, schema: Any) -> Any:
        schema = arrow().schema([]) if schema is None else schema
        with fitting_parquet("the first record"):
            if self._is_pipe and self._options.skip_bad:
                schema = unify(schema, schema_of([{BAD_LINE: 0, BAD_RECORD: ""}]))
            columns_in_parquet(schema)
        return schema


def stamp(file: Path) -> tuple[str, int, int, int]:
    """The time of its last change cannot be set back, as that of its last modification can."""
    stat = file.stat()
    return str(file.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
