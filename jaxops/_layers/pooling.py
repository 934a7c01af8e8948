"""From the vectors of a batch's tokens, `[R, S, E]`, to one for each text, `[R, N, E]`.

Each reads a text's own tokens alone. A text that a row lacks gives zeros, and a row with more than
N texts gives NaN. `first` and `last` keep the dtype, and the others give at least float32.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from jaxops._layers.batch import Batch
from jaxops._layers.sequence import across_tokens
from jaxops.ops._numerics import widen


def first(hidden: jax.Array, batch: Batch) -> jax.Array:
    return _at(batch.starts, hidden, batch)


def last(hidden: jax.Array, batch: Batch) -> jax.Array:
    return _at(batch.stops - 1, hidden, batch)


def last_where(is_wanted: jax.Array, hidden: jax.Array, batch: Batch) -> jax.Array:
    """The last of each text's tokens that `is_wanted`, `[R, S]`, or its first if there is none."""
    columns = jnp.where(is_wanted, jnp.arange(hidden.shape[1], dtype=jnp.float32)[None], 0)
    found = largest(columns[..., None], batch)[..., 0].astype(jnp.int32)
    return _at(jnp.maximum(found, batch.starts), hidden, batch)


def mean(hidden: jax.Array, batch: Batch) -> jax.Array:
    sums = total(hidden, batch)
    return sums / jnp.maximum(batch.lengths[..., None], 1).astype(sums.dtype)


def total(hidden: jax.Array, batch: Batch, weights: jax.Array | None = None) -> jax.Array:
    """`weights`, `[R, S]`, multiply the tokens first."""
    weighted = widen(hidden) if weights is None else widen(hidden) * weights[..., None]
    return _reduce(jnp.sum, jax.ops.segment_sum, 0, weighted, batch)


def largest(hidden: jax.Array, batch: Batch) -> jax.Array:
    """Of each channel."""
    return _reduce(jnp.max, jax.ops.segment_max, -jnp.inf, widen(hidden), batch)


def _at(columns: jax.Array, hidden: jax.Array, batch: Batch) -> jax.Array:
    pick = partial(jnp.take_along_axis, axis=1, mode="clip")
    return batch.of_present_texts(across_tokens(pick, hidden, columns[..., None]))


def _reduce(
    of_row: Callable[..., jax.Array],
    of_segments: Callable[..., jax.Array],
    neutral: float,
    values: jax.Array,
    batch: Batch,
) -> jax.Array:
    count, is_sorted = batch.lengths.shape[1], batch.is_end_to_end

    def reduce(values: jax.Array, segments: jax.Array | None, indices: jax.Array) -> jax.Array:
        if segments is not None:
            values = jnp.where(segments[..., None] != 0, values, neutral)
        if count == 1:
            return of_row(values, axis=1, keepdims=True, initial=neutral)
        by_text = partial(of_segments, num_segments=count, indices_are_sorted=is_sorted)
        return jax.vmap(by_text)(values, indices)

    return batch.of_present_texts(across_tokens(reduce, values, batch.segments, batch.text_indices))
