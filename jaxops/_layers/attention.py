"""Self-attention over q, k and v that one GEMM has left side by side."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxops._layers.dropout import DropoutMode
from jaxops._layers.sequence import on_slices
from jaxops._layers.settings import Settings
from jaxops.ops._attention.joined import joined_flash_attention
from jaxops.ops._numerics import widen
from jaxops.ring import ring_disentangled_attention


@dataclasses.dataclass(frozen=True)
class Pattern:
    """Which keys a query attends to and with what bias, and whether the weights are wanted."""

    mask: jax.Array | None
    output_attentions: bool
    window: int | None = None
    distance_bias: jax.Array | None = None


def attend(
    qkv: jax.Array,
    pattern: Pattern,
    dropout: nnx.Dropout,
    mode: DropoutMode,
    settings: Settings[Any],
) -> tuple[jax.Array, jax.Array | None]:
    """From `[B, S, 3, H, D]` to the context `[B, S, H * D]`, and the weights if they are wanted."""
    if pattern.output_attentions:
        q, k, v = jnp.unstack(qkv, axis=2)
        weights = mode.apply(dropout, masked_softmax(_scores(q, k, pattern), pattern.mask)).astype(
            v.dtype
        )
        return jax.lax.collapse(jnp.einsum("bhqk,bkhd->bqhd", weights, v), 2), weights
    drops = mode.drops(dropout)
    key = mode.key(dropout) if drops else None
    options: dict[str, Any] = {
        "dropout_rate": dropout.rate if drops else 0.0,
        "implementation": settings.implementation,
    }
    if (axis := settings.sequence_axis) is None:
        options |= {"window": pattern.window, "distance_bias": pattern.distance_bias}
        out = joined_flash_attention(qkv, mask=pattern.mask, dropout_key=key, **options)
        return jax.lax.collapse(out, 2), None
    if pattern.window is not None or pattern.distance_bias is not None:
        raise ValueError(
            f"split_sequence({axis!r}) cannot serve {settings.config.model_type}, since ring "
            "attention has no window and no bias by distance. Call split_sequence(None)."
        )

    def in_ring(key: jax.Array | None, qkv: jax.Array, mask: jax.Array | None) -> jax.Array:
        q, k, v = jnp.unstack(qkv, axis=2)
        return ring_disentangled_attention(
            q, k, v, None, None, axis_name=axis, mask=mask, dropout_key=key, **options
        )

    return jax.lax.collapse(on_slices(axis, in_ring, key, qkv, pattern.mask), 2), None


def masked_softmax(scores: jax.Array, mask: jax.Array | None) -> jax.Array:
    """`[B, H, S, S]` in at least float32. Padded queries give zeros."""
    if mask is None:
        return jax.nn.softmax(widen(scores))
    query_text, key_text = mask[:, None, :, None], mask[:, None, None, :]
    # Padding attends to padding and is zeroed afterwards, so that no softmax is empty.
    weights = jax.nn.softmax(jnp.where(query_text == key_text, widen(scores), -jnp.inf))
    return jnp.where(query_text.astype(bool), weights, 0)


def _scores(q: jax.Array, k: jax.Array, pattern: Pattern) -> jax.Array:
    scores = jnp.einsum("bqhd,bkhd->bhqk", widen(q), widen(k)) * q.shape[-1] ** -0.5
    index = jnp.arange(q.shape[1])
    distances = index[:, None] - index[None, :]
    if pattern.distance_bias is not None:
        reach = pattern.distance_bias.shape[1] // 2
        scores += pattern.distance_bias[None, :, jnp.clip(distances, -reach, reach) + reach]
    if pattern.window is not None:
        scores = jnp.where((abs(distances) <= pattern.window)[None, None], scores, -jnp.inf)
    return scores
