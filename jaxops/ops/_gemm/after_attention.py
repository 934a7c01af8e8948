"""All that lies between two post-norm layers' attentions, as one kernel where that gains."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxops.core.call import Implementation
from jaxops.core.op import Op
from jaxops.ops._gemm.ending import dense_skip_layer_norm
from jaxops.ops._gemm.fusion import FEWEST_ROWS, Fusion, bind_tree, fuse, has_fusions, of_tree
from jaxops.ops._numerics import widen

# A multiprocessor holds 128 whole rows in its registers.
WIDTH, BLOCK_ROWS = 384, 128
# It draws level with the steps at about 0.62 of one wave, but needs about this much of several.
LEAST_FILL = 0.82
# Of the spec's names for the arrays of `attention`, `up`, `down` and `following`.
_PREFIXES = "", "up_", "down_", "next_"

# A kernel and a bias.
Dense = tuple[jax.Array, jax.Array]


class Output(NamedTuple):
    """A sublayer's last projection, and the LayerNorm of its residual sum."""

    kernel: jax.Array
    bias: jax.Array
    gamma: jax.Array
    beta: jax.Array


def suits(x: jax.Array, inner_width: int, implementation: Implementation) -> bool:
    """Whether this machine has the kernel for a layer that is as wide as `x`."""
    return x.shape[-1] == WIDTH and not inner_width % 64 and has_fusions(x.dtype, implementation)


def dense_after_attention(
    x: jax.Array,
    skip: jax.Array,
    attention: Output,
    up: Dense,
    down: Output,
    following: Dense | None,
    *,
    eps: float,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array | None]:
    """A layer's result, from its attention's `x` and its input `skip`, and `following` of that.

    For arguments that it `suits`.
    """
    operands = x, skip, attention, up, down, following
    results = bind_tree(_fusion_p, *operands, eps=eps, implementation=implementation)
    return results[0], results[1] if following else None


def _apart(
    x: jax.Array,
    skip: jax.Array,
    attention: Output,
    up: Dense,
    down: Output,
    following: Dense | None,
    **options: Any,
) -> list[jax.Array]:
    hidden = dense_skip_layer_norm(x, skip=skip, **attention._asdict(), **options)
    out = dense_skip_layer_norm(hidden, skip=hidden, up=up, **down._asdict(), **options)
    if not following:
        return [out]
    kernel, bias = following
    return [out, jnp.dot(out, kernel) + jax.lax.expand_dims(bias, range(out.ndim - 1))]


def _fused(
    x: jax.Array, skip: jax.Array, *weights: Output | Dense | None, **options: Any
) -> list[jax.Array]:
    named: dict[str, Any] = {
        prefix + name: array
        for prefix, arrays in zip(_PREFIXES, weights, strict=True)
        for name, array in zip(Output._fields, arrays or (None, None), strict=False)
    }
    results = _op(x=x, skip=skip, **named, **options)
    return [results[name] for name in _op.spec.outputs if name in results]


def _definition(*, x: jax.Array, skip: jax.Array, eps: float, **named: Any) -> dict[str, jax.Array]:
    def weights(prefix: str) -> Any:
        return tuple(widen(named[prefix + n]) for n in Output._fields if prefix + n in named)

    attention, up, down, following = map(weights, _PREFIXES)
    layer = Output(*attention), up, Output(*down), following
    results = _apart(widen(x), widen(skip), *layer, eps=eps, implementation="xla")
    return dict(zip(("out", "next_out"), results, strict=False))


_op = Op("dense_after_attention", _definition)
_fusion_p = fuse(
    Fusion(_op, "inference", FEWEST_ROWS, LEAST_FILL, BLOCK_ROWS), of_tree(_apart), of_tree(_fused)
)
