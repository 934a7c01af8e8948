"""A vector for each text, as a sentence-transformers folder defines it."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxops._engine.inputs import Inputs
from jaxops._engine.queue import Computation
from jaxops.text._embedder_base import EmbedderBase, Role
from jaxops.text._pipeline_settings import EMBEDDER
from jaxops.text._scores import SIMILARITIES, normalize
from jaxops.text.modules import Normalize, Pooling
from jaxops.text.pipeline import Pipeline
from jaxops.text.request import Request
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


class Embedder(EmbedderBase[np.ndarray]):
    """Runs the modules of the folder's modules.json. Without one, it takes the tokens' mean.

    Attributes:
        prompts: the checkpoint's, by name.
    """

    _kind, _tokens_per_text = EMBEDDER, 8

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
        task: Role = None,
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
            task: "query" or "document", which sparse and multi-vector checkpoints may cut or pad
                in their own way. `encode_query` and `encode_document` set it.
            batch_size: changes nothing, since batches are filled by tokens.
            show_progress_bar: overrides the constructor's `progress`.
        """
        own = {"normalize_embeddings": normalize_embeddings, "truncate_dim": truncate_dim}
        vectors = self._embed(texts, prompt_name, prompt, task, show_progress_bar, own)
        return vectors[0] if isinstance(texts, str) else vectors

    def similarity(self, a: ArrayLike, b: ArrayLike) -> np.ndarray:
        """float32 `[len(a), len(b)]`, by the checkpoint's measure. One vector is a list of one."""
        first, second = (np.atleast_2d(np.asarray(x, np.float32)) for x in (a, b))
        if (first.ndim, second.ndim) != (2, 2) or first.shape[1] != second.shape[1]:
            raise ValueError(
                f"similarity takes vectors of one length, but got {first.shape} and {second.shape}."
            )
        return SIMILARITIES[self._settings.similarity_fn_name](first, second)

    def warmup(self, outputs: Iterable[Output] = ("sentence",)) -> None:
        """Compiles every size of batch for every device, so that no later call waits for that."""
        self._engine.warmup(_COMPUTATIONS[output] for output in outputs)

    def _encode(
        self,
        items: Sequence[Any],
        side: Side | None,
        *,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
        output: Output = "sentence",
        **reading: Any,
    ) -> Request:
        kept = self._kept(truncate_dim)
        texts, is_long = self._read_items(items, side, **reading)
        is_normalized = output == "sentence" and _ends_in_normalize(self._pipeline)

        def decode(vectors: np.ndarray) -> np.ndarray:
            if is_normalized and not normalize_embeddings:
                normalize(vectors)
            vectors = np.ascontiguousarray(vectors[:, :kept])
            return normalize(vectors) if normalize_embeddings else vectors

        computation = _COMPUTATIONS[output]
        finish = decode if computation.is_per_text else list
        return Request(texts, finish, is_long, computation=computation)

    def _allocate(self, count: int, truncate_dim: int | None = None, **options: Any) -> Any:
        if options.get("output") == "tokens":
            return super()._allocate(count)
        return np.empty((count, self._kept(truncate_dim)), np.float32)
