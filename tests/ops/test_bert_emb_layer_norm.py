"""Shapes follow the edges of the LayerNorm kernels, which test_skip_layer_norm.py describes."""

import numpy as np
import pytest
from checks import (
    assert_close,
    assert_matches_oracle,
    assert_within,
    check_forward,
    check_gradients,
    check_last_of_many,
    golden,
    large,
    sanitized,
)
from op_arguments import bert_emb_layer_norm as make_arguments

from jaxops import bert_emb_layer_norm


@pytest.mark.parametrize(
    "case", ["config1", "fp16", "packed64", "packed96", "packed128", "packed384"]
)
def test_matches_tensorrt_under_its_spellings(implementation, case):
    arguments = golden(f"embed_{case}")
    expected, expected_mask = arguments.pop("embedded_input"), arguments.pop("maskIdx")
    embedded, mask_idx = bert_emb_layer_norm(**arguments, implementation=implementation)
    assert_within(embedded, expected, 1e-2 if expected.dtype == np.float16 else 1e-5)
    assert_within(mask_idx, expected_mask, 0)


def test_spellings_may_be_mixed(implementation):
    arguments = make_arguments()
    respelled = dict(arguments)
    respelled["bert_embeddings_layernorm_gamma"] = respelled.pop("gamma")
    respelled["bert_embeddings_word_embeddings"] = respelled.pop("word_embeddings")
    results = bert_emb_layer_norm(**respelled, implementation=implementation)
    assert_matches_oracle(bert_emb_layer_norm, arguments, results)


@pytest.mark.parametrize(("output_fp16", "dtype"), [(0, "float32"), (1, "float16")])
def test_reference_case(implementation, output_fp16, dtype):
    arguments = make_arguments((20, 3, 128), spare_positions=0, output_fp16=output_fp16)
    embedded, _ = check_forward(bert_emb_layer_norm, arguments, implementation)
    assert embedded.dtype == dtype


@pytest.mark.parametrize("length", [1, 33, sanitized(301), 2048, sanitized(4501)])
def test_length_is_the_position_of_the_first_zero(implementation, length):
    first_zeros = np.array([0, length // 2, length - 1, length])
    # Any value but 0 counts as a token, and what follows the first zero does not matter.
    mask = np.where(np.arange(length)[:, None] == first_zeros, 0, 2)
    mask[-1, :2] = 0
    arguments = make_arguments((length, 4, 8), input_mask=mask)
    _, mask_idx = check_forward(bert_emb_layer_norm, arguments, implementation)
    np.testing.assert_array_equal(mask_idx[:, 0], first_zeros)


@pytest.mark.parametrize(
    ("length", "request_packed", "words"),
    [
        sanitized(64, {"full_mask": True}, 512),
        sanitized(96, {"mha_type_id": 1}, 512),
        sanitized(128, {"mha_type_id": 2}, 512),
        sanitized(384, {"full_mask": 1, "output_fp16": True}, 6144),
        (64, {}, 1),
        (65, {"mha_type_id": 1}, 1),
    ],
    ids=str,
)
def test_packed_mask_has_a_bit_for_each_1(implementation, length, request_packed, words):
    mask = np.random.default_rng(0).choice([0, 1, 1, 2], (length, 5))
    arguments = make_arguments((length, 5, 8), input_mask=mask, **request_packed)
    _, mask_idx = check_forward(bert_emb_layer_norm, arguments, implementation)
    assert mask_idx.shape == (5, words)


def test_bool_mask(implementation):
    arguments = make_arguments((64, 3, 8), full_mask=True)
    arguments["input_mask"] = arguments["input_mask"].astype(bool)
    check_forward(bert_emb_layer_norm, arguments, implementation)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        sanitized((7, 3, 30), {"output_fp16": True}),
        ((20, 3, 128), {}),
        ((5, 2, 768), {"output_fp16": True}),
        ((5, 2, 1032), {"eps": 1e-2}),
        ((3, 2, 9000), {}),
        sanitized((101, 41, 40), {}),
        ((64, 2, 32), {"full_mask": True}),
    ],
    ids=str,
)
def test_gradients_with_repeated_ids(implementation, shape, options):
    arguments = make_arguments(shape, vocabulary=5, **options)
    check_gradients(bert_emb_layer_norm, arguments, implementation)


def test_float16_gamma_and_beta_with_float16_output(implementation):
    arguments = make_arguments(output_fp16=True)
    arguments |= {name: arguments[name].astype(np.float16) for name in ("gamma", "beta")}
    check_gradients(bert_emb_layer_norm, arguments, implementation)


@pytest.mark.parametrize("wrt", [["position_embeddings"], ["word_embeddings", "gamma"]], ids=str)
def test_gradients_of_some_inputs(implementation, wrt):
    check_gradients(bert_emb_layer_norm, make_arguments(), implementation, wrt=wrt)


def _with_bad_ids():
    """The first sequence has only bad ids. Its mask is 0, which must not hide them."""
    arguments = make_arguments()
    arguments["token_id"][:4, 0] = [-1, len(arguments["word_embeddings"]), -(2**31), 2**31 - 1]
    arguments["segment_id"][4:, 0] = [-1, 2, 2**31 - 1]
    arguments["input_mask"][:, 0] = 0
    return arguments


def test_bad_ids_give_nan(implementation):
    embedded, _ = check_forward(bert_emb_layer_norm, _with_bad_ids(), implementation)
    assert np.isnan(embedded[:, 0]).all()
    assert np.isfinite(embedded[:, 1:]).all()


@pytest.mark.sanitize
def test_bad_ids_add_nothing_to_gradients(implementation):
    check_gradients(bert_emb_layer_norm, _with_bad_ids(), implementation)


def test_more_than_65535_sequences(implementation):
    check_forward(bert_emb_layer_norm, make_arguments((2, 65537, 16)), implementation)


def _plain_norm(table, beta, implementation):
    ids, ones = np.arange(len(table))[:, None], np.ones(table.shape[-1], np.float32)
    embedded, _ = bert_emb_layer_norm(
        ids,
        ids,
        ids,
        beta=beta * ones,
        gamma=ones,
        word_embeddings=table,
        token_type_embeddings=np.zeros_like(table),
        position_embeddings=np.zeros_like(table),
        implementation=implementation,
    )
    return np.asarray(embedded).reshape(table.shape)


def test_variance_does_not_cancel(implementation):
    table = np.tile(np.float32([40000, 40001, 40002, 40003]), (2, 192))
    expected = np.tile(np.array([-3, -1, 1, 3]) / np.sqrt(5), (2, 192))
    assert_close(_plain_norm(table, 0, implementation), expected)


@pytest.mark.parametrize("width", [768, 1000])
def test_constant_rows_give_exactly_beta(implementation, width):
    table = np.repeat(np.float32([[0], [1234.567]]), width, axis=1)
    np.testing.assert_array_equal(_plain_norm(table, 0.5, implementation), 0.5)


@pytest.mark.parametrize(
    ("shape", "full_mask"),
    [((0, 3, 32), False), ((7, 0, 32), False), ((7, 3, 0), False), ((64, 0, 32), True)],
    ids=str,
)
def test_empty(implementation, shape, full_mask):
    check_forward(bert_emb_layer_norm, make_arguments(shape, full_mask=full_mask), implementation)


@large
def test_offsets_past_2_to_the_31(implementation):
    arguments = make_arguments((8, 13, 512), output_fp16=True)
    axes = {"token_id": 1, "segment_id": 1, "input_mask": 1}
    check_last_of_many(
        bert_emb_layer_norm, arguments, implementation, count=524301, axes=axes, result_axes=(1, 0)
    )
