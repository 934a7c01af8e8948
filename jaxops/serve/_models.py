"""The models that are served, and which of them a request goes to."""

import functools
import urllib.parse
from collections.abc import Sequence
from typing import Any

from jaxops.serve._batching import Batcher
from jaxops.serve._errors import Refusal
from jaxops.serve._settings import Settings
from jaxops.text import (
    Classifier,
    Embedder,
    EntityTagger,
    MultiVectorEmbedder,
    Reranker,
    SparseEmbedder,
)

SPARSE, MULTI_VECTOR = "sparse embedder", "multi-vector embedder"
EMBEDDERS, RANKERS = ("embedder", SPARSE, MULTI_VECTOR), ("reranker", MULTI_VECTOR)
KINDS = {
    Embedder: "embedder",
    SparseEmbedder: SPARSE,
    MultiVectorEmbedder: MULTI_VECTOR,
    Reranker: "reranker",
    Classifier: "classifier",
    EntityTagger: "tagger",
}


class Model:
    """One of the text classes, loaded from `source`, which clients know as `name`."""

    def __init__(self, task: Any, source: str, name: str, settings: Settings) -> None:
        if type(task) not in KINDS:
            raise ValueError(f"{source} is a {type(task).__name__}, for which there is no route.")
        self.task, self.source, self.name, self.kind = task, source, name, KINDS[type(task)]
        self.header = b"x-served-model", urllib.parse.quote(name).encode()
        self.batcher = Batcher(task)
        self._default_prompt = {"prompt": ""}
        if self.kind in EMBEDDERS:
            name_of_prompt = settings.default_prompt_name or task.usual_role
            self._default_prompt = self._prompt(name_of_prompt, settings.default_prompt)

    @property
    def labels(self) -> list[str]:
        config = self.task.model.config
        count = 1 if self.kind == "reranker" else config.num_labels
        return [str(config.id2label.get(index, f"LABEL_{index}")) for index in range(count)]

    @functools.cached_property
    def is_regression(self) -> bool:
        """With one label it also ranks, as a reranker, but its predictions are no probabilities."""
        return self.task.model.config.to_dict().get("problem_type") == "regression"

    def prompt(self, name: str | None) -> dict[str, Any]:
        """The task's options for a request's `prompt_name`."""
        if name is None:
            return self._default_prompt
        if self.kind not in EMBEDDERS:
            raise Refusal(422, f"prompt_name is for embedders, but {self.name} is a {self.kind}.")
        try:
            return self._prompt(name)
        except ValueError as error:
            raise Refusal(422, str(error)) from None

    def scores(self, logits: Any) -> Any:
        """For ranking. A multi-vector embedder's have no activation."""
        return self.task.activation(logits) if self.kind == "reranker" else logits

    def warmup(self) -> None:
        self.task.warmup(*[("sentence", "tokens")] * (self.kind == "embedder"))
        self.task.run([("a", "b")] if self.kind == "reranker" else ["a"])

    def _prompt(self, name: str | None, text: str | None = None) -> dict[str, Any]:
        """The name also tells whether texts are queries or documents."""
        return {"prompt_name": name, "prompt": self.task.prompt_for(name, text)}


def choose(models: Sequence[Model], kinds: Sequence[str], name: str | None) -> Model:
    """Where only one fits, any name reaches it, since clients send names such as OpenAI's."""
    if not (fitting := [model for model in models if model.kind in kinds]):
        served = ", ".join(f"the {model.kind} {model.name}" for model in models)
        raise Refusal(424, f"This route is for {'s and '.join(kinds)}s. The server has {served}.")
    if len(fitting) == 1 or not name:
        return fitting[0]
    for model in fitting:
        if name == model.name:
            return model
    raise Refusal(404, f"model must be one of {[model.name for model in fitting]} on this route.")
