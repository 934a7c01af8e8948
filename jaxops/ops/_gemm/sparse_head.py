"""A masked LM's decoder and SPLADE's maximum over each text, as one kernel where that gains."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxops.core.call import Implementation
from jaxops.core.op import Op
from jaxops.ops._gemm.fusion import FEWEST_ROWS, Fusion, bind_tree, fuse, has_fusions, of_tree
from jaxops.ops._numerics import along_last_axis, widen


def sparse_head(
    vectors: jax.Array,
    table: jax.Array,
    bias: jax.Array | None,
    text_indices: jax.Array,
    *,
    texts: int,
    steps: Partial,
    implementation: Implementation = None,
) -> jax.Array:
    """`splade_weight` of each word's largest logit in each text, as float32 `[R, texts, V]`.

    `steps(vectors, table, bias)` must give the same in plain JAX. It is the caller's, who knows
    more of how the texts lie, and so can pool them faster.
    """
    suits_kernel = table.dtype == vectors.dtype and table.shape[1] % 8 == 0
    if not (suits_kernel and has_fusions(vectors.dtype, implementation)):
        return steps(vectors, table, bias)
    return bind_tree(_fusion_p, (vectors, table, bias), text_indices, steps, texts=texts)[0]


def splade_weight(logits: jax.Array) -> jax.Array:
    return jnp.log1p(jax.nn.relu(logits))


def _apart(decoder: Any, _: jax.Array, steps: Partial, *, texts: int) -> list[jax.Array]:
    return [steps(*decoder)]


def _fused(decoder: Any, text_indices: jax.Array, _: Partial, *, texts: int) -> list[jax.Array]:
    vectors, table, bias = decoder
    results = _op(
        vectors=vectors,
        table=table,
        bias=None if bias is None else bias.astype(jnp.float32),
        text_indices=text_indices,
        texts=texts,
        implementation="cuda",
    )
    return [results["out"]]


def _definition(
    *,
    vectors: jax.Array,
    table: jax.Array,
    bias: jax.Array | None = None,
    text_indices: jax.Array,
    texts: int,
) -> dict[str, jax.Array]:
    logits = widen(vectors) @ widen(table).T
    logits = logits if bias is None else logits + along_last_axis(bias, logits)
    largest = jax.vmap(partial(jax.ops.segment_max, num_segments=texts))(logits, text_indices)
    return {"out": splade_weight(largest)}


_op = Op("sparse_head", _definition)
_fusion_p = fuse(Fusion(_op, "inference", FEWEST_ROWS), of_tree(_apart), of_tree(_fused))
