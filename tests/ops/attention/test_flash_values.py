"""Flash attention's results and gradients, on shapes that cross the edges of its kernels.

Tiles have 64 tokens, and a block owns one to three of them. A pair of tiles is far when all its
distances share a slot, and near otherwise.
"""

import numpy as np
import pytest
from flash_checks import KEY, Problem, in_one_array, ragged, runs, scattered


def case(name, shape, dtype="bfloat16", *, sanitize=False, **options):
    """`shape` is `[B, Q, K, H, D]`. Offsets are traced where they are arrays."""
    marks = [pytest.mark.sanitize] if sanitize else []
    return pytest.param(Problem.random(shape, dtype, **options), id=name, marks=marks)


LENGTHS = [
    case("one_tile", (1, 64, 64, 1, 64), span=32, return_lse=False, through=["out"]),
    case("one_token", (2, 1, 1, 2, 64), sanitize=True),
    case("tile_tails", (2, 65, 127, 3, 64), "float16", span=32, sanitize=True),
    case("few_queries", (2, 3, 257, 2, 32), sanitize=True),
    case("few_keys", (2, 321, 19, 2, 128), "float16", sanitize=True),
    case("many_work_items", (21, 140, 140, 8, 32), mask=ragged(21, 140)),
    case("more_tiles_than_lanes", (1, 2200, 2200, 1, 32), span=64),
    # Up to two tiles of keys and a head dim of 64, the forward pass does without `prepare`.
    case("unprepared", (1, 128, 128, 12, 64), span=256, max_position=512),
    case(
        "unprepared_far", (2, 400, 100, 2, 32), "float16", pos_k=None, q_offset=-90, sanitize=True
    ),
    case(
        "unprepared_masked",
        (3, 128, 128, 2, 64),
        mask=runs([(0, 70), (1, 58)], [(1, 30), (2, 60), (0, 38)], [(0, 128)]),
        sanitize=True,
    ),
    case("two_tiles_d128", (2, 128, 100, 2, 128), mask=(None, ragged(2, 100))),
    # With one tile a side, the backward pass takes two entries at a time.
    case("stacked_entries", (4, 64, 64, 2, 64), span=32),
    case("stacked_far_entries", (3, 20, 40, 2, 32), "float16", k_offset=300),
    case(
        "stacked_masked_entries",
        (5, 50, 50, 2, 64),
        mask=runs([(0, 50)], [(1, 50)], [(1, 9), (2, 41)], [(0, 50)], [(0, 20), (1, 30)]),
        dropout_rate=0.1,
        dropout_key=KEY,
        sanitize=True,
    ),
    # The forward pass has one warpgroup a block until an H100 has more tiles than multiprocessors.
    case("two_warpgroups", (9, 250, 520, 4, 64), q_offset=70),
    case("two_warpgroups_d128", (23, 100, 330, 3, 128), "float16", sanitize=True),
    case(
        "two_warpgroups_masked",
        (17, 128, 300, 4, 32),
        mask=(ragged(17, 128), ragged(17, 300)[::-1]),
        dropout_rate=0.1,
        dropout_key=KEY,
        sanitize=True,
    ),
    # 70 heads of 3 tiles of queries fill an H100 once with three warpgroups, but twice with two.
    case("three_warpgroups", (10, 190, 450, 7, 64), k_offset=-130),
    case(
        "three_warpgroups_masked",
        (10, 150, 280, 7, 64),
        "float16",
        mask=(ragged(10, 150), ragged(10, 280)[::-1]),
        dropout_rate=0.1,
        dropout_key=KEY,
        sanitize=True,
    ),
]
POSITIONS = [
    case("far_tiles_d32", (1, 449, 400, 2, 32), "float16", sanitize=True),
    case("far_tiles_d64", (2, 512, 512, 1, 64), span=32),
    case("far_tiles_d128", (1, 400, 577, 1, 128), span=32, sanitize=True),
    case("deberta_v3", (1, 1300, 1300, 1, 64), span=256, max_position=512),
    case("span_past_the_length", (2, 100, 100, 2, 64), "float16", span=512, log_buckets=False),
    case("clamped", (1, 420, 420, 1, 64), span=65, log_buckets=False),
    case("odd_span", (1, 400, 400, 1, 64), "float16", span=7, max_position=40),
    case("skipped_slots", (1, 130, 130, 2, 32), span=32, max_position=20),
    case("one_slot", (1, 200, 200, 2, 64), span=1),
    case("only_pos_k", (1, 400, 330, 2, 64), pos_q=None),
    case("only_pos_q", (1, 330, 400, 2, 64), "float16", pos_k=None),
    case("no_tables", (2, 200, 270, 2, 64), pos_q=None, pos_k=None, sanitize=True),
]
OFFSETS = [
    case("queries_ahead", (1, 200, 450, 2, 64), span=32, q_offset=173, k_offset=-20, sanitize=True),
    case("keys_ahead", (1, 450, 200, 1, 128), q_offset=np.array(-301), k_offset=np.array(-64)),
    case("long_reach", (1, 130, 200, 2, 32), span=32, max_position=5000, k_offset=np.array(700)),
    case("farthest_ahead", (1, 70, 130, 2, 64), q_offset=2**29, k_offset=-(2**29)),
    case("farthest_behind", (1, 70, 130, 2, 64), q_offset=-(2**29), k_offset=np.array(2**29)),
]
MASKS = [
    case(
        "padding_on_each_side",
        (4, 300, 300, 2, 64),
        mask=runs([(1, 70), (0, 230)], [(0, 200), (1, 100)], [(0, 300)], [(1, 300)]).astype(bool),
        sanitize=True,
    ),
    case("holes", (2, 200, 200, 2, 32), "float16", mask=scattered((2, 200), [0, 1, 1])),
    case(
        "empty_tiles_in_the_middle",
        (2, 600, 600, 1, 64),
        span=32,
        mask=runs(
            [(1, 100), (0, 290), (1, 210)], [(1, 64), (0, 64), (1, 128), (0, 64), (1, 270), (0, 10)]
        ),
    ),
    case(
        "packed",
        (2, 450, 450, 1, 128),
        "float16",
        mask=runs([(1, 128), (2, 1), (3, 200), (4, 90), (0, 31)], [(5, 70), (2, 260), (5, 120)]),
    ),
    case("interleaved_texts", (2, 150, 150, 2, 64), mask=scattered((2, 150), [0, -3, 2**31 - 1])),
    case(
        "pair_of_masks",
        (2, 200, 330, 2, 64),
        mask=(
            runs([(1, 60), (2, 100), (3, 40)], [(1, 200)]),
            runs([(4, 130), (2, 70), (0, 10), (1, 120)], [(0, 330)]),
        ),
        sanitize=True,
    ),
    case("key_mask_alone", (2, 70, 140, 2, 32), mask=(None, scattered((2, 140), [0, 1, 2]))),
    case("query_mask_alone", (2, 140, 70, 2, 32), mask=(scattered((2, 140), [0, 1, 2]), None)),
]
OPTIONS = [
    case("sharp_softmax", (1, 270, 270, 2, 64), "float16", scale=0.5),
    case("float32_output", (2, 130, 200, 2, 64), out_dtype=np.float32),
    case("lse_cotangent_alone", (1, 130, 200, 2, 64), through=["lse"]),
    case("repeatable", (3, 330, 330, 2, 64), span=32, repeatable=True, mask=ragged(3, 330)),
    case("dropout", (2, 330, 270, 2, 64), dropout_rate=0.1, dropout_key=KEY),
    case(
        "dropout_with_everything",
        (2, 200, 200, 2, 128),
        "float16",
        mask=runs([(0, 70), (1, 130)], [(1, 90), (2, 110)]),
        q_offset=np.array(-37),
        k_offset=np.array(11),
        dropout_rate=0.5,
        dropout_key=KEY,
        out_dtype=np.float32,
        repeatable=True,
        sanitize=True,
    ),
]


@pytest.mark.parametrize("problem", [pytest.param(*c.values, id=c.id) for c in LENGTHS + MASKS])
def test_forward_alone(flash, problem):
    problem.check_forward(flash)


@pytest.mark.parametrize("problem", [*LENGTHS, *POSITIONS, *OFFSETS, *MASKS, *OPTIONS])
def test_results_and_gradients(flash, problem):
    problem.check_gradients(flash)


@pytest.mark.parametrize(
    "problem",
    [
        case("unprepared", (2, 100, 100, 3, 64), span=256, sanitize=True),
        case("stacked_entries", (5, 50, 50, 2, 32), "float16", pos_k=None, sanitize=True),
        case("far_tiles", (10, 300, 300, 7, 64), mask=ragged(10, 300), sanitize=True),
        case("d128", (2, 270, 270, 2, 128), dropout_rate=0.1, dropout_key=KEY, sanitize=True),
    ],
)
def test_q_k_and_v_in_one_array(flash, problem):
    problem.check_gradients(in_one_array(flash))
