"""The `vmap` rule, which always ends in one bind. call.py explains groups and rows."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from jaxops.core.alignment import bind_aligned
from jaxops.core.call import Call


def batch(
    primitive: Primitive, operands: Sequence[jax.Array], axes: Sequence[int | None], *, call: Call
) -> tuple[list[jax.Array], list[int]]:
    mapped = list(zip(call.operands, operands, axes, strict=True))
    is_group = any(map(call.is_weight, call.results)) or any(
        call.is_weight(slot) and axis is not None for slot, _, axis in mapped
    )
    position = 0 if is_group else call.group_dims
    new_dim = next(_dim(x, axis) for _, x, axis in mapped if axis is not None)
    data = next(_unmapped_dims(x, axis) for s, x, axis in mapped if not call.is_weight(s))

    batched = []
    for slot, x, axis in mapped:
        has_groups = call.mapped_dims(slot, x.ndim - (axis is not None)) > 0
        if axis is not None:
            x = jnp.moveaxis(x, axis, position)
            if call.is_weight(slot) and not has_groups:
                x = _insert(x, 1, data[: call.group_dims])
        elif not call.is_weight(slot) or (is_group and has_groups):
            x = _insert(x, position, [new_dim])
        batched.append(x)

    if is_group:
        call = dataclasses.replace(call, group_dims=call.group_dims + 1)
    else:
        call = dataclasses.replace(call, row_dims=call.row_dims + 1)
    return bind_aligned(primitive, call, batched), [position] * len(call.results)


# A dim's size, and the Explicit mesh axes that split it.
_Dim = tuple[int, str | tuple[str, ...] | None]


def _dim(x: jax.Array, axis: int) -> _Dim:
    return x.shape[axis], jax.typeof(x).sharding.spec[axis]


def _unmapped_dims(x: jax.Array, mapped_axis: int | None) -> list[_Dim]:
    return [_dim(x, axis) for axis in range(x.ndim) if axis != mapped_axis]


def _insert(x: jax.Array, position: int, new_dims: Sequence[_Dim]) -> jax.Array:
    """Broadcasts along new dims, split as they are elsewhere: a later reshard transposes badly."""
    if not new_dims:
        return x
    dims = _unmapped_dims(x, None)
    dims[position:position] = new_dims
    shape, entries = zip(*dims, strict=True)
    kept = [*range(position), *range(position + len(new_dims), len(dims))]
    mesh = jax.typeof(x).sharding.mesh
    axes = jax.tree.leaves(entries)
    is_valid = axes and not mesh.empty and len(set(axes)) == len(axes)
    sharding = jax.NamedSharding(mesh, jax.P(*entries)) if is_valid else None
    return jax.lax.broadcast_in_dim(x, shape, kept, out_sharding=sharding)
