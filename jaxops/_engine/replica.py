"""One device's copy of the weights, and the programs that run batches on it."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._engine import inputs
from jaxops._engine.inputs import Inputs
from jaxops._engine.ladder import Size
from jaxops._engine.queue import Part
from jaxops._engine.transfers import Launch, PinnedLaunch, Program, received
from jaxops._layers import stack
from jaxops._layers.pretrained import Pretrained
from jaxops.core import backend

# Up to this many tokens, launching a narrow model takes about as long as running it.
_SMALL_BATCH = 4096

Devices = Sequence[Any] | None
Function = Callable[[Any, Inputs], jax.Array]


def read_devices(devices: Devices, *, is_spread: bool = False) -> list[Any]:
    """By default all local ones, or `[None]` for weights that are spread over several already."""
    if devices is None:
        return [None] if is_spread else jax.local_devices()
    listed = list(devices) if isinstance(devices, Iterable) else []
    if not listed or not all(isinstance(device, jax.Device) for device in listed):
        raise ValueError(
            f"devices must list some of jax.local_devices(), or be None, but got {devices!r}."
        )
    return listed


def platform_of(devices: list[Any]) -> str:
    return getattr(devices[0], "platform", None) or jax.default_backend()


def is_sharded(weights: Any) -> bool:
    return any(len(leaf.devices()) > 1 for leaf in jax.tree.leaves(weights))


def stack_obstacle(model: Any) -> str | None:
    """Why a model's layers would not run as one call in a small batch, if they would not."""
    if not isinstance(model, Pretrained):
        raise TypeError(f"model must be one of jaxops.models, but got {type(model).__name__}.")
    if model.settings.precision:
        return "it computes in FP8"
    if model.settings.sequence_axis or is_sharded(model):
        return "it is spread over several devices"
    with stack.allowed() as verdicts:
        jax.eval_shape(lambda model: model._frozen()._encoder(np.zeros((1, 1), np.int32)), model)
    return verdicts[0] if verdicts else "the kernels lack its kind of attention"


class Replica:
    """The device gets the weights when it first has work. None leaves them where they lie."""

    def __init__(self, weights: Any, device: Any) -> None:
        self.device, self._source = device, weights
        self._is_pinned = device in backend.nvidia_gpus() and not backend.machine_obstacle()
        self._programs: dict[tuple[Function, Size], Program] = {}

    def launch(self, function: Function, size: Size, parts: Sequence[Part]) -> Launch:
        write = functools.partial(inputs.write, size=size, parts=parts)
        start = PinnedLaunch if self._is_pinned else Launch
        return start(self._program(function, size), inputs.shape_of(size), write, self.device)

    def compile(self, function: Function, size: Size) -> None:
        """Without running a batch."""
        program: Any = self._program(function, size)
        program.func.lower(*program.args, np.zeros(inputs.shape_of(size), np.int32)).compile()

    def _program(self, function: Function, size: Size) -> Program:
        program = self._programs.get((function, size))
        return program or self._programs.setdefault((function, size), self._bind(function, size))

    def _bind(self, function: Function, size: Size) -> Program:
        """The weights are flattened only once, since that takes as long as a small batch."""
        is_pinned, is_small = self._is_pinned, self._is_pinned and size.tokens <= _SMALL_BATCH
        arrays, rebuild = self._stacked if is_small else self._flat
        may_stack = self.device is not None and self.device.platform == jax.default_backend()

        def run_batch(arrays: list[jax.Array], joined: jax.Array) -> jax.Array:
            joined = received(joined) if is_pinned else joined
            with stack.allowed(may_stack):
                return function(rebuild(arrays), inputs.read(joined, size))

        # With few rows, cuBLAS is quicker.
        options = {"xla_gpu_enable_triton_gemm": False} if is_small else None
        return functools.partial(jax.jit(run_batch, compiler_options=options), arrays)

    @functools.cached_property
    def _flat(self) -> tuple[list[jax.Array], Callable[[list[jax.Array]], Any]]:
        leaves, structure = jax.tree.flatten(self._source)
        return jax.device_put(leaves, self.device), functools.partial(jax.tree.unflatten, structure)

    @functools.cached_property
    def _stacked(self) -> tuple[list[jax.Array], Callable[[list[jax.Array]], Any]]:
        """A call spends time on each array, so a small batch gets vectors of one kind as one."""
        leaves, unflatten = self._flat
        groups = collections.defaultdict(list)
        for index, leaf in enumerate(leaves):
            groups[(leaf.shape, leaf.dtype) if leaf.ndim == 1 else index].append(index)

        def rebuild(arrays: list[jax.Array]) -> Any:
            found: dict[int, jax.Array] = {}
            for group, array in zip(groups.values(), arrays, strict=True):
                found.update(zip(group, jnp.unstack(array) if group[1:] else [array], strict=True))
            return unflatten([found[index] for index in sorted(found)])

        members = ([leaves[index] for index in group] for group in groups.values())
        return [jnp.stack(group) if group[1:] else group[0] for group in members], rebuild
