"""The architecture of a DeBERTa checkpoint, as its config.json states it."""

import dataclasses
import difflib
import json
from typing import Any

import numpy as np

from jaxops.models._checkpoint.fields import flag, fraction, integer, one_of, or_null, read, some_of
from jaxops.models._checkpoint.labels import DEFAULT_LABEL_COUNT, with_labels
from jaxops.models._layers.activations import ACTIVATIONS

# Far above any real model, so that a damaged config fails here and not in an allocation.
_MAX_WIDTH = 2**16
_MAX_COUNT = 2**10
_MAX_VOCABULARY = 2**24
_MAX_POSITION = 2**20
_MAX_PARAMETERS = 2**34

# Ignoring one of these would give wrong answers.
_UNSUPPORTED = ("talking_head", "quantization_config")

# These describe a file and not the model in it. Saving writes them anew.
_FILE_FIELDS = ("architectures", "dtype", "torch_dtype", "transformers_version")

# What a caller may set besides the checked fields.
_LABEL_FIELDS = ("num_labels", "id2label", "label2id", "problem_type")

_V1_DEFAULTS = {
    "vocab_size": 50265,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
}


@dataclasses.dataclass(frozen=True, init=False)
class DebertaConfig:
    """The fields of a config.json, checked, frozen and hashable: `DebertaConfig(**json.load(f))`.

    Names and defaults are those of transformers. `model_type` is "deberta" for v1, and "deberta-v2"
    for v2 and v3. As in transformers, `attention_head_size`, `position_buckets`, `share_att_key`,
    `norm_rel_ebd` and the convolution have no effect on v1. Labels and fields that are not listed
    here are kept, and come back from `to_dict`. `dataclasses.replace` makes a changed copy, in
    which a new `num_labels` renames the labels LABEL_0, LABEL_1, ...
    """

    model_type: str = one_of("deberta-v2", ("deberta", "deberta-v2"))

    vocab_size: int = integer(128100, 1, _MAX_VOCABULARY)
    type_vocab_size: int = integer(0, 0, _MAX_VOCABULARY)
    pad_token_id: int | None = or_null(integer(0, -1, _MAX_VOCABULARY))
    embedding_size: int | None = integer(None, 1, _MAX_WIDTH)
    position_biased_input: bool = flag(True)
    max_position_embeddings: int = integer(512, 1, _MAX_POSITION)

    hidden_size: int = integer(1536, 1, _MAX_WIDTH)
    num_hidden_layers: int = integer(24, 1, _MAX_COUNT)
    num_attention_heads: int = integer(24, 1, _MAX_COUNT)
    attention_head_size: int | None = integer(None, 1, _MAX_COUNT)
    intermediate_size: int = integer(6144, 1, 4 * _MAX_WIDTH)
    hidden_act: str = one_of("gelu", ACTIVATIONS)
    layer_norm_eps: float = fraction(1e-7)

    relative_attention: bool = flag(False)
    pos_att_type: tuple[str, ...] = some_of(("c2p", "p2c"))
    max_relative_positions: int = integer(-1, -1, _MAX_POSITION)
    position_buckets: int = integer(-1, -1, _MAX_POSITION)
    share_att_key: bool = flag(False)
    norm_rel_ebd: str = one_of("none", ("none", "layer_norm"))

    conv_kernel_size: int = integer(0, 0, _MAX_COUNT)
    conv_groups: int = integer(1, 1, _MAX_WIDTH)
    conv_act: str = one_of("tanh", ACTIVATIONS)

    pooler_hidden_act: str = one_of("gelu", ACTIVATIONS)
    tie_word_embeddings: bool = flag(True)
    legacy: bool = flag(True)

    hidden_dropout_prob: float = fraction(0.1)
    attention_probs_dropout_prob: float = fraction(0.1)
    pooler_dropout: float = fraction(0.0)
    cls_dropout: float | None = fraction(None)
    initializer_range: float = fraction(0.02)

    # As JSON text, which is hashable whatever it holds.
    _other_fields: str = dataclasses.field(default="{}", repr=False)

    def __init__(self, /, *, _other_fields: str = "{}", **given: Any) -> None:
        if given.get("model_type") == "deberta":
            given = _V1_DEFAULTS | given
        for field in _CHECKED_FIELDS:
            value = given.pop(field.name, field.default)
            object.__setattr__(self, field.name, read(f"DebertaConfig: {field.name}", field, value))
        stated = {name: _as_json(name, given[name]) for name in given if name not in _FILE_FIELDS}
        _refuse_unsupported(stated)
        others = with_labels(json.loads(_other_fields), stated)
        object.__setattr__(self, "_other_fields", json.dumps(others, sort_keys=True))
        self._check_padding()
        self._check_heads()
        self._check_buckets()
        self._check_convolution()
        self._check_size()

    def to_dict(self) -> dict[str, Any]:
        """The contents of a config.json, which transformers reads too."""
        # To transformers, only an absent size means "derive it".
        stated = {
            field.name: getattr(self, field.name)
            for field in _CHECKED_FIELDS
            if field.default is not None or getattr(self, field.name) is not None
        }
        return stated | {"pos_att_type": list(self.pos_att_type)} | json.loads(self._other_fields)

    @property
    def id2label(self) -> dict[int, str]:
        """The names of a classifier's outputs. Empty if the config has none."""
        labels = json.loads(self._other_fields).get("id2label") or {}
        return dict(sorted((int(index), label) for index, label in labels.items()))

    @property
    def label2id(self) -> dict[str, int]:
        return {label: index for index, label in self.id2label.items()}

    @property
    def num_labels(self) -> int:
        return len(self.id2label) or DEFAULT_LABEL_COUNT

    @property
    def embedding_width(self) -> int:
        return self.embedding_size or self.hidden_size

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
        return self.pos_att_type if self.relative_attention else ()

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

    def _check_padding(self) -> None:
        if self.pad_token_id is not None and self.pad_token_id >= self.vocab_size:
            raise ValueError(
                f"DebertaConfig: pad_token_id must be below vocab_size, "
                f"but got {self.pad_token_id} and {self.vocab_size}."
            )

    def _check_heads(self) -> None:
        heads = self.num_attention_heads
        if self.hidden_size % heads:
            raise ValueError(
                f"DebertaConfig: hidden_size must be a multiple of num_attention_heads, "
                f"but got {self.hidden_size} and {heads}."
            )
        if heads * self.head_dim > _MAX_WIDTH:
            raise ValueError(
                f"DebertaConfig: num_attention_heads * attention_head_size must be at most "
                f"{_MAX_WIDTH}, but got {heads} * {self.head_dim}."
            )

    def _check_buckets(self) -> None:
        least = self.span // 2 + 2
        if self.position_terms and self.log_buckets and self.span > 1 and self.max_position < least:
            raise ValueError(
                f"DebertaConfig: position_buckets={self.span} needs max_relative_positions (by "
                f"default max_position_embeddings) of at least {least}, "
                f"but got {self.max_position}."
            )

    def _check_convolution(self) -> None:
        if self.has_convolution and self.conv_kernel_size % 2 == 0:
            raise ValueError(
                f"DebertaConfig: conv_kernel_size must be odd, but got {self.conv_kernel_size}."
            )
        if self.has_convolution and self.hidden_size % self.conv_groups:
            raise ValueError(
                f"DebertaConfig: hidden_size must be a multiple of conv_groups, "
                f"but got {self.hidden_size} and {self.conv_groups}."
            )

    def _check_size(self) -> None:
        """Sizes that each pass may still multiply to more than a machine holds."""
        hidden, embedding = self.hidden_size, self.embedding_width
        attention = self.num_attention_heads * self.head_dim
        projections = 4 + (0 if self.share_att_key else len(self.position_terms))
        layer = hidden * (projections * attention + 2 * self.intermediate_size)
        positions = self.position_biased_input * self.max_position_embeddings * embedding
        positions += self.relative_attention * 2 * self.span * hidden
        convolution = self.has_convolution * self.conv_kernel_size * hidden**2 // self.conv_groups
        parameters = {
            "vocab_size": self.vocab_size * embedding,
            "type_vocab_size": self.type_vocab_size * embedding,
            "max_position_embeddings, max_relative_positions and position_buckets": positions,
            "num_hidden_layers and intermediate_size": self.num_hidden_layers * layer,
            "conv_kernel_size": convolution,
            "num_labels": (self.num_labels + hidden) * hidden,
        }
        if (total := sum(parameters.values())) > _MAX_PARAMETERS:
            raise ValueError(
                f"DebertaConfig: a model may have at most {_MAX_PARAMETERS:,} parameters, but this "
                f"one would have about {total:,}. Check hidden_size, embedding_size, "
                f"{max(parameters, key=parameters.__getitem__)}."
            )


_CHECKED_FIELDS = [field for field in dataclasses.fields(DebertaConfig) if field.metadata]


def override(config: DebertaConfig, overrides: dict[str, Any]) -> DebertaConfig:
    """`dataclasses.replace`, which would keep a misspelt name as one more field."""
    known = {*config.to_dict(), *_LABEL_FIELDS, *(field.name for field in _CHECKED_FIELDS)}
    for name in overrides:
        if name not in known and name not in _UNSUPPORTED:
            close = difflib.get_close_matches(name, [*known, "dtype"], n=1)
            raise TypeError(
                f"{name!r} is neither an argument of from_pretrained nor a field of the config."
                + (f" Did you mean {close[0]!r}?" if close else "")
            )
    return dataclasses.replace(config, **overrides)


def _as_json(name: str, value: Any) -> Any:
    """The value as it would come back from a file, so that `{0: "a"}` equals `{"0": "a"}`."""
    try:
        return json.loads(json.dumps(value.item() if isinstance(value, np.generic) else value))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"DebertaConfig: {name} must be a JSON value. {error}.") from error


def _refuse_unsupported(others: dict[str, Any]) -> None:
    for name in _UNSUPPORTED:
        if others.get(name):
            raise ValueError(f"DebertaConfig: {name} is not supported, but got {others[name]!r}.")
