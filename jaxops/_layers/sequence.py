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


def split_tokens(axis: str | None, x: jax.Array) -> jax.Array:
    """Splits dim 1 over the axis, and leaves the other dims as they are."""
    if axis is None:
        return x
    if axis in jax.sharding.get_abstract_mesh().explicit_axes:
        rows, _, *rest = jax.typeof(x).sharding.spec
        return jax.reshard(x, jax.P(rows, axis, *rest))
    free = jax.P.UNCONSTRAINED
    return jax.lax.with_sharding_constraint(x, jax.P(free, axis, *[free] * (x.ndim - 2)))


def on_slices(
    axis: str, function: Callable[..., jax.Array], shared: Any, *by_token: Any
) -> jax.Array:
    """`function(shared, *by_token)` on each device's slice of the arrays `[B, S, ...]`."""
    tokens = jax.P(None, axis)

    def mapped(slices: list[Any], shared: Any) -> jax.Array:
        in_specs = (jax.P(), *[tokens] * len(slices))
        run = jax.shard_map(function, in_specs=in_specs, out_specs=tokens, axis_names={axis})
        return run(shared, *slices)

    slices = jax.tree.map(partial(split_tokens, axis), list(by_token))
    # In jax 0.10, the transpose of a shard_map of only some Explicit axes gathers the batch.
    run = mapped
    if axes := jax.sharding.get_abstract_mesh().explicit_axes:
        rows = jax.typeof(jax.tree.leaves(slices)[0]).sharding.spec[0]
        layout = jax.P(rows, axis if axis in axes else None)
        run = jax.sharding.auto_axes(mapped, axes=axes, out_sharding=layout)
    # A shard_map of only some axes cannot run eagerly.
    return jax.jit(run)(slices, jax.tree.map(all_gather, shared))


def across_tokens(function: Callable[..., T], *arrays: Any, stays_split: bool = False) -> T:
    """`function(*arrays)`, which may index and sort within rows however the arrays are split.

    JAX refuses that along Explicit axes, so it is left to XLA, which fetches from other devices
    just the tokens that are read. Results have their rows split as the first split array has, and
    with `stays_split` their tokens too.
    """
    shardings = [jax.typeof(array).sharding for array in jax.tree.leaves(arrays)]
    if not (split := [sharding for sharding in shardings if any(sharding.spec)]):
        return function(*arrays)
    layout = split[0].update(spec=jax.P(*split[0].spec[: 1 + stays_split]))
    axes = layout.mesh.explicit_axes
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=layout)(*arrays)
