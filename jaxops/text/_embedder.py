"""A vector for each text, as a sentence-transformers folder defines it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxops._engine.inputs import Inputs
from jaxops._engine.queue import Computation
from jaxops._engine.token_lists import Texts, TokenLists
from jaxops.core.arguments import is_count
from jaxops.models import AutoModel
from jaxops.text._inputs import read_texts
from jaxops.text._pipeline_settings import EMBEDDER, check_kind
from jaxops.text._scores import SIMILARITIES, normalize
from jaxops.text.modules import Normalize, Pooling
from jaxops.text.pipeline import Pipeline
from jaxops.text.request import Request
from jaxops.text.task import Task
from jaxops.text.tokenizer import Side

# "unnormalized" leaves out a last Normalize module, and "tokens" stops before the pooling.
Output = Literal["sentence", "unnormalized", "tokens"]


def _ends_in_normalize(pipeline: Pipeline) -> bool:
    return isinstance(pipeline.steps[-1], Normalize)


def _pooling_index(pipeline: Pipeline) -> int:
    return next(i for i, step in enumerate(pipeline.steps) if isinstance(step, Pooling))


def _vectors(pipeline: Pipeline, inputs: Inputs) -> jax.Array:
    """The host does a last Normalize, so that calls with and without it share batches."""
    stop = -1 if _ends_in_normalize(pipeline) else None
    return pipeline.run(inputs.batch, inputs.prompt_lengths, stop=stop)


def _token_vectors(pipeline: Pipeline, inputs: Inputs) -> jax.Array:
    return pipeline.run(inputs.batch, None, stop=_pooling_index(pipeline)).astype(np.float32)


_COMPUTATIONS = {
    **dict.fromkeys(("sentence", "unnormalized"), Computation(_vectors, is_per_text=True)),
    "tokens": Computation(_token_vectors, is_per_text=False),
}


class Embedder(Task):
    """Runs the modules of the folder's modules.json. Without one, it takes the tokens' mean.

    Attributes:
        prompts: the checkpoint's, by name.
    """

    _tokens_per_text = 8
    prompts: dict[str, str]

    @property
    def dimension(self) -> int:
        """The length of a vector."""
        return self._kept(None)

    @property
    def pooling(self) -> str:
        """The mode, or several joined by "+"."""
        pooling: Any = self._pipeline.steps[_pooling_index(self._pipeline)]
        return "+".join(pooling.modes)

    def encode(
        self,
        texts: str | Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
    ) -> np.ndarray:
        """float32 `[N, E]`, or `[E]` for one `str`.

        Args:
            texts: any that are longer than `max_length` are cut.
            prompt_name: picks one of `prompts` to go before each text.
            prompt: goes before each text instead.
            normalize_embeddings: whether each vector is scaled to a length of 1, last of all.
            truncate_dim: how many of a vector's first entries to keep.
            batch_size: changes nothing, since batches are filled by tokens.
            show_progress_bar: overrides the constructor's `progress`.
        """
        vectors = self._answer(
            read_texts("texts", texts),
            prompt=self.prompt_for(prompt_name, prompt),
            normalize_embeddings=normalize_embeddings,
            truncate_dim=truncate_dim,
            progress=show_progress_bar,
        )
        return vectors[0] if isinstance(texts, str) else vectors

    def encode_query(self, texts: str | Iterable[str], **options: Any) -> np.ndarray:
        """`encode`, by default with the checkpoint's prompt for queries."""
        return self.encode(texts, **_with_prompt(options, "query"))

    def encode_document(self, texts: str | Iterable[str], **options: Any) -> np.ndarray:
        """`encode`, by default with its prompt for documents."""
        return self.encode(texts, **_with_prompt(options, "document"))

    def similarity(self, a: ArrayLike, b: ArrayLike) -> np.ndarray:
        """float32 `[len(a), len(b)]`, by the checkpoint's measure. One vector is a list of one."""
        first, second = (np.atleast_2d(np.asarray(x, np.float32)) for x in (a, b))
        if (first.ndim, second.ndim) != (2, 2) or first.shape[1] != second.shape[1]:
            raise ValueError(
                f"similarity takes vectors of one length, but got {first.shape} and {second.shape}."
            )
        return SIMILARITIES[self._settings.similarity_fn_name](first, second)

    def prompt_for(self, name: str | None = None, prompt: str | None = None) -> str:
        """What `encode` puts before each text, given its `prompt_name` and `prompt`."""
        if prompt is not None:
            if not isinstance(prompt, str):
                raise TypeError(f"prompt must be a str, but is {prompt!r}.")
            return prompt
        if name is None:
            return self.prompts.get(self._settings.default_prompt_name or "") or ""
        if name not in (*self.prompts, "query", "document"):
            raise ValueError(f"prompt_name must be one of {[*self.prompts]}, but got {name!r}.")
        return self.prompts.get(name) or ""

    def warmup(self, outputs: Iterable[Output] = ("sentence",)) -> None:
        """Compiles every size of batch for every device, so that no later call waits for that."""
        self._engine.warmup({_COMPUTATIONS[output] for output in outputs})

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes a sentence-transformers folder, with the weights in their `dtype`."""
        self._pipeline.save(folder, max_length=self._max_length, prompts=self.prompts)

    @classmethod
    def _auto_class(cls, files: Mapping[str, bytes]) -> Any:
        check_kind(files, EMBEDDER)
        return AutoModel

    def _read_pipeline(self, model: Any) -> Pipeline:
        pipeline = Pipeline.from_model(model, EMBEDDER)
        assert pipeline.settings
        self._settings, vars(self)["prompts"] = pipeline.settings, pipeline.prompts
        return pipeline

    def _encode(
        self,
        items: Sequence[Any],
        side: Side | None,
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
        output: Output = "sentence",
    ) -> Request:
        prefix, kept = self.prompt_for(prompt_name, prompt), self._kept(truncate_dim)
        if isinstance(items[0], str):
            texts, is_long = self._tokenize(items, side, prefix)
        else:
            texts, is_long = self._given_ids(items, side)
        is_normalized = output == "sentence" and _ends_in_normalize(self._pipeline)

        def decode(vectors: np.ndarray) -> np.ndarray:
            if is_normalized and not normalize_embeddings:
                normalize(vectors)
            vectors = np.ascontiguousarray(vectors[:, :kept])
            return normalize(vectors) if normalize_embeddings else vectors

        computation = _COMPUTATIONS[output]
        finish = decode if computation.is_per_text else list
        return Request(texts, finish, is_long, computation=computation)

    def _given_ids(self, lists: Sequence[Any], side: Side | None) -> tuple[Texts, np.ndarray]:
        """They have their special tokens, so the one at the end that is cut stays."""
        ids = TokenLists.read("inputs", lists, self.model.config.vocab_size)
        return Texts(ids.truncated(self._max_length, side)), ids.lengths > self._max_length

    def _allocate(self, count: int, truncate_dim: int | None = None, **options: Any) -> Any:
        if options.get("output") == "tokens":
            return super()._allocate(count)
        return np.empty((count, self._kept(truncate_dim)), np.float32)

    def _kept(self, truncate_dim: int | None) -> int:
        if truncate_dim is not None and not is_count(truncate_dim):
            raise ValueError(f"truncate_dim must be a positive integer, but got {truncate_dim!r}.")
        width = self._pipeline.width
        return min(width, truncate_dim or self._settings.truncate_dim or width)


def _with_prompt(options: dict[str, Any], name: str) -> dict[str, Any]:
    if options.get("prompt") is not None or options.get("prompt_name") is not None:
        return options
    return options | {"prompt_name": name}
