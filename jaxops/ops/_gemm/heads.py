"""Projections to q, k and v, with the heads' norms and rotation, as one kernel where that gains."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.core.call import Implementation
from jaxops.core.op import Op
from jaxops.ops._gemm.fusion import FEWEST_ROWS, Fusion, bind_tree, fuse, may_fuse, of_tree
from jaxops.ops._gemm.operands import Scaled, products
from jaxops.ops._numerics import along_last_axis, turn_halves, widen
from jaxops.ops.rms_norm import rms_norm

HEAD_DIMS = (64, 128, 256)

# By the names of the op's inputs, such as "q_kernel" and "k_gamma".
Weights = Mapping[str, jax.Array]


def dense_heads(
    x: jax.Array | Scaled,
    rotation: jax.Array,
    weights: Weights,
    *,
    eps: float,
    implementation: Implementation = None,
) -> Sequence[jax.Array]:
    """q, k and v, as `[..., heads, D]`. The one kernel rounds each of them once."""
    x, kernels = Scaled.of(x), [weights[f"{part}_kernel"] for part in "qkv"]
    are_taken = all(may_fuse(x.values, kernel, implementation) for kernel in kernels)
    if are_taken and rotation.shape[-1] in HEAD_DIMS:
        return bind_tree(_fusion_p, x, rotation, dict(weights), eps=eps)
    return _apart(x, rotation, weights, eps=eps)


def into_heads(
    projected: Sequence[jax.Array], rotation: jax.Array, weights: Weights, eps: float
) -> list[jax.Array]:
    """All that follows the three matmuls, in steps that XLA makes one pass of."""
    head_dim, results = rotation.shape[-1], []
    for part, flat in zip("qkv", projected, strict=True):
        heads = widen(flat).reshape(*flat.shape[:-1], flat.shape[-1] // head_dim, head_dim)
        if (bias := weights.get(f"{part}_bias")) is not None:
            heads += along_last_axis(bias, heads)
        if (gamma := weights.get(f"{part}_gamma")) is not None:
            heads = rms_norm(heads, gamma.astype(jnp.float32), eps=eps, implementation="xla")
        if part != "v":
            heads = turn_halves(heads, rotation[..., None, 0::2], rotation[..., None, 1::2])
        results.append(heads.astype(flat.dtype))
    return results


def _apart(x: Scaled, rotation: jax.Array, weights: Weights, *, eps: float) -> list[jax.Array]:
    projected = products(x, [weights[f"{part}_kernel"] for part in "qkv"])
    return into_heads(projected, rotation, weights, eps)


def _fused(x: Scaled, rotation: jax.Array, weights: Weights, *, eps: float) -> list[jax.Array]:
    biases = {name: bias.astype(x.dtype) for name, bias in weights.items() if "bias" in name}
    arrays = {"x": x.values, "x_scales": x.scales, "rotation": rotation, **weights, **biases}
    results = _op(**arrays, eps=eps, implementation="cuda")
    return [results[name] for name in _op.spec.outputs]


def _definition(
    *,
    x: jax.Array,
    x_scales: jax.Array | None = None,
    rotation: jax.Array,
    eps: float,
    **weights: Any,
) -> dict[str, jax.Array]:
    results = _apart(Scaled(widen(x), x_scales), rotation, jax.tree.map(widen, weights), eps=eps)
    return dict(zip(_op.spec.outputs, results, strict=True))


_op = Op("dense_heads", _definition)
_fusion_p = fuse(Fusion(_op, "inference", FEWEST_ROWS), of_tree(_apart), of_tree(_fused))
