"""The span of a context that answers a question."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxops.models import AutoModelForQuestionAnswering
from jaxops.text._inputs import read_texts
from jaxops.text._scores import softmax
from jaxops.text._windows import slide
from jaxops.text._words import find_words
from jaxops.text.request import Request
from jaxops.text.task import Task
from jaxops.text.tokenizer import NO_LIMIT, Side

_LONGEST_ANSWER = 30
# Readers are trained on windows of this many tokens, and overlook what stands later in one.
_WINDOW = 384


class QuestionAnswerer(Task):
    """Finds the best span of at most 30 tokens, and widens it to whole words.

    A long context is read in overlapping windows, by default of 384 tokens.
    """

    def __call__(self, questions: str | Iterable[str], contexts: str | Iterable[str]) -> Any:
        """For each question, `{"answer", "score", "start", "end"}`.

        One `str` goes with every text of the other argument. The score is the chance of the start
        times that of the end, each over its window of the context and the model's "no answer".
        """
        first, second = read_texts("questions", questions), read_texts("contexts", contexts)
        if isinstance(questions, str):
            first *= len(second)
        elif isinstance(contexts, str):
            second *= len(first)
        if len(first) != len(second):
            raise ValueError(f"There are {len(first)} questions, but {len(second)} contexts.")
        results = self._answer(list(zip(first, second, strict=True)))
        return results[0] if isinstance(questions, str) and isinstance(contexts, str) else results

    def _usual_length(self) -> int:
        return min(super()._usual_length(), _WINDOW)

    @classmethod
    def _auto_class(cls, files: Mapping[str, bytes]) -> Any:
        return AutoModelForQuestionAnswering

    def _encode(self, pairs: Sequence[tuple[str, str]], side: Side | None) -> Request:
        tokenizer, room = self._tokenizer, self._tokenizer.room(self.max_length, 2)
        asked = tokenizer.distinct_pieces([question for question, _ in pairs], room + 1, side)
        limit = room + 1 if self._too_long else NO_LIMIT
        pieces, offsets = tokenizer.located([context for _, context in pairs], limit)
        is_long = asked.lengths + pieces.lengths > room
        # A long context gets at least half of the room.
        kept = np.minimum(
            asked.lengths, np.maximum(room // 2, room - np.maximum(pieces.lengths, 1))
        )
        windows = slide(pieces, room - kept, only_first=self._too_long == "truncate")
        skipped = kept + sum(tokenizer.special_tokens(2)[:2])

        def decode(logits: list[np.ndarray]) -> Iterator[dict[str, Any]]:
            for item, own in enumerate(windows.by_item()):
                # The first token stands for "no answer".
                read = np.r_[0, skipped[item] : skipped[item] + windows.pieces.lengths[own[0]]]
                own_logits = np.stack([logits[window][read] for window in own]).astype(float)
                starts, seams = windows.starts[own], windows.seams(own)
                yield _answer(pairs[item][1], offsets[item][: seams[-1]], own_logits, starts, seams)

        framed = tokenizer.framed(
            tokenizer.shortened(asked, kept, side)[windows.items],
            windows.pieces,
            items=windows.items,
        )
        is_cut = self._too_long == "truncate" or kept < asked.lengths
        return Request(framed, lambda x: list(decode(x)), is_long, windows.items, is_cut)


def _answer(
    context: str, offsets: np.ndarray, logits: np.ndarray, starts: np.ndarray, seams: np.ndarray
) -> dict[str, Any]:
    """From `logits`, `[windows, 1 + tokens, 2]`, of the windows that begin at tokens `starts`."""
    words = find_words(context, offsets)
    if not words.starts.size:
        return {"answer": "", "score": 0.0, "start": 0, "end": 0}
    # The word that a span begins or ends with, if it begins or ends with each token.
    tokens = np.arange(len(offsets))
    first_words = words.lasts.searchsorted(tokens)
    last_words = words.firsts.searchsorted(tokens, "right") - 1
    size = logits.shape[1] - 1
    firsts, more = np.nonzero(np.add.outer(np.arange(size), np.arange(_LONGEST_ANSWER)) < size)
    lasts = firsts + more

    def best_span(window: int) -> tuple[float, int, int, int]:
        # A span goes by the window that it is deepest in, so no window's edge cuts an answer.
        first, last = starts[window] + firsts, starts[window] + lasts
        is_own = seams.searchsorted((first + last) // 2, "right") - 1 == window
        # Logits, and not chances: a window that lacks the answer may be just as sure of its best.
        sums = logits[window, 1 + firsts, 0] + logits[window, 1 + lasts, 1]
        sums[~is_own | (first_words[first] > last_words[last])] = -np.inf
        best = sums.argmax()
        return sums[best], window, firsts[best], lasts[best]

    _, window, first, last = max(map(best_span, range(len(starts))), key=lambda span: span[0])
    chances = softmax(logits[window].T)[:, 1:]
    start = int(words.starts[first_words[starts[window] + first]])
    end = int(words.ends[last_words[starts[window] + last]])
    score = float(chances[0, first] * chances[1, last])
    return {"answer": context[start:end], "score": score, "start": start, "end": end}
