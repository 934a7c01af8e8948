"""Embedding lookups and their LayerNorm."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxops.core.arguments import read_array
from jaxops.core.call import Implementation
from jaxops.core.op import Op
from jaxops.ops._numerics import layer_norm, widen


def normalised_sum(
    lookups: Sequence[tuple[jax.Array, jax.Array]],
    gamma: jax.Array,
    beta: jax.Array,
    eps: float,
) -> jax.Array:
    """The LayerNorm of the sum of each `table[ids]`, or NaN where an id is outside its table."""
    z, valid = jnp.zeros((), widen(lookups[0][0]).dtype), jnp.ones((), bool)
    for table, ids in lookups:
        valid &= (ids >= 0) & (ids < table.shape[0])
        # Widened first, so that the gradients of repeated ids add up in float32.
        z += jnp.take(widen(table), ids, axis=0, mode="clip")
    return jnp.where(valid[..., None], layer_norm(z, gamma, beta, eps), jnp.nan)


def definition(
    *,
    token_ids: jax.Array,
    word_table: jax.Array,
    gamma: jax.Array,
    beta: jax.Array,
    type_ids: jax.Array | None = None,
    type_table: jax.Array | None = None,
    position_table: jax.Array | None = None,
    position_ids: jax.Array | None = None,
    mask: jax.Array | None = None,
    eps: float,
    **_: Any,
) -> dict[str, jax.Array]:
    lookups = [(word_table, token_ids)]
    if type_table is not None:
        lookups.append((type_table, jnp.zeros_like(token_ids) if type_ids is None else type_ids))
    if position_table is not None:
        counted = jax.lax.broadcasted_iota(jnp.int32, token_ids.shape, token_ids.ndim - 1)
        lookups.append((position_table, counted if position_ids is None else position_ids))
    out = normalised_sum(lookups, gamma, beta, eps)
    return {"out": out if mask is None else jnp.where(mask[..., None] != 0, out, 0)}


_op = Op("embed_layer_norm", definition)


@_op.public
def embed_layer_norm(
    token_ids: ArrayLike,
    word_table: ArrayLike,
    gamma: ArrayLike,
    beta: ArrayLike,
    *,
    type_ids: ArrayLike | None = None,
    type_table: ArrayLike | None = None,
    position_table: ArrayLike | None = None,
    position_ids: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    eps: float = 1e-12,
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Computes `LayerNorm(word + type + position)` for each token, in float32, and rounds once.

    A row with an id outside its table is all NaN and adds nothing to any gradient.

    Args:
        token_ids: integers `[..., S]`.
        word_table: float `[V, E]`. The other tables have its dtype.
        gamma: `[E]`, in float32 or the dtype of the tables or the output, as is `beta`.
        beta: `[E]`.
        type_ids: like `token_ids`, by default 0.
        type_table: `[Vt, E]`.
        position_table: `[Pmax, E]`.
        position_ids: like `token_ids`, or `[S]` for all sequences. By default `0..S-1`.
        mask: like `token_ids`, bool or integer. Rows where it is 0 come out as zeros.
        eps: added to the variance.
        dtype: the output's, by default the word table's.
        implementation: "cuda", "xla", or None for the kernel wherever it can run.

    Returns:
        `[..., S, E]`.
    """
    shape: tuple[int, ...] = getattr(token_ids, "shape", ())
    if len(shape) > 1 and getattr(position_ids, "shape", None) in (shape[-1:], (1, shape[-1])):
        position_ids = jnp.broadcast_to(
            read_array("embed_layer_norm: position_ids", position_ids), shape
        )
    return _op(
        token_ids=token_ids,
        word_table=word_table,
        gamma=gamma,
        beta=beta,
        type_ids=type_ids,
        type_table=type_table,
        position_table=position_table,
        position_ids=position_ids,
        mask=mask,
        eps=eps,
        dtype=dtype,
        implementation=implementation,
    )["out"]
