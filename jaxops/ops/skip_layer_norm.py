"""A residual connection and its LayerNorm."""

from typing import Any

import jax
from jax.typing import ArrayLike

from jaxops.core.call import Implementation
from jaxops.core.op import Op
from jaxops.ops._numerics import along_last_axis, layer_norm, widen


def definition(
    *,
    x: jax.Array,
    skip: jax.Array,
    gamma: jax.Array,
    beta: jax.Array,
    bias: jax.Array | None = None,
    eps: float,
    **_: Any,
) -> dict[str, jax.Array]:
    z = widen(x) + widen(skip)
    if bias is not None:
        z += along_last_axis(bias, z)
    return {"out": layer_norm(z, gamma, beta, eps), "sum": z}


_op = Op("skip_layer_norm", definition)


@_op.public
def skip_layer_norm(
    x: ArrayLike,
    skip: ArrayLike,
    gamma: ArrayLike,
    beta: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    eps: float = 1e-12,
    return_sum: bool = False,
    implementation: Implementation = None,
) -> Any:
    """Computes `LayerNorm(x + skip + bias)` over the last axis, in float32, and rounds once.

    Args:
        x: float `[..., E]`.
        skip: like `x`.
        gamma: `[E]`, in float32 or the dtype of `x`, as are `beta` and `bias`.
        beta: `[E]`.
        bias: `[E]`, such as that of the projection which gave `x`.
        eps: added to the variance.
        return_sum: whether to return `x + skip + bias` too, as pre-norm models need.
        implementation: "cuda", "xla", or None for the kernel wherever it can run.

    Returns:
        An array like `x`, or the pair of it and the sum.
    """
    results = _op(
        x=x,
        skip=skip,
        gamma=gamma,
        beta=beta,
        bias=bias,
        eps=eps,
        return_sum=return_sum,
        implementation=implementation,
    )
    return (results["out"], results["sum"]) if return_sum else results["out"]
