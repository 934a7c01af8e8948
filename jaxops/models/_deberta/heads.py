"""DeBERTa under each of its four task heads."""

import jax
from flax import nnx

from jaxops._layers import heads
from jaxops._layers.activations import activate
from jaxops._layers.dropout import DropoutMode
from jaxops._layers.projections import project
from jaxops._layers.settings import Settings
from jaxops.models._deberta.config import DebertaConfig
from jaxops.models._deberta.model import DebertaModel
from jaxops.models._deberta.names import DebertaCheckpoint


class _OnDeberta(heads.WithHead[DebertaConfig]):
    _checkpoint_class = DebertaCheckpoint
    _encoder_name = "deberta"
    _encoder_class = DebertaModel
    deberta: DebertaModel


class DebertaForSequenceClassification(_OnDeberta, heads.SequenceClassifier[DebertaConfig]):
    """Scores each text by its first real token."""

    _heads = ("pooler", "classifier")

    def _build_head(self, rngs: nnx.Rngs) -> None:
        config = self.config
        rate = config.hidden_dropout_prob if config.cls_dropout is None else config.cls_dropout
        self.pooler = Pooler(self.settings, rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs)
        self.classifier = self._scorer(config.num_labels, rngs)

    def _score(self, hidden: jax.Array, mode: DropoutMode) -> jax.Array:
        return heads.logits_of(self.classifier, mode.apply(self.dropout, self.pooler(hidden, mode)))


class DebertaForTokenClassification(_OnDeberta, heads.TokenClassifier[DebertaConfig]):
    """Scores each token."""

    _heads = ("classifier",)

    def _build_head(self, rngs: nnx.Rngs) -> None:
        self.dropout = nnx.Dropout(self.config.hidden_dropout_prob, rngs=rngs)
        self.classifier = self._scorer(self.config.num_labels, rngs)

    def _score(self, hidden: jax.Array, mode: DropoutMode) -> jax.Array:
        return heads.logits_of(self.classifier, mode.apply(self.dropout, hidden))


class DebertaForQuestionAnswering(_OnDeberta, heads.SpanScorer[DebertaConfig]):
    """Scores each token as the start and as the end of an answer."""

    _heads = ("qa_outputs",)

    def _build_head(self, rngs: nnx.Rngs) -> None:
        self.qa_outputs = self._scorer(2, rngs)

    def _score(self, hidden: jax.Array, mode: DropoutMode) -> jax.Array:
        return heads.logits_of(self.qa_outputs, hidden)


class DebertaForMaskedLM(_OnDeberta, heads.MaskedLM[DebertaConfig]):
    """Scores every word at each token."""

    _heads = ("cls",)

    def _build_head(self, rngs: nnx.Rngs) -> None:
        is_tied = self.config.tie_word_embeddings or not self.config.legacy
        self.cls = nnx.Dict(predictions=heads.Predictions(self.settings, rngs, is_tied=is_tied))

    def _score(self, hidden: jax.Array, mode: DropoutMode) -> jax.Array:
        return self.cls["predictions"](hidden, self.deberta.embeddings.word_embeddings)

    def _transform(self, hidden: jax.Array) -> jax.Array:
        return self.cls["predictions"].transform(hidden)


class Pooler(nnx.Module):
    def __init__(self, settings: Settings[DebertaConfig], rngs: nnx.Rngs) -> None:
        config = settings.config
        self.activation = config.pooler_hidden_act
        self.dropout = nnx.Dropout(config.pooler_dropout, rngs=rngs)
        self.dense = settings.linear(config.hidden_size, config.hidden_size, rngs)

    def __call__(self, hidden: jax.Array, mode: DropoutMode) -> jax.Array:
        return activate(self.activation, project(self.dense, mode.apply(self.dropout, hidden)))
