"""Vectors that are mostly zeros, on their way to the host, which fetches only the other entries.

The device's array has room for every entry, so none is lost however dense a vector is.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

ENTRY = np.dtype([("index", np.int32), ("value", np.float32)])


def compress(vectors: jax.Array) -> jax.Array:
    """From float32 `[1, texts, width]` to pairs of int32.

    The first pair is the number of entries that are not zero, and the width. Each of those entries
    follows, as its place in the flattened vectors and the bits of its value. The rest is unwritten.
    """
    if vectors.size > 2**31 - 64:
        raise ValueError(f"A batch cannot hold {vectors.size} entries. Lower max_batch_tokens.")
    # A running count over every entry would take several passes, so 32 share a word of flags.
    values = jnp.pad(vectors.ravel(), (0, -vectors.size % 32)).reshape(-1, 32)
    own_flag = (np.uint32(1) << np.arange(32, dtype=np.uint32))[None]
    flags = jnp.where(values != 0, own_flag, 0).sum(1, jnp.uint32, keepdims=True)
    flags = jax.lax.optimization_barrier(flags)  # So that only this step reads all the values.
    ends = _count(flags).cumsum(0, jnp.int32)
    targets = 1 + ends - _count(flags & ~(own_flag - 1))
    places = jnp.arange(values.size, dtype=jnp.int32).reshape(values.shape)
    entries = jnp.stack([places, values.view(jnp.int32)], axis=2)
    header = jnp.array([ends[-1, 0], vectors.shape[2]], jnp.int32)
    pairs = jax.lax.empty((1 + values.size, 2), jnp.int32).at[0].set(header)
    return pairs.at[jnp.where(flags & own_flag, targets, len(pairs))].set(entries, mode="drop")


def _count(flags: jax.Array) -> jax.Array:
    return jax.lax.population_count(flags).astype(jnp.int32)


def fetch(copy_to: Callable[[np.ndarray], None], texts: int) -> np.ndarray:
    """An array of objects: the `ENTRY` array of each of the first `texts`, by rising index.

    `copy_to` fills its argument with the first elements of what `compress` gave.
    """
    copy_to(header := np.empty(2, np.int32))
    count, width = header.tolist()
    copy_to(pairs := np.empty(2 + 2 * count, np.int32))
    entries = pairs.view(ENTRY)[1:]
    edges = entries["index"].searchsorted(np.arange(texts + 1) * width).tolist()
    entries["index"] %= width
    return np.fromiter(map(entries.__getitem__, map(slice, edges, edges[1:])), object, texts)
