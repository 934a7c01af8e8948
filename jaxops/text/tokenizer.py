"""Texts to ids. Each text is tokenised by itself, and the special tokens are put round it here.

So one mechanism cuts texts, makes pairs and slides windows.
"""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxops._engine.token_lists import Texts, TokenLists
from jaxops.text._chat import Chat
from jaxops.text._excerpts import Excerpts
from jaxops.text._inputs import TextError
from jaxops.text._tokenizer_files import Side, load
from jaxops.text._word_table import interleave, make_word_table

NO_LIMIT = 2**31 - 1


class _Frame(NamedTuple):
    """The special tokens before each text of a pair, or a lone one, and after the last."""

    ids: list[list[int]]
    types: list[list[int]]
    text_types: list[int]
    # Whether the model is to get types, and any is not 0.
    has_types: bool


class Tokenizer:
    """The tokenizer of a checkpoint's `files`, by relative name, for a model with this `config`.

    With a `chat`, `encode` goes through that template. Any number of threads may call it at once.

    Attributes:
        library: the `tokenizers.Tokenizer` that defines the ids. It neither pads nor cuts.
        max_length: the limit that the files state, sentence-transformers' before the tokenizer's
            own, or None.
    """

    def __init__(self, files: Mapping[str, bytes], config: Any, chat: Chat | None = None) -> None:
        loaded = load(files, config)
        self.chat, self.named_tokens, self.pads_left = chat, loaded.named_tokens, loaded.pads_left
        self.library, self.max_length = loaded.library, loaded.max_length
        self._side, self._vocab_size = loaded.truncation_side, config.vocab_size
        self._excerpts = Excerpts(self.library, loaded.definition)
        self._table = make_word_table(self.library, loaded.definition)
        has_types = loaded.gives_types and config.token_types > 1
        self._frames = {count: self._find_frame(count, has_types) for count in (1, 2)}

    def encode(
        self, items: Sequence[Any], max_length: int, *, prefix: str = "", side: Side | None = None
    ) -> tuple[Texts, np.ndarray]:
        """Texts or pairs, and which were cut. Of a pair, the longer text loses tokens first.

        `prefix` goes before each text, or before the first of a pair. `side` is the end that loses
        tokens, by default the files'. In a chat the prefix is a message of its own, and the whole
        conversation is cut as one text.
        """
        if self.chat:
            return self._encode_chats(self.chat, items, max_length, prefix, side)
        if not isinstance(items[0], str):
            return self._encode_pairs(items, self.room(max_length, 2), prefix, side)
        room = self.room(max_length, 1)
        pieces = self.pieces(_prefixed(prefix, items), room + 1, side)
        if (is_long := pieces.lengths > room).any():
            pieces = self.shortened(pieces, np.minimum(pieces.lengths, room), side)
        return self.framed(pieces), is_long

    def room(self, max_length: int, parts: int) -> int:
        """For the tokens of that many texts."""
        return max_length - sum(self.special_tokens(parts))

    def special_tokens(self, parts: int) -> list[int]:
        """How many come before each of that many texts, and after the last."""
        return [*map(len, self._frames[parts].ids)]

    def pieces(
        self, texts: Sequence[str], limit: int = NO_LIMIT, side: Side | None = None
    ) -> TokenLists:
        """Each text's ids, with no special tokens. What `side` loses past `limit` costs nothing."""
        limit, from_end = min(limit, NO_LIMIT), (side or self._side) == "left"
        if not self._table:
            return self._from_library(texts, limit, from_end)
        found, others = self._table.encode(list(texts), limit, from_end)
        if not others:
            return found
        rest = self._from_library([texts[index] for index in others], limit, from_end)
        found.starts[others], found.lengths[others] = rest.starts + found.tokens.size, rest.lengths
        return dataclasses.replace(found, tokens=np.concatenate([found.tokens, rest.tokens]))

    def distinct_pieces(
        self,
        texts: Sequence[str],
        limit: int = NO_LIMIT,
        side: Side | None = None,
        prefix: str = "",
    ) -> TokenLists:
        """`pieces`, which tokenises a text that comes many times, as a query does, only once."""
        numbers = dict(zip(dict.fromkeys(texts), itertools.count()))
        pieces = self.pieces(_prefixed(prefix, list(numbers)), limit, side)
        return pieces[np.fromiter(map(numbers.__getitem__, texts), np.int64, len(texts))]

    def located(
        self, texts: Sequence[str], limit: int = NO_LIMIT
    ) -> tuple[TokenLists, list[np.ndarray]]:
        """Each text's first `limit` ids, and where those start and end in it, `[tokens, 2]`."""
        encodings = self._excerpts.encode(texts, limit, offsets=True)
        offsets = [np.array(each.offsets[:limit], np.int64).reshape(-1, 2) for each in encodings]
        return TokenLists.of_lists([each.ids[:limit] for each in encodings]), offsets

    def shortened(
        self, part: TokenLists, lengths: np.ndarray, side: Side | None = None
    ) -> TokenLists:
        is_left = (side or self._side) == "left"
        starts = part.starts + part.lengths - lengths if is_left else part.starts
        return TokenLists(part.tokens, starts, lengths)

    def framed(self, *parts: TokenLists, items: np.ndarray | None = None) -> Texts:
        """Texts or pairs as the model takes them. An error names one by its entry in `items`."""
        frame = self._frames[len(parts)]
        self._check(ids := interleave(frame.ids, parts), items)
        if not frame.has_types:
            return Texts(ids)
        types = [
            dataclasses.replace(part, tokens=np.full(part.tokens.size, own, np.int32))
            for part, own in zip(parts, frame.text_types, strict=True)
        ]
        return Texts(ids, interleave(frame.types, types))

    def _encode_pairs(
        self, pairs: Sequence[Any], room: int, prefix: str, side: Side | None
    ) -> tuple[Texts, np.ndarray]:
        firsts, seconds = zip(*pairs, strict=True)
        first = self.distinct_pieces(firsts, room + 1, side, prefix)
        second = self.distinct_pieces(seconds, room + 1, side)
        is_first_longer, limit = first.lengths > second.lengths, room + 1
        # An odd token goes to the longer text. If both are cut, read on until one of them ends.
        (tied,) = ((first.lengths > room) & (second.lengths > room) & bool(room % 2)).nonzero()
        while tied.size:
            limit *= 4
            a = self.distinct_pieces(
                [firsts[i] for i in tied.tolist()], limit, side, prefix
            ).lengths
            b = self.distinct_pieces([seconds[i] for i in tied.tolist()], limit, side).lengths
            is_first_longer[tied] = a > b
            tied = tied[np.minimum(a, b) == limit]
        shorter = np.minimum(np.minimum(first.lengths, second.lengths), room // 2)
        longer = np.minimum(np.maximum(first.lengths, second.lengths), room - shorter)
        lengths = np.where(is_first_longer, [longer, shorter], [shorter, longer])
        framed = self.framed(*map(self.shortened, (first, second), lengths, (side, side)))
        return framed, first.lengths + second.lengths > room

    def _encode_chats(
        self, chat: Chat, items: Sequence[Any], max_length: int, prompt: str, side: Side | None
    ) -> tuple[Texts, np.ndarray]:
        """The template writes the special tokens itself."""
        parts = 1 if isinstance(items[0], str) else 2
        chat.check(parts, prompt)
        pieces = self.pieces(chat.render(items, prompt, self.named_tokens), max_length + 1, side)
        kept = self.shortened(pieces, np.minimum(pieces.lengths, max_length), side)
        ids = interleave([[], []], [kept])
        if (is_full := ids.lengths == max_length).any():
            opening, ending = self._template_ends(chat, parts, prompt)
            ending = ending if chat.keeps_ending else []
            if (fixed := len(ending) + opening * ((side or self._side) != "left")) >= max_length:
                raise ValueError(
                    f"The chat template and the prompt take {fixed} tokens, so a max_length of "
                    f"{max_length} leaves none for the text."
                )
            places = ids.starts[is_full, None] + np.arange(max_length - len(ending), max_length)
            ids.tokens[places] = ending
        self._check(ids)
        return Texts(ids), pieces.lengths > max_length

    def _template_ends(self, chat: Chat, parts: int, prompt: str) -> tuple[int, list[int]]:
        """How many tokens come before the texts, and those after them: what two samples share."""
        samples = chat.render([("0",) * parts, ("1 2 3 4",) * parts], prompt, self.named_tokens)
        pieces = self.pieces(samples)
        a, b = pieces.of(0).tolist(), pieces.of(1).tolist()
        return len(_shared_start(a, b)), _shared_start(a[::-1], b[::-1])[::-1]

    def _from_library(self, texts: Sequence[str], limit: int, from_end: bool) -> TokenLists:
        kept = slice(-limit, None) if from_end else slice(limit)
        encodings = self._excerpts.encode(texts, limit, from_end=from_end)
        return TokenLists.of_lists([each.ids[kept] for each in encodings])

    def _check(self, ids: TokenLists, items: np.ndarray | None = None) -> None:
        def error(index: Any, cause: str) -> TextError:
            return TextError(int(index if items is None else items[index]), cause)

        if not ids.lengths.all():
            raise error(ids.lengths.argmin(), "is empty, and this tokenizer adds no special token.")
        # As Gemma's for images, some tokenizers have tokens that their own model lacks.
        if ids.tokens.size and ids.tokens[place := ids.tokens.argmax()] >= self._vocab_size:
            token = int(ids.tokens[place])
            raise error(
                ids.starts.searchsorted(place, "right") - 1,
                f"has the token {self.library.id_to_token(token)!r} with the id {token}, but the "
                f"model has {self._vocab_size} words.",
            )

    def _find_frame(self, count: int, has_types: bool) -> _Frame:
        sample = self.library.encode(*["a"] * count)
        texts, types = sample.sequence_ids, sample.type_ids
        if not {*range(count)} <= {*texts}:
            raise ValueError('The tokenizer gives no token for the text "a", so it cannot be used.')
        # A text's tokens are neighbours.
        starts = sorted(map(texts.index, range(count)))
        stops = [start + texts.count(texts[start]) for start in starts]
        gaps = [*map(slice, [0, *stops], [*starts, None])]
        return _Frame(
            [sample.ids[gap] for gap in gaps],
            [types[gap] for gap in gaps],
            [types[start] for start in starts],
            has_types and any(types),
        )


def _shared_start(a: list[int], b: list[int]) -> list[int]:
    pairs = zip(a, b, strict=False)
    return [x for x, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]


def _prefixed(prefix: str, texts: Sequence[str]) -> Sequence[str]:
    return list(map(prefix.__add__, texts)) if prefix else texts
