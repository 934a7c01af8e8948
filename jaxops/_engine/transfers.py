"""A batch's way to a device and back.

JAX hands each transfer to other threads, and waking those takes longer than one text's kernels. So
a GPU reads its inputs from a pinned buffer in the host's memory, and the thread that waits for the
results copies them itself, straight to where they are wanted.
"""

import collections
import threading
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.core import backend

Program = Callable[[Any], jax.Array]
Write = Callable[[np.ndarray], None]

# CUDA copies to pinned memory sooner, by more than it then takes to copy this many bytes on.
_SMALL_RESULT_BYTES = 2**18


class Launch:
    """Starts `program` on an int32 array of that shape, once `write` has filled it."""

    def __init__(self, program: Program, shape: tuple[int, ...], write: Write, device: Any) -> None:
        write(inputs := np.empty(shape, np.int32))
        self.output: Any = program(inputs)

    def copy_to(self, target: np.ndarray) -> None:
        """Waits for the output, and fills the contiguous `target` with its first elements."""
        target.reshape(-1)[:] = np.asarray(self.output).reshape(-1)[: target.size]


class PinnedLaunch(Launch):
    """On a GPU with kernels. The program must take its inputs through `received`."""

    def __init__(self, program: Program, shape: tuple[int, ...], write: Write, device: Any) -> None:
        self._buffer = _take_buffer(device, shape, self)
        write(self._buffer.on_host)
        self.output = program(self._buffer.on_gpu())

    def copy_to(self, target: np.ndarray) -> None:
        if target.itemsize == 1 or not target.size:  # DLPack lacks some of the narrowest types.
            return super().copy_to(target)
        target, stream = target.reshape(-1).view(np.uint8), self._buffer.stream
        target[::4096] = 0  # Maps its pages while the GPU is still at work.
        exported = self.output.__dlpack__(stream=stream)
        if self.output.is_ready():  # As it is if the program failed, which DLPack does not report.
            self.output.block_until_ready()
        if target.size > _SMALL_RESULT_BYTES:
            backend.extension.fetch(target, exported, stream)
        else:
            backend.extension.fetch(pinned := self._buffer.results[: target.size], exported, stream)
            target.data[:] = pinned.data


def received(inputs: jax.Array) -> jax.Array:
    """A copy in the GPU's memory, or the search of the offsets would read the host's."""
    # XLA would remove a plain copy. No input that is read is negative.
    return jax.lax.optimization_barrier(jnp.abs(inputs))


class _PinnedBuffer:
    def __init__(self, gpu: Any, shape: tuple[int, ...], user: object) -> None:
        opened = backend.extension.open_pinned_buffer(gpu.local_hardware_id, shape)
        self.stream, on_host, self._exported = opened
        self.on_host, self._array = np.from_dlpack(on_host), jax.dlpack.from_dlpack(self._exported)
        words = (_SMALL_RESULT_BYTES // 4,)
        _, results, _ = backend.extension.open_pinned_buffer(gpu.local_hardware_id, words)
        self.results, self.user = np.from_dlpack(results).view(np.uint8), weakref.ref(user)

    def on_gpu(self) -> jax.Array:
        if self._array.is_deleted():  # People free memory by deleting all live arrays.
            self._array = jax.dlpack.from_dlpack(self._exported)
        return self._array


# By device and shape. There are as many as have been in use at once.
_buffers: dict[tuple[Any, ...], list[_PinnedBuffer]] = collections.defaultdict(list)
_taking = threading.Lock()


def _take_buffer(gpu: Any, shape: tuple[int, ...], user: object) -> _PinnedBuffer:
    """It is free again once `user` is gone, however that comes about."""
    with _taking:
        buffers = _buffers[gpu, shape]
        for buffer in buffers:
            if buffer.user() is None:
                buffer.user = weakref.ref(user)
                return buffer
        buffers.append(_PinnedBuffer(gpu, shape, user))
        return buffers[-1]
