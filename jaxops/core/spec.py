"""An op's contract as data, read from `specs/OP.yaml`. docs/adding-an-op.md has the format."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

import yaml

from jaxops.core.expression import Expression

ANY_DIMS = "..."
# Only the portable path computes in float64.
FLOAT_DTYPES = ("float32", "float16", "bfloat16", "float64")

_ALWAYS = Expression("True")
_PACKAGE = Path(__file__).parents[1]
# A wheel has the specs inside the package, and a checkout beside it.
SPEC_FOLDER = _PACKAGE / "specs" if (_PACKAGE / "specs").is_dir() else _PACKAGE.parent / "specs"


@dataclass(frozen=True)
class Range:
    """Bounds on a number. `min` and `max` are inclusive, `above` and `below` are not."""

    min: float | None = None
    max: float | None = None
    above: float | None = None
    below: float | None = None

    def __contains__(self, value: float) -> bool:
        return (
            (self.min is None or value >= self.min)
            and (self.max is None or value <= self.max)
            and (self.above is None or value > self.above)
            and (self.below is None or value < self.below)
        )

    def __str__(self) -> str:
        words = {
            "at least": self.min,
            "above": self.above,
            "at most": self.max,
            "below": self.below,
        }
        return " and ".join(f"{word} {bound}" for word, bound in words.items() if bound is not None)


@dataclass(frozen=True)
class Attribute:
    """A value that is fixed while tracing."""

    type: Literal["int", "float", "flag", "dtype"]
    doc: str
    range: Range = Range()
    default: Any = None
    required: bool = False
    # Whether an int is a pair, for which one number may stand.
    pair: bool = False

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        fields = fields | {"range": Range(**fields.get("range", {}))}
        return cls(**fields, required="default" not in fields)


@dataclass(frozen=True)
class Tensor:
    """An input, an output, or a buffer that only the kernel sees."""

    shape: tuple[Expression, ...]
    # For an input, the alternatives. Everything else has exactly one.
    dtypes: tuple[Expression, ...]
    doc: str = ""
    optional: bool = False
    # The dim that counts the parts of an input that comes as a sequence, or stacked on axis 0.
    repeated: str | None = None
    # Set on a scalar that may come as a Python number, which must then lie in this range.
    range: Range | None = None
    # The condition under which an output or a buffer exists.
    when: Expression = _ALWAYS
    # Advice that is added to an error about this input.
    fix: str = ""

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        fields = dict(fields)
        dtype = fields.pop("dtype")
        fields["shape"] = tuple(Expression(str(dim)) for dim in fields["shape"])
        fields["dtypes"] = tuple(map(Expression, dtype if isinstance(dtype, list) else [dtype]))
        if "range" in fields:
            fields["range"] = Range(**fields["range"])
        if "when" in fields:
            fields["when"] = Expression(fields["when"])
        return cls(**fields)


@dataclass(frozen=True)
class Constraint:
    """A condition on the arguments, with what to tell the user who breaks it."""

    that: Expression
    otherwise: str
    about: Literal["values", "dtypes"] = "values"

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        fields = fields | {"that": Expression(fields["that"])}
        return cls(**fields)


@dataclass(frozen=True)
class Kernel:
    """What one direction's CUDA handler needs beside the op's own tensors."""

    constants: Mapping[str, Tensor]
    scratch: Mapping[str, Tensor]
    # Outputs of the forward pass that the backward pass reads.
    saves: tuple[str, ...]
    # Inputs whose gradient the kernel gives, each with the input that it is written under.
    gradients: Mapping[str, str]
    # Weights whose gradient it adds up in place, and so needs in float32.
    accumulates: tuple[str, ...]
    # What this direction needs beyond the spec's own limits.
    kernel_limits: tuple[Constraint, ...]

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        own = {name: name for name in fields.get("gradients", ())}
        return cls(
            constants=_parse_each(Tensor, fields.get("constants", {})),
            scratch=_parse_each(Tensor, fields.get("scratch", {})),
            saves=tuple(fields.get("saves", ())),
            gradients=own | fields.get("same_gradient", {}),
            accumulates=tuple(fields.get("accumulates", ())),
            kernel_limits=tuple(map(Constraint.parse, fields.get("kernel_limits", ()))),
        )


@dataclass(frozen=True, eq=False)
class Spec:
    """Everything that is declared about an op."""

    name: str
    summary: str
    # The dims along which entries are independent. An input that lacks the first is a weight.
    batch: tuple[str, ...]
    inputs: Mapping[str, Tensor] = field(repr=False)
    outputs: Mapping[str, Tensor] = field(repr=False)
    attributes: Mapping[str, Attribute] = field(repr=False)
    types: Mapping[str, tuple[str, ...]] = field(repr=False)
    derived: Mapping[str, Expression] = field(repr=False)
    constraints: tuple[Constraint, ...] = field(repr=False)
    kernel_limits: tuple[Constraint, ...] = field(repr=False)
    forward: Kernel = field(repr=False)
    backward: Kernel | None = field(repr=False)
    tolerances: Mapping[str, float] = field(repr=False)
    cases: tuple[Mapping[str, Any], ...] = field(repr=False)
    # If it has none, the definition runs on every device with no warning.
    has_kernel: bool = field(default=True, repr=False)
    answers_to: Mapping[str, Any] | None = field(default=None, repr=False)
    # For a batch dim, a dim that divides it. Both are sharded alike, and only as finely as that.
    split_by: Mapping[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        parsed: dict[str, Any] = {
            "batch": tuple(fields["batch"]),
            "inputs": _parse_each(Tensor, fields["inputs"]),
            "outputs": _parse_each(Tensor, fields["outputs"]),
            "attributes": _parse_each(Attribute, fields.get("attributes", {})),
            "types": {name: tuple(dtypes) for name, dtypes in fields.get("types", {}).items()},
            "derived": {name: Expression(text) for name, text in fields.get("derived", {}).items()},
            "constraints": tuple(map(Constraint.parse, fields.get("constraints", ()))),
            "kernel_limits": tuple(map(Constraint.parse, fields.get("kernel_limits", ()))),
            "forward": Kernel.parse(fields.get("forward", {})),
            "backward": Kernel.parse(fields["backward"]) if fields.get("backward") else None,
            "cases": tuple(fields["cases"]),
        }
        return cls(**fields | parsed)

    @classmethod
    def load(cls, name: str) -> Self:
        fields = dict(_read(name))
        for file, parts in fields.pop("includes", {}).items():
            for part in parts:
                fields = _including(fields, _read(f"parts/{file}")[part])
        return cls.parse(fields)

    def is_weight(self, tensor: Tensor) -> bool:
        return Expression(self.batch[0]) not in tensor.shape


@functools.cache
def _read(name: str) -> Mapping[str, Any]:
    return yaml.safe_load((SPEC_FOLDER / f"{name}.yaml").read_bytes())


def _including(own: Mapping[str, Any], part: Mapping[str, Any]) -> dict[str, Any]:
    """Mappings are merged and conditions add up. Of anything else, `own` has the last word."""
    merged = dict(own)
    for key, value in part.items():
        if key in ("constraints", "kernel_limits"):
            merged[key] = [*own.get(key, ()), *value]
        elif isinstance(own.get(key), Mapping):
            merged[key] = _including(own[key], value)
        else:
            merged.setdefault(key, value)
    return merged


def _parse_each(kind: Any, entries: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    return {name: kind.parse(fields) for name, fields in entries.items()}
