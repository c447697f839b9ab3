from fractions import Fraction

import numpy as np
import pytest
from scipy.stats import binom

from pytest_conformal.stats.acceptance import compute_exact_region
from pytest_conformal.stats.coverage_counts import CoverageCounts
from pytest_conformal.stats.coverage_distribution import CoverageDistribution
from pytest_conformal.stats.rank import compute_conformal_rank, compute_finite_threshold
from pytest_conformal.stats.sample_size import (
    SampleSize,
    compute_demonstrable_coverage,
    compute_size_to_demonstrate,
    compute_size_to_detect,
)

CONFIDENCE = Fraction("0.9")


@pytest.mark.parametrize("coverage", [0.7, 0.85, 0.88])
def test_size_to_detect_has_90_percent_power(coverage):
    row_count = compute_size_to_detect(coverage, CONFIDENCE, 0.01, SampleSize(1), None)
    rank = compute_conformal_rank(row_count, CONFIDENCE)
    distribution = CoverageDistribution(row_count, rank, row_count)
    region = compute_exact_region([distribution], 0.01, two_sided=True)
    assert 0.9 <= binom.cdf(round(region.lower * row_count) - 1, row_count, coverage) < 0.95


def test_no_test_size_suffices_if_calibration_is_too_small():
    assert compute_size_to_detect(0.85, CONFIDENCE, 0.01, SampleSize(1), SampleSize(20)) is None
    assert compute_size_to_demonstrate(0.85, CONFIDENCE, SampleSize(1), SampleSize(20)) is None


@pytest.mark.parametrize(
    ("calibration_counts", "test_counts"),
    [
        ((30, None), (30, None)),
        ((100, None), (100, None)),
        ((150, None), (150, None)),
        ((200, 4), (560, 8)),
        ((480, 20), (480, 20)),
        ((200, 4), (99, None)),
    ],
)
def test_demonstrable_coverage_has_over_95_percent_power(rng, calibration_counts, test_counts):
    def generate_scores(row_count, group_count):
        group_ids = np.arange(row_count) * (group_count or row_count) // row_count
        scores = np.abs(rng.normal(size=row_count)[group_ids] + rng.normal(size=row_count))
        return scores, group_ids if group_count else None

    required_coverage = compute_demonstrable_coverage(
        CONFIDENCE,
        SampleSize.from_counts(*calibration_counts, CONFIDENCE),
        SampleSize.from_counts(*test_counts, CONFIDENCE),
    )
    lower_bounds = []
    for _ in range(600):
        threshold = compute_finite_threshold(generate_scores(*calibration_counts)[0], CONFIDENCE)
        scores, group_ids = generate_scores(*test_counts)
        covered_mask, group_fields = scores <= threshold, ()
        if group_ids is not None:
            group_fields = np.bincount(group_ids, covered_mask).astype(int), np.bincount(group_ids)
        counts = CoverageCounts(int(covered_mask.sum()), len(covered_mask), 0, *group_fields)
        lower_bounds.append(counts.lower_bound)
    assert 0.95 < np.mean(np.array(lower_bounds) >= required_coverage) < 1
