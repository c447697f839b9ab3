"""The conformal threshold for the points of samples of different sizes (arXiv 2306.06342)."""

import math
from bisect import bisect_left
from fractions import Fraction

import numpy as np

from pytest_conformal.arrays import FloatArray, IntArray
from pytest_conformal.ragged_arrays import RaggedArray

_WEIGHT_TOLERANCE = 1e-6  # relative; exceeds the rounding error of a cumulative sum of 1e9 weights
_PIVOT_SAMPLE_SIZE = 100_000
_PIVOT_MARGIN = 0.02  # over six standard errors of a quantile level in that sample


def compute_point_threshold(scores: RaggedArray, confidence: Fraction) -> float:
    """Return the lowest score at which the rows' covered fractions sum to confidence * (rows + 1).

    There must be enough rows for that. Only the scores near the threshold are sorted.
    """
    required_weight = confidence * (len(scores) + 1)
    level = float(required_weight / len(scores))
    positions = np.linspace(0, len(scores), _PIVOT_SAMPLE_SIZE, endpoint=False)
    rows = positions.astype(np.intp)
    offsets = np.random.default_rng(0).integers(scores.sizes[rows])
    levels = np.clip([level - _PIVOT_MARGIN, level + _PIVOT_MARGIN], 0, 1)
    low, high = np.quantile(scores.values[scores.starts[rows] + offsets], levels, method="lower")
    threshold = _search_between(scores, required_weight, low, high)
    if threshold is None:
        threshold = _search_between(scores, required_weight, -np.inf, np.inf)
    assert threshold is not None
    return threshold


def _search_between(
    scores: RaggedArray, required_weight: Fraction, low: float, high: float
) -> float | None:
    """Return None unless the threshold is between `low` and `high`."""
    below_mask = scores.values < low
    below_counts = RaggedArray(below_mask, scores.sizes).reduce_rows(np.add)
    indices = np.flatnonzero(~below_mask & (scores.values <= high))
    rows = np.searchsorted(scores.starts, indices, side="right") - 1
    candidates: FloatArray = scores.values[indices]
    order = np.argsort(candidates)
    rows = rows[order]

    def is_sufficient(candidate_count: int) -> bool:
        counts = below_counts + np.bincount(rows[:candidate_count], minlength=len(scores))
        return _sum_fractions(counts, scores.sizes) >= required_weight

    # Floats narrow the search, and exact arithmetic decides it.
    weights = np.cumsum(np.append((below_counts / scores.sizes).sum(), 1 / scores.sizes[rows]))
    limits = float(required_weight) * (1 + _WEIGHT_TOLERANCE * np.array([-1, 1]))
    first, last = np.searchsorted(weights, limits).tolist()
    count = first + bisect_left(range(first, last), True, key=is_sufficient)
    return float(candidates[order[count - 1]]) if 0 < count <= len(candidates) else None


def _sum_fractions(numerators: IntArray, denominators: IntArray) -> Fraction:
    distinct, indices = np.unique(denominators, return_inverse=True)
    totals = np.bincount(indices, numerators).astype(np.int64).tolist()
    common = math.lcm(*distinct.tolist())
    terms = zip(totals, distinct.tolist(), strict=True)
    return Fraction(sum(total * (common // denominator) for total, denominator in terms), common)
