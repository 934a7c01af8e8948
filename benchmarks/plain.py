"""Each op as one would write it in plain JAX, sharing no code with jaxops."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from timing import ON_GPU

cudnn = partial(jax.nn.dot_product_attention, implementation="cudnn" if ON_GPU else "xla")


def slots_by_distance(queries: int, keys: int, span: int) -> np.ndarray:
    """DeBERTa v3's slot for each distance from `1 - keys` to `queries - 1`."""
    distance = np.arange(1 - keys, queries)
    linear, size = span // 2, np.abs(distance)
    growth = np.log(np.maximum(size, linear) / linear) / np.log((2 * span - 1) / linear)
    logarithmic = np.sign(distance) * (linear + np.ceil(growth * (linear - 1)))
    slots = np.clip(np.where(size <= linear, distance, logarithmic) + span, 0, 2 * span - 1)
    return slots.astype(np.int32)


def slot_matrix(queries: int, keys: int, span: int) -> jax.Array:
    slots = jnp.asarray(slots_by_distance(queries, keys, span))
    return slots[jnp.arange(queries)[:, None] - jnp.arange(keys) + keys - 1]


def scores(c2c: jax.Array, c2p: jax.Array, p2c: jax.Array, factor: float) -> jax.Array:
    queries, keys = c2c.shape[-2:]
    slot = slot_matrix(queries, keys, c2p.shape[-1] // 2)
    by_query = c2p[..., jnp.arange(queries)[:, None], slot]
    return (c2c + by_query + p2c[..., jnp.arange(keys), slot]) * factor


def _weighted_values(scores: jax.Array, v: jax.Array) -> jax.Array:
    weights = jax.nn.softmax(scores.astype(jnp.float32)).astype(v.dtype)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


def attention_by_gather(
    q: jax.Array, k: jax.Array, v: jax.Array, pos_q: jax.Array, pos_k: jax.Array
) -> jax.Array:
    c2c = jnp.einsum("bqhd,bkhd->bhqk", q, k)
    c2p, p2c = jnp.einsum("bqhd,shd->bhqs", q, pos_k), jnp.einsum("bkhd,shd->bhks", k, pos_q)
    return _weighted_values(scores(c2c, c2p, p2c, (3 * q.shape[-1]) ** -0.5), v)


def _shifted_terms(q: jax.Array, k: jax.Array, pos_q: jax.Array, pos_k: jax.Array) -> jax.Array:
    """Transformer-XL's way: multiply by every distance, then shift each row by one more."""
    length = q.shape[1]
    ascending = slots_by_distance(length + 1, length + 1, len(pos_q) // 2)

    def term(tokens: jax.Array, by_distance: jax.Array) -> jax.Array:
        products = jnp.einsum("bthd,rhd->bhtr", tokens, by_distance)
        flat = products.reshape(*products.shape[:2], -1)[..., :-length]
        return flat.reshape(*products.shape[:3], -1)[..., length:]

    return term(q, pos_k[ascending[::-1]]) + term(k, pos_q[ascending]).mT


def attention_by_shift(
    q: jax.Array, k: jax.Array, v: jax.Array, pos_q: jax.Array, pos_k: jax.Array
) -> jax.Array:
    total = jnp.einsum("bqhd,bkhd->bhqk", q, k) + _shifted_terms(q, k, pos_q, pos_k)
    return _weighted_values(total * (3 * q.shape[-1]) ** -0.5, v)


def attention_with_shift_as_bias(
    q: jax.Array, k: jax.Array, v: jax.Array, pos_q: jax.Array, pos_k: jax.Array
) -> jax.Array:
    scale = (3 * q.shape[-1]) ** -0.5
    return cudnn(q, k, v, bias=_shifted_terms(q, k, pos_q, pos_k) * scale, scale=scale)


def max_sim(queries: jax.Array, documents: jax.Array, dtype: Any = None) -> jax.Array:
    similarities = jnp.einsum("aqe,nle->anql", queries, documents, preferred_element_type=dtype)
    return similarities.max(-1).sum(-1, jnp.float32)


def rms_norm(x: jax.Array, gamma: jax.Array) -> jax.Array:
    z = x.astype(jnp.float32)
    return (z * jax.lax.rsqrt((z * z).mean(-1, keepdims=True) + 1e-6) * gamma).astype(x.dtype)


def rotary(x: jax.Array, positions: jax.Array, frequencies: jax.Array) -> jax.Array:
    angles = positions[..., None, None] * jnp.tile(frequencies, 2)
    first, second = jnp.split(x, 2, axis=-1)
    turned = x * jnp.cos(angles) + jnp.concatenate([-second, first], -1) * jnp.sin(angles)
    return turned.astype(x.dtype)


def layer_norm(z: jax.Array, gamma: jax.Array, beta: jax.Array, eps: float = 1e-12) -> jax.Array:
    wide = z.astype(jnp.float32)
    centred = wide - wide.mean(-1, keepdims=True)
    scale = jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + eps)
    return (centred * scale * gamma + beta).astype(z.dtype)


def interleaved_layer_norm(
    x: jax.Array, skip: jax.Array, gamma: jax.Array, beta: jax.Array, scales: dict[str, float]
) -> list[jax.Array]:
    z = scales["dq_scale_in"] * x.astype(jnp.float32) + scales["dq_scale_skip"] * skip
    centred = z - z.mean((0, 2), keepdims=True)
    normal = centred * jax.lax.rsqrt(jnp.square(centred).mean((0, 2), keepdims=True) + 2**-23)
    results = [scales["q_scale"] * (normal * gamma.reshape(-1, 1, 32) + beta.reshape(-1, 1, 32))]
    if "q_skip_scale" in scales:
        results.append(scales["q_skip_scale"] * z)
    return [jnp.clip(jnp.rint(result), -128, 127).astype(jnp.int8) for result in results]


def merge(lse: jax.Array, go: jax.Array) -> jax.Array:
    return (jax.nn.softmax(lse, axis=0)[..., None] * go).sum(0).astype(go.dtype)
