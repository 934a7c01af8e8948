"""The subcommands that run a text class over records, and add its results to each."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

from jaxops.cli.arguments import Command, add_input_arguments, add_model_arguments
from jaxops.cli.jobs.cluster import run_on_ray
from jaxops.cli.jobs.job import Job
from jaxops.cli.jobs.running import run_job

__all__ = ["Job", "command_for"]


def command_for(
    job: Job,
    summary: str,
    add_own_arguments: Callable[[argparse.ArgumentParser], None] = lambda parser: None,
) -> Command:
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        add_model_arguments(parser)
        add_input_arguments(parser, job.first)
        add, formats = parser.add_argument, " or ".join(job.outputs)
        add("-o", "--output", type=Path, help=f"{formats}; by default standard output")
        add("--progress", action=argparse.BooleanOptionalAction, help="by default on a terminal")
        add(
            "--ray",
            metavar="ADDRESS",
            nargs="?",
            const="",
            help="run on Ray, with an actor for each GPU; OUTPUT is then a folder of Parquet",
        )
        add_own_arguments(parser)

    return Command(summary, partial(_run, job), add_arguments)


def _run(job: Job, options: argparse.Namespace) -> None:
    count = max(len(options.column), 1) + (options.first is not None)
    if count not in job.texts:
        raise ValueError(
            f"Please give --{job.first} and at most one --column, or else two of --column."
            if job.first
            else f"Please give at most {max(job.texts)} of --column."
        )
    job.keywords(options)  # So that a mistake in them is found before the model is loaded.
    (run_job if options.ray is None else run_on_ray)(job, options)
