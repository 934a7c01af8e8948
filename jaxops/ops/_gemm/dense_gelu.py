"""A projection and its GELU as one kernel, where that is a gain."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxops.core.call import Implementation
from jaxops.ops._gemm.fusion import fusion, may_fuse, private_op
from jaxops.ops._numerics import widen
from jaxops.ops.bias_gelu import bias_gelu

# With fewer, TMA spends longer on filling a tile with zeros than a second kernel would take.
_FEWEST_ROWS = 128
# The kernels for training have only large tiles, which fewer rows would not keep busy.
FEWEST_TRAINING_ROWS = 2048


def dense_gelu(
    x: jax.Array, kernel: jax.Array, bias: jax.Array, *, implementation: Implementation = None
) -> jax.Array:
    """`bias_gelu(x @ kernel, bias)`. The one kernel does not round the product."""
    form = _out_p.bind if may_fuse(x, kernel, implementation) else _apart
    return form(x, kernel, bias, return_product=False, implementation=implementation)[0]


def dense_gelu_and_product(
    x: jax.Array, kernel: jax.Array, bias: jax.Array, *, implementation: Implementation
) -> list[jax.Array]:
    """For arguments that `may_fuse` accepts."""
    return _both_p.bind(x, kernel, bias, return_product=True, implementation=implementation)


def _apart(
    x: jax.Array, kernel: jax.Array, bias: jax.Array, *, return_product: bool, **options: Any
) -> list[jax.Array]:
    product = jnp.dot(x, kernel)
    return [bias_gelu(product, bias, **options), *[product] * return_product]


def _fused(x: jax.Array, kernel: jax.Array, bias: jax.Array, **options: Any) -> list[jax.Array]:
    results = _op(x=x, kernel=kernel, bias=bias, **options)
    return [results[name] for name in _op.spec.outputs if name in results]


def _definition(
    *, x: jax.Array, kernel: jax.Array, bias: jax.Array, return_product: bool
) -> dict[str, jax.Array]:
    product = widen(x) @ widen(kernel)
    return {"out": bias_gelu(product, widen(bias), implementation="xla"), "product": product}


_op = private_op("dense_gelu", _definition)
_out_p = fusion("dense_gelu", _apart, _fused, fewest_rows=_FEWEST_ROWS)
_both_p = fusion("dense_gelu_and_product", _apart, _fused, fewest_rows=FEWEST_TRAINING_ROWS)
