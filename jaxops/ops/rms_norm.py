"""RMSNorm, with the residual connection before it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops.core.call import Implementation
from jaxops.core.op import Op
from jaxops.ops._numerics import along_last_axis, widen


def _definition(
    *, x: jax.Array, gamma: jax.Array, skip: jax.Array | None = None, eps: float, **_: Any
) -> dict[str, jax.Array]:
    z = widen(x) if skip is None else widen(x) + widen(skip)
    scale = jax.lax.rsqrt(jnp.square(z).mean(-1, keepdims=True) + eps)
    return {"out": z * scale * along_last_axis(gamma, z), "sum": z}


_op = Op("rms_norm", _definition)


@_op.public
def rms_norm(
    x: ArrayLike,
    gamma: ArrayLike,
    *,
    skip: ArrayLike | None = None,
    eps: float = 1e-6,
    return_sum: bool = False,
    implementation: Implementation = None,
) -> Any:
    """Computes RMSNorm over the last axis, in float32, and rounds once.

        z = x + skip
        out = gamma * z / sqrt(mean(z^2) + eps)

    Args:
        x: float `[..., E]`.
        gamma: `[E]`, in float32 or the dtype of `x`. Gemma's checkpoints store `gamma - 1`.
        skip: like `x`.
        eps: added to the mean square.
        return_sum: whether to return `x + skip` too, as pre-norm models need.
        implementation: "cuda", "xla", or None for the kernel wherever it can run.

    Returns:
        An array like `x`, or the pair of it and the sum.
    """
    results = _op(
        x=x, gamma=gamma, skip=skip, eps=eps, return_sum=return_sum, implementation=implementation
    )
    return (results["out"], results["sum"]) if "sum" in results else results["out"]
