"""The threshold of an output with `variable_size` under `cover: cells`, from all its points."""

from copy import replace

import numpy as np

from pytest_conformal.arrays import FloatArray, IntArray
from pytest_conformal.conformal.calibration import TargetCalibration
from pytest_conformal.ragged_arrays import RaggedArray
from pytest_conformal.scan.batch import ScoredBatch
from pytest_conformal.spec.schema import Spec
from pytest_conformal.stats.point_rank import compute_point_threshold

type _PointScores = dict[str, tuple[FloatArray, IntArray]]  # the scores, and each row's size


def extract_point_scores(spec: Spec, batch: ScoredBatch) -> _PointScores:
    return {
        name: (points.scores.reshape(-1), points.sizes)
        for name, points in batch.points.items()
        if spec.outputs[name].is_pointwise
    }


def calibrate_on_points(
    targets: dict[str, TargetCalibration], point_scores: _PointScores
) -> dict[str, TargetCalibration]:
    """Replace each threshold that one sampled point per row gave."""
    targets = dict(targets)
    for name, arrays in point_scores.items():
        (calibration,), scores = targets[name].bins, RaggedArray(*arrays)
        if not isinstance(calibration.row_indices, slice):  # the others fitted a scale model
            scores = scores[calibration.row_indices]
        threshold = compute_point_threshold(scores, calibration.guarantee.confidence_level)
        calibration = replace(calibration, values=np.array([threshold]), point_scores=scores)
        targets[name] = replace(targets[name], bins=[calibration])
    return targets
