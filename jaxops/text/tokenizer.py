"""Texts to ids. Each text is tokenised by itself, and the special tokens are put round it here.

So one mechanism cuts texts, makes pairs and slides windows.
"""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import tokenizers

from jaxops._engine.token_lists import Texts, TokenLists, ranges
from jaxops.core.arguments import is_count
from jaxops.text._tokenizer_files import read_definition, read_settings

_SURROGATE = re.compile("[\ud800-\udfff]")
Side = Literal["left", "right"]


class Tokenizer:
    """The tokenizer of a checkpoint's `files`, by relative name, for a model with this `config`.

    Attributes:
        library: the `tokenizers.Tokenizer` that defines the ids. It neither pads nor cuts.
        max_length: the limit that the files state, or None.
    """

    def __init__(self, files: Mapping[str, bytes], config: Any) -> None:
        definition = read_definition(files, config.model_type)
        try:
            self.library: Any = tokenizers.Tokenizer.from_str(json.dumps(definition))
        except Exception as error:  # It raises nothing more exact.
            raise ValueError(f"tokenizer.json cannot be used: {error}") from error
        settings = read_settings(files)
        # A tokenizer that has no limit of its own says about 1e30.
        stated = settings.get("model_max_length")
        self.max_length: int | None = stated if is_count(stated) and stated < 2**31 else None
        self._config, self._side = config, settings.get("truncation_side")
        self._frames = {count: self._find_frame(count) for count in (1, 2)}

    def encode(
        self, items: Sequence[Any], max_length: int, *, prefix: str = "", side: Side | None = None
    ) -> tuple[Texts, np.ndarray]:
        """Texts or pairs, and which were cut. Of a pair, the longer text loses tokens first.

        `prefix` goes before each text, or before the first of a pair. `side` is the end that loses
        tokens, by default the files'.
        """
        if isinstance(items[0], str):
            pieces, room = self.pieces([prefix + text for text in items]), self.room(max_length, 1)
            kept = self.shortened(pieces, np.minimum(pieces.lengths, room), side)
            return self.framed(kept), pieces.lengths > room
        first = self.distinct_pieces([prefix + text for text, _ in items])
        second = self.distinct_pieces([text for _, text in items])
        room = self.room(max_length, 2)
        shorter = np.minimum(np.minimum(first.lengths, second.lengths), room // 2)
        longer = np.minimum(np.maximum(first.lengths, second.lengths), room - shorter)
        lengths = np.where(first.lengths > second.lengths, [longer, shorter], [shorter, longer])
        framed = self.framed(*map(self.shortened, (first, second), lengths, (side, side)))
        return framed, first.lengths + second.lengths > room

    def distinct_pieces(self, texts: Sequence[str]) -> TokenLists:
        """`pieces`, which tokenises a text that comes many times, as a query does, only once."""
        numbers: dict[str, int] = {}
        order = np.array([numbers.setdefault(text, len(numbers)) for text in texts])
        return self.pieces(list(numbers))[order]

    def room(self, max_length: int, parts: int) -> int:
        """For the tokens of that many texts."""
        return max_length - sum(self.special_tokens(parts))

    def pieces(self, texts: Sequence[str]) -> TokenLists:
        """Each text's ids, with no special tokens."""
        encodings = self.library.encode_batch_fast(
            _whole_characters(texts), add_special_tokens=False
        )
        return self._as_lists([encoding.ids for encoding in encodings])

    def located(self, texts: Sequence[str]) -> tuple[TokenLists, list[np.ndarray]]:
        """`pieces`, and for each text where its tokens start and end, `[tokens, 2]`."""
        texts = _whole_characters(texts)
        encodings = self.library.encode_batch(texts, add_special_tokens=False)
        ids = self._as_lists([encoding.ids for encoding in encodings])
        return ids, [np.array(each.offsets, np.int64).reshape(-1, 2) for each in encodings]

    def special_tokens(self, parts: int) -> list[int]:
        """How many come before each of that many texts, and after the last."""
        return [len(ids) for ids, _ in self._frames[parts][0]]

    def framed(self, *parts: TokenLists) -> Texts:
        """Texts or pairs as the model takes them."""
        specials, part_types = self._frames[len(parts)]
        if len(parts) == parts[0].lengths.size == 1 and parts[0].lengths[0]:
            # For one text, the rest would take a tenth of a whole call.
            (before, _), (after, _) = specials
            text = np.array([*before, *parts[0].of(0).tolist(), *after], np.int32)
            return Texts(TokenLists(text, np.zeros(1, np.int64), np.array([text.size])))
        lengths = sum(part.lengths for part in parts) + sum(len(ids) for ids, _ in specials)
        framed = TokenLists.end_to_end(np.empty(np.sum(lengths), np.int32), np.asarray(lengths))
        if not framed.lengths.all():
            raise ValueError("A text is empty, and this tokenizer adds no special token to it.")
        types, at = np.empty_like(framed.tokens), framed.starts.copy()
        for (ids, own_types), part, part_type in itertools.zip_longest(specials, parts, part_types):
            places = at[:, None] + np.arange(len(ids))
            framed.tokens[places], types[places] = ids, own_types
            at += len(ids)
            if part is not None:
                places = ranges(at, part.lengths)
                framed.tokens[places], types[places] = part.joined(), part_type
                at += part.lengths
        has_types = len(parts) > 1 and self._config.token_types > 1
        return Texts(
            framed, TokenLists(types, framed.starts, framed.lengths) if has_types else None
        )

    def shortened(
        self, part: TokenLists, lengths: np.ndarray, side: Side | None = None
    ) -> TokenLists:
        lost = (part.lengths - lengths) * ((side or self._side) == "left")
        return TokenLists(part.tokens, part.starts + lost, lengths)

    def _as_lists(self, lists: list[list[int]]) -> TokenLists:
        lengths = np.fromiter(map(len, lists), np.int64, len(lists))
        tokens = np.fromiter(itertools.chain.from_iterable(lists), np.int32, lengths.sum())
        if tokens.size and tokens[tokens.argmax()] >= self._config.vocab_size:
            raise ValueError(
                f"The tokenizer gave the id {tokens.max()}, but the model has "
                f"{self._config.vocab_size} words. They do not belong together."
            )
        return TokenLists.end_to_end(tokens, lengths)

    def _find_frame(self, count: int) -> tuple[list[tuple[list[int], list[int]]], list[int]]:
        """The ids and types of the special tokens around `count` texts, and those texts' types."""
        word = self.pieces(["a"]).tokens.tolist()
        (sample,) = self.library.encode_batch([("a", "a") if count == 2 else "a"])
        ids, types, specials, part_types = list(sample.ids), list(sample.type_ids), [], []
        for _ in range(count):
            start = next(i for i in range(len(ids)) if ids[i : i + len(word)] == word)
            specials.append((ids[:start], types[:start]))
            part_types.append(types[start])
            ids, types = ids[start + len(word) :], types[start + len(word) :]
        return [*specials, (ids, types)], part_types


def _whole_characters(texts: Sequence[str]) -> list[str]:
    """A lone surrogate becomes U+FFFD, which keeps every index."""
    return [text if text.isascii() else _SURROGATE.sub("\ufffd", text) for text in texts]
