"""Causal masks, windows with two sides, shared heads of keys, and head dims between the widths."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import needs_kernels
from flash_checks import KEY, Problem, in_one_array, ragged, runs

import jaxops
from jaxops.core import backend

CAUSAL = {"is_causal": True}
DROPOUT = {"dropout_rate": 0.2, "dropout_key": KEY}
LEFT_PADDING = runs([(0, 70), (1, 230)], [(0, 299), (1, 1)])
PACKED = runs([(1, 64), (2, 1), (3, 200), (0, 35)], [(1, 150), (2, 150)])


def case(name, shape, dtype="bfloat16", *, sanitize=False, **options):
    """`shape` is `[B, Q, K, H, Hk, D]`."""
    *sizes, key_heads, width = shape
    make = functools.partial(Problem.plain, (*sizes, width), dtype, key_heads=key_heads, **options)
    # These are so large only to fill the kernels' waves, which a CPU does not have.
    is_full = jax.default_backend() == "cpu" and shape[0] * shape[1] > 4000
    marks = [pytest.mark.sanitize] * sanitize + [pytest.mark.full] * is_full
    return pytest.param(make, id=name, marks=marks)


CASES = [
    *(case(f"groups_of_{6 // n}", (2, 130, 130, 6, n, 64), **CAUSAL) for n in (6, 3, 2, 1)),
    case("groups_with_no_mask", (2, 65, 127, 6, 2, 32), "float16", sanitize=True),
    case("packed", (2, 300, 300, 4, 2, 128), mask=PACKED, sanitize=True, **CAUSAL),
    case("left_padding", (2, 300, 300, 3, 1, 64), mask=LEFT_PADDING, **CAUSAL),
    case("later_queries", (2, 70, 300, 4, 2, 64), q_offset=np.array(241), k_offset=11, **CAUSAL),
    case("earlier_queries", (2, 300, 200, 2, 1, 32), q_offset=-137, sanitize=True, **CAUSAL),
    case("farthest_keys", (1, 70, 200, 2, 1, 32), q_offset=2**29, k_offset=-(2**29), **CAUSAL),
    case("only_later_keys", (1, 70, 200, 2, 1, 32), q_offset=-(2**29), k_offset=2**29, **CAUSAL),
    case("causal_window", (2, 300, 300, 4, 2, 64), window=(100, 30), mask=PACKED, **CAUSAL),
    case("unequal_sides", (2, 300, 300, 2, 1, 64), window=(3, 70), q_offset=5),
    case("open_to_the_right", (9, 300, 300, 4, 2, 32), window=(0, 2**31 - 1)),
    case("one_key", (2, 130, 130, 2, 1, 64), window=(0, 9), **CAUSAL, **DROPOUT),
    case("dropout", (2, 300, 300, 6, 2, 128), mask=PACKED, sanitize=True, **CAUSAL, **DROPOUT),
    case("bias", (2, 300, 300, 6, 2, 64), reach=70, sanitize=True, **CAUSAL, **DROPOUT),
    case("stacked_entries", (35, 50, 50, 4, 2, 128), mask=ragged(35, 50), **CAUSAL, **DROPOUT),
    case("split_keys", (2, 9, 300, 4, 2, 32), key_splits=3, q_offset=150, **CAUSAL),
    case("more_tiles_than_lanes", (1, 2200, 2200, 2, 1, 32), **CAUSAL),
    # Several waves, of which only the last are ordered across entries. Blocks of three warpgroups
    # suit 260 tokens, and blocks of two suit 250.
    case("longest_first", (23, 260, 260, 8, 4, 72), sanitize=True, **CAUSAL),
    case("longest_first_in_twos", (23, 250, 250, 8, 4, 128), mask=ragged(23, 250), **CAUSAL),
    case("three_warpgroups_for_dq", (11, 384, 384, 6, 2, 64), **CAUSAL),
    case("three_wide_warpgroups", (4, 330, 200, 12, 4, 128), "float16", out_dtype=np.float32),
    case(
        "three_with_a_bias",
        (2, 300, 300, 24, 8, 128),
        mask=PACKED,
        reach=70,
        sanitize=True,
        **DROPOUT,
    ),
    case(
        "three_in_a_window",
        (4, 330, 330, 12, 4, 96),
        mask=ragged(4, 330),
        window=(70, 9),
        sanitize=True,
    ),
    case("four_warpgroups", (9, 512, 512, 6, 2, 64), mask=ragged(9, 512), **CAUSAL),
    case("d8", (2, 70, 130, 4, 2, 8), sanitize=True),
    case("d24", (2, 130, 130, 2, 2, 24), out_dtype=np.float32, sanitize=True, **CAUSAL),
    case("d40", (2, 130, 130, 3, 1, 40), "float16", reach=9, sanitize=True),
    case("d120", (2, 300, 300, 2, 1, 120), mask=LEFT_PADDING, out_dtype=np.float32),
]
WIDE_CASES = [
    case("one_wave", (2, 100, 100, 3, 1, 256), mask=ragged(2, 100), sanitize=True),
    case("two_warpgroups", (18, 200, 330, 3, 1, 256), "float16", sanitize=True),
    case("causal", (20, 300, 300, 3, 1, 256), mask=ragged(20, 300), sanitize=True, **CAUSAL),
    case("window_and_bias", (12, 260, 260, 3, 3, 256), window=(70, 9), reach=40, **DROPOUT),
    case("d136", (2, 130, 70, 2, 1, 136), sanitize=True),
    case("d200", (2, 130, 70, 2, 1, 200), out_dtype=np.float32, sanitize=True),
]


@pytest.mark.parametrize("make", CASES)
def test_results_and_gradients(plain, make):
    make().check_gradients(plain)


@pytest.mark.parametrize("make", WIDE_CASES)
def test_wide_heads(hopper_implementation, make):
    attend = functools.partial(jaxops.flash_attention, implementation=hopper_implementation)
    make().check_forward(attend)


@pytest.mark.filterwarnings("ignore:flash_attention takes the portable path")
def test_gradients_of_wide_heads():
    problem = Problem.plain((2, 130, 130, 3, 256), key_heads=1, **CAUSAL)
    problem.check_gradients(jaxops.flash_attention)


@needs_kernels
@pytest.mark.parametrize(
    ("width", "options", "reason"),
    [
        (256, {}, "the backward kernels take a head dim up to 128"),
        (256, {"use_wgmma": False}, "a head dim above 128 needs the wgmma kernels"),
        (20, {}, "a multiple of 8, up to 256, and q has 20"),
    ],
)
def test_a_head_with_no_kernel_warns(monkeypatch, width, options, reason):
    def loss(q):
        return jaxops.flash_attention(q, q, q, **options).sum()

    monkeypatch.setattr(backend, "has_wgmma", lambda: True)
    backend.warn_once.cache_clear()
    traced = jax.jit(jax.grad(loss)).trace(jax.ShapeDtypeStruct((1, 9, 1, width), jnp.bfloat16))
    with pytest.warns(RuntimeWarning, match=reason):
        traced.lower(lowering_platforms=("cuda",))


@pytest.mark.parametrize(
    ("options", "mean"), [(CAUSAL, 50), (CAUSAL | {"window": 64}, 68), ({"window": (10, 30)}, 110)]
)
def test_flat_scores_give_the_mean_of_the_allowed_keys(plain, options, mean):
    v = np.broadcast_to(np.arange(200, dtype=np.float16)[None, :, None, None], (1, 200, 1, 64))
    assert plain(0 * v, 0 * v, v, **options)[0, 100, 0, 0] == mean


def test_blocks_of_keys_merge_into_the_whole(plain):
    def in_blocks(q, k, v, **options):
        options["out_dtype"] = jnp.float32
        parts = [
            plain(q, k[:, start:end], v[:, start:end], k_offset=start, **options)
            for start, end in itertools.pairwise([0, 70, 199, 200])
        ]
        outs, lses = zip(*parts, strict=True)
        return jaxops.attention_update(lses, outs, update_type=1, out_dtype=q.dtype)

    Problem.plain((2, 200, 200, 4, 64), key_heads=2, **CAUSAL).check_gradients(in_blocks)


@pytest.mark.sanitize
def test_q_k_and_v_in_one_array(plain):
    Problem.plain((2, 200, 200, 3, 48), scale=0.1, **CAUSAL).check_gradients(in_one_array(plain))


@pytest.mark.parametrize("key_heads", [1, 2, 4])
def test_heads_shard_with_no_gather(key_heads):
    explicit = (jax.sharding.AxisType.Explicit,)
    mesh = jax.make_mesh((4,), ("heads",), explicit, devices=jax.devices("cpu"))
    problem = Problem.plain((2, 20, 20, 8, 8), "float32", key_heads=key_heads, **CAUSAL)
    by_head = jax.P(None, None, "heads", None)
    specs = by_head, *[by_head if key_heads == 4 else jax.P()] * 2
    with jax.set_mesh(mesh):
        arrays = jax.device_put(tuple(problem.arguments[name] for name in "qkv"), specs)
        attend = jax.jit(functools.partial(jaxops.flash_attention, **CAUSAL))
        compiled = attend.lower(*arrays).compile()
    out = compiled(*arrays)
    assert "all-gather" not in compiled.as_text()
    assert out.sharding.spec == by_head
    problem.assert_results({"out": np.asarray(out)})


def test_the_portable_path_neither_scores_all_keys_nor_repeats_them():
    attend = functools.partial(jaxops.flash_attention, implementation="xla", **CAUSAL)
    q, k = (jax.ShapeDtypeStruct((1, 8192, heads, 8), np.float32) for heads in (3, 1))
    program = jax.jit(attend).trace(q, k, k).lower(lowering_platforms=("cpu",)).as_text()
    assert "3x1x1x64x128xf32" in program
    assert "x64x8192x" not in program
    assert "3x1x1x128x8xf32" not in program


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": (1, 2, 3)}, "window must be an integer or a pair"),
        ({"window": (4, -1)}, "window must be an integer, at least 0"),
        ({"window": (None, 0)}, "window must be an integer, at least 0"),
        ({"is_causal": "yes"}, "is_causal must be True, False"),
        ({"key_heads": 3}, "heads that divides the 4 of q, but got 3"),
        ({"key_heads": 0}, "heads that divides the 4 of q, but got 0"),
    ],
    ids=str,
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=f"^flash_attention: .*{message}"):
        jaxops.flash_attention(**Problem.plain((2, 9, 9, 4, 32), **options).arguments)
