"""One device's copy of the weights, and the programs that run batches on it."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._engine import inputs
from jaxops._engine.ladder import Size
from jaxops._engine.queue import Computation, Part
from jaxops._engine.replay import Replays, taken_up
from jaxops._engine.transfers import Launch, PinnedBuffer, PinnedLaunch, Program, received, sent
from jaxops._layers.stack import Stack
from jaxops.core import backend
from jaxops.ops._layer_stack import MOST_TOKENS

# Up to this many tokens, launching a narrow model takes about as long as running it.
_SMALL_BATCH = 4096
# There cuBLAS is quicker.
_FOR_FEW_ROWS = {"xla_gpu_enable_triton_gemm": False}

Devices = Sequence[Any] | None
ReadStack = Callable[[Any], Stack | None] | None
# Some of the weights' arrays, and what makes the weights from them.
_Flat = tuple[list[jax.Array], Callable[[list[jax.Array]], Any]]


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


class Replica:
    """The device gets the weights when it first has work. None leaves them where they lie."""

    def __init__(self, weights: Any, device: Any, read_stack: ReadStack) -> None:
        self.device, self._source, self._read_stack = device, weights, read_stack
        self._is_pinned = device in backend.nvidia_gpus() and not backend.machine_obstacle()
        self._programs: dict[tuple[Computation, Size], Program] = {}

    def launch(self, computation: Computation, size: Size, parts: Sequence[Part]) -> Launch:
        write = functools.partial(inputs.write, size=size, parts=parts)
        start = PinnedLaunch if self._is_pinned else Launch
        return start(self._program(computation, size), inputs.shape_of(size), write, self.device)

    def compile(self, computation: Computation, size: Size) -> None:
        """For a CPU, without running a batch."""
        program: Any = self._program(computation, size)
        program.func.lower(*program.args, np.zeros(inputs.shape_of(size), np.int32)).compile()

    def _program(self, computation: Computation, size: Size) -> Program:
        key = computation, size
        return self._programs.get(key) or self._programs.setdefault(key, self._bind(*key))

    def _bind(self, computation: Computation, size: Size) -> Program:
        """The weights are flattened only once, since that takes as long as a small batch."""

        def run(weights: Any, joined: jax.Array, encoded: jax.Array | None = None) -> jax.Array:
            more: dict[str, Any] = {"limits_keys": computation.limits_keys, "encoded": encoded}
            return computation.function(weights, inputs.read(joined, size)._replace(**more))

        def run_pinned(weights: Any, joined: Any, mailbox: Any, replayed: Any = None) -> jax.Array:
            encoded = None if replayed is None else taken_up(replayed)
            return sent(run(weights, received(joined), encoded), mailbox)

        if not self._is_pinned:
            return _jitted(run, self._flat)
        # Reading the stack compiles, so the sizes that no model replays are ruled out first.
        is_tiny = size.rows == 1 and size.tokens <= max(MOST_TOKENS.values())
        if is_tiny and self._stack and size.tokens <= self._stack.most_tokens:
            replays = Replays(self._stack, size, self.device, limits_keys=computation.limits_keys)
            return _after_replay(replays, run_pinned, self._flat)
        if size.tokens <= _SMALL_BATCH:
            program = _jitted(run_pinned, self._joined, _FOR_FEW_ROWS)
        else:
            program = _jitted(run_pinned, self._flat)
        return lambda buffer: program(*buffer.on_gpu())

    @functools.cached_property
    def _stack(self) -> Stack | None:
        leaves, unflatten = self._flat
        return self._read_stack(unflatten(leaves)) if self._read_stack else None

    @functools.cached_property
    def _flat(self) -> _Flat:
        leaves, structure = jax.tree.flatten(self._source)
        return jax.device_put(leaves, self.device), functools.partial(jax.tree.unflatten, structure)

    @functools.cached_property
    def _joined(self) -> _Flat:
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


def _jitted(run: Callable[..., jax.Array], weights: _Flat, options: Any = None) -> Any:
    arrays, rebuild = weights

    def run_batch(arrays: list[jax.Array], *arguments: Any) -> jax.Array:
        return run(rebuild(arrays), *arguments)

    return functools.partial(jax.jit(run_batch, compiler_options=options), arrays)


def _after_replay(replays: Replays, run: Callable[..., jax.Array], weights: _Flat) -> Program:
    program = None

    def launch(buffer: PinnedBuffer) -> jax.Array:
        nonlocal program
        replayed = replays.launch(buffer)
        arguments = *buffer.on_gpu(), replayed
        program = program or _jitted(run, _read_by(run, weights, arguments), _FOR_FEW_ROWS)
        return program(*arguments)

    return launch


def _read_by(run: Callable[..., jax.Array], weights: _Flat, arguments: Sequence[Any]) -> _Flat:
    """Only the arrays that `run` reads, since a call spends time on each."""
    arrays, rebuild = weights
    jaxpr = jax.make_jaxpr(lambda arrays: run(rebuild(arrays), *arguments))(arrays).jaxpr
    read = {id(operand) for step in jaxpr.eqns for operand in step.invars}
    indices = [index for index, variable in enumerate(jaxpr.invars) if id(variable) in read]

    def with_the_rest(traced: list[jax.Array]) -> Any:
        found = dict(zip(indices, traced, strict=True))
        return rebuild([found.get(index, array) for index, array in enumerate(arrays)])

    return [arrays[index] for index in indices], with_the_rest
