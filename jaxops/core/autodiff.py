"""Derivatives, out of three primitives an op.

The *forward* primitive's JVP is a *tangent* primitive, whose transpose is the *backward* primitive.
Reverse mode therefore runs the backward kernel, while forward mode and higher orders, which
`jax.custom_vjp` would lose, go through the portable path.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad

from jaxops.core.alignment import bind_aligned
from jaxops.core.call import Call, Slot


def forward_jvp(
    forward: Primitive,
    tangent: Primitive,
    primals: Sequence[jax.Array],
    tangents: Sequence[Any],
    *,
    call: Call,
) -> tuple[list[jax.Array], list[Any]]:
    saved = tuple(map(Slot, call.spec.backward.saves if call.spec.backward else ()))
    saving = dataclasses.replace(call, results=tuple(dict.fromkeys(call.results + saved)))
    found = dict(zip(saving.results, forward.bind(*primals, call=saving), strict=True))
    outputs = {slot: found[slot] for slot in call.results}
    smooth = tuple(slot.d for slot, x in outputs.items() if _is_float(x))
    if call.spec.backward is None or not smooth:
        raise TypeError(
            f"{call.spec.name} has no derivative, because its output is "
            f"{outputs[call.results[0]].dtype}. Train in a float type, or wrap the op's inputs in "
            "jax.lax.stop_gradient."
        )
    operands = dict(zip(call.operands, primals, strict=True))
    operands |= {slot: found[slot] for slot in saved}
    active = {slot.d: t for slot, t in zip(call.operands, tangents, strict=True) if _is_active(t)}
    dots = _bind(tangent, call, operands | active, smooth) if active else {}
    return list(outputs.values()), [
        dots.get(slot.d, ad.Zero(jax.typeof(x).to_tangent_aval())) for slot, x in outputs.items()
    ]


def tangent_transpose(
    backward: Primitive, cotangents: Sequence[Any], *arguments: Any, call: Call
) -> list[jax.Array | None]:
    assert call.spec.backward is not None
    given = dict(zip(call.operands, arguments, strict=True))
    operands = {slot: x for slot, x in given.items() if not slot.derivative}
    # Kernels always read the main output's cotangent, and the others' if there are any.
    operands[call.results[0]] = ad.instantiate_zeros(cotangents[0])
    operands |= {
        s: t for s, t in zip(call.results[1:], cotangents[1:], strict=True) if _is_active(t)
    }

    wanted = [slot for slot, x in given.items() if ad.is_undefined_primal(x)]
    by_kernel = tuple(slot for slot in wanted if slot.tensor in call.spec.backward.gradients)
    others = tuple(slot for slot in wanted if slot not in by_kernel)
    gradients = _bind(backward, call, operands, by_kernel)
    portable = dataclasses.replace(call.options, implementation="xla")
    gradients |= _bind(backward, dataclasses.replace(call, options=portable), operands, others)
    # A weight that all groups share gets the sum of their gradients.
    for slot, gradient in gradients.items():
        if shared_dims := gradient.ndim - given[slot].aval.ndim:
            gradients[slot] = gradient.sum(range(shared_dims))
    return [gradients.get(slot) for slot in call.operands]


def portable_jvp(
    primitive: Primitive,
    portable: Callable[..., list[jax.Array]],
    primals: Sequence[jax.Array],
    tangents: Sequence[Any],
    *,
    call: Call,
) -> tuple[list[jax.Array], list[jax.Array]]:
    active = {index: t for index, t in enumerate(tangents) if _is_active(t)}

    def of_active(*values: jax.Array) -> list[jax.Array]:
        replaced = dict(zip(active, values, strict=True))
        return portable(*(replaced.get(index, x) for index, x in enumerate(primals)), call=call)

    _, dots = jax.jvp(of_active, [primals[index] for index in active], list(active.values()))
    return primitive.bind(*primals, call=call), dots


def _bind(
    primitive: Primitive, like: Call, operands: dict[Slot, jax.Array], results: tuple[Slot, ...]
) -> dict[Slot, jax.Array]:
    if not results:
        return {}
    call = dataclasses.replace(like, operands=tuple(operands), results=results)
    return dict(zip(results, bind_aligned(primitive, call, list(operands.values())), strict=True))


def _is_float(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _is_active(tangent: Any) -> bool:
    return not isinstance(tangent, ad.Zero) and _is_float(tangent)
