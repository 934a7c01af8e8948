"""A batch's way to a device and back.

JAX hands each transfer to other threads, and waking those takes longer than one text's kernels. So
a GPU reads its inputs from a pinned buffer in the host's memory, and writes a small result to that
buffer's mailbox. The thread that waits for a large one copies it itself, to where it is wanted.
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

_SEND = backend.register("send")


class Launch:
    """Starts `program` on an int32 array of that shape, once `write` has filled it."""

    def __init__(self, program: Program, shape: tuple[int, ...], write: Write, device: Any) -> None:
        write(inputs := np.empty(shape, np.int32))
        self.output: Any = program(inputs)

    def wait(self) -> None:
        self.output.block_until_ready()

    def copy_to(self, target: np.ndarray) -> None:
        """Waits for the output, and fills the contiguous `target` with its first elements."""
        target.reshape(-1)[:] = np.asarray(self.output).reshape(-1)[: target.size]


class PinnedLaunch(Launch):
    """On a GPU with kernels. The program gets a `PinnedBuffer`, and uses `received` and `sent`."""

    def __init__(self, program: Program, shape: tuple[int, ...], write: Write, device: Any) -> None:
        self._buffer = buffer = _take_buffer(device, shape, self)
        buffer.open()
        write(buffer.on_host)
        self.output = program(buffer)

    def wait(self) -> None:
        super().wait()
        self._buffer.is_open = False

    def copy_to(self, target: np.ndarray) -> None:
        if target.itemsize == 1 or not target.size:  # XLA packs some of the narrowest types.
            self.wait()
            return super().copy_to(target)
        target, slot = target.reshape(-1).view(np.uint8), self._buffer.slot
        target[::4096] = 0  # Maps its pages while the GPU is still at work.
        if _is_sent(self.output.aval):
            while not slot.receive(target):
                super().wait()
        else:
            exported = self.output.__dlpack__(stream=slot.stream())
            if self.output.is_ready():  # As it is if the program failed, which DLPack hides.
                super().wait()
            slot.fetch(target, exported)
        self._buffer.is_open = False


def received(inputs: jax.Array) -> jax.Array:
    """A copy in the GPU's memory, or the search of the offsets would read the host's."""
    # XLA would remove a plain copy. No input that is read is negative.
    return jax.lax.optimization_barrier(jnp.abs(inputs))


def sent(result: jax.Array, mailbox: jax.Array) -> jax.Array:
    """The result, which is also written to the mailbox if it fits."""
    if not _is_sent(result):
        return result
    like = jax.ShapeDtypeStruct(result.shape, result.dtype)
    return jax.ffi.ffi_call(_SEND, like, input_output_aliases={0: 0})(result, mailbox)


def _is_sent(result: Any) -> bool:
    each = result.dtype.itemsize
    return bool(each > 1 and 0 < result.size * each <= backend.extension.mailbox_bytes)


class PinnedBuffer:
    """A batch's inputs and a mailbox. It `is_open` while a program may be using them."""

    def __init__(self, gpu: Any, shape: tuple[int, ...], user: object) -> None:
        self.slot = backend.extension.Slot(gpu.local_hardware_id, shape)
        (on_host, inputs), (_, mailbox) = self.slot.inputs(), self.slot.mailbox()
        self.on_host, self._exported = np.from_dlpack(on_host), (inputs, mailbox)
        self._arrays = [*map(jax.dlpack.from_dlpack, self._exported)]
        self.user, self.is_open = weakref.ref(user), False

    def open(self) -> None:
        # The last user was interrupted, and its result must not be taken for this one's.
        if self.is_open:
            jnp.abs(self.on_gpu()[0]).block_until_ready()  # A GPU runs its programs in order.
        self.is_open = True
        self.slot.empty()

    def on_gpu(self) -> list[jax.Array]:
        """The inputs and the mailbox."""
        inputs, mailbox = self._arrays
        if inputs.is_deleted() or mailbox.is_deleted():  # People delete all live arrays.
            self._arrays = [*map(jax.dlpack.from_dlpack, self._exported)]
        return self._arrays


# By device and shape. There are as many as have been in use at once.
_buffers: dict[tuple[Any, ...], list[PinnedBuffer]] = collections.defaultdict(list)
_taking = threading.Lock()


def _take_buffer(gpu: Any, shape: tuple[int, ...], user: object) -> PinnedBuffer:
    """It is free again once `user` is gone, however that comes about."""
    with _taking:
        buffers = _buffers[gpu, shape]
        for buffer in buffers:
            if buffer.user() is None:
                buffer.user = weakref.ref(user)
                return buffer
        buffers.append(PinnedBuffer(gpu, shape, user))
        return buffers[-1]
