"""A whole encoder as one op. With few tokens, launching its kernels one by one takes longest."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.core.op import Op
from jaxops.ops._gemm.gated import erf_gelu, tanh_gelu
from jaxops.ops._numerics import layer_norm, turn_halves, widen
from jaxops.ops.flash_attention import flash_attention
from jaxops.ops.rms_norm import rms_norm

# Up to each hidden size, the tokens past which separate steps are as fast.
MOST_TOKENS = {512: 512, 1024: 256}
# The attribute `activation` counts these.
ACTIVATIONS: Sequence[Callable[[jax.Array], jax.Array]] = (
    jax.nn.identity,
    erf_gelu,
    tanh_gelu,
    jax.nn.silu,
    jax.nn.relu,
)

# One for each layer.
Kernels = Sequence[jax.Array]
# The segments of the queries, and of the keys.
Mask = tuple[jax.Array, jax.Array]


def most_tokens(width: int) -> int:
    return max((tokens for widest, tokens in MOST_TOKENS.items() if width <= widest), default=0)


def _definition(
    *,
    ids: jax.Array,
    type_ids: jax.Array | None = None,
    ends: jax.Array,
    key_counts: jax.Array | None = None,
    word_table: jax.Array,
    type_table: jax.Array | None = None,
    position_table: jax.Array | None = None,
    query: Kernels,
    key: Kernels | None = None,
    value: Kernels | None = None,
    output: Kernels,
    first: Kernels,
    second: Kernels | None = None,
    down: Kernels,
    biases: jax.Array | None = None,
    gammas: jax.Array,
    betas: jax.Array | None = None,
    output_gammas: jax.Array | None = None,
    is_post_norm: bool,
    norms_embeddings: bool,
    word_scale: float,
    first_position: int,
    is_gated: bool,
    activation: int,
    eps: float,
    **attention: Any,
) -> dict[str, jax.Array]:
    def norm(index: int, z: jax.Array) -> jax.Array:
        if betas is None:
            return _rms_norm(z, gammas[index], eps)
        return layer_norm(z, gammas[index], betas[index], eps)

    def add_and_norm(sublayer: int, result: jax.Array, stream: jax.Array) -> Any:
        if output_gammas is not None:
            result = _rms_norm(result, output_gammas[sublayer], eps)
        normed = norm(sublayer + 1, stream := stream + result)
        return normed, normed if is_post_norm else stream

    positions, mask = _place(ids.shape[1], ends, key_counts)
    embedded = word_scale * _look_up(word_table, ids)
    if type_table is not None:
        embedded += _look_up(type_table, jnp.zeros_like(ids) if type_ids is None else type_ids)
    if position_table is not None:
        embedded += _look_up(position_table, first_position + positions)
    embedded = jnp.where(mask[0][..., None] != 0, embedded, 0)
    normed = norm(0, embedded)
    stream = normed if norms_embeddings else embedded
    for layer in range(len(query)):
        kernels = [
            jnp.concatenate([widen(part[layer]) for part in parts if part is not None], axis=1)
            for parts in ((query, key, value), (output,), (first, second), (down,))
        ]
        edges = [0, *itertools.accumulate(kernel.shape[1] for kernel in kernels)]
        own = [
            0 if biases is None else biases[None, None, layer, a:b]
            for a, b in itertools.pairwise(edges)
        ]
        qkv = normed @ kernels[0] + own[0]
        context = _attend(qkv, layer, positions, mask, eps=eps, **attention)
        normed, stream = add_and_norm(2 * layer, context @ kernels[1] + own[1], stream)
        gates, *values = jnp.split(normed @ kernels[2] + own[2], 1 + is_gated, axis=-1)
        inner = ACTIVATIONS[activation](gates) * (values[0] if is_gated else 1)
        normed, stream = add_and_norm(2 * layer + 1, inner @ kernels[3] + own[3], stream)
    return {"out": normed}


def _place(length: int, ends: jax.Array, key_counts: jax.Array | None) -> tuple[jax.Array, Mask]:
    """Each token's position in its text, and attention's mask."""
    columns = jnp.arange(length, dtype=jnp.int32)[None]
    texts = (ends[:, None] <= columns[..., None]).sum(2, jnp.int32)
    segments = jnp.where(texts < ends.shape[1], texts + 1, 0)
    starts = jnp.take_along_axis(jnp.pad(ends, ((0, 0), (1, 0))), texts, axis=1)
    positions = jnp.where(segments != 0, columns - starts, 0)
    if key_counts is None:
        return positions, (segments, segments)
    is_key = positions < jnp.take_along_axis(key_counts, texts, axis=1, mode="clip")
    return positions, (segments, jnp.where(is_key, segments, 0))


def _look_up(table: jax.Array, rows: jax.Array) -> jax.Array:
    return widen(table.at[rows].get(mode="fill", wrap_negative_indices=False))


def _attend(
    qkv: jax.Array,
    layer: int,
    positions: jax.Array,
    mask: Mask,
    *,
    rotation: jax.Array | None = None,
    local_rotation: jax.Array | None = None,
    head_gammas: jax.Array | None = None,
    H: int,
    Hk: int,
    D: int,
    local_layers: int,
    window: int,
    eps: float,
    **options: Any,
) -> jax.Array:
    is_local = local_layers >> layer & 1
    turns = local_rotation if is_local and local_rotation is not None else rotation
    q, k, v = jnp.split(qkv.reshape(*qkv.shape[:2], H + 2 * Hk, D), [H, H + Hk], axis=2)
    if head_gammas is not None:
        q, k = (_rms_norm(x, head_gammas[2 * layer + i], eps) for i, x in enumerate((q, k)))
    if turns is not None:
        turns = turns[positions][:, :, None]
        q, k = (turn_halves(x, turns[..., 0::2], turns[..., 1::2]) for x in (q, k))
    options |= {"mask": mask, "window": window if is_local else None}
    return jax.lax.collapse(flash_attention(q, k, v, **options, implementation="xla"), 2)


def _rms_norm(x: jax.Array, gamma: jax.Array, eps: float) -> jax.Array:
    normed: jax.Array = rms_norm(x, gamma, eps=eps, implementation="xla")
    return normed


layer_stack = Op("layer_stack", _definition)
