"""What a narrower precision gains and costs, on the user's own texts."""

import argparse
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxops.cli._jobs import JOBS
from jaxops.cli._running import chunks, keep_compiled_programs, load

# By how the checkpoint's class ends. Any other is an embedder.
_JOB_NAMES = {
    "ForSequenceClassification": "classify",
    "ForTokenClassification": "tag",
    "ForQuestionAnswering": "answer",
}


def check(options: argparse.Namespace) -> None:
    records = (texts for chunk in chunks(options, ()) for _, texts in chunk)
    if not (inputs := list(itertools.islice(filter(None, records), options.limit))):
        raise ValueError("There are no texts to check.")
    name = _job_name(options)
    if len(inputs[0]) not in (job := JOBS[name]).texts:
        wanted = "pairs: give --query, or two of --column" if job.first else "single texts"
        raise ValueError(f"This model is for `jaxops {name}`, which takes {wanted}.")
    keep_compiled_programs()

    def results_of(loaded: Any, title: str) -> list[Any]:
        job.run(loaded, inputs, options)  # Compiles.
        start = time.perf_counter()
        results = [values[-1] for values in job.run(loaded, inputs, options)]
        print(f"{title}: {len(inputs) / (time.perf_counter() - start):,.0f} texts a second")
        return results

    narrow = load(options, job)
    print(f"{job.class_name}, on {len(inputs):,} texts")
    exact = load(options, job, dtype="float32", precision=None, implementation="xla")
    expected = results_of(exact, "float32")
    variants = {options.precision or narrow.model.dtype.name: narrow}
    if options.precision and narrow.model.dtype != np.float32:
        variants = {narrow.model.dtype.name: load(options, job, precision=None)} | variants
    for title, loaded in variants.items():
        for line in agreement(name, results_of(loaded, title), expected):
            print(f"  {line}")


def agreement(job: str, found: Sequence[Any], expected: Sequence[Any]) -> Iterator[str]:
    if job == "embed":
        a, b = (
            x / np.linalg.norm(x, axis=1, keepdims=True) for x in map(np.stack, (found, expected))
        )
        cosines = (a * b).sum(1)
        yield f"cosine with float32: {cosines.mean():.4f} on average, {cosines.min():.4f} at least"
        return
    pairs = [(_read(job, x), _read(job, y)) for x, y in zip(found, expected, strict=True)]
    if job != "classify" or len(expected[0]) > 1:
        noun = {"classify": "label", "tag": "entities", "answer": "answer"}[job]
        yield f"same {noun} as float32: {np.mean([a[0] == b[0] for a, b in pairs]):.1%} of texts"
    changes = (abs(a[key] - b[key]) for (_, a), (_, b) in pairs for key in a.keys() & b.keys())
    yield f"largest change in a score: {max(changes, default=0):.3g}"


def _read(job: str, result: Any) -> tuple[Any, dict[Any, float]]:
    """What was decided, and each score."""
    if job == "classify":
        return next(iter(result)), result
    spans = result if job == "tag" else [result]
    scores = {(x.get("entity_group"), x["start"], x["end"]): x["score"] for x in spans}
    return list(scores), scores


def _job_name(options: argparse.Namespace) -> str:
    # These need the models' extra, which `describe` and `--help` do not.
    from jaxops._checkpoint.adapters import read_config
    from jaxops._checkpoint.source import Source

    classes = read_config(Source(options.model, options.revision, None)).get("architectures") or ()
    names = (job for end, job in _JOB_NAMES.items() for each in classes if each.endswith(end))
    return next(names, "embed")
