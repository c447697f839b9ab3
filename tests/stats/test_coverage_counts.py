from fractions import Fraction
from itertools import combinations_with_replacement

import numpy as np
import pytest
from scipy.stats import binomtest, multinomial

from pytest_conformal.stats.coverage_counts import (
    CoverageCounts,
    compute_clopper_pearson_bound,
    evaluate_required_coverage,
)


def build_grouped_counts(covered_counts, group_sizes):
    return CoverageCounts(
        int(covered_counts.sum()), int(group_sizes.sum()), 0, covered_counts, group_sizes
    )


@pytest.mark.parametrize(
    ("covered_count", "total_count"), [(0, 5), (1, 5), (29, 29), (8_991, 10_000)]
)
def test_clopper_pearson_bound_matches_scipy(covered_count, total_count):
    expected = binomtest(covered_count, total_count, alternative="greater").proportion_ci(0.95).low
    assert compute_clopper_pearson_bound(covered_count, total_count) == pytest.approx(expected)


def test_lower_bound_on_eight_fully_covered_groups_is_optimal():
    counts = build_grouped_counts(np.full(8, 50), np.full(8, 50))
    assert counts.lower_bound == pytest.approx(0.05 ** (1 / 8))


@pytest.mark.parametrize("group_count", [2, 8, 30])
@pytest.mark.parametrize("probabilities", [(0.1, 0.1, 0.8), (0.02, 0.49, 0.49), (0.4, 0.0, 0.6)])
def test_type_i_error_over_all_samples_is_at_most_alpha(group_count, probabilities):
    covered_counts, error_rates = np.array([0, 7, 10]), np.zeros(2)
    true_mean = covered_counts @ probabilities / 10
    for first, second in combinations_with_replacement(range(group_count + 1), 2):
        frequencies = [first, second - first, group_count - second]
        sample = np.repeat(covered_counts, frequencies)
        counts = build_grouped_counts(sample, np.full(group_count, 10))
        errors = [counts.lower_bound > true_mean, counts.is_significantly_below(true_mean, 0.05)]
        error_rates += multinomial.pmf(frequencies, group_count, probabilities) * np.array(errors)
    assert error_rates.max() <= 0.05
    assert group_count < 30 or error_rates.max() > 0.005


@pytest.mark.parametrize(("group_count", "max_margin"), [(300, 0.012), (1_000_000, 0.0002)])
def test_lower_bound_is_tight_on_many_similar_groups(rng, group_count, max_margin):
    multiplicities = np.bincount(rng.binomial(50, 0.9, group_count), minlength=51)
    covered_counts = np.arange(51)
    counts = CoverageCounts(
        covered_count=int(multiplicities @ covered_counts),
        total_count=50 * group_count,
        group_covered_counts=covered_counts,
        group_sizes=np.full(51, 50),
        group_multiplicities=multiplicities,
    )
    assert counts.group_count == group_count
    assert 0 < counts.coverage - counts.lower_bound < max_margin


def test_one_large_undercovered_group_caps_lower_bound():
    group_sizes = np.array([10] * 99 + [10_000])
    assert build_grouped_counts(np.append(group_sizes[:-1], 5_000), group_sizes).lower_bound < 0.55


@pytest.mark.parametrize(
    ("covered_count", "required_coverage", "is_exchangeable", "expected"),
    [
        (900, 0.8, True, "pass"),
        (810, 0.8, False, "inconclusive"),
        (700, 0.8, False, "fail"),
        (700, 0.8, True, "inconclusive"),
        (700, 0.9, True, "fail"),
    ],
)
def test_low_coverage_fails_only_if_sampling_variability_cannot_explain_it(
    covered_count, required_coverage, is_exchangeable, expected
):
    counts = CoverageCounts(covered_count, 1_000)
    outcome = evaluate_required_coverage(
        counts, required_coverage, Fraction("0.9"), is_exchangeable, alpha=0.01
    )
    assert outcome == expected
