"""DeBERTa's attention as one op."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxops.core.arguments import read_flag
from jaxops.core.call import Implementation
from jaxops.core.op import Op
from jaxops.ops._attention import blockwise, key_splitting
from jaxops.ops._attention.arguments import Mask, draw_seeds, mask_pair, unless_zero
from jaxops.ops._attention.biases import DisentangledBias
from jaxops.ops._attention.positions import FAR, Buckets

_NAME = "flash_disentangled_attention"


def table_constants(scope: Mapping[str, Any]) -> dict[str, np.ndarray]:
    if not scope["span"]:
        return {"slot_table": np.zeros(1, np.int32), "starts": np.zeros(1, np.int32)}
    buckets = Buckets(scope["span"], scope["max_position"], scope["log_buckets"])
    return {"slot_table": buckets.slots(FAR), "starts": buckets.starts(FAR)}


op = Op(
    _NAME,
    partial(blockwise.forward, DisentangledBias),
    gradients=partial(blockwise.gradients, DisentangledBias),
    constants=table_constants,
)


@op.public
def flash_disentangled_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    pos_q: ArrayLike | None,
    pos_k: ArrayLike | None,
    *,
    mask: Mask = None,
    key_tiles: ArrayLike | None = None,
    scale: float | None = None,
    max_position: int | None = None,
    log_buckets: bool = True,
    q_offset: ArrayLike = 0,
    k_offset: ArrayLike = 0,
    dropout_rate: float = 0.0,
    dropout_key: ArrayLike | None = None,
    return_lse: bool = False,
    out_dtype: DTypeLike | None = None,
    key_splits: int | None = None,
    repeatable: bool = False,
    use_wgmma: bool = True,
    implementation: Implementation = None,
) -> Any:
    """Computes DeBERTa's attention in memory that is linear in the length.

        r = (q_offset + i) - (k_offset + j)
        score[i, j] = scale * (q_i . k_j + q_i . pos_k[slot(r)] + k_j . pos_q[slot(r)])
        out = dropout(softmax(score over the allowed keys)) @ v

    A query with no allowed key gives an output of 0, an lse of -inf and zero gradients. Gradients
    flow to all five arrays, from the output and from the lse.

    Args:
        q: `[B, Q, H, D]`. The kernels take bfloat16 and float16, with D of 32, 64 or 128.
        k: `[B, K, H, D]`, in the dtype of `q`, as are the next three.
        v: `[B, K, H, D]`.
        pos_q: `[2*span, H, D]`, the position queries, or None to leave their term out.
        pos_k: `[2*span, H, D]`, the position keys, or None.
        mask: bool or integer `[B, S]`, or a pair `(query mask, key mask)` in which None stands for
            ones. 0 is padding. A query attends to the keys that have its own value, so the values
            1, 2, 3, ... pack several texts into a row.
        key_tiles: int32 `[B, ceil(Q / 64), 2]`, for self-attention over a long row of texts. For
            each tile of 64 tokens it holds the first and the last tile that share a text with it,
            and makes time linear in the row. A wider range changes no result; a narrower one does.
        scale: a positive number, by default `1 / sqrt(D * (1 + number of tables))`.
        max_position: the distance that the last logarithmic bucket reaches, by default `2*span`.
        log_buckets: whether distances past `span // 2` share slots, or are only clamped.
        q_offset: the position of the first query, within ±2^29. It may be traced.
        k_offset: the position of the first key.
        dropout_rate: the share of weights to drop, in [0, 1). It does not change the lse.
        dropout_key: a PRNG key, needed unless the rate is 0. What is dropped depends only on it,
            the batch index, the head and the two positions, on every path.
        return_lse: whether to return the natural log of each softmax denominator too.
        out_dtype: the dtype of `q`, which is the default, or float32.
        key_splits: how many chunks of the keys to attend to side by side, from 1 to 128. By default
            enough to fill an H100 when few queries meet thousands of keys, and otherwise 1.
        repeatable: makes the kernels' gradients of the two tables the same in every run, at some
            cost in time and memory. All their other results always are.
        use_wgmma: False runs on an H100 the kernels that other cards run.
        implementation: "cuda", "xla", or None for the kernel wherever it can run.

    Returns:
        The output `[B, Q, H, D]`. With `return_lse`, the output and float32 lse `[B, Q, H]`, which
        `attention_update` takes as they are.
    """
    return_lse = read_flag(f"{_NAME}: return_lse", return_lse)
    query_mask, key_mask = mask_pair(_NAME, mask)
    options, inputs = op.read(
        q=q,
        k=k,
        v=v,
        pos_q=pos_q,
        pos_k=pos_k,
        query_mask=query_mask,
        key_mask=key_mask,
        key_tiles=key_tiles,
        q_offset=unless_zero(q_offset),
        k_offset=unless_zero(k_offset),
        seeds=draw_seeds(_NAME, q, dropout_rate, dropout_key),
        scale=scale,
        max_position=max_position,
        log_buckets=log_buckets,
        dropout_rate=dropout_rate,
        out_dtype=out_dtype,
        key_splits=key_splits,
        repeatable=repeatable,
        use_wgmma=use_wgmma,
        implementation=implementation,
    )
    results = key_splitting.attend(op, options, inputs)
    return (results["out"], results["lse"]) if return_lse else results["out"]
