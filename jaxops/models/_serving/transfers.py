"""A batch's way to a device and back.

JAX hands each transfer to other threads, and waking those takes longer than one text's kernels. So
a GPU reads its inputs from a mailbox in the host's memory, and the caller fetches a small result.
"""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.core import backend

# In bytes. A larger result is copied in the background, while the host does other work.
_LARGEST_FETCH = 2**20


class _Mailbox(NamedTuple):
    stream: int
    inbox: np.ndarray
    inbox_on_gpu: jax.Array


# By device and shape. There are as many as have been in use at once.
_idle: dict[tuple[Any, ...], list[_Mailbox]] = collections.defaultdict(list)


class Queued:
    """A program's output, which JAX brings to the host."""

    def __init__(self, output: jax.Array) -> None:
        self._output: Any = output
        output.copy_to_host_async()

    def result(self, leading: int | None = None) -> np.ndarray:
        """Waits for the whole output, or for `output[0, :leading]` as an array of its own."""
        values = np.asarray(self._output)
        return values[0, :leading].copy() if leading else values


class Posted(Queued):
    """Starts `program(inputs)` on a GPU with mailboxes. It must take them through `received`."""

    _mailbox: _Mailbox | None = None

    def __init__(self, program: Callable[[Any], jax.Array], inputs: np.ndarray, gpu: Any) -> None:
        self._idle = _idle[gpu, inputs.shape]
        try:
            mailbox = self._idle.pop()
        except IndexError:
            mailbox = _open(gpu, inputs.shape)
        self._mailbox, self._stream = mailbox, mailbox.stream
        mailbox.inbox[...] = inputs
        self._output = program(mailbox.inbox_on_gpu)
        self._is_large = self._output.nbytes > _LARGEST_FETCH
        if self._is_large:
            super().__init__(self._output)

    def result(self, leading: int | None = None) -> np.ndarray:
        if self._is_large:
            return super().result(leading)
        output = self._output
        result = np.empty((leading, *output.shape[2:]) if leading else output.shape, output.dtype)
        target = result.view(np.uint8)
        target.fill(0)  # So that its pages are mapped while the GPU is still at work.
        exported = output.__dlpack__(stream=self._stream)
        if output.is_ready():  # As it is if the program failed, which DLPack does not report.
            output.block_until_ready()
        backend.extension.fetch(target, exported, self._stream)
        return result

    def __del__(self) -> None:
        if self._mailbox:
            self._idle.append(self._mailbox)


def has_mailboxes(device: Any) -> bool:
    return device in backend.nvidia_gpus() and not backend.machine_obstacle()


def received(inputs: jax.Array) -> jax.Array:
    """A copy in the GPU's memory, or every layer would read the mask from the host's."""
    # XLA would remove a plain copy. No input is negative.
    return jax.lax.optimization_barrier(jnp.abs(inputs))


def _open(gpu: Any, shape: tuple[int, ...]) -> _Mailbox:
    stream, on_host, on_gpu = backend.extension.open_mailbox(gpu.local_hardware_id, shape)
    return _Mailbox(stream, np.from_dlpack(on_host), jax.dlpack.from_dlpack(on_gpu))
