"""Where a text's tokens lie in it, for versions of `tokenizers` that do not say.

Tokens and text are folded alike, past all that a normaliser may change, and then matched in order.
"""

import functools
import itertools
import json
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

# A byte-level vocabulary shows each byte as itself if that prints, and otherwise from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(256 + i): b for i, b in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}
_SPACE = "\u2581"  # As SentencePiece shows it.
# How far past an unknown token the next one is looked for, in bytes.
_LONGEST_UNKNOWN = 4096


class Aligner:
    def __init__(self, definition: dict[str, Any], id_to_token: Callable[[int], str]) -> None:
        model = definition["model"]
        self.token = id_to_token
        self.continuation: str = model.get("continuing_subword_prefix") or ""
        unknown = model.get("unk_id")
        self.unknown = model.get("unk_token") if unknown is None else id_to_token(unknown)
        splitting = json.dumps(definition.get("pre_tokenizer"))
        self._is_byte_level = "ByteLevel" in splitting
        self._drops_spaces = "WhitespaceSplit" in splitting
        self._composes = '"NFC"' in json.dumps(definition.get("normalizer"))
        self._added = {token["content"] for token in definition.get("added_tokens", ())}

    def offsets(self, text: str, ids: Sequence[int]) -> list[tuple[int, int]]:
        by_character = self._folded_characters(text)
        owners = [index for index, part in enumerate(by_character) for _ in part] + [len(text)]
        folded, pieces = b"".join(by_character), [self._piece(index) for index in ids]
        offsets: list[tuple[int, int]] = []
        at = 0
        for index, piece in enumerate(pieces):
            previous_end = offsets[-1][1] if index else 0
            if piece == b"":
                offsets.append(self._unseen(ids[index], previous_end, owners[at]))
                continue
            later = pieces[index + 1 : index + 9]
            if piece is None and not self.continuation:
                # An unknown token may stand for accents alone, which folding has dropped.
                gap = text[previous_end : owners[at]]
                marks = sum(1 for _ in itertools.takewhile(unicodedata.combining, gap))
                is_next_known = folded.startswith(next(filter(None, later), b"\0"), at)
                if marks and (marks < len(gap) or is_next_known or at == len(folded)):
                    offsets.append((previous_end, previous_end + marks))
                    continue
            if piece is not None and folded.startswith(piece, at):
                end = at + len(piece)
            elif self.continuation:  # WordPiece gives up on a whole word.
                stop = _end_of_word(text, owners[at])
                end = next((i for i in range(at, len(folded)) if owners[i] >= stop), len(folded))
            else:
                end = self._start_of_next(folded, at, later, text, owners)
            offsets.append((owners[at], owners[end - 1] + 1 if end > at else owners[at]))
            at = end
        return offsets

    def _unseen(self, index: int, previous_end: int, next_start: int) -> tuple[int, int]:
        """Where a token lies of which folding leaves nothing: an accent, or a space."""
        if self._is_byte_level:
            return next_start, next_start
        if marks := len(self.token(index).strip(_SPACE)):
            return previous_end, min(previous_end + marks, next_start)
        # A space that the tokenizer has put in counts as the character after it.
        return next_start, next_start + (self._drops_spaces or next_start == 0)

    def _folded_characters(self, text: str) -> list[bytes]:
        if not self._is_byte_level:
            return list(map(_folded, text))
        parts = list(text)
        for index in range(len(text) - 1, 0, -1) if self._composes else ():
            if unicodedata.combining(text[index]):  # A mark goes with the letter before it.
                parts[index - 1], parts[index] = parts[index - 1] + parts[index], ""
        if self._composes:
            parts = [unicodedata.normalize("NFC", part) for part in parts]
        return [part.encode().replace(b" ", b"") for part in parts]

    def _piece(self, index: int) -> bytes | None:
        token = self.token(index)
        if token == self.unknown:
            return None
        if self._is_byte_level:
            raw = token.encode() if token in self._added else bytes(map(_BYTES.__getitem__, token))
            return raw.replace(b" ", b"")
        if len(token) == 6 and token.startswith("<0x"):
            return bytes([int(token[3:5], 16)])
        bare = token.removeprefix(self.continuation) or token
        return b"".join(map(_folded, bare.replace(_SPACE, "")))

    @staticmethod
    def _start_of_next(
        folded: bytes, at: int, later: list[bytes | None], text: str, owners: list[int]
    ) -> int:
        """An unknown run ends where the next known token starts, or else at a space."""
        following = next(filter(None, later), None)
        end = folded.find(following, at + 1, at + _LONGEST_UNKNOWN) if following else len(folded)
        end = min(at + 1, len(folded)) if end < 0 else end
        gaps = (i for i in range(at + 1, end) if " " in text[owners[i - 1] : owners[i]])
        return next(gaps, end)


@functools.cache
def _folded(character: str) -> bytes:
    plain = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    lost = ("Mn", "Cc", "Cf", "Co", "Zs", "Zl", "Zp")
    return "".join(
        c for c in plain if unicodedata.category(c) not in lost and c != "\ufffd"
    ).encode()


def _end_of_word(text: str, start: int) -> int:
    """As BERT splits: a mark of punctuation or an ideograph is a word by itself."""

    def stands_alone(character: str) -> bool:
        is_symbol = character.isascii() and character.isprintable() and not character.isalnum()
        is_ideograph = unicodedata.name(character, "").startswith("CJK ")
        return is_symbol or is_ideograph or unicodedata.category(character).startswith("P")

    if start >= len(text) or stands_alone(text[start]):
        return start + 1
    ends = (i for i in range(start, len(text)) if text[i].isspace() or stands_alone(text[i]))
    return next(ends, len(text))


def trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    """A span without the spaces that some tokenizers count as part of a token."""
    part = text[start:end]
    start += len(part) - len(part.lstrip())
    return int(start), int(start + len(part.strip()))
