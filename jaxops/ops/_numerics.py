"""Arithmetic that the portable definitions share."""

import jax
import jax.numpy as jnp


def widen(x: jax.Array) -> jax.Array:
    """Casts to the type that arithmetic is done in."""
    return x if x.dtype == jnp.float64 else x.astype(jnp.float32)


def along_last_axis(vector: jax.Array, like: jax.Array) -> jax.Array:
    return jnp.broadcast_to(vector.astype(like.dtype), like.shape)


def layer_norm(z: jax.Array, gamma: jax.Array, beta: jax.Array, eps: float) -> jax.Array:
    # Taking the first element off makes a constant row exactly zero, and keeps a large mean out of
    # the sum. If that element is an outlier, rounding leaves a residue in the centred row.
    first = z[..., :1]
    centred = z - jax.lax.stop_gradient(first + (z - first).mean(-1, keepdims=True))
    residue = centred.mean(-1, keepdims=True)
    variance = jnp.square(centred).mean(-1, keepdims=True) - jnp.square(residue)
    normal = (centred - residue) * jax.lax.rsqrt(variance + eps)
    return normal * along_last_axis(gamma, z) + along_last_axis(beta, z)


def quantize(x: jax.Array) -> jax.Array:
    return jnp.clip(jnp.rint(x), -128, 127).astype(jnp.int8)
