"""Builds a module around a checkpoint's tensors."""

import functools
import re
import zlib
from collections.abc import Callable, Collection
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxops._checkpoint.tensors import Checkpoint, ParameterPath
from jaxops._checkpoint.warning import warn

M = TypeVar("M", bound=nnx.Module)
ShardingRule = Callable[[ParameterPath, tuple[int, ...]], jax.sharding.Sharding | None]


class Frozen(nnx.Variable):
    """A parameter that is not trained. It is no `nnx.Param`, so gradients pass it by."""


class Restored(NamedTuple, Generic[M]):
    module: M
    # The dotted paths of the heads that start afresh, and the checksum of each other parameter.
    new_heads: list[str]
    checksums: tuple[int, ...]


def restore(
    build: Callable[..., M],
    checkpoint: Checkpoint[Any],
    *,
    rngs: nnx.Rngs | None,
    sharding: ShardingRule | None = None,
    heads: Collection[str] = (),
    discarded: Collection[str] = (),
    is_exact: bool = False,
) -> Restored[M]:
    """`build(rngs=rngs)` in eval mode, with the checkpoint's values for its parameters.

    Those of its `heads` that are `discarded`, or that the checkpoint wholly lacks, start afresh. If
    it `is_exact` that is an error, as is an unused tensor that is not part of another job's head.
    """
    if sharding is not None and not callable(sharding):
        raise TypeError(
            f"sharding must be a function from (path, shape) to a Sharding, but got {sharding!r}. "
            "For one sharding throughout, pass lambda path, shape: sharding."
        )
    rngs = nnx.Rngs(0) if rngs is None else read_rngs(rngs)
    # Built without values, since every one of them is about to be replaced.
    module = nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0)))
    parameters = parameters_of(module)
    by_head = {head: [path for path in parameters if is_under(path, head)] for head in heads}
    new_heads = [
        head
        for head, paths in by_head.items()
        if paths and (head in discarded or not any(path in checkpoint for path in paths))
    ]
    if new_heads and is_exact:
        raise ValueError(
            f"The checkpoint has no trained {' or '.join(new_heads)}, so it cannot do this job. "
            "Name one that was fine-tuned for it."
        )
    fresh = {path for head in new_heads for path in by_head[head]}
    checkpoint.skip(fresh)
    initial = functools.cache(lambda: _initial_values(build, fresh, rngs))

    checksums = []
    # New heads come last, so that nothing is allocated for sizes that the checkpoint contradicts.
    for path, parameter in sorted(parameters.items(), key=lambda item: item[0] in fresh):
        value = initial()[path] if path in fresh else checkpoint.read(path, parameter.shape)
        # Cast on the host, so that no device ever holds more than its own shard. A kernel keeps its
        # stored order, since `device_put` transposes several times as fast as NumPy.
        value = value.astype(parameter.dtype, order="K")
        checksums += [] if path in fresh else [checksum(value)]
        placement = None if sharding is None else sharding(path, value.shape)
        try:
            # Transfers that lagged behind the reading would keep their tensors on the host.
            parameter.set_value(jax.block_until_ready(jax.device_put(value, placement)))
        except ValueError as error:
            raise ValueError(f"sharding gave {placement} for {path}: {error}") from error
    for _, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Dropout):
            node.rngs = rngs.dropout.fork()
    module.eval()
    if unused := checkpoint.unused(wants_head=bool(heads) and not is_exact):
        message = (
            f"The checkpoint holds tensors that this {type(module).__name__} does not use, so its "
            f"results may differ from those of the model that was saved: {_listed(unused)}."
        )
        if is_exact:
            raise ValueError(f"{message} To go without them, load the model with from_pretrained.")
        warn(message)
    if new_heads:
        warn(
            f"The checkpoint has no {' or '.join(new_heads)} that fits this "
            f"{type(module).__name__}, so those parameters are newly initialised. "
            "Train the model before you use it."
        )
    return Restored(module, new_heads, tuple(checksums))


def checksum(value: np.ndarray) -> int:
    """Of a sample that shows any training, and that a cast to bfloat16 leaves as it is."""
    sample = value.flat[:: value.size // 4096 | 1]
    return zlib.crc32(sample.astype(jnp.bfloat16).tobytes())


def read_rngs(rngs: Any) -> nnx.Rngs:
    if not isinstance(rngs, nnx.Rngs):
        raise TypeError(
            f"rngs must be an nnx.Rngs, but got {type(rngs).__name__}. "
            "Pass nnx.Rngs(seed), or nnx.Rngs(dropout=key) for a call."
        )
    return rngs


def parameters_of(module: nnx.Module) -> dict[ParameterPath, nnx.Param]:
    return dict(nnx.to_flat_state(nnx.state(module, (nnx.Param, Frozen))))


def kernel_shapes(module: nnx.Module) -> dict[ParameterPath, tuple[int, ...]]:
    return {path: x.shape for path, x in parameters_of(module).items() if path[-1] == "kernel"}


def is_under(path: ParameterPath, head: str) -> bool:
    return f"{'.'.join(map(str, path))}.".startswith(f"{head}.")


def _listed(names: list[str]) -> str:
    """Many names are given once for all layers."""
    if len(names) > 16:
        names = [re.sub(r"\.\d+\.", ".N.", name) for name in names]
    return ", ".join(dict.fromkeys(names))


def _initial_values(
    build: Callable[..., nnx.Module], paths: Collection[ParameterPath], rngs: nnx.Rngs
) -> dict[ParameterPath, np.ndarray]:
    @jax.jit  # Which leaves out the work of initialising the encoder.
    def initialise(key: jax.Array) -> dict[ParameterPath, jax.Array]:
        parameters = parameters_of(build(rngs=nnx.Rngs(key)))
        return {path: value[...] for path, value in parameters.items() if path in paths}

    return jax.device_get(initialise(rngs.params()))
