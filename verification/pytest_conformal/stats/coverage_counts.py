"""Coverage counts of a test split, and one-sided confidence bounds on the true coverage."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Literal

import numpy as np
from scipy.special import bdtr, betaincinv

from pytest_conformal.arrays import FloatArray, IntArray
from pytest_conformal.stats.e_process import compute_anytime_bound, compute_anytime_p_value
from pytest_conformal.stats.gaffke import compute_gaffke_bound, compute_gaffke_p_value

Outcome = Literal["pass", "fail", "inconclusive"]
LOWER_BOUND_ALPHA = 0.05


@dataclass(frozen=True)
class CoverageCounts:
    """Counts of rows, optionally per group. For arrays, a cell is a row and an array a group."""

    covered_count: int
    total_count: int
    tie_count: int = 0  # covered rows whose score equals the threshold
    group_covered_counts: IntArray | None = None
    group_sizes: IntArray | None = None
    # The number of groups with each (covered count, size) pair. None means one group per pair.
    group_multiplicities: IntArray | None = None
    duplication_factor: float = 1.0  # how many times the table repeats each row or group
    is_sequential: bool = False  # whether the bound and the test are valid at any stopping time
    alpha: float = LOWER_BOUND_ALPHA  # of `lower_bound`

    def __add__(self, other: CoverageCounts) -> CoverageCounts:
        """Combine the counts of two disjoint subsets of the rows of the same groups."""
        group_covered_counts = group_sizes = None
        if self.group_covered_counts is not None and self.group_sizes is not None:
            assert other.group_covered_counts is not None
            assert other.group_sizes is not None
            group_covered_counts = self.group_covered_counts + other.group_covered_counts
            group_sizes = self.group_sizes + other.group_sizes
        return CoverageCounts(
            self.covered_count + other.covered_count,
            self.total_count + other.total_count,
            self.tie_count + other.tie_count,
            group_covered_counts,
            group_sizes,
            duplication_factor=self.duplication_factor,
            is_sequential=self.is_sequential,
            alpha=self.alpha,
        )

    @property
    def coverage(self) -> float:
        return self.covered_count / self.total_count

    @property
    def group_count(self) -> int | None:
        if self.group_coverages is None:
            return None
        return round(self.group_coverages[1].sum() * self.duplication_factor)

    @property
    def independent_count(self) -> int:
        """The number of groups, or of rows if there are no groups, without duplicates."""
        return max(1, round((self.group_count or self.total_count) / self.duplication_factor))

    @cached_property
    def group_coverages(self) -> tuple[FloatArray, FloatArray] | None:
        """The distinct per-group coverages, and the number of independent groups with each."""
        if self.group_covered_counts is None or self.group_sizes is None:
            return None
        nonempty_mask = self.group_sizes > 0
        coverages, coverage_indices = np.unique(
            self.group_covered_counts[nonempty_mask] / self.group_sizes[nonempty_mask],
            return_inverse=True,
        )
        multiplicities = self.group_multiplicities
        weights = None if multiplicities is None else multiplicities[nonempty_mask]
        return coverages, np.bincount(coverage_indices, weights) / self.duplication_factor

    @property
    def _row_coverages(self) -> tuple[FloatArray, FloatArray]:
        counts = np.array([self.total_count - self.covered_count, self.covered_count])
        return np.array([0.0, 1.0]), counts / self.duplication_factor

    @cached_property
    def lower_bound(self) -> float:
        """The one-sided 95% lower confidence bound on coverage.

        With groups it bounds the mean per-group coverage, capped at the bound for the pooled rows.
        """
        if self.is_sequential:
            samples = filter(None, [self._row_coverages, self.group_coverages])
            return min(compute_anytime_bound(*sample, self.alpha) for sample in samples)
        pooled_bound = compute_clopper_pearson_bound(
            self.covered_count / self.duplication_factor,
            self.total_count / self.duplication_factor,
            self.alpha,
        )
        if self.group_coverages is None:
            return pooled_bound
        return min(pooled_bound, compute_gaffke_bound(*self.group_coverages, self.alpha))

    def is_significantly_below(self, required_coverage: float, alpha: float) -> bool:
        """Test the null hypothesis that the true coverage is at least `required_coverage`."""
        if self.is_sequential or self.group_coverages is not None:
            coverages, frequencies = self.group_coverages or self._row_coverages
            compute_p_value = get_p_value_function(self.is_sequential)
            return bool(
                coverages @ frequencies < required_coverage * frequencies.sum()
                and compute_p_value(1 - coverages, frequencies, 1 - required_coverage) <= alpha
            )
        trial_count = self.independent_count
        success_count = min(math.ceil(self.covered_count / self.duplication_factor), trial_count)
        return bool(bdtr(success_count, trial_count, required_coverage) <= alpha)


def get_p_value_function(is_sequential: bool) -> Callable[[FloatArray, FloatArray, float], float]:
    """Return the test of a mean that `CoverageCounts.lower_bound` inverts."""
    return compute_anytime_p_value if is_sequential else compute_gaffke_p_value


def evaluate_required_coverage(
    counts: CoverageCounts,
    required_coverage: float,
    confidence: Fraction,
    is_exchangeable: bool,
    alpha: float,
) -> Outcome:
    """Apply the certification rule: the lower bound must reach `required_coverage`.

    `is_exchangeable` is true for `exchangeable` and `conservative` splits, which their acceptance
    region rejects instead. There, sampling variability alone can put the true coverage of a valid
    calibration below `confidence`, so low coverage is only inconclusive.
    """
    if counts.lower_bound >= required_coverage:
        return "pass"
    if is_exchangeable and required_coverage < confidence:
        return "inconclusive"
    return "fail" if counts.is_significantly_below(required_coverage, alpha) else "inconclusive"


def compute_clopper_pearson_bound(
    covered_count: float, total_count: float, alpha: float = LOWER_BOUND_ALPHA
) -> float:
    """Return the lower bound for independent rows: the closed form of Gaffke's bound."""
    if covered_count <= 0:
        return 0.0
    return float(betaincinv(covered_count, total_count - covered_count + 1, alpha))
