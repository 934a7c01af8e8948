"""How well a document answers a query."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxops.core.arguments import is_count
from jaxops.models import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification
from jaxops.text._inputs import read_items, read_pairs, read_texts
from jaxops.text._pipeline_settings import RERANKER, rerankers_architecture
from jaxops.text._prompted import PromptedTask
from jaxops.text._scores import sigmoid
from jaxops.text.pipeline import Pipeline
from jaxops.text.request import Request
from jaxops.text.tokenizer import Side

# These keep the order of logits, by which documents are ranked.
_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Identity": np.asarray,
    "Sigmoid": sigmoid,
    "Tanh": np.tanh,
}
_MODELS = (AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification)


class Reranker(PromptedTask):
    """A cross-encoder with one logit, under the activation that it names, or else a sigmoid.

    A causal LM's logit is that of one next token, such as "yes", less that of another.

    Attributes:
        prompts: the checkpoint's, by name.
    """

    _kind, _bare_causal_class = RERANKER, AutoModelForCausalLM

    def predict(
        self,
        pairs: Iterable[Sequence[str]] | Sequence[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
    ) -> Any:
        """float32 `[N]`, for `(query, document)` pairs. One pair gives one score.

        Args:
            pairs: any that are longer than `max_length` are cut.
            prompt_name: picks one of `prompts`, in place of the checkpoint's default.
            prompt: the instruction in a chat template, or else what goes before each query.
        """
        items = read_items("pairs", pairs)
        is_one = len(items) == 2 and all(isinstance(item, str) for item in items)
        items = read_pairs("pairs", [items] if is_one else items)
        scores = self._answer(items, prompt=self.prompt_for(prompt_name, prompt))
        return scores[0] if is_one else scores

    def rank(
        self,
        query: str,
        documents: Iterable[str],
        top_k: int | None = None,
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
    ) -> list[dict[str, Any]]:
        """`{"corpus_id", "score"}` for the `top_k` best documents, or all, with the best first."""
        if not isinstance(query, str):
            raise TypeError(f"query must be a str, but is {query!r}.")
        if top_k is not None and top_k != 0 and not is_count(top_k):
            raise ValueError(f"top_k must be None or an integer of at least 0, but got {top_k!r}.")
        pairs = [(query, text) for text in read_texts("documents", documents)]
        logits = self._answer(pairs, raw_scores=True, prompt=self.prompt_for(prompt_name, prompt))
        best = np.argsort(-logits, kind="stable")[:top_k]
        scores = self.activation(logits[best]).tolist()
        return [{"corpus_id": i, "score": x} for i, x in zip(best.tolist(), scores, strict=True)]

    def activation(self, logits: np.ndarray) -> np.ndarray:
        """From logits to scores."""
        return _ACTIVATIONS[self._activation](logits)

    @classmethod
    def _auto_class(cls, files: Mapping[str, bytes]) -> Any:
        return {auto._architecture: auto for auto in _MODELS}[rerankers_architecture(files)]

    def _read_pipeline(self, model: Any) -> Pipeline:
        pipeline, fields = super()._read_pipeline(model), model.config.to_dict()
        if pipeline.width != 1:
            raise ValueError(
                f"A reranker has one logit, but this model has {pipeline.width}. Use Classifier."
            )
        settings = pipeline.settings
        assert settings
        name = (
            settings.activation_fn
            or (fields.get("sentence_transformers") or {}).get("activation_fn")
            or fields.get("sbert_ce_default_activation_function")
            or "torch.nn.Sigmoid"
        )
        self._activation = name.rpartition(".")[2]
        if self._activation not in _ACTIVATIONS or not name.startswith("torch."):
            raise ValueError(f"The activation {name} is not torch's {' or '.join(_ACTIVATIONS)}.")
        return pipeline

    def _encode(
        self,
        items: Sequence[Any],
        side: Side | None,
        *,
        raw_scores: bool = False,
        prompt_name: str | None = None,
        prompt: str | None = None,
    ) -> Request:
        texts, is_long = self._tokenize(items, side, self.prompt_for(prompt_name, prompt))
        activation = np.asarray if raw_scores else self.activation
        return Request(texts, lambda logits: activation(logits[:, 0]), is_long)

    def _allocate(self, count: int, **options: Any) -> Any:
        return np.empty(count, np.float32)
