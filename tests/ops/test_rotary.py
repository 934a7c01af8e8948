import numpy as np
import pytest
from checks import assert_close, check_forward, check_gradients
from op_arguments import FLOATS
from op_arguments import rotary as make_arguments

from jaxops import rotary


def test_channels_pair_by_halves(implementation):
    x = np.float32([1, 2, 3, 4]).reshape(1, 1, 4)
    out = rotary(x, np.array([1]), np.float32([np.pi / 2, 0]), implementation=implementation)
    assert_close(out.ravel(), np.array([-3, 2, 1, 4]))


def test_position_0_changes_no_bit(implementation):
    arguments = make_arguments(farthest=0)
    np.testing.assert_array_equal(check_forward(rotary, arguments, implementation), arguments["x"])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(5, 1, 2), (2, 3, 9, 3, 128)], ids=str)
def test_values_and_gradients(implementation, shape, dtype):
    check_gradients(rotary, make_arguments(shape, dtype), implementation)


@pytest.mark.parametrize("farthest", [8192, 10**6, 2**24 + 1, 2**31 - 1])
def test_angles_are_exact_at_any_position(implementation, farthest):
    arguments = make_arguments((2, 50, 1, 128), farthest=farthest)
    arguments["positions"][0, :2] = farthest, -farthest
    check_gradients(rotary, arguments, implementation)


def test_frequencies_of_any_sign_and_of_many_turns(implementation):
    frequencies = np.random.default_rng(1).normal(0, 100, 64).astype(np.float32)
    arguments = make_arguments((2, 50, 1, 128), farthest=10**6, frequencies=frequencies)
    check_forward(rotary, arguments, implementation)


def test_a_nan_frequency_spoils_its_own_pair_alone(implementation):
    arguments = make_arguments()
    arguments["frequencies"][3] = np.nan
    out = check_forward(rotary, arguments, implementation)
    assert np.flatnonzero(np.isnan(out).any((0, 1, 2))).tolist() == [3, 19]
