"""The interval that a model states itself, as thresholds that depend on no data."""

from fractions import Fraction

import numpy as np

from pytest_conformal.conformal.calibration import CalibrationScores, Target, TargetCalibration
from pytest_conformal.conformal.method import IntervalMethod
from pytest_conformal.conformal.order_statistics import BinCalibration, CoverageGuarantee
from pytest_conformal.conformal.predictor import Thresholds


def compute_nominal_thresholds(method: IntervalMethod, confidence_level: Fraction) -> Thresholds:
    score = method.score
    tail_probability = float(1 - confidence_level) / (1 if score.is_one_sided else 2)
    shape = 1, method.grid.cell_count, score.tail_count
    return Thresholds(np.full(shape, score.compute_nominal_threshold(tail_probability)))


def build_nominal_target(
    target: Target, method: IntervalMethod, table: CalibrationScores, guarantee: CoverageGuarantee
) -> TargetCalibration:
    """The thresholds are not order statistics of `table`, so their ranks are 0."""
    (output,) = target.outputs
    values = compute_nominal_thresholds(method, guarantee.confidence_level).values.ravel()
    calibration = BinCalibration(
        table.scores[output],
        slice(None),
        table.group_ids,
        np.zeros(len(values), dtype=int),
        values,
        guarantee.divide_among_tails(method.score.tail_count),
        discarded=table.discarded.get(output),
        tail_count=method.score.tail_count,
    )
    return TargetCalibration(target, {}, [calibration], fit_row_count=0, min_threshold=None)
