"""A batch's way to a device and back.

JAX hands each transfer to other threads, and waking those takes longer than one text's kernels. So
a GPU reads its inputs from a mailbox in the host's memory, and the caller fetches a small result.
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

# In bytes. A larger result is copied in the background, while the host does other work.
_LARGEST_FETCH = 2**20


class _Mailbox:
    def __init__(self, gpu: Any, shape: tuple[int, ...], user: object) -> None:
        opened = backend.extension.open_mailbox(gpu.local_hardware_id, shape)
        self.stream, on_host, self._on_gpu = opened
        self._inbox, self._array = np.from_dlpack(on_host), jax.dlpack.from_dlpack(self._on_gpu)
        self.user = weakref.ref(user)

    def post(self, inputs: np.ndarray) -> jax.Array:
        self._inbox[...] = inputs
        if self._array.is_deleted():  # People free memory by deleting all live arrays.
            self._array = jax.dlpack.from_dlpack(self._on_gpu)
        return self._array


# By device and shape. There are as many as have been in use at once.
_mailboxes: dict[tuple[Any, ...], list[_Mailbox]] = collections.defaultdict(list)
_taking = threading.Lock()


def _take_mailbox(gpu: Any, shape: tuple[int, ...], user: object) -> _Mailbox:
    """It is free again once `user` is gone, however that comes about."""
    with _taking:
        mailboxes = _mailboxes[gpu, shape]
        for mailbox in mailboxes:
            if mailbox.user() is None:
                mailbox.user = weakref.ref(user)
                return mailbox
        mailboxes.append(_Mailbox(gpu, shape, user))
        return mailboxes[-1]


class Queued:
    """A program's output, which JAX brings to the host."""

    def __init__(self, output: jax.Array, *, starts_copy: bool = True) -> None:
        self._output: Any = output
        if starts_copy:
            output.copy_to_host_async()

    def result(self, leading: int | None = None) -> np.ndarray:
        """Waits for the whole output, or for `output[0, :leading]` as an array of its own."""
        values = np.asarray(self._output)
        return values[0, :leading].copy() if leading else values


class Posted(Queued):
    """Starts `program(inputs)` on a GPU with kernels. It must take them through `received`."""

    def __init__(self, program: Callable[[Any], jax.Array], inputs: np.ndarray, gpu: Any) -> None:
        mailbox = _take_mailbox(gpu, inputs.shape, self)
        output = program(mailbox.post(inputs))
        self._stream = mailbox.stream
        # DLPack lacks some of the narrowest types.
        self._is_fetched = 0 < output.nbytes <= _LARGEST_FETCH and output.dtype.itemsize > 1
        super().__init__(output, starts_copy=not self._is_fetched)

    def result(self, leading: int | None = None) -> np.ndarray:
        if not self._is_fetched:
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


def received(inputs: jax.Array) -> jax.Array:
    """A copy in the GPU's memory, or every layer would read the mask from the host's."""
    # XLA would remove a plain copy. No input is negative.
    return jax.lax.optimization_barrier(jnp.abs(inputs))
