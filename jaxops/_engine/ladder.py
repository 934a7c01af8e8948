"""The few sizes that a batch may have, each of which compiles once, and which to take next."""

import collections
from collections.abc import Hashable, Iterable
from typing import NamedTuple, Self

import numpy as np

# Up to here, the host takes as long to launch a batch as a GPU to run it.
FEW_TOKENS = 1024
# A CPU reads the weights in the time that it takes for about this many tokens.
_CPU_LAUNCH_TOKENS = 32
_GPU_SIZES = (128, 512, 1024, 2048, 4096, 8192, 16384)
_CPU_SIZES = (32, 64, 128, 256, 512, 1024, 2048)
# On a CPU padding costs as much as tokens do, so a warm-up adds sizes between those.
_CPU_SPARE_SIZES = (16, 48, 80, 96, 160, 192, 224, 288, 320, 384, 448, 640, 768, 1280, 1536)


class Size(NamedTuple):
    """`rows` of `length` tokens, with room for `texts` in each. Most batches are one long row."""

    rows: int
    length: int
    texts: int

    @classmethod
    def packed(cls, rows: int, length: int, tokens_per_text: int) -> Self:
        """Each place for a text costs a result, so there is one for so many tokens."""
        return cls(rows, length, -(-length // tokens_per_text))

    @property
    def tokens(self) -> int:
        return self.rows * self.length

    def fill(self, offsets: np.ndarray) -> list[int]:
        """How many of these texts go in each row, if they are taken in order."""
        counts, first = [], 0
        for _ in range(self.rows):
            fitting = int(offsets.searchsorted(offsets[first] + self.length, "right")) - 1 - first
            counts.append(min(fitting, self.texts))
            first += counts[-1]
        return counts


class Ladder:
    """`spare` sizes compile only in a warm-up, and the others when they are first needed."""

    def __init__(self, sizes: Iterable[Size], platform: str, spare: Iterable[Size] = ()) -> None:
        self._on_demand = {*sizes}
        self.sizes = sorted({*self._on_demand, *spare}, key=lambda size: (size.tokens, size.length))
        self.compiled: dict[Hashable, set[Size]] = collections.defaultdict(set)
        self.most_tokens = self.sizes[-1].tokens
        self.most_texts = max(size.rows * size.texts for size in self.sizes)
        # Besides its own tokens, a batch takes as long as this many more would.
        self.launch_tokens = _CPU_LAUNCH_TOKENS if platform == "cpu" else FEW_TOKENS

    @classmethod
    def flat(
        cls, platform: str, longest_text: int, tokens_per_text: int, most_tokens: int | None = None
    ) -> Self:
        """Single rows of up to `most_tokens`, and longer ones only if a text may need them."""
        usual, spare = (_CPU_SIZES, _CPU_SPARE_SIZES) if platform == "cpu" else (_GPU_SIZES, ())
        top = most_tokens or usual[-1]
        lengths = [*(length for length in usual if length < top), top]
        while lengths[-1] < longest_text:
            lengths.append(2 * lengths[-1])
        return cls(
            (Size.packed(1, length, tokens_per_text) for length in lengths),
            platform,
            (Size.packed(1, length, tokens_per_text) for length in spare if length < top),
        )

    def choose(self, offsets: np.ndarray, kind: Hashable, is_remainder: bool) -> Size:
        """The size for the next batch, given where the waiting texts start and the last one ends.

        Compiling costs far more than padding. So the only size that may compile is the one that
        holds the most, and for the remainder of a large job not even that.
        """
        compiled, full = self.compiled[kind], self.sizes[-1]
        # Deep in a large job, no smaller size need be tried.
        is_deep = full.rows == 1 and offsets[-1] > 2 * full.tokens
        usable = (
            [full] if is_deep else [x for x in self.sizes if x in self._on_demand or x in compiled]
        )
        counts = {size: sum(size.fill(offsets)) for size in usable}
        ready = [size for size, count in counts.items() if count and size in compiled]
        snug = max(counts, key=counts.__getitem__)
        may_compile = not (ready and is_remainder) or counts[snug] < offsets.size - 1

        def cost(size: Size) -> float:
            left = offsets[-1] - offsets[counts[size]]
            later_batches = left / self.most_tokens + (left > 0)
            return size.tokens + left + later_batches * self.launch_tokens

        compiled.add(best := min(ready + [snug] * may_compile, key=cost))
        return best

    def smallest_for(self, texts: int, tokens: int, kind: Hashable) -> Size | None:
        """Of those that hold them in one row."""
        roomy = (size for size in self.sizes if size.length >= tokens and size.texts >= texts)
        return next((x for x in roomy if x in self._on_demand or x in self.compiled[kind]), None)
