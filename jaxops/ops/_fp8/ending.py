"""`fp8_dense` and then `fp8_skip_layer_norm`, as one kernel where that gains."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxops.core.alignment import vary_alike
from jaxops.core.call import Implementation
from jaxops.core.op import Op
from jaxops.ops import skip_layer_norm
from jaxops.ops._fp8 import dense
from jaxops.ops._fp8.norms import Normed, also_rounded, fp8_skip_layer_norm
from jaxops.ops._gemm.ending import LEAST_FILL, WIDTHS
from jaxops.ops._gemm.fusion import FEWEST_ROWS, Fusion, fuse, has_fusions


def fp8_dense_skip_layer_norm(
    x: jax.Array,
    projection: tuple[jax.Array, jax.Array, jax.Array],
    skip: jax.Array,
    norm: tuple[jax.Array, jax.Array],
    *,
    eps: float,
    implementation: Implementation = None,
) -> Normed:
    """`projection` is the kernel, its scales and the bias, and `norm` is gamma and beta."""
    operands = x, *projection, skip, *norm
    options: dict[str, Any] = {"eps": eps, "implementation": implementation}
    is_taken = x.shape[-1] % 16 == 0 and skip.shape[-1] in WIDTHS
    if is_taken and has_fusions(skip.dtype, implementation):
        return Normed(*_fusion_p.bind(*vary_alike(operands), **options))
    return Normed(*_apart(*operands, **options))


def _named(operands: Sequence[jax.Array]) -> dict[str, Any]:
    return dict(zip(_op.spec.inputs, operands, strict=True))


def _apart(*operands: jax.Array, eps: float, **options: Any) -> list[jax.Array]:
    given = _named(operands)
    norm = {name: given.pop(name) for name in ("skip", "gamma", "beta")}
    projected = dense.fp8_dense(**given, **options)["out"]
    return list(Normed(**fp8_skip_layer_norm(x=projected, **norm, eps=eps, **options)))


def _fused(*operands: jax.Array, **options: Any) -> list[jax.Array]:
    return list(Normed(**_op(**_named(operands), **options)))


def _definition(
    *, skip: jax.Array, gamma: jax.Array, beta: jax.Array, eps: float, **projection: Any
) -> dict[str, jax.Array]:
    projected = dense.definition(**projection, gelu=False)["out"]
    return skip_layer_norm.definition(x=projected, skip=skip, gamma=gamma, beta=beta, eps=eps)


_op = Op("fp8_dense_skip_layer_norm", also_rounded(_definition))
_fusion_p = fuse(Fusion(_op, "inference", FEWEST_ROWS, LEAST_FILL), _apart, _fused)
