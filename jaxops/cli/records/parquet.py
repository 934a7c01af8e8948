"""Reads Parquet. Its columns stay in Arrow, and only the texts become Python values."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxops.cli.records import chunk
from jaxops.cli.records.arrow import arrow, table_of
from jaxops.cli.records.chunk import LONGEST_RECORD, Chunk, Reading, as_json, spellings

# Until it is known how large rows are.
_FIRST_ROWS = 64


@dataclasses.dataclass(kw_only=True)
class Batch(Chunk):
    unit: str = "row"
    # It may lack the columns that `whole` has beside the texts.
    batch: Any
    whole: Any

    def values(self, column: str | None) -> Sequence[Any]:
        name = self.name_of(column)
        return self._listed(name, self.batch[name]) if name else [None] * len(self)

    def faults(self, column: str | None) -> dict[int, str]:
        if name := self.name_of(column):
            texts = self.batch[name]
            is_short = texts.nbytes <= LONGEST_RECORD
            if texts.type in ("string", "large_string") and not texts.null_count and is_short:
                return {}
        return super().faults(column)

    def fields(self) -> list[dict[str, Any]]:
        return self._records(self.batch.columns)

    def class_names(self) -> dict[str, list[str]]:
        """The datasets library stores its `ClassLabel`s with the schema."""
        stored = json.loads((self.whole.metadata or {}).get(b"huggingface", "{}"))
        features = stored.get("info", {}).get("features", {})
        return {name: names for name, x in features.items() if (names := _class_names(x))}

    def add(self, name: str, value: str | None) -> None:
        field = arrow().field(name, "string")
        self.names, self.whole = [*self.names, name], self.whole.append(field)
        self.batch = self.batch.append_column(field, arrow().array([value] * len(self), "string"))

    def json(self) -> list[str]:
        """Times are written as text by Arrow, since Python's lack nanoseconds and far years."""
        try:
            columns = list(map(_with_times_as_text, self.batch.columns))
            return list(map(_without_nan, self._records(columns)))
        except (arrow().ArrowException, ValueError) as error:
            raise ValueError(
                f"From {self.place(0)} on, JSON cannot hold every field exactly ({error}). "
                "Write .parquet instead."
            ) from error

    def schema(self) -> Any:
        return self.whole

    def table(self, schema: Any) -> Any:
        if schema == self.batch.schema:
            return arrow().Table.from_batches([self.batch])
        return table_of(dict(zip(self.names, self.batch.columns, strict=True)), schema)

    def _contents(self, rows: slice) -> dict[str, Any]:
        return {"batch": self.batch[rows]}

    def _records(self, columns: Sequence[Any]) -> list[dict[str, Any]]:
        if len(set(self.names)) < len(self.names):
            raise ValueError(f"two columns of {self.file} have the same name")
        rows = zip(*map(self._listed, self.names, columns), strict=True)
        return [dict(zip(self.names, row, strict=True)) for row in rows]

    def _listed(self, name: str, column: Any) -> list[Any]:
        try:
            return column.to_pylist()
        except (OverflowError, ValueError) as error:
            if _times_as_text(column.type) != column.type:
                return self._listed(name, _with_times_as_text(column))
            raise ValueError(f'"{name}" in {self.file} cannot be read: {error}') from error


def read_parquet(file: Path, reading: Reading, groups: range | None = None) -> Iterator[Chunk]:
    """All row groups, or only these. Even if there are no rows, there is a chunk with the names."""
    try:
        source = _open(file, coerce_int96_timestamp_unit=_int96_unit(file))
        whole, metadata = source.schema_arrow, source.metadata
        groups = range(metadata.num_row_groups) if groups is None else groups
        read = None
        if reading.texts_only and len(whole) > 1:
            read = [name for column in reading.columns for name in spellings(whole.names, column)]
        start = 1 + sum(metadata.row_group(index).num_rows for index in range(groups.start))
        for batch in _batches(source, groups, read and list(dict.fromkeys(read))):
            numbers = range(start, start := start + len(batch))
            yield Batch(
                file=str(file), numbers=numbers, names=whole.names, batch=batch, whole=whole
            )
    except (arrow().ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # Without one it is a damaged page, and names no file.
            raise
        raise ValueError(f"{file} cannot be read as Parquet: {error}") from error


def row_groups(file: Path) -> list[int]:
    """The number of rows in each."""
    metadata = _open(file).metadata
    return [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]


def _class_names(feature: Any) -> list[str] | None:
    """Of a `ClassLabel`, or of a list of them in either of its two forms."""
    inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
    is_label = isinstance(inner, dict) and inner.get("_type") == "ClassLabel"
    return inner.get("names") if is_label else None


def _open(file: Path, **options: Any) -> Any:
    # With these a column is read a page at a time, and not a row group at a time.
    parquet = arrow("pyarrow.parquet")
    return parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False, **options)


def _batches(source: Any, groups: range, columns: list[str] | None) -> Iterator[Any]:
    """Of about `CHUNK_SIZE` bytes at most, however wide the rows are."""
    sizes = [source.metadata.row_group(index) for index in groups]
    if not any(group.num_rows for group in sizes):
        yield arrow().RecordBatch.from_pylist([], source.schema_arrow)
        return
    most = chunk.CHUNK_RECORDS
    if columns is None:
        widest = max(group.total_byte_size // max(group.num_rows, 1) for group in sizes)
        most = min(most, 1 + chunk.CHUNK_SIZE // (1 + widest))
    for batch in source.iter_batches(min(most, _FIRST_ROWS), groups, columns, use_threads=False):
        yield batch
        # A value that repeats takes no room in the file, so its metadata is not enough.
        size = sum(getattr(column, "indices", column).nbytes for column in batch.columns)
        source.reader.set_batch_size(min(most, 1 + chunk.CHUNK_SIZE * len(batch) // (1 + size)))


def _int96_unit(file: Path) -> str:
    """Spark's timestamps are read as nanoseconds, unless one would wrap around, as 9999 does."""
    fine, coarse = _open(file), _open(file, coerce_int96_timestamp_unit="us")
    if columns := [column.path for column in fine.schema if column.physical_type == "INT96"]:
        batches = (source.iter_batches(columns=columns) for source in (fine, coarse))
        if any(a.cast(b.schema, safe=False) != b for a, b in zip(*batches, strict=True)):
            return "us"
    return "ns"


def _with_times_as_text(column: Any) -> Any:
    if (kind := _times_as_text(column.type)) == column.type:
        return column
    spelled = column.cast(kind)
    # What Arrow writes for a year past 32,767, such as a database's "infinity".
    if "<value out of range" in str(spelled.to_pylist()):
        raise ValueError("a time is out of range")
    return spelled


def _times_as_text(kind: Any) -> Any:
    """This type, with `string` for each date and time within it."""
    pa, types = arrow(), arrow().types
    if types.is_timestamp(kind) or types.is_date(kind) or types.is_time(kind):
        return pa.string()
    inner = [kind.field(index) for index in range(kind.num_fields)]
    changed = [field.with_type(_times_as_text(field.type)) for field in inner]
    if changed == inner:
        return kind
    if types.is_map(kind):
        return pa.map_(*changed[0].type)
    return pa.struct(changed) if types.is_struct(kind) else pa.large_list(changed[0])


def _without_nan(fields: dict[str, Any]) -> str:
    """JSON has no NaN, which stands for a missing number, so it becomes null."""
    try:
        return as_json(fields)
    except ValueError:
        spelled = json.dumps(fields, default=chunk.as_text)
        return as_json(
            json.loads(spelled, parse_constant=lambda x: None if x == "NaN" else float(x))
        )
