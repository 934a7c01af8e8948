"""Arithmetic that the portable definitions share."""

import jax
import jax.numpy as jnp


def widen(x: jax.Array) -> jax.Array:
    """Casts to the type that arithmetic is done in."""
    return x if x.dtype == jnp.float64 else x.astype(jnp.float32)


def along_last_axis(vector: jax.Array, like: jax.Array) -> jax.Array:
    return jnp.broadcast_to(vector.astype(like.dtype), like.shape)


def layer_norm(z: jax.Array, gamma: jax.Array, beta: jax.Array, eps: float) -> jax.Array:
    # The shift makes a constant row exactly zero, and keeps a large mean out of the sums.
    shifted = z - jax.lax.stop_gradient(z[..., :1])
    centred = shifted - shifted.mean(-1, keepdims=True)
    scale = jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + eps)
    # If the first element is an outlier, rounding has left the row a mean of its own.
    normal = (centred - jax.lax.stop_gradient(centred.mean(-1, keepdims=True))) * scale
    return normal * along_last_axis(gamma, z) + along_last_axis(beta, z)


def turn_halves(x: jax.Array, cosines: jax.Array, sines: jax.Array) -> jax.Array:
    """Turns each channel in the first half of the last axis with its partner in the second."""
    first, second = jnp.split(widen(x), 2, axis=-1)
    halves = first * cosines - second * sines, second * cosines + first * sines
    return jnp.concatenate(halves, axis=-1)


def quantize(x: jax.Array) -> jax.Array:
    return jnp.clip(jnp.rint(x), -128, 127).astype(jnp.int8)
