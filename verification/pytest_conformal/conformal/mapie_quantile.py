"""MAPIE's split-conformal threshold for precomputed scores.

MAPIE receives the float64 scores as labels, with a regressor that predicts zero, so the upper
bound of an interval is the threshold. This is bit-exact, and avoids MAPIE's consistency check,
whose tolerance of 1e-8 fails on float32 data and on large values.
"""

from typing import Any, Self

import numpy as np
from mapie.conformity_scores import AbsoluteConformityScore
from mapie.regression import SplitConformalRegressor
from sklearn.base import BaseEstimator, RegressorMixin

from pytest_conformal.arrays import FloatArray


class _ZeroRegressor(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    def fit(self, *_: object) -> Self:
        self.fitted_ = True
        return self

    def predict(self, inputs: FloatArray) -> FloatArray:
        return np.zeros(len(inputs))


class _PrecomputedScore(AbsoluteConformityScore):  # type: ignore[misc]
    """Preserves the sign, since a quantile score is negative inside the predicted range."""

    def get_conformity_scores(self, y: FloatArray, y_pred: FloatArray, **_: Any) -> FloatArray:
        return y


def compute_mapie_threshold(scores: FloatArray, quantile_level: float) -> float:
    """Return MAPIE's threshold, or infinity if its rank exceeds the number of scores."""
    if non_finite_count := np.count_nonzero(~np.isfinite(scores)):
        raise ValueError(
            f"scores has {non_finite_count} non-finite values, which MAPIE would silently drop; "
            "all scores must be finite."
        )
    regressor = SplitConformalRegressor(
        _ZeroRegressor().fit(),
        confidence_level=quantile_level,
        conformity_score=_PrecomputedScore(),
        prefit=True,
    )
    inputs = np.zeros((len(scores), 1))
    regressor.conformalize(inputs, scores)
    try:
        _, bounds = regressor.predict_interval(inputs[:1], allow_infinite_bounds=True)
    except ValueError as error:
        if "too low" not in str(error):
            raise
        return np.inf
    return float(bounds[0, 1, 0])
