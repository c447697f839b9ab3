import numpy as np
import pytest

from pytest_conformal.stats import change_detection
from pytest_conformal.stats.change_detection import compute_log_e_values, find_first_alarm


def test_e_values_equal_the_recursion_across_blocks(rng, monkeypatch):
    monkeypatch.setattr(change_detection, "_BLOCK_SIZE", 2 * change_detection._WINDOW_SIZE)
    coverages, fractions = rng.uniform(0.3, 1, 90), (np.arange(32) + 0.5) / 32
    sums, unstarted_weight, expected = np.zeros(32), 1.0, []
    for index, coverage in enumerate(coverages):
        weight = unstarted_weight / (10_001 + index)
        unstarted_weight -= weight
        sums = (sums + weight) * (1 - fractions + fractions * (1 - coverage) / 0.2)
        expected.append(sums.mean() + unstarted_weight)
    np.testing.assert_allclose(np.exp(compute_log_e_values(coverages, 0.8)), expected)


@pytest.mark.parametrize("required_coverage", [0.01, 0.8, 1 - 1e-9])
def test_e_values_beyond_the_range_of_floats_equal_the_recursion(required_coverage):
    coverages = np.repeat([1.0, 0.0, 1.0], [500, 4_000, 1_500])
    fractions, log_sums, expected = (np.arange(32) + 0.5) / 32, np.full(32, -np.inf), []
    for index, coverage in enumerate(coverages, 10_000):
        factors = 1 - fractions + fractions * (1 - coverage) / max(1 - required_coverage, 1e-9)
        log_sums = np.logaddexp(log_sums, np.log(10_000 / index / (index + 1))) + np.log(factors)
        expected.append(np.logaddexp.reduce([*log_sums - np.log(32), np.log(10_000 / (index + 1))]))
    actual = compute_log_e_values(coverages, required_coverage)
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-8)


def test_e_value_has_mean_1_at_the_required_coverage(monkeypatch):
    monkeypatch.setattr(change_detection, "_MEDIAN_START_INDEX", 2)
    outcomes = np.arange(256)[:, None] >> np.arange(8) & 1
    probabilities = np.where(outcomes, 0.8, 0.2).prod(axis=1)
    e_values = np.exp([compute_log_e_values(row.astype(float), 0.8) for row in outcomes])
    np.testing.assert_allclose(probabilities @ e_values, 1)


@pytest.mark.parametrize("change_index", [0, 5_000])
def test_doubled_errors_are_detected_with_bounded_delay(rng, change_index):
    probabilities = np.r_[np.full(change_index, 0.9), np.full(1_000, 0.589)]
    streams = rng.random((60, len(probabilities))) < probabilities
    alarms = [find_first_alarm(compute_log_e_values(1.0 * row, 0.8)) for row in streams]
    assert min(alarms) >= change_index
    assert np.median(alarms) < change_index + 120  # the benchmark estimates it more precisely
