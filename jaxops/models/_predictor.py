"""Runs a model over many texts of mixed length, in a few fixed shapes."""

import math
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from flax import nnx

from jaxops._checkpoint.warning import warn
from jaxops._engine.engine import Engine
from jaxops._engine.ladder import FEW_TOKENS, Ladder, Size
from jaxops._engine.progress import progress_bar
from jaxops._engine.queue import Computation
from jaxops._engine.replica import Devices, platform_of, read_devices
from jaxops._engine.token_lists import IdLists, Texts, TokenLists
from jaxops._layers import stack
from jaxops._layers.encoder import EncoderModel
from jaxops._layers.pretrained import Pretrained
from jaxops._layers.projections import is_sharded
from jaxops._layers.settings import Precision
from jaxops.core import forks
from jaxops.core.arguments import is_count
from jaxops.models import _user_module
from jaxops.models._predictor_inputs import read_texts

_TOKENS_PER_TEXT = 4
# The default shapes, for modules that need rows.
_SMALL_SHAPES = [(1, 32), (1, 64), (1, 128), (1, 256), (1, 512), (8, 128), (2, 512)]
_LARGE_SHAPES = [(1, 128), (2, 512), (8, 512), (16, 512), (32, 512)]


class Predictor:
    """Packs tokenised texts into batches, runs a model on them, and unpacks the results.

        predictor = Predictor(model)
        logits = np.stack(predictor([[1, 2977, 2], [1, 325, 26480, 260, 2]]))

    A text gives what it gives alone, up to rounding. Each size of batch compiles when it is first
    needed. Many threads may call at once, and those that have to wait share the next batch.

    Args:
        model: any of `jaxops.models`. The predictor keeps its `for_inference()` copy, so later
            changes to the model do not reach it. It may also be a module of your own around one.
            That is called with ids and a mask, and `token_type_ids` if it takes them, and returns
            `[rows, ...]` or `[rows, tokens, ...]`. Its rows hold one text each, unless it takes
            `max_texts`: then they are packed, and the first form is `[rows, max_texts, ...]`.
        shapes: the `(rows, length)` that a batch may have. The greatest length is the limit for a
            text, by default 512. Our own models take a shape's tokens as one long row.
        too_long: for a text that is longer than every shape: "error", or "truncate" to keep its
            beginning and its last token, the separator.
        progress: whether calls show a progress bar on standard error.
        devices: those that each get a copy of the model, by default all local ones. A model that
            is sharded stays as it is.
        precision: as in `for_inference`.
    """

    def __init__(
        self,
        model: nnx.Module,
        shapes: Iterable[tuple[int, int]] | None = None,
        *,
        too_long: Literal["error", "truncate"] = "error",
        progress: bool = False,
        devices: Devices = None,
        precision: Precision = None,
    ) -> None:
        forks.check()
        encoders = _encoders_in(model)
        configs = [encoder.config for encoder in encoders]
        self._config = min(configs, key=lambda config: config.longest_text or math.inf)
        if too_long not in ("error", "truncate"):
            raise ValueError(
                f'Predictor: too_long must be "error" or "truncate", but got {too_long!r}.'
            )
        self._truncates, self._progress = too_long == "truncate", progress
        is_split = any(encoder.settings.sequence_axis for encoder in encoders)
        devices = read_devices(devices, is_spread=is_split or is_sharded(model))
        # Logits for every word would fill the memory.
        has_large_results = getattr(model, "_scores_every_word", False)
        platform = platform_of(devices)
        usual = _SMALL_SHAPES if has_large_results or platform == "cpu" else _LARGE_SHAPES
        self._shapes = _read_shapes(usual if shapes is None else shapes, self._config.longest_text)
        self._max_length = max(length for _, length in self._shapes)

        frozen: Any = _user_module.frozen_copy(model, precision)
        if is_ours := isinstance(model, Pretrained):
            self._computation = Computation(
                lambda model, inputs: model._apply(inputs.batch), frozen._is_per_text
            )
        else:
            self._computation = _user_module.computation_of(frozen, self._max_length)
        takes_types = _user_module.takes(frozen, "token_type_ids")
        self._loses_types = not takes_types and any(config.token_types for config in configs)

        # Ring attention scores all pairs in a row, and so may a user's module.
        is_flat, is_packed = is_ours and not is_split, _user_module.takes(frozen, "max_texts")
        if is_flat and shapes is None:
            most = FEW_TOKENS if has_large_results else None
            ladder = Ladder.flat(platform, self._max_length, _TOKENS_PER_TEXT, most)
        else:
            rows = (
                [(1, rows * length) for rows, length in self._shapes] if is_flat else self._shapes
            )
            sizes = (
                Size.packed(*shape, _TOKENS_PER_TEXT) if is_ours or is_packed else Size(*shape, 1)
                for shape in rows
            )
            ladder = Ladder(sizes, platform)
        self._is_flat = is_flat
        self._engine = Engine(frozen, ladder, devices, stack.read if is_flat else None)

    def warmup(self) -> None:
        """Compiles every size of batch for every device, so that no later call waits for that."""
        self._engine.warmup([self._computation])

    def __call__(
        self,
        texts: IdLists,
        token_type_ids: IdLists | None = None,
        *,
        attention_mask: IdLists | None = None,
    ) -> list[np.ndarray]:
        """Returns one NumPy array for each text, in input order. For a text of T tokens:

            a sequence classifier       [labels]            logits
            a token classifier          [T, labels]         logits
            a masked LM                 [T, vocab_size]     logits
            question answering          [T, 2]              start and end logits
            an encoder                  [T, hidden_size]    last hidden state

        All texts are checked before the first one runs.

        Args:
            texts: a list of ids for each text, with its special tokens and without padding.
            token_type_ids: lists of the same lengths, by default of zeros. As in the model, they
                have no effect if `type_vocab_size` is 0.
            attention_mask: for texts that are padded, lists of the same lengths with 0 on the
                padding, which is then taken out. Results have no rows for it.
        """
        ids, types = read_texts(self._config, texts, token_type_ids, attention_mask)
        if self._loses_types and types and types.tokens.any():
            raise ValueError(
                "Predictor: token types were given, but the module's __call__ has no parameter "
                "named token_type_ids. Add one, and pass it on to the encoder."
            )
        if ids.tokens.size > self._max_length and ids.lengths.max() > self._max_length:
            if not self._truncates:
                raise self._too_long_error(ids.lengths)
            ids = ids.truncated(self._max_length)
            types = types and types.truncated(self._max_length)

        if not ids.lengths.size:
            return []
        if self._is_flat:
            results, is_finite = self._run(ids, types)
        else:  # Texts of like length share rows, or a long one would pad the short ones round it.
            order = np.argsort(-ids.lengths, kind="stable")
            found, is_finite = self._run(ids.taken(order), types and types.taken(order))
            places = order.argsort()
            results, is_finite = [found[place] for place in places], is_finite[places]
        if np.count_nonzero(is_finite) < is_finite.size:
            warn(
                f"Predictor: the results of texts {np.flatnonzero(~is_finite).tolist()} are not "
                "finite. If float16 has overflowed, use bfloat16.",
                RuntimeWarning,
            )
        return results

    def _run(self, ids: TokenLists, types: TokenLists | None) -> tuple[list[Any], np.ndarray]:
        with progress_bar(ids.lengths.size, is_shown=self._progress) as count:
            values, is_finite, *_ = self._engine.run(
                self._computation, Texts(ids, types), on_progress=count
            )
        return list(values) if self._computation.is_per_text else ids.split(values), is_finite

    def _too_long_error(self, lengths: np.ndarray) -> ValueError:
        limit = self._max_length
        index = (lengths > limit).argmax()
        if limit == self._config.longest_text:
            cause, fix = f"the model has {limit} positions", "Split the text"
        else:
            longer = 1, min(-(-int(lengths.max()) // 64) * 64, self._config.longest_text or 2**31)
            shapes = [*self._shapes, longer]
            cause, fix = f"the longest shape holds {limit}", f"Pass shapes={shapes}"
        return ValueError(
            f"Predictor: texts[{index}] has {lengths[index]} tokens, but {cause}. "
            f'{fix}, or pass too_long="truncate".'
        )


def _encoders_in(module: Any) -> list[EncoderModel[Any]]:
    modules = nnx.iter_modules(module) if isinstance(module, nnx.Module) else ()
    encoders = [node for _, node in modules if isinstance(node, EncoderModel)]
    if not encoders or not callable(module):
        raise TypeError(
            "Predictor: model must be one of jaxops.models, or an nnx.Module that holds one, "
            f"but got {type(module).__name__}."
        )
    return encoders


def _read_shapes(shapes: Any, longest_text: int | None) -> list[tuple[int, int]]:
    """With no row longer than the model's table of positions."""
    pairs = list(shapes) if isinstance(shapes, Iterable) else []
    if not pairs or not all(np.shape(pair) == (2,) and all(map(is_count, pair)) for pair in pairs):
        raise ValueError(
            "Predictor: shapes must be a list of (rows, length) pairs of positive integers, "
            f"such as [(1, 128), (32, 512)], but got {shapes!r}."
        )
    return [(int(rows), int(min(length, longest_text or length))) for rows, length in pairs]
