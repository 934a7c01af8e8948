"""The portable path of an op's three primitives, derived from a definition in plain JAX."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxops.core.alignment import without_explicit_axes
from jaxops.core.call import Call, Slot, flatten, nest
from jaxops.core.frame import Frame

Arrays = dict[Slot, jax.Array]
# Takes inputs and attributes by name, and gives outputs by name in any float type.
Definition = Callable[..., Mapping[str, jax.Array]]
# Takes by name the inputs, the attributes, the saved outputs and the cotangents `d_OUTPUT`, of
# which all but the first may be absent. Gives each float input's gradient by the input's name.
Gradients = Callable[..., Mapping[str, jax.Array]]
# Computes one group's results.
Rule = Callable[[Frame, Arrays], list[jax.Array]]


@dataclass(frozen=True)
class Portable:
    definition: Definition
    # Replaces the definition's own reverse mode, where that would take too much time or memory.
    gradients: Gradients | None = None

    def forward(self, frame: Frame, operands: Arrays) -> list[jax.Array]:
        return self._outputs(frame, frame.call.results, operands)

    def tangent(self, frame: Frame, operands: Arrays) -> list[jax.Array]:
        wrt = [slot.primal for slot in operands if slot.derivative]
        function = self._varying(frame, operands, wrt, frame.call.results)
        return jax.jvp(function, [operands[s] for s in wrt], [operands[s.d] for s in wrt])[1]

    def backward(self, frame: Frame, operands: Arrays) -> list[jax.Array]:
        if self.gradients:
            return _by_hand(self.gradients, frame, operands)
        wrt = [slot.primal for slot in frame.call.results]
        cotangents = [slot for slot in operands if slot.derivative]
        function = self._varying(frame, operands, wrt, cotangents)
        _, pull_back = jax.vjp(function, *(operands[slot] for slot in wrt))
        return list(pull_back([operands[slot] for slot in cotangents]))

    def _varying(
        self, frame: Frame, operands: Arrays, wrt: Sequence[Slot], outputs: Sequence[Slot]
    ) -> Callable[..., list[jax.Array]]:
        """The op as a function of the inputs in `wrt` alone."""
        return lambda *xs: self._outputs(frame, outputs, operands | dict(zip(wrt, xs, strict=True)))

    def _outputs(self, frame: Frame, outputs: Sequence[Slot], operands: Arrays) -> list[jax.Array]:
        call = frame.call

        def one_row(*inputs: jax.Array) -> list[jax.Array]:
            named = self.definition(**nest(call.inputs, inputs), **call.options.attributes)
            return [named[s.tensor].astype(frame.result_type(s).dtype) for s in outputs]

        in_axes = [None if call.is_weight(slot) else 0 for slot in call.inputs]
        return _vmap(one_row, in_axes, call.row_dims)(*(operands[slot] for slot in call.inputs))


def _by_hand(gradients: Gradients, frame: Frame, operands: Arrays) -> list[jax.Array]:
    call = frame.call

    def one_row(*arrays: jax.Array) -> list[jax.Array]:
        named = flatten(gradients(**nest(operands, arrays), **call.options.attributes))
        return [named[slot.primal] for slot in call.results]

    in_axes = [None if call.is_weight(slot) else 0 for slot in operands]
    by_row = _vmap(one_row, in_axes, call.row_dims)(*operands.values())
    return [
        (x.sum(range(call.row_dims)) if call.is_weight(s) else x).astype(frame.result_type(s).dtype)
        for s, x in zip(call.results, by_row, strict=True)
    ]


def evaluate(rule: Rule, *operands: jax.Array, call: Call) -> list[jax.Array]:
    """Applies one of `Portable`'s methods to a primitive's operands."""
    frame = Frame(call, [jax.typeof(x) for x in operands])

    def one_group(*arrays: jax.Array) -> list[jax.Array]:
        return rule(frame, dict(zip(call.operands, arrays, strict=True)))

    in_axes = [0 if call.mapped_dims(slot, t.ndim) else None for slot, t in frame.types.items()]
    return without_explicit_axes(_vmap(one_group, in_axes, call.group_dims), frame)(*operands)


def _vmap(
    function: Callable[..., Any], in_axes: list[int | None], times: int
) -> Callable[..., Any]:
    return functools.reduce(lambda f, _: jax.vmap(f, tuple(in_axes)), range(times), function)
