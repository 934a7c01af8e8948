"""Attention for any transformer: plain, causal, in a window, or with a bias by distance."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxops.core.arguments import read_flag
from jaxops.core.call import Implementation, Options
from jaxops.core.op import Op
from jaxops.ops._attention import blockwise, key_splitting
from jaxops.ops._attention.arguments import Mask, draw_seeds, mask_pair, unless_zero
from jaxops.ops._attention.biases import DistanceBias

_NAME = "flash_attention"
_HALVES = (jnp.float16, jnp.bfloat16)
_op = Op(
    _NAME,
    partial(blockwise.forward, DistanceBias),
    gradients=partial(blockwise.gradients, DistanceBias),
)


@_op.public
def flash_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    mask: Mask = None,
    key_tiles: ArrayLike | None = None,
    scale: float | None = None,
    is_causal: bool = False,
    window: int | tuple[int, int] | None = None,
    distance_bias: ArrayLike | None = None,
    q_offset: ArrayLike = 0,
    k_offset: ArrayLike = 0,
    dropout_rate: float = 0.0,
    dropout_key: ArrayLike | None = None,
    return_lse: bool = False,
    out_dtype: DTypeLike | None = None,
    key_splits: int | None = None,
    use_wgmma: bool = True,
    implementation: Implementation = None,
) -> Any:
    """Computes attention in memory that is linear in the length, and with a window in such time.

        r = (q_offset + i) - (k_offset + j)
        score[i, j] = scale * q_i . k_j + distance_bias[h, clip(r, -R, R) + R]
        out = dropout(softmax(score over the allowed keys with -right <= r <= left)) @ v

    A query with no allowed key gives an output of 0, an lse of -inf and zero gradients. Gradients
    flow to q, k, v and the bias, from the output and from the lse.

    Args:
        q: `[B, Q, H, D]`. The kernels take bfloat16 and float16, with D a multiple of 8 up to 128,
            or up to 256 for the forward pass on an H100 or H200.
        k: `[B, K, Hk, D]`, in the dtype of `q`, as is `v`. Hk divides H, and head h of the queries
            uses head `h // (H // Hk)`.
        v: `[B, K, Hk, D]`.
        mask: bool or integer `[B, S]`, or a pair `(query mask, key mask)` in which None stands for
            ones. 0 is padding. A query attends to the keys that have its own value, so the values
            1, 2, 3, ... pack several texts into a row.
        key_tiles: int32 `[B, ceil(Q / 64), 2]`, for self-attention over a long row of texts. For
            each tile of 64 tokens it holds the first and the last tile that share a text with it,
            and makes time linear in the row. A wider range changes no result; a narrower one does.
        scale: a positive number, by default `1 / sqrt(D)`.
        is_causal: whether to allow only `r >= 0`, which leaves out every later key.
        window: `(left, right)`, how far before and after itself a query attends, or one number for
            both. It is static.
        distance_bias: `[H, 2R + 1]`, in float32 or the dtype of `q`. It is not scaled.
        q_offset: the position of the first query, within ±2^29. It may be traced.
        k_offset: the position of the first key.
        dropout_rate: the share of weights to drop, in [0, 1). It does not change the lse.
        dropout_key: a PRNG key, needed unless the rate is 0. What is dropped depends only on it,
            the batch index, the head and the two positions, on every path.
        return_lse: whether to return the natural log of each softmax denominator too.
        out_dtype: the dtype of `q`, which is the default, or float32.
        key_splits: how many chunks of the keys to attend to side by side, from 1 to 128. By default
            enough to fill an H100 when few queries meet thousands of keys, and otherwise 1.
        use_wgmma: False runs on an H100 the kernels that other cards run.
        implementation: "cuda", "xla", or None for the kernel wherever it can run.

    Returns:
        The output `[B, Q, H, D]`. With `return_lse`, the output and float32 lse `[B, Q, H]`, which
        `attention_update` takes as they are.
    """
    return_lse = read_flag(f"{_NAME}: return_lse", return_lse)
    query_mask, key_mask = mask_pair(_NAME, mask)
    options, inputs = _op.read(
        q=q,
        k=k,
        v=v,
        distance_bias=distance_bias,
        query_mask=query_mask,
        key_mask=key_mask,
        key_tiles=key_tiles,
        q_offset=unless_zero(q_offset),
        k_offset=unless_zero(k_offset),
        seeds=draw_seeds(_NAME, q, dropout_rate, dropout_key),
        scale=scale,
        is_causal=is_causal,
        window=window,
        dropout_rate=dropout_rate,
        out_dtype=out_dtype,
        key_splits=key_splits,
        use_wgmma=use_wgmma,
        implementation=implementation,
    )
    bias, dtype = inputs.get("distance_bias"), inputs["q"].dtype
    if bias is not None and bias.dtype == dtype and dtype in _HALVES:
        inputs["distance_bias"] = bias.astype(jnp.float32)
    out, lse = _attend(options, _with_keys_on_every_shard(inputs))
    return (out, lse) if return_lse else out


def _with_keys_on_every_shard(inputs: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """Copies each head of keys to the shards that need it, if Explicit axes outnumber them."""
    q, k, v = (inputs[name] for name in "qkv")
    # The op itself reports other shapes.
    if not isinstance(q, jax.Array) or q.ndim != 4 or k.ndim != 4 or k.shape != v.shape:
        return inputs
    sharding = jax.typeof(q).sharding
    shards = math.prod(sharding.mesh.shape[axis] for axis in jax.tree.leaves(sharding.spec[2]))
    if shards == 1 or k.shape[2] % shards == 0 or q.shape[2] % k.shape[2]:
        return inputs
    copies = shards // math.gcd(shards, k.shape[2])

    def repeated(x: jax.Array) -> jax.Array:
        x = jax.reshard(x, sharding.update(spec=jax.P(sharding.spec[0])))
        spread = jnp.broadcast_to(x[:, :, :, None], (*x.shape[:3], copies, x.shape[3]))
        return jax.lax.collapse(spread, 2, 4)

    return inputs | {"k": repeated(k), "v": repeated(v)}


def _attend(options: Options, inputs: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The backward pass takes its delta from the rounded output.

    That would swamp a gradient that cancels exactly, so the two such cases go another way.
    """
    q, bias = inputs["q"], inputs.get("distance_bias")
    # A bias with one column moves only the lse.
    if bias is not None and bias.shape == (*q.shape[2:-1], 1) and bias.dtype == jnp.float32:
        out, lse = _attend(options, {name: x for name, x in inputs.items() if x is not bias})
        return out, jnp.where(jnp.isneginf(lse), lse, lse + bias.T[None])
    # A query with one key gives its value, which is exact unless dropout scales it.
    has_one_key = blockwise.sides(options["window"], options["is_causal"]) == (0, 0)
    is_scaled_value = has_one_key and options["dropout_rate"]
    if is_scaled_value and q.dtype in _HALVES and not options["out_dtype"]:
        out, lse = _attend(options.updated(out_dtype="float32"), inputs)
        return out.astype(q.dtype), lse
    results = key_splitting.attend(_op, options, inputs)
    return results["out"], results["lse"]
