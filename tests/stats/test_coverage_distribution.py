from collections import Counter
from fractions import Fraction
from itertools import combinations

import numpy as np
import pytest
from scipy.stats import betabinom

from pytest_conformal.stats.coverage_distribution import (
    CoverageDistribution,
    compute_count_range,
    compute_expected_range,
    compute_expected_shortfall,
)
from pytest_conformal.stats.rank import compute_conformal_rank


def build_distribution(calibration_size, test_size):
    rank = compute_conformal_rank(calibration_size, Fraction("0.9"))
    return CoverageDistribution(calibration_size, rank, test_size)


def compute_pmf(distribution):
    n, k, m = distribution
    return betabinom.pmf(np.arange(m + 1), m, k, n + 1 - k)


@pytest.mark.parametrize(
    ("calibration_size", "rank", "test_size"), [(5, 5, 4), (6, 4, 7), (3, 1, 5)]
)
def test_cdf_matches_enumeration_of_orderings(calibration_size, rank, test_size):
    distribution = CoverageDistribution(calibration_size, rank, test_size)
    orderings = combinations(range(calibration_size + test_size), calibration_size)
    frequencies = Counter(indices[rank - 1] - (rank - 1) for indices in orderings)
    for covered_count in range(test_size + 1):
        expected = sum(frequencies[count] for count in range(covered_count + 1))
        assert distribution.compute_cdf(covered_count) == pytest.approx(
            expected / frequencies.total()
        )


@pytest.mark.parametrize(
    ("calibration_size", "test_size", "expected_counts", "expected_coverages"),
    [(10_000, 10_000, (8_930, 9_069), (0.893, 0.907)), (190, 548, (469, 514), (0.856, 0.938))],
)
def test_expected_range_matches_scipy_central_90_percent(
    calibration_size, test_size, expected_counts, expected_coverages
):
    distribution = build_distribution(calibration_size, test_size)
    cdf = compute_pmf(distribution).cumsum()
    assert tuple(np.searchsorted(cdf, [0.05, 0.95])) == expected_counts
    assert compute_count_range([distribution], 0.05, 0.05) == expected_counts
    assert compute_expected_range([distribution]) == pytest.approx(expected_coverages, abs=5e-4)


@pytest.mark.parametrize("alpha", [0.05, 1e-3, 1e-6])
def test_count_range_of_several_bins_matches_direct_convolution(alpha):
    distributions = [build_distribution(*sizes) for sizes in [(19, 300), (500, 40), (120, 1_000)]]
    first, second, third = map(compute_pmf, distributions)
    pmf = np.convolve(np.convolve(first, second), third)
    lower, upper = compute_count_range(distributions, alpha, alpha)
    assert pmf[:lower].sum() <= alpha < pmf[: lower + 1].sum()
    assert pmf[upper + 1 :].sum() <= alpha < pmf[upper:].sum()


def test_expected_range_converges_to_beta_distribution_for_large_test_size(rng):
    distribution = build_distribution(1_000, 10**8)
    draws = rng.beta(901, 100, (2, 200_000))
    for bin_count in (1, 2):
        expected = np.quantile(draws[:bin_count].mean(axis=0), [0.05, 0.95])
        actual = compute_expected_range([distribution] * bin_count)
        assert actual == pytest.approx(expected, abs=3e-4)


def test_expected_shortfall_is_mean_of_lower_tail():
    tail_quantiles = betabinom.ppf((np.arange(500) + 0.5) / 500 * 0.05, 40, 18, 2)
    shortfall = compute_expected_shortfall([CoverageDistribution(19, 18, 40)], 0.05)
    assert shortfall == pytest.approx(tail_quantiles.mean(), abs=0.02)
