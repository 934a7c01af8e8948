"""The projection to q, k and v and the rotation of q and k, as one kernel where that gains."""

import jax
import jax.numpy as jnp

from jaxops.core.alignment import vary_alike
from jaxops.core.call import Implementation
from jaxops.core.op import Op
from jaxops.ops._gemm.fusion import FEWEST_ROWS, Fusion, fuse, may_fuse
from jaxops.ops._numerics import turn_halves, widen


def rotation_of(positions: jax.Array, frequencies: jax.Array) -> jax.Array:
    """`[..., head_dim]` in float32: the cosine and the sine of each of a position's angles."""
    frequencies = jax.lax.expand_dims(frequencies, range(positions.ndim))
    angles = positions[..., None].astype(frequencies.dtype) * frequencies
    return jax.lax.collapse(jnp.stack([jnp.cos(angles), jnp.sin(angles)], -1), positions.ndim)


def dense_rotary(
    x: jax.Array, kernel: jax.Array, rotation: jax.Array, *, implementation: Implementation = None
) -> jax.Array:
    """`rotate(x @ kernel, rotation)`, for a kernel `[K, 3, H, D]`."""
    if may_fuse(x, kernel, implementation) and kernel.shape[-1] in (32, 64):
        return _fusion_p.bind(*vary_alike((x, kernel, rotation)))[0]
    return _apart(x, kernel, rotation)[0]


def rotate(qkv: jax.Array, rotation: jax.Array) -> jax.Array:
    """Turns q and k of `[..., 3, H, D]`. v turns by 0, so that XLA makes one pass of it all."""
    is_turned = jax.lax.expand_dims(jnp.arange(3)[:, None, None] < 2, range(qkv.ndim - 3))
    cosines = jnp.where(is_turned, rotation[..., None, None, 0::2], 1)
    sines = jnp.where(is_turned, rotation[..., None, None, 1::2], 0)
    return turn_halves(qkv, cosines, sines).astype(qkv.dtype)


def _apart(x: jax.Array, kernel: jax.Array, rotation: jax.Array) -> list[jax.Array]:
    qkv = jnp.dot(x, jax.lax.collapse(kernel, 1)).reshape(*x.shape[:-1], *kernel.shape[1:])
    return [rotate(qkv, rotation)]


def _fused(x: jax.Array, kernel: jax.Array, rotation: jax.Array) -> list[jax.Array]:
    return [_op(x=x, kernel=kernel, rotation=rotation, implementation="cuda")["out"]]


def _definition(*, x: jax.Array, kernel: jax.Array, rotation: jax.Array) -> dict[str, jax.Array]:
    return {"out": _apart(widen(x), widen(kernel), rotation)[0]}


_op = Op("dense_rotary", _definition)
_fusion_p = fuse(Fusion(_op, "inference", FEWEST_ROWS), _apart, _fused)
