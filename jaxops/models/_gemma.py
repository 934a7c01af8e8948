"""Gemma 3's text model, and so EmbeddingGemma. Each sublayer has a norm after it too."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx

from jaxops._checkpoint.config import MAX_COUNT, MAX_POSITION, MAX_VOCABULARY, MAX_WIDTH
from jaxops._checkpoint.fields import flag, integer, one_of, or_null, positive
from jaxops._checkpoint.rope import Rope, as_object, split_parameters, stated
from jaxops._checkpoint.warning import warn
from jaxops._layers.activations import ACTIVATIONS
from jaxops._layers.dropout import DropoutMode
from jaxops._layers.norm import OffsetRMSNorm
from jaxops._layers.pre_norm import GatedMlp, GroupedAttention, PreNormBlock
from jaxops.models._decoder.config import GLOBAL, LOCAL, DecoderCheckpoint, DecoderConfig
from jaxops.models._decoder.heads import LastTokenClassifier, NextTokenScorer, OnDecoder
from jaxops.models._decoder.model import DecoderModel

# What became of EmbeddingGemma's 512 in an older transformers, which saved the halved window.
_SHRUNK_WINDOWS = (257, 129, 65)


@dataclasses.dataclass(frozen=True, init=False)
class GemmaConfig(DecoderConfig):
    """`rope_theta` and `rope_scaling` are those of the global layers."""

    _unsupported = (*DecoderConfig._unsupported, "attn_logit_softcapping")
    _layer_rules = ("sliding_window_pattern",)

    model_type: str = one_of("gemma3_text", ("gemma3_text",))

    vocab_size: int = integer(262208, 1, MAX_VOCABULARY)
    pad_token_id: int | None = or_null(integer(0, -1, MAX_VOCABULARY))
    max_position_embeddings: int = integer(131072, 1, MAX_POSITION)
    tie_word_embeddings: bool = flag(True)

    hidden_size: int = integer(2304, 1, MAX_WIDTH)
    num_hidden_layers: int = integer(26, 1, MAX_COUNT)
    num_attention_heads: int = integer(8, 1, MAX_COUNT)
    intermediate_size: int = integer(9216, 1, 4 * MAX_WIDTH)
    hidden_act: str = one_of("gelu_pytorch_tanh", ACTIVATIONS)
    attention_bias: bool = flag(False)
    query_pre_attn_scalar: int = integer(256, 1, MAX_WIDTH)
    final_logit_softcapping: float | None = positive(None)

    use_bidirectional_attention: bool | None = or_null(flag(False))
    sliding_window_pattern: int = integer(6, 1, MAX_COUNT)
    rope_theta: float = positive(1e6)
    rope_local_base_freq: float = positive(1e4)

    @property
    def is_bidirectional(self) -> bool:
        return self.use_bidirectional_attention or super().is_bidirectional

    @property
    def window(self) -> int | None:
        if self.use_bidirectional_attention and self.sliding_window:
            return self.sliding_window // 2
        return super().window

    @property
    def score_scale(self) -> float:
        return float(self.query_pre_attn_scalar**-0.5)

    @property
    def longest_text(self) -> int | None:
        kinds = set(map(self.is_local, range(self.num_hidden_layers)))
        limits = (self.rope_of(is_local=kind).longest_text for kind in kinds)
        return min(filter(None, limits), default=None)

    def rope_of(self, *, is_local: bool) -> Rope:
        return self._rope(self.rope_local_base_freq, self._local_scaling) if is_local else self.rope

    @property
    def _local_scaling(self) -> Any:
        return (self._stated("rope_parameters") or {}).get(LOCAL)

    def _is_local(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    @classmethod
    def _overridden(cls, stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> Self:
        config = super()._overridden(stored, overrides)
        is_shrunk = config.use_bidirectional_attention and config.sliding_window in _SHRUNK_WINDOWS
        if is_shrunk and "sliding_window" not in overrides:
            warn(
                f"sliding_window = {config.sliding_window} is followed, as in transformers, but "
                "older versions of that halved it at each save. If this is EmbeddingGemma, set it "
                "to 512 in config.json, or long texts get other vectors than it was trained for."
            )
        return config

    @classmethod
    def _spellings(cls, model_type: Any) -> dict[str, str]:
        return super()._spellings(model_type) | {"hidden_act": "hidden_activation"}

    @classmethod
    def _known_names(cls) -> set[str]:
        return super()._known_names() | {"_sliding_window_pattern"}

    @classmethod
    def _in_old_spelling(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        """A scaling of the local layers has no old spelling, and stays in `rope_parameters`."""
        fields = dict(fields)
        by_type = as_object(fields.pop("rope_parameters", None))
        if by_type.keys() - {GLOBAL, LOCAL}:
            raise ValueError(f"rope_parameters must be by layer type, but got {by_type!r}.")
        new, old = as_object(by_type.get(GLOBAL)), as_object(fields.pop("rope_scaling", None))
        base, scaling = split_parameters(new | old)
        local_base, local_scaling = split_parameters(by_type.get(LOCAL))
        return fields | stated(
            rope_theta=base,
            rope_scaling=scaling,
            rope_local_base_freq=local_base,
            rope_parameters=local_scaling and {GLOBAL: {}, LOCAL: local_scaling},
        )

    def _completed(self, given: dict[str, Any]) -> dict[str, Any]:
        defaults = {"num_key_value_heads": 4, "head_dim": 256}
        return super()._completed(defaults | given | {"mlp_bias": None})

    def _check(self) -> None:
        self._check_rope(self.rope_local_base_freq, self._local_scaling)
        super()._check()


class GemmaCheckpoint(DecoderCheckpoint[GemmaConfig]):
    config_class = GemmaConfig
    architecture = "Gemma3Text"
    renamed: ClassVar = {
        **DecoderCheckpoint.renamed,
        "attn_output_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
    }


class CausalCheckpoint(GemmaCheckpoint):
    architecture = "Gemma3"


class GemmaModel(DecoderModel[GemmaConfig]):
    _checkpoint_class = GemmaCheckpoint

    def _block(self, rngs: nnx.Rngs) -> PreNormBlock:
        has_biases = self.config.attention_bias
        attention = GroupedAttention(
            self.settings,
            rngs,
            has_qkv_biases=has_biases,
            has_output_bias=has_biases,
            head_norm=OffsetRMSNorm,
        )
        mlp = GatedMlp(self.settings, rngs, use_bias=False)
        return PreNormBlock(
            attention=attention, feed_forward=mlp, norm=self._norm, norms_outputs=True
        )

    def _norm(self) -> OffsetRMSNorm:
        return OffsetRMSNorm(self.config.hidden_size, self.settings)

    def _word_scale(self) -> float:
        return float(self.config.hidden_size**0.5)


class _OnGemma(OnDecoder[GemmaConfig]):
    _checkpoint_class = GemmaCheckpoint
    _encoder_class = GemmaModel


class GemmaForSequenceClassification(_OnGemma, LastTokenClassifier[GemmaConfig]):
    pass


class GemmaForCausalLM(_OnGemma, NextTokenScorer[GemmaConfig]):
    _checkpoint_class = CausalCheckpoint

    def _score(self, hidden: jax.Array, mode: DropoutMode) -> jax.Array:
        logits, cap = super()._score(hidden, mode), self.config.final_logit_softcapping
        return logits if cap is None else cap * jnp.tanh(logits / cap)


MODELS = (GemmaModel, GemmaForSequenceClassification, GemmaForCausalLM)
