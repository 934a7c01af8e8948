"""An FFI call that XLA can split along its batch dims.

XLA's batch partitioner slices the leading dims of *every* buffer alike. So each buffer is shown to
it with all batch dims in front, and one that lacks a batch dim is given as many copies along it as
there can be shards, which is one on a single device. Layouts undo the rearrangement: in memory the
array keeps its own order, with the copies outermost. A handler reads and writes the first copy,
and zeroes a result's others.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import sdy, stablehlo
from jax.interpreters import mlir

from jaxops.core.frame import Labels


@dataclass(frozen=True)
class Buffer:
    """An operand or result of a handler, as it lies in memory."""

    name: str
    shape: tuple[Any, ...]
    dtype: Any
    labels: Labels


@dataclass(frozen=True)
class Batch:
    """The sizes of a call's batch dims, and the most shards that each may be cut into."""

    sizes: tuple[Any, ...]
    shards: tuple[int, ...]

    @property
    def is_split(self) -> bool:
        return math.prod(self.shards) > 1

    def missing(self, buffer: Buffer) -> list[int]:
        return [dim for dim in range(len(self.sizes)) if dim not in buffer.labels]

    def stored_shape(self, buffer: Buffer) -> tuple[Any, ...]:
        return (*(self.shards[dim] for dim in self.missing(buffer)), *buffer.shape)

    def shown_axes(self, buffer: Buffer) -> list[int]:
        """The permutation from the stored shape to the one that XLA sees."""
        labels = [*self.missing(buffer), *buffer.labels]
        whole = [axis for axis, label in enumerate(labels) if label is None]
        return [*map(labels.index, range(len(self.sizes))), *whole]

    def shown_shape(self, buffer: Buffer) -> tuple[Any, ...]:
        return tuple(self.stored_shape(buffer)[axis] for axis in self.shown_axes(buffer))

    def stored_axes(self, buffer: Buffer) -> list[int]:
        shown = self.shown_axes(buffer)
        return sorted(range(len(shown)), key=shown.__getitem__)


def partitioned_call(
    target: str,
    batch: Batch,
    operands: Sequence[tuple[Buffer, jax.Array]],
    results: Sequence[Buffer],
    attributes: Mapping[str, Any],
) -> list[jax.Array]:
    """Calls a handler. A result that lacks a batch dim is summed over that dim's shards."""
    # The partitioner takes an operand with only batch dims for replicated, and where operands
    # disagree it follows the first. Handlers find buffers by name, in any order.
    operands = sorted(operands, key=lambda operand: None not in operand[0].labels)
    shown = [
        jnp.broadcast_to(x, batch.stored_shape(buffer)).transpose(batch.shown_axes(buffer))
        for buffer, x in operands
    ]
    outputs = _custom_call_p.bind(
        *shown,
        target=target,
        batch=batch,
        operands=tuple(buffer for buffer, _ in operands),
        results=tuple(results),
        attributes=tuple(attributes.items()),
    )
    return [
        x.transpose(batch.stored_axes(buffer)).sum(range(len(batch.missing(buffer))), x.dtype)
        for buffer, x in zip(results, outputs, strict=True)
    ]


def _result_types(
    first: ShapedArray, *_: ShapedArray, batch: Batch, results: tuple[Buffer, ...], **__: Any
) -> list[ShapedArray]:
    whole = first.sharding.update(spec=jax.P())
    return [
        first.update(
            shape=batch.shown_shape(r), dtype=jnp.dtype(r.dtype), weak_type=False, sharding=whole
        )
        for r in results
    ]


def _lower(
    ctx: mlir.LoweringRuleContext,
    *values: mlir.ir.Value,
    target: str,
    batch: Batch,
    operands: tuple[Buffer, ...],
    results: tuple[Buffer, ...],
    attributes: tuple[tuple[str, Any], ...],
) -> Any:
    # With no batch dims the partitioner replicates, which is right even if a program exported for
    # one device is later called on many.
    split_dims = len(batch.sizes) if batch.is_split else 0
    extra = {"mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(split_dims)})}
    if batch.is_split:
        values = tuple(_cut_evenly(value, batch.shards) for value in values)
        extra["sdy.sharding_rule"] = mlir.ir.Attribute.parse(
            _sharding_rule(batch, operands, results)
        )
    lowering = jax.ffi.ffi_lowering(
        target,
        operand_layouts=[batch.stored_axes(buffer)[::-1] for buffer in operands],
        result_layouts=[batch.stored_axes(buffer)[::-1] for buffer in results],
        extra_attributes=extra,
    )
    return lowering(
        ctx,
        *values,
        operand_names=" ".join(buffer.name for buffer in operands),
        result_names=" ".join(buffer.name for buffer in results),
        batch_dims=len(batch.sizes),
        **dict(attributes),
    )


def _cut_evenly(value: mlir.ir.Value, shards: Sequence[int]) -> mlir.ir.Value:
    """Lets the compiler cut each leading dim only between its `shards` equal blocks.

    The partitioner follows the operands' shardings, and XLA may spread 6 rows over 4 devices by
    padding them. A shard would then get padding for its weights, or add it to their gradients.
    """
    shown = mlir.ir.RankedTensorType(value.type)
    sizes, cuts = [], []
    for size, count in itertools.zip_longest(shown.shape, shards, fillvalue=1):
        sizes += [count, size // count]
        cuts += ["{?}" if count > 1 else "{}", "{}"]
    blocks = stablehlo.reshape(mlir.ir.RankedTensorType.get(sizes, shown.element_type), value)
    # An empty mesh stands for whichever the compiler finds, which `jax.NamedSharding` cannot say.
    sharding = mlir.ir.Attribute.parse(f"#sdy.sharding<mesh<[]>, [{', '.join(cuts)}]>")
    return stablehlo.reshape(shown, sdy.sharding_constraint(blocks, sharding))


def _sharding_rule(batch: Batch, operands: Sequence[Buffer], results: Sequence[Buffer]) -> str:
    """A Shardy rule in which buffers share one factor a batch dim, the size of its shard count."""
    factors: dict[str, int] = {}

    def new_factor(size: int) -> str:
        index = len(factors)
        name = chr(ord("i") + index) if index < 18 else f"z_{index - 17}"
        factors[name] = size
        return name

    shared = [new_factor(count) if count > 1 else "" for count in batch.shards]

    def dim_factors(axis: int, size: int) -> str:
        if axis >= len(shared) or not shared[axis]:
            return new_factor(size)
        rest = size // batch.shards[axis]
        return shared[axis] + (new_factor(rest) if rest > 1 else "")

    def listed(buffers: Sequence[Buffer]) -> str:
        shapes = map(batch.shown_shape, buffers)
        return ", ".join(
            f"[{', '.join(dim_factors(*dim) for dim in enumerate(shape))}]" for shape in shapes
        )

    mapping = f"({listed(operands)})->({listed(results)})"
    sizes = ", ".join(f"{name}={size}" for name, size in factors.items())
    return f"#sdy.op_sharding_rule<{mapping} {{{sizes}}}, custom>"


_custom_call_p = Primitive("jaxops_custom_call")
_custom_call_p.multiple_results = True
_custom_call_p.def_abstract_eval(_result_types)
mlir.register_lowering(_custom_call_p, _lower)
