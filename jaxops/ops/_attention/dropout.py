"""Attention dropout from a counter-based generator, which the kernels repeat bit for bit."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np


@partial(jax.jit, static_argnums=(1, 2))
def draw_seeds(key: jax.Array, batch: int, heads: int) -> jax.Array:
    """Four words for each batch entry and head, whatever the number of the others."""
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    # Under vmap, the other generators draw all entries from the first one's key.
    if jax.random.key_impl(key) != "threefry2x32":
        key = jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")

    def words(entry: jax.Array, head: jax.Array) -> jax.Array:
        own_key = jax.random.fold_in(jax.random.fold_in(key, entry), head)
        return jax.random.bits(own_key, (4,), jnp.uint32)

    for_each = jax.vmap(jax.vmap(words, (None, 0)), (0, None))
    return for_each(jnp.arange(batch), jnp.arange(heads))


def is_kept(seeds: jax.Array, rate: float, queries: jax.Array, keys: jax.Array) -> jax.Array:
    """`[H, B, Q, K]`, from seeds `[H, B, 4]` and the tokens' positions, `[Q]` and `[K]`."""
    rows, columns = _hash(queries, seeds[..., :2]), _hash(keys, seeds[..., 2:])
    threshold = np.uint32(math.floor(float(np.float32(rate)) * 2**32))
    return rows[..., :, None] * columns[..., None, :] >= threshold


def _hash(positions: jax.Array, seeds: jax.Array) -> jax.Array:
    counters = jax.lax.bitcast_convert_type(positions, jnp.uint32)[None, None]
    # Multiplying by an odd number loses no bits.
    return _mix(_mix(counters + seeds[..., :1]) ^ seeds[..., 1:]) | 1


def _mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
