"""`flash_attention` under the signature that Flax's attention layers call."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxops.core.arguments import read_array, read_flag
from jaxops.core.call import Implementation
from jaxops.ops.flash_attention import flash_attention

_NAME = "flax_attention"


def flax_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    module: Any = None,
    *,
    # Linen drops the arguments that a signature lacks, so those that are refused are named too.
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Callable[..., Any] | None = None,
    attn_weights_value_einsum: Callable[..., Any] | None = None,
    is_causal: bool = False,
    window: int | tuple[int, int] | None = None,
    scale: float | None = None,
    distance_bias: ArrayLike | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """An `attention_fn` for NNX's `MultiHeadAttention` and Linen's `MultiHeadDotProductAttention`.

    Give the last five arguments with `functools.partial`. In NNX, though, pass `is_causal` when you
    call the layer, which overrides a partial's. A query with no allowed key gives 0.

    Args:
        query: `[..., Q, H, D]`.
        key: `[..., K, Hk, D]`, where Hk divides H.
        value: like `key`.
        bias: refused. Use `distance_bias`.
        mask: `[..., 1, 1, K]`, which is 0 at the keys to leave out.
        broadcast_dropout: has no effect. Each head and batch entry has its own dropout.
        dropout_rng: a PRNG key, needed if weights are dropped.
        dropout_rate: the share of weights to drop.
        deterministic: whether to drop none.
        dtype: of the operands and the result, by default the widest of the three arrays'.
        precision: float32 follows `jax_default_matmul_precision`, and refuses more than that gives.
        module: refused, since there are no weights to sow.
        force_fp32_for_softmax: has no effect. The softmax is never narrower.
        qk_attn_weights_einsum: refused.
        attn_weights_value_einsum: refused.
        is_causal: as in `flash_attention`.
        window: likewise.
        scale: likewise.
        distance_bias: likewise.
        implementation: likewise.

    Returns:
        The output `[..., Q, H, D]`.
    """
    if bias is not None:
        raise ValueError(
            f"{_NAME}: the kernel cannot add a bias to each score. Pass distance_bias for one that "
            "depends on the distance alone, or use Flax's own attention_fn."
        )
    if module is not None:
        raise ValueError(
            f"{_NAME}: the attention weights are never stored, so they cannot be sown. Pass "
            "sow_weights=False, or use Flax's own attention_fn."
        )
    if qk_attn_weights_einsum or attn_weights_value_einsum:
        raise ValueError(
            f"{_NAME}: the kernel's two matmuls cannot be replaced. Leave out "
            "qk_attn_weights_einsum and attn_weights_value_einsum, or use Flax's own attention_fn."
        )
    q, k, v = _read_operands(dtype, query=query, key=key, value=value)
    _check_precision(precision, q.dtype)
    batch, queries, keys = q.shape[:-3], q.shape[-3], k.shape[-3]
    is_causal = read_flag(f"{_NAME}: is_causal", is_causal)
    needs_positions = is_causal or window is not None or distance_bias is not None
    # This is how a layer calls with decode=True, and the query would be taken for the first token.
    if needs_positions and mask is not None and queries == 1 and keys != 1:
        raise ValueError(
            f"{_NAME}: is_causal, window and distance_bias need the query's position, which Flax "
            "does not pass when it decodes. Leave out is_causal, since the cache's mask is causal "
            "already. For the others, call flash_attention with q_offset."
        )
    drops = not deterministic and dropout_rate != 0
    if drops and dropout_rng is None:
        raise ValueError(
            f"{_NAME}: a dropout_rate of {dropout_rate} needs a dropout_rng. Pass one, or "
            "deterministic=True."
        )
    out = flash_attention(
        *(x.reshape(math.prod(batch), *x.shape[-3:]) for x in (q, k, v)),
        mask=None if mask is None else (None, _key_mask(mask, batch, keys)),
        scale=scale,
        is_causal=is_causal,
        window=window,
        distance_bias=distance_bias,
        dropout_rate=dropout_rate if drops else 0.0,
        dropout_key=dropout_rng if drops else None,
        implementation=implementation,
    )
    return out.reshape(q.shape)


def _read_operands(dtype: DTypeLike | None, **given: ArrayLike) -> list[jax.Array]:
    arrays = {name: read_array(f"{_NAME}: {name}", x) for name, x in given.items()}
    for name, x in arrays.items():
        if x.ndim < 3 or x.shape[:-3] != arrays["query"].shape[:-3]:
            raise ValueError(
                f"{_NAME}: {name} must have shape [..., length, heads, head dim], with the same "
                f"leading dims in query, key and value, but got {x.shape}."
            )
    dtype = jnp.result_type(*arrays.values()) if dtype is None else dtype
    return [jnp.asarray(x, dtype) for x in arrays.values()]


def _check_precision(precision: jax.lax.PrecisionLike, dtype: DTypeLike) -> None:
    """Only an accelerator's float32 matmuls can be less precise than their dtype."""
    is_asked = precision not in (None, "default", jax.lax.Precision.DEFAULT)
    is_set = jax.config.values["jax_default_matmul_precision"] in ("highest", "float32")
    if is_asked and not is_set and dtype == jnp.float32 and jax.default_backend() != "cpu":
        raise ValueError(
            f"{_NAME}: float32 attention follows jax_default_matmul_precision, and not "
            f'precision={precision!r}. Set that option to "highest", or leave precision out.'
        )


def _key_mask(mask: ArrayLike, batch: tuple[int, ...], keys: int) -> jax.Array:
    """From Flax's mask of any dtype, which broadcasts against the scores, to bool `[B, K]`."""
    allowed = jnp.asarray(read_array(f"{_NAME}: mask", mask), bool)
    shape = (*batch, 1, 1, keys)
    sizes = zip(allowed.shape[::-1], shape[::-1], strict=False)
    if allowed.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(
            f"{_NAME}: mask must have shape [..., 1, 1, K] = {shape}, since it cannot vary by head "
            f"or query, but got {allowed.shape}. For padding, pass mask[..., None, None, :] of the "
            "tokens' mask. For a causal mask or a band, pass is_causal or window. For packed "
            "texts, call flash_attention with their ids as its mask."
        )
    return jnp.broadcast_to(allowed, shape).reshape(math.prod(batch), keys)
