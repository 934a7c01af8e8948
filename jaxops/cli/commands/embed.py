"""`jaxops embed`."""

import argparse
from typing import Any, NamedTuple

import numpy as np

from jaxops.cli.arguments import add_pooling_argument, check_pooling, positive
from jaxops.cli.jobs import Job, command_for

# A chunk has the vectors of at most this many tokens.
_MOST_TOKEN_VECTORS = 2**16
# The keyword of the task for each flag that only some embedders take.
_KEYWORDS = {
    "normalize": "normalize_embeddings",
    "truncate_dim": "truncate_dim",
    "max_active_dims": "max_active_dims",
}


class _Kind(NamedTuple):
    name: str
    # Of a record's embedding, as in `Job.fields`.
    type: Any
    flags: tuple[str, ...] = ("normalize", "truncate_dim")


_DENSE = _Kind("dense", [float])
_KINDS = {
    "SparseEmbedder": _Kind("sparse", {"indices": [int], "values": [float]}, ("max_active_dims",)),
    "MultiVectorEmbedder": _Kind("multi-vector", [[float]]),
}


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompt", help="goes before each text")
    add("--prompt-name", help="picks one of the model's prompts, such as query")
    add("--normalize", action="store_true", help="scale each vector to a length of 1")
    add("--truncate-dim", type=positive, metavar="N", help="keep each vector's first N entries")
    add("--max-active-dims", type=positive, metavar="N", help="keep a sparse vector's N largest")
    add_pooling_argument(parser)


def _keywords(options: argparse.Namespace) -> dict[str, Any]:
    given = {keyword: x for flag, keyword in _KEYWORDS.items() if (x := getattr(options, flag))}
    return {"prompt": options.prompt, "prompt_name": options.prompt_name} | given


def _kind_of(task: Any) -> _Kind:
    return _KINDS.get(type(task).__name__, _DENSE)


def _fields(task: Any, options: argparse.Namespace) -> dict[str, Any]:
    """It raises for an option that does not suit the model."""
    kind = _kind_of(task)
    check_pooling(options.pooling, [task])
    for flag in _KEYWORDS:
        if getattr(options, flag) and flag not in kind.flags:
            raise ValueError(f"--{flag.replace('_', '-')} is not for a {kind.name} embedder.")
    if kind is not _DENSE and options.output and options.output.suffix.lower() == ".npy":
        raise ValueError(
            f"A .npy holds one dense vector for each text, but {options.model} is a {kind.name} "
            "embedder. Write .parquet or .jsonl."
        )
    return {"embedding": kind.type}


def _columns(answers: Any) -> list[Any]:
    return [answers if isinstance(answers, np.ndarray) else list(map(_embedding, answers))]


def _embedding(answer: np.ndarray) -> Any:
    """A sparse vector's entries, or the vectors of a text's tokens."""
    if answer.dtype.names:
        return {"indices": answer["index"].astype(np.int64), "values": answer["value"].copy()}
    return list(answer)


def _most_records(task: Any) -> int | None:
    is_per_token = _kind_of(task).name == "multi-vector"
    return max(1, _MOST_TOKEN_VECTORS // task.max_length) if is_per_token else None


JOB = Job(
    "Embedder",
    fields=_fields,
    columns=_columns,
    keywords=_keywords,
    outputs=(".jsonl", ".parquet", ".npy"),
    most_records=_most_records,
)
COMMAND = command_for(
    JOB, "a dense or sparse vector for each text, or one for each token", _add_arguments
)
