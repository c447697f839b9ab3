"""Acceptance regions for the test coverage of a valid calibration on independent rows.

For array outputs the independent unit is the row, so the cells may have any dependence.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import scipy
from scipy.special import betaincinv

from pytest_conformal.arrays import BoolArray, IntArray
from pytest_conformal.stats.coverage_counts import CoverageCounts
from pytest_conformal.stats.coverage_distribution import (
    CoverageDistribution,
    NullDistribution,
    compute_count_range,
    compute_expected_shortfall,
    count_test_rows,
)

POWER = 0.9
RejectionSide = Literal["low", "high"]


@dataclass(frozen=True)
class AcceptanceRegion:
    lower: float
    upper: float  # applies to scores strictly below the threshold, so ties cannot cause rejection
    method: str

    def find_rejection_side(self, counts: CoverageCounts) -> RejectionSide | None:
        if counts.coverage < self.lower:
            return "low"
        strict_coverage = (counts.covered_count - counts.tie_count) / counts.total_count
        return "high" if strict_coverage > self.upper else None

    def get_tie_adjusted_bounds(self, counts: CoverageCounts) -> tuple[float, float]:
        """Return the bounds that apply to `counts.coverage`, which includes ties."""
        return self.lower, min(1.0, self.upper + counts.tie_count / counts.total_count)

    def widen_to(self, other: AcceptanceRegion) -> AcceptanceRegion:
        """Return the smallest region that contains both, with this region's method."""
        return AcceptanceRegion(
            min(self.lower, other.lower), max(self.upper, other.upper), self.method
        )


def compute_exact_region(
    distributions: Sequence[NullDistribution], alpha: float, two_sided: bool
) -> AcceptanceRegion:
    """Return the region for a scalar output, given one distribution per bin."""
    distributions = _drop_empty_bins(distributions)
    test_size = count_test_rows(distributions)
    tail_alphas = (alpha / 2, alpha / 2) if two_sided else (alpha, 0.0)
    lower, upper = compute_count_range(distributions, *tail_alphas)
    return AcceptanceRegion(
        lower / test_size, upper / test_size, "exact beta-binomial test on independent rows"
    )


def compute_cell_mean_region(
    distributions: Sequence[NullDistribution], alpha: float, two_sided: bool
) -> AcceptanceRegion:
    """Return the region for the mean coverage of cells that each follow `distributions`.

    Under any dependence between cells, the mean is below the expected shortfall at `alpha` with
    probability at most `alpha` (Jensen's and Markov's inequalities).
    """
    distributions = _drop_empty_bins(distributions)
    test_size, tail_alpha = count_test_rows(distributions), alpha / 2 if two_sided else alpha
    misses = [distribution.to_miss_distribution() for distribution in distributions]
    min_miss_count = compute_expected_shortfall(misses, tail_alpha) if two_sided else 0
    return AcceptanceRegion(
        compute_expected_shortfall(distributions, tail_alpha) / test_size,
        1 - min_miss_count / test_size,
        "expected-shortfall bound on the mean over cells",
    )


def compute_detectable_coverage(lower_bound: float, row_count: float) -> float:
    """Return the true coverage whose estimate is below `lower_bound` with probability `POWER`."""
    if lower_bound <= 0:
        return 0.0
    return float(betaincinv(lower_bound * row_count, (1 - lower_bound) * row_count + 1, 1 - POWER))


def find_undercovered_cells(
    covered_counts: IntArray, distributions: Sequence[NullDistribution], alpha: float
) -> BoolArray:
    """Mask the cells whose covered count is significantly low, with a Bonferroni correction."""
    cell_alpha = alpha / covered_counts.size
    return covered_counts < compute_count_range(_drop_empty_bins(distributions), cell_alpha, 0)[0]


def find_degraded_cells(
    covered_counts: IntArray,
    test_size: int,
    calibration_covered_counts: IntArray,
    calibration_size: int,
    alpha: float,
) -> BoolArray:
    """Mask the cells whose test coverage is significantly below their calibration coverage.

    For prediction bands without a per-cell guarantee. A cell's calibration count is its rank.
    """
    ranks, rank_indices = np.unique(calibration_covered_counts, return_inverse=True)
    cell_alpha = alpha / covered_counts.size
    distributions = (
        CoverageDistribution(calibration_size, rank, test_size) for rank in ranks.tolist()
    )
    min_counts = np.array(
        [compute_count_range([distribution], cell_alpha, 0)[0] for distribution in distributions]
    )
    return np.asarray(covered_counts < min_counts[rank_indices].reshape(covered_counts.shape))


def find_largest_component(mask: BoolArray) -> BoolArray:
    """Mask the largest connected component of `mask`, which must have a true cell."""
    labels, _ = scipy.ndimage.label(mask, np.ones((3,) * mask.ndim))
    return np.asarray(labels == np.bincount(labels[mask]).argmax())


def _drop_empty_bins(distributions: Sequence[NullDistribution]) -> list[NullDistribution]:
    return [distribution for distribution in distributions if distribution.test_size]
