"""The model that a run starts from."""

import os
import textwrap
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from flax import nnx

from jaxops._checkpoint.adapters import read_config
from jaxops._checkpoint.labels import spelt_out
from jaxops._checkpoint.source import Source
from jaxops._layers.lora import add_lora, without_adapters
from jaxops.text.task import Task
from jaxops.text.training import how_to_load, make_trainable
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
    must_be_new: bool = False

    def is_stored(self, fields: Mapping[str, Any], architecture: str) -> bool:
        """Whether a checkpoint with this config has a trained head that will do."""
        if architecture not in _WITH_LABELS:
            return True  # Its scores come from modules, or from a causal LM's words.
        names = fields.get("architectures") or ()
        if self.must_be_new or not any(name.endswith(architecture) for name in names):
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


def load(kind: type[T], name: Name, options: Options, head: Head | None = None) -> tuple[T, bool]:
    """The text class, with float32 weights that can be trained, and whether its head is new."""
    if not isinstance(name, str | os.PathLike):
        raise TypeError(
            f"Training starts from a repository's name or a folder, but got a {type(name).__name__}"
            ". Save a model in memory first, with save_pretrained."
        )
    stored, has_new_head = _read_model(kind, name, options, head)
    task = kind(model := without_adapters(stored), max_length=options.max_length)
    if rank := options.rank:
        add_lora(model, rank, 2 * rank, rngs=nnx.Rngs(options.seed))
    make_trainable(task, model)
    return task, has_new_head


def describe_head(is_new: bool, labels: Sequence[str] = ()) -> str:
    head = "The head is new" if is_new else "The checkpoint's head is kept"
    listed = textwrap.shorten(", ".join(labels), 200, placeholder=" ...")
    return f"{head}, with the labels {listed}." if labels else f"{head}, with one output."


def _read_model(
    kind: type[Task], name: Name, options: Options, head: Head | None
) -> tuple[Any, bool]:
    source, dtype = Source(name, options.revision), options.compute_dtype
    auto, changes = how_to_load(kind, source)
    # The attention kernels take no float32.
    keywords = {"dtype": dtype, "implementation": "xla" if dtype.name == "float32" else None}
    if head is None or head.is_stored(read_config(source), auto._architecture):
        return auto._trained(source, changes, **keywords), False
    keywords |= changes | head.as_new()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* Train the model before you use it")
        rngs = nnx.Rngs(options.seed)
        return auto.from_pretrained(name, revision=source.revision, rngs=rngs, **keywords), True
