"""A projection and its GELU as one kernel, where that is a gain."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxops.core.call import Implementation
from jaxops.core.op import Op
from jaxops.ops._gemm.fusion import FEWEST_ROWS, Fusion, fuse, may_fuse
from jaxops.ops._numerics import widen
from jaxops.ops.bias_gelu import bias_gelu

# The kernels for training have only large tiles, which fewer rows would not keep busy.
FEWEST_TRAINING_ROWS = 2048


def dense_gelu(
    x: jax.Array, kernel: jax.Array, bias: jax.Array, *, implementation: Implementation = None
) -> jax.Array:
    """`bias_gelu(x @ kernel, bias)`. The one kernel does not round the preactivation."""
    form = _out_p.bind if may_fuse(x, kernel, implementation) else _apart
    return form(x, kernel, bias, return_preactivation=False, implementation=implementation)[0]


def dense_gelu_and_preactivation(
    x: jax.Array, kernel: jax.Array, bias: jax.Array, *, implementation: Implementation
) -> list[jax.Array]:
    """For arguments that `may_fuse` accepts."""
    return _both_p.bind(x, kernel, bias, return_preactivation=True, implementation=implementation)


def _apart(
    x: jax.Array, kernel: jax.Array, bias: jax.Array, *, return_preactivation: bool, **options: Any
) -> list[jax.Array]:
    preactivation = jnp.dot(x, kernel)
    return [bias_gelu(preactivation, bias, **options), *[preactivation] * return_preactivation]


def _fused(x: jax.Array, kernel: jax.Array, bias: jax.Array, **options: Any) -> list[jax.Array]:
    results = _op(x=x, kernel=kernel, bias=bias, **options)
    return [results[name] for name in _op.spec.outputs if name in results]


def _definition(
    *, x: jax.Array, kernel: jax.Array, bias: jax.Array, return_preactivation: bool
) -> dict[str, jax.Array]:
    preactivation = widen(x) @ widen(kernel)
    return {
        "out": bias_gelu(preactivation, widen(bias), implementation="xla"),
        "preactivation": preactivation,
    }


_op = Op("dense_gelu", _definition)
_out_p = fuse(Fusion(_op, "inference", FEWEST_ROWS), _apart, _fused)
_both_p = fuse(Fusion(_op, "training", FEWEST_TRAINING_ROWS), _apart, _fused)
