"""Rotary positions as a config states them, in either spelling, and the frequencies they give."""

import dataclasses
import inspect
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from jaxops._checkpoint.config import Config
from jaxops._checkpoint.fields import positive
from jaxops._checkpoint.known_settings import check_settings

_ORIGINAL_LENGTH = "original_max_position_embeddings"


class Rope(NamedTuple):
    """How queries and keys turn.

    Attributes:
        frequencies: `[D / 2]`, the angle by which each pair of channels turns for each position.
        scale: multiplies both queries and keys.
        longest_text: beyond it, the frequencies would depend on the longest text of the batch.
    """

    frequencies: np.ndarray
    scale: float = 1.0
    longest_text: int | None = None

    @classmethod
    def plain(cls, base: float, head_dim: int) -> Self:
        return cls(base ** -(np.arange(0, head_dim, 2) / head_dim))


@dataclasses.dataclass(frozen=True, init=False)
class RotaryConfig(Config):
    """Keeps `rope_theta` and `rope_scaling`, which every version of transformers reads.

    `rope_parameters`, their newer spelling, is turned into those two.
    """

    rope_theta: float = positive(10000.0)

    @property
    def rope(self) -> Rope:
        return self._rope(self.rope_theta, self._stated("rope_scaling"))

    @property
    def has_absolute_positions(self) -> bool:
        return False

    @property
    def longest_text(self) -> int | None:
        return self.rope.longest_text

    @classmethod
    def _overridden(cls, stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> Self:
        # A keyword displaces what is stored in the other spelling too.
        changes = cls._in_old_spelling(overrides)
        if overrides.get("rope_parameters"):
            changes.setdefault("rope_parameters", None)
        if overrides.get("rope_parameters") or "rope_scaling" in overrides:
            changes.setdefault("rope_scaling", None)
        return super()._overridden(cls._in_old_spelling(stored), changes)

    @classmethod
    def _known_names(cls) -> set[str]:
        of_rope = {"rope_parameters", "rope_scaling", "partial_rotary_factor", _ORIGINAL_LENGTH}
        return super()._known_names() | of_rope

    @classmethod
    def _in_old_spelling(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        """As in transformers, `rope_scaling` wins, then `rope_parameters`, then `rope_theta`."""
        fields = dict(fields)
        old, new = fields.pop("rope_scaling", None), fields.pop("rope_parameters", None)
        base, scaling = split_parameters(old or new)
        if scaling and fields.get(_ORIGINAL_LENGTH) and scaling["rope_type"] in _STRETCHED:
            scaling[_ORIGINAL_LENGTH] = fields[_ORIGINAL_LENGTH]
        return fields | stated(rope_theta=base, rope_scaling=scaling)

    def _completed(self, given: dict[str, Any]) -> dict[str, Any]:
        return self._in_old_spelling(given)

    def _check(self) -> None:
        super()._check()
        if self.head_dim % 2:
            raise ValueError(f"rotary positions need an even head dim, but it is {self.head_dim}.")
        if (share := self._stated("partial_rotary_factor")) not in (None, 1):
            raise ValueError(f"partial_rotary_factor is not supported, but got {share!r}.")
        self._check_rope(self.rope_theta, self._stated("rope_scaling"))

    def _check_rope(self, base: float, scaling: Mapping[str, Any] | None) -> None:
        kind = (scaling := scaling or {}).get("rope_type", "default")
        if not isinstance(kind, str) or kind not in _KINDS:
            raise ValueError(f"rope_type must be one of {', '.join(_KINDS)}, but got {kind!r}.")
        if any(isinstance(value, Mapping) for value in scaling.values()):
            raise ValueError(f"rope_parameters must be the same for all layers, but is {scaling}.")
        if kind == "yarn" and base == 1:
            raise ValueError("rope_type 'yarn' needs a rope_theta other than 1.")
        check_settings(
            f"rope_type {kind!r}",
            scaling,
            followed=("rope_type", *_settings_of(_KINDS[kind])),
            harmless=(_ORIGINAL_LENGTH, "factor", "long_factor", "finetuned"),
            fixed={"partial_rotary_factor": (1, None)},
        )
        self._rope(base, scaling)

    def _rope(self, base: float, scaling: Mapping[str, Any] | None) -> Rope:
        plain = Rope.plain(base, self.head_dim)
        if not scaling:
            return plain
        scale = _KINDS[scaling["rope_type"]]
        settings = {_ORIGINAL_LENGTH: self.max_position_embeddings, **scaling}
        return scale(plain.frequencies, self, base, **_arguments(scale, settings))


def split_parameters(parameters: Any) -> tuple[Any, dict[str, Any] | None]:
    """The base, and the rest with its `rope_type`. Either is None if nothing is said of it."""
    rest = as_object(parameters)
    base, kind = rest.pop("rope_theta", None), rest.pop("rope_type", rest.pop("type", "default"))
    return base, {"rope_type": kind, **rest} if rest or kind != "default" else None


def as_object(parameters: Any) -> dict[str, Any]:
    if not isinstance(parameters or {}, Mapping):
        raise ValueError(f"rope_parameters and rope_scaling must be objects, not {parameters!r}.")
    return dict(parameters or {})


def stated(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _settings_of(scale: Callable[..., Rope]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(scale).parameters
    return {name: each for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY}


def _arguments(scale: Callable[..., Rope], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that `scale` takes, checked. One that it cannot do without must be above 0."""
    arguments = {}
    for name, parameter in _settings_of(scale).items():
        value, is_needed = settings.get(name), parameter.default is parameter.empty
        if value is None and not is_needed:
            continue
        if not all(
            isinstance(x, numbers.Real) and 0 <= float(x) < math.inf and (x or not is_needed)
            for x in (value if name == "short_factor" and isinstance(value, list) else [value])
        ):
            raise ValueError(
                f"rope_type {settings['rope_type']!r} needs a positive {name}, but got {value!r}."
            )
        arguments[name] = value
    return arguments


def _default(plain: np.ndarray, *_: Any) -> Rope:
    return Rope(plain)


def _linear(plain: np.ndarray, *_: Any, factor: float) -> Rope:
    return Rope(plain / factor)


def _llama3(
    plain: np.ndarray,
    *_: Any,
    factor: float,
    low_freq_factor: float,
    high_freq_factor: float,
    original_max_position_embeddings: int,
) -> Rope:
    """Slows the pairs that make few turns over the original length, and keeps those with many."""
    if high_freq_factor < low_freq_factor:
        raise ValueError("rope_type 'llama3' needs a high_freq_factor of at least low_freq_factor.")
    turns = original_max_position_embeddings * plain / (2 * np.pi)
    slowed = np.interp(turns, (low_freq_factor, high_freq_factor), (1, 0))
    return Rope(plain * (1 - slowed + slowed / factor))


def _yarn(
    plain: np.ndarray,
    config: Config,
    base: float,
    *,
    original_max_position_embeddings: int,
    factor: float | None = None,
    attention_factor: float | None = None,
    beta_fast: float | None = None,
    beta_slow: float | None = None,
    mscale: float | None = None,
    mscale_all_dim: float | None = None,
    truncate: bool = True,
) -> Rope:
    """As Llama 3, but in even steps over the pairs between two numbers of turns."""
    stretch = factor or config.max_position_embeddings / original_max_position_embeddings

    def pair_that_makes(turns: float) -> float:
        return len(plain) * math.log(original_max_position_embeddings / (2 * np.pi * turns), base)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(stretch, 1))

    first, last = pair_that_makes(beta_fast or 32), pair_that_makes(beta_slow or 1)
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    slowed = np.clip((np.arange(len(plain)) - first) / (last - first or 1e-3), 0, 1)
    if attention_factor is None:
        above, below = (mscale, mscale_all_dim) if mscale and mscale_all_dim else (1, 0)
        attention_factor = gain(above) / gain(below)
    return Rope(plain * (1 - slowed + slowed / stretch), attention_factor)


def _dynamic(plain: np.ndarray, config: Config, *_: Any) -> Rope:
    return Rope(plain, longest_text=config.max_position_embeddings)


def _longrope(
    plain: np.ndarray,
    config: Config,
    *_: Any,
    short_factor: list[float],
    original_max_position_embeddings: int,
    factor: float | None = None,
    attention_factor: float | None = None,
) -> Rope:
    if np.shape(short_factor) != plain.shape:
        raise ValueError(f"rope_type 'longrope' needs a short_factor of {len(plain)} numbers.")
    length = int(original_max_position_embeddings)
    if attention_factor is None:
        stretch = max(factor or config.max_position_embeddings / length, 1)
        attention_factor = math.sqrt(1 + math.log(stretch, max(length, 2)))
    return Rope(plain / short_factor, attention_factor, longest_text=length)


# Each takes the plain frequencies, the config and the base, and by keyword the settings it follows.
_KINDS: dict[str, Callable[..., Rope]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "dynamic": _dynamic,
    "longrope": _longrope,
}
_STRETCHED = ("llama3", "yarn", "longrope")
