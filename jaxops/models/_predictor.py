"""Runs a model over many texts of mixed length, in a few fixed shapes."""

import math
from collections.abc import Iterable
from typing import Literal

import numpy as np
from flax import nnx

from jaxops._checkpoint.warning import warn
from jaxops._engine.engine import Devices, Runner
from jaxops._engine.ladder import default_shapes, read_shapes
from jaxops._engine.progress import progress_bar
from jaxops._engine.token_lists import IdLists, Texts
from jaxops._layers.heads import MaskedLM
from jaxops._layers.pretrained import Pretrained
from jaxops._layers.settings import Precision
from jaxops.models._predictor_inputs import read_texts
from jaxops.models._program import encoders_in, frozen_copy, program_of


class Predictor:
    """Packs tokenised texts into batches, runs a model on them, and unpacks the results.

        predictor = Predictor(model)
        logits = np.stack(predictor([[1, 2977, 2], [1, 325, 26480, 260, 2]]))

    A text gives what it gives alone, up to rounding. A shape compiles when it is first needed.
    Many threads may call at once, and those that have to wait share the next batch.

    Args:
        model: any of `jaxops.models`. The predictor keeps its `for_inference()` copy, so later
            changes to the model do not reach it. It may also be a module of your own around one.
            That is called with ids and a mask, and `token_type_ids` if it takes them, and returns
            `[rows, ...]` or `[rows, tokens, ...]`. Its rows hold one text each, unless it takes
            `max_texts`: then they are packed, and the first form is `[rows, max_texts, ...]`.
        shapes: the `(rows, length)` that a batch may have. A text goes to the shape with the most
            tokens whose rows can hold it, but to rows of more than 512 only if it needs them. By
            default (1, 128), and 2, 8, 16 or 32 rows of 512. On a CPU, and for a masked LM, whose
            logits would fill the memory, one row of 32, 64, ... 512, (8, 128) and (2, 512). Rows
            are shortened to the model's table of absolute positions, if it has one. Only the
            default shapes may have their rows joined, for texts that pack badly, or on a CPU
            give way to closer ones during a long job, unless `warmup` has been called.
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
        configs = [encoder.config for encoder in encoders_in(model)]
        self._config = min(configs, key=lambda config: config.longest_text or math.inf)
        if too_long not in ("error", "truncate"):
            raise ValueError(
                f'Predictor: too_long must be "error" or "truncate", but got {too_long!r}.'
            )
        may_resize = shapes is None and isinstance(model, Pretrained)
        if shapes is None:
            shapes = default_shapes(are_results_large=isinstance(model, MaskedLM))
        self._shapes = read_shapes(shapes, self._config.longest_text)
        self._max_length = max(shape.length for shape in self._shapes)
        self._truncates = too_long == "truncate"
        self._progress = progress
        frozen = frozen_copy(model, precision)
        program = program_of(frozen, self._max_length)
        self._loses_types = not program.takes_types and any(c.token_types for c in configs)
        self._runner = Runner(frozen, program, self._shapes, devices, may_resize=may_resize)

    def warmup(self) -> None:
        """Compiles and runs every shape on every device, so that no later call waits for that."""
        self._runner.warmup()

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
        if np.count_nonzero(ids.lengths > self._max_length):
            if not self._truncates:
                raise self._too_long_error(ids.lengths)
            ids = ids.truncated(self._max_length)
            types = types and types.truncated(self._max_length)

        if not ids.lengths.size:
            return []
        with progress_bar(ids.lengths.size, is_shown=self._progress) as count:
            values, is_finite = self._runner.run(Texts(ids, types), count)
        if np.count_nonzero(is_finite) < is_finite.size:
            warn(
                f"Predictor: the results of texts {np.flatnonzero(~is_finite).tolist()} are not "
                "finite. If float16 has overflowed, use bfloat16.",
                RuntimeWarning,
            )
        return list(values)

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
