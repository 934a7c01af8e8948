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
    follows, as its place in the flattened vectors and the bits of its value.
    """
    (flat,) = vectors
    if flat.size >= 2**31:
        raise ValueError(f"A batch cannot hold {flat.size} entries. Lower max_batch_tokens.")
    is_kept = flat != 0
    counts = is_kept.sum(1, jnp.int32)
    targets = (counts.cumsum() - counts)[:, None] + is_kept.cumsum(1, jnp.int32)
    places = jnp.arange(flat.size, dtype=jnp.int32).reshape(flat.shape)
    entries = jnp.stack([places, flat.view(jnp.int32)], axis=2)
    header = jnp.array([counts.sum(), flat.shape[1]], jnp.int32)
    pairs = jnp.zeros((1 + flat.size, 2), jnp.int32).at[0].set(header)
    return pairs.at[jnp.where(is_kept, targets, len(pairs))].set(entries, mode="drop")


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
