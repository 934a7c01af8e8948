"""A score for each of a model's own labels."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jaxops.text._inputs import read_texts_or_pairs
from jaxops.text._scores import best_first, labels_of, sigmoid, softmax
from jaxops.text.pipeline import Pipeline
from jaxops.text.request import Request
from jaxops.text.task import Task
from jaxops.text.tokenizer import Side


class Classifier(Task):
    """Classifies texts, or pairs of texts. Past `max_length` the longer of a pair is cut first."""

    @property
    def labels(self) -> list[str]:
        """In the order of the model's outputs."""
        return list(self._labels)

    def __call__(self, texts_or_pairs: str | Iterable[str] | Iterable[Sequence[str]]) -> Any:
        """For each text or pair, `{label: score}` with the best first.

        Scores are a softmax. With one label, or labels that do not exclude each other, they are
        sigmoids, and for a regression the model's own values.
        """
        results = self._answer(read_texts_or_pairs(texts_or_pairs))
        return results[0] if isinstance(texts_or_pairs, str) else results

    def _read_pipeline(self, model: Any) -> Pipeline:
        self._labels, problem = labels_of(model.config), model.config.to_dict().get("problem_type")
        if len(set(self._labels)) < len(self._labels):
            raise ValueError(f"id2label gives two outputs the same name: {self._labels}.")
        are_independent = len(self._labels) == 1 or problem == "multi_label_classification"
        self._activation: Callable[[np.ndarray], np.ndarray] = (
            np.asarray if problem == "regression" else sigmoid if are_independent else softmax
        )
        return Pipeline(model)

    def _encode(
        self, items: Sequence[Any], side: Side | None, *, raw_scores: bool = False
    ) -> Request:
        texts, is_long = self._tokenize(items, side)
        activation = np.asarray if raw_scores else self._activation
        return Request(texts, lambda x: best_first(self._labels, x, activation), is_long)
