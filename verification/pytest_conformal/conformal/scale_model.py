"""The error scale and location models of `score: learned`, which any array library can evaluate."""

import math
from collections.abc import Mapping

import msgspec
import numpy as np

from pytest_conformal.arrays import FloatArray, IntArray, iter_blocks
from pytest_conformal.conformal.backend import (
    Array,
    apply_odd_extension,
    get_namespace,
    make_constant,
)
from pytest_conformal.conformal.features import Feature, compute_feature_matrix, summarize_cells
from pytest_conformal.conformal.grid import Grid

# The last digits of a sum depend on the batch, and equal rows must tie.
_TIE_DECIMALS = 11
_SUM_ERROR_ULPS = 8  # of the magnitudes of a location model's terms


class LinearSpline(msgspec.Struct, frozen=True):
    """A piecewise linear function per column on a signed-log scale, constant outside its knots."""

    origin: FloatArray  # (columns,)
    scale: FloatArray = msgspec.field(name="unit")  # (columns,)
    knots: FloatArray  # (segments + 1, 1, columns)
    slopes: FloatArray  # (segments, 1, columns)

    def normalize(self, values: Array) -> Array:
        """Map `values` to the signed-log scale and clip to the knots. NaN maps to the origin."""
        xp = get_namespace(values)
        offsets = (values - make_constant(self.origin, values)) / make_constant(self.scale, values)
        offsets = xp.where(xp.isnan(offsets), xp.zeros_like(offsets), offsets)
        knots = make_constant(self.knots, values)
        normalized = apply_odd_extension("log1p", offsets)
        return xp.minimum(xp.maximum(normalized, knots[0, ...]), knots[-1, ...])

    def compute_ramps(self, normalized: Array) -> Array:
        """Return each segment's ramp function, with shape (segments, rows, columns)."""
        xp, knots = get_namespace(normalized), make_constant(self.knots, normalized)
        starts = knots[:-1, ...]
        return xp.minimum(xp.maximum(normalized, starts), knots[1:, ...]) - starts

    def evaluate(self, normalized: Array) -> Array:
        terms = self.compute_ramps(normalized) * make_constant(self.slopes, normalized)
        return get_namespace(normalized).sum(terms, axis=0)

    def compute_float32_error(self, extra_slopes: FloatArray | float = 0.0) -> FloatArray:
        """Bound each column's change when its value and `origin` are rounded to float32."""
        normalized_errors = np.finfo(np.float32).eps * (1 + np.abs(self.origin) / self.scale)
        max_slopes = np.abs(self.slopes).max(axis=(0, 1), initial=0)
        return np.asarray(normalized_errors * (max_slopes + extra_slopes))


class AdditiveRbfModel(msgspec.Struct, frozen=True):
    """The sum of a spline per column and Gaussian radial basis functions of all columns."""

    column_indices: IntArray = msgspec.field(name="columns")  # the features that it reads
    spline: LinearSpline = msgspec.field(name="curves")
    # Shape (columns,). Converts normalized values to the coordinates of `centers`.
    rbf_scales: FloatArray = msgspec.field(name="stretch")
    centers: FloatArray = msgspec.field(name="places")  # (centers, columns)
    coefficients: FloatArray = msgspec.field(name="heights")  # (centers,)

    def normalize(self, features: Array) -> Array:
        column_indices = make_constant(self.column_indices, features)
        return self.spline.normalize(get_namespace(features).take(features, column_indices, axis=1))

    def compute_rbf_basis(self, normalized: Array) -> Array:
        """Return exp(-squared distance to each center), with shape (rows, centers)."""
        xp = get_namespace(normalized)
        points = normalized * make_constant(self.rbf_scales, normalized)
        point_squares = xp.sum(points * points, axis=1, keepdims=True)
        center_squares = make_constant((self.centers**2).sum(axis=1), normalized)
        cross_terms = points @ make_constant(2 * self.centers.T, normalized)
        if xp is not np:
            return xp.exp(cross_terms - point_squares - center_squares)
        cross_terms -= point_squares
        cross_terms -= center_squares
        return np.exp(cross_terms, out=cross_terms)

    def compute_float32_error(self) -> float:
        # The slope of exp(-x**2) is less than 1.
        rbf_slopes = np.abs(self.coefficients).sum() * np.abs(self.rbf_scales)
        return float(self.spline.compute_float32_error(rbf_slopes).sum())

    def predict(self, features: Array) -> Array:
        """Return shape (rows, 1)."""
        xp, normalized = get_namespace(features), self.normalize(features)
        additive_term = xp.sum(self.spline.evaluate(normalized), axis=1, keepdims=True)
        coefficients = make_constant(self.coefficients[:, None], normalized)
        if xp is not np:
            return additive_term + self.compute_rbf_basis(normalized) @ coefficients
        # The basis is far wider than the features, so only it needs small blocks.
        for block in iter_blocks(len(normalized), len(coefficients)):
            additive_term[block] += self.compute_rbf_basis(normalized[block]) @ coefficients
        return additive_term

    @property
    def spline_term_count(self) -> int:
        """The number of values for each row in the largest temporary array outside the basis."""
        return self.spline.slopes.size


class LocationModel(msgspec.Struct, frozen=True):
    """Models a scalar output's residual, label minus prediction, in transformed units."""

    row_model: AdditiveRbfModel
    intercept: float
    limits: FloatArray  # the range of the fitted values, in multiples of `unit`
    unit: float

    def compute_float32_error(self) -> float:
        """Bound the absolute error from features and arithmetic in float32."""
        spline, coefficients = self.row_model.spline, self.row_model.coefficients
        increments = spline.slopes * np.diff(spline.knots, axis=0)
        magnitude = abs(self.intercept) + np.abs(increments).sum() + np.abs(coefficients).sum()
        sum_error = _SUM_ERROR_ULPS * float(np.finfo(np.float32).eps) * magnitude
        feature_error = min(self.row_model.compute_float32_error(), np.ptp(self.limits))
        return float(self.unit * (feature_error + sum_error))

    def predict(self, feature_matrix: Array, point_prediction: Array) -> Array:
        """Return shape (rows, 1)."""
        row_features = compute_row_features(feature_matrix, point_prediction)
        if isinstance(row_features, np.ndarray):
            values = np.empty_like(point_prediction)
            for block in iter_blocks(len(values), self.row_model.spline_term_count):
                values[block] = self.row_model.predict(row_features[block]).round(_TIE_DECIMALS)
        else:
            values = self.row_model.predict(row_features)
        xp, limits = get_namespace(values), make_constant(self.limits, values)
        return self.unit * xp.minimum(xp.maximum(values + self.intercept, limits[0]), limits[1])


class ScaleModel(msgspec.Struct, frozen=True):
    """Models a cell's log scale as a sum of terms for its row, its prediction and its index."""

    row_model: AdditiveRbfModel = msgspec.field(name="state")
    # One spline per result of `compute_cell_features`.
    cell_splines: tuple[LinearSpline, ...] = msgspec.field(name="own")
    # Added where the prediction is exactly zero, since such predictions are often exact.
    zero_offset: float = msgspec.field(name="at_zero")
    cell_offsets: FloatArray = msgspec.field(name="levels")  # (cells,)
    log_limits: FloatArray = msgspec.field(name="limits")  # the range of the fitted log scales
    features: tuple[Feature, ...] = ()
    # If set, the scale is that of the residuals minus their predicted location.
    location_model: LocationModel | msgspec.UnsetType = msgspec.field(
        name="location", default=msgspec.UNSET
    )

    def predict(
        self, inputs: Mapping[str, Array], point_prediction: Array, grid: Grid
    ) -> tuple[Array, Array | None]:
        """Return positive scales and locations, shaped like the transformed prediction."""
        feature_matrix = compute_feature_matrix(self.features, inputs, point_prediction)
        scales = self.predict_from_features(feature_matrix, point_prediction, grid)
        if not self.location_model:
            return scales, None
        return scales, self.location_model.predict(feature_matrix, point_prediction)

    def compute_float32_error(self) -> float:
        """Bound the scale's relative error from features in float32, such as epoch seconds."""
        cell_error = sum(spline.compute_float32_error().max() for spline in self.cell_splines)
        log_error = self.row_model.compute_float32_error() + cell_error
        return float(np.expm1(min(log_error, np.ptp(self.log_limits))))

    def predict_from_features(
        self, feature_matrix: Array, point_prediction: Array, grid: Grid
    ) -> Array:
        if not isinstance(point_prediction, np.ndarray):
            xp = get_namespace(point_prediction)
            return xp.exp(self._predict_log_scales(feature_matrix, point_prediction, grid))
        if self.log_limits[0] == self.log_limits[1]:  # the fit lost to a constant scale
            return np.full_like(point_prediction, np.exp(self.log_limits.round(_TIE_DECIMALS))[0])
        log_scales = np.empty_like(point_prediction)
        values_per_row = (
            feature_matrix.shape[1] + self.row_model.spline_term_count + 8 * grid.cell_count
        )
        for block in iter_blocks(len(point_prediction), values_per_row):
            log_scales[block] = self._predict_log_scales(
                feature_matrix[block], point_prediction[block], grid
            ).round(_TIE_DECIMALS)
        return np.exp(log_scales, out=log_scales)

    def _predict_log_scales(
        self, feature_matrix: Array, point_prediction: Array, grid: Grid
    ) -> Array:
        xp = get_namespace(point_prediction)
        row_term = self.row_model.predict(compute_row_features(feature_matrix, point_prediction))
        log_scales = row_term + make_constant(self.cell_offsets, point_prediction)
        log_scales = xp.where(point_prediction == 0, log_scales + self.zero_offset, log_scales)
        cell_features = compute_cell_features(point_prediction, grid)
        for spline, values in zip(self.cell_splines, cell_features, strict=True):
            log_scales = log_scales + spline.evaluate(spline.normalize(values))
        limits = make_constant(self.log_limits, point_prediction)
        return xp.minimum(xp.maximum(log_scales, limits[0]), limits[1])


def compute_row_features(feature_matrix: Array, point_prediction: Array) -> Array:
    """Append each row's mean prediction to its features."""
    means = summarize_cells(point_prediction, "mean")[:, None]
    return get_namespace(point_prediction).concat([feature_matrix, means], axis=1)


def compute_cell_features(point_prediction: Array, grid: Grid) -> list[Array]:
    """Return each cell's prediction and, for an array output, its gradient magnitude.

    A displaced peak has its largest error where the gradient is largest.
    """
    xp, shape, gradients = get_namespace(point_prediction), grid.shape, []
    for axis, length in enumerate(shape):
        if length <= 1:
            continue
        values = xp.reshape(
            grid.from_cells(point_prediction), (-1, length, math.prod(shape[axis + 1 :]))
        )
        differences = values[:, 1:, :] - values[:, :-1, :]
        if grid.unmasked_indices is not None:
            differences = xp.where(xp.isnan(differences), xp.zeros_like(differences), differences)
        differences = xp.abs(differences)
        backward = xp.concat([differences[:, :1, :], differences], axis=1)
        forward = xp.concat([differences, differences[:, -1:, :]], axis=1)
        gradients.append(grid.to_cells(backward + forward))
    if not gradients:
        return [point_prediction]
    return [point_prediction, sum(gradients[1:], gradients[0])]
