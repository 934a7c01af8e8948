"""What a task gives the loop: its tokens, its targets, its loss and its score."""

import dataclasses
import hashlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxops._checkpoint.warning import warn
from jaxops._engine.token_lists import Texts, TokenLists
from jaxops.text.task import CutWarning, Task

Metrics = dict[str, float]

# Texts that are tokenised at once. The library's results take far more memory than their ids.
CHUNK = 8192


class Tokens(NamedTuple):
    """Texts as the model takes them. Without `types`, every token's is 0."""

    ids: TokenLists
    types: TokenLists | None
    prompt_lengths: np.ndarray

    @classmethod
    def of(cls, task: Task, *columns: tuple[Sequence[Any], dict[str, Any]]) -> Self:
        """Items, each list with its keywords for `prepare`, just as the task would run them."""
        requests = [
            task.prepare(items[start : start + CHUNK], **options)
            for items, options in columns
            for start in range(0, len(items), CHUNK)
        ]
        return cls.joined([(x.texts, x.is_cut) for x in requests], task.max_length)

    @classmethod
    def joined(cls, chunks: Sequence[tuple[Texts, np.ndarray]], max_length: int) -> Self:
        """Each chunk comes with which of its texts were cut."""
        if cut := sum(int(is_cut.sum()) for _, is_cut in chunks):
            warn(CutWarning(cut, max_length))
        parts = [texts for texts, _ in chunks]
        lengths = np.concatenate([x.ids.lengths for x in parts])

        def end_to_end(lists: list[Any]) -> TokenLists:
            return TokenLists.end_to_end(np.concatenate([x.joined() for x in lists]), lengths)

        return cls(
            end_to_end([x.ids for x in parts]),
            end_to_end([x.types for x in parts]) if parts[0].types else None,
            np.concatenate([*map(_prompt_lengths, parts)]),
        )

    def originals(self) -> np.ndarray:
        """For each text, the first that the model cannot tell from it."""
        texts = map(self.ids.of, range(self.ids.lengths.size))
        return firsts_of(hashlib.sha256(ids.tobytes()).digest() for ids in texts)


def firsts_of(keys: Iterable[Hashable]) -> np.ndarray:
    """For each key, the index of the first that equals it."""
    firsts: dict[Hashable, int] = {}
    return np.array([firsts.setdefault(key, index) for index, key in enumerate(keys)], np.int32)


def _prompt_lengths(texts: Texts) -> np.ndarray:
    given = texts.prompt_lengths
    return np.zeros_like(texts.ids.lengths) if given is None else given


@dataclasses.dataclass(frozen=True, kw_only=True)
class Objective:
    """N examples, of which each has K outputs: one for each of its texts, or for each token.

    Attributes:
        tokens: of all texts.
        texts: `[N, texts]`, which of those each example has.
        targets: `[N, ...]`. With outputs for each token, K is the longest text's length.
        loss: of a batch's outputs `[B, K, width]`, its targets, and `[B]` bools that are False
            where it is padded.
        score: of some examples' outputs and their indices. The first score picks the best epoch.
        summary: tells the user how the checkpoint and the examples were understood.
        reduce: from a batch's outputs to as much of them as `score` needs.
        classes: `[N]`, if the same share of each class is to be held out.
        originals: `[N]`, the first example of which each is a repeat, if each has several texts.
        finish: changes the model once it is trained.
        settings: whatever else the loss depends on.
    """

    tokens: Tokens
    texts: np.ndarray
    targets: np.ndarray
    loss: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
    score: Callable[[np.ndarray, np.ndarray], Metrics]
    summary: str
    reduce: Callable[[np.ndarray], np.ndarray] = np.asarray
    classes: np.ndarray | None = None
    originals: np.ndarray | None = None
    finish: Callable[[], None] | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)

    def split(self, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """The examples to train on, and those that are held out. Repeats stay together."""
        indices = np.arange(len(self.texts))
        if not share:
            return indices, indices[:0]
        originals = self.tokens.originals() if self.originals is None else self.originals
        distinct = np.unique(originals)
        if round(share * indices.size) > round(share * distinct.size) == 0:
            warn(
                f"Only {distinct.size} examples differ, which is too few to hold one out. The "
                "scores are of repeats of those that are trained on."
            )
            originals = distinct = indices
        order = np.random.default_rng(seed).permutation(distinct)
        if self.classes is not None:
            # Each class is spread evenly along the order, so that any start has its share.
            order = order[self.classes[order].argsort(kind="stable")]
            sizes = np.unique(self.classes[order], return_counts=True)[1]
            fractions = np.concatenate([(np.arange(size) + 0.5) / size for size in sizes])
            order = order[fractions.argsort(kind="stable")]
        is_held_out = np.isin(originals, order[: min(round(share * order.size), order.size - 1)])
        return indices[~is_held_out], indices[is_held_out]


def one_each(count: int) -> np.ndarray:
    """`Objective.texts`, where example i is text i."""
    return np.arange(count)[:, None]
