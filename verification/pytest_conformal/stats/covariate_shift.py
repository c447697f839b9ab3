"""Covariate shift: a two-sample test, and weighted conformal prediction (arXiv 1904.06019)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from pytest_conformal.arrays import FloatArray, IntArray
from pytest_conformal.stats.coverage_distribution import CoverageDistribution
from pytest_conformal.stats.rank import compute_conformal_rank, compute_min_calibration_size

MAX_DENSITY_RATIO_ROWS = 5_000  # training rows of the density ratio estimator, per table
# Estimated weights leave a bias of up to 0.02 at confidence 0.9, whatever the row count. So an
# acceptance region is at least as wide as that of a calibration with this many expected misses.
_MAX_EFFECTIVE_MISS_COUNT = 30
_NORMAL_QUANTILE_99 = 2.326
_GRID_TOLERANCE = 1e-3  # as a fraction of the grid spacing


def snap_to_grid(values: FloatArray, reference: FloatArray) -> FloatArray:
    """Replace each value that differs only by rounding from a repeated value of `reference`."""
    points, counts = np.unique(reference[np.isfinite(reference)], return_counts=True)
    if not (counts > 1).any():
        return values
    # A constant column has no spacing, so its tolerance is relative to its value.
    spacings = np.diff(points) if len(points) > 1 else np.abs(points) / 100
    spacings = np.minimum(np.r_[spacings[0], spacings], np.r_[spacings, spacings[-1]])[
        : len(points)
    ]
    tolerances = np.where(counts > 1, _GRID_TOLERANCE * spacings, 0)
    nearest = np.searchsorted(points[:-1] / 2 + points[1:] / 2, values)
    return np.where(abs(values - points[nearest]) <= tolerances[nearest], points[nearest], values)


def compute_unseen_fraction(values: FloatArray, reference: FloatArray) -> float:
    """Return the fraction of `values` outside the range of `reference`, or not on its grid.

    `reference` is a grid if none of its values occurs only once.
    """
    points, counts = np.unique(reference, return_counts=True)
    if counts.min() > 1:
        return float(np.mean(~np.isin(values, points)))
    return float(np.mean((values < points[0]) | (values > points[-1])))


def compute_ks_statistic(first: FloatArray, second: FloatArray) -> float:
    """Return the two-sample Kolmogorov-Smirnov statistic."""
    samples = np.sort(first), np.sort(second)
    pooled = np.concatenate(samples)
    cdfs = [np.searchsorted(sample, pooled, side="right") / len(sample) for sample in samples]
    return float(np.abs(cdfs[0] - cdfs[1]).max())


def compute_ks_critical_value(first_size: int, second_size: int, alpha: float) -> float:
    """Return the statistic that two samples of one distribution exceed with probability `alpha`."""
    return math.sqrt(-math.log(alpha / 2) / 2 * (1 / first_size + 1 / second_size))


@dataclass(frozen=True)
class DensityRatios:
    """The target density divided by the calibration density, at the rows of each table."""

    calibration: FloatArray
    target: FloatArray

    def compute_out_of_support_fraction(self, confidence: Fraction) -> float:
        """Return the fraction of target rows outside the support of the calibration data.

        Such a row's weight makes its threshold infinite, or exceeds the calibration rows' weights.
        """
        max_finite_weight = self.calibration.sum() * float((1 - confidence) / confidence)
        max_observed_weight = np.quantile(
            self.calibration, 1 - 1 / MAX_DENSITY_RATIO_ROWS, method="higher"
        )
        return float(np.mean(self.target > min(max_finite_weight, max_observed_weight)))


def compute_kish_size(weights: FloatArray) -> float:
    """Return Kish's effective sample size of a weighted mean."""
    return float(weights.sum() ** 2 / (weights**2).sum())


def compute_conservative_effective_size(
    weights: FloatArray, miss_rates: FloatArray, group_ids: IntArray | None, confidence: Fraction
) -> float:
    """Return Kish's size for fully correlated groups, or less if misses have high weights."""
    nominal_rate = float(1 - confidence)
    squared_errors = miss_rates * (1 - nominal_rate) ** 2 + (1 - miss_rates) * nominal_rate**2
    variance = weights**2 @ squared_errors
    group_weights = weights if group_ids is None else np.bincount(group_ids, weights).astype(float)
    return min(
        compute_kish_size(group_weights),
        float(nominal_rate * (1 - nominal_rate) * weights.sum() ** 2 / variance),
    )


def build_weighted_distributions(
    effective_sizes: Sequence[float],
    test_sizes: Sequence[float],
    target_row_count: int,
    confidence: Fraction,
) -> list[CoverageDistribution]:
    """Return one distribution per bin, from its effective calibration size and its test size."""
    max_total_size = min(target_row_count, _MAX_EFFECTIVE_MISS_COUNT / float(1 - confidence))
    shrinkage = min(1, max_total_size / sum(effective_sizes))
    min_size = compute_min_calibration_size(confidence)
    sizes = [max(min_size, round(shrinkage * size)) for size in effective_sizes]
    return [
        CoverageDistribution(size, compute_conformal_rank(size, confidence), math.ceil(test_size))
        for size, test_size in zip(sizes, test_sizes, strict=True)
    ]


def compute_min_effective_size(confidence: Fraction) -> int:
    """Return the size at which coverage errs by min(0.1, 1 - confidence) with probability 0.01."""
    variance, margin = confidence * (1 - confidence), min(Fraction(1, 10), 1 - confidence)
    return 10 * math.ceil(_NORMAL_QUANTILE_99**2 * variance / margin**2 / 10)


def compute_weighted_rank(scores: FloatArray, weights: FloatArray, confidence: Fraction) -> int:
    """Return the lowest rank whose cumulative weight reaches `confidence` of the total.

    The total includes the mean weight of a target row at infinity, so one threshold applies to all
    target rows. Equal weights give the conformal rank.
    """
    weights = weights / weights.max()
    cumulative_weights = np.cumsum(weights[np.argsort(scores)])
    total_weight = cumulative_weights[-1] + (weights**2).sum() / cumulative_weights[-1]
    index = np.searchsorted(
        cumulative_weights * confidence.denominator, total_weight * confidence.numerator
    )
    return 1 + int(index)
