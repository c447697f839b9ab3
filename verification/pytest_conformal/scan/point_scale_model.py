"""Fit the scale model of an output with `variable_size`, in which each point is a row."""

from collections.abc import Callable
from copy import replace
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy

from pytest_conformal.arrays import BoolArray, FloatArray, IntArray
from pytest_conformal.conformal.features import compute_feature_matrix, derive_features
from pytest_conformal.conformal.grid import Grid
from pytest_conformal.conformal.scale_model import ScaleModel
from pytest_conformal.conformal.scale_model_fit import compute_max_fit_rows, fit_scale_model
from pytest_conformal.ragged_arrays import RaggedArray, format_size_column
from pytest_conformal.scan.batch import ScoredBatch
from pytest_conformal.scan.fit_rows import FitRows, limit_blas_threads
from pytest_conformal.scan.hashing import compute_row_hashes
from pytest_conformal.scan.points import gather_point_inputs
from pytest_conformal.surrogate import Surrogate

_MAX_SIZE_EXPONENT = 4  # of log(size); normal errors need 0.5, and exponential errors 1


@dataclass(frozen=True)
class _FitPoints:
    """The same number of points from each row, so that rows have equal weights."""

    inputs: dict[str, np.ndarray]
    predictions: FloatArray
    errors: FloatArray
    cluster_ids: IntArray


def fit_point_scale_model(surrogate: Surrogate, output: str, fit_rows: FitRows) -> ScaleModel:
    def collect[T](extract_chunk: Callable[[ScoredBatch], T], scorer: Surrogate = surrogate) -> T:
        return fit_rows.collect_columns(scorer, extract_chunk)

    def compare_sizes(batch: ScoredBatch) -> dict[str, BoolArray]:
        sizes = batch.inputs[format_size_column(output)]
        names = surrogate.spec.variable_size_inputs
        return {name: batch.inputs[format_size_column(name)] == sizes for name in names}

    names = [name for name, equal_mask in collect(compare_sizes).items() if equal_mask.all()]
    point_count = max(1, compute_max_fit_rows(1) // len(fit_rows.row_ids))
    points = collect(partial(_select_points, surrogate, output, names, point_count))
    confidence = float(surrogate.spec.confidence)
    scale_model = _fit_points(points, confidence)
    if surrogate.spec.outputs[output].is_pointwise:
        return scale_model
    # A row's score is an extreme of its points, so it also grows or shrinks with their number.
    row_scores, sizes = collect(
        lambda batch: (batch.scores[output].ravel(), batch.inputs[format_size_column(output)]),
        surrogate.with_scale_models({output: scale_model}),
    )
    factors = np.repeat(_fit_size_factors(row_scores, sizes, confidence), point_count)
    return _fit_points(replace(points, errors=points.errors * factors[:, None]), confidence)


def _select_points(
    surrogate: Surrogate, output: str, names: list[str], point_count: int, batch: ScoredBatch
) -> _FitPoints:
    """Select evenly spaced points of each row, from an offset that the row's hash gives."""
    points, rows = batch.points[output], batch.rows
    phases = (compute_row_hashes(rows, [output]) >> np.uint64(32)) / 2**32
    fractions = (np.arange(point_count) + phases[:, None]) / point_count
    offsets = (fractions * points.sizes[:, None]).astype(np.intp)
    indices = (RaggedArray(points.scores, points.sizes).starts[:, None] + offsets).ravel()
    value_indices = indices if points.value_indices is None else points.value_indices[indices]
    return _FitPoints(
        gather_point_inputs(surrogate, rows, batch.inputs, output, names, value_indices),
        points.values.prediction.point_prediction[indices],
        points.scores[indices, :, 0],
        np.repeat(batch.row_ids if rows.group_ids is None else rows.group_ids, point_count),
    )


def _fit_points(points: _FitPoints, confidence: float) -> ScaleModel:
    features = tuple(derive_features(points.inputs))
    with limit_blas_threads():
        scale_model = fit_scale_model(
            compute_feature_matrix(features, points.inputs, points.predictions),
            points.predictions,
            points.errors,
            confidence,
            Grid(),
            np.unique(points.cluster_ids, return_inverse=True)[1],
        )
    return replace(scale_model, features=features)


def _fit_size_factors(row_scores: FloatArray, sizes: FloatArray, confidence: float) -> FloatArray:
    """Fit the `confidence` quantile of `row_scores` as a power of log(size), by pinball loss."""
    log_sizes = np.log(np.log1p(sizes))
    log_sizes -= log_sizes.mean()
    log_scores = np.log(np.maximum(row_scores, np.finfo(float).tiny))

    def compute_loss(exponent: float) -> float:
        residuals = log_scores - exponent * log_sizes
        residuals -= np.quantile(residuals, confidence, method="inverted_cdf")
        return float((residuals * (confidence - (residuals < 0))).sum())

    bounds = -_MAX_SIZE_EXPONENT, _MAX_SIZE_EXPONENT
    exponent = scipy.optimize.minimize_scalar(compute_loss, bounds=bounds).x
    return np.asarray(np.exp(exponent * log_sizes))
