"""Where in a row of packed texts the keys of some queries lie, so that the rest can be skipped."""

import jax
import jax.numpy as jnp

from jaxops.ops._attention.tiles import ceil_div

TILE = 64  # tokens, as in the kernels
_LEAST, _MOST = -(2**31), 2**31 - 1


def find_key_tiles(first: jax.Array, last: jax.Array) -> jax.Array:
    """Attention's `key_tiles`, from the first and the last column of each token's own text.

    Both are int32 `[B, S]`. Padding should have its own column.
    """
    return jnp.stack(_extremes(first, last, TILE), axis=2) // TILE


def key_ranges(
    key_tiles: jax.Array, query_texts: jax.Array, key_texts: jax.Array, size: int
) -> tuple[jax.Array, jax.Array]:
    """The first and the last key that each block of `size` queries needs, in any row.

    `size` is a multiple of the tile.
    """
    tiles = jnp.clip(key_tiles, 0, key_tiles.shape[1] - 1)
    # Short texts fill little of their outer tiles, so look there for ids that the queries may have.
    ids = jax.vmap(lambda ids, tiles: ids[tiles])(_cut(key_texts, TILE, 0), tiles)
    low, high = (jnp.where(query_texts != 0, query_texts, x) for x in (_MOST, _LEAST))
    lowest, highest = (x[..., None, None] for x in _extremes(low, high, TILE))
    is_needed = (ids != 0) & (lowest <= ids) & (ids <= highest)
    places = jnp.arange(TILE, dtype=jnp.int32)[None, None]
    first = TILE * tiles[..., 0] + jnp.where(is_needed[:, :, 0], places, TILE).min(2)
    last = TILE * tiles[..., 1] + jnp.where(is_needed[:, :, 1], places, -1).max(2)
    first, last = _extremes(first, last, size // TILE)
    return first.min(0), last.max(0)


def _extremes(low: jax.Array, high: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """The least of `low`, and the most of `high`, in each `size` columns."""
    return _cut(low, size, _MOST).min(2), _cut(high, size, _LEAST).max(2)


def _cut(rows: jax.Array, size: int, filler: int) -> jax.Array:
    batch, length = rows.shape
    count = ceil_div(length, size)
    widths = (0, 0, 0), (0, count * size - length, 0)
    return jax.lax.pad(rows, jnp.int32(filler), widths).reshape(batch, count, size)
