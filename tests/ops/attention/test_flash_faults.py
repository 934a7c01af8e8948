"""Inputs on which other flash attentions have gone wrong, and what surrounds the op in a model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flash_checks import ARRAYS, KEY, Problem, flat, ragged, runs

import jaxops


def numbered(shape, axis, dtype):
    """Each element is its index along `axis`."""
    return np.broadcast_to(np.indices(shape, sparse=True)[axis], shape).astype(dtype)


@pytest.mark.parametrize(("dtype", "mean"), [("bfloat16", 228), ("float32", 227.5)])
def test_left_padding(flash, dtype, mean):
    v, mask = numbered((1, 256, 1, 64), 1, jnp.bfloat16), runs([(0, 200), (1, 56)])
    out, lse = jax.device_get(flash(**flat(v), mask=mask, out_dtype=dtype, return_lse=True))
    np.testing.assert_allclose(out[0, 200:].astype(float), mean, 1e-6)
    np.testing.assert_allclose(lse[0, 200:], np.log(56), 1e-6)
    assert not out[0, :200].any()
    assert np.isneginf(lse[0, :200]).all()


def test_products_that_overflow_float16(flash):
    v = numbered((1, 4, 1, 64), 1, np.float16)
    arrays = {name: np.full_like(x, 40) for name, x in flat(v).items()} | {"v": v}

    @jax.jit
    def run(arrays):
        out, pull_back = jax.vjp(lambda arrays: flash(**arrays), arrays)
        return out, *pull_back(jnp.ones_like(out))

    out, gradients = jax.device_get(run(arrays))
    np.testing.assert_array_equal(out, 1.5)
    np.testing.assert_allclose(gradients["v"], 1, 1e-2)
    assert all(np.isfinite(x).all() for x in gradients.values())


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
@pytest.mark.parametrize(("batch", "queries"), [(1, 64), (140, 64), (70, 128)])
def test_a_large_constant_bias_is_the_same_in_near_and_far_tiles(flash, dtype, batch, queries):
    """Only the first of the two tiles of keys is within reach of the first 64 queries."""
    v = numbered((batch, 128, 1, 64), 1, dtype)
    q, pos_k = np.full((batch, queries, 1, 64), 41, dtype), np.full((512, 1, 64), 41, dtype)

    @jax.jit
    def run(v):
        out, pull_back = jax.vjp(lambda v: flash(q, 0 * v, v, None, pos_k, k_offset=512), v)
        return out, *pull_back(jnp.ones_like(out))

    out, d_v = jax.device_get(run(v))
    np.testing.assert_allclose(out.astype(float), 63.5, 1e-2)
    np.testing.assert_allclose(d_v.astype(float), queries / 128, 1e-2)


def test_a_cotangent_that_overflows_float16_where_a_query_has_no_keys(flash):
    v = numbered((1, 8, 1, 64), 1, np.float16)
    mask = runs([(1, 4), (2, 2), (0, 2)]), runs([(1, 4), (0, 4)])
    cotangent = np.broadcast_to(np.where(mask[1], 1, 1e5)[..., None, None], v.shape).astype(
        np.float32
    )

    def attend(values):
        return flash(**flat(v) | {"v": values}, mask=mask, out_dtype=np.float32)

    (d_v,) = jax.vjp(attend, v)[1](cotangent)
    np.testing.assert_array_equal(d_v, np.where(cotangent == 1, 1, 0))


def test_more_batch_entries_than_a_grid_has_rows(flash):
    values = (np.arange(65536) % 251).astype(jnp.bfloat16)
    # Made outside `jit`: before jax 0.12, a CPU's product of constants can read unwritten memory.
    arrays = flat(np.broadcast_to(values[:, None, None, None], (len(values), 8, 1, 32)))

    @jax.jit
    def extremes(arrays):
        out = flash(**arrays)
        return out.min((1, 2, 3)), out.max((1, 2, 3))

    np.testing.assert_array_equal(np.array(extremes(arrays), float), [values.astype(float)] * 2)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("k_offset", [0, 1000], ids=["near", "far"])
@pytest.mark.parametrize("heads", [2, 34], ids=["unprepared", "prepared"])
def test_padding_may_hold_any_finite_value_and_gets_zeros(flash, dtype, k_offset, heads):
    mask = runs([(1, 70), (0, 58)], [(0, 30), (1, 50), (0, 1), (2, 47)])
    problem = Problem.random((2, 128, 128, heads, 64), dtype, mask=mask, k_offset=k_offset)
    huge, is_real = jnp.finfo(dtype).max, mask[..., None, None] != 0
    arrays = {name: problem.arguments[name] for name in ("q", "k", "v")}
    poisoned = {n: np.where(is_real, x, np.where(x < 0, -huge, huge)) for n, x in arrays.items()}
    problem.check_gradients(flash, **poisoned)


@pytest.mark.parametrize("empty", "BQKH")
def test_empty_arrays(flash, empty):
    sizes = {"B": 2, "Q": 5, "K": 7, "H": 2, "D": 32} | {empty: 0}
    Problem.random(tuple(sizes.values())).check_gradients(flash)


def test_x64_mode_widens_no_result(flash):
    options = {"mask": runs([(0, 9), (1, 11)]).astype(np.int64), "q_offset": np.array(3)}
    problem = Problem.random((1, 20, 20, 2, 32), dropout_rate=0.1, dropout_key=KEY, **options)
    with jax.enable_x64(True):
        problem.check_gradients(flash)


@pytest.mark.parametrize("wrt", [["q"], ["v"], ["k", "pos_k"], ["pos_q"]], ids="-".join)
def test_gradients_of_only_some_inputs(flash, wrt):
    Problem.random((2, 70, 130, 2, 32)).check_gradients(flash, wrt)


@pytest.mark.parametrize("repeatable", [False, True])
def test_results_repeat_bit_for_bit(flash, repeatable):
    problem = Problem.random((6, 300, 300, 4, 64), mask=ragged(6, 300), repeatable=repeatable)
    run = problem.compiled(flash)
    first, *others = (results | gradients for results, gradients in (run() for _ in range(3)))
    for name in ("out", "lse", *(ARRAYS if repeatable else "qkv")):
        assert {np.asarray(x[name]).tobytes() for x in others} == {
            np.asarray(first[name]).tobytes()
        }, name


def test_blocks_of_keys_merge_into_the_whole(flash):
    # Some queries have no key in the first block, some none in the second, and some none at all.
    mask = runs([(1, 60), (2, 100), (3, 40)], [(0, 130), (1, 70)])

    def merged(q, k, v, pos_q, pos_k, *, mask, **options):
        def part(keys):
            arrays = q, k[:, keys], v[:, keys], pos_q, pos_k
            masks = mask, mask[:, keys]
            return flash(*arrays, mask=masks, k_offset=keys.start, out_dtype="float32", **options)

        outs, lses = zip(part(slice(0, 100)), part(slice(100, 200)), strict=True)
        return jaxops.attention_update(lses, outs, update_type=1, out_dtype=q.dtype)

    Problem.random((2, 200, 200, 2, 64), mask=mask).check_gradients(merged)
