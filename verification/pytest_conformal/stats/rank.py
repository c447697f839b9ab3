"""Ranks of the order statistics that each coverage guarantee requires, in exact arithmetic.

A rank greater than the number of calibration rows means that no finite threshold exists.
"""

import math
from bisect import bisect_left
from fractions import Fraction

import numpy as np
from scipy.special import betaincc

from pytest_conformal.arrays import FloatArray, IntArray


def compute_conformal_rank(row_count: int, confidence: Fraction) -> int:
    """Return ceil((row_count + 1) * confidence), the rank for marginal coverage."""
    return math.ceil((row_count + 1) * confidence)


def compute_default_required_coverage(confidence: Fraction) -> float:
    """Return the value that the coverage lower bound must reach if `demonstrate` is not set."""
    return max(0.0, float(confidence - min(Fraction(1, 10), 1 - confidence)))


def compute_min_calibration_size(confidence: Fraction) -> int:
    """Return the minimum number of rows or groups that gives a finite threshold."""
    return math.ceil(confidence / (1 - confidence))


def compute_pac_rank(row_count: int, confidence: Fraction, probability: float) -> int:
    """Return the lowest rank with P(coverage >= confidence) >= probability (arXiv 1209.2673)."""

    def is_sufficient(rank: int) -> bool:
        return bool(betaincc(rank, row_count + 1 - rank, float(confidence)) >= probability)

    return 1 + bisect_left(range(1, row_count + 1), True, key=is_sufficient)


def compute_min_pac_calibration_size(confidence: Fraction, probability: float) -> int:
    return math.ceil(math.log1p(-probability) / math.log(confidence))


def compute_new_group_rank(scores: FloatArray, group_ids: IntArray, confidence: Fraction) -> int:
    """Return the rank that guarantees coverage on a new group (arXiv 2306.06342).

    Each of K groups has weight 1/(K + 1), divided among its rows. The remainder is at infinity.
    """
    group_sizes = np.bincount(group_ids)
    unique_sizes, size_indices = np.unique(group_sizes, return_inverse=True)
    sorted_size_indices = size_indices[group_ids[np.argsort(scores)]]
    required_weight = confidence * (int(np.count_nonzero(group_sizes)) + 1)

    def is_sufficient(rank: int) -> bool:
        row_counts = np.bincount(sorted_size_indices[:rank]).tolist()
        pairs = zip(row_counts, unique_sizes.tolist(), strict=False)
        return sum(Fraction(count, size) for count, size in pairs if count) >= required_weight

    return 1 + bisect_left(range(1, len(scores) + 1), True, key=is_sufficient)


def select_order_statistic(values: FloatArray, rank: int) -> float:
    """Return the `rank`-th smallest value. Ranks start at 1."""
    return float(np.partition(values, rank - 1)[rank - 1])


def select_order_statistics(values: FloatArray, ranks: IntArray) -> FloatArray:
    """Return the `ranks[j]`-th smallest value of each column j."""
    columns = partition_columns(values, np.unique(ranks - 1))
    return np.asarray(columns[np.arange(len(ranks)), ranks - 1])


def partition_columns(values: FloatArray, indices: int | IntArray) -> FloatArray:
    """Return a transposed copy of `values` with each original column partitioned at `indices`."""
    columns = np.ascontiguousarray(values).T.copy()  # two copies give better cache locality
    columns.partition(indices, axis=1)
    return columns


def compute_finite_threshold(scores: FloatArray, confidence: Fraction) -> float:
    """Return the conformal threshold, or the maximum score if there are too few scores."""
    rank = min(compute_conformal_rank(len(scores), confidence), len(scores))
    return select_order_statistic(scores, rank)


def compute_central_range(draws: FloatArray) -> tuple[FloatArray, FloatArray, float]:
    """Return two order statistics along axis 0, and the probability that a new draw is between.

    The probability is at least 0.9 for 19 or more draws. Fewer give their minimum and maximum.
    """
    sorted_draws, draw_count = np.sort(draws, axis=0), len(draws)
    rank = max(1, (draw_count + 1) // 20)
    return sorted_draws[rank - 1], sorted_draws[-rank], max(0.0, 1 - 2 * rank / (draw_count + 1))
