"""The span of a context that answers a question."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxops.models._auto import AutoModelForQuestionAnswering
from jaxops.text._inputs import read_texts
from jaxops.text._job import Encoded, Job
from jaxops.text._scores import softmax
from jaxops.text._windows import slide, trimmed

_LONGEST_ANSWER = 30


class QuestionAnswerer(Job):
    """Finds the best span of at most 30 tokens. A long context is read in overlapping windows."""

    _auto = AutoModelForQuestionAnswering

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
        results = self._run_for_list(list(zip(first, second, strict=True)), self._in_windows)
        return results[0] if isinstance(questions, str) and isinstance(contexts, str) else results

    def _in_windows(self, pairs: Sequence[tuple[str, str]]) -> Encoded:
        tokenizer, room = self._tokenizer, self._tokenizer.room(self.max_length, 2)
        asked = tokenizer.distinct_pieces([question for question, _ in pairs])
        pieces, offsets = tokenizer.located([context for _, context in pairs])
        is_long = asked.lengths + pieces.lengths > room
        # A long context gets at least half of the room.
        kept = np.minimum(
            asked.lengths, np.maximum(room // 2, room - np.maximum(pieces.lengths, 1))
        )
        windows = slide(pieces, room - kept, only_first=self._too_long == "truncate")
        skipped = kept + sum(tokenizer.special_tokens(2)[:2])

        def decode(logits: np.ndarray) -> Iterator[dict[str, Any]]:
            for item, own in enumerate(windows.by_item()):
                context, size = pairs[item][1], windows.pieces.lengths[own[0]]
                score, start, end = 0.0, 0, 0
                if size:
                    found = [_best_span(logits[w], skipped[item], size) for w in own]
                    best = int(np.argmax([score for score, _, _ in found]))
                    score, first, last = found[best]
                    spans = offsets[item][windows.starts[own[best]] :]
                    start, end = trimmed(context, spans[first, 0], spans[last, 1])
                yield {"answer": context[start:end], "score": score, "start": start, "end": end}

        framed = tokenizer.framed(tokenizer.shortened(asked, kept)[windows.items], windows.pieces)
        is_cut = self._too_long == "truncate" or kept < asked.lengths
        return Encoded(framed, lambda x: list(decode(x)), is_long, windows.items, is_cut)


def _best_span(logits: np.ndarray, skipped: int, size: int) -> tuple[float, int, int]:
    """The score, and the first and last of the `size` tokens that follow the `skipped` ones."""
    starts, ends = softmax(logits[np.r_[0, skipped : skipped + size]].T.astype(float))[:, 1:]
    reachable = np.lib.stride_tricks.sliding_window_view(
        np.pad(ends, (0, _LONGEST_ANSWER - 1)), _LONGEST_ANSWER
    )
    scores = starts[:, None] * reachable
    first, more = divmod(int(scores.argmax()), _LONGEST_ANSWER)
    return float(scores[first, more]), first, first + more
