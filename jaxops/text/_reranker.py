"""How well a document answers a query."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from flax import nnx

from jaxops._checkpoint.source import parse_json
from jaxops.core.arguments import is_count
from jaxops.text._inputs import read_items, read_pairs, read_texts
from jaxops.text._scores import sigmoid
from jaxops.text.task import Job

_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Identity": np.asarray,
    "Sigmoid": sigmoid,
    "Tanh": np.tanh,
}
_SETTINGS = "config_sentence_transformers.json"


class Reranker(Job):
    """A cross-encoder with one logit, under the activation that it names, or else a sigmoid."""

    def predict(self, pairs: Iterable[Sequence[str]] | Sequence[str]) -> Any:
        """float32 `[N]`, for `(query, document)` pairs. One pair gives one score."""
        items = read_items("pairs", pairs)
        is_one = len(items) == 2 and all(isinstance(item, str) for item in items)
        encode = partial(self._encode, decode=lambda logits: self._activation(logits[:, 0]))
        pairs = read_pairs("pairs", [items] if is_one else items)
        chunks = self._run([(self._prompt + query, text) for query, text in pairs], encode)
        scores = np.concatenate([np.empty(0, np.float32), *chunks])
        return scores[0] if is_one else scores

    def rank(
        self, query: str, documents: Iterable[str], top_k: int | None = None
    ) -> list[dict[str, Any]]:
        """`{"corpus_id", "score"}` for the `top_k` best documents, or all, with the best first."""
        if not isinstance(query, str):
            raise TypeError(f"query must be a str, but is {query!r}.")
        if top_k is not None and top_k != 0 and not is_count(top_k):
            raise ValueError(f"top_k must be None or an integer of at least 0, but got {top_k!r}.")
        scores = self.predict([(query, text) for text in read_texts("documents", documents)])
        best = np.argsort(-scores, kind="stable")[:top_k].tolist()
        return [{"corpus_id": index, "score": float(scores[index])} for index in best]

    def _module(self) -> nnx.Module:
        config, files = self.model.config, self.model._encoder._text_files.contents
        if config.num_labels != 1:
            raise ValueError(
                f"A reranker has one logit, but this model has {config.num_labels}. Use Classifier."
            )
        fields = config.to_dict()
        settings = parse_json(_SETTINGS, files.get(_SETTINGS, b"{}"), dict)
        name = (
            settings.get("activation_fn")
            or (fields.get("sentence_transformers") or {}).get("activation_fn")
            or fields.get("sbert_ce_default_activation_function")
            or "Sigmoid"
        )
        if (short := name.rpartition(".")[2]) not in _ACTIVATIONS:
            raise ValueError(f"The activation {name} is not one of {', '.join(_ACTIVATIONS)}.")
        self._activation = _ACTIVATIONS[short]
        self._prompt = (settings.get("prompts") or {}).get(
            settings.get("default_prompt_name")
        ) or ""
        return self.model
