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


def trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    """A span without the spaces that some tokenizers count as part of a token."""
    part = text[start:end]
    start += len(part) - len(part.lstrip())
    return int(start), int(start + len(part.strip()))
