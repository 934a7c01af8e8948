"""ModernBERT under each of the four task heads, which all start alike."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxops._layers import heads, pooling
from jaxops._layers.activations import activate
from jaxops._layers.batch import Batch
from jaxops._layers.dropout import DropoutMode
from jaxops._layers.projections import add_bias, all_gather, project
from jaxops._layers.settings import Settings
from jaxops.models._modernbert.config import ModernBertConfig
from jaxops.models._modernbert.model import (
    ModernBertModel,
    norm,
    output_initializer,
)
from jaxops.models._modernbert.names import ModernBertCheckpoint


class _OnModernBert(heads.WithHead[ModernBertConfig]):
    _checkpoint_class = ModernBertCheckpoint
    _encoder_name = "model"
    _encoder_class = ModernBertModel
    model: ModernBertModel


class _Classifier(_OnModernBert):
    _heads = ("head", "classifier")

    def _build_head(self, rngs: nnx.Rngs) -> None:
        config = self.config
        self.head = Head(self.settings, rngs)
        self.drop = nnx.Dropout(config.classifier_dropout, rngs=rngs)
        start = config._initializer(config.hidden_size**-0.5)
        self.classifier = self._scorer(config.num_labels, rngs, kernel_init=start)

    def _score(self, hidden: jax.Array, mode: DropoutMode) -> jax.Array:
        return heads.logits_of(self.classifier, mode.apply(self.drop, self.head(hidden)))


class ModernBertForSequenceClassification(_Classifier, heads.SequenceClassifier[ModernBertConfig]):
    def _pool(self, hidden: jax.Array, batch: Batch) -> jax.Array:
        pool = pooling.mean if self.config.classifier_pooling == "mean" else pooling.first
        return pool(hidden, batch).astype(hidden.dtype)


class ModernBertForTokenClassification(_Classifier, heads.TokenClassifier[ModernBertConfig]):
    pass


class ModernBertForQuestionAnswering(_Classifier, heads.SpanScorer[ModernBertConfig]):
    pass


class ModernBertForMaskedLM(_OnModernBert, heads.MaskedLM[ModernBertConfig]):
    _heads = ("head", "decoder")
    decoder: nnx.Module

    def _build_head(self, rngs: nnx.Rngs) -> None:
        config = self.config
        self.head = Head(self.settings, rngs)
        if config.tie_word_embeddings:
            self.decoder = TiedDecoder(self.settings)
        else:
            self.decoder = self._scorer(
                config.vocab_size,
                rngs,
                use_bias=config.decoder_bias,
                kernel_init=output_initializer(config),
            )

    def _score(self, hidden: jax.Array, mode: DropoutMode) -> jax.Array:
        if isinstance(self.decoder, TiedDecoder):
            return self.decoder(self.head(hidden), self.model.embeddings.tok_embeddings)
        return heads.logits_of(self.decoder, self.head(hidden))


class Head(nnx.Module):
    def __init__(self, settings: Settings[ModernBertConfig], rngs: nnx.Rngs) -> None:
        config = settings.config
        self.activation = config.classifier_activation
        width, start = config.hidden_size, output_initializer(config)
        self.dense = settings.linear(
            width, width, rngs, use_bias=config.classifier_bias, kernel_init=start
        )
        self.norm = norm(settings)

    def __call__(self, hidden: jax.Array) -> jax.Array:
        return self.norm(activate(self.activation, project(self.dense, hidden)))


class TiedDecoder(nnx.Module):
    bias: nnx.Param | None = None

    def __init__(self, settings: Settings[ModernBertConfig]) -> None:
        if settings.config.decoder_bias:
            self.bias = nnx.Param(jnp.zeros(settings.config.vocab_size, settings.param_dtype))

    def __call__(self, hidden: jax.Array, words: nnx.Embed) -> jax.Array:
        logits = heads.tied_logits(words, hidden)
        if self.bias is not None:
            logits = add_bias(logits, all_gather(self.bias[...]))
        return logits.astype(jnp.float32)
