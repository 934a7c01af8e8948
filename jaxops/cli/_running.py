"""One job over all records, a chunk at a time."""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxops.cli._jobs import JOBS, Job
from jaxops.cli._reading import read_records
from jaxops.cli._record import MissingColumnError, Record
from jaxops.cli._writing import JsonLines, open_output

# A chunk ends at this many records, or characters of text.
_CHUNK_RECORDS, _CHUNK_CHARACTERS = 4096, 2**22

Chunk = list[tuple[Record, tuple[str, ...] | None]]


def run(options: argparse.Namespace) -> None:
    job = JOBS[options.job]
    with open_output(options.output, job.fields, options.input) as output:
        total = None
        # A file is read twice, so that a bad record is found before any work.
        if options.text or (options.input and not options.input.is_fifo()):
            total = 0
            for chunk in chunks(options, job.fields):
                output.foresee([record for record, _ in chunk])
                total += len(chunk)
        keep_compiled_programs()
        loaded = load(options, job)
        output.width = loaded.encode([]).shape[1] if "embedding" in job.fields else 0
        output.labels = getattr(options, "label", None) or getattr(loaded, "_labels", ())
        _run_chunks(options, job, loaded, output, total)


def load(options: argparse.Namespace, job: Job, **changes: Any) -> Any:
    names = "dtype", "precision", "max_length", "too_long", "revision"
    keywords = {name: getattr(options, name) for name in names} | changes
    if keywords["dtype"] == "float32" and not keywords["precision"]:
        # The attention kernels take none, and their warning's advice is for Python.
        keywords["implementation"] = "xla"
    return getattr(importlib.import_module("jaxops.text"), job.class_name)(
        options.model, **keywords
    )


def _run_chunks(
    options: argparse.Namespace, job: Job, loaded: Any, output: JsonLines, total: int | None
) -> None:
    # These need the models' extra, which `describe` and `--help` do not.
    from jaxops._engine.progress import progress_bar
    from jaxops.text._inputs import CutWarning, TextError

    bad = cut = 0
    is_shown = sys.stderr.isatty() if options.progress is None else options.progress
    with progress_bar(total, is_shown=is_shown) as count:
        for chunk in chunks(options, job.fields):
            good = [(record, texts) for record, texts in chunk if texts is not None]
            try:
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always", CutWarning)
                    results = iter(job.run(loaded, [texts for _, texts in good], options))
            except TextError as error:
                raise ValueError(f"{good[error.index][0].place}: the text {error.cause}") from error
            for warning in (each.message for each in caught):
                if isinstance(warning, CutWarning):
                    cut += warning.count
                else:
                    warnings.warn(warning, stacklevel=1)
            output.write(
                [record for record, _ in chunk], [texts and next(results) for _, texts in chunk]
            )
            bad += len(chunk) - len(good)
            count(len(chunk))
    if cut:
        warnings.warn(CutWarning(cut, loaded.max_length), stacklevel=1)
    if bad:
        warnings.warn(f"{bad} bad record{'s' * (bad > 1)} got a null result.", stacklevel=1)


def chunks(options: argparse.Namespace, new_fields: Sequence[str]) -> Iterator[Chunk]:
    """Each record with its texts, or with None if it is bad and may be skipped."""
    columns = options.column or [None]
    records: Iterable[Record] = read_records(options.input, columns)
    if options.text:
        records = (Record(f"--text {i}", {"text": t}) for i, t in enumerate(options.text, start=1))
    first = () if options.first is None else (options.first,)
    chunk: Chunk = []
    size, has_columns, missing = 0, False, None
    for record in records:
        if taken := [name for name in new_fields if name in record.fields]:
            raise ValueError(
                f'{record.place}: the input has "{taken[0]}" already. Rename that field.'
            )
        try:
            texts, has_columns = (*first, *map(record.text, columns)), True
        except ValueError as error:
            if not options.skip_bad:
                raise
            texts, missing = None, error if isinstance(error, MissingColumnError) else missing
        chunk.append((record, texts))
        size += len(record.json or "") or sum(
            len(v) for v in record.fields.values() if isinstance(v, str)
        )
        if len(chunk) == _CHUNK_RECORDS or size > _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if missing and not has_columns:  # That is no bad record to skip, but a wrong column.
        raise missing
    if chunk:
        yield chunk


def keep_compiled_programs() -> None:
    """Unless the user has set JAX's persistent cache up already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "jaxops" / "programs"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
