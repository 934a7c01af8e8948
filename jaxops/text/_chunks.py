"""A large call in chunks, so that tokenising, the devices and decoding all work at once."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

# In characters. The devices wait for the first chunk.
_FIRST_CHUNK, _LARGEST_CHUNK = 2**16, 2**20
# More threads would only learn the same new words at the same time.
_THREADS = 2
# How many chunks may wait for the devices.
WAITING = 4


def cut(items: Sequence[Any], repeats: int, *, is_awaited: bool) -> list[slice]:
    """The model sees each item `repeats` times. Chunks start small if idle devices await them."""
    if len(items) < 2:
        return [slice(0, 1)] * len(items)
    are_pairs = not isinstance(items[0], str) and any(isinstance(x, str) for x in items[0][:1])
    texts = itertools.chain.from_iterable(items) if are_pairs else items
    sizes = np.fromiter(map(len, texts), np.int64).reshape(len(items), -1).sum(1)
    # Even an empty text has its special tokens, which cost as much as a few words.
    ends, edges = np.cumsum((sizes + 16) * repeats), [0]
    size = _FIRST_CHUNK if is_awaited else _LARGEST_CHUNK
    while (start := edges[-1]) < len(items):
        stop = ends.searchsorted(size + (start and ends[start - 1]), "right")
        edges.append(max(start + 1, int(stop)))
        size = min(2 * size, _LARGEST_CHUNK)
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


def ahead(items: Iterable[T], count: int) -> Iterator[T]:
    """Yields each item only once `count` have been made."""
    made: collections.deque[T] = collections.deque()
    for item in items:
        made.append(item)
        if len(made) == count:
            yield made.popleft()
    yield from made


def in_threads(function: Callable[[slice], T], spans: list[slice]) -> Iterator[T]:
    """`map`, in threads that keep a few results ahead of the caller."""
    with ThreadPoolExecutor(_THREADS) as pool:
        yield from (
            future.result()
            for future in ahead((pool.submit(function, x) for x in spans), _THREADS + 1)
        )
