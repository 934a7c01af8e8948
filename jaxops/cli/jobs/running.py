"""Runs one job over all its records, a chunk at a time."""

import argparse
import contextlib
import itertools
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxops._engine.program_cache import keep_compiled_programs
from jaxops.cli.arguments import load
from jaxops.cli.jobs.input import Input, Survey
from jaxops.cli.jobs.job import Job
from jaxops.cli.jobs.overlap import overlap
from jaxops.cli.jobs.work import (
    NAMED,
    Tally,
    Work,
    check_writable,
    fingerprint,
    folder_for,
    open_work,
    put_in_place,
)
from jaxops.cli.records.chunk import Chunk
from jaxops.cli.records.writing import JsonLines, Npy, Parquet, Results, Writer

# While one chunk is on the devices, the next ones are tokenised.
_IN_FLIGHT = 4
_NOT_FINITE = "its result is not finite. If float16 overflowed, pass --dtype bfloat16"


def run_job(job: Job, options: argparse.Namespace, task: Any = None) -> None:
    """From the parsed arguments to the finished output. `task` stands in for MODEL, if given."""
    output, ending = None, ""
    if options.output:
        output, ending = options.output.resolve(), options.output.suffix.lower()
        if ending not in job.outputs:
            allowed = " or ".join(job.outputs)
            raise ValueError(f"OUTPUT must end in {allowed}, but is {options.output}.")
        check_writable(output)
    source = Input(options, ending)
    in_folders = {shard.file for shard in source.shards} - {None, *options.inputs}
    if any(file and file.resolve() == output for file in in_folders):
        raise ValueError(f"{output} is one of the input folder's files. Write it elsewhere.")
    survey = source.survey()
    if task is None:
        keep_compiled_programs()
        task = load(job.class_name, options)
    run = Run(job, options, task, source, survey)
    for notice in run.notices() if ending != ".npy" else ():
        warnings.warn(notice, stacklevel=1)
    with progress(options, survey.records) as count:
        tally = run.to_file(output, ending, count) if output else run.to_standard_output(count)
    report(tally, run.max_length)


def progress(options: argparse.Namespace, total: int | None) -> Any:
    from jaxops._engine.progress import progress_bar  # Which needs the models' extra.

    is_shown = sys.stderr.isatty() if options.progress is None else options.progress
    return progress_bar(total, is_shown=is_shown)


def report(tally: Tally, max_length: int) -> None:
    from jaxops.text.task import CutWarning

    if tally.cut:
        warnings.warn(CutWarning(tally.cut, max_length), stacklevel=1)
    if tally.bad:
        subject = "1 bad record" if tally.bad == 1 else f"{tally.bad} bad records"
        first = f" The first {len(tally.causes)}:" * (tally.bad > len(tally.causes))
        warnings.warn(f"{subject} got a null result.{first} {' '.join(tally.causes)}", stacklevel=1)


class Run:
    def __init__(
        self, job: Job, options: argparse.Namespace, task: Any, source: Input, survey: Survey
    ) -> None:
        self._job, self._options, self._task = job, options, task
        self._source, self._survey = source, survey
        self._keywords = job.keywords(options)
        self._types = job.fields(task, options)
        self._names = [_unused(name, survey.names) for name in self._types]

    @property
    def max_length(self) -> int:
        return self._task.length_for(**self._keywords)

    def notices(self) -> list[str]:
        return [
            f'The input has a field "{name}", so the result is written as "{written}".'
            for name, written in zip(self._types, self._names, strict=True)
            if name != written
        ]

    def fingerprint(self, *more: Any) -> str:
        """It leaves out `--skip-bad`, so that a job which a bad record has stopped can go on."""
        options = self._options
        settings = options.precision, options.too_long, self._keywords, self._names, more
        source = self._source.identity()
        return fingerprint(self._task, options, self._job.class_name, settings, source)

    def to_standard_output(self, count: Callable[[int], Any]) -> Tally:
        def write(encoded: memoryview, *_: Any) -> None:
            sys.stdout.buffer.write(encoded)
            sys.stdout.buffer.flush()

        return self._pump(self._chunks(), JsonLines(self._names), write, count)

    def to_file(self, output: Path, ending: str, count: Callable[[int], Any]) -> Tally:
        writer = self._writer_for(output, ending)
        with open_work(output, self.fingerprint(), writer.header_size) as work:
            with contextlib.closing(writer):
                tally, rest = self._resume(work, writer)
                if tally.records:
                    notice = f"Going on after the {tally.records:,} records of an earlier run."
                    warnings.warn(notice, stacklevel=1)
                count(tally.records)
                tally += self._pump(rest, writer, work.keep, count)
                work.forget_the_rest()
                finished = writer.finish(work.kept)
            work.kept.close()
            put_in_place(finished, output)
        return tally

    def _chunks(self) -> Iterator[Chunk]:
        chunks, most = self._source.chunks(), self._job.most_records(self._task)
        return (part for chunk in chunks for part in chunk.parts(most)) if most else chunks

    def _writer_for(self, output: Path, ending: str) -> Writer:
        if ending == ".npy":
            return Npy(self._task.run([], **self._keywords).answers.shape[1])
        if ending == ".parquet":
            fields = dict(zip(self._names, self._types.values(), strict=True))
            return Parquet(folder_for(output) / "parquet", self._survey.schema, fields)
        return JsonLines(self._names)

    def _resume(self, work: Work, writer: Writer) -> tuple[Tally, Iterator[Chunk]]:
        """Takes up what an earlier run finished, and gives the chunks that it did not."""
        tally, chunks = Tally(), filter(len, self._chunks())
        for chunk in chunks:
            found = work.recall(len(chunk), self._source.digest(chunk), self._options.skip_bad)
            if not found:
                return tally, itertools.chain([chunk], chunks)
            writer.add(chunk, found[0])
            tally += found[1]
        return tally, chunks

    def _pump(
        self,
        chunks: Iterator[Chunk],
        writer: Writer,
        keep: Callable[[memoryview, str, Tally], None],
        count: Callable[[int], Any],
    ) -> Tally:
        total = Tally()

        def write(answered: tuple[Chunk, Results, Tally]) -> None:
            nonlocal total
            chunk, results, tally = answered
            if not isinstance(writer, Npy) and (taken := set(self._names) & set(chunk.names)):
                raise ValueError(
                    f'From {chunk.place(0)} on, a record has "{min(taken)}", which is the name of '
                    "a result. Give the input as a file, so that the result can get another."
                )
            encoded = writer.encode(chunk, results)
            keep(encoded, self._source.digest(chunk), tally)
            writer.add(chunk, encoded)
            total += tally
            count(len(chunk))

        overlap(filter(len, chunks), self._answer, write, _IN_FLIGHT)
        return total

    def _answer(self, chunk: Chunk) -> tuple[Chunk, Results, Tally]:
        from jaxops.text.task import TextError

        faults = self._source.faults(chunk)
        is_good = np.ones(len(chunk), bool)
        is_good[list(faults)] = False
        indices = np.flatnonzero(is_good)
        try:
            outcome = self._task.run(self._source.items(chunk, faults), **self._keywords)
        except TextError as error:
            raise ValueError(
                f"{chunk.place(indices[error.index])}: the text {error.cause}"
            ) from error
        answers = outcome.answers
        if failed := indices[~outcome.is_finite].tolist():
            if not self._options.skip_bad:
                raise ValueError(f"{chunk.place(failed[0])}: {_NOT_FINITE}, or else --skip-bad.")
            faults |= dict.fromkeys(failed, _NOT_FINITE)
            is_good[failed] = False
            answers = finite_answers(outcome)
        causes = [f"{chunk.place(index)}: {faults[index]}." for index in sorted(faults)[:NAMED]]
        tally = Tally(len(chunk), int(outcome.is_cut.sum()), len(faults), causes)
        return chunk, Results(self._job.columns(answers), is_good), tally


def finite_answers(outcome: Any) -> Any:
    if isinstance(outcome.answers, np.ndarray):
        return outcome.answers[outcome.is_finite]
    return list(itertools.compress(outcome.answers, outcome.is_finite))


def _unused(name: str, taken: set[str]) -> str:
    return _unused(f"predicted_{name}", taken) if name in taken else name
