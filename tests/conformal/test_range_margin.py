"""The margin of the tested range keeps exchangeable rows inside, without being unbounded."""

import numpy as np
import pytest

from benchmarks.tested_range import DISTRIBUTIONS, compute_loss, simulate_ranges
from pytest_conformal.conformal.tested_range import compute_tail_ratio, compute_tested_range


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize(("row_count", "column_count"), [(30, 2), (300, 10)])
def test_at_most_half_a_percent_of_exchangeable_rows_is_lost(name, row_count, column_count):
    limits = simulate_ranges(DISTRIBUTIONS[name], row_count, column_count, 1_000)
    assert compute_loss(DISTRIBUTIONS[name], limits, column_count) <= 0.005


def test_bounded_column_gets_a_quarter_of_its_width():
    lower, upper = simulate_ranges(DISTRIBUTIONS["uniform"], 1_000, 10, 100)
    assert lower == pytest.approx(-0.25, abs=0.02)
    assert upper == pytest.approx(1.25, abs=0.02)


def test_transformed_column_gets_the_narrower_of_two_margins():
    values = np.linspace(0, np.log(1e4), 1_000)
    limits = compute_tested_range((values[0], values[-1]), values, None, 1.0, "log")
    assert limits == pytest.approx((0.1, 1e4 + (1e4 - 1) / 4))


def test_overflowing_limit_is_finite_in_single_precision():
    values = np.array([0.0, 1e38])
    assert compute_tested_range((0.0, 1e38), values, None, 100.0)[1] == np.finfo(np.float32).max


@pytest.mark.parametrize("within_group_std", [0.0, 1.0])
def test_at_most_half_a_percent_of_the_rows_of_new_groups_is_lost(within_group_std):
    rng, group_ids = np.random.default_rng(0), np.repeat(np.arange(20), 25)

    def generate_values(group_ids):
        offsets = rng.normal(size=group_ids.max() + 1)[group_ids]
        return np.exp(offsets + within_group_std * rng.normal(size=len(group_ids)))

    new_values, losses = generate_values(np.arange(100_000)), []
    for _ in range(500):
        values = generate_values(group_ids)
        extremes = values.min(), values.max()
        lower, upper = compute_tested_range(extremes, values, group_ids, compute_tail_ratio(5, 20))
        losses.append(np.mean((new_values < lower) | (new_values > upper)))
    assert 5 * np.mean(losses) <= 0.005
