"""Trains a cross-encoder's one logit, with binary cross-entropy."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
import optax  # type: ignore[import-untyped]

from jaxops.text import Reranker
from jaxops.text.training import sigmoid
from jaxops.train._base import Head, Name, describe_head, load
from jaxops.train._examples import check_variety, each, is_number, read_columns, read_pair, wrong
from jaxops.train._loop import fit
from jaxops.train._metrics import pearson, spearman
from jaxops.train._objective import Metrics, Objective, Tokens, one_each
from jaxops.train._options import Options


def reranker(
    name: Name, pairs: Iterable[Sequence[str]], scores: Iterable[float], **options: Any
) -> Reranker:
    """Trains a `Reranker`. A checkpoint that is one already keeps its head and its activation.

    Args:
        name: a repository on the Hugging Face Hub, or a folder.
        pairs: `(query, document)` for each example.
        scores: how well each document answers its query, from 0 to 1.
        **options: see `Options`.
    """
    settings = Options(**options)
    items, given = read_columns(pairs=pairs, scores=scores)
    items, targets = each(read_pair, items), np.array(each(_read_score, given), np.float32)
    check_variety("score", targets.tolist())
    task, has_new_head = load(Reranker, name, settings, Head())
    objective = Objective(
        tokens=Tokens.of(task, (items, {})),
        texts=one_each(len(items)),
        targets=targets,
        loss=_loss,
        score=lambda logits, examples: _scores(logits[:, 0, 0], targets[examples]),
        summary=describe_head(has_new_head),
        classes=targets > targets.mean(),
    )
    return fit(task, objective, settings)


def _read_score(score: Any) -> float:
    if not is_number(score) or not 0 <= score <= 1:
        raise wrong("the score", "a number from 0 to 1", score)
    return float(score)


def _loss(logits: jax.Array, targets: jax.Array, is_real: jax.Array) -> jax.Array:
    return optax.sigmoid_binary_cross_entropy(logits[:, 0, 0], targets).mean(where=is_real)


def _scores(logits: np.ndarray, targets: np.ndarray) -> Metrics:
    return {"spearman": spearman(logits, targets), "pearson": pearson(sigmoid(logits), targets)}
