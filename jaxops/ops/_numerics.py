"""Arithmetic that the portable definitions share."""

import jax
import jax.numpy as jnp


def widen(x: jax.Array) -> jax.Array:
    """Casts to the type that arithmetic is done in."""
    return x if x.dtype == jnp.float64 else x.astype(jnp.float32)


def along_last_axis(vector: jax.Array, like: jax.Array) -> jax.Array:
    return jnp.broadcast_to(vector.astype(like.dtype), like.shape)


def layer_norm(z: jax.Array, gamma: jax.Array, beta: jax.Array, eps: float) -> jax.Array:
    # Starting from the first element makes a constant row exactly zero. It may be an outlier, so
    # the moments are taken about the mean that it leads to.
    first = z[..., :1]
    shifted = z - jax.lax.stop_gradient(first + (z - first).mean(-1, keepdims=True))
    mean = shifted.mean(-1, keepdims=True)
    variance = jnp.square(shifted).mean(-1, keepdims=True) - jnp.square(mean)
    normal = (shifted - mean) * jax.lax.rsqrt(variance + eps)
    return normal * along_last_axis(gamma, z) + along_last_axis(beta, z)


def quantize(x: jax.Array) -> jax.Array:
    return jnp.clip(jnp.rint(x), -128, 127).astype(jnp.int8)
