"""From logits and vectors to scores, on the host."""

from collections.abc import Callable, Sequence

import numpy as np

from jaxops._checkpoint.config import Config
from jaxops.text.modules.normalize import SMALLEST_NORM


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def labels_of(config: Config) -> list[str]:
    names = config.id2label
    return [str(names.get(index, f"LABEL_{index}")) for index in range(config.num_labels)]


def best_first(
    labels: Sequence[str], logits: np.ndarray, activation: Callable[[np.ndarray], np.ndarray]
) -> list[dict[str, float]]:
    """In the order of the logits, since an activation may round two of them to one score."""
    orders = np.argsort(-logits, kind="stable").tolist()
    return [
        {labels[i]: row[i] for i in order}
        for row, order in zip(activation(logits).tolist(), orders, strict=True)
    ]


def normalize(vectors: np.ndarray) -> np.ndarray:
    """In place."""
    vectors /= np.maximum(np.sqrt(np.vecdot(vectors, vectors)), SMALLEST_NORM)[:, None]
    return vectors


def _nearness(a: np.ndarray, b: np.ndarray, order: int) -> np.ndarray:
    """A row at a time. Expanding the square would lose the distances of close vectors."""
    rows = [-np.linalg.norm(b - row, order, axis=1) for row in a]
    return np.array(rows, np.float32).reshape(len(a), len(b))


# By `similarity_fn_name`. Each takes two matrices.
SIMILARITIES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "cosine": lambda a, b: normalize(a.copy()) @ normalize(b.copy()).T,
    "dot": lambda a, b: a @ b.T,
    "euclidean": lambda a, b: _nearness(a, b, 2),
    "manhattan": lambda a, b: _nearness(a, b, 1),
}
