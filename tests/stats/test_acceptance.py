import numpy as np
import pytest
from scipy.ndimage import gaussian_filter1d
from scipy.stats import binom

from pytest_conformal.stats.acceptance import (
    compute_cell_mean_region,
    compute_detectable_coverage,
    compute_exact_region,
    find_degraded_cells,
    find_largest_component,
    find_undercovered_cells,
)
from pytest_conformal.stats.coverage_distribution import CoverageDistribution

DISTRIBUTION = CoverageDistribution(300, 271, 300)


def generate_scores(rng, cell_count, smoothing_sigma):
    """Return calibration and test scores, each with shape (300, cell_count)."""
    noise = rng.standard_normal((2, 300, cell_count), dtype=np.float32)
    if smoothing_sigma:
        noise = gaussian_filter1d(noise, smoothing_sigma, mode="wrap")
    return np.abs(noise)


def count_covered_rows(calibration, test):
    return (test <= np.sort(calibration, axis=0)[DISTRIBUTION.rank - 1]).sum(axis=0)


def test_exact_region_is_unbounded_for_one_test_row_or_a_one_sided_test():
    assert compute_exact_region([CoverageDistribution(9, 9, 1)], 0.01, two_sided=True).lower == 0
    one_sided = compute_exact_region([CoverageDistribution(99, 90, 100)], 0.01, two_sided=False)
    assert one_sided.upper == 1


def test_detectable_coverage_has_90_percent_power():
    assert binom.cdf(849, 1_000, compute_detectable_coverage(0.85, 1_000)) == pytest.approx(0.9)


@pytest.mark.parametrize(("cell_count", "smoothing_sigma"), [(1, 0), (20, 0), (20, 5)])
def test_array_tests_control_type_i_error_under_cell_dependence(rng, cell_count, smoothing_sigma):
    region = compute_cell_mean_region([DISTRIBUTION], 0.1, two_sided=True)
    rejection_counts = np.zeros(3)
    for _ in range(400):
        calibration, test = generate_scores(rng, cell_count, smoothing_sigma)
        covered_counts = count_covered_rows(calibration, test)
        simultaneous_threshold = np.sort(calibration.max(axis=1))[DISTRIBUTION.rank - 1]
        calibration_counts, test_counts = (
            (scores <= simultaneous_threshold).sum(axis=0) for scores in (calibration, test)
        )
        rejection_counts += [
            not region.lower <= covered_counts.mean() / 300 <= region.upper,
            find_undercovered_cells(covered_counts, [DISTRIBUTION], 0.1).any(),
            find_degraded_cells(test_counts, 300, calibration_counts, 300, 0.1).any(),
        ]
    assert (rejection_counts / 400 < 0.12).all()


@pytest.mark.parametrize("shape", [(50,), (64, 64)])
def test_largest_undercovered_component_locates_tripled_errors(rng, shape):
    calibration, test = generate_scores(rng, np.prod(shape), 0).reshape(2, 300, *shape)
    box = (slice(20, 23), slice(0, 64))[: len(shape)]
    test[(slice(None), *box)] *= 3
    covered_counts = count_covered_rows(calibration, test)
    covered_counts[(0,) * len(shape)] = 0
    mask = find_largest_component(find_undercovered_cells(covered_counts, [DISTRIBUTION], 1e-3))
    assert mask[box].all()
    assert mask.sum() == mask[box].size
