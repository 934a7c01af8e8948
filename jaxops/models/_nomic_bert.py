"""Nomic's BERT: rotary positions and SwiGLU, with no biases in its projections."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, cast

import numpy as np

from jaxops._checkpoint.config import MAX_POSITION, MAX_VOCABULARY
from jaxops._checkpoint.fields import fraction, integer, one_of, or_null, positive
from jaxops._checkpoint.known_settings import check_settings
from jaxops._checkpoint.rope import stated
from jaxops._checkpoint.warning import warn
from jaxops._layers.activations import ACTIVATIONS
from jaxops._layers.self_attention import SelfAttention
from jaxops.models import _rotary_bert
from jaxops.models._rotary_bert import QKV, RotaryBertCheckpoint, RotaryBertConfig

# The remote code's config extends GPT-2's. These are its words, and transformers' for the same.
_OLD_WORDS = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_positions": "max_position_embeddings",
    "activation_function": "hidden_act",
    "layer_norm_epsilon": "layer_norm_eps",
    "resid_pdrop": "hidden_dropout_prob",
    "attn_pdrop": "attention_probs_dropout_prob",
    "rotary_emb_base": "rope_theta",
}
_GATES = {"swiglu": "silu", "geglu": "gelu", "glu": "sigmoid"}
# With any other value of these, that code builds another model.
_FIXED: dict[str, tuple[Any, ...]] = {
    "activation_function": tuple(_GATES),
    "rotary_emb_fraction": (1,),
    **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "norm_mlp"), (False,)),
    **dict.fromkeys(("prenorm", "parallel_block", "use_rms_norm", "causal"), (False,)),
    **dict.fromkeys(("rotary_emb_interleaved", "rotary_head_dim"), (False,)),
    **dict.fromkeys(("rotary_emb_scale_base", "num_heads_kv"), (None,)),
}


@dataclasses.dataclass(frozen=True, init=False)
class NomicBertConfig(RotaryBertConfig):
    _remote_repositories = tuple(
        f"nomic-ai/nomic-{name}" for name in ("bert-2048", "embed-text-v1", "embed-text-v1.5")
    )
    _remote_classes = tuple(
        f"modeling_hf_nomic_bert.NomicBert{head}"
        for head in (*_rotary_bert.REMOTE_HEADS, "ForPreTraining")
    )

    model_type: str = one_of("nomic_bert", ("nomic_bert",))
    vocab_size: int = integer(30528, 1, MAX_VOCABULARY)
    pad_token_id: int | None = or_null(integer(0, -1, MAX_VOCABULARY))
    max_position_embeddings: int = integer(2048, 1, MAX_POSITION)
    rope_theta: float = positive(1000.0)
    hidden_act: str = one_of("silu", ACTIVATIONS)
    hidden_dropout_prob: float = fraction(0.0)

    @classmethod
    def _in_native_words(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Where a config has both words for a field, transformers' holds."""
        if layers := fields.get("moe_every_n_layers"):
            raise ValueError(
                f"A mixture of experts is not supported, but moe_every_n_layers is {layers!r}."
            )
        check_settings("config.json", fields, followed=fields, fixed=_FIXED)
        native = cls._in_old_spelling({n: x for n, x in fields.items() if n not in _OLD_WORDS})
        for old, value in stated(**{old: fields.get(old) for old in _OLD_WORDS}).items():
            name, meant = _OLD_WORDS[old], _GATES[value] if old == "activation_function" else value
            # Published configs have two lengths, of which neither is a limit.
            if native.setdefault(name, meant) != meant and old != "n_positions":
                warn(f"{old} = {value!r} is ignored, since {name} is {native[name]!r}.")
        factor = native.pop("rotary_scaling_factor", None)
        if factor and not (fields.get("rope_parameters") or fields.get("rope_scaling")):
            native["rope_scaling"] = {"rope_type": "dynamic", "factor": factor}
            native["max_position_embeddings"] = fields.get("max_trained_positions", 2048)
        multiple, words = native.pop("pad_vocab_size_multiple", None), native.get("vocab_size")
        if isinstance(multiple, int) and multiple > 0 and isinstance(words, int):
            native["vocab_size"] = words + -words % multiple
        return native


class NomicBertCheckpoint(RotaryBertCheckpoint):
    config_class = NomicBertConfig
    architecture, encoder_scope = "NomicBert", "nomic_bert."
    pretraining_scopes = ("cls.predictions.",)
    in_lm_head: ClassVar = {
        "cls.predictions.transform.LayerNorm.": "cls.predictions.transform.layer_norm."
    }
    published: ClassVar = {
        "bert": ("nomic_bert",),
        "emb_ln": ("embeddings.LayerNorm",),
        "encoder.layers": ("layers",),
        "attn.Wqkv": QKV,
        "attn.out_proj": ("self_attn.o_proj",),
        "norm1": ("post_attention_layernorm",),
        "fc11": ("up_proj",),
        "fc12": ("gate_proj",),
        "fc2": ("down_proj",),
        "norm2": ("post_mlp_layernorm",),
    }

    def __init__(self, config: Any, tensors: Mapping[str, Any], prefix: str = "") -> None:
        head = f"{prefix}cls.predictions."
        if (
            f"{head}transform.dense.weight" in tensors
            and f"{head}transform.dense.bias" not in tensors
        ):
            # The remote code's masked LM has no biases, where transformers' has.
            sizes = {"transform.dense.bias": config.hidden_size, "bias": config.vocab_size}
            zeros = {head + name: np.zeros(size, np.float32) for name, size in sizes.items()}
            tensors = collections.ChainMap(zeros, cast(dict[str, Any], tensors))
        super().__init__(config, tensors, prefix)


class Attention(SelfAttention):
    has_biases = False
    infers_as_base = True


class NomicBertModel(_rotary_bert.Model):
    _checkpoint_class = NomicBertCheckpoint
    _attention = Attention


class NomicBertForSequenceClassification(_rotary_bert.SequenceClassifier):
    _checkpoint_class, _encoder_class = NomicBertCheckpoint, NomicBertModel


class NomicBertForTokenClassification(_rotary_bert.TokenClassifier):
    _checkpoint_class, _encoder_class = NomicBertCheckpoint, NomicBertModel


class NomicBertForMaskedLM(_rotary_bert.MaskedLM):
    _checkpoint_class, _encoder_class = NomicBertCheckpoint, NomicBertModel


MODELS = (
    NomicBertModel,
    NomicBertForSequenceClassification,
    NomicBertForTokenClassification,
    NomicBertForMaskedLM,
)
