"""`flash_attention`'s results and gradients, on shapes that cross the edges of its kernels."""

import itertools

import jax
import numpy as np
import pytest
from flash_checks import KEY, Problem, in_one_array, ragged, runs, scattered

import jaxops

DROPOUT = {"dropout_rate": 0.2, "dropout_key": KEY}


def case(name, shape, dtype="bfloat16", *, sanitize=False, **options):
    """`shape` is `[B, Q, K, H, D]`. Offsets are traced where they are arrays."""
    marks = [pytest.mark.sanitize] if sanitize else []
    return pytest.param(Problem.plain(shape, dtype, **options), id=name, marks=marks)


SHAPES = [
    case("one_token", (2, 1, 1, 2, 64), sanitize=True),
    case("tile_tails", (2, 65, 127, 3, 32), "float16", sanitize=True),
    case("few_keys", (2, 321, 19, 2, 128), "float16", reach=5, sanitize=True),
    case("more_tiles_than_lanes", (1, 2200, 2200, 1, 32), reach=128),
    case("unprepared_masks", (40, 128, 128, 2, 32), mask=ragged(40, 128), sanitize=True),
    case(
        "stacked_entries", (5, 50, 50, 2, 64), mask=ragged(5, 50), window=9, reach=4, sanitize=True
    ),
    case("two_warpgroups", (17, 128, 300, 4, 64), reach=70, q_offset=70, sanitize=True),
    case("two_warpgroups_d128", (23, 100, 330, 3, 128), "float16", sanitize=True),
    case("three_warpgroups", (10, 190, 450, 7, 64), k_offset=-130),
    case(
        "three_warpgroups_d32",
        (10, 190, 190, 7, 32),
        mask=ragged(10, 190),
        window=70,
        sanitize=True,
    ),
    case("three_warpgroups_bias", (10, 150, 140, 7, 64), reach=70, sanitize=True, **DROPOUT),
    case("three_entries", (70, 50, 50, 8, 64), mask=ragged(70, 50), reach=4),
    case("three_warpgroups_twice", (21, 140, 140, 8, 32)),
    case("long_rows", (9, 512, 512, 7, 64), reach=128, mask=ragged(9, 512)),
    case(
        "long_rows_d32",
        (9, 500, 500, 7, 32),
        "float16",
        mask=np.sort(scattered((9, 500), range(9))),
    ),
    case("holes", (2, 200, 200, 2, 32), mask=scattered((2, 200), [0, -3, 2**31 - 1])),
    case("sharp_softmax", (1, 270, 270, 2, 64), "float16", scale=0.5, reach=3),
    case("narrow_bias", (2, 130, 130, 2, 64), reach=40, bias_dtype="bfloat16"),
    case("float32_output", (2, 130, 200, 2, 32), out_dtype=np.float32, reach=9),
    case("lse_cotangent_alone", (1, 130, 200, 2, 64), through=["lse"], reach=9),
    case("split_keys", (2, 9, 300, 2, 32), key_splits=3, reach=20, window=150, q_offset=140),
    case("out_of_the_window", (1, 70, 130, 2, 64), q_offset=2**29, k_offset=-(2**29), window=2**29),
    case(
        "widest_window",
        (1, 70, 130, 2, 64),
        q_offset=2**29,
        k_offset=-(2**29),
        window=2**31 - 1,
        reach=2,
    ),
]
LENGTH = 300
SETTINGS = {
    "offsets": {"q_offset": np.array(-37), "k_offset": 11},
    "left padding": {"mask": runs([(0, 70), (1, 230)], [(0, 299), (1, 1)])},
    "packed": {"mask": runs([(1, 64), (2, 1), (3, 200), (0, 35)], [(1, 150), (2, 150)])},
    "dropout": DROPOUT,
}
KINDS = [{"window": window} for window in (0, 1, 63, 64, 1000)]
KINDS += [{"reach": reach} for reach in (0, 1, 100, 400)] + [{"window": 64, "reach": 100}]


@pytest.mark.parametrize("problem", SHAPES)
def test_results_and_gradients(plain, problem):
    problem.check_gradients(plain)


@pytest.mark.parametrize(("kind", "setting"), list(itertools.product(KINDS, SETTINGS)), ids=str)
def test_each_window_and_reach(plain, kind, setting):
    Problem.plain((2, LENGTH, LENGTH, 2, 64), **kind, **SETTINGS[setting]).check_gradients(plain)


def test_a_window_gives_the_mean_of_its_keys(plain):
    v = np.broadcast_to(np.arange(200, dtype=np.float16)[None, :, None, None], (1, 200, 1, 64))
    out = plain(0 * v, 0 * v, v, window=64)
    np.testing.assert_allclose(out[0, [0, 100, 199], 0, 0], [32, 100, 167], 1e-3)


def test_a_bias_of_minus_infinity_makes_attention_causal(plain):
    v = np.broadcast_to(np.arange(200, dtype=np.float16)[None, :, None, None], (1, 200, 1, 64))
    out = plain(0 * v, 0 * v, v, distance_bias=np.float32([[-np.inf, 0, 0]]))
    np.testing.assert_allclose(out[0, :, 0, 0], np.arange(200) / 2, 1e-3)


@pytest.mark.parametrize("wrt", [["q"], ["v"], ["distance_bias"]], ids="-".join)
def test_gradients_of_only_some_inputs(plain, wrt):
    Problem.plain((2, 70, 130, 2, 32), reach=9).check_gradients(plain, wrt)


@pytest.mark.parametrize("empty", "BQKH")
def test_empty_arrays(plain, empty):
    sizes = {"B": 2, "Q": 5, "K": 7, "H": 2, "D": 32} | {empty: 0}
    Problem.plain(tuple(sizes.values()), reach=2, window=3).check_gradients(plain)


@pytest.mark.sanitize
@pytest.mark.parametrize("width", [32, 64, 128])
def test_q_k_and_v_in_one_array(plain, width):
    options = {"mask": ragged(3, 150), "reach": 20, "window": 90} | DROPOUT
    Problem.plain((3, 150, 150, 2, width), **options).check_gradients(in_one_array(plain))


def test_the_portable_path_skips_what_the_window_leaves_out():
    def step(q):
        attend = jaxops.flash_attention
        return jax.grad(lambda q: attend(q, q, q, window=64, implementation="xla").sum())(q)

    program = jax.jit(step).lower(jax.ShapeDtypeStruct((1, 8192, 1, 8), np.float32)).as_text()
    assert "128x256xf32" in program
    assert "128x8192" not in program


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"window": -1}, ValueError, "window must be an integer"),
        ({"distance_bias": np.ones((2, 4), np.float32)}, ValueError, r"2R \+ 1 columns.* got 4"),
        (
            {"distance_bias": np.ones((3, 5), np.float32)},
            ValueError,
            "distance_bias must have shape",
        ),
        (
            {"distance_bias": np.ones((2, 5), np.float16)},
            TypeError,
            "distance_bias must have dtype",
        ),
        ({"mask": np.ones((2, 9), np.float32)}, TypeError, "mask must have dtype"),
        ({"dropout_rate": 0.1}, ValueError, "needs a dropout_key"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=f"^flash_attention: .*{message}"):
        jaxops.flash_attention(**Problem.plain((2, 9, 9, 2, 32)).arguments | options)
