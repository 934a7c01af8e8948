"""From q, k and v to the context, by whichever op suits the pattern and the devices."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxops._layers.attention_weights import attention_weights
from jaxops._layers.dropout import DropoutMode
from jaxops._layers.pattern import Disentangled, Pattern
from jaxops._layers.sequence import on_slices
from jaxops._layers.settings import Settings
from jaxops.ops._attention.arguments import Mask
from jaxops.ops._attention.joined import joined_disentangled_attention, joined_flash_attention
from jaxops.ops.flash_attention import flash_attention
from jaxops.ops.flash_disentangled_attention import flash_disentangled_attention
from jaxops.ring import ring_disentangled_attention

# Side by side as one GEMM leaves them, `[B, S, 3, H, D]`, or as three of `[B, S, H, D]`.
# Apart, keys and values may have fewer heads, each of which serves a group of the queries'.
Qkv = jax.Array | Sequence[jax.Array]
# A layer's result, and attention's weights if they were asked for.
WithWeights = tuple[jax.Array, jax.Array | None]


def attend(
    qkv: Qkv,
    pattern: Pattern,
    dropout: nnx.Dropout,
    mode: DropoutMode,
    settings: Settings[Any],
    terms: Disentangled | None = None,
) -> WithWeights:
    """The context is `[B, S, H * D]`."""
    if pattern.output_attentions:
        q, k, v = _ungrouped(qkv)
        weights = attention_weights(q, k, pattern, terms, settings.implementation)
        weights = mode.apply(dropout, weights).astype(v.dtype)
        return jax.lax.collapse(jnp.einsum("bhqk,bkhd->bqhd", weights, v), 2), weights
    drops = mode.drops(dropout)
    options: dict[str, Any] = {
        "mask": pattern.mask,
        "scale": pattern.scale,
        "dropout_rate": dropout.rate if drops else 0.0,
        "dropout_key": mode.key(dropout) if drops else None,
        "implementation": settings.implementation,
    }
    if terms is not None:
        options |= terms._asdict()
    if (axis := settings.sequence_axis) is not None:
        if pattern.is_causal or pattern.window is not None or pattern.distance_bias is not None:
            raise ValueError(
                f"split_sequence({axis!r}) cannot serve {settings.config.model_type}, since ring "
                "attention has no window, no bias by distance and no causal mask. "
                "Call split_sequence(None)."
            )
        context = _in_ring(axis, qkv, **options)
    elif terms is not None:
        options["key_tiles"] = pattern.key_tiles
        if isinstance(qkv, Sequence):
            context = flash_disentangled_attention(*qkv, **options)
        else:
            context = joined_disentangled_attention(qkv, **options)
    else:
        options |= {
            name: getattr(pattern, name) for name in ("window", "distance_bias", "key_tiles")
        }
        if isinstance(qkv, Sequence) or pattern.is_causal:
            context = flash_attention(*_apart(qkv), is_causal=pattern.is_causal, **options)
        else:
            context = joined_flash_attention(qkv, **options)
    return jax.lax.collapse(context, 2), None


def _in_ring(axis: str, qkv: Qkv, *, mask: Mask, **options: Any) -> jax.Array:
    arrays = {name: options.pop(name, None) for name in ("pos_q", "pos_k", "dropout_key")}

    def on_slice(arrays: dict[str, Any], qkv: Qkv, mask: Mask) -> jax.Array:
        q, k, v = _ungrouped(qkv)
        return ring_disentangled_attention(q, k, v, axis_name=axis, mask=mask, **arrays, **options)

    return on_slices(axis, on_slice, arrays, qkv, mask)


def _apart(qkv: Qkv) -> Sequence[jax.Array]:
    return qkv if isinstance(qkv, Sequence) else jnp.unstack(qkv, axis=2)


def _ungrouped(qkv: Qkv) -> Sequence[jax.Array]:
    """With a head of keys and of values for each of the queries'."""
    q, k, v = _apart(qkv)
    group = q.shape[2] // k.shape[2]
    return [q, k, v] if group == 1 else [q, *(jnp.repeat(x, group, axis=2) for x in (k, v))]
