"""Many tokenised texts, checked and laid end to end, so that NumPy can do the rest."""

import array
import dataclasses
import itertools
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

IdLists = Iterable[Sequence[int] | np.ndarray]


class IdsError(ValueError):
    """The list of ids at `index` in the argument `name` is at fault."""

    def __init__(self, name: str, index: int, cause: str) -> None:
        super().__init__(name, index, cause)
        self.name, self.index, self.cause = name, index, cause

    def __str__(self) -> str:
        return f"{self.name}[{self.index}] {self.cause}"


@dataclasses.dataclass(frozen=True)
class TokenLists:
    """Text `i` is `tokens[starts[i] : starts[i] + lengths[i]]`."""

    tokens: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def read(cls, name: str, lists: Iterable[Any], bound: int = 2**31) -> Self:
        """Reads non-empty lists of ids below `bound`. Errors begin with `name`."""

        def out_of_range(index: int, ids: Iterable[int]) -> IdsError:
            stray = next(value for value in ids if not 0 <= value < bound)
            return IdsError(name, index, f"must hold ids in [0, {bound}), but holds {stray}.")

        if _is_table_of_ids(lists, bound):
            table = np.array(lists, np.int32, order="C")
            return cls.end_to_end(table.ravel(), np.full(len(table), table.shape[1]))
        # Unlike NumPy's constructors, this never turns a float or a string into an id.
        buffer, sizes = array.array("I"), []
        for index, ids in enumerate(lists):
            values = ids if isinstance(ids, list) else _as_list(ids)
            try:
                buffer.fromlist(values)
            except TypeError:
                raise TypeError(
                    f"{name}[{index}] must be a flat list of integers, but got "
                    f"{reprlib.repr(ids)}. Pass one list for each text, as a tokenizer gives it."
                ) from None
            except OverflowError:
                raise out_of_range(index, values) from None
            sizes.append(len(values))

        tokens, lengths = np.frombuffer(buffer, np.uint32), np.array(sizes, np.int64)
        starts = lengths.cumsum() - lengths
        if 0 in sizes:
            raise IdsError(name, sizes.index(0), "is empty, but a text needs at least one token.")
        if tokens.size and tokens[tokens.argmax()] >= bound:
            index = int(starts.searchsorted((tokens >= bound).argmax(), "right")) - 1
            raise out_of_range(index, tokens[starts[index] :])
        return cls(tokens.view(np.int32), starts, lengths)

    @classmethod
    def end_to_end(cls, tokens: np.ndarray, lengths: np.ndarray) -> Self:
        return cls(tokens, lengths.cumsum() - lengths, lengths)

    @classmethod
    def of_lists(cls, lists: Sequence[list[int]]) -> Self:
        """Unlike `read`, it checks nothing."""
        lengths = np.fromiter(map(len, lists), np.int64, len(lists))
        tokens = np.fromiter(itertools.chain.from_iterable(lists), np.int32, lengths.sum())
        return cls.end_to_end(tokens, lengths)

    @property
    def offsets(self) -> np.ndarray:
        """Of lists that lie end to end: where each starts, and where the last one ends."""
        return np.concatenate([self.starts, [self.tokens.size]])

    def __getitem__(self, texts: np.ndarray) -> Self:
        return dataclasses.replace(self, starts=self.starts[texts], lengths=self.lengths[texts])

    def taken(self, texts: np.ndarray) -> Self:
        """`self[texts]`, laid end to end."""
        return self.end_to_end(self[texts].joined(), self.lengths[texts])

    def split(self, by_token: np.ndarray) -> list[np.ndarray]:
        """An array for each text, of lists that lie end to end."""
        return np.split(by_token, self.starts[1:]) if self.starts.size > 1 else [by_token]

    def of(self, text: int) -> np.ndarray:
        return self.tokens[self.starts[text] :][: self.lengths[text]]

    def where(self, is_kept: np.ndarray) -> Self:
        """Keeps some tokens of lists that are still as `read` laid them out."""
        before = np.concatenate([[0], is_kept.cumsum()])
        starts, stops = before[self.starts], before[self.starts + self.lengths]
        return type(self)(self.tokens[is_kept], starts, stops - starts)

    def truncated(self, limit: int, side: str | None = None) -> Self:
        """Cuts longer texts to `limit` tokens. The special token at the end that is cut stays."""
        lengths = np.minimum(self.lengths, limit)
        lost = (self.lengths - lengths) * (side == "left")
        kept = self.end_to_end(self.tokens[ranges(self.starts + lost, lengths)], lengths)
        if side == "left":
            kept.tokens[kept.starts] = self.tokens[self.starts]
        else:
            kept.tokens[kept.starts + lengths - 1] = self.tokens[self.starts + self.lengths - 1]
        return kept

    def padded(self, length: int, token: int) -> Self:
        """Shorter lists are filled up to that length."""
        lengths = np.maximum(self.lengths, length)
        filled = self.end_to_end(np.full(lengths.sum(), token, np.int32), lengths)
        filled.tokens[ranges(filled.starts, self.lengths)] = self.joined()
        return filled

    def joined(self) -> np.ndarray:
        return self.tokens[ranges(self.starts, self.lengths)]


def ranges(starts: np.ndarray | int, lengths: np.ndarray) -> np.ndarray:
    """Every `arange(start, start + length)`, concatenated."""
    indices = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
    indices += np.arange(indices.size)
    return indices


def _is_table_of_ids(lists: Any, bound: int) -> bool:
    """Such an array needs no pass through Python's integers."""
    is_table = type(lists) is np.ndarray and lists.ndim == 2 and lists.dtype.kind in "iu"
    return is_table and lists.size > 0 and lists.min() >= 0 and lists.max() < bound


def _as_list(ids: Any) -> Any:
    """A tuple, range or array as a list. Anything else as it is, for `fromlist` to refuse."""
    if isinstance(ids, tuple | range):
        return list(ids)
    return ids.tolist() if hasattr(ids, "tolist") else ids


class Texts(NamedTuple):
    """Tokenised texts that lie end to end. Without `types`, every token's type is 0."""

    ids: TokenLists
    types: TokenLists | None = None
    # How many tokens at the start of each are a prompt's, or the query's in an expanded query.
    prompt_lengths: np.ndarray | None = None
