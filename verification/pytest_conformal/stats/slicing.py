"""Partitioning a column into slices, and testing the coverage of each slice."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import ROUND_FLOOR, Context
from fractions import Fraction

import numpy as np

from pytest_conformal.arrays import FloatArray, IntArray, sort_values
from pytest_conformal.stats.coverage_counts import LOWER_BOUND_ALPHA, CoverageCounts

DECILE_COUNT = 10
_MIN_ROWS_PER_SLICE = 50
_MAX_DISCRETE_VALUES = 12
_MAX_DISCRETE_INTEGERS = 50
_MAX_DIGIT_COUNT = 17  # of a float64


def compute_min_slice_coverage(confidence: Fraction) -> float:
    """Return the default minimum for a slice: three times the nominal miscoverage."""
    return max(0.0, float(1 - 3 * (1 - confidence)))


def choose_slice_count(row_count: int) -> int:
    return min(max(row_count // _MIN_ROWS_PER_SLICE, 2), DECILE_COUNT)


def find_slice_ranges(
    values: FloatArray, slice_count: int, separate_zeros: bool
) -> tuple[FloatArray, FloatArray]:
    """Return the minimum and the maximum of each slice of the values that are not NaN.

    A discrete column gets one slice per value. Any other gets `slice_count` slices of equal size,
    apart from exact zeros, which get a further slice with `separate_zeros`.
    """
    sorted_values = sort_values(values)
    sorted_values = sorted_values[: np.searchsorted(sorted_values, np.nan)]
    if not (value_count := len(sorted_values)):
        return sorted_values, sorted_values
    first_mask = np.append(True, sorted_values[1:] > sorted_values[:-1])
    if np.count_nonzero(first_mask) <= _MAX_DISCRETE_INTEGERS:
        distinct = sorted_values[first_mask]
        if len(distinct) <= _MAX_DISCRETE_VALUES or (distinct == np.round(distinct)).all():
            return distinct, distinct
    zero_start = np.searchsorted(sorted_values, 0)
    zero_count = np.searchsorted(sorted_values, 0, "right") - zero_start if separate_zeros else 0
    starts = np.arange(slice_count) * (value_count - zero_count) // slice_count
    if zero_count:
        starts[starts >= zero_start] += zero_count
        starts = np.append(starts, [zero_start, min(zero_start + zero_count, value_count - 1)])
    minima = np.unique(sorted_values[starts])
    stops = np.append(np.searchsorted(sorted_values, minima[1:]), value_count)
    return minima, sorted_values[stops - 1]


def find_shortest_edge(lower: float, upper: float) -> float:
    """Round `upper` down to the fewest digits that keep it above `lower`."""
    contexts = (Context(digits, ROUND_FLOOR) for digits in range(1, _MAX_DIGIT_COUNT))
    candidates = (float(context.create_decimal(repr(upper))) for context in contexts)
    return next((edge for edge in candidates if edge > lower), upper)


def assign_slices(values: FloatArray, edges: Sequence[float]) -> IntArray:
    """Return each value's slice index. NaN gets the index after that of the last range."""
    slice_indices = np.isnan(values).view(np.uint8) * np.uint8(len(edges) + 1)
    for edge in edges:  # faster than a binary search for so few slices
        slice_indices += (values >= edge).view(np.uint8)
    return slice_indices


@dataclass(frozen=True)
class SliceTestResult:
    rejected_indices: list[int]  # significantly below the required coverage, lowest first
    undersized_indices: list[int]  # not rejected, and smaller than `min_size`
    min_size: int  # fully covered rows or groups that demonstrate the required coverage


def evaluate_slices(
    slice_counts: Sequence[CoverageCounts], required_coverage: float, alpha: float
) -> SliceTestResult:
    """Test each slice, with a Bonferroni correction. No slice may be empty."""
    min_size = math.ceil(math.log(LOWER_BOUND_ALPHA) / math.log(required_coverage))
    rejected_indices = [
        index
        for index, counts in enumerate(slice_counts)
        if counts.coverage < required_coverage
        and counts.is_significantly_below(required_coverage, alpha / len(slice_counts))
    ]
    undersized_indices = [
        index
        for index, counts in enumerate(slice_counts)
        if counts.independent_count < min_size and index not in rejected_indices
    ]
    rejected_indices.sort(key=lambda index: slice_counts[index].coverage)
    return SliceTestResult(rejected_indices, undersized_indices, min_size)
