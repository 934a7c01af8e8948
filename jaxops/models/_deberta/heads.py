"""The encoder under each of its four task heads."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jaxops.core.arguments import is_count
from jaxops.models._deberta.config import override
from jaxops.models._deberta.layer import Intermediate
from jaxops.models._deberta.model import DebertaModel
from jaxops.models._layers.activations import activate
from jaxops.models._layers.dropout import DropoutMode
from jaxops.models._layers.norm import LayerNorm
from jaxops.models._layers.outputs import LogitsOutput, SpanOutput, requested
from jaxops.models._layers.pretrained import Pretrained
from jaxops.models._layers.projections import gathered, project, whole
from jaxops.models._layers.sequence import across_slices, whole_rows
from jaxops.models._layers.settings import Settings
from jaxops.models._layers.texts import first_tokens


class _WithHead(Pretrained):
    def _build(self, remat: bool, rngs: nnx.Rngs) -> None:
        settings = self.settings
        self.deberta = DebertaModel(
            settings.config,
            dtype=settings.dtype,
            param_dtype=settings.param_dtype,
            remat=remat,
            implementation=settings.implementation,
            rngs=rngs,
        )

    def _scorer(self, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
        """A last projection, whose float32 sums are not rounded to `dtype`."""
        wide = jnp.promote_types(self.dtype, jnp.float32)
        return self.settings.linear(
            self.config.hidden_size, outputs, rngs, preferred_element_type=wide
        )


class DebertaForSequenceClassification(_WithHead):
    """Scores each text by its first real token."""

    _architecture = "ForSequenceClassification"
    _heads = ("pooler", "classifier")

    def _build(self, remat: bool, rngs: nnx.Rngs) -> None:
        super()._build(remat, rngs)
        config = self.config
        rate = config.hidden_dropout_prob if config.cls_dropout is None else config.cls_dropout
        self.pooler = Pooler(self.settings, rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs)
        self.classifier = self._scorer(config.num_labels, rngs)

    def __call__(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
        *,
        max_texts: int | None = None,
        **options: Any,
    ) -> LogitsOutput:
        """Returns `.logits`, `[B, labels]`, for each row's first text.

        With `max_texts=N` they are `[B, N, labels]`, for the texts that the mask numbers 1 to N,
        and 0 for those that a row lacks. The other arguments are those of `DebertaModel`.
        """
        if max_texts is not None and not is_count(max_texts):
            raise ValueError(
                f"max_texts must be a static integer of at least 1, but got {max_texts!r}."
            )
        encoded = self.deberta(input_ids, attention_mask, token_type_ids, **options)
        hidden, mode = encoded.last_hidden_state, _dropout_mode(options)
        mask = jnp.ones((1, 1), bool) if attention_mask is None else jnp.asarray(attention_mask)
        axis, pick = self.settings.sequence_axis, partial(jnp.take_along_axis, axis=1)
        first, present = first_tokens(whole_rows(axis, mask), max_texts)
        picked = across_slices(axis, pick, hidden, first[..., None], stays_split=False)
        pooled = self.pooler(picked, mode)
        logits = _logits(self.classifier, mode.apply(self.dropout, pooled))
        logits = logits[:, 0] if max_texts is None else jnp.where(present[..., None], logits, 0)
        return LogitsOutput(logits, **requested(encoded))


class DebertaForTokenClassification(_WithHead):
    """Scores each token."""

    _architecture = "ForTokenClassification"
    _heads = ("classifier",)

    def _build(self, remat: bool, rngs: nnx.Rngs) -> None:
        super()._build(remat, rngs)
        self.dropout = nnx.Dropout(self.config.hidden_dropout_prob, rngs=rngs)
        self.classifier = self._scorer(self.config.num_labels, rngs)

    def __call__(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
        **options: Any,
    ) -> LogitsOutput:
        """Returns `.logits`, `[B, S, labels]`. The arguments are those of `DebertaModel`."""
        encoded = self.deberta(input_ids, attention_mask, token_type_ids, **options)
        hidden = _dropout_mode(options).apply(self.dropout, encoded.last_hidden_state)
        return LogitsOutput(_logits(self.classifier, hidden), **requested(encoded))


class DebertaForQuestionAnswering(_WithHead):
    """Scores each token as the start and as the end of an answer."""

    _architecture = "ForQuestionAnswering"
    _heads = ("qa_outputs",)

    def _build(self, remat: bool, rngs: nnx.Rngs) -> None:
        if self.config.num_labels != 2:  # transformers sizes this head by the labels.
            self._change_settings(config=override(self.config, {"num_labels": 2}))
        super()._build(remat, rngs)
        self.qa_outputs = self._scorer(2, rngs)

    def __call__(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
        **options: Any,
    ) -> SpanOutput:
        """Returns `.start_logits` and `.end_logits`, `[B, S]`, for `DebertaModel`'s arguments."""
        encoded = self.deberta(input_ids, attention_mask, token_type_ids, **options)
        logits = _logits(self.qa_outputs, encoded.last_hidden_state)
        return SpanOutput(logits[..., 0], logits[..., 1], **requested(encoded))


class DebertaForMaskedLM(_WithHead):
    """Scores every word at each token, with the table of word embeddings as the decoder."""

    _architecture = "ForMaskedLM"
    _heads = ("cls",)

    def _build(self, remat: bool, rngs: nnx.Rngs) -> None:
        if not self.config.tie_word_embeddings and self.config.legacy:
            raise ValueError("DebertaForMaskedLM: tie_word_embeddings=False is not supported.")
        super()._build(remat, rngs)
        self.cls = nnx.Dict(predictions=Predictions(self.settings, rngs))

    def __call__(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
        **options: Any,
    ) -> LogitsOutput:
        """Returns `.logits`, `[B, S, vocab_size]`. The arguments are those of `DebertaModel`."""
        encoded = self.deberta(input_ids, attention_mask, token_type_ids, **options)
        words = self.deberta.embeddings.word_embeddings.embedding[...]
        logits = self.cls["predictions"](encoded.last_hidden_state, words)
        return LogitsOutput(logits, **requested(encoded))


class Pooler(nnx.Module):
    def __init__(self, settings: Settings, rngs: nnx.Rngs) -> None:
        config = settings.config
        self.activation = config.pooler_hidden_act
        self.dropout = nnx.Dropout(config.pooler_dropout, rngs=rngs)
        self.dense = settings.linear(config.hidden_size, config.hidden_size, rngs)

    def __call__(self, hidden: jax.Array, mode: DropoutMode) -> jax.Array:
        return activate(self.activation, project(self.dense, mode.apply(self.dropout, hidden)))


class Predictions(nnx.Module):
    def __init__(self, settings: Settings, rngs: nnx.Rngs) -> None:
        self.transform = Transform(settings.config.embedding_width, settings, rngs)
        self.bias = nnx.Param(jnp.zeros(settings.config.vocab_size, settings.param_dtype))

    def __call__(self, hidden: jax.Array, words: jax.Array) -> jax.Array:
        hidden = self.transform(hidden)
        wide = jnp.promote_types(hidden.dtype, jnp.float32)
        words = whole(words.astype(hidden.dtype))
        logits = jnp.einsum("bse,ve->bsv", hidden, words, preferred_element_type=wide)
        return (logits + whole(self.bias[...]).astype(wide)[None, None]).astype(jnp.float32)


class Transform(Intermediate):
    def __init__(self, width: int, settings: Settings, rngs: nnx.Rngs) -> None:
        super().__init__(width, settings, rngs)
        self.LayerNorm = LayerNorm(width, settings)

    def __call__(self, hidden: jax.Array) -> jax.Array:
        return self.LayerNorm(super().__call__(hidden))


def _dropout_mode(options: dict[str, Any]) -> DropoutMode:
    return DropoutMode(options.get("deterministic"), options.get("rngs"))


def _logits(scorer: nnx.Linear, hidden: jax.Array) -> jax.Array:
    return gathered(scorer)(hidden).astype(jnp.float32)
