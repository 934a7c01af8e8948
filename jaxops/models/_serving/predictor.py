"""Runs a model over many texts of mixed length, in a few fixed shapes."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm  # type: ignore[import-untyped]

from jaxops.core.arguments import is_count
from jaxops.models._checkpoint.config import Config
from jaxops.models._checkpoint.warning import warn
from jaxops.models._layers.encoder import EncoderModel
from jaxops.models._layers.heads import MaskedLM, SequenceClassifier, SpanScorer
from jaxops.models._layers.pretrained import Pretrained
from jaxops.models._serving.arguments import read_texts
from jaxops.models._serving.bound import jit_bound
from jaxops.models._serving.packing import Layout
from jaxops.models._serving.token_lists import IdLists, TokenLists

T = TypeVar("T")

_SMALL_SHAPES = ((1, 128), (2, 512))
_LARGE_SHAPES = ((8, 512), (32, 512))

# The device has this many batches queued while the host unpacks one and builds the next.
_BATCHES_AHEAD = 2
# Up to here, the host takes as long to launch a batch as a GPU to run it.
_FEW_TOKENS = 512
# A longer row costs more for each token, so it takes only the texts that need it.
_ORDINARY_ROW = 512


class Shape(NamedTuple):
    rows: int
    length: int

    @property
    def tokens(self) -> int:
        return self.rows * self.length

    @property
    def max_texts(self) -> int:
        """A classifier pools this many texts a row. Few have fewer than four tokens."""
        return -(-self.length // 4)

    def lay_out(self, lengths: np.ndarray) -> Layout:
        return Layout.first_fit(lengths, self.length, self.max_texts)


@dataclasses.dataclass(frozen=True)
class Batch:
    shape: Shape
    texts: np.ndarray
    layout: Layout


class Predictor:
    """Packs tokenised texts into batches, runs a model on them, and unpacks the results.

        predictor = Predictor(model)
        logits = np.stack(predictor([[1, 2977, 2], [1, 325, 26480, 260, 2]]))

    A text gives what it gives alone, up to rounding. Each shape compiles once, whatever the texts.

    Args:
        model: a `DebertaModel` or one of the four heads. The predictor keeps its `for_inference()`
            copy, so later changes to the model do not reach it.
        shapes: the `(rows, length)` that a batch may have. A text goes to the shape with the most
            tokens whose rows can hold it, but to rows of more than 512 only if it needs them. A
            last, partly filled batch goes to the smallest shape that will do.
            By default (1, 128) and (2, 512), and on an accelerator (8, 512) and (32, 512)
            as well, except for a masked LM, whose logits would fill its memory. Rows are
            shortened to the model's table of absolute positions, if it has one.
        too_long: for a text that is longer than every shape: "error", or "truncate" to keep its
            beginning and its last token, the separator.
        progress: whether calls show a progress bar on standard error.
    """

    def __init__(
        self,
        model: Pretrained[Any],
        shapes: Iterable[tuple[int, int]] | None = None,
        *,
        too_long: Literal["error", "truncate"] = "error",
        progress: bool = False,
    ) -> None:
        if not isinstance(model, Pretrained):
            raise TypeError(
                "Predictor: model must be a DebertaModel or one of its four heads, "
                f"but got {type(model).__name__}."
            )
        if too_long not in ("error", "truncate"):
            raise ValueError(
                f'Predictor: too_long must be "error" or "truncate", but got {too_long!r}.'
            )
        self._config = model.config
        shapes = _default_shapes(model) if shapes is None else shapes
        self._shapes = _read_shapes(shapes, model.config)
        self._max_length = max(shape.length for shape in self._shapes)
        self._truncates = too_long == "truncate"
        self._progress = progress
        self._pools = isinstance(model, SequenceClassifier)
        bind = partial(jit_bound, _forward, model.for_inference())
        self._run_small, self._run_large = bind(stacks_vectors=True), bind(stacks_vectors=False)

    def warmup(self) -> None:
        """Compiles and runs every shape, so that no later call waits for the compiler."""
        ids = types = TokenLists.read("warmup", [[0]])
        for shape in self._shapes:
            batch = Batch(shape, np.arange(1), shape.lay_out(ids.lengths))
            self._launch(batch, ids, types).block_until_ready()

    def __call__(
        self,
        texts: IdLists,
        token_type_ids: IdLists | None = None,
        *,
        attention_mask: IdLists | None = None,
    ) -> list[np.ndarray]:
        """Returns one NumPy array for each text, in input order. For a text of T tokens:

            DebertaForSequenceClassification    [labels]            logits
            DebertaForTokenClassification       [T, labels]         logits
            DebertaForMaskedLM                  [T, vocab_size]     logits
            DebertaForQuestionAnswering         [T, 2]              start and end logits
            DebertaModel                        [T, hidden_size]    last hidden state

        All texts are checked before the first one runs.

        Args:
            texts: a list of ids for each text, with its special tokens and without padding.
            token_type_ids: lists of the same lengths, by default of zeros. As in the model, they
                have no effect if `type_vocab_size` is 0.
            attention_mask: for texts that are padded, lists of the same lengths with 0 on the
                padding, which is then taken out. Results have no rows for it.
        """
        ids, types = read_texts(self._config, texts, token_type_ids, attention_mask)
        if (ids.lengths > self._max_length).any():
            if not self._truncates:
                raise self._too_long_error(ids.lengths)
            ids = ids.truncated(self._max_length)
            types = types and types.truncated(self._max_length)

        results = np.empty(ids.lengths.size, object)
        with tqdm(total=results.size, unit="text", disable=not self._progress) as bar:
            spoilt = self._fill(results, _plan(ids.lengths, self._shapes), ids, types, bar.update)
        # A text that overflows spoils its neighbours too, so each gets a batch to itself.
        alone = (_alone(text, ids.lengths[text], self._shapes) for text in spoilt)
        if spoilt := self._fill(results, alone, ids, types, lambda _: None):
            warn(
                f"Predictor: the results of texts {sorted(spoilt)} are not finite. If the model "
                "computes in float16 it has probably overflowed: use bfloat16.",
                RuntimeWarning,
            )
        return results.tolist()

    def _fill(
        self,
        results: np.ndarray,
        batches: Iterable[Batch],
        ids: TokenLists,
        types: TokenLists | None,
        count: Callable[[int], Any],
    ) -> list[int]:
        """Runs the batches, and returns the texts whose results are not finite."""
        launched = ((batch, self._launch(batch, ids, types)) for batch in batches)
        spoilt = []
        for batch, output in _running_ahead(launched, _BATCHES_AHEAD):
            results[batch.texts] = np.fromiter(self._unpack(batch, output), object)
            # Past a norm, a vector with any such element is NaN throughout.
            if not np.isfinite(np.asarray(output)[..., 0]).all():
                spoilt += [int(i) for i in batch.texts if not np.isfinite(results[i]).all()]
            count(batch.texts.size)
        return spoilt

    def _too_long_error(self, lengths: np.ndarray) -> ValueError:
        limit = self._max_length
        index = (lengths > limit).argmax()
        if limit == self._config.longest_text:
            cause, fix = f"the model has {limit} absolute positions", "Split the text"
        else:
            longer = 1, min(-(-int(lengths.max()) // 64) * 64, self._config.longest_text or 2**31)
            shapes = [*map(tuple, self._shapes), longer]
            cause, fix = f"the longest shape holds {limit}", f"Pass shapes={shapes}"
        return ValueError(
            f"Predictor: texts[{index}] has {lengths[index]} tokens, but {cause}. "
            f'{fix}, or pass too_long="truncate".'
        )

    def _launch(self, batch: Batch, ids: TokenLists, types: TokenLists | None) -> jax.Array:
        """Queues the batch and the copy of its output to the host, and waits for neither."""
        # One array is one transfer, and one signature with or without token types.
        inputs = np.zeros((3, *batch.shape), np.int32)
        inputs[0] = batch.layout.fill(batch.shape, ids[batch.texts].joined())
        inputs[1] = batch.layout.mask(batch.shape)
        if types is not None:
            inputs[2] = batch.layout.fill(batch.shape, types[batch.texts].joined())
        output = (self._run_small if batch.shape.tokens <= _FEW_TOKENS else self._run_large)(inputs)
        output.copy_to_host_async()
        return output

    def _unpack(self, batch: Batch, output: jax.Array) -> Iterable[np.ndarray]:
        layout, values = batch.layout, np.asarray(output)
        if self._pools:
            return values[layout.rows, layout.ranks]
        # Copied, so that keeping one text's result does not keep its whole batch.
        spans = zip(layout.rows, layout.starts, layout.starts + layout.lengths, strict=True)
        return (values[row, start:stop].copy() for row, start, stop in spans)


def _forward(model: Any, inputs: jax.Array) -> jax.Array:
    ids, mask, types = inputs
    run = partial(model, ids, mask, types, deterministic=True)
    match model:
        case EncoderModel():
            return run().last_hidden_state
        case SequenceClassifier():
            return run(max_texts=Shape(*ids.shape).max_texts).logits
        case SpanScorer():
            output = run()
            return jnp.stack([output.start_logits, output.end_logits], axis=-1)
        case _:
            return run().logits


def _plan(lengths: np.ndarray, shapes: list[Shape]) -> Iterator[Batch]:
    """Batches that hold every text once. `shapes` run from the fewest tokens to the most."""
    waiting = np.arange(lengths.size)
    if lengths.size == 1:
        # Packing one text would take as long as running it.
        yield _alone(0, lengths[0], shapes)
        return
    for shape in sorted(shapes, key=lambda s: (max(s.length, _ORDINARY_ROW), -s.tokens, s.length)):
        fits = lengths[waiting] <= shape.length
        texts, waiting = waiting[fits], waiting[~fits]
        if not texts.size:
            continue
        for members, layout in shape.lay_out(lengths[texts]).split(shape.rows):
            yield _shrink(Batch(shape, texts[members], layout), shapes)


def _alone(text: int, length: int, shapes: list[Shape]) -> Batch:
    shape, zero = next(s for s in shapes if length <= s.length), np.zeros(1, int)
    return Batch(
        shape, zero + text, Layout(rows=zero, starts=zero, lengths=zero + length, ranks=zero)
    )


def _shrink(batch: Batch, shapes: list[Shape]) -> Batch:
    """The same texts in the smallest shape that holds them all."""
    lengths = batch.layout.lengths
    for shape in shapes:
        if lengths.sum() <= shape.tokens < batch.shape.tokens and lengths.max() <= shape.length:
            layout = shape.lay_out(lengths)
            if layout.row_count <= shape.rows:
                return Batch(shape, batch.texts, layout)
    return batch


def _running_ahead(items: Iterable[T], count: int) -> Iterator[T]:
    """Yields each item only once the next `count` have been made."""
    queue: collections.deque[T] = collections.deque()
    for item in items:
        queue.append(item)
        if len(queue) > count:
            yield queue.popleft()
    yield from queue


def _default_shapes(model: Pretrained[Any]) -> Iterable[tuple[int, int]]:
    if jax.default_backend() == "cpu" or isinstance(model, MaskedLM):
        return _SMALL_SHAPES
    return _SMALL_SHAPES + _LARGE_SHAPES


def _read_shapes(shapes: Any, config: Config) -> list[Shape]:
    """The shapes that the model can run, from the fewest tokens to the most."""

    def is_shape(pair: Any) -> bool:
        return np.shape(pair) == (2,) and all(map(is_count, pair))

    pairs = list(shapes) if isinstance(shapes, Iterable) else []
    if not pairs or not all(map(is_shape, pairs)):
        raise ValueError(
            "Predictor: shapes must be a list of (rows, length) pairs of positive integers, "
            f"such as [(1, 128), (32, 512)], but got {shapes!r}."
        )
    if config.longest_text:
        pairs = [(rows, min(length, config.longest_text)) for rows, length in pairs]
    distinct = {Shape(int(rows), int(length)) for rows, length in pairs}
    return sorted(distinct, key=lambda shape: (shape.tokens, shape.length))
