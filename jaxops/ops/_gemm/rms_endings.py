"""A sublayer's last projection, its residual and their RMSNorm, with no pass for the norm."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.core.call import Implementation
from jaxops.core.op import Op
from jaxops.ops._gemm.fusion import FEWEST_ROWS, Fusion, bind_tree, fuse, may_fuse, of_tree
from jaxops.ops._gemm.operands import Scaled
from jaxops.ops._numerics import along_last_axis, widen
from jaxops.ops.rms_norm import rms_norm

# Deferring gains nothing with fewer rows, since its tiles are large. Nor does it with wider rows,
# whose norm is a small part of a layer's time.
FEWEST_DEFERRED_ROWS, WIDEST_DEFERRED = 6144, 1024
COLUMNS_IN_PART = 128
SANDWICH_WIDTH = 768
# The kernel that holds whole rows is still a little ahead of a GEMM and two norms at this fill.
LEAST_SANDWICH_FILL = 0.6


def dense_deferred_norm(
    x: jax.Array,
    kernel: jax.Array,
    skip: jax.Array,
    gamma: jax.Array,
    *,
    eps: float,
    implementation: Implementation = None,
) -> tuple[Scaled, jax.Array]:
    """The RMSNorm of `x @ kernel + skip`, and that sum.

    A tile has only part of a row, so the kernel leaves the division to the next GEMM. What it
    writes meanwhile is as large as the residual times gamma, which float16 might not hold.
    """
    operands: Any = x, kernel, skip, gamma
    options: dict[str, Any] = {"eps": eps, "implementation": implementation}
    is_bfloat16 = all(operand.dtype == jnp.bfloat16 for operand in operands)
    if is_bfloat16 and kernel.shape[1] <= WIDEST_DEFERRED and may_fuse(x, kernel, implementation):
        values, scales, total = bind_tree(_deferred_p, *operands, **options)
        return Scaled(values, scales), total
    normed, total = _dense_norm(*operands, **options)
    return Scaled(normed), total


def _named(op: Op, operands: Sequence[jax.Array]) -> dict[str, Any]:
    return dict(zip(op.spec.inputs, operands, strict=True))


def _dense_norm(
    x: jax.Array, kernel: jax.Array, skip: jax.Array, gamma: jax.Array, **options: Any
) -> Any:
    return rms_norm(jnp.dot(x, kernel), gamma, skip=skip, return_sum=True, **options)


def _deferred_apart(*operands: jax.Array, **options: Any) -> list[jax.Array]:
    normed, total = _dense_norm(*operands, **options)
    return [normed, jnp.ones_like(normed[..., 0], jnp.float32), total]


def _deferred_fused(*operands: jax.Array, eps: float, **options: Any) -> list[jax.Array]:
    results = _deferred(**_named(_deferred, operands), **options)
    # XLA would give a reduction a kernel of its own.
    mean_squares = sum(jnp.unstack(results["squares"], axis=-1)) / results["sum"].shape[-1]
    return [results["out"], jax.lax.rsqrt(mean_squares + eps), results["sum"]]


def _deferred_definition(
    *, x: jax.Array, kernel: jax.Array, skip: jax.Array, gamma: jax.Array
) -> dict[str, jax.Array]:
    total = widen(x) @ widen(kernel) + widen(skip)
    *rows, width = total.shape
    padded = jnp.pad(total, [*[(0, 0)] * len(rows), (0, -width % COLUMNS_IN_PART)])
    parts = padded.reshape(*rows, padded.shape[-1] // COLUMNS_IN_PART, COLUMNS_IN_PART)
    weighted = total * along_last_axis(gamma, total)
    return {"out": weighted, "sum": total, "squares": jnp.square(parts).sum(-1)}


def dense_sandwich_norm(
    x: jax.Array,
    kernel: jax.Array,
    inner_gamma: jax.Array,
    skip: jax.Array,
    gamma: jax.Array,
    *,
    eps: float,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """The RMSNorm of `RMSNorm(x @ kernel) + skip`, and that sum, as in Gemma."""
    operands: Any = x, kernel, inner_gamma, skip, gamma
    options: dict[str, Any] = {"eps": eps, "implementation": implementation}
    is_taken = skip.dtype == x.dtype and kernel.shape[1] == SANDWICH_WIDTH
    if is_taken and may_fuse(x, kernel, implementation):
        normed, total = bind_tree(_sandwich_p, *operands, **options)
    else:
        normed, total = _sandwich_apart(*operands, **options)
    return normed, total


def _sandwich_apart(
    x: jax.Array,
    kernel: jax.Array,
    inner_gamma: jax.Array,
    skip: jax.Array,
    gamma: jax.Array,
    **options: Any,
) -> list[jax.Array]:
    inner = rms_norm(jnp.dot(x, kernel), inner_gamma, **options)
    return list(rms_norm(inner, gamma, skip=skip, return_sum=True, **options))


def _sandwich_fused(*operands: jax.Array, **options: Any) -> list[jax.Array]:
    results = _sandwich(**_named(_sandwich, operands), **options)
    return [results["out"], results["sum"]]


def _sandwich_definition(*, eps: float, **arrays: jax.Array) -> dict[str, jax.Array]:
    results = _sandwich_apart(**jax.tree.map(widen, arrays), eps=eps, implementation="xla")
    return dict(zip(("out", "sum"), results, strict=True))


_deferred = Op("dense_deferred_norm", _deferred_definition)
_deferred_p = fuse(
    Fusion(_deferred, "inference", FEWEST_DEFERRED_ROWS),
    of_tree(_deferred_apart),
    of_tree(_deferred_fused),
)
_sandwich = Op("dense_sandwich_norm", _sandwich_definition)
_sandwich_p = fuse(
    Fusion(_sandwich, "inference", FEWEST_ROWS, LEAST_SANDWICH_FILL),
    of_tree(_sandwich_apart),
    of_tree(_sandwich_fused),
)
