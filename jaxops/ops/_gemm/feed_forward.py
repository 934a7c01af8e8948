"""Two projections with a GELU between them, which no direction computes in a pass of its own.

Backward, the GELU's slope belongs in the second projection's GEMM. So the tangent through both
is one linear primitive, whose transpose is that kernel.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxops.core.alignment import vary_alike
from jaxops.core.call import Implementation
from jaxops.core.op import Op
from jaxops.ops._gemm.dense_gelu import (
    FEWEST_TRAINING_ROWS,
    dense_gelu,
    dense_gelu_and_preactivation,
)
from jaxops.ops._gemm.fusion import Fusion, fuse, may_fuse, sparse_jvp, stand_in
from jaxops.ops._numerics import widen
from jaxops.ops.bias_gelu import bias_gelu


def feed_forward(
    x: jax.Array,
    up: jax.Array,
    bias: jax.Array,
    down: jax.Array,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """`bias_gelu(x @ up, bias) @ down`."""
    operands = x, up, bias, down
    if not all(may_fuse(x, kernel, implementation) for kernel in (up, down)):
        return _in_turn(*operands, implementation=implementation)
    return _joined_p.bind(*vary_alike(operands), implementation=implementation)[0]


def _in_turn(
    x: jax.Array, up: jax.Array, bias: jax.Array, down: jax.Array, **options: Any
) -> jax.Array:
    return jnp.dot(dense_gelu(x, up, bias, **options), down)


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **options: Any) -> Any:
    (x, up, bias, down), (d_x, d_up, d_bias, d_down) = primals, tangents
    if all(isinstance(tangent, ad.Zero) for tangent in (d_x, d_up, d_bias)):
        hidden = dense_gelu(x, up, bias, **options)
        return [jnp.dot(hidden, down)], [jnp.dot(hidden, d_down)]
    hidden, preactivation = dense_gelu_and_preactivation(x, up, bias, **options)
    d_preactivation = sparse_jvp(jnp.dot, (x, up), (d_x, d_up))[1]
    d_bias = ad.instantiate_zeros(d_bias)
    [tangent] = _tangent_p.bind(d_preactivation, d_bias, down, preactivation, bias, **options)
    if not isinstance(d_down, ad.Zero):
        tangent += jnp.dot(hidden, d_down)
    return [jnp.dot(hidden, down)], [tangent]


def _project(
    down: jax.Array, preactivation: jax.Array, bias: jax.Array, **options: Any
) -> jax.Array:
    return jnp.dot(bias_gelu(preactivation, bias, **options), down)


def _tangent(
    d_preactivation: jax.Array,
    d_bias: jax.Array,
    down: jax.Array,
    *primals: jax.Array,
    **options: Any,
) -> list[jax.Array]:
    return [jax.jvp(partial(_project, down, **options), primals, (d_preactivation, d_bias))[1]]


def _transpose(cotangents: Sequence[Any], *arguments: Any, **options: Any) -> list[Any]:
    gradients = _backward_p.bind(ad.instantiate_zeros(cotangents[0]), *arguments[2:], **options)
    wanted = zip(gradients, map(ad.is_undefined_primal, arguments), strict=False)
    return [gradient if is_wanted else None for gradient, is_wanted in wanted] + [None] * 3


def _backward_apart(
    cotangent: jax.Array, down: jax.Array, *primals: jax.Array, **options: Any
) -> list[jax.Array]:
    return list(jax.vjp(partial(_project, down, **options), *primals)[1](cotangent))


def _backward_fused(
    cotangent: jax.Array, down: jax.Array, preactivation: jax.Array, bias: jax.Array, **options: Any
) -> list[jax.Array]:
    results = _op(x=cotangent, kernel=down, preactivation=preactivation, bias=bias, **options)
    return [results["out"], results["sums"].astype(bias.dtype)]


def _definition(
    *, x: jax.Array, kernel: jax.Array, preactivation: jax.Array, bias: jax.Array
) -> dict[str, jax.Array]:
    gradients = _backward_apart(*map(widen, (x, kernel, preactivation, bias)), implementation="xla")
    return dict(zip(("out", "sums"), gradients, strict=True))


_op = Op("dense_gelu_backward", _definition)
_backward_p = fuse(Fusion(_op, "training", FEWEST_TRAINING_ROWS), _backward_apart, _backward_fused)
_tangent_p = stand_in("feed_forward_tangent", _tangent)
ad.primitive_transposes[_tangent_p] = _transpose
_joined_p = stand_in("feed_forward", lambda *operands, **options: [_in_turn(*operands, **options)])
ad.primitive_jvps[_joined_p] = _jvp
