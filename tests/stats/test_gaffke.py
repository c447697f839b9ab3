import numpy as np
import pytest

from pytest_conformal.stats.gaffke import compute_gaffke_bound, compute_gaffke_p_value


@pytest.mark.parametrize("size", [1, 5, 60, 299, 300, 5_000])
@pytest.mark.parametrize("duplication_factor", [1, 1.5])
def test_bound_matches_simulated_dirichlet_quantile(rng, size, duplication_factor):
    values, counts = np.unique(rng.beta(2, 0.4, size).round(1), return_counts=True)
    counts = counts / duplication_factor
    statistics = rng.dirichlet([*counts, 1], 50_000)[:, :-1] @ values
    bound = compute_gaffke_bound(values, counts, 0.05)
    assert np.mean(statistics <= bound) == pytest.approx(0.05, abs=0.004)


@pytest.mark.parametrize("null_mean", [0.7, 0.8, 0.85])
def test_quadrature_matches_exact_p_value_in_far_tail(rng, null_mean):
    values, counts = rng.beta(2, 0.4, 100), np.ones(100)
    expected = compute_gaffke_p_value(values, counts, null_mean)
    actual = compute_gaffke_p_value(values, counts + 1e-12, null_mean)  # fractional counts
    assert actual == pytest.approx(expected, rel=1e-4)


def test_bound_on_many_distinct_values_is_slightly_conservative(rng):
    values = rng.uniform(0.8, 1, 200_000)
    normal_bound = values.mean() - 1.645 * values.std() / np.sqrt(len(values))
    assert 0 < normal_bound - compute_gaffke_bound(values, np.ones(len(values)), 0.05) < 5e-4
