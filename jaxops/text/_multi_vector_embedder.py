"""A vector for each token, as ColBERT gives, and the scores of queries and documents by them."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np

from jaxops._checkpoint.text_files import MODULES
from jaxops._engine.inputs import Inputs
from jaxops._engine.queue import Computation
from jaxops._engine.token_lists import Texts
from jaxops.text import _late_interaction
from jaxops.text._embedder_base import EmbedderBase, Role
from jaxops.text._pipeline_settings import EMBEDDER, MULTI_VECTOR, Expansion, check_kind, kind_of
from jaxops.text._pylate import native_files
from jaxops.text._scores import normalize
from jaxops.text.modules import MultiVectorMask
from jaxops.text.pipeline import Pipeline
from jaxops.text.request import Request
from jaxops.text.tokenizer import Side


def _token_vectors(pipeline: Pipeline, inputs: Inputs) -> jax.Array:
    return pipeline.run(inputs.batch, None).astype(np.float32)


class MultiVectorEmbedder(EmbedderBase[Any]):
    """A ColBERT that was saved by sentence-transformers, by PyLate or in Stanford's layout.

    Use `encode_query` and `encode_document`, which treat texts as the model was trained to.

    Attributes:
        prompts: the checkpoint's, by name. Those for queries and documents begin with a marker.
    """

    _kind, usual_role, pooling = MULTI_VECTOR, "document", "none"
    _computation = Computation(_token_vectors, is_per_text=False, limits_keys=True)

    def encode(
        self,
        texts: str | Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        task: Role = None,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
    ) -> Any:
        """A list of float32 `[tokens, E]`, or one such array for one `str`.

        The arguments are those of `Embedder.encode`, but vectors that `truncate_dim` shortens are
        always normalised again.
        """
        own = {"normalize_embeddings": normalize_embeddings, "truncate_dim": truncate_dim}
        vectors = self._embed(texts, prompt_name, prompt, task, show_progress_bar, own)
        return vectors[0] if isinstance(texts, str) else vectors

    def similarity(self, queries: Any, documents: Any) -> np.ndarray:
        """float32 `[len(queries), len(documents)]`: the sum of each query token's best product.

        Each is a list of `[tokens, E]`, one such array, or several in one array that is padded
        with vectors of zeros. A checkpoint may ask for the mean instead of the sum.
        """
        first, second = _as_texts("queries", queries), _as_texts("documents", documents)
        if len(widths := {text.shape[1] for text in (*first, *second)}) > 1:
            raise ValueError(f"similarity takes vectors of one length, but got {sorted(widths)}.")
        implementation = self.model.settings.implementation
        scores = _late_interaction.scores(first, second, self._devices[0], implementation)
        if self._settings.similarity_fn_name == "meanmaxsim":
            scores /= np.array([max(len(query), 1) for query in first])[:, None]
        return scores

    def warmup(self) -> None:
        """Compiles every size of batch, and what `similarity` needs for one query at a time."""
        super().warmup()
        implementation = self.model.settings.implementation
        _late_interaction.warmup(self.dimension, self.max_length, self._devices[0], implementation)

    @classmethod
    def _auto_class(cls, files: Mapping[str, bytes]) -> Any:
        """Beside a dense embedder's files, the weights may yet hold Stanford's projection."""
        return cls._model_class if kind_of(files) == EMBEDDER else super()._auto_class(files)

    def _read_pipeline(self, model: Any) -> Pipeline:
        check_kind((files := model._text_files).complete(), MULTI_VECTOR)
        if MODULES not in files.contents:
            raise ValueError(
                f"The checkpoint has neither a {MODULES} nor Stanford's linear.weight, so it has "
                "no trained projection of its tokens. Use Embedder, or name a ColBERT."
            )
        contents = native_files(files.contents, model.config)
        model._text_files = dataclasses.replace(files, contents=contents)
        return super()._read_pipeline(model)

    def _start(self) -> None:
        self._masks = tuple(x for x in self._pipeline.steps if isinstance(x, MultiVectorMask))
        if expansion := self._settings.query_expansion:
            self._expansion_id = self._checked_id(expansion)
        super()._start()

    def _checked_id(self, expansion: Expansion) -> int:
        """That of the token with which queries are padded."""
        config, tokenizer = self.model.config, self._tokenizer
        named = tokenizer.named_tokens
        token = expansion.token or named.get("mask_token") or named.get("eos_token")
        found = tokenizer.library.token_to_id(token or "")
        if found is None or found >= config.vocab_size:
            cause = f"its token, {token!r}, is not in the vocabulary"
        elif expansion.length > (config.longest_text or expansion.length):
            cause = f"the model has only {config.longest_text} positions"
        elif tokenizer.chat:
            cause = "queries go through a chat template"
        elif tokenizer.pads_left:
            cause = "the tokenizer's padding_side is left"
        elif config.model_type.startswith("deberta") and not expansion.attend:
            cause = "DeBERTa gives no vectors for tokens that are not attended to"
        else:
            return int(found)
        raise ValueError(f"The checkpoint's query_expansion is not supported, since {cause}.")

    def _encode(
        self,
        items: Sequence[Any],
        side: Side | None,
        *,
        task: Role = "by prompt",
        prompt_name: str | None = None,
        prompt: str | None = None,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
        output: Literal["tokens"] = "tokens",
    ) -> Request:
        role, width = self._role(task, prompt_name) or "document", self._kept(truncate_dim)
        is_normalized = normalize_embeddings or truncate_dim or self._settings.truncate_dim
        texts, is_long = self._read_items(items, side, task, prompt_name, prompt)
        texts = self._expanded(texts, self._settings.query_expansion if role == "query" else None)
        is_kept = np.ones(texts.ids.tokens.size, bool)
        for mask in self._masks:
            is_kept &= mask.keeps(texts.ids.tokens, role, self._tokenizer.library)

        def decode(vectors: list[np.ndarray]) -> list[np.ndarray]:
            pairs = zip(vectors, texts.ids.split(is_kept), strict=True)
            kept = [own[rows, :width] for own, rows in pairs]
            return list(map(normalize, kept)) if is_normalized else kept

        return Request(texts, decode, is_long)

    def _tokenize(
        self, items: Sequence[Any], side: Side | None, prompt: str = "", length: int | None = None
    ) -> tuple[Texts, np.ndarray]:
        """A text that loses its beginning keeps its marker, in place of one more token."""
        texts, is_long = super()._tokenize(items, side, prompt, length)
        if prompt and is_long.any() and not self._tokenizer.chat:
            tokenizer = self._tokenizer
            for marker in tokenizer.pieces([prompt]).of(0)[:1].tolist():
                if marker in tokenizer.library.get_added_tokens_decoder():
                    first = texts.ids.starts[is_long] + tokenizer.special_tokens(1)[0]
                    texts.ids.tokens[first] = marker
        return texts, is_long

    def _expanded(self, texts: Texts, expansion: Expansion | None) -> Texts:
        """Padded with mask tokens, and with how many tokens of each are attended to."""
        ids, types, _ = texts
        # Only a mask module counts the tokens that none attends to.
        if not expansion or not (expansion.attend or self._masks):
            return Texts(ids, types, ids.lengths)
        padded = ids.padded(expansion.length, self._expansion_id)
        attended = padded.lengths if expansion.attend else ids.lengths
        return Texts(padded, types and types.padded(expansion.length, 0), attended)


def _as_texts(name: str, given: Any) -> list[np.ndarray]:
    if getattr(given, "ndim", None) == 3:
        return [text[text.any(1)] for text in np.asarray(given, np.float32)]
    is_one = getattr(given, "ndim", None) == 2 or (len(given) and np.ndim(given[0]) == 1)
    texts = [np.asarray(text, np.float32) for text in ([given] if is_one else given)]
    for index, text in enumerate(texts):
        if text.ndim != 2:
            raise ValueError(f"{name}[{index}] must have shape [tokens, E], but has {text.shape}.")
    return texts
