"""From the vectors of a row's tokens, `[B, S, E]`, to one for each text, `[B, N, E]`.

`members` is `[B, N, S]`, as `texts.membership` gives it. `axis` may split the tokens.
"""

from functools import partial

import jax
import jax.numpy as jnp

from jaxops._layers.sequence import across_slices


def first(hidden: jax.Array, members: jax.Array, axis: str | None = None) -> jax.Array:
    pick = partial(jnp.take_along_axis, axis=1)
    return across_slices(axis, pick, hidden, members.argmax(2)[..., None], stays_split=False)


def mean(hidden: jax.Array, members: jax.Array, axis: str | None = None) -> jax.Array:
    """In at least float32."""
    return total(hidden, members, axis) / jnp.maximum(members.sum(2, keepdims=True), 1)


def total(hidden: jax.Array, weights: jax.Array, axis: str | None = None) -> jax.Array:
    """A weighted sum in at least float32. Weights that are bool cost one matmul in `dtype`."""

    def add_up(hidden: jax.Array, weights: jax.Array) -> jax.Array:
        wide = jnp.promote_types(hidden.dtype, jnp.float32)
        weights = jnp.broadcast_to(weights, (len(hidden), weights.shape[1], hidden.shape[1]))
        return jnp.matmul(weights, hidden, precision="highest", preferred_element_type=wide)

    weights = weights.astype(hidden.dtype) if weights.dtype == bool else weights
    return across_slices(axis, add_up, hidden, weights, stays_split=False)


def last(hidden: jax.Array, members: jax.Array) -> jax.Array:
    columns = jnp.where(members, jnp.arange(members.shape[2])[None, None], 0).max(2)
    return jnp.take_along_axis(hidden, columns[..., None], axis=1)


def largest(hidden: jax.Array, members: jax.Array) -> jax.Array:
    """Of each channel. A text with no tokens gives -inf."""
    count = members.shape[1]
    texts = jnp.where(members.any(1), members.argmax(1), count)
    return jax.vmap(partial(jax.ops.segment_max, num_segments=count))(hidden, texts)
