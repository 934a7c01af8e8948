"""Checks the tokenised texts that a `Predictor` is called with."""

import numpy as np

from jaxops._checkpoint.config import Config
from jaxops._checkpoint.warning import warn
from jaxops._engine.token_lists import IdLists, TokenLists

_FIX = "Pass a tokenizer's mask by name, as attention_mask=, or tokenise without padding."


def read_texts(
    config: Config, texts: IdLists, type_lists: IdLists | None, masks: IdLists | None
) -> tuple[TokenLists, TokenLists | None]:
    """The ids without their padding, and likewise any token types."""
    ids = TokenLists.read("Predictor: texts", texts, config.vocab_size)
    types = None
    if type_lists is not None:
        types = _read_like(ids, "token_type_ids", type_lists, config.token_types or 2**31)
    if masks is not None:
        is_real = _read_like(ids, "attention_mask", masks, 2).tokens != 0
        ids, types = ids.where(is_real), types and types.where(is_real)
        if not ids.lengths.all():
            raise ValueError(
                f"Predictor: attention_mask[{ids.lengths.argmin()}] has no real token."
            )
    elif types is not None and _is_a_mask(types, ids, config):
        raise ValueError(
            "Predictor: the second argument is token_type_ids, but this looks like an attention "
            f"mask. {_FIX} If these are token types, pass a mask of ones beside them."
        )
    elif _looks_padded(ids, config.pad_token_id):
        warn(f"Predictor: the texts look padded, but every id counts as a token. {_FIX}")
    return ids, types


def _read_like(ids: TokenLists, name: str, lists: IdLists, bound: int) -> TokenLists:
    name = f"Predictor: {name}"
    read = TokenLists.read(name, lists, bound)
    if read.lengths.size != ids.lengths.size:
        raise ValueError(
            f"{name} must have a list for each of the {ids.lengths.size} texts, "
            f"but has {read.lengths.size}."
        )
    if (differs := read.lengths != ids.lengths).any():
        index = differs.argmax()
        raise ValueError(
            f"{name}[{index}] must be as long as its text, {ids.lengths[index]} tokens, "
            f"but has {read.lengths[index]}."
        )
    return read


def _is_a_mask(types: TokenLists, ids: TokenLists, config: Config) -> bool:
    """A text's first type is 0, and a mask is 0 only on padding."""
    if types.tokens.max(initial=0) != 1 or types.lengths.max() < 3:
        return False
    under_zeros = ids.tokens[types.tokens == 0]
    if not under_zeros.size:
        return config.token_types > 0  # Otherwise neither reading changes anything.
    return bool(np.isin(under_zeros, (0, config.pad_token_id or 0)).all())


def _looks_padded(ids: TokenLists, padding: int | None) -> bool:
    if padding is None or ids.lengths.size == 0 or (length := ids.lengths.item(0)) < 2:
        return False
    # Without NumPy, whose every call would add a percent to the time for one text.
    firsts, lasts = ids.tokens.data[::length], ids.tokens.data[length - 1 :: length]
    if ids.tokens.size != length * ids.lengths.size or not (padding in firsts or padding in lasts):
        return False
    if np.ptp(ids.lengths):
        return False
    rows = ids.tokens.reshape(ids.lengths.size, -1)
    # One end holds padding, and the other the same special token in every row.
    ends = ((rows[:, 0], rows[:, -1]), (rows[:, -1], rows[:, 0]))
    return any((padded == padding).any() and not np.ptp(other) for padded, other in ends)
