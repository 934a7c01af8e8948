"""A projection to values and gates, and `gelu(values) * gates`, as one kernel where that gains."""

import jax
import jax.numpy as jnp

from jaxops.core.call import Implementation
from jaxops.core.op import Op
from jaxops.ops._gemm.fusion import FEWEST_ROWS, Fusion, fuse, may_fuse
from jaxops.ops._numerics import widen


def dense_gated_gelu(
    x: jax.Array, kernel: jax.Array, *, implementation: Implementation = None
) -> jax.Array:
    """`kernel` is `[K, 2N]`, with the values' half first."""
    halves = kernel.reshape(len(kernel), 2, kernel.shape[1] // 2)
    form = _fusion_p.bind if may_fuse(x, halves, implementation) else _apart
    return form(x, halves)[0]


def _apart(x: jax.Array, kernel: jax.Array) -> list[jax.Array]:
    values, gates = jnp.split(widen(jnp.dot(x, jax.lax.collapse(kernel, 1))), 2, axis=-1)
    return [(jax.nn.gelu(values, approximate=False) * gates).astype(x.dtype)]


def _fused(x: jax.Array, kernel: jax.Array) -> list[jax.Array]:
    return [_op(x=x, kernel=kernel, implementation="cuda")["out"]]


def _definition(*, x: jax.Array, kernel: jax.Array) -> dict[str, jax.Array]:
    return {"out": _apart(widen(x), widen(kernel))[0]}


_op = Op("dense_gated_gelu", _definition)
_fusion_p = fuse(Fusion(_op, "inference", FEWEST_ROWS), _apart, _fused)
