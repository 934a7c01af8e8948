"""The few sizes that a batch may have, each of which compiles once, and which to take next."""

import collections
import functools
from collections.abc import Hashable, Iterable
from typing import NamedTuple, Self

import numpy as np

# Up to here, the host takes as long to launch a batch as a GPU to run it.
FEW_TOKENS = 1024
# A CPU reads the weights in the time that it takes for about this many tokens.
_CPU_LAUNCH_TOKENS = 32
_GPU_SIZES = (32, 128, 256, 512, 1024, 2048, 4096, 8192, 16384)
_CPU_SIZES = (32, 64, 128, 256, 512, 1024, 2048)
# Padding costs as much as tokens do, so a warm-up adds sizes between those.
_GPU_SPARE_SIZES = (3072, 6144, 10240, 12288)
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
    """`usual` sizes compile when they are first needed, and `spare` ones only in a warm-up.

    The `long` ones are for a text that fits no other.
    """

    def __init__(
        self,
        usual: Iterable[Size],
        platform: str,
        spare: Iterable[Size] = (),
        long: Iterable[Size] = (),
    ) -> None:
        self.spare = {*spare}
        self._choices = sorted({*usual, *self.spare}, key=lambda size: (size.tokens, size.length))
        self.sizes = [*self._choices, *long]
        self.compiled: dict[Hashable, set[Size]] = collections.defaultdict(set)
        self.most_tokens = self._choices[-1].tokens
        self.most_texts = max(size.rows * size.texts for size in self.sizes)
        # Besides its own tokens, a batch takes as long as this many more would.
        self.launch_tokens = _CPU_LAUNCH_TOKENS if platform == "cpu" else FEW_TOKENS

    @classmethod
    def flat(
        cls, platform: str, longest_text: int, tokens_per_text: int, most_tokens: int | None = None
    ) -> Self:
        """Single rows of up to `most_tokens`."""
        usual = _CPU_SIZES if platform == "cpu" else _GPU_SIZES
        spare = _CPU_SPARE_SIZES if platform == "cpu" else _GPU_SPARE_SIZES
        top = most_tokens or usual[-1]
        size = functools.partial(Size.packed, 1, tokens_per_text=tokens_per_text)
        doublings = range(((longest_text - 1) // top).bit_length())
        return cls(
            (size(min(length, top)) for length in (*usual, top)),
            platform,
            (size(length) for length in spare if length < top),
            (size(top << 1 + doubling) for doubling in doublings),
        )

    def choose(self, offsets: np.ndarray, kind: Hashable, is_remainder: bool) -> Size:
        """The size for the next batch, given where the waiting texts start and the last one ends.

        Compiling costs far more than padding. So the only size that may compile is the one that
        holds the most, and not even that for a large job's remainder that a compiled size holds.
        """
        compiled, full = self.compiled[kind], self._choices[-1]
        # Deep in a large job, no smaller size need be tried.
        tried = [full] if full.rows == 1 and offsets[-1] > 2 * full.tokens else self._choices
        counts = {x: sum(x.fill(offsets)) for x in tried if x not in self.spare or x in compiled}
        if not (able := [size for size, count in counts.items() if count]):
            return next(size for size in self.sizes if size.length >= offsets[1])
        ready, snug = [size for size in able if size in compiled], max(able, key=counts.__getitem__)
        may_compile = not is_remainder or all(counts[size] < offsets.size - 1 for size in ready)
        # What a token costs in the best of these batches, and so probably in those that follow.
        rate = min((size.tokens + self.launch_tokens) / offsets[counts[size]] for size in able)

        def cost(size: Size) -> float:
            left = offsets[-1] - offsets[counts[size]]
            # What is left needs a launch of its own, and is padded too.
            return size.tokens + (left and rate * left + 2 * self.launch_tokens)

        compiled.add(best := min(ready + [snug] * may_compile, key=cost))
        return best

    def smallest_for(self, texts: int, tokens: int, kind: Hashable) -> Size | None:
        """Of those that hold them in one row."""
        for size in self.sizes:
            is_roomy = size.length >= tokens and size.texts >= texts
            if is_roomy and (size not in self.spare or size in self.compiled[kind]):
                return size
        return None
