"""Splits each row's tokens over a mesh axis.

The model keeps working on whole arrays, so positions, pooling and dropout mean what they mean on
one device. Only the kernels that need a whole row run on slices, under a `shard_map` of that axis
alone. An `axis` of None stands for no split.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax

from jaxops._layers.projections import all_gather

T = TypeVar("T")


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
    return jax.jit(run)(slices, jax.tree.map(all_gather, shared))


def across_tokens(function: Callable[..., T], *arrays: Any) -> T:
    """`function(*arrays)`, which may index and sort within rows however the arrays are split.

    JAX refuses that along Explicit axes, so it is left to XLA, which fetches from other devices
    just the tokens that are read. Results have their rows split, and nothing else.
    """
    shardings = [jax.typeof(array).sharding for array in jax.tree.leaves(arrays)]
    if not (split := [sharding for sharding in shardings if any(sharding.spec)]):
        return function(*arrays)
    layout = split[0].update(spec=jax.P(split[0].spec[0]))
    axes = layout.mesh.explicit_axes
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=layout)(*arrays)


def across_slices(
    axis: str | None, function: Callable[..., jax.Array], array: jax.Array
) -> jax.Array:
    """`function(array)`, whose tokens stay split although each may read its neighbours."""
    if not _is_explicit(axis):
        return function(array)
    return _left_to_xla(function, like=array, rows_over=axis)(array)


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
