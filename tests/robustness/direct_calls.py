"""Runs ops with their handlers called from here, so that a test decides where buffers lie."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Mapping
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from all_ops import ALL_OPS
from call_frames import Buffer, CallFrame

from jaxops.core import backend, kernel
from jaxops.core.frame import Frame
from jaxops.core.spec import Kernel, Spec


@dataclasses.dataclass(frozen=True)
class Request:
    """A call of a handler, whose buffers have no addresses yet."""

    spec: Spec
    kernel: Kernel
    frame: CallFrame
    operands: Mapping[str, np.ndarray]

    @property
    def outputs(self):
        return [name for name in self.frame.results if name not in self.kernel.scratch]


def bytes_of(buffer):
    return math.prod(buffer.dims) * jnp.dtype(buffer.dtype).itemsize


@contextlib.contextmanager
def served_by(serve):
    """Under `check`, kernels become `serve(request)`, which gives each output's bytes by name."""
    with contextlib.ExitStack() as patches:
        for op in ALL_OPS.values():
            directions = {"forward": op.primitive, "backward": getattr(op, "_backward", None)}
            for direction, primitive in directions.items():
                if primitive:
                    run = functools.partial(_run_kernel, op, direction)
                    patches.enter_context(mock.patch.object(primitive, "impl", run))
        replacement = functools.partial(_call_handler, serve)
        patches.enter_context(mock.patch.object(kernel, "partitioned_call", replacement))
        yield


@contextlib.contextmanager
def eagerly():
    """In this thread, primitives meet values, and all but the kernels runs on the host."""
    with jax.disable_jit(), jax.default_device(jax.devices("cpu")[0]):
        yield


def check(trial):
    with eagerly():
        trial.check("cuda")


def requests_of(trial):
    """What a trial would ask of the handlers. It needs no GPU."""
    requests = []

    def record(request):
        requests.append(request)
        results = request.frame.results
        return {name: np.zeros(bytes_of(results[name]), np.uint8) for name in request.outputs}

    function, arguments = trial.program("cuda")
    with served_by(record), eagerly():
        function(*arguments)
    return requests


def _run_kernel(op, direction, *operands, call):
    frame = Frame(call, [jax.typeof(x) for x in operands])
    needs = getattr(op.spec, direction)
    return kernel.kernel_function((op.spec, direction), needs, op._constants, frame, 1)(*operands)


def _call_handler(serve, target, batch, operands, results, attributes):
    spec, direction = target

    def shown(buffers):
        return {b.name: Buffer(batch.shown_shape(b), jnp.dtype(b.dtype).name) for b in buffers}

    frame = CallFrame(
        backend.extension.handlers()[f"{spec.name}_{direction}"],
        shown(buffer for buffer, _ in operands),
        shown(results),
        attributes | {"batch_dims": len(batch.sizes)},
    )
    arrays = {buffer.name: np.asarray(x) for buffer, x in operands}
    written = serve(Request(spec, getattr(spec, direction), frame, arrays))
    return [
        jnp.asarray(written[result.name].view(jnp.dtype(result.dtype)).reshape(result.shape))
        for result in results
        if result.name in written
    ]
