"""Fit of a `LocationModel`, which is used only if it wins in cross-validation."""

import numpy as np

from pytest_conformal.arrays import FloatArray, IntArray
from pytest_conformal.conformal.features import shuffle_by_content
from pytest_conformal.conformal.penalized_regression import (
    PenalizedLogisticRegression,
    predict_out_of_fold,
    select_shrinkage_factor,
)
from pytest_conformal.conformal.regression_basis import AdditiveRbfBasis
from pytest_conformal.conformal.scale_model import LocationModel, compute_row_features


def fit_location_model(
    feature_matrix: FloatArray,
    point_prediction: FloatArray,
    residuals: FloatArray,
    group_ids: IntArray | None = None,
) -> tuple[LocationModel | None, FloatArray]:
    """Fit the (rows, 1) `residuals`. Also return what remains of them out of fold.

    The loss is log cosh: quadratic for typical residuals, and linear for outliers.
    """
    row_features = compute_row_features(feature_matrix, point_prediction)
    order = shuffle_by_content(np.c_[row_features, residuals])
    row_features, values = row_features[order], residuals[order, 0]
    unit = float(np.abs(values - np.median(values)).mean() or np.abs(values).max() or 1)
    values, targets = values / unit, np.full(len(order), 0.5)
    cluster_ids = np.arange(len(order)) if group_ids is None else group_ids[order]
    basis = AdditiveRbfBasis.from_features(row_features, values)
    blocks = basis.build_design_blocks(row_features)
    validated = np.add(*predict_out_of_fold(blocks, -values, targets, cluster_ids))

    def compute_losses(factor: float) -> FloatArray:
        return np.asarray(np.abs(values - factor * validated))

    if not (factor := select_shrinkage_factor(compute_losses, cluster_ids)):
        return None, residuals
    regression = PenalizedLogisticRegression(blocks, -values, targets)
    row_model = basis.build_model(*regression.fit(cluster_ids))
    fitted = row_model.predict(row_features) + regression.intercept
    limits = np.array([fitted.min(), fitted.max()])
    model = LocationModel(row_model, regression.intercept, limits, factor * unit)
    return model, residuals - model.unit * validated[np.argsort(order), None]
