"""Arithmetic for intervals with one threshold for each tail.

A score matrix has one column for each threshold: the tails of a cell are adjacent columns.
"""

from collections.abc import Iterable
from fractions import Fraction

import numpy as np

from pytest_conformal.arrays import BoolArray, FloatArray


def compute_tail_confidence(confidence: Fraction, tail_count: int) -> Fraction:
    """Return the level of each threshold, if the tails share the miscoverage equally."""
    return 1 - (1 - confidence) / tail_count


def compute_coverage_rank(tail_ranks: Iterable[int], row_count: int) -> int:
    """Return the rank of the single threshold that has the same distribution of coverage.

    The calibration rows divide the labels into row_count + 1 statistically equivalent blocks, and
    each tail excludes those above its rank (Tukey, 1947).
    """
    return row_count + 1 - sum(row_count + 1 - rank for rank in tail_ranks)


def can_tails_overlap(thresholds: FloatArray, tail_count: int) -> bool:
    """Return whether a label can reach both thresholds of a cell.

    Such a label is one miss, not two, so `compute_coverage_rank` then understates the coverage.
    """
    return tail_count > 1 and bool((thresholds.reshape(-1, tail_count).sum(axis=1) <= 0).any())


def reduce_all_tails(column_mask: BoolArray, tail_count: int) -> BoolArray:
    """Reduce (rows, cells * tails) to (rows, cells): true where all tails of a cell are."""
    if tail_count == 1:
        return column_mask
    return np.asarray(column_mask[:, 0::2] & column_mask[:, 1::2])
