"""DeBERTa's attention, between the projections."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxops.core.call import Implementation
from jaxops.models._config import DebertaConfig
from jaxops.ops.disentangled_attention import disentangled_attention


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    pos_q: jax.Array | None,
    pos_k: jax.Array | None,
    *,
    mask: jax.Array | None,
    dropout: Callable[[jax.Array], jax.Array],
    config: DebertaConfig,
    implementation: Implementation,
) -> jax.Array:
    """Attends over `[B, S, H, D]` with `[2*span, H, D]` tables. Padded queries give zeros."""
    scores = _scores(q, k, pos_q, pos_k, config, implementation)
    scores = scores.astype(jnp.float32 if scores.dtype.itemsize < 4 else scores.dtype)
    if mask is None:
        weights = jax.nn.softmax(scores)
    else:
        query_text, key_text = mask[:, None, :, None], mask[:, None, None, :]
        # Padding attends to padding and is zeroed afterwards, so that no softmax is empty.
        weights = jax.nn.softmax(jnp.where(query_text == key_text, scores, -jnp.inf))
        weights = jnp.where(query_text.astype(bool), weights, 0)
    return jnp.einsum("bhqk,bkhd->bqhd", dropout(weights).astype(v.dtype), v)


def _scores(
    q: jax.Array,
    k: jax.Array,
    pos_q: jax.Array | None,
    pos_k: jax.Array | None,
    config: DebertaConfig,
    implementation: Implementation,
) -> jax.Array:
    # Checkpoints count the terms of pos_att_type even when relative attention is off.
    scale = (config.head_dim * (1 + len(config.pos_att_type))) ** -0.5
    # The scale's power of two goes first: it rounds nothing, and keeps float16 products in range.
    factor, exponent = math.frexp(scale)
    q = q * 2.0**exponent
    c2c = jnp.einsum("bqhd,bkhd->bhqk", q, k)
    c2p = None if pos_k is None else jnp.einsum("bqhd,shd->bhqs", q, pos_k)
    p2c = None if pos_q is None else jnp.einsum("bkhd,shd->bhks", k, pos_q * 2.0**exponent)
    terms = [term for term in (c2p, p2c) if term is not None]
    if not terms:
        return factor * c2c
    return disentangled_attention(
        c2c,
        jnp.zeros_like(terms[0]) if c2p is None else c2p,
        jnp.zeros_like(terms[0]) if p2c is None else p2c,
        span=config.span,
        factor=factor,
        max_position=config.max_position,
        log_buckets=config.log_buckets,
        implementation=implementation,
    )
