"""The one parameter of every primitive: which array is which, and how `vmap` has wrapped them.

An op's arrays are *data*, which have the spec's batch dims, or *weights*, which all batch entries
share. Each `vmap` adds one leading dim, of one of two kinds:

- a *row* dim if the weights are the same along it. Only data has row dims.
- a *group* dim if a weight, or a weight's gradient, varies along it. Data has every group dim, and
  a weight has all of them or none.

So data is `[*groups, *rows, *spec's shape]`, and a weight is `[*groups, *spec's shape]` or as the
spec has it. Either way one launch serves, and an unmapped weight is never broadcast.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from jaxops.core.spec import Spec, Tensor

Implementation = Literal["cuda", "xla"] | None


class Slot(NamedTuple):
    """Names one operand or result of a primitive."""

    tensor: str
    # The index within an input that came as a sequence.
    part: int | None = None
    # Whether this is the tensor's tangent or cotangent, not its value.
    derivative: bool = False

    @property
    def name(self) -> str:
        return f"d_{self.tensor}" if self.derivative else self.tensor

    @property
    def d(self) -> "Slot":
        return self._replace(derivative=True)

    @property
    def primal(self) -> "Slot":
        return self._replace(derivative=False)

    def __repr__(self) -> str:
        return self.name if self.part is None else f"{self.name}[{self.part}]"


@dataclass(frozen=True)
class Options:
    """An op's checked arguments that are not arrays, in a form that `jit` takes as static."""

    # The attributes as pairs, since a dict is not hashable.
    pairs: tuple[tuple[str, Any], ...]
    implementation: Implementation

    @property
    def attributes(self) -> dict[str, Any]:
        return dict(self.pairs)

    def __getitem__(self, name: str) -> Any:
        return self.attributes[name]

    def updated(self, **attributes: Any) -> "Options":
        return Options(tuple((self.attributes | attributes).items()), self.implementation)


@dataclass(frozen=True)
class Call:
    spec: Spec
    operands: tuple[Slot, ...]
    results: tuple[Slot, ...]
    options: Options
    group_dims: int = 0
    row_dims: int = 0

    def tensor(self, slot: Slot) -> Tensor:
        return self.spec.inputs.get(slot.tensor) or self.spec.outputs[slot.tensor]

    def is_weight(self, slot: Slot) -> bool:
        return self.spec.is_weight(self.tensor(slot))

    def mapped_dims(self, slot: Slot, ndim: int) -> int:
        """How many of an operand's leading dims come from `vmap`."""
        if self.is_weight(slot):
            return ndim - len(self.tensor(slot).shape)
        return self.group_dims + self.row_dims

    @property
    def inputs(self) -> tuple[Slot, ...]:
        """The operands that are the op's own inputs."""
        return tuple(s for s in self.operands if s.tensor in self.spec.inputs and not s.derivative)

    def __repr__(self) -> str:
        settings = {
            **self.options.attributes,
            "implementation": self.options.implementation,
            "group_dims": self.group_dims,
            "row_dims": self.row_dims,
        }
        listed = ", ".join(f"{name}={value}" for name, value in settings.items())
        return f"{self.operands} -> {self.results} with {listed}"


def flatten(named: Mapping[str, Any]) -> dict[Slot, Any]:
    """From arrays and lists of arrays by name, to arrays by slot."""
    return {
        Slot(name, part): array
        for name, value in named.items()
        for part, array in (enumerate(value) if isinstance(value, list) else [(None, value)])
    }


def nest(slots: Iterable[Slot], arrays: Sequence[Any]) -> dict[str, Any]:
    """The inverse of `flatten`."""
    named: dict[str, Any] = {}
    for slot, array in zip(slots, arrays, strict=True):
        if slot.part is None:
            named[slot.name] = array
        else:
            named.setdefault(slot.name, []).append(array)
    return named
