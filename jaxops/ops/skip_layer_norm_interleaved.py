"""A residual connection and its LayerNorm in INT8, in TensorRT's 32-channel layout."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops.core.arguments import read_array
from jaxops.core.call import Implementation
from jaxops.core.op import Op
from jaxops.ops._numerics import layer_norm, quantize

_PLANE = 32


def interleave(x: ArrayLike) -> jax.Array:
    """From `[..., T, E]` to `[..., E/32, T, 32]`: token t's channel c is at `[c//32, t, c%32]`."""
    x = jnp.asarray(read_array("interleave: x", x))
    if x.ndim < 2 or x.shape[-1] % _PLANE:
        raise ValueError(
            f"interleave: x must have shape [..., T, E] with E a multiple of 32, but got {x.shape}."
        )
    return x.reshape(*x.shape[:-1], x.shape[-1] // _PLANE, _PLANE).swapaxes(-2, -3)


def deinterleave(x: ArrayLike) -> jax.Array:
    """From `[..., E/32, T, 32]` back to `[..., T, E]`."""
    x = jnp.asarray(read_array("deinterleave: x", x))
    if x.ndim < 3 or x.shape[-1] != _PLANE:
        raise ValueError(f"deinterleave: x must have shape [..., E/32, T, 32], but got {x.shape}.")
    *batch, planes, tokens, _ = x.shape
    return x.swapaxes(-2, -3).reshape(*batch, tokens, planes * _PLANE)


def _definition(
    *,
    x: jax.Array,
    skip: jax.Array,
    gamma: jax.Array,
    beta: jax.Array,
    dq_scale_in: jax.Array,
    dq_scale_skip: jax.Array,
    q_scale: jax.Array,
    q_skip_scale: jax.Array | None = None,
    eps: float,
) -> dict[str, jax.Array]:
    x, skip = (deinterleave(array).astype(jnp.float32) for array in (x, skip))
    # Shifted as integers, a constant row is zero however the compiler fuses the products.
    shifted = dq_scale_in * (x - x[..., :1]) + dq_scale_skip * (skip - skip[..., :1])
    results = {"output": interleave(quantize(q_scale * layer_norm(shifted, gamma, beta, eps)))}
    if q_skip_scale is not None:
        z = dq_scale_in * x + dq_scale_skip * skip
        results["preln"] = interleave(quantize(q_skip_scale * z))
    return results


_op = Op("skip_layer_norm_interleaved", _definition)


@_op.public
def skip_layer_norm_interleaved(
    x: ArrayLike,
    skip: ArrayLike,
    gamma: ArrayLike,
    beta: ArrayLike,
    *,
    dq_scale_in: ArrayLike,
    dq_scale_skip: ArrayLike,
    q_scale: ArrayLike,
    q_skip_scale: ArrayLike | None = None,
    eps: float = 2**-23,
    implementation: Implementation = None,
) -> Any:
    """TensorRT's INT8 skip+LayerNorm, in its HFace and MTron forms.

        z = dq_scale_in * x + dq_scale_skip * skip
        output = Q(q_scale * LayerNorm(z))
        preln = Q(q_skip_scale * z)

    `Q` rounds to even and saturates. Each scale is a positive number or a traced float32 scalar.

    Args:
        x: int8 `[..., E/32, T, 32]`; see `interleave`.
        skip: like `x`.
        gamma: `[E]` in channel order, float16 or float32, as is `beta`.
        beta: `[E]`.
        dq_scale_in: TensorRT's scale of `x`.
        dq_scale_skip: TensorRT's scale of `skip`.
        q_scale: the reciprocal of the output's scale.
        q_skip_scale: the reciprocal of `preln`'s scale. Giving it selects MTron.
        eps: added to the variance.
        implementation: "cuda", "xla", or None for the kernel wherever it can run.

    Returns:
        `output` for HFace and `(output, preln)` for MTron, each like `x`.
    """
    results = _op(
        x=x,
        skip=skip,
        gamma=gamma,
        beta=beta,
        dq_scale_in=dq_scale_in,
        dq_scale_skip=dq_scale_skip,
        q_scale=q_scale,
        q_skip_scale=q_skip_scale,
        eps=eps,
        implementation=implementation,
    )
    return results["output"] if q_skip_scale is None else (results["output"], results["preln"])
