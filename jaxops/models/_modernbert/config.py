"""The architecture of a ModernBERT checkpoint, as its config.json states it."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any, Self

import jax

from jaxops._checkpoint.config import (
    MAX_COUNT,
    MAX_POSITION,
    MAX_VOCABULARY,
    MAX_WIDTH,
    Config,
)
from jaxops._checkpoint.fields import (
    flag,
    fraction,
    integer,
    list_of,
    one_of,
    or_null,
    positive,
)
from jaxops._layers.activations import ACTIVATIONS

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
_BASES = {_GLOBAL: "global_rope_theta", _LOCAL: "local_rope_theta"}


@dataclasses.dataclass(frozen=True, init=False)
class ModernBertConfig(Config):
    """Names and defaults are those of transformers. `rope_parameters` becomes the two thetas."""

    _unsupported = (*Config._unsupported, "is_causal")

    model_type: str = one_of("modernbert", ("modernbert",))

    vocab_size: int = integer(50368, 1, MAX_VOCABULARY)
    pad_token_id: int | None = or_null(integer(50283, -1, MAX_VOCABULARY))
    max_position_embeddings: int = integer(8192, 1, MAX_POSITION)

    hidden_size: int = integer(768, 1, MAX_WIDTH)
    num_hidden_layers: int = integer(22, 1, MAX_COUNT)
    num_attention_heads: int = integer(12, 1, MAX_COUNT)
    intermediate_size: int = integer(1152, 1, 4 * MAX_WIDTH)
    hidden_act: str = one_of("gelu", ACTIVATIONS)
    layer_norm_eps: float = fraction(1e-5)
    norm_bias: bool = flag(False)
    attention_bias: bool = flag(False)
    mlp_bias: bool = flag(False)

    layer_types: tuple[str, ...] | None = list_of(_BASES)
    global_attn_every_n_layers: int = integer(3, 1, MAX_COUNT)
    local_attention: int = integer(128, -1, MAX_POSITION)
    global_rope_theta: float = positive(160000.0)
    local_rope_theta: float = positive(10000.0)

    classifier_pooling: str = one_of("cls", ("cls", "mean"))
    classifier_activation: str = one_of("gelu", ACTIVATIONS)
    classifier_bias: bool = flag(False)
    decoder_bias: bool = flag(True)
    tie_word_embeddings: bool = flag(True)

    hidden_dropout_prob: float = fraction(0.0)
    attention_probs_dropout_prob: float = fraction(0.0)
    mlp_dropout: float = fraction(0.0)
    classifier_dropout: float = fraction(0.0)
    initializer_range: float = fraction(0.02)
    initializer_cutoff_factor: float | None = or_null(positive(2.0))

    def is_global(self, layer: int) -> bool:
        if self.layer_types is None:
            return layer % self.global_attn_every_n_layers == 0
        return self.layer_types[layer] == _GLOBAL

    @classmethod
    def _overridden(cls, stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> Self:
        """A keyword displaces the stored field that says the same in another way."""
        kept = dict(stored)
        if "global_attn_every_n_layers" in overrides:
            kept.pop("layer_types", None)
        if "local_attention" in overrides:
            kept.pop("sliding_window", None)
        if isinstance(by_type := kept.get("rope_parameters"), dict):
            kept["rope_parameters"] = {
                kind: rope | {"rope_theta": overrides[_BASES[kind]]}
                if isinstance(rope, dict) and _BASES.get(kind) in overrides
                else rope
                for kind, rope in by_type.items()
            }
        return super()._overridden(kept, overrides)

    @classmethod
    def _spellings(cls, model_type: Any) -> dict[str, str]:
        return {
            "hidden_act": "hidden_activation",
            "layer_norm_eps": "norm_eps",
            "hidden_dropout_prob": "embedding_dropout",
            "attention_probs_dropout_prob": "attention_dropout",
        }

    @classmethod
    def _known_names(cls) -> set[str]:
        return super()._known_names() | {"rope_parameters", "rope_scaling", "sliding_window"}

    def _initializer(self, deviation: float) -> jax.nn.initializers.Initializer:
        cutoff = self.initializer_cutoff_factor or 3
        return jax.nn.initializers.truncated_normal(deviation, lower=-cutoff, upper=cutoff)

    def _completed(self, given: dict[str, Any]) -> dict[str, Any]:
        given = dict(given)
        by_type, scaling = given.pop("rope_parameters", None) or {}, given.pop("rope_scaling", None)
        if not isinstance(by_type, dict) or by_type.keys() - _BASES.keys():
            raise ValueError(f"rope_parameters must be by layer type, but got {by_type!r}.")
        for rope in filter(None, (*by_type.values(), scaling)):
            if (
                not isinstance(rope, dict)
                or rope.get("rope_type", rope.get("type", "default")) != "default"
            ):
                raise ValueError(f'rope_type must be "default", but got {rope!r}.')
        for layer_type, base in _BASES.items():
            if "rope_theta" in (rope := (by_type.get(layer_type) or {}) | (scaling or {})):
                given[base] = rope["rope_theta"]
        if isinstance(window := given.pop("sliding_window", None), int):
            given["local_attention"] = 2 * window
        types, layers = given.get("layer_types"), given.get("num_hidden_layers")
        if isinstance(types, list | tuple) and isinstance(layers, numbers.Integral):
            # Fewer layers may be asked for than were stored.
            given["layer_types"] = types[: int(layers)]
        return given

    def _check(self) -> None:
        super()._check()
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(
                f"layer_types must have num_hidden_layers = {self.num_hidden_layers} entries, "
                f"but has {len(self.layer_types)}."
            )
        if self.local_attention < 0 and not all(map(self.is_global, range(self.num_hidden_layers))):
            raise ValueError("local_attention must be at least 0, since some layers have a window.")
        if self.head_dim % 2:
            raise ValueError(
                f"hidden_size / num_attention_heads must be even, but is {self.head_dim}."
            )
