"""From logits to scores, on the host."""

from collections.abc import Sequence

import numpy as np

from jaxops._checkpoint.config import Config


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def labels_of(config: Config) -> list[str]:
    names = config.id2label
    return [str(names.get(index, f"LABEL_{index}")) for index in range(config.num_labels)]


def best_first(labels: Sequence[str], scores: np.ndarray) -> list[dict[str, float]]:
    orders = np.argsort(-scores, kind="stable").tolist()
    return [
        {labels[i]: row[i] for i in order}
        for row, order in zip(scores.tolist(), orders, strict=True)
    ]
