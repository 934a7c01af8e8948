"""`jaxops embed`."""

import argparse
from typing import Any

from jaxops.cli.arguments import positive
from jaxops.cli.jobs import Job, command_for


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompt", help="goes before each text")
    add("--prompt-name", help="picks one of the model's prompts, such as query")
    add("--normalize", action="store_true", help="scale each vector to a length of 1")
    add("--truncate-dim", type=positive, metavar="N", help="keep each vector's first N entries")


def _keywords(options: argparse.Namespace) -> dict[str, Any]:
    return {
        "prompt": options.prompt,
        "prompt_name": options.prompt_name,
        "normalize_embeddings": options.normalize,
        "truncate_dim": options.truncate_dim,
    }


JOB = Job(
    "Embedder",
    fields=lambda *_: {"embedding": [float]},
    keywords=_keywords,
    outputs=(".jsonl", ".parquet", ".npy"),
)
COMMAND = command_for(JOB, "a vector for each text", _add_arguments)
