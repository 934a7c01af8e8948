"""The one way from texts to the devices and back, on which every text class is built."""

import inspect
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxops._checkpoint.source import Source
from jaxops._checkpoint.warning import warn
from jaxops._engine.engine import Engine
from jaxops._engine.inputs import Inputs
from jaxops._engine.ladder import Ladder
from jaxops._engine.progress import progress_bar
from jaxops._engine.queue import Computation, Results
from jaxops._engine.replica import Devices, platform_of, read_devices
from jaxops._engine.token_lists import Texts
from jaxops._layers import stack
from jaxops._layers.projections import is_sharded
from jaxops._layers.settings import Precision
from jaxops.core import forks
from jaxops.core.arguments import is_count
from jaxops.core.call import Implementation
from jaxops.models import AutoModelForSequenceClassification
from jaxops.text import _chunks, _loading
from jaxops.text._inputs import NOT_FINITE, CutWarning, TextError
from jaxops.text.pipeline import Pipeline, saved_length
from jaxops.text.request import Outcome, Request
from jaxops.text.tokenizer import Side, Tokenizer

__all__ = ["NOT_FINITE", "CutWarning", "Outcome", "Task", "TextError"]

# What to use in place of each attribute that other libraries let their users set.
_KEYWORDS = {
    **{name: f"the constructor's {name}=" for name in ("max_length", "dtype", "precision")},
    "max_seq_length": "the constructor's max_length=",
    "device": "the constructor's devices=",
    "truncate_dim": "encode's truncate_dim=",
    "default_prompt_name": "encode's prompt_name=",
}


def _run_pipeline(pipeline: Pipeline, inputs: Inputs) -> jax.Array:
    return pipeline.run(inputs.batch, inputs.prompt_lengths)


class Task:
    """Loads a checkpoint and its tokenizer.

    Args:
        name: a repository on the Hugging Face Hub, a folder, or one of `jaxops.models` that was
            loaded from either. Such a model is copied, so later changes to it have no effect.
        dtype: what the model computes in. By default a 16-bit type on a GPU and float32 elsewhere,
            or that of a model in memory.
        precision: "fp8" for GEMMs in 8 bits, as in `for_inference`.
        max_length: the most tokens that the model sees at once, by default the checkpoint's.
        too_long: what to do past that: by default what suits the job, or "truncate" or "error".
        devices: those that each get a copy of the model, by default all local ones.
        max_batch_tokens: the size of the largest batch, unless `max_length` needs a larger one.
        progress: whether calls show a progress bar on standard error.
        implementation: "cuda", "xla", or None for the kernels wherever they can run.
        revision: this and the rest are as in `from_pretrained`.

    Attributes:
        max_length: as given, or as found.
        metrics, history: the held-out scores, and each epoch's, in a result of `jaxops.train`.
    """

    metrics: dict[str, float]
    history: list[dict[str, float]]
    # What `jaxops.train` made, in float32 on the host. It is saved in place of the rounded copy.
    _trained: Pipeline | None = None

    # A batch has a place for one text for this many tokens, since each place costs a result.
    _tokens_per_text: Any = 4
    # The `Auto` class for a causal LM that has no modules, if the task uses that head.
    _bare_causal_class: Any = None
    # What the devices run, if not the whole pipeline as it is.
    _computation: Any = None

    def __init__(
        self,
        name: str | os.PathLike[str] | nnx.Module,
        *,
        dtype: DTypeLike | None = None,
        precision: Precision = None,
        max_length: int | None = None,
        too_long: Literal["truncate", "error"] | None = None,
        devices: Devices = None,
        max_batch_tokens: int | None = None,
        progress: bool = False,
        implementation: Implementation = None,
        revision: str | None = None,
        subfolder: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        local_files_only: bool = False,
    ) -> None:
        forks.check()
        if too_long not in (None, "truncate", "error"):
            raise ValueError(f'too_long must be None, "truncate" or "error", but got {too_long!r}.')
        if max_batch_tokens is not None and not is_count(max_batch_tokens):
            raise ValueError(f"max_batch_tokens must be positive, but got {max_batch_tokens!r}.")
        self._too_long, self._progress, self._most_tokens = too_long, progress, max_batch_tokens
        hub = {"token": token, "cache_dir": cache_dir, "local_files_only": local_files_only}
        options = _loading.Options(dtype, precision, implementation)
        if isinstance(name, nnx.Module):
            if any((revision, subfolder, *hub.values())):
                raise ValueError("A model in memory takes no revision, subfolder or Hub options.")
            is_spread = _loading.is_split(name) or is_sharded(name)
            self._devices = read_devices(devices, is_spread=is_spread)
            model = _loading.adopt(name, type(self), options)
        else:
            self._devices = read_devices(devices)
            source = Source(name, revision, subfolder, **hub)
            model = _loading.load(source, type(self), options, self._devices[0])
        self._pipeline = self._read_pipeline(model)
        self._tokenizer = self._read_tokenizer()
        self._max_length = self._read_max_length(max_length)
        self._start()

    @property
    def model(self) -> Any:
        """The frozen model that calls run, with its weights in `dtype`."""
        return self._pipeline.model

    @property
    def dtype(self) -> np.dtype:
        return self.model.dtype

    @property
    def max_length(self) -> int:
        return self._max_length

    @property
    def origin(self) -> tuple[str | None, str | None]:
        """The folder or the repository that the model came from, and the commit."""
        return self.model._encoder._text_files.origin

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    @property
    def engine(self) -> Engine:
        return self._engine

    def length_for(self, **options: Any) -> int:
        """The `max_length` of a call with these options."""
        return self._max_length

    def warmup(self) -> None:
        """Compiles every size of batch for every device, so that no later call waits for that."""
        self._engine.warmup([self._computation])

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the weights in their `dtype`, with the tokenizer, any modules and `max_length`."""
        (self._trained or self._pipeline).save(folder, max_length=self._max_length)

    def prepare(
        self,
        items: Sequence[Any],
        *,
        truncate: bool | None = None,
        side: Side | None = None,
        **options: Any,
    ) -> Request:
        """Tokenises one or more items. `truncate=False` makes a long one a `TextError`."""
        request = self._encode(items, side, **options)
        request.computation = request.computation or self._computation
        may_be_long = self._too_long != "error" if truncate is None else truncate
        if not may_be_long and request.is_long.any():
            cause = f"is longer than max_length, which is {self.length_for(**options)} tokens."
            raise TextError(int(request.is_long.argmax()), cause)
        return request

    def submit(self, request: Request, **options: Any) -> Future[Results]:
        """The `options` are `Engine.submit`'s. Give the result to `request.finish`."""
        return self._engine.submit(request.computation, request.texts, **options)

    def run(self, items: Sequence[Any], *, progress: bool | None = None, **options: Any) -> Outcome:
        """Both steps, for any number of items. It reports what was cut or not finite."""
        spans = _chunks.cut(items, self._repeats(**options), is_awaited=self._engine.is_idle)
        is_shown = self._progress if progress is None else progress
        if len(spans) == 1 and not is_shown:
            request = self.prepare(items, **options)
            return request.finish(self._engine.run(request.computation, request.texts))
        answers = self._allocate(len(items), **options)
        outcome = Outcome(answers, *(np.empty(len(items), x) for x in (bool, bool, np.int64)))
        is_in_place = getattr(answers, "shape", ())[1:] == (self._pipeline.width,)
        futures: set[Future[Results]] = set()

        def prepare(span: slice) -> Request:
            try:
                return self.prepare(items[span], **options)
            except TextError as error:
                raise TextError(span.start + error.index, error.cause) from None

        def start(span: slice, request: Request) -> tuple[slice, Request, Future[Results]]:
            future = self.submit(
                request,
                out=answers[span] if is_in_place else None,
                on_progress=count if request.items is None else int,
                job=spans,
                continues=span.start > 0,
            )
            futures.add(future)
            return span, request, future

        with progress_bar(len(items), is_shown=is_shown) as count:
            try:
                started = map(start, spans, _chunks.in_threads(prepare, spans))
                for span, request, future in _chunks.ahead(started, _chunks.WAITING):
                    for whole, part in zip(outcome, request.finish(future.result()), strict=True):
                        whole[span] = part
                    futures.remove(future)
                    count(0 if request.items is None else span.stop - span.start)
            finally:
                for future in futures:
                    future.cancel()
        return outcome

    def _answer(self, items: Sequence[Any], **options: Any) -> Any:
        """`run`, with a warning for texts that were cut and an error for one that is not finite."""
        answers, is_finite, is_cut, _ = self.run(items, **options)
        if np.count_nonzero(is_finite) < is_finite.size:
            raise TextError(int(is_finite.argmin()), NOT_FINITE)
        if cut := np.count_nonzero(is_cut):
            warn(CutWarning(int(cut), self.length_for(**options)))
        return answers

    @classmethod
    def _auto_class(cls, files: Mapping[str, bytes]) -> Any:
        """The class of model that the task needs, given a checkpoint's text files."""
        return AutoModelForSequenceClassification

    def _read_pipeline(self, model: Any) -> Pipeline:
        """It raises if the model does not suit the task."""
        return Pipeline(model)

    def _read_tokenizer(self) -> Tokenizer:
        files = self.model._encoder._text_files.complete()
        return Tokenizer(files, self.model.config, self._pipeline.chat)

    def _encode(self, items: Sequence[Any], side: Side | None, /) -> Request:
        """The first step. A task's own options follow, as keywords."""
        raise NotImplementedError

    def _tokenize(
        self, items: Sequence[Any], side: Side | None, prompt: str = "", length: int | None = None
    ) -> tuple[Texts, np.ndarray]:
        """Texts or pairs after a prompt, and which of them are cut."""
        tokenizer, max_length = self._tokenizer, length or self._max_length
        texts, is_long = tokenizer.encode(items, max_length, prefix=prompt, side=side)
        if prompt and self._pipeline.excludes_prompt:
            tokens = min(int(tokenizer.pieces([prompt]).lengths[0]), tokenizer.room(max_length, 1))
            lengths = np.full(len(items), tokenizer.special_tokens(1)[0] + tokens)
            texts = texts._replace(prompt_lengths=lengths)
        return texts, is_long

    def _allocate(self, count: int, **options: Any) -> Any:
        """The list or the array for that many answers."""
        return [None] * count

    def _repeats(self, **options: Any) -> int:
        """How often the model sees each item."""
        return 1

    def _usual_length(self) -> int:
        stated = self._pipeline.settings and self._pipeline.settings.max_seq_length
        table = self.model.config.max_position_embeddings
        return stated or min(self._tokenizer.max_length or table, table)

    def _read_max_length(self, given: int | None) -> int:
        longest = self.model.config.longest_text or 2**20
        least = sum(self._tokenizer.special_tokens(2)) + 2
        # A length that was saved holds even past the model's usual limits.
        saved = saved_length(self.model._encoder._text_files.contents)
        usual = saved if saved and saved == self._tokenizer.max_length else self._usual_length()
        length = min(usual, longest) if given is None else given
        if not is_count(length) or not least <= length <= longest:
            raise ValueError(
                f"max_length must be from {least} to {longest} for this model, but is {length!r}."
            )
        return int(length)

    def _longest_text(self) -> int:
        return self._max_length

    def _start(self) -> None:
        platform = "cpu" if forks.is_forked() else platform_of(self._devices)
        longest, whole = (
            self._longest_text(),
            Computation(_run_pipeline, self._pipeline.is_per_text),
        )
        ladder = Ladder.flat(platform, longest, self._tokens_per_text, self._most_tokens)
        self._computation = self._computation or whole
        self._engine = Engine(self._pipeline, ladder, self._devices, lambda x: stack.read(x.model))

    def __setattr__(self, name: str, value: Any) -> None:
        is_ours = type(self).__module__.startswith("jaxops.")
        is_read = name.startswith("_") or name in vars(self) or callable(getattr(self, name, None))
        if name in _KEYWORDS or (is_ours and not is_read):
            is_option = name in inspect.signature(Task).parameters
            fix = _KEYWORDS.get(name, f"the constructor's {name}=" if is_option else "a keyword")
            raise AttributeError(
                f"Setting {type(self).__name__}.{name} would do nothing. Use {fix}."
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """Weights go as NumPy arrays, and devices by name."""
        state = {n: x for n, x in vars(self).items() if n not in ("_engine", "_tokenizer")}
        return state | {
            "_pipeline": jax.device_get(self._pipeline),
            "_devices": None
            if self._devices == jax.local_devices()
            else [*map(str, self._devices)],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._tokenizer = self._read_tokenizer()
        if forks.is_forked():  # An error now would leave a pool waiting, so the first call raises.
            self._devices = [None]
        else:
            forks.check()
            local = [*jax.local_devices(), *jax.local_devices(backend="cpu")]
            named = [x for x in dict.fromkeys(local) if str(x) in (state["_devices"] or ())]
            self._devices = named or jax.local_devices()
            self._pipeline = jax.device_put(self._pipeline, self._devices[0])
        self._start()
