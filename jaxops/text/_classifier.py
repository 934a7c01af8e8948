"""A score for each of a model's own labels."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from flax import nnx

from jaxops.text._inputs import read_texts_or_pairs
from jaxops.text._scores import best_first, labels_of, sigmoid, softmax
from jaxops.text.task import Job


class Classifier(Job):
    """Classifies texts, or pairs of texts. Past `max_length` the longer of a pair is cut first."""

    def __call__(self, texts_or_pairs: str | Iterable[str] | Iterable[Sequence[str]]) -> Any:
        """For each text or pair, `{label: score}` with the best first.

        Scores are a softmax. With one label, or labels that do not exclude each other, they are
        sigmoids, and for a regression the model's own values.
        """
        encode = partial(self._encode, decode=self._decode)
        results = self._run_for_list(read_texts_or_pairs(texts_or_pairs), encode)
        return results[0] if isinstance(texts_or_pairs, str) else results

    def _module(self) -> nnx.Module:
        self._labels = labels_of(self.model.config)
        self._problem = self.model.config.to_dict().get("problem_type")
        if len(set(self._labels)) < len(self._labels):
            raise ValueError(f"id2label gives two outputs the same name: {self._labels}.")
        return self.model

    def _decode(self, logits: np.ndarray) -> list[dict[str, float]]:
        if self._problem == "regression":
            return best_first(self._labels, logits)
        are_independent = len(self._labels) == 1 or self._problem == "multi_label_classification"
        return best_first(self._labels, (sigmoid if are_independent else softmax)(logits))
