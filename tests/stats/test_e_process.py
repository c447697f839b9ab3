import numpy as np
import pytest
from scipy.integrate import quad
from scipy.stats import binom

from pytest_conformal.stats.coverage_counts import CoverageCounts
from pytest_conformal.stats.e_process import compute_anytime_bound, compute_log_e_value


def test_e_value_matches_integral_over_betting_fractions(rng):
    values = rng.beta(4, 0.5, 60)
    expected, _ = quad(lambda fraction: np.prod(1 - fraction + fraction * values / 0.8), 0, 1)
    assert np.exp(compute_log_e_value(values, np.ones(60), 0.8)) == pytest.approx(expected, 0.01)


def test_bound_is_zero_if_all_values_are_zero():
    assert compute_anytime_bound(np.zeros(1), np.array([50.0]), 0.05) == 0


def compute_stopping_probability(should_stop, is_sequential):
    """Return the exact probability over 20 batches of 50 rows, at a true coverage of 0.8."""
    pmf = np.ones(1)
    for row_count in range(50, 1_001, 50):
        pmf = np.convolve(pmf, binom.pmf(range(51), 50, 0.8))
        for count in np.flatnonzero(pmf > 1e-9).tolist():
            if should_stop(CoverageCounts(count, row_count, is_sequential=is_sequential)):
                pmf[count] = 0
    return 1 - pmf.sum()


@pytest.mark.parametrize(
    "should_stop",
    [
        lambda counts: counts.lower_bound >= 0.8,
        lambda counts: counts.is_significantly_below(0.8, 0.05),
    ],
    ids=["pass", "fail"],
)
def test_only_sequential_counts_control_type_i_error_over_20_looks(should_stop):
    assert 0.001 < compute_stopping_probability(should_stop, is_sequential=True) <= 0.05
    assert compute_stopping_probability(should_stop, is_sequential=False) > 0.15
