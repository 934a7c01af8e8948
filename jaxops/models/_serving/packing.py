"""Several texts to a row, so that little of a batch is padding."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from jaxops.core.arguments import is_count
from jaxops.models._serving.token_lists import IdLists, TokenLists, ranges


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


def pack(texts: IdLists, length: int) -> Packed:
    """Packs tokenised texts into few rows of `length` tokens. No text is split.

        ids, mask, spans = pack(texts, 512)
        hidden = model(ids, mask).last_hidden_state
        row, start, stop = spans[i]    # hidden[row, start:stop] is what text i gives alone

    Args:
        texts: a list of ids for each text, with its special tokens and without padding.
        length: the tokens in a row. A longer text is an error.
    """
    if not is_count(length):
        raise ValueError(f"pack: length must be a positive integer, but got {length!r}.")
    ids = TokenLists.read("pack: texts", texts)
    if (too_long := ids.lengths > length).any():
        index = too_long.argmax()
        raise ValueError(
            f"pack: texts[{index}] has {ids.lengths[index]} tokens, but a row holds {length}. "
            "Truncate it, or raise length."
        )
    layout = Layout.first_fit(ids.lengths, length, max_texts=length)
    shape = layout.row_count, length
    spans = np.stack([layout.rows, layout.starts, layout.starts + layout.lengths], axis=1)
    return Packed(layout.fill(shape, ids.joined()), layout.mask(shape), spans.astype(np.int32))


@dataclasses.dataclass(frozen=True)
class Layout:
    """For each text: its row, its first column, its length and how many texts precede it there."""

    rows: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    ranks: np.ndarray

    @classmethod
    def first_fit(cls, lengths: np.ndarray, row_length: int, max_texts: int) -> Self:
        """From the longest text to the shortest, puts each in the first row that has room.

        That takes at most 11/9 of the fewest rows possible, plus one, unless `max_texts` binds.
        Texts of one length are placed together, so Python loops over lengths and not over texts.
        """
        rows, starts, ranks = np.empty((3, lengths.size), np.int64)
        used, held = np.zeros((2, lengths.size), np.int32)
        waiting, opened = np.argsort(-lengths, kind="stable"), 0
        sizes, counts = np.unique(lengths, return_counts=True)
        for size, count in zip(sizes[::-1].tolist(), counts[::-1].tolist(), strict=True):
            texts, waiting = waiting[:count], waiting[count:]
            reach = slice(opened + count)
            roomy = (used[reach] <= row_length - size) & (held[reach] < max_texts)
            hosts = np.flatnonzero(roomy)[:count]
            room = np.minimum((row_length - used[hosts]) // size, max_texts - held[hosts])
            taken = np.diff(np.minimum(room.cumsum(), count), prepend=0)

            row, earlier = np.repeat(hosts, taken), ranges(0, taken)
            rows[texts] = row
            starts[texts] = used[row] + earlier * size
            ranks[texts] = held[row] + earlier
            used[hosts] += taken * size
            held[hosts] += taken
            opened = max(opened, row[-1] + 1)
        return cls(rows, starts, lengths, ranks)

    @property
    def row_count(self) -> int:
        return int(self.rows.max(initial=-1)) + 1

    def split(self, row_count: int) -> Iterable[tuple[np.ndarray, "Layout"]]:
        """For each run of `row_count` rows: which texts it holds, and their layout within it."""
        order = np.argsort(self.rows, kind="stable")
        edges = self.rows[order].searchsorted(np.arange(0, self.row_count, row_count))
        for texts in np.split(order, edges)[1:]:
            rows = self.rows[texts] % row_count
            yield texts, Layout(rows, self.starts[texts], self.lengths[texts], self.ranks[texts])

    def fill(self, shape: tuple[int, int], tokens: np.ndarray) -> np.ndarray:
        filled = np.zeros(shape, np.int32)
        filled.reshape(-1)[ranges(self.rows * shape[1] + self.starts, self.lengths)] = tokens
        return filled

    def mask(self, shape: tuple[int, int]) -> np.ndarray:
        return self.fill(shape, np.repeat(self.ranks.astype(np.int32) + 1, self.lengths))
