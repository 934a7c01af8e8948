"""A small batch's way to a GPU and back.

JAX hands each transfer to other threads, and waking those takes longer than one text's kernels.
Here the program reads its inputs from the host's memory, and the caller fetches its result itself.
"""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.core import backend


class _Mailbox(NamedTuple):
    stream: int
    inbox: np.ndarray
    inbox_on_gpu: jax.Array


# By device and shape. There are as many as have been in use at once.
_idle: dict[tuple[Any, ...], list[_Mailbox]] = collections.defaultdict(list)


def serves(device: Any) -> bool:
    return device in backend.nvidia_gpus() and not backend.machine_obstacle()


def received(inputs: jax.Array) -> jax.Array:
    """A copy in the GPU's memory, or every layer would read the mask from the host's."""
    # XLA would remove a plain copy. No input is negative.
    return jax.lax.optimization_barrier(jnp.abs(inputs))


class Posted:
    """Starts `program(inputs)`, which must take them through `received`."""

    _mailbox: _Mailbox | None = None

    def __init__(self, program: Callable[[Any], jax.Array], inputs: np.ndarray, gpu: Any) -> None:
        self._idle = _idle[gpu, inputs.shape]
        try:
            mailbox = self._idle.pop()
        except IndexError:
            mailbox = _open(gpu, inputs.shape)
        self._mailbox, self._stream = mailbox, mailbox.stream
        mailbox.inbox[...] = inputs
        self._output: Any = program(mailbox.inbox_on_gpu)

    def result(self, leading: int | None = None) -> np.ndarray:
        output = self._output
        # Zeros, so that the pages are mapped while the GPU is still at work.
        result = np.empty((leading, *output.shape[2:]) if leading else output.shape, output.dtype)
        result.view(np.uint8).fill(0)
        exported = output.__dlpack__(stream=self._stream)
        if output.is_ready():  # As it is if the program failed, which DLPack does not report.
            output.block_until_ready()
        backend.extension.fetch(result.view(np.uint8), exported, self._stream)
        return result

    def __del__(self) -> None:
        if self._mailbox:
            self._idle.append(self._mailbox)


def _open(gpu: Any, shape: tuple[int, ...]) -> _Mailbox:
    stream, on_host, on_gpu = backend.extension.open_mailbox(gpu.local_hardware_id, shape)
    return _Mailbox(stream, np.from_dlpack(on_host), jax.dlpack.from_dlpack(on_gpu))
