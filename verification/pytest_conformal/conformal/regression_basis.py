"""The spline and radial basis functions that `score: learned` fits its models on."""

import copy
from dataclasses import dataclass

import numpy as np
import scipy

from pytest_conformal.arrays import FloatArray, IntArray
from pytest_conformal.conformal.scale_model import AdditiveRbfModel, LinearSpline

_MAX_COLUMN_COUNT = 32
_MAX_CENTER_COUNT = 200
_ROW_SEGMENT_COUNT = 4
_MIN_SEGMENT_WIDTH = 1e-3
_PREDICTION_WEIGHT = 2  # of the mean prediction in the RBF distance, relative to one input
_KERNEL_JITTER = 1e-4  # prevents large cancelling coefficients at nearly equal centers


@dataclass(frozen=True)
class SplineBasis:
    """Splines with knots at quantiles. A column has one term per segment and one for their sum."""

    spline: LinearSpline  # its slopes are placeholders
    mixing_matrix: FloatArray  # (segments, segments + 1)
    segment_widths: FloatArray

    @classmethod
    def from_values(
        cls, values: FloatArray, origin: FloatArray, scale: FloatArray, segment_count: int
    ) -> SplineBasis:
        unbounded_knots = np.array([-1e3, 1e3])[:, None, None]
        normalized = LinearSpline(origin, scale, unbounded_knots, unbounded_knots).normalize(values)
        knots = np.quantile(normalized, np.linspace(0, 1, segment_count + 1), axis=0, keepdims=True)
        widths = np.maximum(np.diff(knots, axis=0), _MIN_SEGMENT_WIDTH)
        terms = np.c_[np.eye(segment_count), np.full(segment_count, 0.5)]
        mixing_matrix = terms / np.sqrt(segment_count)
        return cls(LinearSpline(origin, scale, knots, widths), mixing_matrix, widths)

    def build_design_matrix(self, normalized: FloatArray) -> FloatArray:
        ramps = np.moveaxis(self.spline.compute_ramps(normalized) / self.segment_widths, 0, -1)
        return np.reshape(ramps @ self.mixing_matrix, (len(normalized), -1))

    def build_spline(self, weights: FloatArray) -> LinearSpline:
        increments = self.mixing_matrix @ weights.reshape(-1, self.mixing_matrix.shape[1]).T
        return copy.replace(self.spline, slopes=increments[:, None, :] / self.segment_widths)


@dataclass(frozen=True)
class AdditiveRbfBasis:
    model: AdditiveRbfModel  # its slopes and coefficients are placeholders
    spline_basis: SplineBasis
    whitening: FloatArray  # makes a ridge penalty on the RBF terms a Gaussian process prior

    @classmethod
    def from_features(cls, features: FloatArray, targets: FloatArray) -> AdditiveRbfBasis:
        """Build the basis from shuffled rows: the first ones become the centers.

        The last column is the mean prediction. `targets` selects columns if there are too many.
        """
        usable_mask = np.isfinite(features).any(axis=0)
        features = np.where(usable_mask, np.where(np.isinf(features), np.nan, features), 0)
        column_indices = _select_columns(features, targets)
        features = features[:, column_indices]
        lower, median, upper = np.nanquantile(features, [0.16, 0.5, 0.84], axis=0)
        max_deviation = np.nanmax(np.abs(features - median), axis=0)
        scale = np.where(upper > lower, upper - lower, max_deviation) / 2
        spline_basis = SplineBasis.from_values(
            features, median, np.where(scale > 0, scale, 1), _ROW_SEGMENT_COUNT
        )
        normalized = spline_basis.spline.normalize(features)
        rbf_scales = np.r_[np.ones(len(column_indices) - 1), _PREDICTION_WEIGHT]
        rbf_scales /= np.sqrt((normalized * rbf_scales).var(axis=0).sum()) or 1
        # Rounding reduces the record's size, and keeps exact input rows out of it.
        centers = np.unique((normalized[:_MAX_CENTER_COUNT] * rbf_scales).round(3), axis=0)
        model = AdditiveRbfModel(
            column_indices, spline_basis.spline, rbf_scales, centers, np.zeros(len(centers))
        )
        identity = np.eye(len(centers))
        kernel = model.compute_rbf_basis(centers / rbf_scales) + _KERNEL_JITTER * identity
        cholesky_factor = np.linalg.cholesky(kernel)
        whitening = scipy.linalg.solve_triangular(cholesky_factor, identity, lower=True).T
        return cls(model, spline_basis, whitening)

    def build_design_blocks(self, features: FloatArray) -> list[FloatArray]:
        normalized = self.model.normalize(features)
        return [
            self.spline_basis.build_design_matrix(normalized),
            self.model.compute_rbf_basis(normalized) @ self.whitening,
        ]

    def build_model(self, spline_weights: FloatArray, rbf_weights: FloatArray) -> AdditiveRbfModel:
        return copy.replace(
            self.model,
            spline=self.spline_basis.build_spline(spline_weights),
            coefficients=(self.whitening @ rbf_weights).round(5),
        )


def _select_columns(features: FloatArray, targets: FloatArray) -> IntArray:
    """Select the last column, and those whose signed or absolute rank best predicts `targets`."""
    row_count, column_count = features.shape
    if column_count <= _MAX_COLUMN_COUNT:
        return np.arange(column_count)
    ranks = scipy.stats.rankdata(np.nan_to_num(features[:, :-1]), axis=0) - (row_count + 1) / 2
    target_ranks = scipy.stats.rankdata(targets) - (row_count + 1) / 2
    relevance = np.maximum(np.abs(target_ranks @ ranks), 2 * np.abs(target_ranks @ np.abs(ranks)))
    best_indices = np.argsort(-relevance, kind="stable")[: _MAX_COLUMN_COUNT - 1]
    return np.append(best_indices, column_count - 1)
