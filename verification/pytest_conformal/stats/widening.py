"""One-sided tests that a non-negative statistic grew by more than a given ratio."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr

from pytest_conformal.arrays import BoolArray, FloatArray, IntArray, find_segment_starts

_WINDOW_Z_SCORE = 1.96


@dataclass(frozen=True)
class Estimates:
    values: FloatArray
    standard_errors: FloatArray
    unit_counts: IntArray  # the independent rows or groups of each value


@dataclass(frozen=True)
class QuantileWindow:
    """A quantile's error is that of the mean of `miss_mask`, times (upper - lower) / level_span."""

    lower: FloatArray  # (cells,)
    upper: FloatArray
    level_span: float
    miss_mask: BoolArray  # (rows, cells)


def find_quantile_window(scores: FloatArray, level: float) -> QuantileWindow:
    """Return Woodruff's window of order statistics around each column's quantile at `level`.

    It is measured in -log(1 - level). A window that ends at the maximum would otherwise
    underestimate the slope, since the quantile function is convex in the upper tail.
    """
    row_count = len(scores)
    margin = _WINDOW_Z_SCORE * np.sqrt(level / (1 - level) / row_count)
    tail_probabilities = np.clip(
        (1 - level) * np.exp([margin, -margin]), 1 / (row_count + 1), row_count / (row_count + 1)
    )
    # One sort is several times faster than the partitions of `np.quantile`.
    sorted_scores = np.sort(scores, axis=0)
    positions = np.clip((1 - tail_probabilities) * (row_count + 1) - 1, 0, row_count - 1)
    lower, upper = (_interpolate_rows(sorted_scores, position) for position in positions)
    level_span = (1 - level) * np.log(tail_probabilities[0] / tail_probabilities[1])
    miss_mask = scores > _interpolate_rows(sorted_scores, level * (row_count - 1))
    return QuantileWindow(lower, upper, float(level_span) or np.inf, miss_mask)


def compute_variance_of_mean(values: FloatArray, group_ids: IntArray | None) -> FloatArray:
    """Return the variance of each column's mean, cluster-robust if `group_ids` is passed.

    A few groups can underestimate it, so it is at least that of independent rows.
    """
    deviations = (values - values.mean(axis=0)) / len(values)
    variances = _sum_squares(deviations)
    if group_ids is None:
        return variances
    order = np.argsort(group_ids, kind="stable")
    group_sums = np.add.reduceat(deviations[order], find_segment_starts(group_ids[order]))
    return np.maximum(variances, _sum_squares(group_sums))


def compute_widening_p_values(approved: Estimates, current: Estimates, ratio: float) -> FloatArray:
    """Test `current <= ratio * approved` with a t statistic of the log ratio.

    The estimates are treated as independent, which is conservative if they share rows.
    """
    # The delta method fails for a denominator that is within a standard error of zero.
    baselines = np.max([approved.values, approved.standard_errors, current.standard_errors], axis=0)
    with np.errstate(all="ignore"):
        approved_errors = np.nan_to_num(approved.standard_errors / baselines)
        standard_errors = np.hypot(approved_errors, current.standard_errors / current.values)
        statistics = np.log(current.values / (ratio * baselines)) / standard_errors
    degrees_of_freedom = np.maximum(approved.unit_counts + current.unit_counts - 2, 1)
    return np.asarray(np.nan_to_num(stdtr(degrees_of_freedom, -statistics), nan=1.0))


def _interpolate_rows(values: FloatArray, position: float) -> FloatArray:
    """Interpolate from the nearer row, as `np.quantile` does."""
    index, fraction = int(position), position % 1
    lower, upper = values[index], values[min(index + 1, len(values) - 1)]
    if fraction < 0.5:
        return np.asarray(lower + (upper - lower) * fraction)
    return np.asarray(upper - (upper - lower) * (1 - fraction))


def _sum_squares(deviations: FloatArray) -> FloatArray:
    bessel_correction = len(deviations) / max(len(deviations) - 1, 1)
    return np.asarray(np.einsum("rc,rc->c", deviations, deviations) * bessel_correction)
