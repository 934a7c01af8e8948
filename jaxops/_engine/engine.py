"""From tokenised texts to their results, on every device and for many threads."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from flax import nnx

from jaxops._engine.ladder import FEW_TOKENS, Batch, Planner, Shape, with_longer_rows
from jaxops._engine.replica import Launch, launcher
from jaxops._engine.token_lists import Texts
from jaxops._engine.transfers import Queued
from jaxops.models._program import Program, encoders_in, skips_other_texts
from jaxops.models._serving.sharing import Sharing
from jaxops.models._serving.trimming import Trimmer

T = TypeVar("T")
Devices = Sequence[Any] | None

# Each device has this many batches queued while the host unpacks one and builds the next.
_BATCHES_AHEAD = 2
# A CPU reads the weights in the time that it takes for about this many tokens.
_CPU_LAUNCH_TOKENS = 32


class Results(NamedTuple):
    """For each text: a row of an array if the program pools, and otherwise an array of its own."""

    values: np.ndarray
    is_finite: np.ndarray


@dataclasses.dataclass
class _Chunk:
    texts: Texts
    results: Results | None = None
    done: int = 0


class Runner:
    """`module` is a frozen copy. `shapes` run from the fewest tokens to the most.

    `may_resize` is for default shapes and our own models, which restart positions at a text.
    """

    def __init__(
        self,
        module: nnx.Module,
        program: Program,
        shapes: list[Shape],
        devices: Devices,
        *,
        may_resize: bool,
    ) -> None:
        self._module, self._program = module, program
        self._devices = _read_devices(devices, module)
        launch_tokens = _CPU_LAUNCH_TOKENS if jax.default_backend() == "cpu" else FEW_TOKENS
        joins_rows = may_resize and skips_other_texts(module, self._devices)
        longer = with_longer_rows(shapes) if joins_rows else {}
        self._planner = Planner(shapes, program.texts_in_row, launch_tokens, longer)
        self._trimmer: Trimmer | None = None
        if may_resize and all(d and d.platform == "cpu" for d in self._devices):
            self._trimmer = Trimmer(program.texts_in_row, encoders_in(module)[0].config.hidden_size)
        self._launchers: dict[tuple[int, bool], Launch] = {}
        self._copies: dict[int, nnx.Module] = {}
        self._compiled: set[Shape] = set()
        self._capacity = shapes[-1].tokens
        self._share = Sharing(self._run_together, len(self._devices), self._capacity)

    def warmup(self) -> None:
        def on(device: int) -> None:
            for shape in (*self._planner.shapes, *self._planner.longer_rows.values()):
                self._launch(_alone_in(shape, [0], 0), device).result()

        self._trimmer = None  # Its shapes would compile later.
        on(0)  # First, so that the others find its GEMMs tuned.
        with ThreadPoolExecutor() as pool:
            list(pool.map(on, range(1, len(self._devices))))

    def run(self, texts: Texts, count: Callable[[int], Any] = int) -> Results:
        """`count` is told how many more texts are done."""
        if (tokens := int(texts.ids.lengths.sum())) > self._capacity:
            return next(self.stream([texts], count))
        results = self._share(texts, tokens)
        count(texts.ids.lengths.size)
        return results

    def stream(
        self, chunks: Iterable[Texts], count: Callable[[int], Any] = int
    ) -> Iterator[Results]:
        """Each chunk's results. The devices stay busy from one to the next. None may be empty."""
        return self._stream(chunks, range(len(self._devices)), count, is_whole_call=False)

    def _run_together(self, requests: list[Texts], device: int) -> list[Results]:
        chained = Texts.chained(requests)
        if chained.ids.lengths.size == 1:  # Packing it would take as long as running it.
            return [self._run_alone(chained, 0, device)]
        results = next(self._stream([chained], [device], int, is_whole_call=True))
        if len(requests) == 1:
            return [results]
        edges = itertools.accumulate((texts.ids.lengths.size for texts in requests), initial=0)
        return [
            Results(*(x[start:stop] for x in results)) for start, stop in itertools.pairwise(edges)
        ]

    def _stream(
        self,
        chunks: Iterable[Texts],
        devices: Sequence[int],
        count: Callable[[int], Any],
        *,
        is_whole_call: bool,
    ) -> Iterator[Results]:
        turns = itertools.cycle(devices)
        launched = (
            (chunk, batch, self._launch(_packed(batch, chunk.texts), next(turns)))
            for chunk in map(_Chunk, chunks)
            for batch in self._batches(chunk.texts, is_whole_call=is_whole_call)
        )
        for chunk, batch, output in _running_ahead(launched, _BATCHES_AHEAD * len(devices)):
            results, lengths = self._unpack(chunk, batch, output), chunk.texts.ids.lengths
            chunk.done += batch.texts.size
            count(batch.texts.size)
            if chunk.done < lengths.size:
                continue
            # A text that overflows spoils its neighbours too, so each gets a batch to itself.
            for text in np.flatnonzero(~results.is_finite):
                (alone,) = self._run_alone(chunk.texts, int(text), devices[0]).values
                results.values[text], results.is_finite[text] = alone, _is_finite(alone)
            yield results

    def _batches(self, texts: Texts, *, is_whole_call: bool) -> Iterator[Batch]:
        batches = self._planner.plan(texts.ids.lengths, self._compiled, is_whole_call=is_whole_call)
        return map(trimmer.trimmed, batches) if (trimmer := self._trimmer) else batches

    def _run_alone(self, texts: Texts, text: int, device: int) -> Results:
        ids, types = texts.ids.of(text), 0 if texts.types is None else texts.types.of(text)
        shape = self._planner.smallest_for(ids.size)
        if trimmer := self._trimmer:
            shape = trimmer.for_one(ids.size, shape)
        launched = self._launch(_alone_in(shape, ids, types), device)
        if self._program.pools:
            pooled = launched.result(1)
            return Results(pooled, np.array([_is_finite(pooled)]))
        by_token = launched.result(ids.size)
        is_finite = _is_finite(by_token.reshape(ids.size, -1)[:, 0])
        return Results(np.fromiter([by_token], object, 1), np.array([is_finite]))

    def _launch(self, inputs: np.ndarray, device: int) -> Queued:
        """A device gets its copy of the model when it first has work."""
        shape = Shape(*inputs.shape[1:])
        is_small = shape.tokens <= FEW_TOKENS
        if (device, is_small) not in self._launchers:
            place = self._devices[device]
            if device not in self._copies:
                self._copies[device] = jax.device_put(self._module, place)
            launch = launcher(self._program.run, self._copies[device], place, is_small=is_small)
            self._launchers.setdefault((device, is_small), launch)
        output = self._launchers[device, is_small](inputs)
        self._compiled.add(shape)
        return output

    def _unpack(self, chunk: _Chunk, batch: Batch, output: Queued) -> Results:
        layout, values, size = batch.layout, output.result(), chunk.texts.ids.lengths.size
        if self._program.pools:
            found = values[layout.rows, layout.ranks]
            is_finite = np.isfinite(found).reshape(len(found), -1).all(1)
        else:
            # Copied, so that keeping one text's result does not keep its whole batch.
            spans = zip(layout.rows, layout.starts, layout.starts + layout.lengths, strict=True)
            found = np.fromiter(
                (values[row, start:stop].copy() for row, start, stop in spans), object
            )
            # Past a norm, a vector with any such element is NaN throughout.
            is_finite = _is_finite(values.reshape(*batch.shape, -1)[..., 0])
            is_finite = is_finite or [_is_finite(x) for x in found]
        if chunk.results is None:
            chunk.results = Results(
                np.empty((size, *found.shape[1:]), found.dtype), np.empty(size, bool)
            )
        chunk.results.values[batch.texts], chunk.results.is_finite[batch.texts] = found, is_finite
        return chunk.results


def _packed(batch: Batch, texts: Texts) -> np.ndarray:
    # One array is one transfer, and one signature with or without token types.
    inputs = np.zeros((3, *batch.shape), np.int32)
    inputs[0] = batch.layout.fill(batch.shape, texts.ids[batch.texts].joined())
    inputs[1] = batch.layout.mask(batch.shape)
    if texts.types is not None:
        inputs[2] = batch.layout.fill(batch.shape, texts.types[batch.texts].joined())
    return inputs


def _alone_in(shape: Shape, ids: Any, types: Any) -> np.ndarray:
    inputs, text = np.zeros((3, *shape), np.int32), slice(len(ids))
    inputs[0, 0, text], inputs[1, 0, text], inputs[2, 0, text] = ids, 1, types
    return inputs


def _is_finite(values: np.ndarray) -> Any:
    return np.count_nonzero(np.isfinite(values)) == values.size


def _read_devices(devices: Devices, module: nnx.Module) -> list[Any]:
    """None among them stands for wherever a model that spans several devices already lies."""
    is_spread = any(len(leaf.devices()) > 1 for leaf in jax.tree.leaves(module))
    nodes = (node for _, node in nnx.iter_modules(module) if hasattr(node, "settings"))
    is_split = any(getattr(node.settings, "sequence_axis", None) for node in nodes)
    if devices is None:
        return [None] if is_spread or is_split else jax.local_devices()
    listed = list(devices) if isinstance(devices, Iterable) else []
    if not listed or not all(isinstance(device, jax.Device) for device in listed):
        raise ValueError(
            f"devices must list some of jax.local_devices(), or be None, but got {devices!r}."
        )
    return listed


def _running_ahead(items: Iterable[T], count: int) -> Iterator[T]:
    """Yields each item only once the next `count` have been made."""
    queue: collections.deque[T] = collections.deque()
    for item in items:
        queue.append(item)
        if len(queue) > count:
            yield queue.popleft()
    yield from queue
