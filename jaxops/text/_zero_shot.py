"""Scores for labels that the model was never trained on, by way of entailment."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from flax import nnx

from jaxops.text._inputs import read_texts
from jaxops.text._scores import best_first, labels_of, sigmoid, softmax
from jaxops.text.task import Encoded, Job


class ZeroShotClassifier(Job):
    """Asks an NLI model whether each text entails each label. Only the text is ever cut."""

    def __call__(
        self,
        texts: str | Iterable[str],
        labels: str | Iterable[str],
        *,
        hypothesis_template: str = "This example is {}.",
        multi_label: bool = False,
    ) -> Any:
        """For each text, `{label: score}` with the best first.

        Scores add up to 1. With `multi_label`, or with one label, each stands by itself.
        """
        names = read_texts("labels", labels)
        hypotheses = self._tokenizer.pieces(hypotheses_for(names, hypothesis_template))
        rooms = self._tokenizer.room(self.max_length, 2) - hypotheses.lengths
        if rooms.min() < 1:
            raise ValueError(
                f"The hypothesis of labels[{rooms.argmin()}] leaves no room in max_length."
            )

        def decode(logits: np.ndarray) -> list[dict[str, float]]:
            by_label = logits.reshape(-1, len(names), logits.shape[1])
            entails, denies = by_label[..., self._entailment], by_label[..., self._contradiction]
            stands_alone = multi_label or len(names) == 1
            return best_first(
                names, sigmoid(entails - denies) if stands_alone else softmax(entails)
            )

        def encode(chunk: Sequence[str]) -> Encoded:
            pieces = self._tokenizer.pieces(chunk)
            items, label = np.divmod(np.arange(len(chunk) * len(names)), len(names))
            kept = self._tokenizer.shortened(
                pieces[items], np.minimum(pieces.lengths[items], rooms[label])
            )
            framed = self._tokenizer.framed(kept, hypotheses[label])
            return Encoded(framed, decode, pieces.lengths > rooms.min(), items)

        results = self._run_for_list(read_texts("texts", texts), encode, len(names))
        return results[0] if isinstance(texts, str) else results

    def _module(self) -> nnx.Module:
        labels = labels_of(self.model.config)

        def find(*starts: str) -> int:
            for index, label in enumerate(labels):
                if label.lower().startswith(starts):
                    return index
            raise ValueError(
                "Zero-shot needs an NLI model, whose labels name entailment and contradiction or "
                f"not_entailment, but this one has {labels}."
            )

        self._entailment, self._contradiction = find("entail"), find("contradict", "not", "non")
        return self.model


def hypotheses_for(labels: list[str], template: str) -> list[str]:
    if not labels or len(set(labels)) < len(labels):
        raise ValueError(f"labels must be one or more different names, but got {labels}.")
    try:
        if template.format("a") != template.format("b"):
            return [template.format(label) for label in labels]
    except (LookupError, ValueError, AttributeError):
        pass
    raise ValueError(f"hypothesis_template must have one {{}} for the label, but is {template!r}.")
