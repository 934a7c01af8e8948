"""Scores for labels that the model was never trained on, by way of entailment."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxops.text._inputs import read_texts
from jaxops.text._scores import best_first, labels_of, sigmoid, softmax
from jaxops.text.pipeline import Pipeline
from jaxops.text.request import Request
from jaxops.text.task import Task
from jaxops.text.tokenizer import Side

_TEMPLATE = "This example is {}."


class ZeroShotClassifier(Task):
    """Asks an NLI model whether each text entails each label. Only the text is ever cut."""

    def __call__(
        self,
        texts: str | Iterable[str],
        labels: str | Iterable[str],
        *,
        hypothesis_template: str = _TEMPLATE,
        multi_label: bool = False,
    ) -> Any:
        """For each text, `{label: score}` with the best first.

        One `str` of `labels` is split at commas. Scores add up to 1. With `multi_label`, or with
        one label, each stands by itself.
        """
        if isinstance(labels, str):
            labels = filter(None, map(str.strip, labels.split(",")))
        names = read_texts("labels", labels)
        hypotheses_for(names, hypothesis_template)  # Even for no texts.
        results = self._answer(
            read_texts("texts", texts),
            labels=names,
            hypothesis_template=hypothesis_template,
            multi_label=multi_label,
        )
        return results[0] if isinstance(texts, str) else results

    def _encode(
        self,
        items: Sequence[str],
        side: Side | None,
        *,
        labels: Sequence[str] = (),
        hypothesis_template: str = _TEMPLATE,
        multi_label: bool = False,
    ) -> Request:
        tokenizer = self._tokenizer
        hypotheses = tokenizer.pieces(hypotheses_for(labels, hypothesis_template))
        rooms = tokenizer.room(self.max_length, 2) - hypotheses.lengths
        if rooms.min() < 1:
            raise ValueError(
                f"The hypothesis of labels[{rooms.argmin()}] leaves no room in max_length."
            )

        def decode(logits: np.ndarray) -> list[dict[str, float]]:
            by_label = logits.reshape(-1, len(labels), logits.shape[1])
            entails, denies = by_label[..., self._entailment], by_label[..., self._contradiction]
            if multi_label or len(labels) == 1:
                return best_first(labels, entails - denies, sigmoid)
            return best_first(labels, entails, softmax)

        pieces = tokenizer.pieces(items, int(rooms.max()) + 1, side)
        text, label = np.divmod(np.arange(len(items) * len(labels)), len(labels))
        kept = tokenizer.shortened(
            pieces[text], np.minimum(pieces.lengths[text], rooms[label]), side
        )
        framed = tokenizer.framed(kept, hypotheses[label], items=text)
        return Request(framed, decode, pieces.lengths > rooms.min(), text)

    def _repeats(self, **options: Any) -> int:
        return len(options["labels"])

    def _read_pipeline(self, model: Any) -> Pipeline:
        labels = labels_of(model.config)

        def find(*starts: str) -> int:
            for index, label in enumerate(labels):
                if label.lower().startswith(starts):
                    return index
            raise ValueError(
                "Zero-shot needs an NLI model, whose labels name entailment and contradiction or "
                f"not_entailment, but this one has {labels}."
            )

        self._entailment, self._contradiction = find("entail"), find("contradict", "not", "non")
        return Pipeline(model)


def hypotheses_for(labels: Sequence[str], template: str) -> list[str]:
    if not labels or len(set(labels)) < len(labels):
        raise ValueError(f"labels must be one or more different names, but got {labels}.")
    try:
        if template.format("a") != template.format("b"):
            return [template.format(label) for label in labels]
    except (LookupError, ValueError, AttributeError):
        pass
    raise ValueError(f"hypothesis_template must have one {{}} for the label, but is {template!r}.")
