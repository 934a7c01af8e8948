"""Projections to gates and values, and `activation(gates) * values`, as one kernel where it can."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.core.call import Implementation
from jaxops.core.op import Op
from jaxops.ops._gemm.fusion import FEWEST_ROWS, Fusion, bind_tree, fuse, may_fuse, of_tree
from jaxops.ops._gemm.operands import Scaled, products
from jaxops.ops._numerics import widen

erf_gelu = partial(jax.nn.gelu, approximate=False)
tanh_gelu = partial(jax.nn.gelu, approximate=True)
# The kernels know each by its place here.
GATES = (erf_gelu, tanh_gelu, jax.nn.silu)


def dense_gated(
    x: jax.Array | Scaled,
    kernel: jax.Array,
    up: jax.Array | None = None,
    *,
    activation: int,
    implementation: Implementation = None,
) -> jax.Array:
    """`kernel` is the gates' `[K, N]` and `up` the values', or else it is both, `[K, 2N]`."""
    x, halves = Scaled.of(x), 2 if up is None else 1
    kernel = kernel.reshape(len(kernel), halves, kernel.shape[1] // halves)
    kernels = [kernel] if up is None else [kernel, up]
    if all(may_fuse(x.values, each, implementation) for each in kernels):
        return bind_tree(_fusion_p, x, kernels, activation=activation)[0]
    return _apart(x, kernels, activation=activation)[0]


def _apart(x: Scaled, kernels: list[jax.Array], *, activation: int) -> list[jax.Array]:
    projected = [widen(each) for each in products(x, kernels)]
    gates, values = projected if len(kernels) == 2 else jnp.split(projected[0], 2, axis=-1)
    return [(GATES[activation](gates) * values).astype(x.dtype)]


def _fused(x: Scaled, kernels: list[jax.Array], **options: Any) -> list[jax.Array]:
    weights = dict(zip(("kernel", "up"), kernels, strict=False))
    return [_op(x=x.values, x_scales=x.scales, **weights, **options, implementation="cuda")["out"]]


def _definition(
    *, x: jax.Array, x_scales: jax.Array | None = None, activation: int, **weights: jax.Array
) -> dict[str, jax.Array]:
    kernels = [widen(weights[name]) for name in ("kernel", "up") if name in weights]
    return {"out": _apart(Scaled(widen(x), x_scales), kernels, activation=activation)[0]}


_op = Op("dense_gated", _definition)
_fusion_p = fuse(Fusion(_op, "inference", FEWEST_ROWS), of_tree(_apart), of_tree(_fused))
