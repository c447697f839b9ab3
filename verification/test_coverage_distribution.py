"""Compare the distribution of the covered count with an enumeration of all score orderings."""

from collections import Counter
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_conformal.stats.coverage_distribution import CoverageDistribution, compute_count_range

pytestmark = pytest.mark.conformal_gate


@st.composite
def generate_distributions(draw):
    calibration_size = draw(st.integers(1, 6))
    rank = draw(st.integers(1, calibration_size))
    return CoverageDistribution(calibration_size, rank, draw(st.integers(1, 6)))


def list_covered_counts(distribution):
    """Return the covered count for each interleaving of calibration and test scores."""
    calibration_size, rank, test_size = distribution
    orderings = combinations(range(calibration_size + test_size), calibration_size)
    return [indices[rank - 1] - (rank - 1) for indices in orderings]


@given(generate_distributions())
def test_cdf_matches_enumeration(distribution):
    counts = list_covered_counts(distribution)
    for covered_count in range(distribution.test_size + 1):
        expected = sum(count <= covered_count for count in counts) / len(counts)
        assert distribution.compute_cdf(covered_count) == pytest.approx(expected)


@given(
    st.lists(generate_distributions(), min_size=1, max_size=2),
    st.sampled_from([0.0013, 0.051, 0.203]),
)
def test_count_range_over_bins_is_narrowest_with_tails_at_most_alpha(distributions, alpha):
    frequencies = Counter({0: 1})
    for distribution in distributions:
        bin_frequencies, convolved = Counter(list_covered_counts(distribution)), Counter()
        for total, weight in frequencies.items():
            for count, frequency in bin_frequencies.items():
                convolved[total + count] += weight * frequency
        frequencies = convolved

    def compute_probability(predicate):
        return (
            sum(frequencies[count] for count in frequencies if predicate(count))
            / frequencies.total()
        )

    lower, upper = compute_count_range(distributions, alpha, alpha)
    assert compute_probability(lambda count: count < lower) <= alpha
    assert compute_probability(lambda count: count <= lower) > alpha
    assert compute_probability(lambda count: count > upper) <= alpha
    assert compute_probability(lambda count: count >= upper) > alpha
