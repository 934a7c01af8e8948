"""The portable path of `flash_disentangled_attention`: each block of queries against all keys."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxops.ops._attention import position_term
from jaxops.ops._attention.dropout import is_kept
from jaxops.ops._attention.positions import FAR, Buckets, look_up
from jaxops.ops._attention.tiles import ceil_div, join, split
from jaxops.ops._numerics import widen

# Up to this length there is one block, and so no cost over attention that is not in blocks.
_BLOCK = 512

_Named = dict[str, jax.Array]


def forward(**arguments: Any) -> _Named:
    q, k = arguments["q"], arguments["k"]
    if _has_no_pairs(q, k):
        lse = jnp.full_like(widen(q), -jnp.inf, shape=q.shape[:3])
        return {"out": jnp.zeros_like(q), "lse": lse}
    attention = _Attention(**arguments)

    def attend(block: _Block) -> _Named:
        scores = attention.scores(block)
        # Only an empty row meets either bound. Unlike selects, they let XLA fuse the softmax.
        row_max = jax.lax.stop_gradient(scores).max(
            -1, keepdims=True, initial=jnp.finfo(scores.dtype).min
        )
        powers = jnp.exp(scores - row_max)
        total = powers.sum(-1, keepdims=True)
        divisor, dropout = jnp.maximum(total, 0.5), attention.dropout(block)
        # Dividing first saves a pass. Dividing last keeps exact means exact, which decides the ties
        # in rounding to 16 bits.
        if q.dtype.itemsize > 2:
            out = dropout(powers / divisor) @ attention.v
        else:
            out = dropout(powers) @ attention.v / divisor
        return {
            "out": out,
            "lse": jnp.where(total == 0, -jnp.inf, row_max + jnp.log(divisor))[..., 0],
        }

    return jax.tree.map(attention.from_blocks, jax.lax.map(attend, attention.blocks))


def gradients(
    *,
    out: jax.Array,
    lse: jax.Array,
    d_out: jax.Array,
    d_lse: jax.Array | None = None,
    **arguments: Any,
) -> _Named:
    """Trusts `out` and `lse`, so with those of more keys it gives these keys' share."""
    if _has_no_pairs(arguments["q"], arguments["k"]):
        return {n: jnp.zeros_like(x) for n, x in arguments.items() if isinstance(x, jax.Array)}
    attention = _Attention(**arguments)
    k, v, tables = attention.k, attention.v, attention.tables

    is_empty = jnp.isinf(lse)
    d_out = jnp.where(is_empty[..., None], 0, widen(d_out))
    # What the softmax takes from the cotangent of every weight in a row.
    delta = (d_out * widen(out)).sum(-1) - (0 if d_lse is None else d_lse)
    by_query = d_out, *(jnp.where(is_empty, 0, x)[..., None] for x in (lse, delta))

    def add_block(sums: _Named, given: tuple[Any, ...]) -> tuple[_Named, jax.Array]:
        block, d_out, lse, delta = given
        weights, dropout = jnp.exp(attention.scores(block) - lse), attention.dropout(block)
        d_scores = attention.scale * weights * (dropout(d_out @ v.mT) - delta)
        found = {"q": d_scores @ k, "k": d_scores.mT @ block.q, "v": dropout(weights).mT @ d_out}
        terms = {"pos_k": ("q", block.q, d_scores), "pos_q": ("k", k, d_scores.mT)}
        for name, table in tables.items():
            side, tokens, d_term = terms[name]
            slots = attention.window(attention.slots, block)
            d_tokens, found[name] = position_term.gradients(d_term, tokens, table, slots)
            found[side] += d_tokens
        return {name: sums[name] + found[name] for name in sums}, found["q"]

    zeros = jax.tree.map(jnp.zeros_like, {"k": k, "v": v} | tables)
    blocks = attention.blocks, *map(attention.to_blocks, by_query)
    sums, d_q = jax.lax.scan(add_block, zeros, blocks)
    return (
        {"q": attention.from_blocks(d_q)}
        | {name: jnp.moveaxis(sums[name], 0, 2)[:, ::-1] for name in ("k", "v")}
        | {name: sums[name].swapaxes(0, 1) for name in tables}
    )


def _has_no_pairs(q: jax.Array, k: jax.Array) -> bool:
    return 0 in (*q.shape[:3], k.shape[1])


class _Block(NamedTuple):
    # The index of its first query.
    start: jax.Array
    q: jax.Array
    texts: jax.Array


class _Attention:
    """The op's arguments, laid out for the scores of one block at a time.

    Arrays are `[H, B, tokens, D]`, since a table multiplies all of a head's tokens at once. Keys
    are in reverse order, which makes the distance from key j to query i a function of `i + j`.
    """

    def __init__(
        self,
        *,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        pos_q: jax.Array | None = None,
        pos_k: jax.Array | None = None,
        query_mask: jax.Array | None = None,
        key_mask: jax.Array | None = None,
        q_offset: jax.Array | int = 0,
        k_offset: jax.Array | int = 0,
        seeds: jax.Array | None = None,
        scale: float | None,
        max_position: int | None,
        log_buckets: bool,
        dropout_rate: float,
        **_: Any,
    ):
        self._queries, self._keys, width = q.shape[1], k.shape[1], q.shape[3]
        self._count = ceil_div(self._queries, _BLOCK)
        is_symbolic = jax.export.is_symbolic_dim(self._queries)
        self._size = _BLOCK if is_symbolic else ceil_div(self._queries, self._count)
        self._q_offset, self._last_key = q_offset, k_offset + _index(self._keys - 1)
        self._seeds, self._rate = seeds, dropout_rate

        query_texts, key_texts = _texts(query_mask, q), _texts(key_mask, k)
        self.blocks = _Block(
            start=self._size * _indices(self._count),
            q=self.to_blocks(_real_tokens(q, query_texts)),
            texts=self.to_blocks(query_texts[:, :, None, None]),
        )
        self.k, self.v = (jnp.moveaxis(_real_tokens(x, key_texts)[:, ::-1], 2, 0) for x in (k, v))
        self._key_texts = key_texts[None, :, None, ::-1]

        given = {"pos_q": pos_q, "pos_k": pos_k}
        self.tables = {name: widen(x).swapaxes(0, 1) for name, x in given.items() if x is not None}
        self.scale = scale or (max(width, 1) * (1 + len(self.tables))) ** -0.5
        if self.tables:
            span = next(iter(self.tables.values())).shape[1] // 2
            self._prepare_positions(Buckets(span, max_position, log_buckets))

    def _prepare_positions(self, buckets: Buckets) -> None:
        sums = _indices(self._count * self._size + self._keys - 1)
        self.slots = look_up(buckets.slots(FAR), sums + self._q_offset - self._last_key)
        self._rows, self._row_numbers = self.tables, self.slots
        # Short sequences have fewer distances than slots, and need only a row for each distance.
        if not jax.export.is_symbolic_dim(sums.size) and sums.size < 2 * buckets.span:
            self._rows = {name: table[:, self.slots] for name, table in self.tables.items()}
            self._row_numbers = sums
        if "pos_q" in self._rows:
            self._key_products = position_term.products(self.k, self._rows["pos_q"])

    def scores(self, block: _Block) -> jax.Array:
        """`[H, B, queries, keys]`, with -inf where a query may not attend."""
        scores = block.q @ self.k.mT
        if "pos_k" in self.tables:
            products = position_term.products(block.q, self._rows["pos_k"])
            scores += position_term.pick(products, self.window(self._row_numbers, block))
        if "pos_q" in self.tables:
            products = self._key_products
            scores += position_term.pick(products, self.window(self._row_numbers, block)).mT
        is_allowed = (block.texts == self._key_texts) & (block.texts != 0)
        return jnp.where(is_allowed, self.scale * scores, -jnp.inf)

    def dropout(self, block: _Block) -> Callable[[jax.Array], jax.Array]:
        if self._seeds is None:
            return lambda weights: weights
        queries = self._q_offset + block.start + _indices(self._size)
        keys = self._last_key - _indices(self._keys)
        kept = is_kept(self._seeds.swapaxes(0, 1), self._rate, queries, keys)
        return lambda weights: jnp.where(kept, weights / (1 - self._rate), 0)

    def window(self, by_sum: jax.Array, block: _Block) -> jax.Array:
        """From entries for each `i + j`, to those in which `i` counts from the block's start."""
        return jax.lax.dynamic_slice_in_dim(by_sum, block.start, self._size + self._keys - 1)

    def to_blocks(self, x: jax.Array) -> jax.Array:
        """From `[B, Q, H, ...]` to `[blocks, H, B, queries, ...]`."""
        return jnp.moveaxis(split(x, 1, self._count, self._size), (1, 3), (0, 1))

    def from_blocks(self, x: jax.Array) -> jax.Array:
        return join(jnp.moveaxis(x, (0, 1), (1, 3)), 1, self._queries)


_index = functools.partial(jnp.asarray, dtype=jnp.int32)
_indices = functools.partial(jnp.arange, dtype=jnp.int32)


def _texts(mask: jax.Array | None, tokens: jax.Array) -> jax.Array:
    return jnp.ones(tokens.shape[:2], jnp.int32) if mask is None else mask


def _real_tokens(x: jax.Array, texts: jax.Array) -> jax.Array:
    """Zeroes padding, whose products might overflow and then spoil a sum despite a weight of 0."""
    return jnp.where(texts[:, :, None, None] != 0, widen(x), 0)
