"""A projection of e4m3 operands."""

import jax
import jax.numpy as jnp

from jaxops.core.op import Op
from jaxops.ops._fp8.rounding import saturated
from jaxops.ops._numerics import along_last_axis, widen


def definition(
    *,
    x: jax.Array,
    x_scales: jax.Array | None = None,
    kernel: jax.Array,
    kernel_scales: jax.Array,
    bias: jax.Array,
    gelu: bool,
) -> dict[str, jax.Array]:
    sums = jnp.matmul(widen(x), widen(kernel).T)
    if x_scales is not None:
        sums *= x_scales[..., None]
    out = sums * along_last_axis(kernel_scales, sums) + along_last_axis(bias, sums)
    return {"out": saturated(jax.nn.gelu(out, approximate=False)) if gelu else out}


fp8_dense = Op("fp8_dense", definition)
