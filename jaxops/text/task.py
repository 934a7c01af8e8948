"""The one way from texts to the devices and back, on which every job is built."""

import collections
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, Literal, TypeVar

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxops._checkpoint.adapters import read_config
from jaxops._checkpoint.source import Source
from jaxops._checkpoint.warning import warn
from jaxops._engine.engine import Devices, Results, Runner
from jaxops._engine.ladder import ORDINARY_ROW, default_shapes, read_shapes
from jaxops._engine.progress import progress_bar
from jaxops._engine.token_lists import Texts
from jaxops._layers.settings import Precision
from jaxops.core.arguments import is_count
from jaxops.core.call import Implementation
from jaxops.models._auto import AutoModelForSequenceClassification, _Auto
from jaxops.models._program import frozen_copy, program_of
from jaxops.text._inputs import CutWarning, TextError
from jaxops.text.tokenizer import Tokenizer

T = TypeVar("T")

# In characters. The devices wait for the first chunk, and each ends in a partly filled batch.
_FIRST_CHUNK, _LARGEST_CHUNK = 2**17, 2**21


@dataclasses.dataclass
class Encoded:
    """What the model is to run on for a chunk of items, and how to read its results."""

    texts: Texts
    decode: Callable[[np.ndarray], Any]
    # For each item, whether it is longer than `max_length`.
    is_long: np.ndarray
    # For each of `texts`, its item, if they are not one to one.
    items: np.ndarray | None = None
    # Whether those that are long have lost tokens, for all items or for each.
    is_cut: bool | np.ndarray = True


class Job:
    """Loads a checkpoint and its tokenizer.

    Args:
        name: a repository on the Hugging Face Hub, or a folder.
        dtype: what the model computes in. By default a 16-bit type on a GPU, and float32 elsewhere.
        precision: "fp8" for GEMMs in 8 bits, as in `for_inference`.
        max_length: the most tokens that the model sees at once, by default the checkpoint's.
        too_long: what to do past that: by default what suits the job, or "truncate" or "error".
        devices: those that each get a copy of the model, by default all local ones.
        progress: whether calls show a progress bar on standard error.
        implementation: "cuda", "xla", or None for the kernels wherever they can run.
        revision: this and the rest are as in `from_pretrained`.

    Attributes:
        model: the model as it was loaded. Calls run a frozen copy of it.
        max_length: as given, or as found.
    """

    _auto: ClassVar[type[_Auto]] = AutoModelForSequenceClassification
    # A row holds at most one text for this many tokens, since each costs a result.
    _tokens_per_text: ClassVar[int] = 4

    def __init__(
        self,
        name: str | os.PathLike[str],
        *,
        dtype: DTypeLike | None = None,
        precision: Precision = None,
        max_length: int | None = None,
        too_long: Literal["truncate", "error"] | None = None,
        devices: Devices = None,
        progress: bool = False,
        implementation: Implementation = None,
        revision: str | None = None,
        subfolder: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        local_files_only: bool = False,
    ) -> None:
        if too_long not in (None, "truncate", "error"):
            raise ValueError(f'too_long must be None, "truncate" or "error", but got {too_long!r}.')
        self._too_long, self._progress = too_long, progress
        hub_options = {"token": token, "cache_dir": cache_dir, "local_files_only": local_files_only}
        source = self._locate(Source(name, revision, subfolder, **hub_options))
        if dtype is None and _platform(devices) == "gpu":
            fields = read_config(source)
            dtype = self._auto._class_for(fields)._checkpoint_class.config_class._half_dtype
        self.model = self._auto._trained(source, dtype=dtype, implementation=implementation)
        self._tokenizer = Tokenizer(self.model._encoder._text_files.contents, self.model.config)
        self.max_length = self._read_max_length(max_length)
        module = frozen_copy(self._module(), precision)
        shapes = read_shapes(shapes_for(self.max_length), self.model.config.longest_text)
        program = program_of(module, self.max_length, self._tokens_per_text)
        self._runner = Runner(module, program, shapes, devices, may_resize=True)

    def warmup(self) -> None:
        """Compiles and runs every shape on every device, so that no later call waits for that."""
        self._runner.warmup()

    def _locate(self, source: Source) -> Source:
        """Reads whatever else the job needs, and returns where the model lies."""
        return source

    def _module(self) -> nnx.Module:
        """What runs on the devices. It raises if the model does not suit the job."""
        return self.model

    def _usual_length(self) -> Any:
        table = self.model.config.max_position_embeddings
        return min(self._tokenizer.max_length or table, table)

    def _read_max_length(self, given: int | None) -> int:
        longest = self.model.config.longest_text or 2**20
        least = sum(self._tokenizer.special_tokens(2)) + 2
        length = min(self._usual_length(), longest) if given is None else given
        if not is_count(length) or not least <= length <= longest:
            raise ValueError(
                f"max_length must be from {least} to {longest} for this model, but is {length!r}."
            )
        return int(length)

    def _encode(self, items: Sequence[Any], decode: Callable[[np.ndarray], Any]) -> Encoded:
        """For texts, or for pairs."""
        texts, is_long = self._tokenizer.encode(items, self.max_length)
        return Encoded(texts, decode, is_long)

    def _run(
        self, items: Sequence[T], encode: Callable[[Sequence[T]], Encoded], repeats: int = 1
    ) -> list[Any]:
        """What each chunk of the items decodes to. The model sees each item `repeats` times."""
        spans = list(_chunks(items, repeats))
        encoded: collections.deque[Encoded] = collections.deque()
        cut, decoded = 0, []

        def texts_of(span: slice, chunk: Encoded) -> Texts:
            if self._too_long == "error" and chunk.is_long.any():
                cause = f"is longer than max_length, which is {self.max_length} tokens."
                raise TextError(span.start + int(chunk.is_long.argmax()), cause)
            encoded.append(chunk)
            return chunk.texts

        chunks = map(texts_of, spans, _ahead(lambda span: encode(items[span]), spans))
        stream = self._runner.stream(chunks) if spans[1:] else map(self._runner.run, chunks)
        with progress_bar(len(items), is_shown=self._progress) as count:
            for span, results in zip(spans, stream, strict=True):
                chunk = encoded.popleft()
                _check_finite(results, chunk, span.start)
                decoded.append(chunk.decode(results.values))
                cut += int(np.count_nonzero(chunk.is_long & chunk.is_cut))
                count(span.stop - span.start)
        if cut:
            warn(CutWarning(cut, self.max_length))
        return decoded

    def _run_for_list(self, *arguments: Any) -> list[Any]:
        return list(itertools.chain.from_iterable(self._run(*arguments)))


def _platform(devices: Devices) -> str:
    first = next(iter(devices), None) if isinstance(devices, Sequence) else None
    return getattr(first, "platform", jax.default_backend())


def shapes_for(max_length: int) -> list[tuple[int, int]]:
    shapes = default_shapes()
    tokens, length = max(rows * length for rows, length in shapes), ORDINARY_ROW
    while length < max_length:
        length = min(4 * length, -(-max_length // 64) * 64)
        shapes += [(1, length), (max(1, tokens // length), length)]
    return shapes


def _chunks(items: Sequence[Any], repeats: int) -> Iterator[slice]:
    if len(items) == 1:
        yield slice(0, 1)
        return
    # Even an empty text has its special tokens, which cost as much as a few words.
    sizes = (len(item) if isinstance(item, str) else sum(map(len, item)) for item in items)
    ends = np.cumsum((np.fromiter(sizes, np.int64, len(items)) + 16) * repeats)
    start, size = 0, _FIRST_CHUNK
    while start < len(items):
        before = ends[start - 1] if start else 0
        stop = max(start + 1, int(ends.searchsorted(before + size, "right")))
        yield slice(start, stop)
        start, size = stop, min(2 * size, _LARGEST_CHUNK)


def _ahead(function: Callable[[slice], T], spans: list[slice]) -> Iterator[T]:
    """`map`, which works on the next in another thread while the caller has this one."""
    if len(spans) < 2:
        yield from map(function, spans)
        return
    with ThreadPoolExecutor(1) as pool:
        current = pool.submit(function, spans[0])
        for span in spans[1:]:
            current, done = pool.submit(function, span), current
            yield done.result()
        yield current.result()


def _check_finite(results: Results, chunk: Encoded, first: int) -> None:
    if not results.is_finite.all():
        text = int(results.is_finite.argmin())
        cause = 'gives a result that is not finite. If float16 overflowed, pass dtype="bfloat16".'
        raise TextError(first + int(text if chunk.items is None else chunk.items[text]), cause)
