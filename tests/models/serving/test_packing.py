"""`pack` keeps every text whole, and uses as few rows as first-fit decreasing does."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxops.models import pack


def random_texts(count, longest, seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(0, 999, n).tolist() for n in random.integers(1, longest + 1, count)]


def first_fit_decreasing(texts, length):
    rows = []
    for text in sorted(texts, key=len, reverse=True):
        row = next((row for row in rows if sum(map(len, row)) + len(text) <= length), None)
        if row is None:
            rows.append([text])
        else:
            row.append(text)
    return rows


@pytest.mark.parametrize(
    ("count", "longest", "length"), [(1, 1, 1), (9, 1, 4), (300, 7, 7), (300, 40, 97), (50, 3, 512)]
)
def test_rows_are_those_of_a_plain_loop(count, longest, length):
    texts = random_texts(count, longest)
    ids, mask, spans = pack(texts, length)
    rows = first_fit_decreasing(texts, length)
    assert ids.shape == mask.shape == (len(rows), length)
    assert ids.dtype == mask.dtype == spans.dtype == np.int32
    for row, row_ids, row_mask in zip(rows, ids, mask, strict=True):
        cells = [(token, number) for number, text in enumerate(row, 1) for token in text]
        assert list(zip(row_ids, row_mask, strict=True)) == cells + [(0, 0)] * (length - len(cells))
    assert [ids[row, start:stop].tolist() for row, start, stop in spans] == texts
    assert len({(row, mask[row, start]) for row, start, _ in spans}) == count


def test_many_short_texts_leave_almost_no_padding():
    lengths = np.random.default_rng(0).lognormal(3, 0.7, 100_000).clip(3, 512).astype(int)
    packed = pack(([7] * n for n in lengths), 512)
    assert np.count_nonzero(packed.attention_mask) == lengths.sum()
    assert (packed.attention_mask != 0).mean() > 0.99


def test_no_texts_give_no_rows():
    assert [array.shape for array in pack([], 8)] == [(0, 8), (0, 8), (0, 3)]


@pytest.mark.parametrize(
    "text",
    [(4, 5), range(4, 6), np.array([4, 5]), np.uint8([4, 5]), jnp.array([4, 5]), [np.int64(4), 5]],
)
def test_a_text_is_any_sequence_of_integers(text):
    assert pack([text, [6]], 4).input_ids.tolist() == [[4, 5, 6, 0]]


@pytest.mark.parametrize(
    "text", ["It rained.", b"ab", ["4"], [[4], [5]], np.ones((1, 2), int), [4.0], 4, None, {4: 5}]
)
def test_other_texts_are_refused(text):
    with pytest.raises(TypeError, match=r"pack: texts\[1\] must be a flat list of integers"):
        pack([[1], text], 8)


@pytest.mark.parametrize(
    ("text", "length", "message"),
    [
        ([], 8, r"texts\[1\] is empty"),
        ([3, -100], 8, r"texts\[1\] must hold ids in .* holds -100"),
        ([2**31], 8, r"texts\[1\] must hold ids in .* holds 2147483648"),
        ([2**70], 8, r"texts\[1\] must hold ids in"),
        ([1] * 9, 8, r"texts\[1\] has 9 tokens, but a row holds 8"),
        ([1], 0, "length must be a positive integer, but got 0"),
        ([1], 8.0, "length must be a positive integer, but got 8.0"),
    ],
)
def test_wrong_values_are_named(text, length, message):
    with pytest.raises(ValueError, match=message):
        pack([[1], text], length)


def test_spread_widens_for_its_fill_and_refuses_names():
    packed = pack([[5, 6]], 3)
    assert packed.spread([np.int8([1, 2])], fill=-1000).tolist() == [[1, 2, -1000]]
    with pytest.raises(TypeError, match="Turn labels into their indices"):
        packed.spread([["O", "B-PER"]])
