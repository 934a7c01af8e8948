"""`jaxops check`: what a narrower precision gains and costs, on the user's own texts."""

import argparse
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxops._engine.program_cache import keep_compiled_programs
from jaxops.cli.arguments import (
    Command,
    add_input_arguments,
    add_model_arguments,
    add_pooling_argument,
    check_pooling,
    load,
    positive,
)
from jaxops.cli.jobs.input import Input

# For each class, how many texts an item may have, and what it decides.
_TASKS = {
    **dict.fromkeys(("Embedder", "SparseEmbedder", "MultiVectorEmbedder"), ((1,), None)),
    "Reranker": ((2,), None),
    "Classifier": ((1, 2), "label"),
    "EntityTagger": ((1,), "entities"),
    "QuestionAnswerer": ((2,), "answer"),
}


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_pooling_argument(parser)
    add_input_arguments(parser, "query")
    parser.add_argument(
        "--limit", type=positive, default=2000, help="how many texts to take, by default 2000"
    )


def _check(options: argparse.Namespace) -> None:
    from jaxops.text.auto import task_class  # Which needs the models' extra.

    source = Input(options)
    chunks = (source.items(x, source.faults(x)) for x in source.chunks(texts_only=True))
    if not (items := list(itertools.islice(itertools.chain.from_iterable(chunks), options.limit))):
        raise ValueError("There are no texts to check.")
    name = task_class(options.model, options.revision).__name__
    if name == "Reranker" and isinstance(items[0], str):  # One label may be a regression's too.
        name = "Classifier"
    if name not in _TASKS:
        raise ValueError(f"This model is a {name}, but only {', '.join(_TASKS)} can be checked.")
    counts, decision = _TASKS[name]
    if (1 if isinstance(items[0], str) else len(items[0])) not in counts:
        wanted = "pairs: give --query, or two of --column" if 2 in counts else "single texts"
        raise ValueError(f"This model is for {name}, which takes {wanted}.")
    keep_compiled_programs()

    def timed(task: Any, title: str) -> Any:
        task.run(items)  # Compiles.
        start = time.perf_counter()
        outcome = task.run(items)
        print(f"{title}: {len(items) / (time.perf_counter() - start):,.0f} texts a second")
        if failed := np.count_nonzero(~outcome.is_finite):
            print(f"  not finite: {failed:,} of the results")
        return outcome

    narrow = load(name, options)
    check_pooling(options.pooling, [narrow])
    print(f"{name}, on {len(items):,} texts")
    exact = timed(load(name, options, dtype="float32", precision=None), "float32")
    dtype = narrow.dtype.name
    variants = {options.precision or dtype: narrow}
    if options.precision and dtype != "float32":
        variants = {dtype: load(name, options, precision=None)} | variants
    for title, task in variants.items():
        outcome = timed(task, title)
        if both := np.flatnonzero(outcome.is_finite & exact.is_finite).tolist():
            found, expected = ([each.answers[i] for i in both] for each in (outcome, exact))
            for line in _agreement(decision, found, expected):
                print(f"  {line}")


def _agreement(
    decision: str | None, found: Sequence[Any], expected: Sequence[Any]
) -> Iterator[str]:
    if isinstance(expected[0], np.ndarray):
        cosines = np.array(list(map(_cosine, found, expected)))
        yield f"cosine with float32: {cosines.mean():.4f} on average, {cosines.min():.4f} at least"
        return
    pairs = [(_read(decision, x), _read(decision, y)) for x, y in zip(found, expected, strict=True)]
    if decision and (decision != "label" or len(expected[0]) > 1):
        same = np.mean([a[0] == b[0] for a, b in pairs])
        yield f"same {decision} as float32: {same:.1%} of texts"
    changes = (abs(a[key] - b[key]) for (_, a), (_, b) in pairs for key in a.keys() & b.keys())
    yield f"largest change in a score: {max(changes, default=0):.3g}"


def _cosine(a: np.ndarray, b: np.ndarray) -> float:
    """Of two vectors, of two sparse vectors' entries, or of all the tokens' vectors as one."""
    if a.dtype.names:
        width = 1 + max(x["index"].max(initial=0) for x in (a, b))
        a, b = (np.bincount(x["index"], x["value"], width) for x in (a, b))
    norms = np.linalg.norm(a) * np.linalg.norm(b)
    return float(np.vdot(a, b) / norms if norms else np.array_equal(a, b))


def _read(decision: str | None, answer: Any) -> tuple[Any, dict[Any, float]]:
    """What was decided, and each score."""
    if decision is None:
        return None, {None: answer}
    if decision == "label":
        return next(iter(answer)), answer
    spans = answer if decision == "entities" else [answer]
    scores = {(x.get("entity_group"), x["start"], x["end"]): x["score"] for x in spans}
    return list(scores), scores


COMMAND = Command("what a precision costs and gains", _check, _add_arguments)
