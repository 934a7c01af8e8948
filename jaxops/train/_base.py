"""The model that a run starts from, and the text class that it ends as."""

import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from flax import nnx

from jaxops._checkpoint.adapters import read_config
from jaxops._checkpoint.labels import spelt_out
from jaxops._checkpoint.source import Source
from jaxops._layers.lora import add_lora, without_adapters
from jaxops.text.pipeline import Pipeline
from jaxops.text.task import Task
from jaxops.text.training import how_to_load
from jaxops.train._objective import Metrics
from jaxops.train._options import Options

Name = str | os.PathLike[str]
T = TypeVar("T", bound=Task)

REGRESSION, MULTI_LABEL = "regression", "multi_label_classification"
SINGLE_LABEL = "single_label_classification"
_WITH_LABELS = ("ForSequenceClassification", "ForTokenClassification")


class Head(NamedTuple):
    """What a model's head must score. Without labels it has one output."""

    labels: Sequence[str] = ()
    problem_type: str | None = None

    def is_stored(self, fields: Mapping[str, Any], architecture: str) -> bool:
        """Whether a checkpoint with this config has a trained head that will do."""
        if not any(name.endswith(architecture) for name in fields.get("architectures") or ()):
            return False
        stored: Collection[str] = spelt_out(dict(fields)).get("label2id", ())
        problem_type = fields.get("problem_type") or SINGLE_LABEL
        has_outputs = {*self.labels} <= {*stored} if self.labels else len(stored) == 1
        return has_outputs and self.problem_type in (None, problem_type)

    def as_new(self) -> dict[str, Any]:
        """The keywords for `from_pretrained`."""
        problem_type = {"problem_type": self.problem_type} if self.problem_type else {}
        labels = dict(enumerate(self.labels or ["score"]))
        return {"new_head": True, "id2label": labels, **problem_type}


class Base(NamedTuple):
    """A checkpoint with float32 weights that can be trained, and the text class that runs it."""

    pipeline: Pipeline
    kind: type[Task]
    max_length: int | None

    def result(self, trained: Pipeline, metrics: Metrics, history: list[Metrics]) -> Any:
        """From a pipeline whose weights are on the host."""
        placed = jax.device_put(trained)
        task = self.kind(placed.model, max_length=self.max_length)
        # The class has read the checkpoint's own modules, and may have changed its lengths.
        task._pipeline.steps, trained.settings = placed.steps, task._pipeline.settings
        vars(task).update(_trained=trained, metrics=metrics, history=history)
        return task


def load(kind: type[T], name: Name, options: Options, head: Head | None = None) -> tuple[Base, T]:
    """Also the untrained task, to tokenise with. It holds a copy of the weights."""
    if not isinstance(name, str | os.PathLike):
        raise TypeError(
            f"Training starts from a repository's name or a folder, but got a {type(name).__name__}"
            ". Save a model in memory first, with save_pretrained."
        )
    model = without_adapters(_load(kind, name, options, head))
    task = kind(model, max_length=options.max_length)
    if rank := options.rank:
        add_lora(model, rank, 2 * rank, rngs=nnx.Rngs(options.seed))
    return Base(task._read_pipeline(model), kind, options.max_length), task


def _load(kind: type[Task], name: Name, options: Options, head: Head | None) -> Any:
    source = Source(name, options.revision)
    auto, changes = how_to_load(kind, source)
    has_labels = head and auto._architecture in _WITH_LABELS
    if head and has_labels and not head.is_stored(read_config(source), auto._architecture):
        changes |= head.as_new()
    with warnings.catch_warnings():
        if has_labels:
            warnings.filterwarnings("ignore", ".* Train the model before you use it")
        return auto.from_pretrained(
            name,
            revision=source.revision,
            dtype=options.compute_dtype,
            # The attention kernels take no float32.
            implementation="xla" if options.compute_dtype.name == "float32" else None,
            rngs=nnx.Rngs(options.seed),
            **changes,
        )
