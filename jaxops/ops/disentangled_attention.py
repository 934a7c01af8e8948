"""DeBERTa's attention scores, out of their three terms."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops.core.call import Implementation
from jaxops.core.op import Op
from jaxops.ops._attention.positions import Buckets, longest_distance, look_up
from jaxops.ops._numerics import quantize, widen


def _definition(
    *, c2c: jax.Array, c2p: jax.Array, p2c: jax.Array, factor: jax.Array, **positions: Any
) -> dict[str, jax.Array]:
    queries, keys = c2c.shape[-2:]
    query = jnp.arange(queries, dtype=jnp.int32)[:, None]
    key = jnp.arange(keys, dtype=jnp.int32)[None, :]
    slot = look_up(Buckets(**positions).slots(longest_distance(queries, keys)), query - key)
    total = widen(c2c)
    if c2c.size:
        total += widen(c2p).at[..., query, slot].get(mode="promise_in_bounds")
        total += widen(p2c).at[..., key, slot].get(mode="promise_in_bounds")
    scores = factor.astype(total.dtype) * total
    return {"scores": quantize(scores) if c2c.dtype == jnp.int8 else scores}


def _constants(scope: Mapping[str, Any]) -> dict[str, np.ndarray]:
    buckets = Buckets(scope["span"], scope["max_position"], scope["log_buckets"])
    longest = longest_distance(scope["Q"], scope["K"])
    return {"slots": buckets.slots(longest), "starts": buckets.starts(longest)}


_op = Op("disentangled_attention", _definition, constants=_constants)


@_op.public
def disentangled_attention(
    c2c: ArrayLike,
    c2p: ArrayLike,
    p2c: ArrayLike,
    *,
    span: int,
    factor: ArrayLike,
    max_position: int | None = None,
    log_buckets: bool = True,
    implementation: Implementation = None,
) -> jax.Array:
    """Adds the two position terms to the content scores, as TensorRT's DisentangledAttention does.

        out[i, j] = factor * (c2c[i, j] + c2p[i, slot(i - j)] + p2c[j, slot(i - j)])

    The sum is taken in float32 and rounded once; int8 rounds to even and saturates.

    Args:
        c2c: `[..., Q, K]`, queries times keys. Float or int8, as are the next two.
        c2p: `[..., Q, 2*span]`, queries times position keys.
        p2c: `[..., K, 2*span]`, keys times position queries.
        span: the number of slots on each side of distance 0.
        factor: a number of at least 0, or a traced float32 scalar.
        max_position: the distance that the last logarithmic bucket reaches, by default `2*span`.
        log_buckets: whether distances past `span // 2` share slots, or are only clamped.
        implementation: "cuda", "xla", or None for the kernel wherever it can run.

    Returns:
        The scores, with the shape and dtype of `c2c`.
    """
    return _op(
        c2c=c2c,
        c2p=c2p,
        p2c=p2c,
        factor=factor,
        span=span,
        max_position=max_position,
        log_buckets=log_buckets,
        implementation=implementation,
    )["scores"]
