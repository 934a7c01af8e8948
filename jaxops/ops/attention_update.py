"""Merges attention that was computed over disjoint sets of keys."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxops.core.call import Implementation
from jaxops.core.op import Op
from jaxops.ops._numerics import widen

_Parts = jax.Array | list[jax.Array]


def _definition(*, lse: _Parts, go: _Parts, **_: Any) -> dict[str, jax.Array]:
    dtype = jnp.result_type(*{widen(part).dtype.name for part in jax.tree.leaves((lse, go))})
    logs = [part.astype(dtype) for part in lse]
    logs = [jnp.where(jnp.isinf(log), -jnp.inf, log) for log in logs]
    top = jax.lax.stop_gradient(functools.reduce(jnp.maximum, logs))
    is_empty = top == -jnp.inf
    weights = [jnp.exp(log - jnp.where(is_empty, 0, top)) for log in logs]
    total = jnp.where(is_empty, 1, sum(weights))
    # An empty part's values are replaced, not multiplied by zero: they may be NaN.
    output = sum(
        (weight / total)[..., None] * jnp.where(log[..., None] == -jnp.inf, 0, part.astype(dtype))
        for weight, log, part in zip(weights, logs, go, strict=True)
    )
    return {"output": output, "lse_m": top + jnp.log(total)}


_op = Op("attention_update", _definition)


@_op.public
def attention_update(
    lse: ArrayLike | Sequence[ArrayLike],
    go: ArrayLike | Sequence[ArrayLike],
    *,
    update_type: int = 0,
    sp: int | None = None,
    out_dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array | None]:
    """Merges partial attention results, as CANN's AttentionUpdate does.

        w_p = exp(lse_p - max(lse));  output = sum(w_p * go_p) / sum(w_p);  lse_m = max(lse) + ln(sum(w_p))

    An infinite lse marks an empty part, whose `go` is ignored. Where all parts are empty, the output
    is 0 and `lse_m` is -inf.

    Args:
        lse: 1 to 128 float arrays `[...]`, the natural log of each part's softmax denominator. A
            sequence, which is not copied, or one array stacked on axis 0.
        go: as many float arrays `[..., D]`, each part's normalised output. Parts in float32 may be
            mixed with parts of one 16-bit type.
        update_type: 1 to return `lse_m` too.
        sp: the number of parts, checked if given.
        out_dtype: the output's, by default the widest of `go`'s.
        implementation: "cuda", "xla", or None for the kernel wherever it can run.

    Returns:
        The output `[..., D]`, and float32 `lse_m` `[...]` or None.
    """
    results = _op(
        lse=lse,
        go=go,
        update_type=update_type,
        sp=sp,
        out_dtype=out_dtype,
        implementation=implementation,
    )
    return results["output"], results.get("lse_m")
