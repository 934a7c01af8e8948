"""An op shaped like attention, whose "CUDA" handlers are NumPy and run on the CPU.

It takes the kernels' whole path through XLA's partitioner, so four host devices can check the
numbers that four GPUs would give. Its handlers know only what custom_call.py promises.
"""

import math
import types
from unittest import mock

import jax
import numpy as np
import yaml
from jax.interpreters import mlir
from python_handler import handler

from jaxops.core import backend
from jaxops.core.op import OPS, Op
from jaxops.core.spec import Spec

SPEC = Spec.parse(
    yaml.safe_load("""
    name: toy
    summary: Scales each head by its own weights.
    batch: [B, H]
    inputs:
      x: {shape: [B, S, H, D], dtype: float32}
      table: {shape: [2*span, H, D], dtype: float32}
      gain: {shape: [D], dtype: float32}
      mask: {shape: [B, S], dtype: int32}
      offset: {shape: [], dtype: int32}
    outputs:
      out: {shape: [B, S, H, D], dtype: float32}
    attributes:
      span: {type: int, doc: Half of the table's rows.}
    backward:
      gradients: [x, table, gain]
      saves: [out]
    tolerances: {float32: 1.0e-5}
    cases:
      - {dims: {B: 4, S: 5, H: 2, D: 3}, arguments: {span: 2}}
    """)
)


def oracle(x, table, gain, mask, offset, span):
    x, table, gain = (np.asarray(array, np.float64) for array in (x, table, gain))
    return (x + 1) * table.sum(0) * gain * (mask + offset + 1)[:, :, None, None]


def _definition(x, table, gain, mask, offset, span):
    scale = (mask + offset + 1).astype(x.dtype)[:, :, None, None]
    return {"out": (x + 1) * (table.sum(0) * gain[None])[None, None] * scale}


def _first_copies(buffers, attributes):
    """Views of each buffer's first copy, which broadcast to `[groups, rows, B, S, H, D]`."""
    groups, rows = attributes["group_dims"], attributes["row_dims"]
    *mapped, batch, heads, length, width = buffers["x"][0]
    data = (math.prod(mapped[:groups]), math.prod(mapped[groups:]), batch, length)
    own_shapes = {
        "table": (1, 1, -1, heads, width),
        "gain": (1, 1, 1, 1, width),
        "offset": (1,) * 5,
    }
    views = {}
    for name, (dims, memory) in buffers.items():
        tensor = name.removeprefix("d_")
        if tensor in ("x", "out"):
            views[name] = memory.reshape(*data, heads, width)
        elif tensor == "mask":
            views[name] = memory[: math.prod(data)].reshape(*data, 1, 1)
        else:
            # A weight that all groups share has copies there, and any of them will do.
            count = data[0] if dims[:groups] == tuple(mapped[:groups]) else 1
            own = dims[groups + rows + 1 :] if tensor == "table" else dims[groups + rows + 2 :]
            views[name] = memory[: count * math.prod(own)].reshape(count, *own_shapes[tensor])
    return types.SimpleNamespace(**views)


def _forward(buffers, attributes):
    b = _first_copies(buffers, attributes)
    b.out[:] = (b.x + 1) * b.table.sum(3, keepdims=True) * b.gain * (b.mask + b.offset + 1)


def _backward(buffers, attributes):
    for name in attributes["result_names"].split():
        buffers[name][1][:] = 0
    b = _first_copies(buffers, attributes)
    scaled, table = b.d_out * (b.mask + b.offset + 1), b.table.sum(3, keepdims=True)
    if "d_x" in buffers:
        b.d_x[:] = scaled * table * b.gain
    if "d_table" in buffers:
        b.d_table[:] = (scaled * (b.x + 1) * b.gain).sum((1, 2, 3), keepdims=True)
    if "d_gain" in buffers:
        b.d_gain[:] = (b.d_out * b.out / b.gain).sum((1, 2, 3, 4), keepdims=True)


def _make():
    # On CUDA the op is only ever compiled, and NumPy could not read its buffers.
    handlers = dict.fromkeys(["toy_forward", "toy_backward"], handler(lambda *_: None))
    register_lowering = mlir.register_lowering

    def register_for_cpu_too(primitive, rule, platform=None):
        for name in ("cuda", "cpu") if platform == "cuda" else (platform,):
            register_lowering(primitive, rule, platform=name)

    with (
        mock.patch.object(Spec, "load", return_value=SPEC),
        mock.patch.object(
            backend,
            "extension",
            types.SimpleNamespace(handlers=lambda: handlers, load_kernels=handlers["toy_forward"]),
        ),
        mock.patch.object(mlir, "register_lowering", register_for_cpu_too),
        mock.patch.dict(OPS),
    ):
        op = Op("toy", _definition)
    for target, function in zip(op.targets, (_forward, _backward), strict=True):
        jax.ffi.register_ffi_target(target, handler(function), platform="cpu")
    return op


_op = _make()
EXPORT_CHECKS = tuple(map(jax.export.DisabledSafetyCheck.custom_call, _op.targets))


def toy(x, table, gain, mask, offset, span, implementation):
    inputs = {"x": x, "table": table, "gain": gain, "mask": mask, "offset": offset}
    return _op(**inputs, span=span, implementation=implementation or "cuda")["out"]
