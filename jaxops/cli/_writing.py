"""Writes records with their results. A file appears whole or not at all."""

import base64
import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxops.cli._extras import arrow
from jaxops.cli._record import DEFAULT_COLUMN, Record

# For each record, the values of the new fields, or None if it is bad.
Results = Sequence[Sequence[Any] | None]


class JsonLines:
    def __init__(self, stream: IO[bytes], names: Sequence[str]) -> None:
        self._stream, self._names = stream, names
        # Of the results, once the model is known: a vector's entries, and the names of the scores.
        self.width = 0
        self.labels: Sequence[str] = ()

    def foresee(self, records: Sequence[Record]) -> None:
        """Sees every record before any is written, unless they come from standard input."""

    def write(self, records: Sequence[Record], results: Results) -> None:
        for record, values in zip(records, results, strict=True):
            own = record.json or _as_json(record.fields)
            new = _as_json(dict(zip(self._names, values or [None] * len(self._names), strict=True)))
            line = f"{own[:-1]}, {new[1:]}\n" if record.fields else f"{new}\n"
            # A lone surrogate can only stand in a string, where this is its JSON escape.
            self._stream.write(line.encode(errors="backslashreplace"))
        self._stream.flush()

    def finish(self, file: IO[bytes]) -> None:
        """Moves all that was written to its file."""
        self._stream.seek(0)
        shutil.copyfileobj(self._stream, file)


class Npy(JsonLines):
    """The embeddings alone. A bad record's row is NaN."""

    _rows = 0

    def write(self, records: Sequence[Record], results: Results) -> None:
        missing = np.full(self.width, np.nan, np.float32)
        self._stream.writelines((values[0] if values else missing).tobytes() for values in results)
        self._rows += len(results)

    def finish(self, file: IO[bytes]) -> None:
        header = {
            "descr": np.dtype(np.float32).str,
            "fortran_order": False,
            "shape": (self._rows, self.width),
        }
        np.lib.format.write_array_header_1_0(file, header)
        super().finish(file)


class Parquet(JsonLines):
    def __init__(self, stream: IO[bytes], names: Sequence[str], source: Path | None) -> None:
        super().__init__(stream, names)
        self._arrow, self._parquet = arrow(), arrow("pyarrow.parquet")
        self._keeps_types = source is not None and source.suffix.lower() == ".parquet"
        self._schema = (
            self._parquet.read_schema(source)
            if self._keeps_types
            else self._arrow.schema({} if source else {DEFAULT_COLUMN: self._arrow.string()})
        )
        self._writer: Any = None

    def foresee(self, records: Sequence[Record]) -> None:
        if self._keeps_types or not records:
            return
        with self._explained(records):
            found = self._arrow.array([record.fields for record in records]).type
            schemas = [self._schema, self._arrow.schema(found)]
            joined = self._arrow.unify_schemas(schemas, promote_options="permissive")
            # A pipe cannot be read twice, so its first records settle the columns.
            if self._writer is not None and joined != self._schema:
                raise self._arrow.ArrowInvalid("the records before had other fields or types")
            self._schema = joined

    def write(self, records: Sequence[Record], results: Results) -> None:
        self.foresee(records)
        rows = [
            record.fields | dict(zip(self._names, values or (), strict=False))
            for record, values in zip(records, results, strict=True)
        ]
        with self._explained(records):
            if self._writer is None:
                fields = [*self._schema, *((name, self._type_of(name)) for name in self._names)]
                schema = self._arrow.schema(fields, self._schema.metadata)
                self._writer = self._parquet.ParquetWriter(self._stream, schema)
            self._writer.write_table(self._arrow.Table.from_pylist(rows, self._writer.schema))

    @contextlib.contextmanager
    def _explained(self, records: Sequence[Record]) -> Iterator[None]:
        try:
            yield
        except (self._arrow.ArrowException, OverflowError, UnicodeError) as error:
            raise ValueError(
                f"From {records[0].place if records else 'the start'} on, a field has values that "
                f"do not fit one column of Parquet ({error}). Write .jsonl instead."
            ) from error

    def finish(self, file: IO[bytes]) -> None:
        self.write([], [])
        self._writer.close()
        super().finish(file)

    def _type_of(self, name: str) -> Any:
        pa = self._arrow
        text, score = pa.string(), pa.float32()
        span = {"score": score, "start": pa.int64(), "end": pa.int64()}
        return {
            "embedding": pa.list_(score),
            "label": text,
            "scores": pa.struct(dict.fromkeys(self.labels, score)),
            "score": score,
            "entities": pa.list_(pa.struct({"entity_group": text, "word": text} | span)),
            "answer": pa.struct({"answer": text} | span),
        }[name]


@contextlib.contextmanager
def open_output(
    file: Path | None, names: Sequence[str], source: Path | None
) -> Iterator[JsonLines]:
    """Until the end the output has no name, so a process that is killed leaves nothing."""
    if file is None:
        yield JsonLines(sys.stdout.buffer, names)
        return
    file = file.resolve()
    with contextlib.ExitStack() as stack:
        try:
            if file.exists():
                file.open("r+b").close()
            nameless = stack.enter_context(tempfile.TemporaryFile(dir=file.parent))
        except OSError as error:
            raise OSError(f"Cannot write {file}: {error.strerror}.") from error
        suffix = file.suffix.lower()
        if suffix == ".parquet":
            writer: JsonLines = Parquet(nameless, names, source)
        else:
            writer = (Npy if suffix == ".npy" else JsonLines)(nameless, names)
        yield writer
        staged = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix=".", dir=file.parent)), file.name
        )
        with staged.open("wb") as stream:
            writer.finish(stream)
            stream.flush()
            os.fsync(stream.fileno())
        if file.exists():
            shutil.copymode(file, staged)
        staged.replace(file)


def _as_json(fields: dict[str, Any]) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return value.tolist()
        return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)

    try:
        return json.dumps(fields, ensure_ascii=False, allow_nan=False, default=plain)
    except ValueError:  # JSON has no NaN or infinity, so they become null.
        return _as_json(
            json.loads(json.dumps(fields, default=plain), parse_constant=lambda _: None)
        )
