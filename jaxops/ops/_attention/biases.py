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
# Gives the scaled scores, from some keys and the index of the first of them.
Scorer = Callable[[jax.Array, jax.Array | int], jax.Array]


class Bias:
    """Adds nothing. `weights` are the op's arguments to which `gradients` gives any."""

    def __init__(self, k: jax.Array, distances: jax.Array, *, scale: float | None = None, **_: Any):
        self.scale = scale or max(k.shape[-1], 1) ** -0.5
        self.weights: Named = {}

    def scorer(self, q: jax.Array, first_query: jax.Array) -> Scorer:
        """Does the work that a block of queries needs once, however many keys it meets."""
        return lambda k, _: self.scale * (q @ k.mT)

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

        def scores(k: jax.Array, first_key: jax.Array | int) -> jax.Array:
            content = q @ k.mT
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
        self._slot_count = next(iter(self._tables.values())).shape[1]
        buckets = Buckets(self._slot_count // 2, max_position, log_buckets)
        self._slots = look_up(buckets.slots(FAR), distances)
        # Steps with fewer distances than slots use the first of these, and others the second. XLA
        # drops the one that goes unused.
        self._by_distance = {name: table[:, self._slots].mT for name, table in self._tables.items()}
        if "pos_q" in self._tables:
            self._key_products = position_term.products(k, self._tables["pos_q"])

    def scorer(self, q: jax.Array, first_query: jax.Array) -> Scorer:
        if not self._tables:
            return super().scorer(q, first_query)
        if "pos_k" in self._tables:
            query_products = position_term.products(q, self._tables["pos_k"])

        def scores(k: jax.Array, first_key: jax.Array | int) -> jax.Array:
            total, corner = q @ k.mT, first_query + first_key
            slots = _of_block(self._slots, corner, total)
            for name, by_distance in self._by_distance.items():
                if not jax.export.is_symbolic_dim(slots.size) and slots.size < self._slot_count:
                    columns = _of_block(by_distance, corner, total)
                    term = position_term.along_diagonals(q if name == "pos_k" else k, columns)
                elif name == "pos_k":
                    term = position_term.pick(query_products, slots)
                else:
                    own = jax.lax.dynamic_slice_in_dim(self._key_products, first_key, k.shape[2], 2)
                    term = position_term.pick(own, slots)
                total += term if name == "pos_k" else term.mT
            return self.scale * total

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
    return jax.lax.dynamic_slice_in_dim(by_sum, corner, sum(scores.shape[2:]) - 1, -1)
