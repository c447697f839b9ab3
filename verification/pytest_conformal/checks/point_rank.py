"""Verify, by counting, the threshold that all points of an output with `variable_size` give."""

import math
from fractions import Fraction

import numpy as np
from msgspec import Struct, field

from pytest_conformal.arrays import BoolArray
from pytest_conformal.checks.base import CheckResult
from pytest_conformal.conformal.order_statistics import BinCalibration
from pytest_conformal.ragged_arrays import RaggedArray
from pytest_conformal.records.cases import Diagnostic


class PointRankMetrics(Struct, frozen=True, kw_only=True):
    row_count: int = field(name="rows")
    point_count: int = field(name="points")
    threshold: float


def evaluate_point_rank(calibration: BinCalibration, output: str) -> CheckResult:
    scores, threshold = calibration.point_scores, float(calibration.values.item())
    assert scores is not None
    required_weight = calibration.guarantee.confidence_level * (len(scores) + 1)
    metrics = PointRankMetrics(
        row_count=len(scores), point_count=len(scores.values), threshold=threshold
    )
    subject = f"{output}: the threshold {threshold:.4g} is"
    quantile = (
        f"the exact quantile of {len(scores.values):,} points, with equal weights for their "
        f"{len(scores):,} rows."
    )
    strict_weight = _sum_covered_fractions(scores, scores.values < threshold)
    if (
        strict_weight
        < required_weight
        <= _sum_covered_fractions(scores, scores.values <= threshold)
    ):
        return CheckResult("pass", Diagnostic("exact-rank-pass", f"{subject} {quantile}"), metrics)
    diagnostic = Diagnostic(
        "exact-rank-mismatch",
        f"{subject} not {quantile}",
        "The calibration is not exact",
        "This is a bug in pytest-conformal, not in the model. Report it.",
    )
    return CheckResult("fail", diagnostic, metrics)


def _sum_covered_fractions(scores: RaggedArray, covered_mask: BoolArray) -> Fraction:
    sizes = scores.sizes.tolist()
    counts = [np.count_nonzero(row) for row in np.split(covered_mask, scores.starts[1:])]
    common = math.lcm(*set(sizes))
    pairs = zip(counts, sizes, strict=True)
    return Fraction(sum(int(count) * (common // size) for count, size in pairs), common)
