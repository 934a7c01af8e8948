"""`jaxops classify`."""

from collections.abc import Iterable, Sequence
from typing import Any

from jaxops.cli.jobs import Job, command_for


def fields_for(labels: Iterable[str]) -> dict[str, Any]:
    return {"label": str, "scores": dict.fromkeys(labels, float)}


def with_best_label(answers: Sequence[dict[str, float]]) -> Sequence[Any]:
    return [next(iter(scores)) for scores in answers], answers


JOB = Job(
    "Classifier",
    fields=lambda classifier, _: fields_for(classifier.labels),
    columns=with_best_label,
    texts=(1, 2),
)
COMMAND = command_for(JOB, "the model's own labels, for texts or pairs")
