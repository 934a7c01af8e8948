"""Inputs on which other flash attentions have gone wrong, and what surrounds the op in a model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flash_checks import ARRAYS, KEY, Problem, flat, ragged, runs, scattered

import jaxops


def numbered(shape, axis, dtype):
    """Each element is its index along `axis`."""
    return np.broadcast_to(np.indices(shape, sparse=True)[axis], shape).astype(dtype)


@pytest.mark.parametrize(("dtype", "mean"), [("bfloat16", 228), ("float32", 227.5)])
def test_left_padding(either, dtype, mean):
    v, mask = numbered((1, 256, 1, 64), 1, jnp.bfloat16), runs([(0, 200), (1, 56)])
    out, lse = jax.device_get(either(**flat(v), mask=mask, out_dtype=dtype, return_lse=True))
    np.testing.assert_allclose(out[0, 200:].astype(float), mean, 1e-6)
    np.testing.assert_allclose(lse[0, 200:], np.log(56), 1e-6)
    assert not out[0, :200].any()
    assert np.isneginf(lse[0, :200]).all()


def test_products_that_overflow_float16(either):
    v = numbered((1, 4, 1, 64), 1, np.float16)
    arrays = {name: np.full_like(x, 40) for name, x in flat(v).items()} | {"v": v}

    @jax.jit
    def run(arrays):
        out, pull_back = jax.vjp(lambda arrays: either(**arrays), arrays)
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


def test_a_cotangent_that_overflows_float16_where_a_query_has_no_keys(either):
    v = numbered((1, 8, 1, 64), 1, np.float16)
    mask = runs([(1, 4), (2, 2), (0, 2)]), runs([(1, 4), (0, 4)])
    cotangent = np.broadcast_to(np.where(mask[1], 1, 1e5)[..., None, None], v.shape).astype(
        np.float32
    )

    def attend(values):
        return either(**flat(v) | {"v": values}, mask=mask, out_dtype=np.float32)

    (d_v,) = jax.vjp(attend, v)[1](cotangent)
    np.testing.assert_array_equal(d_v, np.where(cotangent == 1, 1, 0))


def test_more_batch_entries_than_a_grid_has_rows(either):
    values = (np.arange(65536) % 251).astype(jnp.bfloat16)
    # Made outside `jit`: before jax 0.12, a CPU's product of constants can read unwritten memory.
    arrays = flat(np.broadcast_to(values[:, None, None, None], (len(values), 8, 1, 32)))

    @jax.jit
    def extremes(arrays):
        out = either(**arrays)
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


def assert_padding_is_ignored(problem, attend, filler):
    is_real = problem.arguments["mask"][..., None, None] != 0
    poisoned = {n: np.where(is_real, problem.arguments[n], filler) for n in "qkv"}
    clean = problem.cotangents
    problem.cotangents = {
        "out": np.where(is_real, clean["out"], filler),
        "lse": np.where(is_real[..., 0], clean["lse"], filler),
    }
    dtype = problem.arguments["q"].dtype
    results, gradients = problem.run(attend, **{n: x.astype(dtype) for n, x in poisoned.items()})
    problem.cotangents = clean
    problem.assert_results(results | gradients)


PADDING = {
    "right": (runs([(1, 70), (0, 30)], [(1, 33), (0, 67)]), 2, 64, "bfloat16", np.nan),
    "anywhere": (scattered((2, 200), [0, 1, 1, 2]), 2, 128, "float16", np.inf),
    "many items": (ragged(12, 190)[:, ::-1], 6, 32, "bfloat16", -np.inf),
    "one tile": (ragged(5, 50), 2, 64, "float16", np.nan),
}


@pytest.mark.parametrize("padding", PADDING)
@pytest.mark.parametrize("options", [{}, {"k_offset": 1000}], ids=["near", "far"])
def test_padding_may_hold_nan_with_tables(flash, padding, options):
    mask, heads, width, dtype, filler = PADDING[padding]
    shape = *mask.shape, mask.shape[1], heads, width
    assert_padding_is_ignored(Problem.random(shape, dtype, mask=mask, **options), flash, filler)


@pytest.mark.parametrize("padding", PADDING)
@pytest.mark.parametrize("options", [{}, {"reach": 20, "window": 70}], ids=["none", "distance"])
def test_padding_may_hold_nan_without_tables(plain, padding, options):
    mask, heads, width, dtype, filler = PADDING[padding]
    shape = *mask.shape, mask.shape[1], heads, width
    assert_padding_is_ignored(Problem.plain(shape, dtype, mask=mask, **options), plain, filler)


@pytest.mark.parametrize("name", "qkv")
def test_a_text_that_overflows_gives_no_other_a_wrong_number(flash, name):
    mask = runs([(1, 20), (2, 44), (3, 70)])
    problem = Problem.random((1, 134, 134, 2, 32), "float16", mask=mask)
    broken = problem.arguments[name].copy()
    broken[0, 3] = np.inf
    good, bad = (problem.run(flash, "qkv", **given) for given in ({}, {name: broken}))
    assert not np.isfinite(bad[0]["out"][0, 3]).any()
    # The kernels turn a text that shares a tile with it to NaN.
    spared = slice(20 if flash.keywords["implementation"] == "xla" else 64, None)
    for expected, actual in zip(*map(jax.tree.leaves, (good, bad)), strict=True):
        np.testing.assert_array_equal(actual[:, spared], expected[:, spared])
        assert ((actual == expected) | ~np.isfinite(actual))[:, 20:].all()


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
