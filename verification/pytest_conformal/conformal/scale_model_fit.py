"""Fit of a `ScaleModel`, which is constant unless it wins in cross-validation."""

import math
from fractions import Fraction

import numpy as np

from pytest_conformal.arrays import FloatArray, IntArray
from pytest_conformal.conformal.features import shuffle_by_content
from pytest_conformal.conformal.grid import Grid
from pytest_conformal.conformal.penalized_regression import (
    PenalizedLogisticRegression,
    predict_out_of_fold,
    select_shrinkage_factor,
)
from pytest_conformal.conformal.regression_basis import AdditiveRbfBasis, SplineBasis
from pytest_conformal.conformal.scale_model import (
    ScaleModel,
    compute_cell_features,
    compute_row_features,
)

_FIT_FRACTION_RANGE = Fraction(1, 5), Fraction(3, 5)
_MIN_CALIBRATION_MISS_COUNT = 6  # expected, among the rows that set the threshold
_MAX_FIT_ROWS = 5_000
_MAX_CELLS_IN_MEMORY = 2**23
_MAX_SAMPLED_CELLS = 12_000
_MAX_VALIDATED_CELLS = 1_500
_CELL_SEGMENT_COUNT = 12
_MIN_RELATIVE_ERROR = 0.01  # of the mean error; bounds the log of errors that are exactly zero


def compute_fit_fraction(row_count: int, confidence: Fraction) -> Fraction:
    """Return the fraction of the calibration rows that is fitted, and so sets no threshold.

    It must not depend on the labels. Rows that chose between the fit and a constant are not
    exchangeable with new rows, even if they chose the constant.
    """
    fraction = 1 - _MIN_CALIBRATION_MISS_COUNT / (1 - confidence) / row_count
    return min(max(fraction, _FIT_FRACTION_RANGE[0]), _FIT_FRACTION_RANGE[1])


def compute_max_fit_rows(cell_count: int) -> int:
    return min(_MAX_FIT_ROWS, max(100, _MAX_CELLS_IN_MEMORY // cell_count))


def fit_scale_model(
    feature_matrix: FloatArray,
    point_prediction: FloatArray,
    errors: FloatArray,
    confidence: float,
    grid: Grid,
    group_ids: IntArray | None = None,
) -> ScaleModel:
    """Fit scales that cover approximately `confidence` of the absolute `errors`.

    The loss makes the conditional mean of error² / (error² + scale²) equal to 0.1. This is a
    smoothed upper quantile: it is convex, and robust to outliers and exact zeros.
    """
    row_features = compute_row_features(feature_matrix, point_prediction)
    row_errors = errors.mean(axis=1)
    order = shuffle_by_content(np.c_[row_features, row_errors])
    mean_error = float(row_errors[order].mean()) or 1.0
    cells_per_row = min(grid.cell_count, max(1, _MAX_SAMPLED_CELLS // len(order)))
    row_indices = np.repeat(order, cells_per_row)
    cell_order = np.random.default_rng(0).permutation(grid.cell_count)
    cell_indices = np.resize(cell_order, len(row_indices))
    relative_errors = errors[row_indices, cell_indices] / mean_error
    cell_errors = np.asarray(sum(errors[row] for row in order)) / len(order)
    log_cell_errors = np.log(cell_errors / mean_error + _MIN_RELATIVE_ERROR)

    row_basis = AdditiveRbfBasis.from_features(row_features[order], row_errors[order])
    cell_features = _sample_cell_features(point_prediction, grid, row_indices, cell_indices)
    cell_bases = [_build_cell_basis(values) for values in cell_features]
    blocks = [block[row_indices] for block in row_basis.build_design_blocks(row_features)]
    blocks += [3.0 * (cell_features[0] == 0), log_cell_errors[cell_indices, None]]
    blocks += [
        basis.build_design_matrix(basis.spline.normalize(values))
        for basis, values in zip(cell_bases, cell_features, strict=True)
    ]
    offsets = 2 * np.log(relative_errors + _MIN_RELATIVE_ERROR)
    targets = np.full(len(row_indices), 0.1)
    cluster_ids = row_indices if group_ids is None else group_ids[row_indices]
    subset = slice(None, None, math.ceil(len(row_indices) / _MAX_VALIDATED_CELLS))
    validated_logits, _ = predict_out_of_fold(
        [block[subset] for block in blocks], offsets[subset], targets[subset], cluster_ids[subset]
    )
    shrinkage_factor = select_shrinkage_factor(
        lambda factor: _compute_interval_scores(
            relative_errors[subset], -factor * validated_logits / 2, confidence
        ),
        cluster_ids[subset],
    )
    block_weights = [np.zeros(block.shape[1]) for block in blocks]
    if shrinkage_factor:
        regression = PenalizedLogisticRegression(blocks, offsets, targets)
        block_weights = [-shrinkage_factor * weights / 2 for weights in regression.fit(cluster_ids)]

    log_scales = sum(block @ weights for block, weights in zip(blocks, block_weights, strict=True))
    # Weight by scale, so that cells with negligible errors cannot reduce the coverage of a peak.
    scales = np.exp(log_scales - np.max(log_scales))
    factor = np.quantile(
        relative_errors / scales, confidence, weights=scales, method="inverted_cdf"
    )
    intercept = math.log(mean_error * max(factor, _MIN_RELATIVE_ERROR)) - np.max(log_scales)
    spline_weights, rbf_weights, zero_weight, index_weight, *cell_weights = block_weights
    return ScaleModel(
        row_model=row_basis.build_model(spline_weights, rbf_weights),
        cell_splines=tuple(
            basis.build_spline(weights)
            for basis, weights in zip(cell_bases, cell_weights, strict=True)
        ),
        zero_offset=3 * float(zero_weight[0]),
        cell_offsets=index_weight * log_cell_errors + intercept,
        log_limits=np.array([np.min(log_scales), np.max(log_scales)]) + intercept,
    )


def _compute_interval_scores(
    errors: FloatArray, log_scales: FloatArray, confidence: float
) -> FloatArray:
    """Return half of each error's interval score, at the threshold that covers `confidence`."""
    scales = np.exp(log_scales - log_scales.max())
    half_widths = scales * np.quantile(errors / scales, confidence, method="inverted_cdf")
    return np.asarray(half_widths + (errors - half_widths).clip(min=0) / (1 - confidence))


def _sample_cell_features(
    point_prediction: FloatArray, grid: Grid, row_indices: IntArray, cell_indices: IntArray
) -> list[FloatArray]:
    """Compute in batches of rows, since the gradient of a large field needs many temporaries."""
    batches = []
    for batch in np.array_split(np.arange(len(row_indices)), 1 + point_prediction.size // 2**19):
        unique_rows, inverse = np.unique(row_indices[batch], return_inverse=True)
        cell_features = compute_cell_features(point_prediction[unique_rows], grid)
        batches.append([values[inverse, cell_indices[batch], None] for values in cell_features])
    return [np.concatenate(parts) for parts in zip(*batches, strict=True)]


def _build_cell_basis(values: FloatArray) -> SplineBasis:
    """Use a scale that is logarithmic down to small values, since errors are often relative."""
    magnitudes = np.abs(values[np.isfinite(values) & (values != 0)])
    scale = max(np.quantile(magnitudes, 0.05), 1e-12 * magnitudes.max()) if len(magnitudes) else 1.0
    return SplineBasis.from_values(values, np.zeros(1), np.array([scale]), _CELL_SEGMENT_COUNT)
