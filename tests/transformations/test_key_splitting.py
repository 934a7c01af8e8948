"""Splitting the keys of `flash_disentangled_attention` changes none of its answers."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flash_checks import KEY, Problem, runs
from jax.sharding import AxisType
from rings import mesh_of

import jaxops

# Chunks of one text, of two, and of padding alone, and queries that have no key at all.
MASKS = (
    runs([(1, 4), (2, 3), (0, 2)], [(3, 2), (1, 7)]),
    runs([(1, 130), (2, 170)], [(0, 210), (1, 90)]),
)
EVERYTHING = {"mask": MASKS, "dropout_rate": 0.25, "dropout_key": KEY, "q_offset": 140}
SHAPE = (2, 9, 300, 2, 32)


@pytest.mark.parametrize(
    "options",
    [
        {"key_splits": 3, "k_offset": np.array(-20, np.int32), **EVERYTHING},
        {"key_splits": 7, "out_dtype": np.dtype("float32")},
    ],
    ids=["evenly", "with padding"],
)
def test_results_and_gradients(flash, options):
    Problem.random(SHAPE, **options).check_gradients(flash)


def test_few_queries_against_many_keys(flash):
    Problem.random((1, 5, 4096, 2, 64), "float16", span=256, q_offset=2000).check_forward(flash)


def test_more_chunks_than_keys(flash):
    Problem.random((1, 3, 2, 1, 32), key_splits=4).check_forward(flash)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_batch_and_heads_stay_sharded(axis_type):
    mesh = mesh_of(axis_type=axis_type, data=2, heads=2)
    tokens = jax.NamedSharding(mesh, jax.P("data", None, "heads", None))
    problem = Problem.random(SHAPE, "float32", key_splits=3, **EVERYTHING)
    placed = {name: jax.device_put(problem.arguments[name], tokens) for name in "qkv"}
    out, lse = jaxops.flash_disentangled_attention(**problem.arguments | placed)
    assert out.sharding.is_equivalent_to(tokens, 4)
    problem.assert_results(jax.device_get({"out": out, "lse": lse}))


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "key_splits", "expected"),
    [
        (1, 64, 65536, None, 8),
        (1, 64, 55000, None, 11),
        (1, 64, 65537, None, 11),
        (2, 64, 65536, None, 4),
        (1, 64, 4096, None, 4),
        (1, 64, 65536, 32, 32),
        (1, 64, 65536, 1, None),
        (1, 64, 2048, None, None),
        (4, 64, 65536, None, None),
        (1, 512, 65536, None, None),
    ],
)
def test_the_number_of_chunks(batch, queries, keys, key_splits, expected):
    def attend(q, k):
        return jaxops.flash_disentangled_attention(q, k, k, None, None, key_splits=key_splits)

    q, k = (jax.ShapeDtypeStruct((batch, n, 12, 64), jnp.bfloat16) for n in (queries, keys))
    program = str(jax.make_jaxpr(attend)(q, k))
    parts = re.search(rf"f32\[{batch},(\d+),1,{queries},12\]", program)
    assert (parts and int(parts[1])) == expected
    assert ("jaxops_attention_update" in program) == bool(expected)


def test_errors_give_the_unsplit_shapes():
    arguments = Problem.random(SHAPE, mask=(None, MASKS[1][:, :299])).arguments
    with pytest.raises(ValueError, match=r"key_mask.*299"):
        jaxops.flash_disentangled_attention(**arguments, key_splits=3)
    with pytest.raises(ValueError, match="key_splits must be an integer"):
        jaxops.flash_disentangled_attention(**arguments, key_splits=0)
