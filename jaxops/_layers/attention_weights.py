"""Attention's whole matrix of weights, for callers who ask to see it."""

import math

import jax
import jax.numpy as jnp

from jaxops._layers.pattern import Disentangled, Pattern
from jaxops.core.call import Implementation
from jaxops.ops._numerics import widen
from jaxops.ops.disentangled_attention import disentangled_attention


def attention_weights(
    q: jax.Array,
    k: jax.Array,
    pattern: Pattern,
    terms: Disentangled | None,
    implementation: Implementation,
) -> jax.Array:
    """The softmax of the scores, `[B, H, S, S]` in at least float32. Padded queries give zeros."""
    if terms is None:
        scores = _scores(q, k, pattern)
    else:
        scores = widen(_disentangled_scores(q, k, terms, implementation))
    if (segments := pattern.segments) is None:
        return jax.nn.softmax(scores)
    query_text, key_text = segments[:, None, :, None], segments[:, None, None, :]
    # Padding attends to padding and is zeroed afterwards, so that no softmax is empty.
    weights = jax.nn.softmax(jnp.where(query_text == key_text, scores, -jnp.inf))
    return jnp.where(query_text.astype(bool), weights, 0)


def _scores(q: jax.Array, k: jax.Array, pattern: Pattern) -> jax.Array:
    scores = jnp.einsum("bqhd,bkhd->bhqk", widen(q), widen(k))
    scores *= pattern.scale or q.shape[-1] ** -0.5
    index = jnp.arange(q.shape[1])
    distances = index[:, None] - index[None, :]
    if pattern.distance_bias is not None:
        most = pattern.distance_bias.shape[1] // 2
        scores += pattern.distance_bias[None, :, jnp.clip(distances, -most, most) + most]
    if pattern.window is not None:
        scores = jnp.where((abs(distances) <= pattern.window)[None, None], scores, -jnp.inf)
    return (
        jnp.where((distances >= 0)[None, None], scores, -jnp.inf) if pattern.is_causal else scores
    )


def _disentangled_scores(
    q: jax.Array, k: jax.Array, terms: Disentangled, implementation: Implementation
) -> jax.Array:
    # The scale's power of two goes first: it rounds nothing, and keeps float16 products in range.
    factor, exponent = math.frexp(terms.scale)
    q, pos_q, pos_k = q * 2.0**exponent, terms.pos_q, terms.pos_k
    c2c = jnp.einsum("bqhd,bkhd->bhqk", q, k)
    c2p = None if pos_k is None else jnp.einsum("bqhd,shd->bhqs", q, pos_k)
    p2c = None if pos_q is None else jnp.einsum("bkhd,shd->bhks", k, pos_q * 2.0**exponent)
    present = [term for term in (c2p, p2c) if term is not None]
    if not present:
        return factor * c2c
    return disentangled_attention(
        c2c,
        jnp.zeros_like(present[0]) if c2p is None else c2p,
        jnp.zeros_like(present[0]) if p2c is None else p2c,
        span=present[0].shape[-1] // 2,
        factor=factor,
        max_position=terms.max_position,
        log_buckets=terms.log_buckets,
        implementation=implementation,
    )
