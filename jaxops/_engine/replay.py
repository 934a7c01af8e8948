"""An encoder's kernels for few tokens, started without JAX, whose dispatch takes as long as they.

They read the batch from its pinned buffer. JAX then dispatches the rest of the work, such as
pooling or a head, while they run.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._engine import inputs
from jaxops._engine.ladder import Size
from jaxops._engine.transfers import PinnedBuffer
from jaxops._layers.stack import Stack
from jaxops.core import backend
from jaxops.core.call import flatten
from jaxops.core.spec import Tensor
from jaxops.ops._layer_stack import layer_stack

_TAKE_UP = backend.register("take_up")


class Replays:
    """For one size of batch. A CUDA graph holds addresses, so each pinned buffer has its own."""

    def __init__(self, stack: Stack, size: Size, gpu: Any, *, limits_keys: bool) -> None:
        self._stack, self._size, self._gpu, self._limits_keys = stack, size, gpu, limits_keys
        self._recorded: dict[PinnedBuffer, tuple[Any, jax.Array]] = {}
        self._scratch: dict[str, jax.Array] = {}  # They can share it, since they run in turn.

    def launch(self, buffer: PinnedBuffer) -> jax.Array:
        """Where the last hidden state will be. A program must read it through `taken_up`."""
        replay, hidden = self._recorded.get(buffer) or self._record(buffer)
        replay.launch()
        return hidden

    def _record(self, buffer: PinnedBuffer) -> tuple[Any, jax.Array]:
        ids, type_ids, offsets, prompt_lengths = inputs.split(buffer.on_host, self._size)
        given = {"ids": ids, "type_ids": type_ids, "ends": offsets[:, 1:]}
        given |= {"key_counts": prompt_lengths} if self._limits_keys else {}
        spec, (options, weights) = layer_stack.spec, self._stack
        operands = flatten(given | weights)
        scope = layer_stack.scope(options, operands)

        def allocated(tensors: Mapping[str, Tensor]) -> dict[str, jax.Array]:
            zeros = {
                name: np.zeros(scope.shape(tensor.shape), jnp.dtype(tensor.dtypes[0](scope)))
                for name, tensor in tensors.items()
            }
            return dict(jax.device_put(zeros, self._gpu))

        self._scratch = self._scratch or allocated(spec.forward.scratch)
        results = allocated(spec.outputs) | self._scratch
        names = {"operand_names": " ".join(map(repr, operands)), "result_names": " ".join(results)}
        replay = backend.extension.StackReplay(
            self._gpu.local_hardware_id,
            *jax.block_until_ready([[*operands.values()], [*results.values()]]),
            options.attributes | names | {"batch_dims": 1, "group_dims": 0},
        )
        return self._recorded.setdefault(buffer, (replay, results["out"]))


def taken_up(hidden: jax.Array) -> jax.Array:
    """In a program, what `Replays.launch` returned, once its kernels have ended."""
    return jax.ffi.ffi_call(_TAKE_UP, jax.ShapeDtypeStruct(hidden.shape, hidden.dtype))(hidden)
