"""The architecture of a DeBERTa checkpoint, as its config.json states it."""

import dataclasses
from typing import Any

from jaxops._checkpoint.config import (
    MAX_COUNT,
    MAX_POSITION,
    MAX_VOCABULARY,
    MAX_WIDTH,
    Config,
)
from jaxops._checkpoint.fields import flag, fraction, integer, one_of, or_null, some_of
from jaxops._checkpoint.warning import warn
from jaxops._layers.activations import ACTIVATIONS

_V1_DEFAULTS = {
    "vocab_size": 50265,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
}


@dataclasses.dataclass(frozen=True, init=False)
class DebertaConfig(Config):
    """The fields of a config.json, checked, frozen and hashable: `DebertaConfig(**json.load(f))`.

    Names and defaults are those of transformers. `model_type` is "deberta" for v1, and "deberta-v2"
    for v2 and v3. As in transformers, `attention_head_size`, `position_buckets`, `share_att_key`,
    `norm_rel_ebd` and the convolution have no effect on v1. Labels and fields that are not listed
    here are kept, and come back from `to_dict`. `dataclasses.replace` makes a changed copy, in
    which a new `num_labels` renames the labels LABEL_0, LABEL_1, ...
    """

    _unsupported = (*Config._unsupported, "talking_head")

    model_type: str = one_of("deberta-v2", ("deberta", "deberta-v2"))

    vocab_size: int = integer(128100, 1, MAX_VOCABULARY)
    type_vocab_size: int = integer(0, 0, MAX_VOCABULARY)
    pad_token_id: int | None = or_null(integer(0, -1, MAX_VOCABULARY))
    embedding_size: int | None = integer(None, 1, MAX_WIDTH)
    position_biased_input: bool = flag(True)
    max_position_embeddings: int = integer(512, 1, MAX_POSITION)

    hidden_size: int = integer(1536, 1, MAX_WIDTH)
    num_hidden_layers: int = integer(24, 1, MAX_COUNT)
    num_attention_heads: int = integer(24, 1, MAX_COUNT)
    attention_head_size: int | None = integer(None, 1, MAX_COUNT)
    intermediate_size: int = integer(6144, 1, 4 * MAX_WIDTH)
    hidden_act: str = one_of("gelu", ACTIVATIONS)
    layer_norm_eps: float = fraction(1e-7)

    relative_attention: bool = flag(False)
    pos_att_type: tuple[str, ...] = some_of(("c2p", "p2c", "p2p"))
    max_relative_positions: int = integer(-1, -1, MAX_POSITION)
    position_buckets: int = integer(-1, -1, MAX_POSITION)
    share_att_key: bool = flag(False)
    norm_rel_ebd: str = one_of("none", ("none", "layer_norm"))

    conv_kernel_size: int = integer(0, 0, MAX_COUNT)
    conv_groups: int = integer(1, 1, MAX_WIDTH)
    conv_act: str = one_of("tanh", ACTIVATIONS)

    pooler_hidden_act: str = one_of("gelu", ACTIVATIONS)
    tie_word_embeddings: bool = flag(True)
    legacy: bool = flag(True)

    hidden_dropout_prob: float = fraction(0.1)
    attention_probs_dropout_prob: float = fraction(0.1)
    pooler_dropout: float = fraction(0.0)
    cls_dropout: float | None = fraction(None)
    initializer_range: float = fraction(0.02)

    @property
    def embedding_width(self) -> int:
        return self.embedding_size or self.hidden_size

    @property
    def token_types(self) -> int:
        return self.type_vocab_size

    @property
    def longest_text(self) -> int | None:
        return self.max_position_embeddings if self.position_biased_input else None

    @property
    def has_convolution(self) -> bool:
        return not self.is_v1 and self.conv_kernel_size > 0

    @property
    def is_v1(self) -> bool:
        return self.model_type == "deberta"

    @property
    def head_dim(self) -> int:
        if self.is_v1 or self.attention_head_size is None:
            return self.hidden_size // self.num_attention_heads
        return self.attention_head_size

    @property
    def position_terms(self) -> tuple[str, ...]:
        """Which of "c2p" and "p2c" are added to the attention scores."""
        terms = self.pos_att_type if self.relative_attention else ()
        return tuple(term for term in terms if term != "p2p")

    @property
    def max_position(self) -> int:
        """The distance that relative positions reach."""
        stated = self.max_relative_positions
        return stated if stated >= 1 else self.max_position_embeddings

    @property
    def log_buckets(self) -> bool:
        return not self.is_v1 and self.position_buckets > 0

    @property
    def span(self) -> int:
        """Half the number of rows in the table of relative positions."""
        return self.position_buckets if self.log_buckets else self.max_position

    def _completed(self, given: dict[str, Any]) -> dict[str, Any]:
        return _V1_DEFAULTS | given if given.get("model_type") == "deberta" else given

    def _check(self) -> None:
        self._check_buckets()
        self._check_convolution()
        super()._check()
        if "p2p" in self.pos_att_type:
            warn("pos_att_type has p2p, which is ignored, as in transformers.")

    def _check_heads(self) -> None:
        super()._check_heads()
        heads = self.num_attention_heads
        if heads * self.head_dim > MAX_WIDTH:
            raise ValueError(
                f"num_attention_heads * attention_head_size must be at most "
                f"{MAX_WIDTH}, but got {heads} * {self.head_dim}."
            )

    def _check_buckets(self) -> None:
        least = self.span // 2 + 2
        if self.position_terms and self.log_buckets and self.span > 1 and self.max_position < least:
            raise ValueError(
                f"position_buckets={self.span} needs max_relative_positions (by "
                f"default max_position_embeddings) of at least {least}, "
                f"but got {self.max_position}."
            )

    def _check_convolution(self) -> None:
        if self.has_convolution and self.conv_kernel_size % 2 == 0:
            raise ValueError(f"conv_kernel_size must be odd, but got {self.conv_kernel_size}.")
        if self.has_convolution and self.hidden_size % self.conv_groups:
            raise ValueError(
                f"hidden_size must be a multiple of conv_groups, "
                f"but got {self.hidden_size} and {self.conv_groups}."
            )

    def _parameter_counts(self) -> dict[str, int]:
        hidden, counts = self.hidden_size, super()._parameter_counts()
        projections = 0 if self.share_att_key else len(self.position_terms)
        counts["num_hidden_layers and intermediate_size"] += (
            self.num_hidden_layers * projections * hidden * self.num_attention_heads * self.head_dim
        )
        table = self.relative_attention * 2 * self.span * hidden
        convolution = self.has_convolution * self.conv_kernel_size * hidden**2 // self.conv_groups
        return counts | {
            "max_relative_positions and position_buckets": table,
            "conv_kernel_size": convolution,
        }
