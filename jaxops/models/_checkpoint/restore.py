"""Builds a module around a checkpoint's tensors."""

import functools
import warnings
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx

from jaxops.models._checkpoint.tensors import Checkpoint, ParameterPath

M = TypeVar("M", bound=nnx.Module)
ShardingRule = Callable[[ParameterPath, tuple[int, ...]], jax.sharding.Sharding | None]


def restore(
    build: Callable[..., M],
    checkpoint: Checkpoint[Any],
    *,
    rngs: nnx.Rngs | None,
    sharding: ShardingRule | None = None,
    heads: Collection[str] = (),
    discarded: Collection[str] = (),
) -> M:
    """`build(rngs=rngs)` in eval mode, with the checkpoint's values for its parameters.

    Those of its `heads` that are `discarded`, or that the checkpoint wholly lacks, start afresh.
    """
    if sharding is not None and not callable(sharding):
        raise TypeError(
            f"sharding must be a function from (path, shape) to a Sharding, but got {sharding!r}. "
            "For one sharding throughout, pass lambda path, shape: sharding."
        )
    rngs = nnx.Rngs(0) if rngs is None else rngs
    # Built without values, since every one of them is about to be replaced.
    module = nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0)))
    parameters = parameters_of(module)
    stored = {path[0] for path in parameters if path in checkpoint}
    fresh = [head for head in heads if head in discarded or head not in stored]
    initial = functools.cache(lambda: _initial_values(build, fresh, rngs))

    # New heads come last, so that nothing is allocated for sizes that the checkpoint contradicts.
    for path, parameter in sorted(parameters.items(), key=lambda item: item[0][0] in fresh):
        value = initial()[path] if path[0] in fresh else checkpoint.read(path, parameter.shape)
        # Cast on the host, so that no device ever holds more than its own shard.
        value = value.astype(parameter.dtype, order="C")
        placement = None if sharding is None else sharding(path, value.shape)
        try:
            parameter.set_value(jax.device_put(value, placement))
        except ValueError as error:
            raise ValueError(f"sharding gave {placement} for {path}: {error}") from error
    for _, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Dropout):
            node.rngs = rngs.dropout.fork()
    module.eval()
    if fresh:
        warnings.warn(
            f"The checkpoint has no {' or '.join(fresh)} that fits this {type(module).__name__}, "
            "so those parameters are newly initialised. Train the model before you use it.",
            stacklevel=4,
        )
    return module


def parameters_of(module: nnx.Module) -> dict[ParameterPath, nnx.Param]:
    return dict(nnx.to_flat_state(nnx.state(module, nnx.Param)))


def _initial_values(
    build: Callable[..., nnx.Module], heads: Collection[str], rngs: nnx.Rngs
) -> dict[ParameterPath, np.ndarray]:
    @jax.jit  # Which leaves out the work of initialising the encoder.
    def initialise(key: jax.Array) -> dict[ParameterPath, jax.Array]:
        parameters = parameters_of(build(rngs=nnx.Rngs(key)))
        return {path: value[...] for path, value in parameters.items() if path[0] in heads}

    return jax.device_get(initialise(rngs.params()))
