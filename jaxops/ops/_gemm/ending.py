"""A sublayer's last projection, its residual and their norm, as one kernel where that gains."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxops.core.call import Implementation
from jaxops.core.op import Op
from jaxops.ops._gemm.dense_gelu import dense_gelu
from jaxops.ops._gemm.feed_forward import feed_forward
from jaxops.ops._gemm.fusion import FEWEST_ROWS, Fusion, bind_tree, fuse, may_fuse, of_tree
from jaxops.ops._numerics import widen
from jaxops.ops.skip_layer_norm import definition, skip_layer_norm

# Two multiprocessors hold 128 whole rows in their registers.
WIDTHS = (384, 768)
# Where the kernel draws level with the steps, at the larger width.
LEAST_FILL = 0.82
# Wider rows take two tiles in turn, and gain less.
WIDEST, LEAST_WIDEST_FILL = 1024, 0.9


def dense_skip_layer_norm(
    x: jax.Array,
    kernel: jax.Array,
    skip: jax.Array,
    gamma: jax.Array,
    beta: jax.Array,
    *,
    bias: jax.Array | None = None,
    up: tuple[jax.Array, jax.Array] | None = None,
    eps: float,
    return_sum: bool = False,
    implementation: Implementation = None,
) -> Any:
    """`skip_layer_norm(x @ kernel, ...)`. Below `WIDEST`, one kernel rounds only its results.

    With `up`, x first goes through `dense_gelu(x, *up)`, so that derivatives see a `feed_forward`.
    """
    norm = {"skip": skip, "gamma": gamma, "beta": beta, "bias": bias}
    operands: Any = x, up, kernel, norm
    options: dict[str, Any] = {"eps": eps, "return_sum": return_sum}
    width = kernel.shape[1]
    if may_fuse(x, kernel, implementation) and skip.dtype == x.dtype and width in (*WIDTHS, WIDEST):
        results = bind_tree(
            _widest_p if width == WIDEST else _fusion_p,
            *operands,
            **options,
            implementation=implementation,
        )
    else:
        results = _apart(*operands, **options, implementation=implementation)
    return tuple(results) if return_sum else results[0]


def _apart(
    x: jax.Array,
    up: Any,
    kernel: jax.Array,
    norm: Any,
    *,
    implementation: Implementation,
    **options: Any,
) -> list[jax.Array]:
    if up:
        x = feed_forward(x, up[0], up[1], kernel, implementation=implementation)
    else:
        x = jnp.dot(x, kernel)
    return jax.tree.leaves(skip_layer_norm(x, **norm, **options, implementation=implementation))


def _fused(
    x: jax.Array,
    up: Any,
    kernel: jax.Array,
    norm: Any,
    *,
    implementation: Implementation,
    **options: Any,
) -> list[jax.Array]:
    x = dense_gelu(x, *up, implementation=implementation) if up else x
    results = _op(x=x, kernel=kernel, **norm, **options, implementation=implementation)
    return [results[name] for name in _op.spec.outputs if name in results]


def _definition(*, x: jax.Array, kernel: jax.Array, **norm: Any) -> dict[str, jax.Array]:
    return definition(x=widen(x) @ widen(kernel), **norm)


_op = Op("dense_skip_layer_norm", _definition)
_forms = of_tree(_apart), of_tree(_fused)
_fusion_p = fuse(Fusion(_op, "inference", FEWEST_ROWS, LEAST_FILL), *_forms)
_widest_p = fuse(Fusion(_op, f"width_{WIDEST}", FEWEST_ROWS, LEAST_WIDEST_FILL), *_forms)
