"""A projection and its GELU, as one kernel where that is a gain and as two anywhere else.

One kernel never writes the product, which derivatives need, and runs on Hopper alone. Tracing
cannot tell whether either matters. So a primitive stands for both forms: every transformation turns
it into the two kernels, and it becomes the one only if it is compiled as it is, for this machine.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxops.core import backend
from jaxops.core.call import Implementation
from jaxops.core.kernel import automatic_devices
from jaxops.core.op import OPS, Op
from jaxops.ops._numerics import widen
from jaxops.ops.bias_gelu import bias_gelu

# With fewer, TMA spends longer on filling a tile with zeros than a second kernel would take.
_FEWEST_ROWS = 128


def dense_gelu(
    x: jax.Array, kernel: jax.Array, bias: jax.Array, *, implementation: Implementation = None
) -> jax.Array:
    """`bias_gelu(x @ kernel, bias)`. The one kernel does not round the product."""
    is_half = x.dtype == kernel.dtype and x.dtype in (jnp.float16, jnp.bfloat16)
    if implementation == "xla" or not is_half or any(size % 8 for size in kernel.shape):
        return _apart(x, kernel, bias, implementation=implementation)
    return _either_p.bind(x, kernel, bias, implementation=implementation)


def _apart(
    x: jax.Array, kernel: jax.Array, bias: jax.Array, *, implementation: Implementation
) -> jax.Array:
    return bias_gelu(jnp.dot(x, kernel), bias, implementation=implementation)


def _definition(*, x: jax.Array, kernel: jax.Array, bias: jax.Array) -> dict[str, jax.Array]:
    return {"out": bias_gelu(widen(x) @ widen(kernel), widen(bias), implementation="xla")}


_op = Op("dense_gelu", _definition)
del OPS["dense_gelu"]  # It is no part of what `describe` lists, or of any export.


def _fused(
    x: jax.Array, kernel: jax.Array, bias: jax.Array, *, implementation: Implementation
) -> jax.Array:
    return _op(x=x, kernel=kernel, bias=bias, implementation=implementation)["out"]


def _is_on_hopper() -> bool:
    if not backend.nvidia_gpu() or backend.machine_obstacle() or 90 not in backend.extension.cubins:
        return False
    return all(device.compute_capability == "9.0" for device in jax.local_devices())


def _should_fuse(ctx: mlir.LoweringRuleContext) -> bool:
    # An export may be run on another card.
    if ctx.module_context.lowering_parameters.for_export or not _is_on_hopper():
        return False
    devices, rows = automatic_devices(ctx), math.prod(cast(Any, ctx.avals_in[0]).shape[:-1])
    can_shard = devices == 1 or jax.config.values.get("jax_use_shardy_partitioner", True)
    return can_shard and rows >= _FEWEST_ROWS * devices


def _lower_for_cuda(ctx: mlir.LoweringRuleContext, *values: Any, **options: Any) -> Any:
    form = _fused if _should_fuse(ctx) else _apart
    return mlir.lower_fun(form, multiple_results=False)(ctx, *values, **options)


def _result_type(*types: Any, **options: Any) -> Any:
    return jax.make_jaxpr(partial(_apart, **options))(*types).out_avals[0]


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **options: Any) -> Any:
    active = {index: t for index, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def of_active(values: dict[int, jax.Array]) -> jax.Array:
        return _apart(*(values.get(index, x) for index, x in enumerate(primals)), **options)

    return jax.jvp(of_active, [{index: primals[index] for index in active}], [active])


def _batch(operands: Sequence[jax.Array], axes: Sequence[int | None], **options: Any) -> Any:
    return jax.vmap(partial(_apart, **options), tuple(axes))(*operands), 0


_either_p = Primitive("jaxops_dense_gelu_or_apart")
_either_p.def_impl(partial(xla.apply_primitive, _either_p))
_either_p.def_abstract_eval(_result_type)
ad.primitive_jvps[_either_p] = _jvp
batching.primitive_batchers[_either_p] = _batch
mlir.register_lowering(_either_p, mlir.lower_fun(_apart, multiple_results=False))
mlir.register_lowering(_either_p, _lower_for_cuda, platform="cuda")
