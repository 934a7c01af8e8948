"""Self-attention straight from the one GEMM that gives q, k and v, with no copy either way.

These ops have the definitions, the handlers and the kernels of the two public ones. Only their
shapes differ, and those take a spec, since the rules for `vmap` and sharding follow from them.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.core.op import Op
from jaxops.ops._attention import blockwise
from jaxops.ops._attention.arguments import Mask, mask_pair
from jaxops.ops._attention.biases import Bias, DisentangledBias, DistanceBias, Named
from jaxops.ops._attention.dropout import draw_seeds
from jaxops.ops.flash_disentangled_attention import table_constants


def joined_flash_attention(qkv: jax.Array, **options: Any) -> jax.Array:
    """`flash_attention` of the three parts of `qkv`, which is `[B, S, 3, H, D]`."""
    return _attend(_plain, qkv, **options)


def joined_disentangled_attention(qkv: jax.Array, **options: Any) -> jax.Array:
    """`flash_disentangled_attention` likewise."""
    return _attend(_disentangled, qkv, **options)


def _attend(
    op: Op,
    qkv: jax.Array,
    *,
    mask: Mask = None,
    dropout_key: jax.Array | None = None,
    **options: Any,
) -> jax.Array:
    query_mask, key_mask = mask_pair(op.spec.name, mask)
    seeds = None if dropout_key is None else draw_seeds(dropout_key, qkv.shape[0], qkv.shape[3])
    return op(qkv=qkv, query_mask=query_mask, key_mask=key_mask, seeds=seeds, **options)["out"]


def _apart(qkv: jax.Array) -> Named:
    return dict(zip("qkv", jnp.unstack(qkv, axis=2), strict=True))


def _definition(bias: type[Bias], *, qkv: jax.Array, **rest: Any) -> Named:
    return blockwise.forward(bias, **_apart(qkv), **rest)


def _gradients(bias: type[Bias], *, qkv: jax.Array, **rest: Any) -> Named:
    found = blockwise.gradients(bias, **_apart(qkv), **rest)
    return found | {"qkv": jnp.stack([found[name] for name in "qkv"], axis=2)}


def _op(name: str, bias: type[Bias], **more: Any) -> Op:
    return Op(name, partial(_definition, bias), gradients=partial(_gradients, bias), **more)


_plain = _op("joined_flash_attention", DistanceBias)
_disentangled = _op("joined_disentangled_attention", DisentangledBias, constants=table_constants)
