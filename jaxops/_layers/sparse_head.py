"""A masked LM's decoder and the pooling after it, in memory that does not grow with the words."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxops._layers import pooling
from jaxops._layers.batch import Batch
from jaxops._layers.projections import add_bias
from jaxops.core.call import Implementation
from jaxops.ops._attention.tiles import ceil_div
from jaxops.ops._gemm.sparse_head import sparse_head, splade_weight

# As float32, this many logits still fit in an H100's L2 cache.
_MOST_LOGITS = 2**23
_TILE = 128  # words


class WordLogits(NamedTuple):
    """Stands for `vectors @ table.T + bias`, which is `[R, S, V]` and takes a gigabyte or more.

    Attributes:
        vectors: `[R, S, E]`.
        table: `[V, E]`, in the same dtype.
        bias: `[V]`, if there is one.
    """

    vectors: jax.Array
    table: jax.Array
    bias: jax.Array | None


def largest_weights(
    logits: WordLogits, batch: Batch, implementation: Implementation = None
) -> jax.Array:
    """Each word's largest `splade_weight` among each text's tokens, `[R, N, V]`."""
    weights = sparse_head(
        *logits,
        jnp.broadcast_to(batch.text_indices, logits.vectors.shape[:2]),
        texts=batch.lengths.shape[1],
        steps=Partial(_largest_weights_in_blocks, batch),
        implementation=implementation,
    )
    # Absent texts are zeros already, so most batches need no further pass.
    return weights if batch.overflows is None else batch.of_present_texts(weights)


def _largest_weights_in_blocks(batch: Batch, *logits: Any) -> jax.Array:
    # The weight rises with the logit, so only the largest needs it.
    return splade_weight(pooled_logits(WordLogits(*logits), batch, pooling.largest))


def pooled_logits(
    logits: WordLogits, batch: Batch, pool: Callable[[jax.Array, Batch], jax.Array]
) -> jax.Array:
    """`pool(logits, batch)`, which is `[R, N, V]` and must treat each word by itself.

    The logits are made for one block of words at a time, and made again for the gradient.
    """
    vectors, table, bias = logits
    words, wide = len(table), jnp.promote_types(vectors.dtype, jnp.float32)
    blocks = ceil_div(words * vectors.shape[0] * vectors.shape[1], _MOST_LOGITS)
    size = min(words, _TILE * ceil_div(words, _TILE * blocks))

    @jax.checkpoint
    def pool_block(start: jax.Array) -> jax.Array:
        rows = jax.lax.dynamic_slice_in_dim(table, start, size)
        block = jnp.einsum("bse,ve->bsv", vectors, rows, preferred_element_type=wide)
        if bias is not None:
            block = add_bias(block, jax.lax.dynamic_slice_in_dim(bias, start, size))
        return pool(block, batch)

    def add_block(index: jax.Array, pooled: jax.Array) -> jax.Array:
        # The last block overlaps the one before, so that the table needs no padded copy.
        start = jnp.minimum(index * size, words - size)
        return jax.lax.dynamic_update_slice_in_dim(pooled, pool_block(start), start, axis=2)

    pooled = jnp.zeros((len(vectors), batch.lengths.shape[1], words), wide)
    return jax.lax.fori_loop(0, ceil_div(words, size), add_block, pooled)
