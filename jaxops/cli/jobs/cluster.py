"""Runs a job on Ray Data, from shards to a folder of Parquet, with an actor for each GPU.

Ray hands out only the names of the parts. An actor reads its part and writes one file, just as a
job on one machine does. So no column is converted, and a part that is run again replaces itself.
"""

import argparse
import contextlib
import importlib
import json
import logging
import os
import shutil
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxops._engine.program_cache import keep_compiled_programs
from jaxops.cli.arguments import load
from jaxops.cli.jobs.input import Input, Survey
from jaxops.cli.jobs.job import Job
from jaxops.cli.jobs.running import Run, progress, report
from jaxops.cli.jobs.work import Tally, claim_folder, folder_for
from jaxops.cli.records.files import Shard
from jaxops.cli.records.parquet import row_groups

# A file of Parquet is split between row groups, into parts of at least this many rows.
_PART_ROWS = 2**18


def run_on_ray(job: Job, options: argparse.Namespace) -> None:
    if not options.inputs or not options.output:
        raise ValueError("--ray needs INPUT and -o FOLDER. Put it last, unless it has an ADDRESS.")
    ray, output = _ray(), options.output.resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise ValueError(f"With --ray, OUTPUT must be a new or empty folder, but {output} is not.")
    source = Input(options, ".parquet")
    if any(shard.is_pipe for shard in source.shards):
        raise ValueError("--ray needs files that every machine can read, and not a pipe.")
    survey = source.survey()
    shards = (part for shard in source.shards for part in _parts(shard, options.format))
    parts = [source.part(shard, survey) for shard in shards]
    work = folder_for(output) / "parts"
    claim_folder(work.parent, "parts", "whole")
    work.mkdir(exist_ok=True)
    done, arguments = {}, (job, _for_actors(options), survey, parts, work)
    with _connected(ray, options.ray), progress(options, survey.records) as count:
        for number, found in _reports(ray, len(parts), *arguments):
            done[number] = found
            count(found["tally"]["records"])
    in_order = [done[number] for number in range(len(parts))]
    _gather([work / each["file"] for each in in_order], output)
    for notice in in_order[0]["notices"]:
        warnings.warn(notice, stacklevel=1)
    report(sum((Tally(**each["tally"]) for each in in_order), Tally()), in_order[0]["max_length"])


class Actor:
    def __init__(
        self,
        job: Job,
        options: argparse.Namespace,
        survey: Survey,
        parts: Sequence[Input],
        work: Path,
    ) -> None:
        self._job, self._options, self._survey = job, options, survey
        self._parts, self._work = parts, work
        self._task: Any = None

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        """A user's mistake is returned, since Ray would bury it in tracebacks."""
        try:
            return row | {"report": self._run(row["item"])}
        except (OSError, ValueError, ImportError) as error:
            return row | {"report": json.dumps({"error": str(error)})}

    def _run(self, number: int) -> str:
        if not self._work.is_dir():
            raise OSError(f"{self._work} must be on a file system that every machine shares.")
        if self._task is None:
            keep_compiled_programs()
            self._task = load(self._job.class_name, self._options)
        run = Run(self._job, self._options, self._task, self._parts[number], self._survey)
        # Every part has the columns of all, so it depends on the other shards too.
        file = self._work / f"{run.fingerprint(number, str(self._survey.schema))}.parquet"
        finished = file.with_suffix(".json")
        if not (file.exists() and finished.exists()):
            tally = run.to_file(file, ".parquet", int)
            found = {"notices": run.notices(), "max_length": run.max_length}
            staged = file.with_suffix(".new")
            staged.write_text(json.dumps(found | {"file": file.name, "tally": vars(tally)}))
            staged.replace(finished)
        return finished.read_text()


def _ray() -> Any:
    try:
        importlib.import_module("ray.data")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "--ray needs Ray Data. Install it with: pip install 'jaxops[ray]'", name=error.name
        ) from error
    return importlib.import_module("ray")


def _connected(ray: Any, address: str) -> Any:
    """A connection that the caller has made is used, and left open."""
    if ray.is_initialized():
        return contextlib.nullcontext()
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    return ray.init(address or None, include_dashboard=False, logging_level=logging.WARNING)


def _reports(ray: Any, parts: int, *arguments: Any) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each part's number and report, as it is finished. The `arguments` are the actors'."""
    ray.data.DataContext.get_current().enable_progress_bars = False
    gpus = int(ray.cluster_resources().get("GPU", 0))
    pool = ray.data.ActorPoolStrategy(size=min(gpus or 1, parts), max_tasks_in_flight_per_actor=1)
    numbers = ray.data.from_items([*range(parts)], override_num_blocks=parts)
    rows = numbers.map(Actor, fn_constructor_args=arguments, compute=pool, num_gpus=min(gpus, 1))
    for row in rows.iter_rows():
        if "error" in (found := json.loads(row["report"])):
            raise ValueError(found["error"])
        yield row["item"], found


def _parts(shard: Shard, format: str | None) -> Iterator[Shard]:
    file = Path(shard.name).absolute()
    start, rows = 0, 0
    sizes = row_groups(file) if shard.format(format) == "parquet" else []
    for stop, size in enumerate(sizes, start=1):
        if (rows := rows + size) >= _PART_ROWS or stop == len(sizes):
            yield Shard(file, range(start, stop), shard.partition)
            start, rows = stop, 0
    if not sizes:
        yield Shard(file, None, shard.partition)


def _for_actors(options: argparse.Namespace) -> argparse.Namespace:
    """They start in another working directory."""
    model = Path(options.model).expanduser()
    changes = {"model": str(model.resolve())} if model.is_dir() else {}
    return argparse.Namespace(**vars(options) | changes)


def _gather(files: Sequence[Path], output: Path) -> None:
    """The folder appears whole, with its files named in the order of the input."""
    whole = folder_for(output) / "whole"
    shutil.rmtree(whole, ignore_errors=True)
    whole.mkdir()
    for number, file in enumerate(files):
        file.replace(whole / f"part-{number:0{max(5, len(str(len(files))))}}.parquet")
    whole.replace(output)
    shutil.rmtree(folder_for(output))
