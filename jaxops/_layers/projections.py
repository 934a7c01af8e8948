"""Calls to projections, which a user may have replaced or sharded."""

from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxops._checkpoint.restore import Frozen
from jaxops.ops._gemm.operands import in_turn
from jaxops.ops._numerics import widen

T = TypeVar("T")


def is_linear(projection: Any) -> bool:
    """Whether it is a matmul and a bias. A subclass such as `nnx.LoRALinear` computes more."""
    return type(projection) is nnx.Linear


def is_fusable(projection: Any) -> bool:
    """Whether it is linear, with the usual matmul, so that a fused kernel may stand in."""
    return (
        is_linear(projection)
        and projection.precision is None
        and projection.dot_general is jax.lax.dot_general
        and projection.promote_dtype is nnx.nn.dtypes.promote_dtype
    )


def is_fusable_in(projection: Any, dtype: jnp.dtype) -> bool:
    return is_fusable(projection) and projection.dtype == dtype


def is_stock(module: Any) -> bool:
    """Whether it holds none of a user's modules or functions, which might compute anything."""

    def is_ours(part: nnx.Module) -> bool:
        others = (x for x in vars(part).values() if not isinstance(x, nnx.Module | nnx.Variable))
        return type(part).__module__.startswith("jaxops.") and not any(map(callable, others))

    plain = nnx.Linear, nnx.Dropout, nnx.Dict, nnx.Rngs, nnx.RngStream
    return isinstance(module, nnx.Module) and all(
        type(part) in plain or is_ours(part) for _, part in nnx.iter_modules(module)
    )


def project(projection: Any, x: jax.Array) -> jax.Array:
    """`projection(x)`, in the dtype of `x` whatever a replaced projection returns."""
    projected, bias = project_before_bias(projection, x)
    return projected if bias is None else add_bias(projected, all_gather(bias))


@jax.custom_jvp
def add_bias(x: jax.Array, bias: jax.Array) -> jax.Array:
    """`x + bias` in the dtype of `x`, but the bias's gradient adds the tokens up in float32."""
    # XLA adds a bias in the GEMM's own kernel only if it need not cast it there. Before jax 0.12
    # a barrier stops that too, so a bias that needs no cast gets none.
    if bias.dtype != x.dtype:
        bias = jax.lax.optimization_barrier(bias.astype(x.dtype))
    return x + jax.lax.expand_dims(bias, range(x.ndim - 1))


@add_bias.defjvp
def _add_bias_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    d_x, d_bias = tangents
    d_sum = widen(d_x) + jax.lax.expand_dims(widen(d_bias), range(d_x.ndim - 1))
    return add_bias(*primals), d_sum.astype(d_x.dtype)


def project_in_turn(*calls: tuple[Any, jax.Array]) -> list[jax.Array]:
    """`project(projection, x)` for each pair, as separate matmuls."""
    return in_turn((partial(project, projection), x) for projection, x in calls)


def join(*projections: Any, dtype: jnp.dtype) -> tuple[jax.Array, jax.Array] | None:
    """The kernel and bias of one matmul that stands for all of these, if they are fusable."""
    if not all(is_fusable_in(projection, dtype) for projection in projections):
        return None
    kernels = [all_gather(projection.kernel[...]).astype(dtype) for projection in projections]
    biases = [
        jnp.zeros_like(kernel[0]) if projection.bias is None else all_gather(projection.bias[...])
        for projection, kernel in zip(projections, kernels, strict=True)
    ]
    return jnp.concatenate(kernels, axis=1), jnp.concatenate(biases)


def project_before_bias(projection: Any, x: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    """The matmul, and a bias that the next kernel must add, if the two can be had apart."""
    if not is_linear(projection) or projection.bias is None:
        return all_gathered(projection)(x).astype(x.dtype), None
    operands = (x, all_gather(projection.kernel[...]))
    projected = projection.dot_general(
        *projection.promote_dtype(operands, dtype=projection.dtype),
        (((x.ndim - 1,), (0,)), ((), ())),
        precision=projection.precision,
    )
    return projected.astype(x.dtype), projection.bias[...]


def fusable_kernel(projection: Any, dtype: jnp.dtype) -> jax.Array | None:
    """The kernel, if the projection is `x @ kernel` in `dtype` and nothing more."""
    if is_fusable_in(projection, dtype) and projection.bias is None:
        return all_gather(projection.kernel[...]).astype(dtype)
    return None


def fusable_weights(projection: Any, dtype: jnp.dtype) -> tuple[jax.Array, jax.Array] | None:
    """The kernel and bias, if the projection is `x @ kernel + bias` in `dtype` and nothing more."""
    if is_fusable_in(projection, dtype) and projection.bias is not None:
        return all_gather(projection.kernel[...]).astype(dtype), projection.bias[...]
    return None


def all_gathered(module: T) -> T:
    """The module with all-gathered parameters. Its other variables are shared with the original."""
    if not isinstance(module, nnx.Module) or not any(map(_is_split, jax.tree.leaves(module))):
        return module
    graph, parameters, *rest = nnx.split(module, (nnx.Param, Frozen), ...)
    return nnx.merge(graph, jax.tree.map(all_gather, parameters), *rest)


def all_gather(parameter: jax.Array) -> jax.Array:
    """Gathers a parameter along Explicit mesh axes, where JAX will not choose how to multiply."""
    if not _is_split(parameter):
        return parameter
    return jax.reshard(parameter, jax.typeof(parameter).sharding.update(spec=jax.P()))


def _is_split(array: jax.Array) -> bool:
    return any(jax.typeof(array).sharding.spec)


def is_sharded(weights: Any) -> bool:
    arrays = (leaf for leaf in jax.tree.leaves(weights) if isinstance(leaf, jax.Array))
    return any(len(array.devices()) > 1 for array in arrays)
