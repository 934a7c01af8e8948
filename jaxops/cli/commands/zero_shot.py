"""`jaxops zero-shot`."""

import argparse
from typing import Any

from jaxops.cli.commands.classify import fields_for, with_best_label
from jaxops.cli.jobs import Job, command_for


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--label", action="append", required=True, help="may be repeated")
    add("--template", default="This example is {}.", help="the hypothesis, with {} for a label")
    add("--multi-label", action="store_true", help="score each label by itself")


def _keywords(options: argparse.Namespace) -> dict[str, Any]:
    from jaxops.text.zero_shot import hypotheses_for  # Which needs the models' extra.

    hypotheses_for(options.label, options.template)
    return {
        "labels": options.label,
        "hypothesis_template": options.template,
        "multi_label": options.multi_label,
    }


JOB = Job(
    "ZeroShotClassifier",
    fields=lambda _, options: fields_for(options.label),
    columns=with_best_label,
    keywords=_keywords,
)
COMMAND = command_for(JOB, "labels of your own, through an NLI model", _add_arguments)
