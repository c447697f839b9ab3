import math
from fractions import Fraction

import numpy as np
import pytest

from pytest_conformal.stats.rank import (
    compute_central_range,
    compute_conformal_rank,
    compute_min_calibration_size,
    compute_min_pac_calibration_size,
    compute_new_group_rank,
    compute_pac_rank,
)

CONFIDENCE = Fraction("0.9")


def test_conformal_rank_is_exact_where_floats_round_up():
    assert math.ceil(100 * 0.55) == 56
    assert compute_conformal_rank(99, Fraction("0.55")) == 55


def test_min_calibration_size_is_smallest_with_finite_threshold():
    assert compute_min_calibration_size(CONFIDENCE) == 9
    assert [compute_conformal_rank(size, CONFIDENCE) for size in (9, 8)] == [9, 9]
    assert compute_min_pac_calibration_size(CONFIDENCE, 0.95) == 29
    assert [compute_pac_rank(size, CONFIDENCE, 0.95) for size in (29, 28)] == [29, 29]


def test_pac_rank_is_lowest_that_satisfies_guarantee(rng):
    assert compute_pac_rank(190, CONFIDENCE, 0.95) == 179
    success_rates = (np.sort(rng.uniform(size=(20_000, 190))) >= 0.9).mean(axis=0)
    assert success_rates[177] < 0.95 <= success_rates[178]


def test_new_group_rank_of_single_row_groups_equals_conformal_rank(rng):
    assert compute_new_group_rank(rng.uniform(size=99), np.arange(99), CONFIDENCE) == 90


@pytest.mark.parametrize("draw_count", [5, 20, 60])
def test_central_range_has_reported_probability(rng, draw_count):
    lower, upper, probability = compute_central_range(rng.uniform(size=(draw_count, 5_000)))
    assert np.mean(upper - lower) == pytest.approx(probability, abs=0.01)
    assert (probability >= 0.9) == (draw_count >= 19)
