"""Self-attention straight from the one GEMM that gives q, k and v, with no copy either way.

It has the definition, the handlers and the kernels of `flash_attention`. Only its shapes differ,
and those take a spec, since the rules for `vmap` and sharding follow from them.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxops.core.op import Op
from jaxops.ops._attention import blockwise
from jaxops.ops._attention.arguments import Mask, mask_pair
from jaxops.ops._attention.biases import DistanceBias, Named
from jaxops.ops._attention.dropout import draw_seeds


def joined_flash_attention(
    qkv: jax.Array, *, mask: Mask = None, dropout_key: jax.Array | None = None, **options: Any
) -> jax.Array:
    """`flash_attention` of the three parts of `qkv`, which is `[B, S, 3, H, D]`."""
    query_mask, key_mask = mask_pair(_op.spec.name, mask)
    seeds = None if dropout_key is None else draw_seeds(dropout_key, qkv.shape[0], qkv.shape[3])
    return _op(qkv=qkv, query_mask=query_mask, key_mask=key_mask, seeds=seeds, **options)["out"]


def _apart(qkv: jax.Array) -> Named:
    return dict(zip("qkv", jnp.unstack(qkv, axis=2), strict=True))


def _definition(*, qkv: jax.Array, **rest: Any) -> Named:
    return blockwise.forward(DistanceBias, **_apart(qkv), **rest)


def _gradients(*, qkv: jax.Array, **rest: Any) -> Named:
    found = blockwise.gradients(DistanceBias, **_apart(qkv), **rest)
    return found | {"qkv": jnp.stack([found[name] for name in "qkv"], axis=2)}


_op = Op("joined_flash_attention", _definition, gradients=_gradients)
