"""A weight for each word of the vocabulary, nearly all of them zero, as SPLADE gives."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxops._engine import sparse
from jaxops._engine.inputs import Inputs
from jaxops._engine.queue import Computation
from jaxops.core.arguments import is_count
from jaxops.models import AutoModelForMaskedLM
from jaxops.text._embedder_base import EmbedderBase, Role
from jaxops.text._pipeline_settings import SPARSE
from jaxops.text.pipeline import Pipeline
from jaxops.text.request import Request
from jaxops.text.tokenizer import Side

# Each place for a text in a batch costs a dense vector on the device. This bounds their size.
_ENTRIES_PER_TOKEN = 2048


def _entries(pipeline: Pipeline, inputs: Inputs) -> jax.Array:
    return sparse.compress(pipeline.run(inputs.batch, None).astype(np.float32))


class SparseEmbedder(EmbedderBase[Any]):
    """A masked LM under `SpladePooling`. Without a modules.json, it takes the tokens' maximum.

    Attributes:
        prompts: the checkpoint's, by name.
    """

    _kind, _model_class = SPARSE, AutoModelForMaskedLM
    _computation = Computation(_entries, is_per_text=True, is_sparse=True)
    pooling = "splade"

    def encode(
        self,
        texts: str | Iterable[str],
        *,
        max_active_dims: int | None = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        task: Role = None,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
    ) -> Any:
        """A float32 `scipy.sparse.csr_array`, `[N, vocabulary]`, or `[vocabulary]` for one `str`.

        `max_active_dims` keeps only that many of each vector's largest entries. The other
        arguments are those of `Embedder.encode`.
        """
        from scipy.sparse import csr_array  # It is slow to import.

        own = {"max_active_dims": max_active_dims}
        rows = self._embed(texts, prompt_name, prompt, task, show_progress_bar, own)
        entries = np.concatenate([np.empty(0, sparse.ENTRY), *rows])
        offsets = np.cumsum([0, *map(len, rows)], dtype=np.int32 if entries.size < 2**31 else int)
        shape = (self.dimension,) if isinstance(texts, str) else (len(rows), self.dimension)
        return csr_array((entries["value"].copy(), entries["index"].copy(), offsets), shape)

    def similarity(self, a: Any, b: Any) -> np.ndarray:
        """float32 `[len(a), len(b)]`, by the checkpoint's measure, or else the dot product.

        Each is sparse or dense. One vector is a list of one.
        """
        first, second = _as_rows(a), _as_rows(b)
        if 0 in (shape := (first.shape[0], second.shape[0])):
            return np.empty(shape, np.float32)
        if first.shape[1] != second.shape[1]:
            raise ValueError(
                f"similarity takes vectors of one length, but got {first.shape} and {second.shape}."
            )
        measure = _SIMILARITIES[self._settings.similarity_fn_name]
        return measure(first, second).astype(np.float32, copy=False)

    @property
    def _tokens_per_text(self) -> int:
        return max(8, self._pipeline.width // _ENTRIES_PER_TOKEN)

    def _encode(
        self,
        items: Sequence[Any],
        side: Side | None,
        *,
        max_active_dims: int | None = None,
        **reading: Any,
    ) -> Request:
        """Each answer is an array of `sparse.ENTRY`, by rising index."""
        if max_active_dims is not None and not is_count(max_active_dims):
            raise ValueError(
                f"max_active_dims must be a positive integer, but got {max_active_dims!r}."
            )
        most = max_active_dims or self._settings.max_active_dims or self.dimension
        texts, is_long = self._read_items(items, side, **reading)
        return Request(texts, lambda rows: [_largest(row, most) for row in rows], is_long)


def _largest(entries: np.ndarray, count: int) -> np.ndarray:
    if len(entries) <= count:
        return entries
    return entries[np.sort(np.argpartition(abs(entries["value"]), -count)[-count:])]


def _as_rows(vectors: Any) -> Any:
    from scipy.sparse import csr_array, issparse, vstack

    if isinstance(vectors, list | tuple) and any(map(issparse, vectors)):
        vectors = vstack([*map(_as_rows, vectors)])
    rows = vectors if issparse(vectors) else np.asarray(vectors, np.float32)
    if rows.ndim == 1:  # One vector, or an empty list of them.
        rows = rows.reshape(min(1, *rows.shape), *rows.shape)
    return csr_array(rows, dtype=np.float32)


def _dot(a: Any, b: Any) -> np.ndarray:
    """The smaller one is transposed, since that copies it."""
    return (a @ b.T).toarray() if a.shape[0] > b.shape[0] else (b @ a.T).toarray().T


def _cosine(a: Any, b: Any) -> np.ndarray:
    first, second = (np.maximum(np.sqrt((x * x).sum(1)), 1e-12) for x in (a, b))
    return _dot(a, b) / first[:, None] / second


def _nearness(a: Any, b: Any, order: int) -> np.ndarray:
    """The distance is that of vectors with no word in common, corrected for each word that is."""
    a, b = a.astype(np.float64), b.astype(np.float64).tocsc()
    powers = (abs(a) ** order).sum(1)[:, None] + (abs(b) ** order).sum(1)
    for row, words, own in zip(
        powers, *(np.split(x, a.indptr[1:-1]) for x in (a.indices, a.data)), strict=False
    ):
        shared = b[:, words].tocoo()
        x, y = own[shared.col], shared.data
        np.add.at(row, shared.row, abs(x - y) ** order - abs(x) ** order - abs(y) ** order)
    return -(np.maximum(powers, 0) ** (1 / order))


_SIMILARITIES: dict[str, Any] = {
    "dot": _dot,
    "cosine": _cosine,
    "euclidean": lambda a, b: _nearness(a, b, 2),
    "manhattan": lambda a, b: _nearness(a, b, 1),
}
