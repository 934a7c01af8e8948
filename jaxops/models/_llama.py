"""Llama, Mistral, Qwen2 and Qwen3: one causal model, whose types differ only in data."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import jax
from flax import nnx

from jaxops._checkpoint.config import MAX_COUNT
from jaxops._checkpoint.fields import flag, fraction, integer, one_of
from jaxops._layers import heads
from jaxops._layers.dropout import DropoutMode
from jaxops._layers.norm import RMSNorm
from jaxops._layers.pre_norm import GatedMlp, GroupedAttention, PreNormBlock
from jaxops.models._decoder.config import DecoderCheckpoint, DecoderConfig
from jaxops.models._decoder.heads import LastTokenClassifier, NextTokenScorer, OnDecoder
from jaxops.models._decoder.model import DecoderModel


@dataclasses.dataclass(frozen=True)
class Variant:
    architecture: str
    # Where they differ from `LlamaConfig`'s, and the fields that transformers does not read.
    defaults: Mapping[str, Any]
    unread: tuple[str, ...]
    norms_heads: bool = False
    has_qkv_biases: bool = False
    # What a reader of answers calls its encoder.
    reader_scope: str = "transformer."


_QWEN = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "max_window_layers": 28,
}
_OF_QWEN = ("use_sliding_window", "max_window_layers")
VARIANTS = {
    "llama": Variant(
        "Llama",
        {"attention_bias": False, "mlp_bias": False},
        unread=("sliding_window", "layer_types", *_OF_QWEN),
    ),
    "mistral": Variant(
        "Mistral",
        {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072},
        unread=("attention_bias", "mlp_bias", *_OF_QWEN),
        reader_scope="model.",
    ),
    "qwen2": Variant("Qwen2", _QWEN, unread=("attention_bias", "mlp_bias"), has_qkv_biases=True),
    "qwen3": Variant(
        "Qwen3",
        _QWEN | {"head_dim": 128, "attention_bias": False},
        unread=("mlp_bias",),
        norms_heads=True,
    ),
}


@dataclasses.dataclass(frozen=True, init=False)
class LlamaConfig(DecoderConfig):
    _layer_rules = _OF_QWEN

    model_type: str = one_of("llama", VARIANTS)
    use_sliding_window: bool | None = flag(None)
    max_window_layers: int | None = integer(None, 0, MAX_COUNT)

    # A tagger's. It takes the first of the two rates that is stated.
    classifier_dropout: float | None = fraction(None)
    hidden_dropout: float | None = fraction(None)
    token_classification_bias: bool | None = flag(None)

    @property
    def variant(self) -> Variant:
        return VARIANTS[self.model_type]

    @property
    def _suits_fp8(self) -> bool:
        return self.model_type == "llama"

    def _is_local(self, layer: int) -> bool:
        return self.sliding_window is not None and layer >= (self.max_window_layers or 0)

    @classmethod
    def _equal_code(cls, fields: Mapping[str, Any]) -> Collection[str]:
        """gte-Qwen2's code has no causal mask, so it equals ours only if the config says so too."""
        if fields.get("model_type") != "qwen2" or fields.get("is_causal") is not False:
            return ()
        endings = "Model", "ForCausalLM", "ForSequenceClassification"
        return [f"modeling_qwen.Qwen2{ending}" for ending in endings]

    def _completed(self, given: dict[str, Any]) -> dict[str, Any]:
        variant = VARIANTS.get(str(given.get("model_type")), VARIANTS["llama"])
        given = {**variant.defaults, **given, **dict.fromkeys(variant.unread)}
        if "use_sliding_window" in variant.defaults and not given["use_sliding_window"]:
            given["sliding_window"] = None
        return super()._completed(given)

    def _check(self) -> None:
        super()._check()
        if self._stated("use_bidirectional_attention") and not self.is_bidirectional:
            raise ValueError(
                f"use_bidirectional_attention is not a field of {self.model_type}, and "
                "transformers would ignore it. To attend both ways, pass is_causal=False."
            )


class LlamaCheckpoint(DecoderCheckpoint[LlamaConfig]):
    config_class = LlamaConfig

    def __init__(self, config: LlamaConfig, tensors: Mapping[str, Any], prefix: str = "") -> None:
        super().__init__(config, tensors, prefix)
        self.architecture = config.variant.architecture


class ReaderCheckpoint(LlamaCheckpoint):
    def __init__(self, config: LlamaConfig, tensors: Mapping[str, Any], prefix: str = "") -> None:
        super().__init__(config, tensors, prefix)
        self.encoder_scope = config.variant.reader_scope


class LlamaModel(DecoderModel[LlamaConfig]):
    _checkpoint_class = LlamaCheckpoint

    def _block(self, rngs: nnx.Rngs) -> PreNormBlock:
        config, variant = self.config, self.config.variant
        attention = GroupedAttention(
            self.settings,
            rngs,
            has_qkv_biases=variant.has_qkv_biases or bool(config.attention_bias),
            has_output_bias=bool(config.attention_bias),
            head_norm=RMSNorm if variant.norms_heads else None,
        )
        mlp = GatedMlp(self.settings, rngs, use_bias=bool(config.mlp_bias))
        return PreNormBlock(attention=attention, feed_forward=mlp, norm=self._norm)


class _OnLlama(OnDecoder[LlamaConfig]):
    _checkpoint_class = LlamaCheckpoint
    _encoder_class = LlamaModel


class LlamaForSequenceClassification(_OnLlama, LastTokenClassifier[LlamaConfig]):
    pass


class LlamaForCausalLM(_OnLlama, NextTokenScorer[LlamaConfig]):
    pass


class LlamaForTokenClassification(_OnLlama, heads.TokenClassifier[LlamaConfig]):
    _heads = ("classifier",)

    def _build_head(self, rngs: nnx.Rngs) -> None:
        config = self.config
        rates = config.classifier_dropout, config.hidden_dropout, 0.1
        self.dropout = nnx.Dropout(next(rate for rate in rates if rate is not None), rngs=rngs)
        has_bias = config.token_classification_bias is not False
        self.classifier = self._scorer(config.num_labels, rngs, use_bias=has_bias)

    def _score(self, hidden: jax.Array, mode: DropoutMode) -> jax.Array:
        return heads.logits_of(self.classifier, mode.apply(self.dropout, hidden))


class LlamaForQuestionAnswering(_OnLlama, heads.SpanScorer[LlamaConfig]):
    _checkpoint_class = ReaderCheckpoint
    _heads = ("qa_outputs",)

    def _build_head(self, rngs: nnx.Rngs) -> None:
        self.qa_outputs = self._scorer(2, rngs)

    def _score(self, hidden: jax.Array, mode: DropoutMode) -> jax.Array:
        return heads.logits_of(self.qa_outputs, hidden)


MODELS = (
    LlamaModel,
    LlamaForSequenceClassification,
    LlamaForTokenClassification,
    LlamaForQuestionAnswering,
    LlamaForCausalLM,
)
