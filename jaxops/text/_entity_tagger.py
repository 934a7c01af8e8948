"""The named entities in a text."""

import itertools
import re
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxops.models import AutoModelForTokenClassification
from jaxops.text._inputs import read_texts
from jaxops.text._scores import labels_of, softmax
from jaxops.text._windows import slide
from jaxops.text._words import find_words
from jaxops.text.request import Request
from jaxops.text.task import Task
from jaxops.text.tokenizer import NO_LIMIT, Side

# A space, as SentencePiece and byte-level vocabularies write it.
_MARKERS = "\u2581\u0120"
_PREFIXED = re.compile("([BIMELSU])(?:[-_](.+))?")


class EntityTagger(Task):
    """A word takes its first piece's label, and words group as BIO, BIOES or BILOU tags say.

    A long text is read in overlapping windows. Each token goes by the one that it is deepest in.
    """

    def __call__(self, texts: str | Iterable[str]) -> Any:
        """For each text, a list of `{"entity_group", "score", "word", "start", "end"}`."""
        results = self._answer(read_texts("texts", texts))
        return results[0] if isinstance(texts, str) else results

    @classmethod
    def _auto_class(cls, files: Mapping[str, bytes]) -> Any:
        return AutoModelForTokenClassification

    def _encode(self, texts: Sequence[str], side: Side | None) -> Request:
        room = self._tokenizer.room(self.max_length, 1)
        pieces, offsets = self._tokenizer.located(texts, room + 1 if self._too_long else NO_LIMIT)
        is_cut = self._too_long == "truncate"
        windows = slide(pieces, room, only_first=is_cut)
        skipped = self._tokenizer.special_tokens(1)[0]
        tags = read_tags(labels_of(self.model.config))

        def decode(logits: list[np.ndarray]) -> Iterator[list[dict[str, Any]]]:
            for item, own in enumerate(windows.by_item()):
                shares = itertools.pairwise(windows.seams(own))
                parts = zip(
                    logits[own.start : own.stop], windows.starts[own] - skipped, shares, strict=True
                )
                scores = softmax(np.concatenate([x[a - at : b - at] for x, at, (a, b) in parts]))
                ids, spans = pieces.of(item)[: len(scores)], offsets[item][: len(scores)]
                is_marker = self._find_markers(texts[item], ids, spans)
                yield list(_entities(texts[item], spans, is_marker, scores, tags))

        framed = self._tokenizer.framed(windows.pieces, items=windows.items)
        return Request(
            framed, lambda x: list(decode(x)), pieces.lengths > room, windows.items, is_cut
        )

    def _find_markers(self, text: str, ids: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Which tokens are a lone space. Their offsets may be those of the next character."""
        is_marker = np.zeros(len(ids), bool)
        for marker in _MARKERS:
            found = np.flatnonzero(ids == self._tokenizer.library.token_to_id(marker))
            is_marker[found] = [text[start:end] != marker for start, end in offsets[found].tolist()]
        return is_marker


class Tag(NamedTuple):
    """What a label says of a word: its entity's type or None, and whether it is first or last."""

    group: str | None
    begins: bool = False
    ends: bool = False


def read_tags(labels: list[str]) -> list[Tag]:
    prefixed = {label: match for label in labels if (match := _PREFIXED.fullmatch(label))}
    # Beside plain names, such as PHONE, the first letter of E-MAIL is no prefix.
    has_scheme = {*labels} - {*prefixed} <= {"O"} or any(
        match[1] in "BI" and match[2] for match in prefixed.values()
    )

    def read(label: str) -> Tag:
        if has_scheme and label in prefixed:
            prefix, group = prefixed[label].groups("ENTITY")
        else:
            prefix, group = "I", label
        return Tag(None if group == "O" else group, prefix in "BSU", prefix in "ELSU")

    return list(map(read, labels))


def _entities(
    text: str, offsets: np.ndarray, is_marker: np.ndarray, scores: np.ndarray, tags: list[Tag]
) -> Iterator[dict[str, Any]]:
    words = find_words(text, offsets * ~is_marker[:, None])
    labels = scores.argmax(-1)
    # A marker just before a word is its first piece. Some taggers learn the word's label there.
    # Others learn O, as for any space, and then the next piece has the label.
    is_entity = np.array([tag.group is not None for tag in tags])[labels]
    before = np.maximum(words.firsts - 1, 0)
    has_label = (is_marker & is_entity)[before] & (offsets[before, 1] >= words.starts)
    firsts = np.where(has_label, before, words.firsts)
    chances = scores[firsts].max(-1).tolist()
    for group, first, last in groups([tags[label] for label in labels[firsts].tolist()]):
        start, end = int(words.starts[first]), int(words.ends[last])
        yield {
            "entity_group": group,
            "score": statistics.fmean(chances[first : last + 1]),
            "word": text[start:end],
            "start": start,
            "end": end,
        }


def groups(tags: list[Tag]) -> Iterator[tuple[str, int, int]]:
    """Each entity's type, and its first and last word."""
    first = 0
    for last, (tag, following) in enumerate(itertools.pairwise([*tags, Tag(None, begins=True)])):
        if tag.ends or following.begins or following.group != tag.group:
            if tag.group is not None:
                yield tag.group, first, last
            first = last + 1
