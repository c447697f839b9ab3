"""Tests that distinguish copied or leaked rows from rows that coincide at random.

A row's multiplicity is the number of times that it occurs in one table.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtrc, gammaincinv

from pytest_conformal.arrays import IntArray

# Matches in this fraction of a split's rows change its coverage by at most the same amount.
MAX_TOLERATED_MATCH_FRACTION = 0.01
_ALPHA = 1e-4
_MIN_DISTINCT_FRACTION = 0.9
_MAX_LEAKED_MULTIPLICITY = 3  # a row with a higher multiplicity repeats naturally
_MIN_LEAKED_ROW_COUNT = 3  # one or two matches can be coincidence, even in a small table


def estimate_duplication_factor(multiplicities: IntArray) -> float:
    """Estimate how many times a table repeats its rows, from each distinct row's multiplicity.

    Natural repeats, such as exact zeros and grid points, give 1. `multiplicities` may describe a
    sample of the distinct rows that was selected by row hash.
    """
    common_factor = int(np.gcd.reduce(multiplicities))
    return common_factor * _estimate_partial_duplication(multiplicities // common_factor)


def _estimate_partial_duplication(multiplicities: IntArray) -> float:
    """Estimate the variance inflation if only some of the rows were copied.

    Independent draws give a Poisson mixture of multiplicities, whatever the rows' probabilities.
    If N(j) distinct rows have multiplicity j, then j! N(j) is log-convex and has no local peak.
    Rows at a significant peak are copies, and add their squared multiplicity to a variance.
    """
    values, frequencies = np.unique(multiplicities, return_counts=True)
    frequency_by_value = dict(zip(values.tolist(), frequencies.tolist(), strict=True))
    previous_frequencies, next_frequencies = (
        np.array([frequency_by_value.get(value + step, 0) for value in frequency_by_value])
        for step in (-1, 1)
    )
    alpha = math.sqrt(_ALPHA) / 3  # for each of three frequencies, of which two must deviate
    upper_bounds = np.sqrt(
        gammaincinv(previous_frequencies + 1, 1 - alpha)
        * gammaincinv(next_frequencies + 1, 1 - alpha)
    )
    lower_bounds = gammaincinv(frequencies, alpha)
    peak_mask = (values > 1) & (lower_bounds > upper_bounds * np.sqrt(1 + 1 / values))
    if not peak_mask.any():
        return 1.0
    # Rare multiplicities below a peak are indistinguishable from copies. Higher ones are excluded.
    weights = (values * frequencies)[values <= values[peak_mask].max()].astype(float)
    return float(np.average(values[: len(weights)], weights=weights))


def is_high_cardinality(column: NDArray[Any]) -> bool:
    """Test whether nearly all values are distinct, so that equal values identify the same row."""
    return len(np.unique(column)) >= _MIN_DISTINCT_FRACTION * column.size


def is_leakage(
    multiplicities: IntArray,
    matched_multiplicities: IntArray,
    split_row_count: int,
    has_high_cardinality: bool,
) -> bool:
    """Test whether a split matches more of a table's rows than the table's own repeats explain.

    `multiplicities` describes the table's distinct rows, and `matched_multiplicities` those that
    are also in the split. The number of rows with multiplicity j + 1 predicts how many rows with
    multiplicity j an independent sample matches (Good-Turing estimation).
    """
    common_factor = np.gcd.reduce(multiplicities)
    multiplicities = multiplicities // common_factor
    matched_multiplicities = matched_multiplicities // common_factor
    row_count = int(multiplicities.sum())
    for multiplicity in range(1, _MAX_LEAKED_MULTIPLICITY + 1):
        match_count = int(np.count_nonzero(matched_multiplicities == multiplicity))
        repeat_count = int(np.count_nonzero(multiplicities == multiplicity + 1))
        if multiplicity == 1 and not repeat_count:  # the table has no duplicate pairs
            if has_high_cardinality and match_count >= _MIN_LEAKED_ROW_COUNT:
                return True
            cross_pair_probability = 2 * split_row_count / (row_count + 2 * split_row_count)
            if cross_pair_probability**match_count < _ALPHA:
                return True
        # Twice the expected odds, since a split may be concentrated where rows are dense.
        odds = 2 * (multiplicity + 1) * split_row_count / row_count
        trial_count = match_count + repeat_count
        if match_count and bdtrc(match_count - 1, trial_count, odds / (1 + odds)) < _ALPHA:
            return True
    return False
