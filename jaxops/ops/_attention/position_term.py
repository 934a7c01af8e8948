"""One of the two position terms of a score, for all pairs of some tokens and their partners.

    term[a, b] = tokens[a] . table[slots[a + b]]

Tokens are `[H, B, N, D]`, the table is `[H, slots, D]`, and the term is `[H, B, N, M]`.
"""

import jax
import jax.numpy as jnp

from jaxops.ops._attention.tiles import ceil_div, join, pad, skew, split, unskew

# A tile of tokens meets this many more distances than it has partners, which is wasted work.
_TILE = 128


def products(tokens: jax.Array, table: jax.Array) -> jax.Array:
    """Each token times each row of the table."""
    return jnp.einsum("hbnd,hsd->hbns", tokens, table)


def pick(products: jax.Array, slots: jax.Array) -> jax.Array:
    """The term, out of the products."""
    pairs = by_pair(slots, products.shape[2])
    return jnp.take_along_axis(products, pairs[None, None], -1, mode="promise_in_bounds")


def along_diagonals(tokens: jax.Array, columns: jax.Array) -> jax.Array:
    """The term, with no gather, from `[H, D, N + M - 1]`: the table's row for each `a + b`."""
    by_sum = jnp.einsum("hbnd,hdc->hbnc", tokens, columns)
    return unskew(by_sum, columns.shape[2] + 1 - tokens.shape[2])


def by_pair(by_sum: jax.Array, rows: int) -> jax.Array:
    """The matrix whose entry `[a, b]` is `by_sum[a + b]`."""
    sums = jnp.arange(rows)[:, None] + jnp.arange(by_sum.shape[0] + 1 - rows)[None]
    return by_sum.at[sums].get(mode="promise_in_bounds")


def gradients(
    d_term: jax.Array, tokens: jax.Array, table: jax.Array, slots: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The gradients of the tokens and of the table, as matmuls.

    JAX would transpose `pick` into a scatter, in which all far pairs queue up for one address.
    """
    count, partners = d_term.shape[2:]
    size = _TILE if jax.export.is_symbolic_dim(count) else min(count, _TILE)
    tiles, reach = ceil_div(count, size), ceil_div(partners, size) + 1
    # In tile t, column c of the band holds the pairs for which a + b = t * size + c.
    bands = skew(split(d_term, 2, tiles, size), reach * size)
    sums = size * jnp.arange(tiles)[:, None] + jnp.arange(reach * size)[None]
    rows = table.at[:, slots.at[sums].get(mode="clip")].get(mode="promise_in_bounds")
    d_tokens = jnp.einsum("hbtnc,htcd->hbtnd", bands, rows)
    d_rows = jnp.einsum("hbtnc,hbtnd->htcd", bands, split(tokens, 2, tiles, size))

    by_distance = join(_overlap(split(d_rows, 2, reach, size)), 1, slots.shape[0])
    in_slot = jax.nn.one_hot(slots, table.shape[1], dtype=table.dtype)
    # This matmul only adds, so it should not round its terms.
    d_table = jnp.einsum("hrd,rs->hsd", by_distance, in_slot, precision="highest")
    return join(d_tokens, 2, count), d_table


def _overlap(blocks: jax.Array) -> jax.Array:
    """Adds each `blocks[:, t, u]` into `result[:, t + u]`, looping over the shorter axis."""
    first, second = blocks.shape[1:3]
    is_symbolic = jax.export.is_symbolic_dim
    if is_symbolic(first) or (not is_symbolic(second) and first > second):
        blocks = blocks.swapaxes(1, 2)
    parts = jnp.unstack(blocks, axis=1)
    moved = [pad(part, 1, t, len(parts) - 1 - t) for t, part in enumerate(parts)]
    return sum(moved[1:], moved[0])
