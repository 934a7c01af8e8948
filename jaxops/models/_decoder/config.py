"""The fields and the tensor names of every model that has Llama's block."""

import dataclasses
import functools
import numbers
from collections.abc import Mapping
from typing import Any, ClassVar, Self, TypeVar

from jaxops._checkpoint.config import MAX_COUNT, MAX_POSITION, MAX_VOCABULARY, MAX_WIDTH
from jaxops._checkpoint.fields import flag, fraction, integer, list_of, one_of, or_null
from jaxops._checkpoint.rope import Rope, RotaryConfig
from jaxops._checkpoint.tensors import Checkpoint, ParameterPath, torch_name
from jaxops._layers.activations import ACTIVATIONS

GLOBAL, LOCAL = "full_attention", "sliding_attention"
D = TypeVar("D", bound="DecoderConfig")


@dataclasses.dataclass(frozen=True, init=False)
class DecoderConfig(RotaryConfig):
    """Names are those of transformers, and defaults Llama's. A field that a type lacks is None."""

    _unsupported = (*RotaryConfig._unsupported, "rope_interleaved", "add_cross_attention")
    _most_parameters = 2**37
    # The fields from which `layer_types` follows, where it is not stated.
    _layer_rules: ClassVar[tuple[str, ...]] = ()

    vocab_size: int = integer(32000, 1, MAX_VOCABULARY)
    pad_token_id: int | None = integer(None, -1, MAX_VOCABULARY)
    max_position_embeddings: int = integer(2048, 1, MAX_POSITION)
    tie_word_embeddings: bool = flag(False)

    hidden_size: int = integer(4096, 1, MAX_WIDTH)
    num_hidden_layers: int = integer(32, 1, MAX_COUNT)
    num_attention_heads: int = integer(32, 1, MAX_COUNT)
    num_key_value_heads: int = integer(None, 1, MAX_COUNT)
    head_dim: int = integer(None, 1, MAX_WIDTH)
    intermediate_size: int = integer(11008, 1, 4 * MAX_WIDTH)
    hidden_act: str = one_of("silu", ACTIVATIONS)
    layer_norm_eps: float = fraction(1e-6)
    attention_bias: bool | None = flag(None)
    mlp_bias: bool | None = flag(None)

    is_causal: bool | None = flag(None)
    layer_types: tuple[str, ...] | None = list_of((GLOBAL, LOCAL))
    sliding_window: int | None = or_null(integer(4096, 1, MAX_POSITION))

    hidden_dropout_prob: float = dataclasses.field(default=0.0, init=False, repr=False)
    attention_probs_dropout_prob: float = fraction(0.0)
    initializer_range: float = fraction(0.02)

    @property
    def is_bidirectional(self) -> bool:
        return self.is_causal is False

    @property
    def window(self) -> int | None:
        """How far a query of a local layer sees. A causal window counts the query too."""
        return self.sliding_window and self.sliding_window - (not self.is_bidirectional)

    @property
    def score_scale(self) -> float:
        return float(self.head_dim**-0.5)

    @property
    def _suits_fp8(self) -> bool:
        """Whether benchmarks/fp8_accuracy.py shows that it stays accurate."""
        return False

    def is_local(self, layer: int) -> bool:
        return self.layer_types[layer] == LOCAL if self.layer_types else self._is_local(layer)

    def rope_of(self, *, is_local: bool) -> Rope:
        return self.rope

    def _is_local(self, layer: int) -> bool:
        return self.sliding_window is not None

    @classmethod
    def _overridden(cls, stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> Self:
        if {"is_causal": False, **stored, **overrides}["is_causal"] is None:
            # transformers' implementations of attention disagree on what that means.
            raise ValueError(f"{cls.__name__}: is_causal must be true or false, but is null.")
        if overrides.keys() & {*cls._layer_rules}:
            stored = {name: value for name, value in stored.items() if name != "layer_types"}
        return super()._overridden(stored, overrides)

    @classmethod
    def _spellings(cls, model_type: Any) -> dict[str, str]:
        return {
            "layer_norm_eps": "rms_norm_eps",
            "attention_probs_dropout_prob": "attention_dropout",
        }

    def _completed(self, given: dict[str, Any]) -> dict[str, Any]:
        given = super()._completed(given)
        width, heads, layers = (
            given.get(name, getattr(type(self), name))
            for name in ("hidden_size", "num_attention_heads", "num_hidden_layers")
        )
        if all(isinstance(x, numbers.Integral) and int(x) > 0 for x in (width, heads, layers)):
            for name, derived in ("num_key_value_heads", heads), ("head_dim", width // heads):
                if given.get(name) is None:
                    given[name] = derived
            if isinstance(given.get("layer_types"), list | tuple):
                # Fewer layers may be asked for than were stored.
                given["layer_types"] = given["layer_types"][:layers]
        if given.get("attention_probs_dropout_prob") is None:
            given.pop("attention_probs_dropout_prob", None)
        return given

    def _check(self) -> None:
        super()._check()
        layers = self.num_hidden_layers
        if self.layer_types is not None and len(self.layer_types) != layers:
            raise ValueError(
                f"layer_types must have num_hidden_layers = {layers} entries, "
                f"but has {len(self.layer_types)}."
            )
        if self.sliding_window is None and any(map(self.is_local, range(layers))):
            raise ValueError(f"some layers have {LOCAL}, but no sliding_window is in use.")
        if self.is_causal and self.is_bidirectional:
            raise ValueError(f"is_causal is true, but this {self.model_type} is bidirectional.")

    def _check_heads(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError(
                "num_attention_heads must be a multiple of num_key_value_heads, "
                f"but got {self.num_attention_heads} and {self.num_key_value_heads}."
            )


class DecoderCheckpoint(Checkpoint[D]):
    words = ("embed_tokens", "embedding")
    decoder, decoder_bias = ("lm_head",), ("lm_head", "bias")
    layers, layer_norm = ("layers",), ("attn_norm",)
    lora_targets = ("q_proj", "v_proj")

    encoder_scope = "model."
    task_scopes: tuple[str, ...] = ("score.", "qa_outputs.")
    pretraining_scopes = ("lm_head.",)

    # The checkpoint's names for modules, by ours.
    renamed: ClassVar[Mapping[str, str]] = {
        "attn": "self_attn",
        "attn_norm": "input_layernorm",
        "mlp_norm": "post_attention_layernorm",
        "classifier": "score",
    }

    def name_of(self, path: ParameterPath) -> str:
        name = torch_name(tuple(self.renamed.get(key, key) for key in path))
        return self.encoder_scope + name.removeprefix("model.") if path[0] == "model" else name

    def is_harmless(self, name: str) -> bool:
        return name.endswith("rotary_emb.inv_freq")

    @functools.cached_property
    def _encoder_prefix(self) -> str:
        """A reader of answers may have its encoder under the second name."""
        return self.prefix + next(filter(self.has_scope, ("model.", "transformer.")), "")
