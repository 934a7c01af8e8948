"""Remembers the ids of each word, so that `tokenizers` sees only the words that are new.

Here a word is a piece of text with the white space before it, such as " cat,". A text is split
only where its tokenizer's definition shows that the pieces have the same ids apart as together.
"""

import functools
import importlib
import importlib.util
import itertools
import re
import string
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxops._engine.token_lists import TokenLists, ranges
from jaxops.text._tokenizer_steps import (
    SPACE_MARK,
    Step,
    is_local,
    model_kind,
    normalize,
    splits_words,
    steps_of,
)

_MODULE = "jaxops._word_table"
extension: Any = importlib.import_module(_MODULE) if importlib.util.find_spec(_MODULE) else None

# Each code point below this has flags of its own, and the rest share one entry.
_CODE_POINTS = 0x10000
# New words are tokenised in groups, each of which is one task for the library's threads.
_GROUP = 64
_SPACES = " \t\n\r"
_IDEOGRAPHS = np.r_[0x3400:0x4DC0, 0x4E00:0xA000]
_KANA = np.r_[0x3040:0x3100]
# Thai, Lao, Tibetan, Myanmar and Khmer.
_OTHER_UNSPACED = np.r_[0x0E00:0x10A0, 0x1780:0x1800]
_BEFORE_SPACE = re.compile(rf"[^\s{SPACE_MARK}](?=[\s{SPACE_MARK}])")
# Unicode files these as letters, but they join the character before them as marks do.
_JOINING_LETTERS = "\u0e33\u0eb3\uff9e\uff9f"


class WordTable:
    def __init__(self, library: Any, flags: np.ndarray, splitters: list[Step]) -> None:
        self._library, self._table = library, extension.WordTable(flags)
        self._separator = _find_separator(library, splitters)

    def encode(self, texts: list[str], limit: int, from_end: bool) -> tuple[TokenLists, list[int]]:
        """The first or last `limit` ids of each text, and which texts are left out.

        Those are the ones that the table cannot serve, as for a very long word. They have no ids.
        """
        lists, left_out = self._table.encode(texts, limit, from_end, self._tokenize)
        return _token_lists(*lists), left_out

    def _tokenize(self, words: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """The library spends more on each text than on a word, so words go many to a text."""
        if self._separator and words[_GROUP:]:
            mark, mark_id = self._separator
            groups = (words[start : start + _GROUP] for start in range(0, len(words), _GROUP))
            ids, _ = self._ids_of([mark.join(group) + mark for group in groups])
            # There are more of them if a word holds one itself.
            if (ends := np.flatnonzero(ids == mark_id)).size == len(words):
                return np.delete(ids, ends), np.diff(ends, prepend=-1) - 1
        return self._ids_of(words)

    def _ids_of(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        encodings = self._library.encode_batch_fast(texts, add_special_tokens=False)
        lists = TokenLists.of_lists([encoding.ids for encoding in encodings])
        return lists.tokens, lists.lengths


def interleave(constants: list[list[int]], parts: Sequence[TokenLists]) -> TokenLists:
    """Each item's list of each part in turn, with the constants before, between and after those.

    NumPy takes many times as long, whether for one short text or for many.
    """
    if extension:
        arrays = [(part.tokens, part.starts, part.lengths) for part in parts]
        return _token_lists(*extension.interleave(constants, arrays))
    zeros = np.zeros(len(parts[0].lengths), np.int64)
    first, *rest = (
        TokenLists(np.array(ids, np.int32), zeros, zeros + len(ids)) for ids in constants
    )
    columns = [first, *itertools.chain(*zip(parts, rest, strict=True))]
    source = np.concatenate([x.tokens for x in columns], dtype=np.int32)
    offsets = np.cumsum([0] + [x.tokens.size for x in columns[:-1]])
    starts = np.stack([x.starts for x in columns], 1) + offsets
    sizes = np.stack([x.lengths for x in columns], 1)
    return TokenLists.end_to_end(source[ranges(starts.ravel(), sizes.ravel())], sizes.sum(1))


def _token_lists(tokens: bytearray, starts: bytearray, lengths: bytearray) -> TokenLists:
    read = np.frombuffer
    return TokenLists(read(tokens, np.int32), read(starts, np.int64), read(lengths, np.int64))


def make_word_table(library: Any, definition: Step) -> WordTable | None:
    """None without the extension, or if the tokenizer's words may depend on each other."""
    normalizers = steps_of(definition.get("normalizer"))
    splitters = steps_of(definition.get("pre_tokenizer"))
    if not extension or not _sees_words_alone(normalizers, splitters, definition["model"]):
        return None
    added = [
        (token, form)
        for token in library.get_added_tokens_decoder().values()
        for form in (token.content, normalize(library, token.content))
    ]
    if any(token.single_word and re.match(rf"\s|{SPACE_MARK}", form) for token, form in added):
        return None
    spaces = _word_starts(library, normalizers, splitters, definition["model"])
    if not spaces:
        return None

    flags = np.zeros(_CODE_POINTS + 1, np.uint8)
    flags[np.r_[_IDEOGRAPHS, _KANA, _OTHER_UNSPACED]] = extension.UNSPACED
    flags[list(map(ord, spaces))] = extension.STARTS
    spans_space = any(token.single_word or re.search(r"\s", form) for token, form in added)
    if _drops_spaces(splitters) and not spans_space:
        flags |= extension.MAY_END
        if splitters[0]["type"] == "BertPreTokenizer":
            # It splits at punctuation, so "cat" and "cat," need not both be learnt.
            marks = {*string.punctuation} - {each for _, form in added for each in form}
            marks -= {*"<=>"}  # With a combining slash, NFC makes symbols of these.
            flags[list(map(ord, marks))] |= extension.STARTS
        if any(step.get("handle_chinese_chars") for step in normalizers):
            # BERT puts spaces round each ideograph, which leaves only short runs of kana.
            flags[_KANA] = extension.MAY_END
            flags[_IDEOGRAPHS] = extension.MAY_END | extension.STARTS
        return WordTable(library, flags, splitters)

    # With a token such as "New York", no word may end in "w".
    wholes = [form for _, form in added]
    if _is_unsplit(normalizers, splitters, definition["model"]):
        wholes += [token for token in definition["model"]["vocab"] if SPACE_MARK in token[1:]]
    barred = {character for whole in wholes for character in _BEFORE_SPACE.findall(whole)}
    barred |= {form[-1] for token, form in added if token.rstrip and form}
    flags[_word_ends(library, normalizers, barred)] |= extension.MAY_END
    return WordTable(library, flags, splitters)


def _find_separator(library: Any, splitters: list[Step]) -> tuple[str, int] | None:
    """An added token, and its id, that leaves the words on either side of it as they are alone."""
    if library.encode_special_tokens or any(x.get("prepend_scheme") == "first" for x in splitters):
        return None
    added = library.get_added_tokens_decoder()
    for index, token in added.items():
        mark, is_plain = token.content, not (token.lstrip or token.rstrip or token.single_word)
        if not is_plain or token.normalized or not re.fullmatch(r"[<\[].+[>\]]", mark):
            continue
        # No other may start in a word and run on into this one.
        starts = tuple(mark[:size] for size in range(1, len(mark)))
        others = (other.content for other in added.values())
        if "unk" not in mark.lower() and not any(
            other.endswith(starts) or (mark in other and mark != other) for other in others
        ):
            return mark, index
    return None


def _sees_words_alone(normalizers: list[Step], splitters: list[Step], model: Step) -> bool:
    """Whether nothing treats the start of a word unlike the same place inside a text."""
    if not all(map(is_local, normalizers + splitters)) or model.get("dropout"):
        return False
    if any(step["type"] == "Prepend" or step.get("strip_left") for step in normalizers):
        return False
    # A prefix for the text's first piece alone is harmless while each word still has its space.
    later = _past_isolating(splitters)[1:]
    return not any(step.get("prepend_scheme") == "first" for step in later)


def _word_starts(library: Any, normalizers: list[Step], splitters: list[Step], model: Step) -> str:
    """The white space before which every token ends, given that a word has ended there."""
    first = next(iter(_past_isolating(splitters)), {"type": None})
    marks_spaces = any(step.get("content") == SPACE_MARK for step in normalizers)
    splits_at_marks = _is_metaspace(first) and first.get("split", True)
    if splits_at_marks or _is_unsplit(normalizers, splitters, model):
        kept = f" {SPACE_MARK}"
    elif marks_spaces:
        return ""
    elif _drops_spaces(splitters):
        kept = _SPACES
    elif splits_words(first):
        # The other patterns join a line break to the punctuation before it.
        kept = _SPACES if first["type"] == "ByteLevel" and not first["add_prefix_space"] else " "
    else:
        return ""
    forms = {f"a{space}b" for space in kept}
    return "".join(space for space in _SPACES if normalize(library, f"a{space}b") in forms)


def _word_ends(library: Any, normalizers: list[Step], barred: set[str]) -> list[int]:
    """The characters that may end a word: not barred, and still visible once normalised."""
    # A mark may change the character before it, and SentencePiece's map may then drop the mark.
    maps = any(step["type"] == "Precompiled" for step in normalizers)
    characters = _visible_characters(with_marks=not (barred or maps))
    forms = normalize(library, "|".join(characters)).split("|")
    if len(forms) != len(characters):
        return []
    barred = set(map(_folded, barred))
    return [
        ord(character)
        for character, form in zip(characters, forms, strict=True)
        if form[-1:].strip(SPACE_MARK).strip()
        and not (barred and (_folded(character) in barred or _folded(form) in barred))
    ]


@functools.cache
def _visible_characters(*, with_marks: bool) -> str:
    kinds = "LNPM" if with_marks else "LNP"
    every = map(chr, range(_CODE_POINTS))
    found = {each for each in every if unicodedata.category(each)[0] in kinds}
    return "".join(sorted((found | {*string.punctuation}) - {"|", *_JOINING_LETTERS}))


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKD", text).casefold()[-1]


def _past_isolating(splitters: list[Step]) -> list[Step]:
    """Without the first steps if they only split off digits or punctuation."""
    isolating = ({"type": "Punctuation", "behavior": "Isolated"}, {"type": "Punctuation"})
    return list(itertools.dropwhile(lambda s: s["type"] == "Digits" or s in isolating, splitters))


def _drops_spaces(splitters: list[Step]) -> bool:
    dropping = ("BertPreTokenizer", "Whitespace", "WhitespaceSplit")
    return any(step["type"] in dropping for step in _past_isolating(splitters)[:1])


def _is_metaspace(step: Step) -> bool:
    return step["type"] == "Metaspace" and step["replacement"] == SPACE_MARK


def _is_unsplit(normalizers: list[Step], splitters: list[Step], model: Step) -> bool:
    """SentencePiece's BPE is given whole texts, so only its vocabulary keeps words apart."""
    if any(map(model.get, ("ignore_merges", "continuing_subword_prefix", "end_of_word_suffix"))):
        return False
    if model_kind(model) != "BPE" or SPACE_MARK not in model["vocab"]:
        return False
    if {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK} in normalizers:
        return all(step.get("pattern") == {"String": " "} for step in splitters)
    return [_is_metaspace(step) and not step.get("split", True) for step in splitters] == [True]
