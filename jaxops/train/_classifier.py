"""Trains a head for one label of several, for any number of labels, or for a number."""

import math
import numbers
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax  # type: ignore[import-untyped]
from flax import nnx

from jaxops._checkpoint.restore import Frozen
from jaxops._checkpoint.warning import warn
from jaxops.text import Classifier
from jaxops.text.training import is_sequence
from jaxops.train._base import (
    MULTI_LABEL,
    REGRESSION,
    SINGLE_LABEL,
    Head,
    Name,
    describe_head,
    load,
)
from jaxops.train._examples import (
    Spellings,
    check_variety,
    each,
    is_missing,
    is_number,
    read_columns,
    read_pair,
    read_text,
    wrong,
)
from jaxops.train._loop import fit
from jaxops.train._metrics import pearson, ratio, spearman
from jaxops.train._objective import Metrics, Objective, Tokens, one_each
from jaxops.train._options import Options

# A trained head follows such labels at the usual rates. Otherwise they are standardised.
_LARGEST_LABEL, _LEAST_DEVIATION = 5, 0.1
# A regression's head is kept if, on this many examples, it errs by at most this many deviations.
_SAMPLE, _MOST_DEVIATIONS = 64, 3
_FEW_CLASSES = 20
_FLOAT16 = np.finfo(np.float16)


def classifier(
    name: Name,
    texts_or_pairs: Iterable[str] | Iterable[Sequence[str]],
    labels: Iterable[Any],
    **options: Any,
) -> Classifier:
    """Trains a `Classifier`. The checkpoint keeps its head if that has all of these labels.

    Args:
        name: a repository on the Hugging Face Hub, or a folder.
        texts_or_pairs: a text for each example, or a pair for each.
        labels: a name or an integer for each example. Floats make it a regression. Lists hold all
            the labels that apply to each example, which may be none.
        **options: see `Options`.
    """
    settings = Options(**options)
    items, given = read_columns(texts_or_pairs=texts_or_pairs, labels=labels)
    items = each(read_pair if is_sequence(items[0]) else read_text, items)
    problem, values = _read_labels(given)
    head, finish = Head(_names(problem, values), problem), None
    task, has_new_head = load(Classifier, name, settings, head)
    if problem == REGRESSION:
        if not has_new_head and not _answers_in_unit(task, items, values):
            task, has_new_head = load(Classifier, name, settings, head._replace(must_be_new=True))
        _state_no_activation(task.model)
        values, finish = _standardise(values, task.model.classifier, has_new_head)
    targets, (loss, score) = _targets(problem, values, task.labels), _PROBLEMS[problem]
    objective = Objective(
        tokens=Tokens.of(task, (items, {})),
        texts=one_each(len(items)),
        targets=targets,
        loss=lambda logits, targets, is_real: loss(logits[:, 0], targets).mean(where=is_real),
        score=lambda logits, examples: score(logits[:, 0], targets[examples]),
        summary=describe_head(has_new_head, () if problem == REGRESSION else task.labels),
        classes=targets if problem == SINGLE_LABEL else None,
        finish=finish,
    )
    return fit(task, objective, settings)


def _read_labels(labels: list[Any]) -> tuple[str, list[Any]]:
    """The kind of problem, and for each example a name, a tuple of names or a number."""
    spellings = Spellings()

    def read_name(label: Any) -> str:
        if is_missing(label) or not isinstance(label, str | numbers.Integral | np.bool_):
            raise wrong("the label", "a name or an integer", label)
        return spellings.read(str(label))

    def read_names(labels: Any) -> tuple[str, ...]:
        if not is_sequence(labels):
            raise wrong("the list of labels", "a list, as the first example's is", labels)
        if len(names := {*map(read_name, labels)}) < len(labels):
            raise wrong("the list", "the labels that apply, once each, and not 0s and 1s", labels)
        return tuple(sorted(names))

    def read_number(label: Any) -> float:
        if not is_number(label):
            raise wrong("the label", "a finite number, since others are floats", label)
        return float(label)

    values: list[Any]
    if is_sequence(labels[0]):
        problem, values = MULTI_LABEL, each(read_names, labels)
    elif not isinstance(labels[0], str) and any(isinstance(x, float | np.floating) for x in labels):
        problem, values = REGRESSION, each(read_number, labels)
    else:
        problem, values = SINGLE_LABEL, each(read_name, labels)
        if (classes := len({*values})) > max(_FEW_CLASSES, len(values) / 2):
            warn(
                f"The {len(values)} examples have {classes} labels, and each is taken for a class. "
                "If they are amounts, give them as floats, or pass --regression to the command."
            )
    check_variety("labels" if problem == MULTI_LABEL else "label", values)
    return problem, values


def _names(problem: str, values: list[Any]) -> list[str]:
    """In order, which for integers is that of their values."""
    if problem == REGRESSION:
        return []
    names = sorted({*values} if problem == SINGLE_LABEL else set().union(*values))
    return sorted(names, key=int) if all(re.fullmatch(r"-?\d+", x) for x in names) else names


def _targets(problem: str, values: list[Any], labels: list[str]) -> np.ndarray:
    if problem == REGRESSION:
        return np.array(values, np.float32)
    indices = {label: index for index, label in enumerate(labels)}
    if problem == SINGLE_LABEL:
        return np.array([indices[name] for name in values], np.int32)
    applies = np.zeros((len(values), len(labels)), bool)
    for row, names in zip(applies, values, strict=True):
        row[[indices[name] for name in names]] = True
    return applies


def _answers_in_unit(task: Classifier, items: list[Any], labels: list[float]) -> bool:
    """No config says what a regression's head measures, and training would not bridge the gap."""
    sample = slice(None, None, math.ceil(len(items) / _SAMPLE))
    found = np.array([[*scores.values()] for scores in task.run(items[sample])[0]])[:, 0]
    return bool(_root_mean_square(found - labels[sample]) <= _MOST_DEVIATIONS * np.std(labels))


def _standardise(
    labels: list[float], head: Any, is_new: bool
) -> tuple[list[float], Callable[[], None] | None]:
    """The labels to learn, and what then takes the head back to the user's unit.

    A head may run in 16 bits, where a bias of 2005 would become 2008. So the bias is set to a value
    that they hold, and stays there, and the kernel is scaled by a power of two.
    """
    values = np.array(labels)
    largest, deviation = np.abs(values).max(), values.std()
    if not is_new and largest <= _LARGEST_LABEL and deviation >= _LEAST_DEVIATION:
        return labels, None
    shift = 0.0
    if head.bias is not None:
        shift = float(jnp.bfloat16(values.mean() if is_new else head.bias[0]))
        head.bias = Frozen(jnp.zeros(1))
    distance = _root_mean_square(values - shift)
    if deviation < _LEAST_DEVIATION * distance:
        raise ValueError(
            f"The labels vary by only {deviation:.3g} around {values.mean():.10g}, which is too "
            "little for this model's head to resolve. Subtract that mean from them, and add it to "
            "the results."
        )
    if largest > _FLOAT16.max or deviation < _FLOAT16.smallest_normal:
        warn("Labels of this size do not fit float16. On a GPU, load the result in bfloat16.")
    scale = 2.0 ** round(math.log2(distance))
    if not is_new:
        head.kernel.set_value(head.kernel[...] / scale)

    def finish() -> None:
        head.kernel.set_value(head.kernel[...] * scale)
        if head.bias is not None:
            head.bias = nnx.Param(np.full(1, shift, np.float32))

    return ((values - shift) / scale).tolist(), finish


def _root_mean_square(values: np.ndarray) -> float:
    return math.sqrt(np.square(values).mean())


def _state_no_activation(model: Any) -> None:
    """The server and `CrossEncoder` take one output for a reranker's, and would add a sigmoid."""
    stated = {"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}
    model._change_settings(config=type(model.config)(**model.config.to_dict() | stated))


def _multi_label_loss(logits: jax.Array, applies: jax.Array) -> jax.Array:
    return optax.sigmoid_binary_cross_entropy(logits, applies).mean(1)


def _regression_loss(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    return optax.squared_error(outputs[:, 0], targets)


def _single_label_scores(logits: np.ndarray, targets: np.ndarray) -> Metrics:
    classes = np.arange(logits.shape[1])
    found, wanted = logits.argmax(1)[:, None] == classes, targets[:, None] == classes
    return {"accuracy": _accuracy(found, wanted), "f1": _macro_f1(found, wanted)}


def _multi_label_scores(logits: np.ndarray, applies: np.ndarray) -> Metrics:
    return {"f1": _macro_f1(logits > 0, applies), "accuracy": _accuracy(logits > 0, applies)}


def _regression_scores(outputs: np.ndarray, targets: np.ndarray) -> Metrics:
    found, wanted = outputs[:, 0], targets.astype(np.float64)
    return {
        "r2": 1 - ratio(np.square(found - wanted).mean(), wanted.var()),
        "pearson": pearson(found, wanted),
        "spearman": spearman(found, wanted),
    }


def _accuracy(found: np.ndarray, wanted: np.ndarray) -> float:
    return float((found == wanted).all(1).mean())


def _macro_f1(found: np.ndarray, wanted: np.ndarray) -> float:
    """The mean over the labels that are found or wanted anywhere."""
    hits, counts = (found & wanted).sum(0), found.sum(0) + wanted.sum(0)
    return ratio((2 * hits / counts.clip(1)).sum(), (counts > 0).sum())


# Each one's loss for each example, and its scores.
_PROBLEMS: dict[str, tuple[Any, Any]] = {
    SINGLE_LABEL: (optax.softmax_cross_entropy_with_integer_labels, _single_label_scores),
    MULTI_LABEL: (_multi_label_loss, _multi_label_scores),
    REGRESSION: (_regression_loss, _regression_scores),
}
