"""The tables that the host computes for the kernels, over more settings than could be compiled."""

import numpy as np
import oracles
import pytest

from jaxops.ops._attention.positions import FAR, Buckets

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


@pytest.mark.parametrize("span", SPANS)
def test_a_table_ends_just_where_slots_stop_changing(span):
    for settings in _settings(span):
        if span % 2 and settings[1] == 2**20:
            continue
        reach = len(Buckets(*settings).slots(FAR)) // 2
        ends = [[oracles.slot(r, *settings) for r in (-n, n)] for n in (reach - 1, reach, FAR)]
        assert ends[1] == ends[2], settings
        assert reach == 0 or ends[0] != ends[2], settings


def test_a_table_too_long_to_hold_is_refused():
    with pytest.raises(ValueError, match=r"span 5 and max_position 16384.*4194304.*even span"):
        Buckets(5, 2**14, True).slots(FAR)
