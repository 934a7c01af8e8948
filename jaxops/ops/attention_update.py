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


def _stacks(lse: _Parts, go: _Parts) -> list[tuple[jax.Array, jax.Array]]:
    """The parts in as few stacks as need no copy, since compile time grows with their number."""
    if not isinstance(lse, list) and not isinstance(go, list):
        return [(lse, go)]
    logs, values = (parts if isinstance(parts, list) else jnp.unstack(parts) for parts in (lse, go))
    return [(log[None], value[None]) for log, value in zip(logs, values, strict=True)]


def _definition(*, lse: _Parts, go: _Parts, **_: Any) -> dict[str, jax.Array]:
    dtype = jnp.result_type(*{widen(part).dtype.name for part in jax.tree.leaves((lse, go))})
    logs, values = [], []
    for log, value in _stacks(lse, go):
        is_empty = jnp.isinf(log)
        logs.append(jnp.where(is_empty, -jnp.inf, log.astype(dtype)))
        # An empty part's values are replaced, not multiplied by zero: they may be NaN.
        values.append(jnp.where(is_empty[..., None], 0, value.astype(dtype)))
    top = functools.reduce(jnp.maximum, (jax.lax.stop_gradient(log).max(0) for log in logs))
    all_empty = top == -jnp.inf
    shift = jnp.where(all_empty, 0, top)[None]
    weights = [jnp.exp(log - shift) for log in logs]
    total = jnp.where(all_empty, 1, sum(weight.sum(0) for weight in weights))
    weighted = sum(
        (weight[..., None] * value).sum(0) for weight, value in zip(weights, values, strict=True)
    )
    return {"output": weighted / total[..., None], "lse_m": top + jnp.log(total)}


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

        w_p = exp(lse_p - max(lse))
        output = sum(w_p * go_p) / sum(w_p)
        lse_m = max(lse) + ln(sum(w_p))

    An infinite lse marks an empty part, whose `go` is ignored. Where all parts are empty, the
    output is 0 and `lse_m` is -inf.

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
