"""A jitted function of a fixed model, with as little work in each call as may be."""

import collections
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp


def jit_bound(
    function: Callable[[Any, jax.Array], jax.Array], model: Any, *, is_small: bool
) -> Callable[[Any], jax.Array]:
    """`partial(jax.jit(function), model)`, but the model is flattened only once.

    For a model on one device, `is_small` shortens a call in ways that slow a large batch: vectors
    of one kind are passed as a single array, and a GPU writes its result to the host's memory.
    """
    leaves, structure = jax.tree.flatten(model)
    groups = collections.defaultdict(list)
    for index, leaf in enumerate(leaves):
        groups[_kind(leaf) if is_small and leaf.ndim == 1 else index].append(index)

    @partial(jax.jit, **_options_for_small(leaves[0].sharding) if is_small else {})
    def run(arrays: list[Any], inputs: jax.Array) -> jax.Array:
        by_index: dict[int, Any] = {}
        for group, array in zip(groups.values(), arrays, strict=True):
            by_index.update(zip(group, jnp.unstack(array) if group[1:] else [array], strict=True))
        in_order = [by_index[index] for index in sorted(by_index)]
        return function(jax.tree.unflatten(structure, in_order), inputs)

    members = ([leaves[index] for index in group] for group in groups.values())
    return partial(run, [jnp.stack(group) if group[1:] else group[0] for group in members])


def _options_for_small(sharding: Any) -> dict[str, Any]:
    if next(iter(sharding.device_set)).platform != "gpu":
        return {}
    return {
        "out_shardings": sharding.with_memory_kind("pinned_host"),
        # With few rows, cuBLAS is quicker.
        "compiler_options": {"xla_gpu_enable_triton_gemm": False},
    }


def _kind(vector: jax.Array) -> Hashable:
    return vector.shape, vector.dtype, vector.sharding
