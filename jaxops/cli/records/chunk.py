"""Records that follow one another in a file, which are read, run and written together."""

import abc
import base64
import dataclasses
import decimal
import json
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from jaxops.cli.records.arrow import schema_of, table_of

T = TypeVar("T")

DEFAULT_COLUMN = "text"
LONGEST_RECORD = 2**24  # characters
TOO_LONG = f"a record may have at most {LONGEST_RECORD:,} characters"
# A chunk ends at this many records, or at about this many characters or bytes.
CHUNK_RECORDS, CHUNK_SIZE = 4096, 2**23
# The fields that stand in the output for a record that could not be parsed.
BAD_LINE, BAD_RECORD = "bad_line", "bad_record"


@dataclasses.dataclass(frozen=True)
class Unparsed:
    """A record that has no fields, since it could not be read."""

    cause: str
    raw: str


# Of a table: the number of its first line, its cells or why it has none, and its own text.
Row = tuple[int, list[str] | Unparsed, str]


@dataclasses.dataclass(frozen=True)
class Reading:
    """How files are to be read."""

    # Those that hold the texts. None stands for `text`, or for the only one.
    columns: Sequence[str | None] = (None,)
    # By default each file's ending says.
    format: str | None = None
    encoding: str = "utf-8"
    has_header: bool = True
    # Whether a blank line among plain texts is a bad record, rather than skipped.
    keeps_blanks: bool = False
    # Whether the other columns may be left unread.
    texts_only: bool = False
    # The column that None stands for, if more of the input than these files has decided that.
    default: str | None = None


@dataclasses.dataclass(kw_only=True)
class Chunk(abc.ABC):
    """Each format keeps its records in the form that is quickest to read and to write back."""

    file: str
    # Of each record's first line, or of its row.
    numbers: Sequence[int]
    unit: str = "line"
    # Every name that some record has.
    names: Sequence[str]
    unparsed: dict[int, Unparsed] = dataclasses.field(default_factory=dict)
    # The column that is meant where none is named.
    default: str = DEFAULT_COLUMN
    # Whether these are cells of a table, which have no type, and are missing when empty.
    are_cells: bool = False

    def __len__(self) -> int:
        return len(self.numbers)

    def place(self, index: int) -> str:
        return f"{self.file}, {self.unit} {self.numbers[index]}"

    @abc.abstractmethod
    def fields(self) -> list[dict[str, Any]]:
        """Each record as Python values. One that is unparsed has none."""

    @abc.abstractmethod
    def add(self, name: str, value: str | None) -> None:
        """Gives every record this field, which none has yet."""

    @abc.abstractmethod
    def _contents(self, rows: slice) -> dict[str, Any]:
        """The subclass's own fields, for just these records."""

    def parts(self, most: int) -> Iterator["Chunk"]:
        """Of at most that many records each."""
        for start in range(0, len(self), most):
            rows = slice(start, start + most)
            unparsed = {i - start: x for i, x in self.unparsed.items() if start <= i < rows.stop}
            yield dataclasses.replace(
                self, numbers=self.numbers[rows], unparsed=unparsed, **self._contents(rows)
            )

    def values(self, column: str | None) -> Sequence[Any]:
        """One column, with None where a record lacks it."""
        column, records = column or self.default, self.fields()
        names = spellings(self.names, column)
        if names[1:] and all(len(fields.keys() & names) < 2 for fields in records):
            return [next((fields[x] for x in names if x in fields), None) for fields in records]
        name = self.name_of(column)
        return [fields.get(name) for fields in records] if name else [None] * len(self)

    def name_of(self, column: str | None) -> str | None:
        return matching(self.names, column or self.default, self.file)

    def faults(self, column: str | None) -> dict[int, str]:
        """Why each record that has no text in this column has none, by its index."""
        values, column = self.values(column), column or self.default
        if (
            set(map(type, values)) == {str}
            and max(map(len, values)) <= LONGEST_RECORD
            and (not self.are_cells or all(values))
        ):
            return {}
        faults = {}
        for index, (value, names) in enumerate(zip(values, self.names_of_each(), strict=True)):
            if index in self.unparsed:
                faults[index] = self.unparsed[index].cause
            elif value is None and not spellings(names, column):
                faults[index] = no_column(column, names)
            elif fault := text_fault(column, value, self.are_cells):
                faults[index] = fault
        return faults

    def class_names(self) -> dict[str, list[str]]:
        """For each column whose integers stand for classes, the names that the file gives them."""
        return {}

    def names_of_each(self) -> Iterable[Iterable[str]]:
        return [self.names] * len(self)

    def json(self) -> list[str]:
        """Each record as a JSON object."""
        return list(map(as_json, self.passed_on()))

    def schema(self) -> Any:
        """The Arrow types that hold every field exactly."""
        return schema_of(self.passed_on())

    def table(self, schema: Any) -> Any:
        """The records in Arrow, under a schema that takes in this chunk's own."""
        return table_of(self.passed_on(), schema)

    def passed_on(self) -> list[dict[str, Any]]:
        records = list(self.fields())
        for index in self.unparsed:
            records[index] = self.stand_in(index)
        return records

    def stand_in(self, index: int) -> dict[str, Any]:
        r"""A byte that could not be decoded is spelled as in `caf\xe9`."""
        raw = self.unparsed[index].raw.rstrip("\r\n").encode(errors="surrogateescape")
        return {BAD_LINE: self.numbers[index], BAD_RECORD: raw.decode(errors="backslashreplace")}


@dataclasses.dataclass(kw_only=True)
class Columns(Chunk):
    """Columns of `str`, in which an unparsed record has None."""

    columns: Sequence[Sequence[Any]]

    def fields(self) -> list[dict[str, Any]]:
        rows = enumerate(zip(*self.columns, strict=True))
        return [
            {} if i in self.unparsed else dict(zip(self.names, row, strict=True)) for i, row in rows
        ]

    def add(self, name: str, value: str | None) -> None:
        self.names, self.columns = [*self.names, name], [*self.columns, [value] * len(self)]

    def values(self, column: str | None) -> Sequence[Any]:
        name = self.name_of(column)
        return self.columns[self.names.index(name)] if name else [None] * len(self)

    def schema(self) -> Any:
        return schema_of([dict.fromkeys(self.names, ""), *map(self.stand_in, self.unparsed)])

    def table(self, schema: Any) -> Any:
        if self.unparsed:
            return super().table(schema)
        return table_of(dict(zip(self.names, self.columns, strict=True)), schema)

    def _contents(self, rows: slice) -> dict[str, Any]:
        return {"columns": [column[rows] for column in self.columns]}


def batched(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """As many at a time as a chunk holds. The last list may be empty."""
    batch: list[T] = []
    size = 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size > CHUNK_SIZE or len(batch) == CHUNK_RECORDS:
            yield batch
            batch, size = [], 0
    yield batch


def spellings(names: Iterable[str], column: str | None) -> list[str]:
    """The names that differ from `column` at most in letter case and the spaces around them."""
    wanted = (column or DEFAULT_COLUMN).strip().casefold()
    return [name for name in names if name.strip().casefold() == wanted]


def matching(names: Iterable[str], column: str, place: str) -> str | None:
    found = spellings(names, column)
    if found.count(column) == 1:
        return column
    if found[1:]:
        raise ValueError(f'{place}: "{column}" could be any of {found}. Name one with --column.')
    return next(iter(found), None)


def no_column(column: str | None, names: Iterable[str]) -> str:
    return f'no column "{column or DEFAULT_COLUMN}" among {list(names)}'


def text_fault(column: str, value: Any, is_cell: bool) -> str | None:
    if not isinstance(value, str) or (is_cell and not value):
        return f'"{column}" must be some text, but is {reprlib.repr(value)}'
    return TOO_LONG if len(value) > LONGEST_RECORD else None


def joined(own: str, added: str) -> str:
    """Two JSON objects as one. The first keeps its characters, and only it may be empty."""
    return f"{own[:-1]}, {added[1:]}" if own[1:-1].strip() else added


def as_text(value: Any) -> str:
    if isinstance(value, decimal.Decimal):
        return f"{value:f}"  # `str` would spell a zero as 0E-10.
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


as_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=as_text).encode
