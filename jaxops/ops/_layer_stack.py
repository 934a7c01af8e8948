"""All of a model's layers as one op. With few tokens, launching them one by one takes longest."""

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
MOST_TOKENS = {512: 256, 1024: 128}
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


def most_tokens(width: int) -> int:
    return max((tokens for widest, tokens in MOST_TOKENS.items() if width <= widest), default=0)


def _definition(
    *,
    x: jax.Array,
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
    norms_input: bool,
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
        normed = norm(sublayer + norms_input, stream := stream + result)
        return normed, normed if is_post_norm else stream

    normed = norm(0, widen(x)) if norms_input else widen(x)
    stream = normed if is_post_norm else widen(x)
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
        context = _attend(normed @ kernels[0] + own[0], layer, eps=eps, **attention)
        normed, stream = add_and_norm(2 * layer, context @ kernels[1] + own[1], stream)
        gates, *values = jnp.split(normed @ kernels[2] + own[2], 1 + is_gated, axis=-1)
        inner = ACTIVATIONS[activation](gates) * (values[0] if is_gated else 1)
        normed, stream = add_and_norm(2 * layer + 1, inner @ kernels[3] + own[3], stream)
    return {"out": normed}


def _attend(
    qkv: jax.Array,
    layer: int,
    *,
    segments: jax.Array,
    key_segments: jax.Array | None = None,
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
        q, k = (turn_halves(x, turns[..., None, 0::2], turns[..., None, 1::2]) for x in (q, k))
    options |= {
        "mask": (segments, segments if key_segments is None else key_segments),
        "window": window if is_local else None,
    }
    return jax.lax.collapse(flash_attention(q, k, v, **options, implementation="xla"), 2)


def _rms_norm(x: jax.Array, gamma: jax.Array, eps: float) -> jax.Array:
    normed: jax.Array = rms_norm(x, gamma, eps=eps, implementation="xla")
    return normed


layer_stack = Op("layer_stack", _definition)
