"""Overlapping windows over texts that are longer than a model takes."""

from typing import NamedTuple

import numpy as np

from jaxops._engine.token_lists import TokenLists, ranges


class Windows(NamedTuple):
    """For each window: its tokens, its text, and where in that text it starts."""

    pieces: TokenLists
    items: np.ndarray
    starts: np.ndarray

    def by_item(self) -> list[range]:
        edges = np.flatnonzero(np.diff(self.items, prepend=-1, append=-1)).tolist()
        return list(map(range, edges[:-1], edges[1:]))

    def seams(self, own: range) -> np.ndarray:
        """Shares a text out among its `own` windows. Window `i` has tokens `[i]` to `[i + 1]`.

        Neighbours meet in the middle of their overlap, so each token has text on both its sides.
        """
        starts, size = self.starts[own], self.pieces.lengths[own[0]]
        return np.concatenate([[0], (starts[1:] + starts[:-1] + size) // 2, starts[-1:] + size])


def slide(pieces: TokenLists, rooms: np.ndarray | int, *, only_first: bool) -> Windows:
    """Windows of `rooms` tokens overlap by a quarter: by at least 32 tokens, but at most half."""
    rooms = np.broadcast_to(rooms, pieces.lengths.shape)
    strides = rooms - np.minimum(np.maximum(rooms // 4, 32), rooms // 2)
    excess = np.maximum(pieces.lengths - rooms, 0) * (not only_first)
    counts = 1 - (-excess // strides)
    items = np.repeat(np.arange(counts.size), counts)
    # The last one ends with the text, so that it too is full.
    starts = np.minimum(ranges(0, counts) * strides[items], excess[items])
    lengths = np.minimum(pieces.lengths, rooms)[items]
    return Windows(TokenLists(pieces.tokens, pieces.starts[items] + starts, lengths), items, starts)
