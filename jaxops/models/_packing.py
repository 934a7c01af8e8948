"""Several texts to a row, so that little of a batch is padding."""

import heapq
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._engine.token_lists import IdLists, TokenLists, ranges
from jaxops.core.arguments import is_count


class Packed(NamedTuple):
    """What `pack` returns: three int32 arrays.

    Attributes:
        input_ids: `[rows, length]`, padded with 0.
        attention_mask: `[rows, length]`. 1 on a row's first text, 2 on its second, 0 on padding.
        spans: `[texts, 3]`. Each text's `(row, start, stop)`, in input order.
    """

    input_ids: np.ndarray
    attention_mask: np.ndarray
    spans: np.ndarray

    def spread(self, per_token_lists: Iterable[Any], fill: Any = 0) -> np.ndarray:
        """`[rows, length]`: each text's values where its tokens are, and `fill` on padding."""
        lists, (rows, starts, stops) = list(map(np.asarray, per_token_lists)), self.spans.T
        if len(lists) != len(rows):
            raise ValueError(f"spread: there are {len(rows)} texts, but {len(lists)} lists.")
        for index, (values, tokens) in enumerate(zip(lists, stops - starts, strict=True)):
            if values.shape[:1] != (tokens,):
                raise ValueError(
                    f"spread: text {index} has {tokens} tokens, but its list is {values.shape}."
                )
        values = np.concatenate(lists) if lists else np.zeros(0, np.int32)
        spread = _filled(self.input_ids.shape, values, fill)
        spread[np.repeat(rows, stops - starts), ranges(starts, stops - starts)] = values
        return spread

    def by_row(self, values: Any, max_texts: int, fill: Any = 0) -> np.ndarray:
        """`[rows, max_texts, ...]`: a value for each text, where a classifier puts its logits."""
        values = np.asarray(values)
        if values.shape[:1] != (len(self.spans),):
            raise ValueError(
                f"by_row: there are {len(self.spans)} texts, but got shape {values.shape}."
            )
        laid_out = _filled((len(self.input_ids), max_texts), values, fill)
        laid_out[self._places("by_row", laid_out.shape)] = values
        return laid_out

    def per_text(self, logits: Any) -> Any:
        """From `[rows, max_texts, ...]` to `[texts, ...]` in input order. It is differentiable.

        The model must have been given `max_texts`: its labels cannot be told from texts here.
        """
        places = self._places("per_text", np.shape(logits))
        if isinstance(logits, np.ndarray) and isinstance(self.spans, np.ndarray):
            return logits[places]
        return jnp.asarray(logits).at[places].get(mode="fill")

    def _places(self, subject: str, shape: tuple[int, ...]) -> tuple[Any, Any]:
        rows, starts, _ = self.spans.T
        ranks = self.attention_mask[rows, starts] - 1
        most = 1 if isinstance(ranks, jax.core.Tracer) else int(ranks.max(initial=0)) + 1
        if len(shape) < 2 or shape[0] != len(self.input_ids) or shape[1] < most:
            raise ValueError(
                f"{subject}: {len(self.input_ids)} rows of up to {most} texts do not fit "
                f"[rows, max_texts, ...] = {shape}."
            )
        return rows, ranks


def _filled(shape: tuple[int, ...], values: np.ndarray, fill: Any) -> np.ndarray:
    if values.dtype.kind in "OSU" or np.asarray(fill).dtype.kind in "OSU":
        raise TypeError(
            f"The values and fill must be numbers, but are {values.dtype} and {fill!r}. "
            "Turn labels into their indices first."
        )
    narrowest = np.int32 if values.dtype.kind in "biu" else np.int8
    dtype = np.result_type(narrowest, values.dtype, fill) if fill else values.dtype
    return np.full((*shape, *values.shape[1:]), fill, jax.dtypes.canonicalize_dtype(dtype))


def pack(texts: IdLists, length: int, rows: int | None = None) -> Packed:
    """Packs tokenised texts into few rows of `length` tokens. No text is split.

        ids, mask, spans = pack(texts, 512)
        hidden = model(ids, mask).last_hidden_state
        row, start, stop = spans[i]    # hidden[row, start:stop] is what text i gives alone

    Args:
        texts: a list of ids for each text, with its special tokens and without padding.
        length: the tokens in a row. A longer text is an error.
        rows: how many there are to be, so that a jitted step compiles once. The last ones may be
            all padding. Texts that need more are an error.
    """
    ids = read_for_rows("pack", texts, length)
    places = first_fit(ids.lengths, length)
    needed = int(places[:, 0].max(initial=-1)) + 1
    if rows is not None and not is_count(rows):
        raise ValueError(f"pack: rows must be a positive integer, but got {rows!r}.")
    if rows is not None and needed > rows:
        raise ValueError(
            f"pack: the texts need {needed} rows of {length} tokens, but rows is {rows}. "
            "Pass fewer texts, or raise either."
        )
    return lay_out(ids, places, (rows or needed, length))


def read_for_rows(subject: str, texts: IdLists, length: int) -> TokenLists:
    if not is_count(length):
        raise ValueError(f"{subject}: length must be a positive integer, but got {length!r}.")
    ids = TokenLists.read(f"{subject}: texts", texts)
    if (too_long := ids.lengths > length).any():
        index = too_long.argmax()
        raise ValueError(
            f"{subject}: texts[{index}] has {ids.lengths[index]} tokens, but a row holds {length}. "
            "Truncate it, or raise length."
        )
    return ids


def first_fit(lengths: np.ndarray, row_length: int) -> np.ndarray:
    """From the longest text to the shortest, puts each in the first row that has room.

    That takes at most 11/9 of the fewest rows possible, plus one. For each text it gives the row,
    the first column, and how many texts precede it in the row.
    """
    sizes, places = lengths.tolist(), [(0, 0, 0)] * lengths.size
    # Two heaps: the rows with room for the next text by their number, and the rest by their tokens.
    roomy: list[tuple[int, int, int]] = []
    rest: list[tuple[int, tuple[int, int, int]]] = []
    for text in np.argsort(-lengths, kind="stable").tolist():
        while rest and rest[0][0] + sizes[text] <= row_length:
            heapq.heappush(roomy, heapq.heappop(rest)[1])
        row, start, rank = places[text] = heapq.heappop(roomy) if roomy else (len(rest), 0, 0)
        stop = start + sizes[text]
        heapq.heappush(rest, (stop, (row, stop, rank + 1)))
    return np.array(places, np.int64).reshape(-1, 3)


def lay_out(ids: TokenLists, places: np.ndarray, shape: tuple[int, int]) -> Packed:
    (rows, starts, ranks), (input_ids, mask) = places.T, np.zeros((2, *shape), np.int32)
    cells = ranges(rows * shape[1] + starts, ids.lengths)
    input_ids.put(cells, ids.joined())
    mask.put(cells, np.repeat(ranks + 1, ids.lengths))
    return Packed(
        input_ids, mask, np.stack([rows, starts, starts + ids.lengths], 1, dtype=np.int32)
    )
