"""Starts batches on a fixed model, with as little work in each call as may be."""

import collections
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._engine.transfers import Posted, Queued, received
from jaxops.core import backend

Function = Callable[[Any, jax.Array], jax.Array]
Launch = Callable[[np.ndarray], Queued]


def has_kernels(device: Any) -> bool:
    return device in backend.nvidia_gpus() and not backend.machine_obstacle()


def launcher(function: Function, model: Any, device: Any, *, is_small: bool) -> Launch:
    """On one GPU, `is_small` shortens a call in ways that would slow a large batch."""
    if not has_kernels(device):
        program = _jit_bound(function, model, stacks_vectors=False)
        return lambda inputs: Queued(program(inputs))
    program = _jit_bound(
        lambda model, inputs: function(model, received(inputs)),
        model,
        stacks_vectors=is_small,
        # With few rows, cuBLAS is quicker.
        compiler_options={"xla_gpu_enable_triton_gemm": False} if is_small else None,
    )
    return lambda inputs: Posted(program, inputs, device)


def _jit_bound(
    function: Function, model: Any, *, stacks_vectors: bool, **options: Any
) -> Callable[[Any], jax.Array]:
    """`partial(jax.jit(function), model)`, but the model is flattened only once.

    A call also spends time on each array, so `stacks_vectors` passes those of one kind as one.
    """
    leaves, structure = jax.tree.flatten(model)
    groups = collections.defaultdict(list)
    for index, leaf in enumerate(leaves):
        groups[_kind(leaf) if stacks_vectors and leaf.ndim == 1 else index].append(index)

    @partial(jax.jit, **options)
    def run(arrays: list[Any], inputs: jax.Array) -> jax.Array:
        by_index: dict[int, Any] = {}
        for group, array in zip(groups.values(), arrays, strict=True):
            by_index.update(zip(group, jnp.unstack(array) if group[1:] else [array], strict=True))
        in_order = [by_index[index] for index in sorted(by_index)]
        return function(jax.tree.unflatten(structure, in_order), inputs)

    members = ([leaves[index] for index in group] for group in groups.values())
    return partial(run, [jnp.stack(group) if group[1:] else group[0] for group in members])


def _kind(vector: jax.Array) -> Hashable:
    return vector.shape, vector.dtype
