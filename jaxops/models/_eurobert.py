"""EuroBERT: Llama's block without the causal mask, and an encoder's heads."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import jax
from flax import nnx

from jaxops._checkpoint.config import MAX_COUNT, MAX_POSITION, MAX_VOCABULARY, MAX_WIDTH
from jaxops._checkpoint.fields import flag, fraction, integer, one_of, or_null
from jaxops._layers import heads, pooling
from jaxops._layers.activations import activate
from jaxops._layers.batch import Batch
from jaxops._layers.dropout import DropoutMode
from jaxops._layers.pre_norm import GatedMlp, GroupedAttention, PreNormBlock
from jaxops._layers.projections import project
from jaxops._layers.selection import Pick
from jaxops.models._decoder.config import DecoderCheckpoint, DecoderConfig
from jaxops.models._decoder.heads import OnDecoder
from jaxops.models._decoder.model import DecoderModel


@dataclasses.dataclass(frozen=True, init=False)
class EuroBertConfig(DecoderConfig):
    model_type: str = one_of("eurobert", ("eurobert",))

    vocab_size: int = integer(128256, 1, MAX_VOCABULARY)
    pad_token_id: int | None = or_null(integer(128001, -1, MAX_VOCABULARY))
    max_position_embeddings: int = integer(8192, 1, MAX_POSITION)

    hidden_size: int = integer(768, 1, MAX_WIDTH)
    num_hidden_layers: int = integer(12, 1, MAX_COUNT)
    num_attention_heads: int = integer(12, 1, MAX_COUNT)
    intermediate_size: int = integer(3072, 1, 4 * MAX_WIDTH)
    layer_norm_eps: float = fraction(1e-5)
    attention_bias: bool = flag(False)
    mlp_bias: bool = flag(False)
    sliding_window: int | None = integer(None, 1, MAX_POSITION)

    classifier_pooling: str = one_of("late", ("bos", "mean", "late"))

    @property
    def is_bidirectional(self) -> bool:
        return True

    @classmethod
    def _equal_code(cls, fields: Mapping[str, Any]) -> Collection[str]:
        """The code that came with the first checkpoints, which transformers has since taken in."""
        others = ("PreTrainedModel", "ForQuestionAnswering")  # Neither is ever loaded here.
        endings = (*(model._architecture for model in MODELS), *others)
        return [f"modeling_eurobert.EuroBert{ending}" for ending in endings]

    def _completed(self, given: dict[str, Any]) -> dict[str, Any]:
        given = given | {"sliding_window": None, "layer_types": None}
        if "clf_pooling" in given:  # That code's name for it.
            given.setdefault("classifier_pooling", given.pop("clf_pooling"))
        return super()._completed(given)


class EuroBertCheckpoint(DecoderCheckpoint[EuroBertConfig]):
    config_class = EuroBertConfig
    architecture = "EuroBert"
    task_scopes = ("dense.", "classifier.")
    renamed: ClassVar = {**DecoderCheckpoint.renamed, "classifier": "classifier"}


class EuroBertModel(DecoderModel[EuroBertConfig]):
    _checkpoint_class = EuroBertCheckpoint

    def _block(self, rngs: nnx.Rngs) -> PreNormBlock:
        settings, has_biases = self.settings, self.config.attention_bias
        return PreNormBlock(
            attention=GroupedAttention(
                settings, rngs, has_qkv_biases=has_biases, has_output_bias=has_biases
            ),
            feed_forward=GatedMlp(settings, rngs, use_bias=self.config.mlp_bias),
            norm=self._norm,
        )


class _OnEuroBert(OnDecoder[EuroBertConfig]):
    _checkpoint_class = EuroBertCheckpoint
    _encoder_class = EuroBertModel


class EuroBertForSequenceClassification(_OnEuroBert, heads.SequenceClassifier[EuroBertConfig]):
    _heads = ("dense", "classifier")

    def _build_head(self, rngs: nnx.Rngs) -> None:
        self.dense = self.settings.linear(self.config.hidden_size, self.config.hidden_size, rngs)
        self.classifier = self._scorer(self.config.num_labels, rngs)

    def _logits(self, hidden: jax.Array, batch: Batch, mode: DropoutMode) -> jax.Array:
        if self.config.classifier_pooling == "late":
            return pooling.mean(self._score(hidden, mode), batch)
        return super()._logits(hidden, batch, mode)

    @property
    def _pick(self) -> Pick | None:
        return pooling.first if self.config.classifier_pooling == "bos" else None

    def _score(self, hidden: jax.Array, mode: DropoutMode) -> jax.Array:
        return heads.logits_of(self.classifier, activate("gelu", project(self.dense, hidden)))


class EuroBertForTokenClassification(_OnEuroBert, heads.TokenClassifier[EuroBertConfig]):
    _heads = ("classifier",)

    def _build_head(self, rngs: nnx.Rngs) -> None:
        self.classifier = self._scorer(self.config.num_labels, rngs)

    def _score(self, hidden: jax.Array, mode: DropoutMode) -> jax.Array:
        return heads.logits_of(self.classifier, hidden)


class EuroBertForMaskedLM(_OnEuroBert, heads.MaskedLM[EuroBertConfig]):
    _heads = ("lm_head",)
    lm_head: nnx.Module

    def _build_head(self, rngs: nnx.Rngs) -> None:
        config = self.config
        if config.tie_word_embeddings:
            self.lm_head = heads.TiedDecoder(self.settings, use_bias=config.mlp_bias)
        else:
            self.lm_head = self._scorer(config.vocab_size, rngs, use_bias=config.mlp_bias)

    def _transform(self, hidden: jax.Array) -> jax.Array:
        return hidden

    def _score(self, hidden: jax.Array, mode: DropoutMode) -> jax.Array:
        if isinstance(self.lm_head, heads.TiedDecoder):
            return self.lm_head(hidden, self.model.embed_tokens)
        return heads.logits_of(self.lm_head, hidden)


MODELS = (
    EuroBertModel,
    EuroBertForSequenceClassification,
    EuroBertForTokenClassification,
    EuroBertForMaskedLM,
)
