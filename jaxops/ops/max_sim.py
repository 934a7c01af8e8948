"""ColBERT's late interaction.

The portable path's loops run over tokens and never over texts, so that both kinds may be sharded.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops.core.call import Implementation
from jaxops.core.op import Op
from jaxops.ops._attention.tiles import ceil_div, join, split
from jaxops.ops._numerics import widen

# The most elements that a step makes, unless one token of each text already makes more.
_STEP_ELEMENTS = 2**23
# What an export takes a symbolic size to be, when it chooses its steps.
_USUAL_SIZE = 256
_EXACT = jax.lax.Precision.HIGHEST


def _tokens_in_step(length: int, *sizes: int) -> int:
    """How many of `length` tokens a step takes, if each makes an array of these sizes."""
    if jax.export.is_symbolic_dim(length):
        return 1
    each = math.prod(_USUAL_SIZE if jax.export.is_symbolic_dim(n) else n for n in sizes)
    steps = ceil_div(length, max(1, _STEP_ELEMENTS // each))
    return ceil_div(length, steps)


def _is_real(mask: jax.Array | None, tokens: jax.Array) -> jax.Array:
    if mask is not None:
        return mask != 0
    # XLA would take minutes to reduce a large constant while it compiles.
    return jax.lax.optimization_barrier(jnp.ones(tokens.shape[:2], bool))


@jax.custom_jvp
def _maximum(similarities: jax.Array) -> jax.Array:
    """Over axis 1. The first of equal maxima takes the derivative, which `max` would share out."""
    return similarities.max(1)


@_maximum.defjvp
def _maximum_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    first = primals[0].argmax(1, keepdims=True)
    return _maximum(*primals), jnp.take_along_axis(tangents[0], first, 1)[:, 0]


def _best_matches(
    queries: jax.Array, documents: jax.Array, is_real: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Each query token's largest similarity in each document, and where it is: `[N, A, Q]`."""
    count, length, width = documents.shape
    query_tokens = math.prod(queries.shape[:2])
    size = min(_tokens_in_step(length, count, n) for n in (query_tokens, width))
    like = widen(documents[:, :1, :1])

    def take_step(found: tuple[jax.Array, jax.Array], start: jax.Array) -> tuple[Any, None]:
        best, winners = found
        tokens, are_real = (
            jax.lax.dynamic_slice_in_dim(x, start, size, 1) for x in (documents, is_real)
        )
        similarities = jnp.einsum(
            "nle,aqe->nlaq", tokens, queries, precision=_EXACT, preferred_element_type=like.dtype
        )
        similarities = jnp.where(are_real[..., None, None], similarities, -jnp.inf)
        largest, place = _maximum(similarities), jax.lax.argmax(similarities, 1, jnp.int32)
        wins = (largest > best) | jnp.isnan(largest)
        return (jnp.where(wins, largest, best), jnp.where(wins, start + place, winners)), None

    shape = (count, *queries.shape[:2])
    first_real = jax.lax.argmax(is_real, 1, jnp.int32)[:, None, None]
    nothing = jnp.broadcast_to(jnp.full_like(like, -jnp.inf), shape)
    # The last step begins early. A token that comes twice cannot beat itself.
    starts = jnp.minimum(size * jnp.arange(ceil_div(length, size), dtype=jnp.int32), length - size)
    return jax.lax.scan(take_step, (nothing, jnp.broadcast_to(first_real, shape)), starts)[0]


def _definition(
    *,
    queries: jax.Array,
    documents: jax.Array,
    query_mask: jax.Array | None = None,
    document_mask: jax.Array | None = None,
    **_: Any,
) -> dict[str, jax.Array]:
    (count, length), (document_count, document_length) = queries.shape[:2], documents.shape[:2]
    out = jnp.zeros_like(widen(queries), shape=(document_count, count))
    if 0 in (*queries.shape, *documents.shape):
        none = jnp.full_like(out, document_length, jnp.int32, (count, document_count, length))
        return {"out": out.T, "winners": none}
    is_real = _is_real(document_mask, documents)
    has_tokens = is_real.any(1)[:, None, None]

    def add_tokens(out: jax.Array, step: tuple[jax.Array, ...]) -> tuple[Any, Any]:
        tokens, are_real = step
        best, winners = _best_matches(tokens, documents, is_real)
        counts = has_tokens & are_real[None]
        return out + jnp.where(counts, best, 0).sum(2), jnp.where(counts, winners, document_length)

    size = _tokens_in_step(length, count, document_count)
    steps = tuple(
        jnp.moveaxis(split(x, 1, ceil_div(length, size), size), 1, 0)
        for x in (queries, _is_real(query_mask, queries))
    )
    out, winners = jax.lax.scan(add_tokens, out, steps)
    return {"out": out.T, "winners": join(winners.transpose(2, 1, 0, 3), 2, length)}


def _gradients(
    *, queries: jax.Array, documents: jax.Array, winners: jax.Array, d_out: jax.Array, **_: Any
) -> dict[str, jax.Array]:
    """A step takes one token of each query. A winner past the end reads 0, and is not written."""
    if 0 in (*queries.shape, *documents.shape):
        return {"queries": jnp.zeros_like(queries), "documents": jnp.zeros_like(documents)}
    weights = d_out.T[..., None]
    read = jax.vmap(lambda document, at: document.at[at].get(mode="fill", fill_value=0))
    add = jax.vmap(lambda document, at, rows: document.at[at].add(rows, mode="drop"))

    def add_token(d_documents: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[Any, Any]:
        token, at = step
        # A score of 0 may get an infinite cotangent, as under a root, and 0 times that is NaN.
        counted = jnp.where(at[..., None] < documents.shape[1], weights, 0)
        d_token = (counted * widen(read(documents, at))).sum(0)
        return add(d_documents, at, weights * widen(token)[None]), d_token

    steps = queries.swapaxes(0, 1), winners.T
    d_documents, d_queries = jax.lax.scan(add_token, jnp.zeros_like(widen(documents)), steps)
    return {"queries": d_queries.swapaxes(0, 1), "documents": d_documents}


_op = Op("max_sim", _definition, gradients=_gradients)


@_op.public
def max_sim(
    queries: ArrayLike,
    documents: ArrayLike,
    *,
    query_mask: ArrayLike | None = None,
    document_mask: ArrayLike | None = None,
    use_wgmma: bool = True,
    implementation: Implementation = None,
) -> jax.Array:
    """Scores each query with each document, by the best match of each of the query's tokens.

        out[a, n] = sum over real i of (max over real j of queries[a, i] . documents[n, j])

    A document with no real token scores 0. Padding may hold anything, and never wins. The kernels
    write no similarity to memory, and a gradient keeps only the indices of the winners. Of equal
    maxima, the first takes it.

    Args:
        queries: float `[A, Q, E]`.
        documents: `[N, L, E]`, in the dtype of `queries`.
        query_mask: bool or integer `[A, Q]`, in which 0 is padding.
        document_mask: the same for the documents, `[N, L]`.
        use_wgmma: False runs on an H100 the kernel that other cards run.
        implementation: "cuda", "xla", or None for the kernel wherever it can run.

    Returns:
        float32 `[A, N]`.
    """
    return _op(
        queries=queries,
        documents=documents,
        query_mask=query_mask,
        document_mask=document_mask,
        use_wgmma=use_wgmma,
        implementation=implementation,
    )["out"]
