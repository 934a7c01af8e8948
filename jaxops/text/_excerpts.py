"""Tokenises only as much of a long text as its first or last tokens depend on.

An excerpt's tokens may be wrong near the edge at which it was cut from its text. They are the
text's own beyond any boundary that no token can span: one between two of the pre-tokenizer's
words, or one inside a word where the vocabulary has no token for the characters around it.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxops.text._tokenizer_steps import (
    LLAMA_WORDS,
    Step,
    is_local,
    model_kind,
    normalize,
    steps_of,
)

_SURROGATE = re.compile("[\ud800-\udfff]")
# The first excerpt has this many characters for each token, and each later one is larger.
_CHARACTERS_PER_TOKEN, _GROWTH = 6, 4
# So many tokens at the edge are disregarded, since the edge may change how they are normalised.
_MARGIN = 16
# How many places are tried for an edge or a boundary before the excerpt grows.
_TRIES = 64


class Excerpts:
    def __init__(self, library: Any, definition: Step) -> None:
        self._library = library
        splitters = steps_of(definition.get("pre_tokenizer"))
        self._is_local = all(map(is_local, steps_of(definition.get("normalizer")) + splitters))
        # A run of spaces, marks or control characters is treated as a whole, so no excerpt ends in
        # one. Nor in digits, where they are grouped in threes from the start of their run.
        groups_digits = any(step.get("pattern") == {"Regex": LLAMA_WORDS} for step in splitters)
        self._runs = "CMZN" if groups_digits else "CMZ"
        added = library.get_added_tokens_decoder().values()
        self._added = [token.content for token in added]
        self._normalized = [
            normalize(library, token.content) for token in added if token.normalized
        ]
        self._reach = 2 * max(map(len, self._added + self._normalized), default=0)
        self._longest = _longest_tokens(definition["model"])
        self._rounds_scores = _rounds_scores(definition["model"])

    def encode(
        self, texts: Sequence[str], limit: int, *, from_end: bool = False, offsets: bool = False
    ) -> list[Any]:
        """For each text, an `Encoding` whose first or last `limit` tokens are the text's."""
        library = self._library
        encodings: list[Any] = [None] * len(texts)
        pending, size = list(range(len(texts))), _CHARACTERS_PER_TOKEN * (limit + 4 * _MARGIN)
        while pending:
            excerpts = {i: self._excerpt(texts[i], size, from_end) for i in pending}
            is_cut = {i for i in pending if len(excerpts[i]) < len(texts[i])}
            # The quicker call gives nothing but ids.
            encode = library.encode_batch if offsets or is_cut else library.encode_batch_fast
            found = encode(_whole_characters(excerpts.values()), add_special_tokens=False)
            for index, encoding in zip(pending, found, strict=True):
                encodings[index] = encoding
            pending = [i for i in is_cut if not self._is_settled(encodings[i], limit, from_end)]
            size *= _GROWTH
        return encodings

    def _excerpt(self, text: str, size: int, from_end: bool) -> str:
        """At least `size` characters, or the whole text if that is not much more."""
        while self._is_local and 2 * size < len(text):
            for length in range(size, size + _TRIES):
                edge = len(text) - length if from_end else length
                outermost = text[edge if from_end else edge - 1]
                is_in_run = unicodedata.category(outermost)[0] in self._runs
                if not is_in_run and not self._splits_added_token(text, edge):
                    return text[edge:] if from_end else text[:edge]
            size *= 2
        return text

    def _splits_added_token(self, text: str, edge: int) -> bool:
        halves = text[max(edge - self._reach, 0) : edge], text[edge : edge + self._reach]
        normalized = (normalize(self._library, half) for half in _whole_characters(halves))
        return _spans(self._added, *halves) or _spans(self._normalized, *normalized)

    def _is_settled(self, encoding: Any, limit: int, from_end: bool) -> bool:
        """Whether the excerpt has a boundary between its `limit` tokens and its edge."""
        count = len(encoding)
        if count <= limit + _MARGIN:
            return False
        last, margin = (count - limit, _MARGIN) if from_end else (limit - 1, count - _MARGIN - 1)
        if encoding.token_to_word(last) != encoding.token_to_word(margin):
            return True
        if not self._longest or (from_end and self._rounds_scores):
            return False
        tokens = encoding.tokens[_MARGIN:] if from_end else encoding.tokens[:-_MARGIN]
        first, step = (len(tokens) - limit, -1) if from_end else (limit, 1)
        reach = max(self._longest.values())
        for boundary in range(first, first + step * _TRIES, step):
            before = "".join(tokens[max(boundary - reach, 0) : max(boundary, 0)])[-reach:]
            after = "".join(tokens[boundary : boundary + reach])[:reach]
            if len(before if from_end else after) < reach:
                return False
            if not self._vocabulary_spans(before, after):
                return True
        return False

    def _vocabulary_spans(self, before: str, after: str) -> bool:
        find = self._library.model.token_to_id
        return any(
            find(before[-left:] + after[:right]) is not None
            for left in range(1, len(before) + 1)
            for right in range(1, self._longest.get(before[-left], 0) - left + 1)
        )


def _longest_tokens(model: Step) -> dict[str, int]:
    """The greatest length of a token, by its first character.

    Empty unless a word's tokens spell it out and depend on nothing but the characters they cover.
    """
    kind = model_kind(model)
    if kind == "Unigram" and not model.get("byte_fallback"):
        tokens = [token for token, _ in model["vocab"]]
    elif kind == "BPE" and not model.get("continuing_subword_prefix"):
        tokens = [] if model.get("end_of_word_suffix") else model["vocab"]
    else:
        tokens = []
    return {token[:1]: len(token) for token in sorted(tokens, key=len)}


def _rounds_scores(model: Step) -> bool:
    """Whether rounding may break a tie between tokens by all that comes before them in their word.

    Unigram adds up a word's scores in float64, which is exact for SentencePiece's float32 ones.
    """
    if model_kind(model) != "Unigram":
        return False
    scores = np.array([score for _, score in model["vocab"]], np.float64)
    # A trip through JSON may change the last bit, which the sums lose within the margin.
    return not np.allclose(scores, scores.astype(np.float32), rtol=2**-51, atol=0)


def _spans(tokens: list[str], before: str, after: str) -> bool:
    """Whether any of the tokens lies partly in each."""
    text, edge = before + after, len(before)
    return any(
        token in text[max(edge - len(token) + 1, 0) : edge + len(token) - 1] for token in tokens
    )


def _whole_characters(texts: Iterable[str]) -> list[str]:
    """A lone surrogate becomes U+FFFD, which keeps every index."""
    return [text if text.isascii() else _SURROGATE.sub("\ufffd", text) for text in texts]
