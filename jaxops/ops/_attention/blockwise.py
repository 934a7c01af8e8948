"""The portable path of attention: each block of queries against the keys that it may need.

Those are all keys, or its window's, in one step. With `key_tiles` they are its texts', and with a
causal mask the earlier ones, in as many steps as that takes.

Arrays are `[H, B, tokens, D]`, since a table multiplies all of a head's tokens at once. Keys are in
reverse order, which makes the distance from key j to query i a function of `i + j`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxops.ops._attention.biases import Bias, Named
from jaxops.ops._attention.dropout import is_kept
from jaxops.ops._attention.key_ranges import key_ranges
from jaxops.ops._attention.tiles import ceil_div, join, split
from jaxops.ops._numerics import widen

_Sums = TypeVar("_Sums")


class _Step(NamedTuple):
    """How many queries meet how many keys at a time."""

    queries: int
    keys: int


# Up to this length there is one block, and so no cost over attention that is not in blocks.
_BLOCK = 512
# A block's keys reach past each query's window by the block's size.
_BLOCK_IN_WINDOW = 128
# Small steps score few pairs in vain, and stay in a CPU's cache. An accelerator needs large ones.
_CPU_STEP, _ACCELERATOR_STEP = _Step(64, 128), _Step(512, 1024)
_UNLIMITED = 2**31 - 1
# The axis of heads, in each array that has the queries'.
_HEAD_AXES = dict.fromkeys(("q", "out", "lse", "d_out", "d_lse"), 2) | {
    "seeds": 1,
    "distance_bias": 0,
}


def sides(window: tuple[int, int] | None, is_causal: bool) -> tuple[int, int] | None:
    """How far to the left and to the right a query attends, if either has a limit."""
    return (window[0] if window else _UNLIMITED, 0) if is_causal else window


def forward(bias: type[Bias], **arguments: Any) -> Named:
    q, k = arguments["q"], arguments["k"]
    if _has_no_pairs(q, k):
        lse = jnp.full_like(widen(q), -jnp.inf, shape=q.shape[:3])
        return {"out": jnp.zeros_like(q), "lse": lse}
    return _by_groups(functools.partial(_forward, bias), arguments)


def gradients(bias: type[Bias], **arguments: Any) -> Named:
    """Trusts `out` and `lse`, so with those of more keys it gives these keys' share."""
    if _has_no_pairs(arguments["q"], arguments["k"]):
        return {n: jnp.zeros_like(x) for n, x in arguments.items() if isinstance(x, jax.Array)}
    return _by_groups(functools.partial(_gradients, bias), arguments)


def _has_no_pairs(q: jax.Array, k: jax.Array) -> bool:
    return 0 in (*q.shape[:3], k.shape[1])


def _by_groups(run: Callable[..., Named], arguments: dict[str, Any]) -> Named:
    """Maps `run` over the heads of queries that share a head of keys, which is not repeated."""
    heads, key_heads = arguments["q"].shape[2], arguments["k"].shape[2]
    if heads == key_heads:
        return _skipping_keys(run, **arguments)

    def apart(x: jax.Array, axis: int) -> jax.Array:
        return jnp.moveaxis(split(x, axis, key_heads, heads // key_heads), axis + 1, 0)

    def together(x: jax.Array, axis: int | None) -> jax.Array:
        return x.sum(0) if axis is None else join(jnp.moveaxis(x, 0, axis + 1), axis, heads)

    own = {n: apart(arguments[n], axis) for n, axis in _HEAD_AXES.items() if n in arguments}
    found = jax.vmap(lambda own: _skipping_keys(run, **arguments | own))(own)
    return {name: together(x, _HEAD_AXES.get(name)) for name, x in found.items()}


def _skipping_keys(
    run: Callable[..., Named],
    *,
    key_tiles: jax.Array | None = None,
    window: tuple[int, int] | None = None,
    is_causal: bool = False,
    **arguments: Any,
) -> Named:
    """Calls `run` with the step that suits the platform, if blocks need unequal numbers of keys."""
    window = arguments["window"] = sides(window, is_causal)
    queries, keys = arguments["q"].shape[1], arguments["k"].shape[1]
    if jax.export.is_symbolic_dim(queries) or jax.export.is_symbolic_dim(keys):
        return run(**arguments)
    is_one_sided = window is not None and min(window) < keys <= max(window)
    if key_tiles is None and not is_one_sided:
        return run(**arguments)
    arrays = {name: x for name, x in arguments.items() if isinstance(x, jax.Array)}
    run = functools.partial(run, **{n: x for n, x in arguments.items() if n not in arrays})

    @jax.custom_jvp
    def skipping(arrays: Named, key_tiles: jax.Array | None) -> Named:
        return jax.lax.platform_dependent(
            cpu=lambda: run(**arrays, key_tiles=key_tiles, step=_CPU_STEP),
            default=lambda: run(**arrays, key_tiles=key_tiles, step=_ACCELERATOR_STEP),
        )

    # JAX cannot transpose a loop whose length depends on data, so these derivatives see all keys.
    skipping.defjvp(lambda xs, dots: jax.jvp(lambda x: run(**x), xs[:1], dots[:1]))
    return skipping(arrays, key_tiles)


def _forward(bias: type[Bias], **arguments: Any) -> Named:
    attention = _Attention(bias, **arguments)

    def attend(queries: _Queries) -> Named:
        scores_for = attention.scorer(queries)

        def attend_to(keys: _Keys) -> Named:
            scores = scores_for(keys)
            # Only an empty row meets either bound. Unlike selects, they let XLA fuse the softmax.
            row_max = jax.lax.stop_gradient(scores).max(
                -1, keepdims=True, initial=jnp.finfo(scores.dtype).min
            )
            powers = jnp.exp(scores - row_max)
            total = powers.sum(-1, keepdims=True)
            divisor, dropout = jnp.maximum(total, 0.5), attention.dropout(queries, keys)
            # Dividing first saves a pass. Dividing last keeps exact means exact, which decides the
            # ties in rounding to 16 bits.
            if arguments["q"].dtype.itemsize > 2:
                out = dropout(powers / divisor) @ keys.v
            else:
                out = dropout(powers) @ keys.v / divisor
            return {"out": out, "lse": jnp.where(total == 0, -jnp.inf, row_max + jnp.log(divisor))}

        if attention.takes_one_step:
            return attend_to(attention.keys_from(queries.first_key))
        empty = {"out": jnp.zeros_like(queries.q), "lse": jnp.full_like(queries.taint, -jnp.inf)}
        return attention.over_keys(queries, lambda sums, keys: _merge(sums, attend_to(keys)), empty)

    found = jax.tree.map(attention.from_blocks, jax.lax.map(attend, attention.blocks))
    return found | {"lse": found["lse"][..., 0]}


def _merge(first: Named, second: Named) -> Named:
    """Attention to two sets of keys, from that to each."""
    lse = jnp.logaddexp(first["lse"], second["lse"])
    # The gap between the two is more exact than that between either and `lse`.
    gap = jnp.where(jnp.isneginf(lse), 0, first["lse"] - second["lse"])
    out = jax.nn.sigmoid(gap) * first["out"] + jax.nn.sigmoid(-gap) * second["out"]
    return {"out": out, "lse": lse}


def _gradients(
    bias: type[Bias],
    *,
    out: jax.Array,
    lse: jax.Array,
    d_out: jax.Array,
    d_lse: jax.Array | None = None,
    **arguments: Any,
) -> Named:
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
        scores_for = attention.scorer(queries)

        def add_keys(sums: Named, keys: _Keys) -> Named:
            dropout = attention.dropout(queries, keys)
            is_allowed = attention.is_allowed(queries, keys)
            weights = jnp.where(is_allowed, jnp.exp(scores_for(keys) - lse), 0)
            d_scores = jnp.where(is_allowed, weights * (dropout(d_out @ keys.v.mT) - delta), 0)
            d_content = attention.bias.scale * d_scores
            found = {"q": d_content @ keys.k, "k": d_content.mT @ queries.q}
            found["v"] = dropout(weights).mT @ d_out
            through_bias = attention.bias.gradients(
                d_scores, queries.q, keys.k, queries.start + keys.start
            )
            for name, gradient in through_bias.items():
                found[name] = found.get(name, 0) + gradient
            return {
                name: _add_at(total, found[name], keys.start if name in ("k", "v") else 0)
                for name, total in sums.items()
            }

        sums = attention.over_keys(queries, add_keys, sums | {"q": jnp.zeros_like(queries.q)})
        d_q = sums.pop("q")
        return sums, d_q

    zeros = jax.tree.map(
        jnp.zeros_like, {"k": attention.keys.k, "v": attention.keys.v} | attention.bias.weights
    )
    blocks = attention.blocks, *map(attention.to_blocks, by_query)
    sums, d_q = jax.lax.scan(add_block, zeros, blocks)
    of_keys = {name: jnp.moveaxis(sums[name], 0, 2)[:, ::-1] for name in ("k", "v")}
    return sums | of_keys | {"q": attention.from_blocks(d_q)}


class _Queries(NamedTuple):
    start: jax.Array
    first_key: jax.Array
    last_key: jax.Array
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
        window: tuple[int, int] | None = None,
        key_tiles: jax.Array | None = None,
        step: _Step | None = None,
        dropout_rate: float,
        **of_bias: Any,
    ):
        self._queries, self._keys = q.shape[1], k.shape[1]
        self._q_offset, self._last_key = q_offset, k_offset + _index(self._keys - 1)
        self._seeds, self._rate, self._window = seeds, dropout_rate, window
        self._choose_steps(step)
        self.has_masks = query_mask is not None or key_mask is not None

        query_texts, key_texts = _texts(query_mask, q), _texts(key_mask, k)
        (q, q_taint), (k, k_taint), (v, v_taint) = map(
            self._real_tokens, (q, k, v), (query_texts, key_texts, key_texts)
        )
        starts = self._size * _indices(self._count)
        ranges = self._key_ranges(starts, key_tiles, query_texts, key_texts)
        self.blocks = _Queries(starts, *ranges, *map(self.to_blocks, (q, query_texts, q_taint)))
        by_key = k, v, key_texts, k_taint + v_taint
        self.keys = _Keys(0, *(jnp.moveaxis(x[:, ::-1], 2, 0) for x in by_key))

        sums = _indices(self._count * self._size + self._keys - 1)
        self.bias = bias(self.keys.k, sums + q_offset - self._last_key, **of_bias)

    def _choose_steps(self, step: _Step | None) -> None:
        """Sets how many blocks there are, their size, and the width of a step in keys."""
        if step is None or self._keys <= step.keys:
            most = _BLOCK_IN_WINDOW if self._window_skips(_BLOCK_IN_WINDOW) else _BLOCK
            self._count = ceil_div(self._queries, most)
            is_symbolic = jax.export.is_symbolic_dim(self._queries)
            self._size = most if is_symbolic else ceil_div(self._queries, self._count)
            self._width, self.takes_one_step = self._keys_in_reach(most), True
        else:
            self._count = ceil_div(self._queries, step.queries)
            self._size = min(self._queries, step.queries)
            in_reach = self._keys_in_reach(self._size)
            self._width, self.takes_one_step = min(in_reach, step.keys), in_reach <= step.keys

    def _window_skips(self, queries: int) -> bool:
        return self._keys_in_reach(queries) != self._keys

    def _keys_in_reach(self, queries: int) -> int:
        if self._window is None or jax.export.is_symbolic_dim(self._keys):
            return self._keys
        return min(self._keys, queries + sum(self._window))

    def _key_ranges(
        self,
        starts: jax.Array,
        key_tiles: jax.Array | None,
        query_texts: jax.Array,
        key_texts: jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        """The first and the last of the reversed keys that each block needs."""
        first, last = jnp.zeros_like(starts), jnp.full_like(starts, self._keys - 1)
        if key_tiles is not None and not self.takes_one_step:
            texts = query_texts[..., 0, 0], key_texts[..., 0, 0]
            lowest, highest = key_ranges(key_tiles, *texts, self._size)
            first, last = last - highest, last - lowest
        if self._window is not None and self._width != self._keys:
            left, right = self._window
            facing = self._last_key - self._q_offset - starts  # the key at the first query
            # In this order, no side of the window makes a sum overflow.
            first = jnp.maximum(first, jnp.maximum(facing + 1 - self._size, right) - right)
            last = jnp.minimum(last, jnp.minimum(facing, self._keys - 1 - left) + left)
        return first, last

    def _real_tokens(self, x: jax.Array, texts: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Zeroes padding, whose products might overflow and spoil a sum despite a weight of 0."""
        if not self.has_masks:
            return widen(x), jnp.zeros_like(widen(x), shape=(*x.shape[:3], 1))
        return _isolated(jnp.where(texts != 0, widen(x), 0))

    def over_keys(
        self, queries: _Queries, add: Callable[[_Sums, _Keys], _Sums], sums: _Sums
    ) -> _Sums:
        """Calls `add` for each step of keys that the block needs."""
        if self.takes_one_step:
            return add(sums, self.keys_from(queries.first_key))

        def take_step(number: jax.Array, sums: _Sums) -> _Sums:
            return add(sums, self.keys_from(queries.first_key + number * self._width))

        steps = ceil_div(queries.last_key + 1 - queries.first_key, self._width)
        return jax.lax.fori_loop(_index(0), steps, take_step, sums)

    def keys_from(self, first: jax.Array) -> _Keys:
        if self._width == self._keys:
            return self.keys
        start = jnp.minimum(first, self._keys - self._width)
        k, v, texts, taint = (
            jax.lax.dynamic_slice_in_dim(x, start, self._width, 2) for x in self.keys[1:]
        )
        # A step at the row's end begins early, with keys that the step before it has had.
        is_new = start + _indices(self._width) >= first
        return _Keys(start, k, v, jnp.where(is_new[None, None, :, None], texts, 0), taint)

    def is_allowed(self, queries: _Queries, keys: _Keys) -> jax.Array:
        is_allowed = (queries.texts == keys.texts.mT) & (queries.texts != 0)
        if self._window is None:
            return is_allowed
        rows, columns = self._positions(queries, keys)
        (left, right), distances = self._window, rows[:, None] - columns[None]
        return is_allowed & ((-right <= distances) & (distances <= left))[None, None]

    def scorer(self, queries: _Queries) -> Callable[[_Keys], jax.Array]:
        """Gives `[H, B, queries, keys]`, with -inf where a query may not attend."""
        with_bias = self.bias.scorer(queries.q, queries.start)

        def scores_for(keys: _Keys) -> jax.Array:
            scores = with_bias(keys.k, keys.start)
            if self.has_masks:
                scores += queries.taint + keys.taint.mT
            return jnp.where(self.is_allowed(queries, keys), scores, -jnp.inf)

        return scores_for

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
