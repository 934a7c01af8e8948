"""What may be added to a block of attention's scores, in plain JAX.

Arrays are laid out as in blockwise.py. `distances` has an entry for each `i + j`, and a block's
`corner` is that sum for its first query and its first key.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.ops._attention import position_term
from jaxops.ops._attention.positions import FAR, Buckets, look_up
from jaxops.ops._attention.tiles import resize, skew
from jaxops.ops._numerics import widen

Named = dict[str, jax.Array]
# Gives the scaled scores, from `q @ k.mT` and the index of the first of those keys.
Scorer = Callable[[jax.Array, jax.Array | int], jax.Array]


class Bias:
    """Adds nothing. `weights` are the op's arguments to which `gradients` gives any."""

    def __init__(self, k: jax.Array, distances: jax.Array, *, scale: float | None = None, **_: Any):
        self.scale = scale or max(k.shape[-1], 1) ** -0.5
        self.weights: Named = {}

    def scorer(self, q: jax.Array, first_query: jax.Array) -> Scorer:
        """Does the work that a block of queries needs once, however many keys it meets."""
        return lambda content, _: self.scale * content

    def gradients(
        self, d_scores: jax.Array, q: jax.Array, k: jax.Array, corner: jax.Array
    ) -> Named:
        """Those of the weights, and what is to be added to those of "q" and "k"."""
        return {}


class DistanceBias(Bias):
    def __init__(
        self,
        k: jax.Array,
        distances: jax.Array,
        *,
        distance_bias: jax.Array | None = None,
        **rest: Any,
    ):
        super().__init__(k, distances, **rest)
        if distance_bias is not None:
            self.weights = {"distance_bias": distance_bias.astype(k.dtype)}
            reach = distance_bias.shape[1] // 2
            self._columns = jnp.clip(distances, -reach, reach) + reach

    def scorer(self, q: jax.Array, first_query: jax.Array) -> Scorer:
        if not self.weights:
            return super().scorer(q, first_query)

        def scores(content: jax.Array, first_key: jax.Array | int) -> jax.Array:
            by_sum = _of_block(self._columns, first_query + first_key, content)
            columns = position_term.by_pair(by_sum, content.shape[2])
            bias = self.weights["distance_bias"].at[:, columns].get(mode="promise_in_bounds")
            return self.scale * content + bias[:, None]

        return scores

    def gradients(
        self, d_scores: jax.Array, q: jax.Array, k: jax.Array, corner: jax.Array
    ) -> Named:
        if not self.weights:
            return {}
        columns, (queries, keys) = _of_block(self._columns, corner, d_scores), d_scores.shape[2:]
        by_sum = resize(skew(d_scores.sum(1), queries + keys).sum(1), 1, columns.size)
        zeros = jnp.zeros_like(by_sum, shape=self.weights["distance_bias"].shape)
        return {"distance_bias": zeros.at[:, columns].add(by_sum, mode="promise_in_bounds")}


class DisentangledBias(Bias):
    def __init__(
        self,
        k: jax.Array,
        distances: jax.Array,
        *,
        pos_q: jax.Array | None = None,
        pos_k: jax.Array | None = None,
        scale: float | None,
        max_position: int | None,
        log_buckets: bool,
        **_: Any,
    ):
        given = {"pos_q": pos_q, "pos_k": pos_k}
        self.weights = {name: widen(x) for name, x in given.items() if x is not None}
        self.scale = scale or (max(k.shape[-1], 1) * (1 + len(self.weights))) ** -0.5
        self._tables = {name: table.swapaxes(0, 1) for name, table in self.weights.items()}
        if not self._tables:
            return
        slots = next(iter(self._tables.values())).shape[1]
        self._slots = look_up(Buckets(slots // 2, max_position, log_buckets).slots(FAR), distances)
        self._rows, self._row_numbers = self._tables, self._slots
        # Short sequences have fewer distances than slots, and need only a row for each distance.
        if not jax.export.is_symbolic_dim(distances.size) and distances.size < slots:
            self._rows = {name: table[:, self._slots] for name, table in self._tables.items()}
            self._row_numbers = jnp.arange(distances.size, dtype=jnp.int32)
        if "pos_q" in self._rows:
            self._key_products = position_term.products(k, self._rows["pos_q"])

    def scorer(self, q: jax.Array, first_query: jax.Array) -> Scorer:
        if not self._tables:
            return super().scorer(q, first_query)
        if "pos_k" in self._tables:
            of_queries = position_term.products(q, self._rows["pos_k"])

        def scores(content: jax.Array, first_key: jax.Array | int) -> jax.Array:
            rows = _of_block(self._row_numbers, first_query + first_key, content)
            if "pos_k" in self._tables:
                content += position_term.pick(of_queries, rows)
            if "pos_q" in self._tables:
                keys = content.shape[3]
                of_keys = jax.lax.dynamic_slice_in_dim(self._key_products, first_key, keys, 2)
                content += position_term.pick(of_keys, rows).mT
            return self.scale * content

        return scores

    def gradients(
        self, d_scores: jax.Array, q: jax.Array, k: jax.Array, corner: jax.Array
    ) -> Named:
        found, d_term = {}, self.scale * d_scores
        terms = {"pos_k": ("q", q, d_term), "pos_q": ("k", k, d_term.mT)}
        for name, table in self._tables.items():
            side, tokens, d_term = terms[name]
            slots = _of_block(self._slots, corner, d_scores)
            found[side], d_table = position_term.gradients(d_term, tokens, table, slots)
            found[name] = d_table.swapaxes(0, 1)
        return found


def _of_block(by_sum: jax.Array, corner: jax.Array, scores: jax.Array) -> jax.Array:
    """From entries for each `i + j`, to those in which both count from the block's corner."""
    return jax.lax.dynamic_slice_in_dim(by_sum, corner, sum(scores.shape[2:]) - 1)
