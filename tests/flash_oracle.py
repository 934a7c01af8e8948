"""Attention with each kind of bias, and its hand-derived gradients, in NumPy float64.

Given a 16-bit `working_dtype`, it rounds wherever plain JAX would store an array in that type, and
so shows how much error the type itself costs.
"""

import math

import jax
import numpy as np
from oracles import as_float64, slot_matrix


def _mix(x):
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ (x >> shift)) * np.uint32(factor)
    return x ^ (x >> 16)


def _hash(positions, added, flipped):
    return _mix(_mix(positions.astype(np.uint32) + added) ^ flipped) | 1


def kept_weights(key, rate, batch, heads, query_positions, key_positions):
    """Dropout's mask, `[B, H, Q, K]`."""
    kept = np.empty((batch, heads, len(query_positions), len(key_positions)), bool)
    for b, h in np.ndindex(batch, heads):
        own_key = jax.random.fold_in(jax.random.fold_in(key, b), h)
        seeds = np.asarray(jax.random.bits(own_key, (4,), np.uint32))
        draws = np.outer(_hash(query_positions, *seeds[:2]), _hash(key_positions, *seeds[2:]))
        kept[b, h] = draws >= math.floor(float(np.float32(rate)) * 2**32)
    return kept


def allowed_pairs(mask, batch, queries, keys):
    """`[B, Q, K]`."""
    query_texts, key_texts = (
        np.ones((batch, length), int) if texts is None else np.asarray(texts)
        for texts, length in zip(
            mask if isinstance(mask, tuple) else (mask, mask), (queries, keys), strict=True
        )
    )
    return (query_texts[:, :, None] == key_texts[:, None, :]) & (query_texts[:, :, None] != 0)


def _heads_first(array):
    return None if array is None else as_float64(array).swapaxes(-2, -3)


class Attention:
    """Takes the op's arguments. Holds `out` and `lse`, and what their gradients need."""

    def __init__(
        self,
        q,
        k,
        v,
        pos_q=None,
        pos_k=None,
        *,
        is_causal=False,
        window=None,
        distance_bias=None,
        mask=None,
        scale=None,
        max_position=None,
        log_buckets=True,
        q_offset=0,
        k_offset=0,
        dropout_rate=0.0,
        dropout_key=None,
        working_dtype=np.float64,
        **_,
    ):
        self._dtype = working_dtype
        self._key_heads, self._group = k.shape[2], q.shape[2] // max(k.shape[2], 1)
        k, v = (np.repeat(x, self._group, 2) for x in (k, v))
        self._inputs = q, k, v, pos_q, pos_k = [_heads_first(x) for x in (q, k, v, pos_q, pos_k)]
        (batch, heads, queries, width), keys = q.shape, k.shape[2]
        tables = [table for table in (pos_q, pos_k) if table is not None]
        self._scale = scale or 1 / math.sqrt(max(width, 1) * (1 + len(tables)))
        i, j = np.arange(queries)[:, None], np.arange(keys)[None, :]

        scores = self._round(q @ k.mT)
        if tables:
            shift, span = int(q_offset) - int(k_offset), tables[0].shape[1] // 2
            self._slots = slot_matrix(queries, keys, span, max_position, log_buckets, shift)
        if pos_k is not None:
            scores = self._round(scores + self._round(q @ pos_k.mT)[..., i, self._slots])
        if pos_q is not None:
            scores = self._round(scores + self._round(k @ pos_q.mT)[..., j, self._slots])
        scores = self._round(self._scale * scores)
        distances = (int(q_offset) + i) - (int(k_offset) + j)
        self._bias = distance_bias
        if distance_bias is not None:
            reach = distance_bias.shape[1] // 2
            self._columns = np.clip(distances, -reach, reach) + reach
            scores = self._round(scores + as_float64(distance_bias)[:, self._columns])
        self.allowed = allowed_pairs(mask, batch, queries, keys)
        if window is not None:
            left, right = np.broadcast_to(window, 2)
            self.allowed = self.allowed & (-right <= distances) & (distances <= left)
        if is_causal:
            self.allowed = self.allowed & (distances >= 0)
        allowed = self.allowed[:, None]
        scores = np.where(allowed, scores, -np.inf)

        has_keys = allowed.any(-1, keepdims=True)
        peak = np.where(has_keys, scores.max(-1, keepdims=True, initial=-np.inf), 0)
        weights = np.exp(scores - peak)
        total = np.where(has_keys, weights.sum(-1, keepdims=True), 1)
        self._softmax = weights / total
        self._dropout = 1.0
        if dropout_rate:
            positions = i[:, 0] + int(q_offset), j[0] + int(k_offset)
            kept = kept_weights(dropout_key, dropout_rate, batch, heads, *positions)
            self._dropout = kept / (1 - dropout_rate)
        self._weights = self._round(self._softmax * self._dropout)
        self.out = self._round(self._weights @ v).swapaxes(1, 2)
        self.lse = np.where(has_keys, peak + np.log(total), -np.inf)[..., 0].swapaxes(1, 2)

    def gradients(self, d_out, d_lse):
        q, k, v, pos_q, pos_k = self._inputs
        d_out = _heads_first(d_out)
        d_softmax = self._round(d_out @ v.mT) * self._dropout
        shared = _heads_first(as_float64(d_lse)[..., None]) - (self._softmax * d_softmax).sum(
            -1, keepdims=True
        )
        d_scores = self._round(self._scale * self._softmax * (d_softmax + shared))
        found = {
            "q": self._round(d_scores @ k),
            "k": self._round(self._sum_groups(d_scores.mT @ q)),
            "v": self._sum_groups(self._weights.mT @ d_out),
        }
        if pos_k is not None:
            d_c2p = self._sum_by_slot(d_scores, self._slots, pos_k.shape[1])
            found["q"] += self._round(d_c2p @ pos_k)
            found["pos_k"] = (d_c2p.mT @ q).sum(0)
        if pos_q is not None:
            d_p2c = self._sum_by_slot(d_scores.mT, self._slots.T, pos_q.shape[1])
            found["k"] += self._round(d_p2c @ pos_q)
            found["pos_q"] = (d_p2c.mT @ k).sum(0)
        found = {name: self._round(x).swapaxes(-2, -3) for name, x in found.items()}
        if self._bias is not None:
            by_head = self._round(self._softmax * (d_softmax + shared)).sum(0)
            count = self._bias.shape[1]
            sums = [np.bincount(self._columns.ravel(), x.ravel(), count) for x in by_head]
            found["distance_bias"] = as_float64(
                np.reshape(sums, (-1, count)).astype(self._bias.dtype)
            )
        return found

    def _sum_groups(self, by_head):
        batch, _, *rest = by_head.shape
        return by_head.reshape(batch, self._key_heads, self._group, *rest).sum(2)

    def _sum_by_slot(self, terms, slots, count):
        rows = np.arange(math.prod(terms.shape[:-1])).reshape(*terms.shape[:-1], 1)
        sums = np.bincount((rows * count + slots).ravel(), terms.ravel(), rows.size * count)
        return self._round(sums.reshape(*terms.shape[:-1], count))

    def _round(self, array):
        return array.astype(self._dtype, copy=False).astype(np.float64, copy=False)


class JoinedAttention(Attention):
    def __init__(self, qkv, **options):
        super().__init__(*np.moveaxis(qkv, 2, 0), **options)

    def gradients(self, d_out, d_lse):
        found = super().gradients(d_out, d_lse)
        return found | {"qkv": np.stack([found[name] for name in "qkv"], 2)}


def attend(**arguments):
    return (JoinedAttention if "qkv" in arguments else Attention)(**arguments)


def out_and_lse(**arguments):
    attention = attend(**arguments)
    return attention.out, attention.lse
