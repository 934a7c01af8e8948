"""Several steps as one kernel where that is a gain, and apart anywhere else.

A fused kernel runs on Hopper alone and has no derivatives, and tracing cannot tell where a program
will run or how it will be transformed. So a primitive stands for both forms: every transformation
turns it into the steps, and it becomes the kernel only if it is compiled as it is, for this GPU.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxops.core import backend
from jaxops.core.alignment import vary_alike
from jaxops.core.call import Implementation
from jaxops.core.kernel import automatic_devices
from jaxops.core.op import Op

# With fewer, TMA spends longer on filling a tile with zeros than a second kernel would take.
FEWEST_ROWS = 128
# A kernel needs whole weights. On a mesh, more than this many may be split to share the work.
MOST_WEIGHTS_ON_A_MESH = 2**24
# What `is_on_hopper` asks, for messages.
HOPPER = "an H100 or H200 and a build for it"

# Takes the operands and then options by name, and gives a list of results.
Steps = Callable[..., Sequence[jax.Array]]


class Fusion(NamedTuple):
    """`op` stands in for several steps, if each device has `fewest_rows` rows of operand 0.

    A kernel with a `least_fill` gives each multiprocessor `block_rows` rows in each wave, whether
    or not there are so many. The rows must then take up that share of its waves.
    """

    op: Op
    purpose: str
    fewest_rows: int
    least_fill: float = 0
    block_rows: int = 64

    def gains_at(self, rows: float) -> bool:
        if rows < self.fewest_rows or not self.least_fill:
            return rows >= self.fewest_rows
        waves = rows / (self.block_rows * multiprocessors())
        return waves >= self.least_fill * math.ceil(waves)


FUSIONS: list[Fusion] = []


def stand_in(name: str, steps: Steps) -> Primitive:
    """A primitive that becomes `steps` when it is compiled, differentiated or mapped."""

    def result_types(*types: Any, **options: Any) -> Any:
        return jax.make_jaxpr(partial(steps, **options))(*types).out_avals

    def jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **options: Any) -> Any:
        return sparse_jvp(partial(steps, **options), primals, tangents)

    def batch(operands: Sequence[jax.Array], axes: Sequence[int | None], **options: Any) -> Any:
        results = jax.vmap(partial(steps, **options), tuple(axes))(*operands)
        return results, [0] * len(results)

    primitive = Primitive(f"jaxops_{name}")
    primitive.multiple_results = True
    primitive.def_impl(partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(result_types)
    ad.primitive_jvps[primitive] = jvp
    batching.primitive_batchers[primitive] = batch
    mlir.register_lowering(primitive, mlir.lower_fun(steps))
    return primitive


def fuse(fusion: Fusion, steps: Steps, kernel: Steps) -> Primitive:
    """A `stand_in` for `steps`, which compiles to `kernel` wherever the fusion applies."""

    def lower(ctx: mlir.LoweringRuleContext, *values: Any, **options: Any) -> Any:
        form = kernel if _can_fuse(ctx, fusion) else steps
        return mlir.lower_fun(form)(ctx, *values, **options)

    FUSIONS.append(fusion)
    primitive = stand_in(f"{fusion.op.spec.name}_for_{fusion.purpose}_or_apart", steps)
    # With a rule for each platform, jax before 0.12 would give one's steps to the others too.
    mlir.register_lowering(primitive, lower)
    return primitive


def bind_tree(primitive: Primitive, *arrays: Any, **options: Any) -> list[jax.Array]:
    """Binds a stand-in whose steps are `of_tree`. The first leaf has the rows."""
    operands, structure = jax.tree.flatten(arrays)
    return list(primitive.bind(*vary_alike(operands), structure=structure, **options))


def of_tree(steps: Steps) -> Steps:
    """For steps that take pytrees, in which an absent array is None."""

    def of_leaves(*operands: jax.Array, structure: Any, **options: Any) -> Sequence[jax.Array]:
        return steps(*jax.tree.unflatten(structure, operands), **options)

    return of_leaves


def sparse_jvp(
    function: Callable[..., Any], primals: Sequence[jax.Array], tangents: Sequence[Any]
) -> Any:
    """`jax.jvp`, where a tangent may be a symbolic zero."""
    active = {index: t for index, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def of_active(values: dict[int, jax.Array]) -> Any:
        return function(*(values.get(index, x) for index, x in enumerate(primals)))

    return jax.jvp(of_active, [{index: primals[index] for index in active}], [active])


def may_fuse(x: jax.Array, kernel: jax.Array, implementation: Implementation) -> bool:
    """Whether this machine has kernels for a GEMM of these."""
    is_aligned = not (kernel.shape[0] % 8 or kernel.shape[-1] % 8)
    return x.dtype == kernel.dtype and is_aligned and has_fusions(x.dtype, implementation)


def has_fusions(dtype: jnp.dtype, implementation: Implementation) -> bool:
    return implementation != "xla" and dtype in (jnp.float16, jnp.bfloat16) and is_on_hopper()


def multiprocessors() -> int:
    return int(jax.local_devices()[0].core_count)


def is_on_hopper() -> bool:
    if (
        not backend.nvidia_gpus()
        or backend.machine_obstacle()
        or 90 not in backend.extension.cubins
    ):
        return False
    return all(device.compute_capability == "9.0" for device in jax.local_devices())


def _can_fuse(ctx: mlir.LoweringRuleContext, fusion: Fusion) -> bool:
    module = ctx.module_context
    # An export may be run on another card.
    if tuple(module.platforms) != ("cuda",) or module.lowering_parameters.for_export:
        return False
    x, *others = cast(Any, ctx.avals_in)
    devices, rows = automatic_devices(ctx), math.prod(x.shape[:-1])
    weights = sum(each.size for each in others if each.shape[: x.ndim - 1] != x.shape[:-1])
    has_shardy = jax.config.values.get("jax_use_shardy_partitioner", True)
    can_shard = devices == 1 or (has_shardy and weights <= MOST_WEIGHTS_ON_A_MESH)
    return can_shard and fusion.gains_at(rows / devices)
