"""The tables that the host computes for the kernels, over more settings than could be compiled."""

import numpy as np
import oracles
import pytest

from jaxops.ops._positions import Buckets

SPANS = [*range(1, 18), 37, 64, 255, 256]


def _settings(span):
    lowest = span // 2 + 2
    for max_position in (None, lowest, lowest + 1, span + 2, 5 * span, 2**20):
        yield span, max_position, True
    yield span, None, False


@pytest.mark.parametrize("span", SPANS)
@pytest.mark.parametrize("longest", [1, 6, 1500])
def test_slots_and_starts_agree_with_the_formula(span, longest):
    distances = np.arange(-longest, longest + 1)
    for settings in _settings(span):
        expected = np.array([oracles.slot(int(r), *settings) for r in distances])
        slots, starts = Buckets(*settings).slots(longest), Buckets(*settings).starts(longest)
        reach = len(slots) // 2
        looked_up = slots[np.clip(distances, -reach, reach) + reach]
        np.testing.assert_array_equal(looked_up, expected, err_msg=str(settings))
        bracketed = np.searchsorted(starts, distances, side="right") - 1
        np.testing.assert_array_equal(bracketed, expected, err_msg=str(settings))


def test_a_table_ends_about_where_slots_stop_changing():
    assert 512 <= len(Buckets(256, 512, True).slots(10**6)) // 2 <= 514
