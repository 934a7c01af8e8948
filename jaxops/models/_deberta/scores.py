"""Attention's whole matrix of weights, for callers who ask to see it."""

import math

import jax
import jax.numpy as jnp

from jaxops._layers.attention import masked_softmax
from jaxops._layers.settings import Settings
from jaxops.models._deberta.config import DebertaConfig
from jaxops.ops.disentangled_attention import disentangled_attention


def attention_weights(
    q: jax.Array,
    k: jax.Array,
    pos_q: jax.Array | None,
    pos_k: jax.Array | None,
    mask: jax.Array | None,
    settings: Settings[DebertaConfig],
) -> jax.Array:
    """The softmax of the scores, `[B, H, S, S]` in at least float32. Padded queries give zeros."""
    return masked_softmax(_scores(q, k, pos_q, pos_k, settings), mask)


def score_scale(config: DebertaConfig) -> float:
    # Checkpoints count the terms of pos_att_type even when relative attention is off.
    terms = [term for term in config.pos_att_type if config.is_v1 or term != "p2p"]
    return (config.head_dim * (1 + len(terms))) ** -0.5


def _scores(
    q: jax.Array,
    k: jax.Array,
    pos_q: jax.Array | None,
    pos_k: jax.Array | None,
    settings: Settings[DebertaConfig],
) -> jax.Array:
    config = settings.config
    # The scale's power of two goes first: it rounds nothing, and keeps float16 products in range.
    factor, exponent = math.frexp(score_scale(config))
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
        implementation=settings.implementation,
    )
