"""The portable path of `flash_disentangled_attention`."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxops.ops import _dropout
from jaxops.ops._numerics import widen
from jaxops.ops._positions import FAR, Buckets, look_up


def forward(
    *,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    q_offset: jax.Array,
    k_offset: jax.Array,
    scale: float | None,
    max_position: int | None,
    log_buckets: bool,
    dropout_rate: float,
    **given: Any,
) -> dict[str, jax.Array]:
    q, k, v = map(widen, (q, k, v))
    i, j = (jnp.arange(x.shape[1], dtype=jnp.int32) for x in (q, k))
    tables = {name: widen(given[name]) for name in ("pos_q", "pos_k") if name in given}
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k)
    for name, table in tables.items():
        slots = Buckets(len(table) // 2, max_position, log_buckets).slots(FAR)
        slot = look_up(slots, (i + q_offset)[:, None] - (j + k_offset)[None])
        tokens, index = (q, i[:, None]) if name == "pos_k" else (k, j[None])
        scores += jnp.einsum("bthd,shd->bhts", tokens, table)[..., index, slot]
    scores *= scale or (q.shape[-1] * (1 + len(tables))) ** -0.5
    texts = given.get("query_mask", jnp.ones(q.shape[:2], jnp.int32))[:, None, :, None]
    key_texts = given.get("key_mask", jnp.ones(k.shape[:2], jnp.int32))[:, None, None, :]
    scores = jnp.where((texts == key_texts) & (texts != 0), scores, -jnp.inf)
    top = jax.lax.stop_gradient(scores).max(-1, keepdims=True, initial=-jnp.inf)
    weights = jnp.exp(scores - jnp.where(top == -jnp.inf, 0, top))
    total = jnp.where(top == -jnp.inf, 1, weights.sum(-1, keepdims=True))
    if dropout_rate:
        kept = _dropout.is_kept(given["seeds"], dropout_rate, i + q_offset, j + k_offset)
        weights = jnp.where(kept, weights / (1 - dropout_rate), 0)
    out = jnp.einsum("bhqk,bkhd->bqhd", weights / total, v)
    return {"out": out, "lse": (top + jnp.log(total))[..., 0].swapaxes(1, 2)}
