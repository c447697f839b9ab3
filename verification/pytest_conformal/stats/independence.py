"""Dependence between rows: group id columns, serial correlation and effective sample size."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from scipy.special import ndtri

from pytest_conformal.arrays import FloatArray, IntArray
from pytest_conformal.stats.rank import compute_finite_threshold

INDEPENDENCE_ALPHA = 1e-4
MAX_SERIAL_TEST_ROWS = 50_000  # consecutive rows
_GROUP_WORDS = "run|shot|pulse|discharge|traj|trajectory|episode|rollout|sim|simulation"
_GROUP_ID_PATTERN = re.compile(
    rf"(i|id)?({_GROUP_WORDS})s?(id|ids|no|nr|num|number|idx|index|name)?"
)


def is_group_id_name(column_name: str) -> bool:
    """Match names such as `run`, `shot_no` and `TrajectoryID`, but not `run_time`."""
    return bool(_GROUP_ID_PATTERN.fullmatch(re.sub(r"[\W_]", "", column_name.lower())))


@dataclass(frozen=True)
class SerialCorrelationResult:
    correlation: float  # the lag-1 autocorrelation of the score ranks
    is_significant: bool


def run_serial_correlation_test(
    scores: FloatArray, alpha: float = INDEPENDENCE_ALPHA
) -> SerialCorrelationResult:
    """Run a one-sided lag-1 rank test on scores in table order."""
    scores = scores[:MAX_SERIAL_TEST_ROWS]
    row_count = len(scores)
    if row_count < 3 or scores.min() == scores.max():
        return SerialCorrelationResult(0.0, False)
    # Break ties at random, so that the ranks of independent scores are a uniform permutation.
    permutation = np.random.default_rng(row_count).permutation(row_count)
    ranks = np.empty(row_count)
    ranks[permutation[np.argsort(scores[permutation])]] = np.arange(row_count) - (row_count - 1) / 2
    correlation = float(ranks[1:] @ ranks[:-1] / (ranks @ ranks))
    z_score = correlation * math.sqrt(row_count)
    return SerialCorrelationResult(correlation, bool(z_score > -ndtri(alpha)))


def compute_effective_sample_size(
    covered_counts: IntArray | FloatArray, group_sizes: IntArray | FloatArray
) -> float:
    """Divide the row count by the design effect: clustered over binomial variance of coverage."""
    row_count, group_count = int(group_sizes.sum()), int(np.count_nonzero(group_sizes))
    coverage = covered_counts.sum() / row_count
    if group_count < 2:
        return 1.0
    sum_of_squares = ((covered_counts - coverage * group_sizes) ** 2).sum()
    variance = sum_of_squares / row_count**2 * group_count / (group_count - 1)
    if variance == 0:
        return float(row_count)
    fully_correlated_size = row_count**2 / (group_sizes.astype(float) ** 2).sum()
    return float(np.clip(coverage * (1 - coverage) / variance, fully_correlated_size, row_count))


def compute_effective_size_from_scores(
    scores: FloatArray, group_ids: IntArray, confidence: Fraction
) -> float:
    """Measure the effective size at the scores' own quantile, so that some rows are uncovered."""
    group_sizes = np.bincount(group_ids)
    covered_mask = scores <= compute_finite_threshold(scores, confidence)
    if covered_mask.all():
        covered_mask = scores < scores.max()
    covered_counts = np.bincount(group_ids[covered_mask], minlength=len(group_sizes))
    return compute_effective_sample_size(covered_counts, group_sizes)
