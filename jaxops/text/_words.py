"""The words of a text, and the tokens that make up each."""

import functools
import itertools
import re
import string
import unicodedata
from typing import NamedTuple

import numpy as np

_WITHOUT_SPACES = re.compile(
    "[\u0e00-\u0fff"  # Thai, Lao, Tibetan
    "\u1000-\u109f\ua9e0-\ua9ff\uaa60-\uaadf"  # Myanmar, Tai Viet
    "\u1780-\u17ff\u1950-\u1aaf"  # Khmer, the other Tai scripts, Buginese
    "\u1b00-\u1b7f\ua980-\ua9df\ua000-\ua4cf"  # Balinese, Javanese, Yi
    "\u3005-\u312f\u31a0-\u31ff\uff66-\uff9f\U0001aff0-\U0001b16f"  # Kana, Bopomofo
    "\u2e80-\u2fdf\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]"  # Han
)
# Unicode files these as letters, but they are written on the letter before.
_OTHER_MARKS = "\u0e33\u0eb3\uff9e\uff9f"
# In the letters of `_kind_of`, a run of characters that no word may begin or end inside.
_UNBROKEN = re.compile("s(?:i*m)*|[lm]+(?:i+[lm]+)*")


class Words(NamedTuple):
    """For each word: its first and last token, and its start and end in the text."""

    firsts: np.ndarray
    lasts: np.ndarray
    starts: np.ndarray
    ends: np.ndarray


def find_words(text: str, offsets: np.ndarray) -> Words:
    """Groups the tokens at `offsets`, `[tokens, 2]`. One that is only white space is in no word.

    The text is split into runs, and tokens that touch the same run are one word. So a word has
    the characters that a normaliser dropped from it, and never ends inside a token.
    """
    kinds = "".join(map(_kind_of, text))
    runs = np.array([run.span() for run in _UNBROKEN.finditer(kinds)], np.int64).reshape(-1, 2)
    first_runs = runs[:, 1].searchsorted(offsets[:, 0], "right")
    last_runs = runs[:, 0].searchsorted(offsets[:, 1]) - 1
    tokens = np.flatnonzero((first_runs <= last_runs) & (offsets[:, 0] < offsets[:, 1]))
    first_runs, last_runs = first_runs[tokens], np.maximum.accumulate(last_runs[tokens])
    is_first = first_runs > np.append(-1, last_runs)[:-1]
    is_last = np.roll(is_first, -1)
    starts, ends = runs[first_runs[is_first], 0], runs[last_runs[is_last], 1]
    return Words(tokens[is_first], tokens[is_last], starts, ends)


def join_words(words: list[str]) -> tuple[str, np.ndarray]:
    """The text that they make, with spaces unless their script has none, and where each starts."""
    spaced = [
        word if _WITHOUT_SPACES.match(word[-1:]) and _WITHOUT_SPACES.match(after) else f"{word} "
        for word, after in itertools.pairwise(words)
    ]
    return "".join([*spaced, words[-1]]), np.cumsum([0, *map(len, spaced)])


@functools.lru_cache(2**16)
def _kind_of(character: str) -> str:
    """A space, or "m" for a mark, "i" if invisible, "s" if it stands alone, and else "l"."""
    category = unicodedata.category(character)
    if character.isspace():
        return " "
    if category[0] == "M" or character in _OTHER_MARKS:
        return "m"
    if category in ("Cc", "Cf"):
        return "i"
    # As in BERT, every ASCII symbol counts as punctuation.
    is_punctuation = category[0] == "P" or character in string.punctuation
    return "s" if is_punctuation or _WITHOUT_SPACES.match(character) else "l"
