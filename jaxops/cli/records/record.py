"""The command's reader for other programs, a record at a time."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxops.cli.records.chunk import DEFAULT_COLUMN, Reading, matching, no_column, text_fault
from jaxops.cli.records.files import Shard, find_shards, read_chunks


@dataclasses.dataclass
class Record:
    """`place` names the file and line. `problem` says why a record could not be parsed."""

    place: str
    fields: dict[str, Any]
    problem: str | None = None
    # Whether it comes from CSV or TSV, whose cells have no type.
    is_row: bool = False
    default: str = DEFAULT_COLUMN
    # By column, where the file says what its integers stand for.
    class_names: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    def value(self, column: str | None) -> Any:
        """By its name in any letter case. None stands for `text`, or for the file's only one."""
        column = column or self.default
        if (name := matching(self.fields, column, self.place)) is None:
            raise ValueError(f"{self.place}: {self.problem or no_column(column, self.fields)}.")
        return self.fields[name]

    def label(self, column: str) -> Any:
        """`value`, with the file's name for each class. One without a name, such as -1, is None."""
        value = self.value(column)
        if not (names := self.class_names.get(matching(self.fields, column, self.place) or "")):
            return value

        def name_of(index: Any) -> str | None:
            return names[index] if index in range(len(names)) else None

        return [*map(name_of, value)] if isinstance(value, list) else name_of(value)

    def text(self, column: str | None) -> str:
        """`value`, which must be a text. An empty cell of a table is a missing one."""
        text = self.value(column)
        if fault := text_fault(column or self.default, text, self.is_row):
            raise ValueError(f"{self.place}: {fault}.")
        return text


def read_records(
    file: str | os.PathLike[str] | None,
    columns: Sequence[str | None],
    *,
    format: str | None = None,
    encoding: str = "utf-8",
    header: bool = True,
    json_by_default: bool = False,
) -> Iterator[Record]:
    """The records of a file, of a folder of them, or of standard input.

    Args:
        columns: those that will be asked for, by which a header is told from a title.
        format: "txt", "jsonl", "csv" or "tsv", where the file's ending does not say.
        encoding: of a text file.
        header: whether CSV or TSV has one. If not, the columns are named "1", "2" and so on.
        json_by_default: whether a file of any name but a table's holds JSON Lines.
    """
    shards = [Shard(None)] if file is None else find_shards([Path(file)])
    name = shards[0].name.lower().removesuffix(".gz")
    if json_by_default and not name.endswith((".csv", ".tsv", ".parquet")):
        format = format or "jsonl"
    for chunk in read_chunks(shards, Reading(columns, format, encoding, header)):
        shared = chunk.are_cells, chunk.default, chunk.class_names()
        for index, fields in enumerate(chunk.fields()):
            problem = chunk.unparsed[index].cause if index in chunk.unparsed else None
            yield Record(chunk.place(index), fields, problem, *shared)
