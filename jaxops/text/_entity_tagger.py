"""The named entities in a text."""

import itertools
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxops.models._auto import AutoModelForTokenClassification
from jaxops.text._inputs import read_texts
from jaxops.text._job import Encoded, Job
from jaxops.text._scores import labels_of, softmax
from jaxops.text._windows import slide, trimmed


class EntityTagger(Job):
    """A word takes its first piece's label, and `B-` or a change of type starts an entity.

    A long text is read in overlapping windows. Each token goes by the one that it is deepest in.
    """

    _auto = AutoModelForTokenClassification

    def __call__(self, texts: str | Iterable[str]) -> Any:
        """For each text, a list of `{"entity_group", "score", "word", "start", "end"}`."""
        results = self._run_for_list(read_texts("texts", texts), self._in_windows)
        return results[0] if isinstance(texts, str) else results

    def _in_windows(self, texts: Sequence[str]) -> Encoded:
        pieces, offsets = self._tokenizer.located(texts)
        room = self._tokenizer.room(self.max_length, 1)
        is_cut = self._too_long == "truncate"
        windows = slide(pieces, room, only_first=is_cut)
        skipped, labels = self._tokenizer.special_tokens(1)[0], labels_of(self.model.config)

        def decode(logits: np.ndarray) -> Iterator[list[dict[str, Any]]]:
            for item, own in enumerate(windows.by_item()):
                starts, size = windows.starts[own], windows.pieces.lengths[own[0]]
                # Neighbours meet in the middle of their overlap.
                edges = [0, *(starts[1:] + starts[:-1] + size) // 2, starts[-1] + size]
                parts = zip(logits[own], starts - skipped, itertools.pairwise(edges), strict=True)
                scores = softmax(np.concatenate([x[a - at : b - at] for x, at, (a, b) in parts]))
                ids = pieces.tokens[pieces.starts[item] :][: len(scores)].tolist()
                spans = offsets[item][: len(scores)]
                firsts = self._first_pieces(texts[item], ids, spans[:, 0].tolist())
                yield list(_entities(texts[item], spans, firsts, scores, labels))

        framed = self._tokenizer.framed(windows.pieces)
        return Encoded(
            framed, lambda x: list(decode(x)), pieces.lengths > room, windows.items, is_cut
        )

    def _first_pieces(self, text: str, ids: list[int], starts: list[int]) -> list[int]:
        """The tokens that start a word. Unless the vocabulary marks them, spaces do."""
        library = self._tokenizer.library
        continuation = getattr(library.model, "continuing_subword_prefix", None)

        def continues(token: str, start: int) -> bool:
            if continuation:
                return token.startswith(continuation) and token != continuation
            return (
                start > 0
                and " " not in text[start - 1 : start + 1]
                and token not in ("<unk>", "[UNK]")
            )

        tokens = enumerate(zip(map(library.id_to_token, ids), starts, strict=True))
        return [index for index, token in tokens if index == 0 or not continues(*token)]


def _entities(
    text: str, spans: np.ndarray, firsts: list[int], scores: np.ndarray, labels: list[str]
) -> Iterator[dict[str, Any]]:
    groups: list[tuple[str, list[range]]] = []
    for word in itertools.starmap(range, itertools.pairwise([*firsts, len(spans)])):
        label = labels[scores[word[0]].argmax()]
        kind = label[2:] if label.startswith(("B-", "I-")) else label
        if not groups or groups[-1][0] != kind or label.startswith("B-"):
            groups.append((kind, []))
        groups[-1][1].append(word)
    for kind, words in groups:
        start, end = trimmed(text, spans[words[0][0], 0], spans[words[-1][-1], 1])
        if kind != "O" and start < end:
            label = labels[scores[words[0][0]].argmax()]
            yield {
                "entity_group": label[2:] if label[1:2] == "-" else label,
                "score": statistics.fmean(float(scores[word[0]].max()) for word in words),
                "word": text[start:end],
                "start": start,
                "end": end,
            }
