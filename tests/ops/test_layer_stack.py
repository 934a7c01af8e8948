"""A stack of layers as one op. Its GEMMs take tiles of up to 128 rows, and 64 columns."""

import numpy as np
import pytest
import stack_oracle
from checks import sanitized

from jaxops.ops._layer_stack import layer_stack

POST_NORM = ("is_post_norm", "norms_embeddings", "biases", "betas")
BERT = (*POST_NORM, "position_table", "type_table", "type_ids")
MPNET = (*POST_NORM, "position_table", "distance_bias", "key_counts")
GTE = (*POST_NORM, "type_table", "rotation", "is_gated", "second")
MODERNBERT = ("norms_embeddings", "betas", "rotation", "local_rotation", "is_gated")
LLAMA = ("key", "value", "rotation", "is_gated", "second", "is_causal")
QWEN = (*LLAMA, "head_gammas")
GEMMA = (*LLAMA[:-1], "head_gammas", "output_gammas", "local_rotation")
LOCAL = {"local_layers": 0b10, "window": 9}
SCALED = {"activation": 2, "word_scale": 1.5}

CASES = [
    sanitized((1, 1, 32), (1, 1, 32), 32, "float16", BERT, {"layers": 1, "activation": 4}),
    sanitized((3, 11, 96), (3, 3, 32), 160, "float16", (*MPNET, "packed"), {"first_position": 2}),
    sanitized((1, 150, 160), (2, 2, 64), 96, "float16", (*GTE, "packed"), {"activation": 3}),
    sanitized((2, 35, 64), (2, 2, 32), 224, "bfloat16", (*MODERNBERT, "packed"), LOCAL),
    sanitized((1, 47, 224), (6, 2, 128), 352, "float16", (*QWEN, "biases", "packed"), LOCAL),
    sanitized((1, 130, 96), (3, 1, 256), 64, "float16", GEMMA, LOCAL | SCALED),
    sanitized((1, 512, 64), (2, 1, 64), 1056, "float16", (*LLAMA, "packed"), {"activation": 0}),
    sanitized((1, 260, 1024), (2, 1, 64), 1056, "float16", LLAMA, {"layers": 1}),
    ((1, 500, 384), (12, 12, 32), 1536, "float16", MPNET, {"layers": 1}),
    ((1, 32, 384), (12, 12, 32), 1536, "bfloat16", BERT, {}),
    ((1, 128, 768), (12, 12, 64), 3072, "float16", BERT, {}),
    ((1, 256, 768), (12, 12, 64), 1152, "bfloat16", (*MODERNBERT, "packed"), LOCAL),
    ((1, 32, 1024), (16, 8, 128), 3072, "bfloat16", QWEN, {"activation": 3}),
    ((1, 70, 1024), (4, 2, 64), 8192, "float16", LLAMA, {"layers": 1, "eps": 0.5}),
]


def check(arguments, implementation):
    out = np.asarray(layer_stack(**arguments, implementation=implementation)["out"])
    expected = stack_oracle.layer_stack(**arguments)
    tolerance = layer_stack.spec.tolerances[out.dtype.name]
    np.testing.assert_allclose(out.astype(float), expected, tolerance, tolerance, strict=True)
    return out


@pytest.mark.parametrize(("shape", "heads", "inner", "dtype", "features", "options"), CASES)
def test_values(hopper_implementation, shape, heads, inner, dtype, features, options):
    arguments = stack_oracle.arguments(shape, heads, inner, dtype, *features, **options)
    check(arguments, hopper_implementation)


@pytest.mark.sanitize
def test_padding_may_hold_any_id(hopper_implementation):
    arguments = stack_oracle.arguments((1, 70, 64), (2, 2, 32), 64, "float16", *BERT, "packed")
    for name in "ids", "type_ids":
        arguments[name][0, arguments["ends"].max() :] = -(2**31)
    check(arguments, hopper_implementation)


@pytest.mark.sanitize
@pytest.mark.parametrize(("name", "stray"), [("ids", 50), ("ids", -1), ("type_ids", 3)])
def test_a_row_that_a_table_lacks_is_nan(hopper_implementation, name, stray):
    arguments = stack_oracle.arguments((1, 9, 64), (2, 2, 32), 64, "float16", *BERT)
    arguments[name][0, 4] = stray
    out = layer_stack(**arguments, implementation=hopper_implementation)["out"]
    assert np.isnan(out[0, 4]).all()


def test_every_token_may_be_a_text(hopper_implementation):
    arguments = stack_oracle.arguments((1, 512, 32), (1, 1, 32), 32, "float16", *BERT, layers=1)
    check(arguments | {"ends": np.arange(1, 513, dtype=np.int32)[None]}, hopper_implementation)
