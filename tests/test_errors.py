"""Bad arguments are refused while tracing, by a message that says what to change."""

import re

import jax
import numpy as np
import op_arguments
import pytest
from checks import split_arrays

import jaxops
from jaxops.core.op import OPS


def floats(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


def halves(*shape):
    return floats(*shape, dtype=jax.numpy.bfloat16)


def ints(*shape, dtype="int32"):
    return np.zeros(shape, dtype)


DROPOUT = {"dropout_rate": 0.1, "dropout_key": ints(2, dtype="uint32")}

# What replaces some of an op's valid arguments, the error, and what its message must hold in order:
# the argument's name, what was expected, what came and any fix.
BAD_ARGUMENTS = {
    "disentangled_attention": [
        ({"c2c": floats(9)}, ValueError, ["c2c", "[..., Q, K]", "(9,)"]),
        ({"c2p": floats(2, 9, 6)}, ValueError, ["c2p", "(2, 9, 8)", "(2, 9, 6)", "span = 4"]),
        ({"c2p": floats(3, 9, 8)}, ValueError, ["c2p", "(2, 9, 8)", "(3, 9, 8)", "c2c"]),
        ({"p2c": floats(2, 9, 8)}, ValueError, ["p2c", "(2, 11, 8)", "(2, 9, 8)", "c2c"]),
        ({"c2c": ints(2, 9, 11)}, TypeError, ["c2c", "float32", "int8", "int32"]),
        ({"p2c": floats(2, 11, 8, dtype="float16")}, TypeError, ["p2c", "float32", "float16"]),
        ({"c2c": [[1.0]]}, TypeError, ["c2c", "array", "list"]),
        ({"span": 0}, ValueError, ["span", "at least 1", "got 0"]),
        ({"span": 2**20 + 1}, ValueError, ["span", "at most 1048576", "1048577"]),
        ({"span": 4.5}, ValueError, ["span", "integer", "4.5"]),
        ({"span": None}, ValueError, ["span", "integer", "None"]),
        ({"factor": -0.5}, ValueError, ["factor", "at least 0", "-0.5"]),
        ({"factor": float("nan")}, ValueError, ["factor", "finite", "nan"]),
        ({"factor": float("inf")}, ValueError, ["factor", "finite", "inf"]),
        ({"factor": 1e39}, ValueError, ["factor", "finite float32", "1e+39"]),
        ({"factor": floats(2)}, ValueError, ["factor", "[]", "(2,)"]),
        ({"max_position": 3}, ValueError, ["max_position", "above", "3", "log_buckets=False"]),
        ({"max_position": 0}, ValueError, ["max_position", "at least 1", "got 0"]),
        ({"max_position": 2**20 + 1}, ValueError, ["max_position", "at most 1048576", "1048577"]),
        ({"log_buckets": 2}, ValueError, ["log_buckets", "0 or 1", "2"]),
    ],
    "bert_emb_layer_norm": [
        ({"token_id": ints(7)}, ValueError, ["token_id", "[S, B]", "(7,)"]),
        ({"segment_id": ints(3, 7)}, ValueError, ["segment_id", "(7, 3)", "(3, 7)", "token_id"]),
        ({"input_mask": ints(7, 4)}, ValueError, ["input_mask", "(7, 3)", "(7, 4)"]),
        ({"token_id": floats(7, 3)}, TypeError, ["token_id", "int32", "float32"]),
        ({"input_mask": floats(7, 3)}, TypeError, ["input_mask", "int32", "float32"]),
        ({"token_id": np.full((7, 3), 2**31)}, ValueError, ["token_id", "int32", "2147483648"]),
        ({"gamma": floats(31)}, ValueError, ["gamma", "(32,)", "(31,)"]),
        ({"beta": None}, TypeError, ["beta", "array", "None"]),
        ({"beta": floats(32, dtype="float16")}, TypeError, ["beta", "float32", "float16"]),
        (
            {"word_embeddings": floats(100, 32, dtype="float16")},
            TypeError,
            ["word_embeddings", "float32", "float16"],
        ),
        (
            {"token_type_embeddings": floats(2, 16)},
            ValueError,
            ["token_type_embeddings", "(2, 32)", "(2, 16)"],
        ),
        ({"position_embeddings": floats(6, 32)}, ValueError, ["7", "position_embeddings", "6"]),
        ({"word_embeddings": floats(0, 32)}, ValueError, ["word_embeddings", "at least 1", "0"]),
        ({"full_mask": True}, ValueError, ["full_mask", "64, 96, 128 or 384", "7", "Pad"]),
        ({"mha_type_id": 3}, ValueError, ["mha_type_id", "at most 2", "3"]),
        ({"mha_type_id": -1}, ValueError, ["mha_type_id", "at least 0", "-1"]),
        ({"output_fp16": 2}, ValueError, ["output_fp16", "0 or 1", "2"]),
        ({"eps": -1.0}, ValueError, ["eps", "at least 0", "-1.0"]),
        ({"bert_embeddings_gamma": floats(32)}, TypeError, ["unexpected", "bert_embeddings_gamma"]),
        (
            {"bert_embeddings_layernorm_beta": floats(32)},
            TypeError,
            ["both beta and bert_embeddings_layernorm_beta", "Pass one"],
        ),
    ],
    "bias_gelu": [
        ({"x": floats()}, ValueError, ["x", "[..., E]", "()"]),
        ({"x": ints(3, 7, 32)}, TypeError, ["x", "bfloat16", "int32"]),
        ({"bias": floats(33)}, ValueError, ["bias", "(32,)", "(33,)", "match x"]),
        ({"bias": floats(32, dtype="float16")}, TypeError, ["bias", "float32", "float16"]),
    ],
    "rms_norm": [
        ({"gamma": floats(33)}, ValueError, ["gamma", "(32,)", "(33,)", "match x"]),
        ({"skip": floats(7, 32)}, ValueError, ["skip", "(3, 7, 32)", "(7, 32)"]),
        ({"skip": halves(3, 7, 32)}, TypeError, ["skip", "float32", "bfloat16"]),
        ({"eps": -1.0}, ValueError, ["eps", "at least 0", "-1.0"]),
    ],
    "max_sim": [
        ({"queries": floats(7, 32)}, ValueError, ["queries", "[A, Q, E]", "(7, 32)"]),
        ({"documents": floats(4, 9, 33)}, ValueError, ["documents", "(4, 9, 33)", "match queries"]),
        ({"documents": halves(4, 9, 32)}, TypeError, ["documents", "float32", "bfloat16"]),
        ({"query_mask": floats(3, 7)}, TypeError, ["query_mask", "bool", "float32"]),
        ({"document_mask": ints(4, 8)}, ValueError, ["document_mask", "(4, 9)", "(4, 8)"]),
    ],
    "rotary": [
        ({"x": floats(7, 32)}, ValueError, ["x", "[..., S, H, D]", "(7, 32)"]),
        ({"x": floats(3, 7, 2, 33)}, ValueError, ["x", "even", "33"]),
        ({"positions": ints(7)}, ValueError, ["positions", "(3, 7)", "(7,)", "broadcast_to"]),
        ({"positions": floats(3, 7)}, TypeError, ["positions", "int32", "float32"]),
        ({"frequencies": floats(32)}, ValueError, ["frequencies", "(16,)", "(32,)", "match x"]),
        ({"frequencies": halves(16)}, TypeError, ["frequencies", "float32", "bfloat16"]),
    ],
    "embed_layer_norm": [
        ({"token_ids": ints()}, ValueError, ["token_ids", "[..., S]", "()"]),
        ({"token_ids": floats(3, 7)}, TypeError, ["token_ids", "int32", "float32"]),
        ({"token_ids": np.full((3, 7), -(2**40))}, ValueError, ["token_ids", "int32", "-1099"]),
        ({"word_table": floats(13)}, ValueError, ["word_table", "[V, E]", "(13,)"]),
        ({"word_table": ints(13, 32)}, TypeError, ["word_table", "float32", "int32"]),
        ({"word_table": floats(0, 32)}, ValueError, ["word_table", "at least 1", "0"]),
        ({"type_table": floats(0, 32)}, ValueError, ["type_table", "at least 1", "0"]),
        ({"type_table": floats(3, 16)}, ValueError, ["type_table", "(3, 32)", "(3, 16)"]),
        (
            {"position_table": floats(9, 32, dtype="float16")},
            TypeError,
            ["position_table", "float32", "float16", "word_table"],
        ),
        ({"type_table": None}, ValueError, ["type_ids", "type_table", "none", "Pass one"]),
        ({"position_table": None}, ValueError, ["position_ids", "position_table", "none"]),
        (
            {"position_table": floats(6, 32), "position_ids": None},
            ValueError,
            ["7", "position_table", "6", "position_ids"],
        ),
        ({"position_ids": ints(6)}, ValueError, ["position_ids", "(3, 7)", "(6,)"]),
        ({"mask": ints(3, 1, 7, 7)}, ValueError, ["mask", "(3, 7)", "(3, 1, 7, 7)"]),
        ({"mask": floats(3, 7)}, TypeError, ["mask", "int32 or bool", "float32"]),
        ({"dtype": np.int8}, TypeError, ["dtype", "float32", "int8"]),
        ({"dtype": "half float"}, TypeError, ["dtype", "float32", "half float"]),
    ],
    "flash_disentangled_attention": [
        ({"q": halves(2, 9, 64)}, ValueError, ["q", "[B, Q, H, D]", "(2, 9, 64)"]),
        ({"q": halves(9, 64), **DROPOUT}, ValueError, ["q", "[B, Q, H, D]", "(9, 64)"]),
        ({"k": halves(2, 11, 1, 32)}, ValueError, ["k", "(2, 11, 2, 32)", "(2, 11, 1, 32)", "q"]),
        ({"v": halves(2, 9, 2, 32)}, ValueError, ["v", "(2, 11, 2, 32)", "(2, 9, 2, 32)", "k"]),
        ({"q": ints(2, 9, 2, 32)}, TypeError, ["q", "bfloat16", "int32"]),
        ({"pos_q": floats(8, 2, 32)}, TypeError, ["pos_q", "bfloat16", "float32", "match q"]),
        ({"pos_k": halves(6, 2, 32)}, ValueError, ["pos_k", "(8, 2, 32)", "(6, 2, 32)", "pos_q"]),
        ({"pos_q": None, "pos_k": halves(7, 2, 32)}, ValueError, ["pos_k", "2*span", "7"]),
        ({"pos_q": halves(0, 2, 32), "pos_k": None}, ValueError, ["pos_q", "2*span", "0 rows"]),
        ({"mask": floats(2, 9)}, TypeError, ["mask", "int32 or bool", "float32", "attention_mask"]),
        ({"mask": ints(2, 1, 9, 9)}, ValueError, ["mask", "[B, Q]", "(2, 1, 9, 9)", "tokenizer"]),
        ({"mask": ints(2, 9)}, ValueError, ["mask", "(2, 11)", "(2, 9)", "a pair"]),
        ({"mask": (None,) * 3}, ValueError, ["mask", "a pair", "tuple of 3"]),
        ({"scale": 0}, ValueError, ["scale", "above 0", "got 0"]),
        ({"max_position": 3}, ValueError, ["max_position", "above", "3", "log_buckets=False"]),
        (
            {"pos_q": halves(10, 2, 32), "pos_k": None, "max_position": 2**20},
            ValueError,
            ["max_position", "4194304", "1048576", "span 5", "even span"],
        ),
        ({"q_offset": 2**29 + 1}, ValueError, ["q_offset", "at most 536870912", "536870913"]),
        ({"k_offset": 0.5}, ValueError, ["k_offset", "integer", "0.5"]),
        ({"k_offset": ints(2)}, ValueError, ["k_offset", "[]", "(2,)"]),
        ({"dropout_rate": 0.1}, ValueError, ["dropout_rate", "dropout_key", "none"]),
        (DROPOUT | {"dropout_rate": 1}, ValueError, ["dropout_rate", "below 1", "got 1"]),
        (DROPOUT | {"dropout_rate": -0.1}, ValueError, ["dropout_rate", "at least 0", "-0.1"]),
        (DROPOUT | {"dropout_key": 7}, TypeError, ["dropout_key", "PRNG key", "int", "random.key"]),
        (
            DROPOUT | {"dropout_key": ints(3, 2, dtype="uint32")},
            ValueError,
            ["dropout_key", "single key", "(3, 2)"],
        ),
        ({"return_lse": "no"}, ValueError, ["return_lse", "True, False, 0 or 1", "no"]),
        ({"out_dtype": np.float16}, TypeError, ["out_dtype", "bfloat16", "float32", "float16"]),
    ],
    "skip_layer_norm": [
        ({"x": floats()}, ValueError, ["x", "[..., E]", "()"]),
        ({"skip": floats(7, 32)}, ValueError, ["skip", "(3, 7, 32)", "(7, 32)", "match x"]),
        ({"gamma": floats(1, 32)}, ValueError, ["gamma", "[E]", "(1, 32)"]),
        ({"beta": floats(16)}, ValueError, ["beta", "(32,)", "(16,)"]),
        ({"bias": floats(33)}, ValueError, ["bias", "(32,)", "(33,)"]),
        ({"x": ints(3, 7, 32, dtype="int8")}, TypeError, ["x", "bfloat16", "int8"]),
        ({"skip": floats(3, 7, 32, dtype="float16")}, TypeError, ["skip", "float32", "float16"]),
        ({"gamma": floats(32, dtype="float16")}, TypeError, ["gamma", "float32", "float16"]),
        ({"gamma": 1.0}, TypeError, ["gamma", "array", "float"]),
        ({"eps": -1e-5}, ValueError, ["eps", "at least 0", "-1e-05"]),
        ({"eps": float("nan")}, ValueError, ["eps", "finite", "nan"]),
        ({"return_sum": "yes"}, ValueError, ["return_sum", "True, False, 0 or 1", "yes"]),
    ],
    "skip_layer_norm_interleaved": [
        ({"x": ints(7, 64, dtype="int8")}, ValueError, ["x", "32]", "(7, 64)", "interleave"]),
        ({"x": ints(2, 7, 16, dtype="int8")}, ValueError, ["x", "32]", "(2, 7, 16)", "interleave"]),
        ({"skip": ints(2, 8, 32, dtype="int8")}, ValueError, ["skip", "(2, 7, 32)", "(2, 8, 32)"]),
        ({"x": floats(2, 7, 32)}, TypeError, ["x", "int8", "float32"]),
        ({"skip": ints(2, 7, 32, dtype="uint8")}, TypeError, ["skip", "int8", "uint8"]),
        ({"gamma": floats(32)}, ValueError, ["gamma", "(64,)", "(32,)"]),
        ({"beta": floats(64, dtype="bfloat16")}, TypeError, ["beta", "float16", "bfloat16"]),
        ({"dq_scale_in": 0}, ValueError, ["dq_scale_in", "above 0", "got 0"]),
        ({"dq_scale_skip": -0.5}, ValueError, ["dq_scale_skip", "above 0", "-0.5"]),
        ({"q_scale": float("inf")}, ValueError, ["q_scale", "finite", "inf"]),
        ({"q_scale": 1e-60}, ValueError, ["q_scale", "float32, above 0", "1e-60"]),
        ({"q_scale": None}, ValueError, ["q_scale", "float32", "None"]),
        ({"q_skip_scale": 0.0}, ValueError, ["q_skip_scale", "above 0", "0.0"]),
        ({"q_skip_scale": floats(64)}, ValueError, ["q_skip_scale", "[]", "(64,)"]),
    ],
    "attention_update": [
        ({"lse": [], "go": []}, ValueError, ["lse", "at least 1 part", "none"]),
        ({"lse": floats(0, 5), "go": floats(0, 5, 8)}, ValueError, ["lse", "1 to 128", "got 0"]),
        ({"lse": floats(129, 5), "go": floats(129, 5, 8)}, ValueError, ["lse", "128", "129"]),
        ({"lse": [floats(5)] * 129, "go": [floats(5, 8)] * 129}, ValueError, ["lse", "128", "129"]),
        ({"go": [floats(5, 16)] * 2}, ValueError, ["go", "3 parts", "2", "lse"]),
        ({"go": floats(2, 5, 16)}, ValueError, ["go", "(3, 5, 16)", "(2, 5, 16)", "lse"]),
        ({"sp": 2}, ValueError, ["lse", "2 parts", "3", "sp = 2"]),
        ({"sp": 129}, ValueError, ["sp", "at most 128", "129"]),
        ({"lse": [floats(5), floats(4), floats(5)]}, ValueError, ["lse[1]", "(5,)", "(4,)"]),
        (
            {"go": [floats(5, 16), floats(5, 16), floats(5, 8)]},
            ValueError,
            ["go[2]", "(5, 16)", "(5, 8)"],
        ),
        ({"go": [floats(4, 16)] * 3}, ValueError, ["go[0]", "(5, 16)", "(4, 16)"]),
        ({"lse": ints(3, 5)}, TypeError, ["lse", "float32", "int32"]),
        (
            {"go": [floats(5, 16, dtype=dtype) for dtype in op_arguments.FLOATS]},
            TypeError,
            ["go", "one 16-bit type", "float16 and bfloat16"],
        ),
        (
            {"lse": [floats(5, dtype=dtype) for dtype in op_arguments.FLOATS]},
            TypeError,
            ["lse", "one 16-bit type", "float16 and bfloat16"],
        ),
        ({"update_type": 2}, ValueError, ["update_type", "at most 1", "2"]),
        ({"out_dtype": np.int32}, TypeError, ["out_dtype", "float32", "int32"]),
    ],
}


def _message(name, *fragments):
    return "^" + ".*".join(map(re.escape, [f"{name}: ", *fragments]))


def _trace(name, **replaced):
    arguments = getattr(op_arguments, name)() | replaced
    return jax.eval_shape(lambda: getattr(jaxops, name)(**arguments))


@pytest.mark.parametrize(
    ("name", "replaced", "error", "fragments"),
    [
        pytest.param(name, *case, id=f"{name}-{'-'.join(case[0])}")
        for name, cases in BAD_ARGUMENTS.items()
        for case in cases
    ],
)
def test_bad_argument(name, replaced, error, fragments):
    with pytest.raises(error, match=_message(name, *fragments)):
        _trace(name, **replaced)


@pytest.mark.parametrize("name", BAD_ARGUMENTS)
def test_unknown_implementation(name):
    with pytest.raises(ValueError, match=_message(name, "implementation", '"xla"', "'triton'")):
        _trace(name, implementation="triton")


@pytest.mark.parametrize("missing", ["span", "factor"])
def test_span_and_factor_are_required(missing):
    arguments = op_arguments.disentangled_attention()
    del arguments[missing]
    with pytest.raises(TypeError, match=f"disentangled_attention.*required.*{missing}"):
        jaxops.disentangled_attention(**arguments)


def test_an_internal_op_refuses_what_it_would_otherwise_ignore():
    with pytest.raises(TypeError, match="fp8_attention takes no is_causal"):
        OPS["fp8_attention"](qkv=halves(1, 4, 3, 1, 32), is_causal=True, implementation=None)


def test_a_traced_attribute():
    arrays, _ = split_arrays(op_arguments.disentangled_attention())
    message = _message("disentangled_attention", "span", "known while tracing", "traced", "static")
    with pytest.raises(ValueError, match=message):
        jax.jit(jaxops.disentangled_attention)(**arrays, span=4, factor=0.5)


def test_a_traced_scalar_that_is_not_float32():
    message = _message("disentangled_attention", "factor", "float32", "float16")
    with pytest.raises(TypeError, match=message):
        jax.jit(lambda x: _trace("disentangled_attention", factor=x))(np.float16(0.5))


def test_the_kernel_is_refused_a_row_that_is_too_wide():
    name = "skip_layer_norm_interleaved"
    arguments = op_arguments.skip_layer_norm_interleaved((1, 65536 + 32))
    with pytest.raises(ValueError, match=_message(name, '"cuda"', "at most 2048", "2049")):
        _trace(name, **arguments, implementation="cuda")


@pytest.mark.parametrize(
    ("width", "dtype", "error", "fragments"),
    [
        (64, "float32", TypeError, ["bfloat16 and float16", "float32", "Cast"]),
        (48, "float16", ValueError, ["32, 64 or 128", "48", "Pad"]),
    ],
)
def test_the_flash_kernels_are_refused_other_heads(width, dtype, error, fragments):
    name = "flash_disentangled_attention"
    arguments = op_arguments.flash_disentangled_attention((1, 4, 4, 1, width), dtype)
    with pytest.raises(error, match=_message(name, '"cuda"', *fragments)):
        _trace(name, **arguments, implementation="cuda")


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("interleave", (5, 48), "multiple of 32"),
        ("interleave", (64,), "[..., T, E]"),
        ("deinterleave", (2, 5, 16), "[..., E/32, T, 32]"),
        ("deinterleave", (5, 32), "[..., E/32, T, 32]"),
    ],
    ids=str,
)
def test_a_shape_that_has_no_other_layout(name, shape, expected):
    with pytest.raises(ValueError, match=_message(name, "x", expected, str(shape))):
        getattr(jaxops, name)(ints(*shape, dtype="int8"))
