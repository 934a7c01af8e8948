"""Writes records with their results, as JSON Lines, Parquet or .npy.

Each chunk is first encoded as the bytes that a job keeps of it, in case it is stopped. For JSON
Lines and .npy those bytes are the output itself. A file of Parquet cannot be taken up again, so
only the results are kept, and the file is made from them and the input.
"""

import dataclasses
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxops.cli.records.arrow import arrow, fitting_parquet, unify
from jaxops.cli.records.chunk import Chunk, joined

_results_as_json = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, default=lambda array: array.tolist()
).encode


@dataclasses.dataclass
class Results:
    """The new fields of a chunk's records, as columns that leave out the bad records."""

    columns: Sequence[Any]
    is_good: np.ndarray

    def spread(self, column: Any) -> list[Any]:
        values = iter(column.tolist() if isinstance(column, np.ndarray) else column)
        return [next(values) if is_good else None for is_good in self.is_good.tolist()]


class Writer:
    # What is kept starts with this many bytes that belong to no chunk.
    header_size = 0

    def encode(self, chunk: Chunk, results: Results) -> memoryview:
        raise NotImplementedError

    def add(self, chunk: Chunk, encoded: memoryview) -> None:
        """Takes each chunk in order, whether it was encoded now or by an earlier run."""

    def finish(self, kept: IO[bytes]) -> Path:
        """Gives the whole output, after the last chunk."""
        return Path(kept.name)

    def close(self) -> None:
        """Ends the writing, whether or not it was finished."""


class JsonLines(Writer):
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    def encode(self, chunk: Chunk, results: Results) -> memoryview:
        rows = zip(*map(results.spread, results.columns), strict=True)
        added = (_results_as_json(dict(zip(self._names, row, strict=True))) for row in rows)
        lines = (f"{joined(own, new)}\n" for own, new in zip(chunk.json(), added, strict=True))
        # A lone surrogate can only stand in a string, where this is its JSON escape.
        return memoryview("".join(lines).encode(errors="backslashreplace"))


class Npy(Writer):
    """The embeddings alone. A bad record's row is NaN."""

    # NumPy pads a header so that the number of rows can grow in place.
    header_size = 128

    def __init__(self, width: int) -> None:
        self._rows, self._width = 0, width

    def encode(self, chunk: Chunk, results: Results) -> memoryview:
        (vectors,) = results.columns
        if not results.is_good.all():
            good, vectors = vectors, np.full((len(chunk), self._width), np.nan, np.float32)
            vectors[results.is_good] = good
        return np.ascontiguousarray(vectors, "<f4").reshape(-1).view(np.uint8).data

    def add(self, chunk: Chunk, encoded: memoryview) -> None:
        self._rows += len(chunk)

    def finish(self, kept: IO[bytes]) -> Path:
        kept.seek(0)
        header = {"descr": "<f4", "fortran_order": False, "shape": (self._rows, self._width)}
        np.lib.format.write_array_header_1_0(kept, header)
        return Path(kept.name)


class Parquet(Writer):
    """`schema` is that of the input. The types of `fields` are as in `Job.fields`."""

    def __init__(self, file: Path, schema: Any, fields: Mapping[str, Any]) -> None:
        pa, self._file, self._given = arrow(), file, schema
        self._added = pa.schema({name: _arrow_type(kind) for name, kind in fields.items()})
        self._schema = pa.schema([*schema, *self._added], schema.metadata)
        self._writer: Any = None

    def encode(self, chunk: Chunk, results: Results) -> memoryview:
        pa, arrays = arrow(), []
        for column, kind in zip(results.columns, self._added.types, strict=True):
            if isinstance(column, np.ndarray) and column.ndim == 2:
                offsets = np.append(0, results.is_good.cumsum()) * column.shape[1]
                is_null = pa.array(~results.is_good)
                arrays.append(pa.ListArray.from_arrays(offsets, column.ravel(), mask=is_null))
            else:
                arrays.append(pa.array(results.spread(column), kind))
        return memoryview(pa.record_batch(arrays, schema=self._added).serialize())

    def add(self, chunk: Chunk, encoded: memoryview) -> None:
        pa = arrow()
        added = pa.ipc.read_record_batch(pa.py_buffer(encoded), self._added)
        with fitting_parquet(chunk.place(0)):
            if unify(self._given, chunk.schema()) != self._given:
                raise ValueError("the first records of a pipe settle the columns and their types")
            columns = [*chunk.table(self._given).columns, *added.columns]
            self._opened().write_table(pa.table(columns, schema=self._schema))

    def finish(self, kept: IO[bytes]) -> Path:
        self._opened().close()
        return self._file

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _opened(self) -> Any:
        if not self._writer:
            # Results hardly ever repeat, so a dictionary or compression would only take time.
            own = columns_in_parquet(self._given)
            self._writer = arrow("pyarrow.parquet").ParquetWriter(
                self._file,
                self._schema,
                use_dictionary=own,
                compression=dict.fromkeys(own, "snappy"),
            )
        return self._writer


def columns_in_parquet(schema: Any) -> list[str]:
    """The paths of its leaves. It raises if Parquet cannot hold one of the types."""
    parquet, file = arrow("pyarrow.parquet"), io.BytesIO()
    parquet.write_metadata(schema, file)
    return [column.path for column in parquet.read_metadata(file).schema]


def _arrow_type(kind: Any) -> Any:
    pa = arrow()
    if isinstance(kind, dict):
        return pa.struct({name: _arrow_type(each) for name, each in kind.items()})
    if isinstance(kind, list):
        return pa.list_(_arrow_type(*kind))
    return {str: pa.string(), int: pa.int64(), float: pa.float32()}[kind]
