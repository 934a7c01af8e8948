"""BERT and its relatives under each of the four task heads."""

from typing import Any, ClassVar

import jax
from flax import nnx

from jaxops._checkpoint.tensors import Checkpoint
from jaxops._layers import heads
from jaxops._layers.activations import activate
from jaxops._layers.dropout import DropoutMode
from jaxops._layers.projections import project
from jaxops.models._bert.config import BertConfig
from jaxops.models._bert.model import BertModel, PooledBertModel
from jaxops.models._bert.names import BertCheckpoint, SequenceCheckpoint


class _OnBert(heads.WithHead[BertConfig]):
    _checkpoint_class = BertCheckpoint
    _encoder_name = "bert"
    _encoder_class = BertModel
    bert: Any

    def _dropout(self, rate: float | None, rngs: nnx.Rngs) -> nnx.Dropout:
        return nnx.Dropout(self.config.hidden_dropout_prob if rate is None else rate, rngs=rngs)


class BertForSequenceClassification(_OnBert, heads.SequenceClassifier[BertConfig]):
    _checkpoint_class = SequenceCheckpoint
    _heads: ClassVar[tuple[str, ...]] = ("pre_classifier", "classifier")

    @classmethod
    def _class_for(cls, config: BertConfig, checkpoint: Checkpoint[BertConfig] | None) -> Any:
        return (
            BertForSequenceClassification if config.variant.pre_classifier else PooledBertClassifier
        )

    def _build_head(self, rngs: nnx.Rngs) -> None:
        config = self.config
        if config.variant.pre_classifier:
            self.pre_classifier = self.settings.linear(config.hidden_size, config.hidden_size, rngs)
        self.dropout = self._dropout(config.classifier_dropout, rngs)
        self.classifier = self._scorer(config.num_labels, rngs)

    def _score(self, hidden: jax.Array, mode: DropoutMode) -> jax.Array:
        return heads.logits_of(
            self.classifier, mode.apply(self.dropout, self._summary(hidden, mode))
        )

    def _summary(self, first: jax.Array, mode: DropoutMode) -> jax.Array:
        variant = self.config.variant
        if variant.drops_before_head:
            first = mode.apply(self.dropout, first)
        return activate(str(variant.pre_classifier), project(self.pre_classifier, first))


class PooledBertClassifier(BertForSequenceClassification):
    """BERT itself has the head's first projection in its encoder."""

    _encoder_class = PooledBertModel
    _heads = ("bert.pooler", "classifier")

    def _summary(self, first: jax.Array, mode: DropoutMode) -> jax.Array:
        return self.bert.pooler(first)


class BertForTokenClassification(_OnBert, heads.TokenClassifier[BertConfig]):
    _heads = ("classifier",)

    def _build_head(self, rngs: nnx.Rngs) -> None:
        config = self.config
        # DistilBERT's rate for classifiers is that of sequences alone.
        rate = None if config.model_type == "distilbert" else config.classifier_dropout
        self.dropout = self._dropout(rate, rngs)
        self.classifier = self._scorer(config.num_labels, rngs)

    def _score(self, hidden: jax.Array, mode: DropoutMode) -> jax.Array:
        return heads.logits_of(self.classifier, mode.apply(self.dropout, hidden))


class BertForQuestionAnswering(_OnBert, heads.SpanScorer[BertConfig]):
    _heads = ("qa_outputs",)

    def _build_head(self, rngs: nnx.Rngs) -> None:
        self.dropout = self._dropout(self.config.qa_dropout or 0.0, rngs)
        self.qa_outputs = self._scorer(2, rngs)

    def _score(self, hidden: jax.Array, mode: DropoutMode) -> jax.Array:
        return heads.logits_of(self.qa_outputs, mode.apply(self.dropout, hidden))


class BertForMaskedLM(_OnBert, heads.MaskedLM[BertConfig]):
    _heads = ("cls",)

    def _build_head(self, rngs: nnx.Rngs) -> None:
        config = self.config
        predictions = heads.Predictions(
            self.settings,
            rngs,
            is_tied=config.tie_word_embeddings,
            activation=config.variant.transform_activation,
        )
        self.cls = nnx.Dict(predictions=predictions)

    def _score(self, hidden: jax.Array, mode: DropoutMode) -> jax.Array:
        return self.cls["predictions"](hidden, self.bert.embeddings.word_embeddings)
