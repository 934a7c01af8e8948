"""Attention in 16 bits, whose result is the e4m3 operand of the output projection."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxops.core.op import Op
from jaxops.ops._attention import blockwise
from jaxops.ops._attention.arguments import Mask, mask_pair
from jaxops.ops._attention.biases import DisentangledBias, DistanceBias, Named
from jaxops.ops._fp8.rounding import saturated
from jaxops.ops.flash_disentangled_attention import table_constants


def rounded_attention(bias: Any, **arguments: Any) -> Named:
    results = blockwise.forward(bias, dropout_rate=0.0, **arguments)
    return results | {"out": saturated(results["out"])}


def _definition(*, qkv: jax.Array, **rest: Any) -> Named:
    q, k, v = jnp.unstack(qkv, axis=2)
    bias = DistanceBias if "distance_bias" in rest else DisentangledBias
    return rounded_attention(bias, q=q, k=k, v=v, **rest)


_op = Op("fp8_attention", _definition, constants=table_constants)


def fp8_attention(qkv: jax.Array, mask: Mask, **options: Any) -> jax.Array:
    """`qkv` is `[B, S, 3, H, D]`. `options` may hold a bias by distance, or DeBERTa's tables."""
    query_mask, key_mask = mask_pair(_op.spec.name, mask)
    return _op(qkv=qkv, query_mask=query_mask, key_mask=key_mask, **options)["out"]
