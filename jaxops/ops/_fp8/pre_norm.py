"""The ops of a pre-norm block in FP8, whose operands' scales are all in the weights."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.core.op import Op
from jaxops.ops._attention.biases import DistanceBias, Named
from jaxops.ops._fp8 import dense
from jaxops.ops._fp8.attention import rounded_attention
from jaxops.ops._fp8.rounding import LARGEST, saturated
from jaxops.ops._gemm.gated import GATES
from jaxops.ops._gemm.heads import into_heads
from jaxops.ops._numerics import widen


def _norm(*, x: jax.Array, skip: jax.Array | None = None, eps: float) -> Named:
    z = widen(x) if skip is None else widen(x) + widen(skip)
    squares = jnp.square(z).sum(-1, keepdims=True) + eps * z.shape[-1]
    return {"out": saturated(z * (LARGEST * jax.lax.rsqrt(squares))), "sum": z}


def _projected(x: jax.Array, kernel: jax.Array, **vectors: jax.Array) -> jax.Array:
    flat: dict[str, Any] = jax.tree.map(jnp.ravel, vectors)
    return dense.definition(x=x, kernel=jax.lax.collapse(kernel, 0, 2), **flat, gelu=False)["out"]


def _heads(
    *,
    x: jax.Array,
    kernel: jax.Array,
    kernel_scales: jax.Array,
    bias: jax.Array,
    rotation: jax.Array,
    key_heads: int,
    eps: float,
    **gammas: jax.Array,
) -> Named:
    qkv = _projected(x, kernel, kernel_scales=kernel_scales, bias=bias)
    ends = [(len(kernel) - after * key_heads) * kernel.shape[1] for after in (2, 1)]
    results = into_heads(jnp.split(qkv, ends, axis=-1), rotation, gammas, eps)
    return dict(zip(fp8_dense_heads.spec.outputs, results, strict=True))


def _gated(*, activation: int, **projection: jax.Array) -> Named:
    gates, values = jnp.split(_projected(**projection), 2, axis=-1)
    return {"out": saturated(GATES[activation](gates) * values)}


fp8_pre_norm = Op("fp8_pre_norm", _norm)
fp8_dense_heads = Op("fp8_dense_heads", _heads)
fp8_flash_attention = Op("fp8_flash_attention", partial(rounded_attention, DistanceBias))
fp8_dense_gated = Op("fp8_dense_gated", _gated)
