"""`jaxops rerank`."""

import argparse

from jaxops.cli.jobs import Job, command_for


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompt", help="the instruction in a chat template, or else what goes before each query")
    add("--prompt-name", help="picks one of the model's prompts")


JOB = Job(
    "Reranker",
    fields=lambda *_: {"score": float},
    keywords=lambda options: {"prompt": options.prompt, "prompt_name": options.prompt_name},
    texts=(2,),
    first="query",
)
COMMAND = command_for(JOB, "how well each text answers a query", _add_arguments)
