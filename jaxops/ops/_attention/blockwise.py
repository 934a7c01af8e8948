"""The portable path of attention: each block of queries against all keys, or its window's.

Arrays are `[H, B, tokens, D]`, since a table multiplies all of a head's tokens at once. Keys are in
reverse order, which makes the distance from key j to query i a function of `i + j`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxops.ops._attention.biases import Bias, Named
from jaxops.ops._attention.dropout import is_kept
from jaxops.ops._attention.tiles import ceil_div, join, split
from jaxops.ops._numerics import widen

# Up to this length there is one block, and so no cost over attention that is not in blocks.
_BLOCK = 512
# A block's keys reach past each query's window by the block's size.
_BLOCK_IN_WINDOW = 128


def forward(bias: type[Bias], **arguments: Any) -> Named:
    q, k = arguments["q"], arguments["k"]
    if _has_no_pairs(q, k):
        lse = jnp.full_like(widen(q), -jnp.inf, shape=q.shape[:3])
        return {"out": jnp.zeros_like(q), "lse": lse}
    attention = _Attention(bias, **arguments)

    def attend(queries: _Queries) -> Named:
        keys = attention.keys_for(queries)
        scores = attention.scores(queries, keys)
        # Only an empty row meets either bound. Unlike selects, they let XLA fuse the softmax.
        row_max = jax.lax.stop_gradient(scores).max(
            -1, keepdims=True, initial=jnp.finfo(scores.dtype).min
        )
        powers = jnp.exp(scores - row_max)
        total = powers.sum(-1, keepdims=True)
        divisor, dropout = jnp.maximum(total, 0.5), attention.dropout(queries, keys)
        # Dividing first saves a pass. Dividing last keeps exact means exact, which decides the ties
        # in rounding to 16 bits.
        if q.dtype.itemsize > 2:
            out = dropout(powers / divisor) @ keys.v
        else:
            out = dropout(powers) @ keys.v / divisor
        lse = jnp.where(total == 0, -jnp.inf, row_max + jnp.log(divisor))
        return {"out": out, "lse": lse[..., 0]}

    return jax.tree.map(attention.from_blocks, jax.lax.map(attend, attention.blocks))


def gradients(
    bias: type[Bias],
    *,
    out: jax.Array,
    lse: jax.Array,
    d_out: jax.Array,
    d_lse: jax.Array | None = None,
    **arguments: Any,
) -> Named:
    """Trusts `out` and `lse`, so with those of more keys it gives these keys' share."""
    if _has_no_pairs(arguments["q"], arguments["k"]):
        return {n: jnp.zeros_like(x) for n, x in arguments.items() if isinstance(x, jax.Array)}
    attention = _Attention(bias, **arguments)

    is_empty = jnp.isneginf(lse)
    d_out = jnp.where(is_empty[..., None], 0, widen(d_out))
    # What the softmax takes from the cotangent of every weight in a row.
    delta = (d_out * widen(out)).sum(-1) - (0 if d_lse is None else d_lse)
    if attention.has_masks:
        d_out, taint = _isolated(d_out)
        lse += taint[..., 0]
    by_query = d_out, *(jnp.where(is_empty, 0, x)[..., None] for x in (lse, delta))

    def add_block(sums: Named, given: tuple[Any, ...]) -> tuple[Named, jax.Array]:
        queries, d_out, lse, delta = given
        keys = attention.keys_for(queries)
        dropout, is_allowed = attention.dropout(queries, keys), attention.is_allowed(queries, keys)
        weights = jnp.where(is_allowed, jnp.exp(attention.scores(queries, keys) - lse), 0)
        d_scores = jnp.where(is_allowed, weights * (dropout(d_out @ keys.v.mT) - delta), 0)
        d_content = attention.bias.scale * d_scores
        found = {"q": d_content @ keys.k, "k": d_content.mT @ queries.q}
        found["v"] = dropout(weights).mT @ d_out
        through_bias = attention.bias.gradients(
            d_scores, queries.q, keys.k, queries.start + keys.start
        )
        for name, gradient in through_bias.items():
            found[name] = found.get(name, 0) + gradient
        of_keys = {name: _add_at(sums[name], found[name], keys.start) for name in ("k", "v")}
        return of_keys | {name: sums[name] + found[name] for name in weights_of_bias}, found["q"]

    weights_of_bias = attention.bias.weights
    zeros = jax.tree.map(
        jnp.zeros_like, {"k": attention.keys.k, "v": attention.keys.v} | weights_of_bias
    )
    blocks = attention.blocks, *map(attention.to_blocks, by_query)
    sums, d_q = jax.lax.scan(add_block, zeros, blocks)
    of_keys = {name: jnp.moveaxis(sums[name], 0, 2)[:, ::-1] for name in ("k", "v")}
    return sums | of_keys | {"q": attention.from_blocks(d_q)}


def _has_no_pairs(q: jax.Array, k: jax.Array) -> bool:
    return 0 in (*q.shape[:3], k.shape[1])


class _Queries(NamedTuple):
    start: jax.Array
    q: jax.Array
    texts: jax.Array
    taint: jax.Array


class _Keys(NamedTuple):
    start: jax.Array | int
    k: jax.Array
    v: jax.Array
    texts: jax.Array
    taint: jax.Array


class _Attention:
    """The op's arguments, laid out for the scores of one block at a time."""

    def __init__(
        self,
        bias: type[Bias],
        *,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        query_mask: jax.Array | None = None,
        key_mask: jax.Array | None = None,
        q_offset: jax.Array | int = 0,
        k_offset: jax.Array | int = 0,
        seeds: jax.Array | None = None,
        window: int | None = None,
        dropout_rate: float,
        **of_bias: Any,
    ):
        self._queries, self._keys = q.shape[1], k.shape[1]
        self._cut_into_blocks(window)
        self._q_offset, self._last_key = q_offset, k_offset + _index(self._keys - 1)
        self._seeds, self._rate, self._window = seeds, dropout_rate, window
        self.has_masks = query_mask is not None or key_mask is not None

        query_texts, key_texts = _texts(query_mask, q), _texts(key_mask, k)
        (q, q_taint), (k, k_taint), (v, v_taint) = map(
            self._real_tokens, (q, k, v), (query_texts, key_texts, key_texts)
        )
        starts = self._size * _indices(self._count)
        self.blocks = _Queries(starts, *map(self.to_blocks, (q, query_texts, q_taint)))
        by_key = k, v, key_texts, k_taint + v_taint
        self.keys = _Keys(0, *(jnp.moveaxis(x[:, ::-1], 2, 0) for x in by_key))

        sums = _indices(self._count * self._size + self._keys - 1)
        self.bias = bias(self.keys.k, sums + q_offset - self._last_key, **of_bias)

    def _cut_into_blocks(self, window: int | None) -> None:
        is_symbolic = jax.export.is_symbolic_dim
        in_window = None if window is None else _BLOCK_IN_WINDOW + 2 * window
        skips = in_window is not None and not is_symbolic(self._keys) and in_window < self._keys
        most = _BLOCK_IN_WINDOW if skips else _BLOCK
        self._count = ceil_div(self._queries, most)
        self._size = most if is_symbolic(self._queries) else ceil_div(self._queries, self._count)
        self._keys_in_window = in_window if skips else None

    def _real_tokens(self, x: jax.Array, texts: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Zeroes padding, whose products might overflow and spoil a sum despite a weight of 0."""
        if not self.has_masks:
            return widen(x), jnp.zeros_like(widen(x), shape=(*x.shape[:3], 1))
        return _isolated(jnp.where(texts != 0, widen(x), 0))

    def keys_for(self, queries: _Queries) -> _Keys:
        if (count := self._keys_in_window) is None:
            return self.keys
        nearest = self._last_key - self._q_offset - queries.start + (self._window or 0)
        start = jnp.clip(nearest + 1 - count, 0, self._keys - count)
        arrays = (jax.lax.dynamic_slice_in_dim(x, start, count, 2) for x in self.keys[1:])
        return _Keys(start, *arrays)

    def is_allowed(self, queries: _Queries, keys: _Keys) -> jax.Array:
        is_allowed = (queries.texts == keys.texts.mT) & (queries.texts != 0)
        if self._window is None:
            return is_allowed
        rows, columns = self._positions(queries, keys)
        return is_allowed & (abs(rows[:, None] - columns[None]) <= self._window)[None, None]

    def scores(self, queries: _Queries, keys: _Keys) -> jax.Array:
        """`[H, B, queries, keys]`, with -inf where a query may not attend."""
        scores = self.bias.scores(queries.q @ keys.k.mT, queries.q, queries.start + keys.start)
        if self.has_masks:
            scores += queries.taint + keys.taint.mT
        return jnp.where(self.is_allowed(queries, keys), scores, -jnp.inf)

    def dropout(self, queries: _Queries, keys: _Keys) -> Callable[[jax.Array], jax.Array]:
        if self._seeds is None:
            return lambda weights: weights
        kept = is_kept(self._seeds.swapaxes(0, 1), self._rate, *self._positions(queries, keys))
        return lambda weights: jnp.where(kept, weights / (1 - self._rate), 0)

    def to_blocks(self, x: jax.Array) -> jax.Array:
        """From `[B, Q, H, ...]` to `[blocks, H, B, queries, ...]`."""
        return jnp.moveaxis(split(x, 1, self._count, self._size), (1, 3), (0, 1))

    def from_blocks(self, x: jax.Array) -> jax.Array:
        return join(jnp.moveaxis(x, (0, 1), (1, 3)), 1, self._queries)

    def _positions(self, queries: _Queries, keys: _Keys) -> tuple[jax.Array, jax.Array]:
        return (
            self._q_offset + queries.start + _indices(self._size),
            self._last_key - keys.start - _indices(keys.k.shape[2]),
        )


_index = functools.partial(jnp.asarray, dtype=jnp.int32)
_indices = functools.partial(jnp.arange, dtype=jnp.int32)


def _texts(mask: jax.Array | None, tokens: jax.Array) -> jax.Array:
    return (jnp.ones(tokens.shape[:2], jnp.int32) if mask is None else mask)[:, :, None, None]


def _isolated(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Zeroes the vectors that are not finite, since a matmul would spread them to other texts.

    Their taint is NaN, and 0 elsewhere. Added to the scores, it reaches only their own text.
    """
    is_finite = jnp.isfinite(x).all(-1, keepdims=True)
    return jnp.where(is_finite, x, 0), jnp.where(is_finite, 0, jnp.nan).astype(x.dtype)


def _add_at(total: jax.Array, part: jax.Array, start: jax.Array | int) -> jax.Array:
    if isinstance(start, int):
        return total + part
    earlier = jax.lax.dynamic_slice_in_dim(total, start, part.shape[2], 2)
    return jax.lax.dynamic_update_slice_in_dim(total, earlier + part, start, 2)
