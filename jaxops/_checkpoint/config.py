"""What the config.json of every family has in common."""

import dataclasses
import difflib
import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar, Self, TypeVar

import jax
import numpy as np

from jaxops._checkpoint.fields import read
from jaxops._checkpoint.labels import DEFAULT_LABEL_COUNT, LABEL_FIELDS, merged, spelt_out
from jaxops._checkpoint.warning import warn

C = TypeVar("C", bound="Config")

# Far above any real model, so that a damaged config fails here and not in an allocation.
MAX_WIDTH = 2**16
MAX_COUNT = 2**10
MAX_VOCABULARY = 2**24
MAX_POSITION = 2**20

# These describe a file and not the model in it. Saving writes them anew.
_FILE_FIELDS = ("architectures", "auto_map", "dtype", "torch_dtype", "transformers_version")

# Fields of transformers that are kept, though no model here reads them.
_KEPT_FIELDS = (
    *("bos_token_id", "cls_token_id", "eos_token_id", "sep_token_id", "mask_token_id"),
    *("tie_weights_", "output_attentions", "output_hidden_states"),
    *("_num_labels", "problem_type", "finetuning_task", "pooler_hidden_size"),
    *("_name_or_path", "gradient_checkpointing", "return_dict", "use_cache"),
)

# Keywords that transformers acts on, and what does the same here.
_COUNTERPARTS = {
    "torch_dtype": "dtype=",
    "gradient_checkpointing": "remat=True",
    "output_attentions": "it to each call",
    "output_hidden_states": "it to each call",
}


@dataclasses.dataclass(frozen=True, init=False)
class Config:
    """Checked, frozen and hashable fields. A family gives these their defaults, and adds more."""

    # Ignoring one of these would give wrong answers.
    _unsupported: ClassVar[tuple[str, ...]] = (
        "quantization_config",
        "transformers_weights",
        "per_layer_config",
    )
    # Our names that transformers reads too, and prefers, where a model type has its own.
    _aliases: ClassVar[tuple[str, ...]] = ()
    # The 16-bit type that suits the family. float16 is the more exact, where it has the range.
    _half_dtype: ClassVar[str] = "bfloat16"
    _most_parameters: ClassVar[int] = 2**34

    model_type: str
    vocab_size: int
    pad_token_id: int | None
    max_position_embeddings: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    hidden_act: str
    layer_norm_eps: float
    tie_word_embeddings: bool
    hidden_dropout_prob: float
    attention_probs_dropout_prob: float
    initializer_range: float

    # As JSON text, which is hashable whatever it holds.
    _other_fields: str = dataclasses.field(default="{}", repr=False, kw_only=True)

    def __init__(self, /, *, _other_fields: str | None = None, **given: Any) -> None:
        # Only `dataclasses.replace` passes `_other_fields`, with every field under our name.
        is_copy, unread = _other_fields is not None, {}
        for ours, theirs in self._spellings(given.get("model_type")).items():
            if ours in given and not is_copy:
                if ours in self._aliases:
                    given[theirs] = given.pop(ours)
                else:
                    unread[ours, theirs] = given.pop(ours)
            if theirs in given:
                given[ours] = given.pop(theirs)
        self._warn_of_misspellings(given)
        try:
            self._read(self._completed(given), json.loads(_other_fields or "{}"))
            self._check()
        except ValueError as error:
            raise ValueError(f"{type(self).__name__}: {error}") from None
        for (ours, theirs), value in unread.items():
            # Published configs carry stray dropout rates, which change no prediction.
            if value != getattr(self, ours) and "dropout" not in ours:
                warn(
                    f"{ours} = {value!r} is ignored, as in transformers: {self.model_type} goes by "
                    f"{theirs}, which is {getattr(self, ours)!r}."
                )

    @classmethod
    def _overridden(cls, stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> Self:
        """A file's config, judged only once the caller's keywords have changed it.

        A keyword may have either spelling of a field, and displaces both.
        """
        stored, overrides = dict(stored), dict(overrides)
        spellings = cls._spellings(overrides.get("model_type", stored.get("model_type")))
        for ours, theirs in spellings.items():
            if ours in overrides:
                value = overrides.pop(ours)
                if overrides.setdefault(theirs, value) != value:
                    raise ValueError(
                        f"{ours} and {theirs} name one field, but got {value!r} and "
                        f"{overrides[theirs]!r}. Pass either."
                    )
            if theirs in overrides:
                stored.pop(ours, None)
        known = cls._known_names() | stored.keys() | {*spellings.values(), *_COUNTERPARTS}
        for name in filter(overrides.get, _COUNTERPARTS):
            warn(f"{name} has no effect on from_pretrained. Pass {_COUNTERPARTS[name]}.")
        for name in overrides.keys() - known:
            raise TypeError(
                f"{name!r} is neither an argument of from_pretrained nor a field of the config."
                + _suggestion(name, known)
            )
        return cls(**merged(stored, overrides))

    def to_dict(self) -> dict[str, Any]:
        """The contents of a config.json, which transformers reads too."""
        # To transformers, only an absent size means "derive it".
        spellings = self._spellings(self.model_type)
        stated = {
            spellings.get(field.name, field.name): getattr(self, field.name)
            for field in _checked_fields(self)
            if field.default is not None or getattr(self, field.name) is not None
        }
        return json.loads(json.dumps(stated)) | json.loads(self._other_fields)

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
        return self.hidden_size

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def token_types(self) -> int:
        """The rows of the table of token types, or 0 if there is none."""
        return 0

    @property
    def longest_text(self) -> int | None:
        """How many tokens the model has positions for, if there is a limit."""
        return None

    @property
    def has_absolute_positions(self) -> bool:
        return self.longest_text is not None

    @property
    def first_position(self) -> int:
        """Where in their table a text starts. Above 0, positions count real tokens only."""
        return 0

    def _stated(self, name: str) -> Any:
        """A field of config.json that is kept as it came, or None."""
        return json.loads(self._other_fields).get(name)

    @classmethod
    def _equal_code(cls, fields: Mapping[str, Any]) -> Collection[str]:
        """The classes, as `module.Class`, that an `auto_map` may name, since they equal ours."""
        return ()

    def _initializer(self, deviation: float) -> jax.nn.initializers.Initializer:
        return jax.nn.initializers.normal(deviation)

    @classmethod
    def _known_names(cls) -> set[str]:
        checked = (field.name for field in _checked_fields(cls))
        return {*checked, *cls._unsupported, *LABEL_FIELDS, *_KEPT_FIELDS, "dtype"}

    def _warn_of_misspellings(self, given: Mapping[str, Any]) -> None:
        known = self._known_names()
        for name in given.keys() - known - {*_FILE_FIELDS}:
            suggestion = _suggestion(name, known, cutoff=0.88)
            # A config.json always has a model_type, and may hold anything besides.
            if suggestion or "model_type" not in given:
                warn(
                    f"{type(self).__name__} has no field {name!r}, so it has no effect."
                    + (suggestion or _suggestion(name, known))
                )

    @classmethod
    def _spellings(cls, model_type: Any) -> dict[str, str]:
        """A model type's own names for fields, by this class's names."""
        return {}

    def _completed(self, given: dict[str, Any]) -> dict[str, Any]:
        """The fields, with any defaults that depend on other fields."""
        return given

    def _read(self, given: dict[str, Any], inherited: dict[str, Any]) -> None:
        for field in _checked_fields(self):
            object.__setattr__(self, field.name, read(field, given.pop(field.name, field.default)))
        stated = {name: _as_json(name, given[name]) for name in given if name not in _FILE_FIELDS}
        for name in self._unsupported:
            if stated.get(name):
                raise ValueError(f"{name} is not supported, but got {stated[name]!r}.")
        others = spelt_out(merged(inherited, stated))
        object.__setattr__(self, "_other_fields", json.dumps(others, sort_keys=True))

    def _check(self) -> None:
        """Raises a ValueError for fields that each pass, but do not fit together."""
        if self.pad_token_id is not None and self.pad_token_id >= self.vocab_size:
            raise ValueError(
                "pad_token_id must be below vocab_size, "
                f"but got {self.pad_token_id} and {self.vocab_size}."
            )
        self._check_heads()
        parameters = self._parameter_counts()
        if (total := sum(parameters.values())) > self._most_parameters:
            raise ValueError(
                f"a model may have at most {self._most_parameters:,} parameters, but this one "
                f"would have about {total:,}. Check hidden_size, embedding_size, "
                f"{max(parameters, key=parameters.__getitem__)}."
            )

    def _check_heads(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(
                "hidden_size must be a multiple of num_attention_heads, "
                f"but got {self.hidden_size} and {self.num_attention_heads}."
            )

    def _parameter_counts(self) -> dict[str, int]:
        """Roughly how many parameters the model has, by the fields that are to blame."""
        hidden, embedding = self.hidden_size, self.embedding_width
        layer = hidden * (4 * self.num_attention_heads * self.head_dim + 2 * self.intermediate_size)
        positions = self.max_position_embeddings * self.has_absolute_positions
        return {
            "vocab_size": self.vocab_size * embedding,
            "type_vocab_size": self.token_types * embedding,
            "max_position_embeddings": positions * embedding,
            "num_hidden_layers and intermediate_size": self.num_hidden_layers * layer,
            "num_labels": (self.num_labels + hidden) * hidden,
        }


def check_class(config: Any, config_class: type[Config]) -> None:
    if not isinstance(config, config_class):
        name = config_class.__name__
        raise TypeError(
            f"config must be a jaxops.models.{name}, but got {type(config)}. "
            f"Make one with {name}(**fields_of_config_json)."
        )


def _suggestion(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    close = difflib.get_close_matches(name, sorted(known), n=1, cutoff=cutoff)
    return f" Did you mean {close[0]!r}?" if close else ""


def _checked_fields(config: Config | type[Config]) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(config) if field.metadata]


def _as_json(name: str, value: Any) -> Any:
    """The value as it would come back from a file, so that `{0: "a"}` equals `{"0": "a"}`."""
    try:
        return json.loads(json.dumps(value.item() if isinstance(value, np.generic) else value))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} must be a JSON value. {error}.") from error
