"""The CUDA lowering: from a primitive's operands to its handler's buffers, and back."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from jaxops.core.alignment import without_explicit_axes
from jaxops.core.call import Slot
from jaxops.core.custom_call import Batch, Buffer, partitioned_call
from jaxops.core.frame import Frame
from jaxops.core.spec import Kernel

# Computes on the host the tables that a spec lists under `constants`.
Constants = Callable[[Mapping[str, Any]], Mapping[str, np.ndarray]]


def kernel_function(
    target: str, kernel: Kernel, constants: Constants | None, frame: Frame, devices: int
) -> Callable[..., list[jax.Array]]:
    """A function from the operands of `frame` to its results, through the handler `target`."""
    call, scope = frame.call, frame.scope
    batch = Batch(tuple(frame.batch_shape), _most_shards(frame, devices))
    inputs = [
        Buffer(repr(slot), t.shape, t.dtype, labels)
        for (slot, t), labels in zip(frame.types.items(), frame.operand_labels, strict=True)
    ]

    tables = constants(scope) if constants else {}
    for name, tensor in kernel.constants.items():
        shape = tables[name].shape
        scope.update(zip(map(str, tensor.shape), shape, strict=True))
        inputs.append(Buffer(name, shape, tensor.dtypes[0](scope), (None,) * len(shape)))

    written_as = {
        slot: slot._replace(tensor=kernel.gradients.get(slot.tensor, slot.tensor))
        for slot in call.results
    }
    outputs = {slot: _result_buffer(frame, kernel, batch, slot) for slot in written_as.values()}
    scope["rows"] = math.prod(frame.batch_shape[call.group_dims :])
    scratch = [
        Buffer(name, frame.shape(tensor), tensor.dtypes[0](scope), frame.labels(tensor, None))
        for name, tensor in kernel.scratch.items()
        if tensor.when(scope)
    ]
    attributes = dict(_numbers(call.options.attributes))
    attributes |= {"group_dims": call.group_dims, "row_dims": call.row_dims}

    def run(*operands: jax.Array) -> list[jax.Array]:
        arrays = [*operands, *(jnp.asarray(tables[name]) for name in kernel.constants)]
        buffers = [*outputs.values(), *scratch]
        results = partitioned_call(
            target, batch, list(zip(inputs, arrays, strict=True)), buffers, attributes
        )
        written = dict(zip(outputs, results, strict=False))
        return [written[written_as[s]].astype(frame.result_type(s).dtype) for s in call.results]

    return without_explicit_axes(run, frame)


def automatic_devices(ctx: mlir.LoweringRuleContext) -> int:
    """How many devices the compiler may still split an op over, inside any `shard_map`."""
    context: Any = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):
        return math.prod(
            n for axis, n in context.mesh.shape.items() if axis not in context.manual_axes
        )
    return context.num_devices


def _numbers(attributes: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The attributes that a handler can read. A pair is `NAME_0` and `NAME_1`."""
    for name, value in attributes.items():
        if isinstance(value, tuple):
            yield from ((f"{name}_{index}", side) for index, side in enumerate(value))
        elif isinstance(value, int | float):
            yield name, np.float32(value) if isinstance(value, float) else value


def _result_buffer(frame: Frame, kernel: Kernel, batch: Batch, slot: Slot) -> Buffer:
    result = frame.result_type(slot)
    # A sum over the batch stays in float32 until all of it has been added, every shard's too.
    is_partial = frame.call.is_weight(slot) and (
        batch.is_split or slot.tensor in kernel.accumulates
    )
    dtype = "float32" if is_partial else result.dtype
    return Buffer(repr(slot), result.shape, dtype, frame.labels(frame.call.tensor(slot), slot.part))


def _most_shards(frame: Frame, devices: int) -> tuple[int, ...]:
    """Explicit axes say how they split each batch dim. Auto axes might all split any one."""
    if any(jax.export.is_symbolic_dim(size) for t in frame.types.values() for size in t.shape):
        return (1,) * len(frame.batch_shape)
    axis_sizes = frame.mesh.shape
    auto_devices = max(1, devices // math.prod(axis_sizes[a] for a in frame.mesh.explicit_axes))
    return tuple(
        math.gcd(
            size, auto_devices * math.prod(axis_sizes[a] for a in frame.batch_axes.get(dim, ()))
        )
        for dim, size in enumerate(frame.batch_shape)
    )
