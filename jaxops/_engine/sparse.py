"""Vectors that are mostly zeros, on their way to the host, which fetches only the other entries.

The device lists up to one entry in 32. The whole vectors follow, for a batch that has more.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

ENTRY: np.dtype[Any] = np.dtype([("index", np.int32), ("value", np.float32)])
_HEADER = 3


def compress(vectors: jax.Array) -> jax.Array:
    """From float32 `[1, texts, width]` to one row of int32, with floats as their bits.

    A header has the number of entries that are not zero, the room in their list, and the width.
    The list has each one's place in the flattened vectors, and its value. Those vectors come last.
    """
    if vectors.size > 2**30:
        raise ValueError(f"A batch cannot hold {vectors.size} entries. Lower max_batch_tokens.")
    # A running count over every entry would take several passes, so 32 share a word of flags.
    values, bits = vectors.ravel(), np.arange(32, dtype=np.uint32)[None]
    is_set = jnp.pad(values != 0, (0, -values.size % 32)).reshape(-1, 32)
    flags = (is_set.astype(jnp.uint32) << bits).sum(1, jnp.uint32)
    flags = jax.lax.optimization_barrier(flags)  # So that only this step tests all the values.
    ends = _count(flags).cumsum(0, jnp.int32)
    # Each place in the list finds its entry, since a scatter would visit all the zeros too.
    ranks = jnp.arange(ends.size, dtype=jnp.int32)
    words = ends.searchsorted(ranks, "right", method="scan_unrolled")
    own_flags, own_ends = (x.take(words, mode="clip")[:, None] for x in (flags, ends))
    before_next_bit = own_ends - _count(own_flags >> bits >> 1)
    places = 32 * words + (before_next_bit <= ranks[:, None]).sum(1, jnp.int32)
    entries = jnp.stack([places, values.take(places, mode="clip").view(jnp.int32)], axis=1)
    header = jnp.array([ends[-1], ends.size, vectors.shape[2]], jnp.int32)
    return jnp.concatenate([header, entries.ravel(), values.view(jnp.int32)])


def _count(flags: jax.Array) -> jax.Array:
    return jax.lax.population_count(flags).astype(jnp.int32)


def fetch(copy_to: Callable[[np.ndarray], None], texts: int) -> np.ndarray:
    """An array of objects: the `ENTRY` array of each of the first `texts`, by rising index.

    `copy_to` fills its argument with the first elements of what `compress` gave.
    """
    copy_to(header := np.empty(_HEADER, np.int32))
    count, room, width = header.tolist()
    if count <= room:
        copy_to(start := np.empty(_HEADER + 2 * count, np.int32))
        entries = start[_HEADER:].view(ENTRY)
    else:
        copy_to(start := np.empty(_HEADER + 2 * room + texts * width, np.int32))
        values = start[_HEADER + 2 * room :].view(np.float32)
        places = np.flatnonzero(values != 0)
        entries = np.empty(places.size, ENTRY)
        entries["index"], entries["value"] = places, values[places]
    edges = entries["index"].searchsorted(np.arange(texts + 1) * width).tolist()
    entries["index"] %= width
    return np.fromiter(map(entries.__getitem__, map(slice, edges, edges[1:])), object, texts)
