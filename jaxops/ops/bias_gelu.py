"""A bias and the exact GELU."""

import jax
from jax.typing import ArrayLike

from jaxops.core.call import Implementation
from jaxops.core.op import Op
from jaxops.ops._numerics import along_last_axis, widen


def _definition(*, x: jax.Array, bias: jax.Array | None = None) -> dict[str, jax.Array]:
    z = widen(x)
    if bias is not None:
        z += along_last_axis(bias, z)
    return {"out": z * (0.5 + 0.5 * jax.lax.erf(z * 0.5**0.5))}


_op = Op("bias_gelu", _definition)


@_op.public
def bias_gelu(
    x: ArrayLike, bias: ArrayLike | None = None, *, implementation: Implementation = None
) -> jax.Array:
    """Computes `gelu(x + bias)` in float32, and rounds once.

    This is the erf form that checkpoints mean by "gelu". `jax.nn.gelu` defaults to the tanh form.

    Args:
        x: float `[..., E]`.
        bias: `[E]`, in float32 or the dtype of `x`.
        implementation: "cuda", "xla", or None for the kernel wherever it can run.

    Returns:
        An array like `x`.
    """
    return _op(x=x, bias=bias, implementation=implementation)["out"]
