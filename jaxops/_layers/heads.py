"""The jobs of a head. A family supplies the encoder, and the modules after it."""

import dataclasses
from collections.abc import Sequence
from functools import reduce
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from jaxops._checkpoint.config import C
from jaxops._checkpoint.restore import parameters_of
from jaxops._checkpoint.tensors import Checkpoint
from jaxops._layers import pooling
from jaxops._layers.activations import activate
from jaxops._layers.batch import Batch, check_text_count
from jaxops._layers.dropout import NO_DROPOUT, DropoutMode
from jaxops._layers.encoder import EncoderModel
from jaxops._layers.feed_forward import Intermediate
from jaxops._layers.norm import LayerNorm
from jaxops._layers.outputs import EncoderOutput, LogitsOutput, SpanOutput, requested
from jaxops._layers.pretrained import Pretrained
from jaxops._layers.projections import (
    add_bias,
    all_gather,
    all_gathered,
    is_fusable,
    is_linear,
    project,
)
from jaxops._layers.selection import Pick
from jaxops._layers.settings import Settings
from jaxops._layers.sparse_head import WordLogits
from jaxops.core.arguments import is_count


class WithHead(Pretrained[C]):
    # The attribute that holds the encoder, and its class.
    _encoder_name: ClassVar[str]
    _encoder_class: type[EncoderModel[Any]]
    _is_per_text: ClassVar[bool] = False

    def _build(self, remat: bool, rngs: nnx.Rngs) -> None:
        encoder = self._encoder_class(self.config, **self.settings.options, remat=remat, rngs=rngs)
        setattr(self, self._encoder_name, encoder)
        self._build_head(rngs)

    def _build_head(self, rngs: nnx.Rngs) -> None:
        raise NotImplementedError

    def _score(self, hidden: jax.Array, mode: DropoutMode) -> jax.Array:
        """The head itself: float32 logits for each vector."""
        raise NotImplementedError

    def _apply(self, batch: Batch, mode: DropoutMode = NO_DROPOUT) -> jax.Array:
        """The logits: `[R, N, labels]` if the head `_is_per_text`, and else `[R, S, ...]`."""
        with mode.in_effect():
            return self._logits(self._encoder._apply(batch, mode, self._pick), batch, mode)

    @property
    def _pick(self) -> Pick | None:
        """Which token of each text the head reads. None for all, or for their mean."""
        return None

    def _call(self, *arrays: Any, **options: Any) -> tuple[jax.Array, EncoderOutput]:
        """As `_apply`, from a user's arguments, and with all that the encoder gave."""
        batch, request = self._encoder._read_call(*arrays, **options)
        encoded = self._encoder._run(batch, request)
        with request.mode.in_effect():
            return self._logits(encoded.last_hidden_state, batch, request.mode), encoded

    def _logits(self, hidden: jax.Array, batch: Batch, mode: DropoutMode) -> jax.Array:
        return self._score(hidden, mode)

    @property
    def _encoder(self) -> Any:
        return getattr(self, self._encoder_name)

    def _freeze(self) -> None:
        self._encoder._freeze()

    def _scorer(self, outputs: int, rngs: nnx.Rngs, **options: Any) -> nnx.Linear:
        """A last projection, whose float32 sums are not rounded to `dtype`."""
        wide = jnp.promote_types(self.dtype, jnp.float32)
        return self.settings.linear(
            self.config.hidden_size, outputs, rngs, preferred_element_type=wide, **options
        )


class _PerText(WithHead[C]):
    _is_per_text = True

    def __call__(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
        *,
        max_texts: int | None = None,
        **options: Any,
    ) -> LogitsOutput:
        """Returns `.logits`, `[B, labels]`, for rows of one text each.

        With `max_texts=N` they are `[B, N, labels]`, for the texts that the mask numbers 1 to N,
        and 0 for those that a row lacks. A row with more than N texts, or without `max_texts` more
        than one, is an error, or NaN if the mask is traced. The other arguments are the encoder's.
        """
        given = input_ids, attention_mask, token_type_ids
        logits, encoded = self._call(*given, max_texts, **options)
        if max_texts is None:
            check_text_count(attention_mask, None)
            logits = logits[:, 0]
        return LogitsOutput(logits, **requested(encoded))

    @property
    def _pick(self) -> Pick | None:
        raise NotImplementedError

    def _logits(self, hidden: jax.Array, batch: Batch, mode: DropoutMode) -> jax.Array:
        pooled = (self._pick or pooling.mean)(hidden, batch).astype(hidden.dtype)
        return batch.of_present_texts(self._score(pooled, mode))


class SequenceClassifier(_PerText[C]):
    _architecture = "ForSequenceClassification"

    @property
    def _pick(self) -> Pick | None:
        return pooling.first


class _PerToken(WithHead[C]):
    def __call__(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
        **options: Any,
    ) -> LogitsOutput:
        """Returns `.logits`, `[B, S, labels or words]`. The arguments are the encoder's."""
        logits, encoded = self._call(input_ids, attention_mask, token_type_ids, **options)
        return LogitsOutput(logits, **requested(encoded))


class TokenClassifier(_PerToken[C]):
    _architecture = "ForTokenClassification"


class _LanguageModel(WithHead[C]):
    def _trained_heads(self) -> tuple[str, ...]:
        return ()  # This one is part of the pretrained model, and may be tied to its words.

    @classmethod
    def _fitted_config(cls, checkpoint: Checkpoint[C]) -> C:
        if checkpoint.config.tie_word_embeddings and checkpoint.has_own_decoder:
            return dataclasses.replace(checkpoint.config, tie_word_embeddings=False)
        return checkpoint.config


class MaskedLM(_LanguageModel[C], _PerToken[C]):
    _architecture = "ForMaskedLM"
    _scores_every_word = True

    def _word_logits(self, batch: Batch, mode: DropoutMode = NO_DROPOUT) -> WordLogits:
        """`_apply`, but for its last product, which a sparse head takes in blocks."""
        with mode.in_effect():
            vectors = self._transform(self._encoder._apply(batch, mode))
        names, parameters = self._checkpoint_class, parameters_of(self)
        decoder: Any = reduce(getattr, names.decoder, self)
        if decoder is None or type(decoder) is TiedDecoder:
            (table,) = (x[...] for path, x in parameters.items() if path[1:] == names.words)
        elif is_linear(decoder):
            table = decoder.kernel[...].T
        else:
            raise ValueError(
                f"A sparse head needs a plain nnx.Linear decoder, not {type(decoder)}."
            )
        # BERT keeps its bias beside the decoder, and one that was put in its place may add another.
        paths = names.decoder_bias, (*names.decoder, "bias")
        biases = [all_gather(x[...]) for path, x in parameters.items() if path in paths]
        bias = reduce(jnp.add, biases) if biases else None
        return WordLogits(vectors, all_gather(table.astype(vectors.dtype)), bias)

    def _transform(self, hidden: jax.Array) -> jax.Array:
        """The head up to its decoder."""
        raise NotImplementedError


class CausalLM(_LanguageModel[C], _PerText[C]):
    """Scores the token that would follow each text, by its last real token. It generates nothing.

    It is called as a sequence classifier is, with words for labels:

        model.select_tokens([yes, no])
        model(ids, mask).logits  # [B, 2]

    Attributes:
        token_ids: the words that are scored, in order. None for the whole vocabulary.
    """

    _architecture = "ForCausalLM"
    token_ids: tuple[int, ...] | None = None

    def select_tokens(self, token_ids: Sequence[int] | None) -> None:
        """Scores only these words in all later calls, from their rows alone. None undoes that.

        The model keeps the other rows, and is saved whole.
        """
        words = self.config.vocab_size
        ids = given.tolist() if (given := np.asarray(token_ids)).ndim == 1 else []
        are_words = all(type(x) is int and 0 <= x < words for x in ids)
        if token_ids is not None and not (ids and are_words):
            raise ValueError(
                f"select_tokens: token_ids must list integers from 0 to {words - 1}, "
                f"but got {token_ids!r}."
            )
        self.token_ids = tuple(ids) or None

    def resize_token_embeddings(self, n: int, *, rngs: nnx.Rngs) -> None:
        if self.token_ids and is_count(n) and n <= (highest := max(self.token_ids)):
            raise ValueError(
                f"resize_token_embeddings: {n} words would leave out {highest}, which is selected."
            )
        super().resize_token_embeddings(n, rngs=rngs)

    @property
    def _scores_every_word(self) -> bool:
        return self.token_ids is None

    @property
    def _pick(self) -> Pick | None:
        return pooling.last


class SpanScorer(WithHead[C]):
    _architecture = "ForQuestionAnswering"

    def _build(self, remat: bool, rngs: nnx.Rngs) -> None:
        if self.config.num_labels != 2:  # transformers sizes this head by the labels.
            self._change_settings(
                config=self.config._overridden(self.config.to_dict(), {"num_labels": 2})
            )
        super()._build(remat, rngs)

    def __call__(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
        **options: Any,
    ) -> SpanOutput:
        """Returns `.start_logits` and `.end_logits`, `[B, S]`, for the encoder's arguments."""
        logits, encoded = self._call(input_ids, attention_mask, token_type_ids, **options)
        return SpanOutput(logits[..., 0], logits[..., 1], **requested(encoded))


class Pooler(nnx.Module):
    """BERT's summary of a text, from its first token's vector."""

    def __init__(self, settings: Settings[Any], rngs: nnx.Rngs) -> None:
        self.dense = settings.linear(settings.config.hidden_size, settings.config.hidden_size, rngs)

    def __call__(self, first: jax.Array) -> jax.Array:
        return activate("tanh", project(self.dense, first))


class Predictions(nnx.Module):
    """Scores every word, with the table of word embeddings as the decoder if it `is_tied`."""

    decoder: nnx.Linear | None = None

    def __init__(
        self,
        settings: Settings[Any],
        rngs: nnx.Rngs,
        *,
        is_tied: bool,
        activation: str | None = None,
    ) -> None:
        width, words = settings.config.embedding_width, settings.config.vocab_size
        self.transform = Transform(width, settings, rngs, activation)
        self.bias = nnx.Param(jnp.zeros(words, settings.param_dtype))
        if not is_tied:
            wide = jnp.promote_types(settings.dtype, jnp.float32)
            self.decoder = settings.linear(
                width, words, rngs, use_bias=False, preferred_element_type=wide
            )

    def __call__(self, hidden: jax.Array, words: nnx.Embed) -> jax.Array:
        hidden = self.transform(hidden)
        logits = (
            tied_logits(words, hidden)
            if self.decoder is None
            else all_gathered(self.decoder)(hidden)
        )
        return add_bias(logits, all_gather(self.bias[...])).astype(jnp.float32)


class Transform(Intermediate):
    def __init__(
        self, width: int, settings: Settings[Any], rngs: nnx.Rngs, activation: str | None
    ) -> None:
        super().__init__(width, settings, rngs, activation)
        self.LayerNorm = LayerNorm(width, settings)

    def __call__(self, hidden: jax.Array) -> jax.Array:
        return self.LayerNorm(super().__call__(hidden))


class TiedDecoder(nnx.Module):
    """What a decoder has of its own, if its kernel is the table of words."""

    bias: nnx.Param | None = None

    def __init__(self, settings: Settings[Any], *, use_bias: bool) -> None:
        if use_bias:
            self.bias = nnx.Param(jnp.zeros(settings.config.vocab_size, settings.param_dtype))

    def __call__(self, hidden: jax.Array, words: nnx.Embed) -> jax.Array:
        logits = tied_logits(words, hidden)
        if self.bias is not None:
            logits = add_bias(logits, all_gather(self.bias[...]))
        return logits.astype(jnp.float32)


def tied_logits(words: nnx.Embed, hidden: jax.Array, ids: Sequence[int] | None = None) -> jax.Array:
    """Each vector times each word's, or times those of `ids`, in at least float32."""
    table = all_gather(words.embedding[...])
    return _times_rows(hidden, table if ids is None else table[np.array(ids)])


def logits_of(scorer: Any, hidden: jax.Array, ids: Sequence[int] | None = None) -> jax.Array:
    """With `ids` only those outputs, and no others are computed unless the scorer was replaced."""
    if ids is not None and is_fusable(scorer) and scorer.bias is None:
        columns = all_gather(scorer.kernel[...])[:, np.array(ids)]
        return _times_rows(hidden, columns.T).astype(jnp.float32)
    logits: jax.Array = all_gathered(scorer)(hidden).astype(jnp.float32)
    return logits if ids is None else logits[..., np.array(ids)]


def _times_rows(hidden: jax.Array, rows: jax.Array) -> jax.Array:
    wide = jnp.promote_types(hidden.dtype, jnp.float32)
    return jnp.einsum("bse,ve->bsv", hidden, rows.astype(hidden.dtype), preferred_element_type=wide)
