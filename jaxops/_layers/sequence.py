"""Splits each row's tokens over a mesh axis.

The model keeps working on whole arrays, so positions, pooling and dropout mean what they mean on
one device. Only the kernels that need a whole row run on slices, under a `shard_map` of that axis
alone. An `axis` of None stands for no split.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from jaxops._layers.projections import whole


def check_split(axis: str | None, length: int, output_attentions: bool) -> None:
    if axis is None:
        return
    subject, mesh = f"split_sequence({axis!r})", jax.sharding.get_abstract_mesh()
    if axis not in mesh.axis_names:
        raise ValueError(
            f"{subject} needs a mesh with that axis, but the current one has {mesh.axis_names}. "
            "Call the model under jax.set_mesh(mesh)."
        )
    if axis in mesh.manual_axes:
        raise ValueError(
            f"{subject} takes whole rows, but is called inside a shard_map over that axis. "
            "Call the model under jax.jit: it makes its own shard_map."
        )
    if length % mesh.shape[axis]:
        raise ValueError(
            f"{subject} needs a length that is a multiple of the axis's {mesh.shape[axis]} "
            f"devices, but got {length}. Pad the rows, with 0 in attention_mask."
        )
    if output_attentions:
        raise ValueError(
            f"{subject} cannot give output_attentions, since no device sees a whole row of "
            "weights. Call split_sequence(None) first."
        )


def split_rows(axis: str | None, x: jax.Array) -> jax.Array:
    """Splits dim 1 over the axis, and leaves the other dims as they are."""
    if axis is None:
        return x
    if _is_explicit(axis):
        return _with_rows_over(axis, x)
    free = jax.P.UNCONSTRAINED
    return jax.lax.with_sharding_constraint(x, jax.P(free, axis, *[free] * (x.ndim - 2)))


def whole_rows(axis: str | None, x: jax.Array) -> jax.Array:
    """Gathers dim 1 of a small array along an Explicit axis, where JAX will not search it."""
    return _with_rows_over(None, x) if _is_explicit(axis) else x


def on_slices(
    axis: str, function: Callable[..., jax.Array], shared: Any, *by_token: jax.Array | None
) -> jax.Array:
    """`function(shared, *by_token)` on each device's slice of the arrays `[B, S, ...]`."""
    tokens = jax.P(None, axis)

    def mapped(slices: list[jax.Array | None], shared: Any) -> jax.Array:
        in_specs = (jax.P(), *[tokens] * len(slices))
        run = jax.shard_map(function, in_specs=in_specs, out_specs=tokens, axis_names={axis})
        return run(shared, *slices)

    slices = jax.tree.map(partial(split_rows, axis), list(by_token))
    # In jax 0.10, the transpose of a shard_map of only some Explicit axes gathers the batch.
    run = _left_to_xla(mapped, like=slices[0], rows_over=axis)
    # A shard_map of only some axes cannot run eagerly.
    return jax.jit(run)(slices, jax.tree.map(whole, shared))


def across_slices(
    axis: str | None, function: Callable[..., jax.Array], *arrays: jax.Array, stays_split: bool
) -> jax.Array:
    """`function(*arrays)`, for which XLA fetches from other devices just the tokens it reads."""
    if not _is_explicit(axis):
        return function(*arrays)
    return _left_to_xla(function, like=arrays[0], rows_over=axis if stays_split else None)(*arrays)


def _left_to_xla(
    function: Callable[..., jax.Array], like: jax.Array, rows_over: str | None
) -> Callable[..., jax.Array]:
    """Runs with every axis Auto, for a result whose batch is split as that of `like` is."""
    axes = jax.sharding.get_abstract_mesh().explicit_axes
    if not axes:
        return function
    layout = jax.P(jax.typeof(like).sharding.spec[0], rows_over if rows_over in axes else None)
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=layout)


def _is_explicit(axis: str | None) -> bool:
    return axis in jax.sharding.get_abstract_mesh().explicit_axes


def _with_rows_over(axis: str | None, x: jax.Array) -> jax.Array:
    batch, _, *rest = jax.typeof(x).sharding.spec
    return jax.reshard(x, jax.P(batch, axis, *rest))
