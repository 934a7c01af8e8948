"""A jitted function of a fixed model, with as little work in each call as may be."""

import collections
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp


def jit_bound(
    function: Callable[[Any, jax.Array], jax.Array], model: Any, *, stacks_vectors: bool
) -> Callable[[Any], jax.Array]:
    """`partial(jax.jit(function), model)`, but the model is flattened only once.

    A call also spends time on each array that it is given. `stacks_vectors` passes those of one
    kind as a single array, which helps small batches, but slows the kernels of large ones.
    """
    leaves, structure = jax.tree.flatten(model)
    groups = collections.defaultdict(list)
    for index, leaf in enumerate(leaves):
        groups[_kind(leaf) if stacks_vectors and _is_local_vector(leaf) else index].append(index)

    @jax.jit
    def run(arrays: list[Any], inputs: jax.Array) -> jax.Array:
        by_index: dict[int, Any] = {}
        for group, array in zip(groups.values(), arrays, strict=True):
            by_index.update(zip(group, jnp.unstack(array) if group[1:] else [array], strict=True))
        in_order = [by_index[index] for index in sorted(by_index)]
        return function(jax.tree.unflatten(structure, in_order), inputs)

    members = ([leaves[index] for index in group] for group in groups.values())
    return partial(run, [jnp.stack(group) if group[1:] else group[0] for group in members])


def _is_local_vector(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and leaf.ndim == 1 and len(leaf.devices()) == 1


def _kind(vector: jax.Array) -> Hashable:
    return vector.shape, vector.dtype, vector.sharding
