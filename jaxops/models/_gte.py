"""GTE, whose remote code calls it "new": BERT with rotary positions and GEGLU."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
from flax import nnx

from jaxops._checkpoint.config import MAX_POSITION, MAX_VOCABULARY
from jaxops._checkpoint.fields import fraction, integer, one_of, or_null, positive
from jaxops._checkpoint.known_settings import check_settings
from jaxops._layers.activations import ACTIVATIONS
from jaxops._layers.dropout import mode_in_effect
from jaxops._layers.feed_forward import GatedIntermediate
from jaxops._layers.settings import Settings
from jaxops.models import _rotary_bert
from jaxops.models._rotary_bert import QKV, RotaryBertCheckpoint, RotaryBertConfig

# The remote code's defaults, where they are not transformers'.
_OLD_DEFAULTS = {
    "vocab_size": 30528,
    "max_position_embeddings": 2048,
    "rope_theta": 10000.0,
    "pad_token_id": None,
}
# With any other value of these, that code builds another model.
_FIXED: dict[str, tuple[Any, ...]] = {
    "position_embedding_type": ("rope",),
    "layer_norm_type": ("layer_norm",),
    "logn_attention_scale": (False,),
}


@dataclasses.dataclass(frozen=True, init=False)
class GteConfig(RotaryBertConfig):
    _remote_repositories = ("Alibaba-NLP/new-impl", "Snowflake/snowflake-arctic-embed-m-v2.0")
    _remote_classes = tuple(
        model + head
        for model in ("modeling.New", "modeling_hf_alibaba_nlp_gte.Gte")
        for head in (*_rotary_bert.REMOTE_HEADS, "ForMaskedLM")
    )

    model_type: str = one_of("gte", ("gte",))
    vocab_size: int = integer(250048, 1, MAX_VOCABULARY)
    type_vocab_size: int = integer(1, 0, MAX_VOCABULARY)
    pad_token_id: int | None = or_null(integer(1, -1, MAX_VOCABULARY))
    max_position_embeddings: int = integer(8192, 1, MAX_POSITION)
    rope_theta: float = positive(160000.0)
    hidden_act: str = one_of("gelu", ACTIVATIONS)
    hidden_dropout_prob: float = fraction(0.1)

    @classmethod
    def _in_native_words(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        check_settings("config.json", fields, followed=fields, fixed=_FIXED)
        native = dict(fields)
        if fields.get("model_type") == "new":
            native = _OLD_DEFAULTS | native | {"model_type": "gte"}
        for name in ("rope_scaling", "rope_parameters"):
            given = native.get(name)
            if isinstance(given, Mapping) and "ntk" in map(given.get, ("type", "rope_type")):
                native[name] = cls._ntk_as_linear(given, native)
        return native

    @classmethod
    def _ntk_as_linear(cls, ntk: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
        """By a factor f, the base grows f times, and every frequency is divided by f^(2 / D)."""
        names = ("rope_theta", "hidden_size", "num_attention_heads", "factor")
        values: list[Any] = [
            {**fields, **ntk}.get(name, getattr(cls, name, None)) for name in names
        ]
        if not all(isinstance(x, numbers.Real) and float(x) >= 1 for x in values):
            raise ValueError(
                f"The ntk rope_scaling needs {', '.join(names)} of at least 1, but got {values}."
            )
        followed = ("type", "rope_type", "factor", "rope_theta")
        check_settings("The ntk rope_scaling", ntk, followed=followed, fixed={"mixed_b": [None]})
        base, width, heads, factor = values
        slowed = factor ** (2 * heads / width)
        return {"rope_type": "linear", "rope_theta": base * factor, "factor": slowed}


class GteCheckpoint(RotaryBertCheckpoint):
    config_class = GteConfig
    architecture, encoder_scope = "Gte", "gte."
    pretraining_scopes = ("lm_head.",)
    in_lm_head: ClassVar = {
        "cls.predictions.transform.LayerNorm.": "lm_head.layer_norm.",
        "cls.predictions.transform.": "lm_head.",
        "cls.predictions.decoder.": "lm_head.decoder.",
        "cls.predictions.": "lm_head.decoder.",
    }
    published: ClassVar = {
        "new": ("gte",),
        "encoder.layer": ("layers",),
        "attention.qkv_proj": QKV,
        "attention": ("self_attn",),
        "attn_ln": ("post_attention_layernorm",),
        "up_gate_proj": ("up_proj", "gate_proj"),
        "mlp_ln": ("post_mlp_layernorm",),
        "lm_head.norm": ("lm_head.layer_norm",),
    }


class Intermediate(GatedIntermediate):
    infers_as_base = True

    def __init__(self, width: int, settings: Settings[GteConfig], rngs: nnx.Rngs) -> None:
        super().__init__(width, settings, rngs)
        self.dropout = nnx.Dropout(settings.config.hidden_dropout_prob, rngs=rngs)

    def __call__(self, hidden: jax.Array) -> jax.Array:
        return mode_in_effect().apply(self.dropout, super().__call__(hidden))


class GteModel(_rotary_bert.Model):
    _checkpoint_class = GteCheckpoint
    _feed_forward = Intermediate


class GteForSequenceClassification(_rotary_bert.SequenceClassifier):
    _checkpoint_class, _encoder_class = GteCheckpoint, GteModel


class GteForTokenClassification(_rotary_bert.TokenClassifier):
    _checkpoint_class, _encoder_class = GteCheckpoint, GteModel


class GteForMaskedLM(_rotary_bert.MaskedLM):
    _checkpoint_class, _encoder_class = GteCheckpoint, GteModel
    _activation = "gelu"


MODELS = (GteModel, GteForSequenceClassification, GteForTokenClassification, GteForMaskedLM)
