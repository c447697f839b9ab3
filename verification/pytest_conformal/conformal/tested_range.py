"""The tested range: the calibration's extremes, extended so that exchangeable rows stay inside."""

import math
from collections.abc import Callable

import numpy as np

from pytest_conformal.arrays import FloatArray, IntArray, sort_values, transform_rows
from pytest_conformal.conformal.transforms import TRANSFORMS, TransformName

# The expected fraction of exchangeable rows outside any range. It is below the documented 0.5%,
# because a real tail is only approximately a power law.
_TARGET_LOSS = 0.0015
_MIN_MARGIN = 0.25  # of the observed width, on each side
_FLOAT32_MAX = float(np.finfo(np.float32).max)

type Range = tuple[float, float]


def compute_tail_ratio(column_count: int, independent_count: float) -> float:
    """Return the factor by which a margin must reduce the probability of exceeding an extreme.

    For any distribution, a new row exceeds one extreme with probability at most 1 / (n + 1).
    """
    return max(1.0, 2 * column_count / (_TARGET_LOSS * (independent_count + 1)))


def compute_tested_range(
    extremes: Range,
    sample: FloatArray,
    group_ids: IntArray | None,
    tail_ratio: float,
    transform: TransformName = "identity",
) -> Range:
    """Add a margin to the exact `extremes` of a column. Its `sample` gives the tails' shape.

    The arguments are in transformed units, and the result is in physical units.
    """
    to_physical = TRANSFORMS[transform].inverse
    observed = to_physical(np.array(extremes))
    with np.errstate(over="ignore"):
        lower, upper = to_physical(_extend_range(np.array(extremes), sample, group_ids, tail_ratio))
        if transform != "identity":  # a margin on a logarithm can span many orders of magnitude
            limits = _extend_range(
                observed, transform_rows(to_physical, sample), group_ids, tail_ratio
            )
            lower, upper = max(lower, limits[0]), min(upper, limits[1])
    return -_round_up(-lower, -observed[0]), _round_up(upper, observed[1])


def _extend_range(
    extremes: FloatArray, sample: FloatArray, group_ids: IntArray | None, tail_ratio: float
) -> FloatArray:
    lower, upper = extremes
    row_minima, row_maxima = transform_rows(_compute_row_extremes, sample.reshape(len(sample), -1))
    values = sort_values(sample)
    values = values[: np.searchsorted(values, np.nan)]

    def compute_median_below(threshold: float) -> float | None:
        return _get_median(values[: np.searchsorted(values, threshold)])

    def compute_negated_median_below(threshold: float) -> float | None:
        median = _get_median(values[np.searchsorted(values, -threshold, "right") :])
        return None if median is None else -median

    margins = [
        _estimate_tail_margin(
            -lower,
            _compute_sorted_maxima(-row_minima, group_ids),
            compute_negated_median_below,
            tail_ratio,
        ),
        _estimate_tail_margin(
            upper, _compute_sorted_maxima(row_maxima, group_ids), compute_median_below, tail_ratio
        ),
    ]
    return np.asarray(extremes + np.maximum(margins, _MIN_MARGIN * (upper - lower)) * [-1, 1])


def _estimate_tail_margin(
    maximum: float,
    maxima: FloatArray,
    compute_median_below: Callable[[float], float | None],
    tail_ratio: float,
) -> float:
    """Extrapolate a Pareto tail, with Hill's estimate from the highest sqrt(n) of n maxima."""
    if len(maxima) < 2:
        return 0.0
    tail_count = math.isqrt(len(maxima))
    threshold = maxima[-tail_count - 1]
    # This is the factor for a tail as heavy as Cauchy's, and the limit for a noisy estimate.
    center, log_factor = threshold, math.log(tail_ratio)
    if (median := compute_median_below(threshold)) is not None:
        center = median
        log_excess = np.log((maxima[-tail_count:] - center) / (threshold - center)).sum()
        # Unlike a plug-in quantile, this prediction limit includes the estimate's sampling error.
        log_factor = min(log_factor, log_excess * (tail_ratio ** (1 / tail_count) - 1))
    return float(maximum - center) * math.expm1(log_factor)


def _compute_row_extremes(values: FloatArray) -> tuple[FloatArray, FloatArray]:
    return np.fmin.reduce(values, axis=1), np.fmax.reduce(values, axis=1)


def _get_median(sorted_values: FloatArray) -> float | None:
    count = len(sorted_values)
    return float(sorted_values[(count - 1) // 2 : count // 2 + 1].mean()) if count else None


def _compute_sorted_maxima(maxima: FloatArray, group_ids: IntArray | None) -> FloatArray:
    """Return the maximum of each independent unit that has a value: a group, or else a row."""
    if group_ids is not None:
        row_maxima, maxima = maxima, np.full(group_ids.max() + 1, np.nan)
        np.fmax.at(maxima, group_ids, row_maxima)
    return np.sort(maxima[~np.isnan(maxima)])


def _round_up(limit: float, maximum: float) -> float:
    """Return a float32 value if one exceeds `maximum`, so that every back end compares equally."""
    if abs(limit) >= _FLOAT32_MAX:
        return _FLOAT32_MAX if abs(maximum) < _FLOAT32_MAX else float(np.nan_to_num(limit))
    # The extra step keeps both roundings of a constant column inside its range.
    return float(np.nextafter(np.float32(limit), np.float32(np.inf)))
