"""Conformity scores. Each class maps labels to scores, and thresholds back to interval bounds."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import ClassVar, Literal

import numpy as np

from pytest_conformal.arrays import BoolArray, FloatArray
from pytest_conformal.conformal.backend import Array, get_namespace
from pytest_conformal.conformal.grid import Grid
from pytest_conformal.conformal.scale_model import ScaleModel

ScoreName = Literal["absolute", "normalized", "quantile", "learned"]
Component = Literal["prediction", "std", "lower", "upper"]
PredictionComponents = dict[Component, Array]  # what the model returns for one output
Tails = Literal["symmetric", "equal", "upper", "lower"]
# The lower and the upper threshold under `tails: equal`, and otherwise a single one.
type TailThresholds = Sequence[Array]

INFINITE_SCORE = 1e300  # of a nonzero error at a scale of zero; MAPIE drops real infinities
_SCALE_ARITHMETIC_ERROR = 1e-4  # relative, for the sums of a scale model in float32


@dataclass(frozen=True)
class Prediction:
    """Arrays of shape (rows, cells), in transformed units."""

    point_prediction: Array
    scale: Array | None = None
    quantiles: tuple[Array, Array] | None = None
    bin_indices: Array | None = None  # (rows,)
    # If rounding leaves the bin undecided, these (rows,) arrays hold every bin that it may be.
    candidate_bins: Sequence[Array] = ()
    location: Array | None = None  # the predicted residual, under `score: learned`

    @property
    def center(self) -> Array:
        """The value that the interval is built around."""
        if self.location is None:
            return self.point_prediction
        return self.point_prediction + self.location


class ConformityScore(ABC):
    """A label is inside the interval if its score is at most the threshold, in every tail."""

    name: ClassVar[ScoreName]
    required_components: ClassVar[tuple[Component, ...]] = ("prediction",)
    needs_scale_model: ClassVar[bool] = False
    has_constant_width: ClassVar[bool] = False
    has_nominal_interval: ClassVar[bool] = False  # whether the model states an interval itself
    scale_model: ScaleModel | None = None

    def __init__(self, tails: Tails = "symmetric") -> None:
        self.tails = tails

    @property
    def tail_count(self) -> int:
        """The number of thresholds of each cell."""
        return 2 if self.tails == "equal" else 1

    @property
    def is_one_sided(self) -> bool:
        return self.tails in ("upper", "lower")

    @abstractmethod
    def build_prediction(
        self, components: PredictionComponents, inputs: Mapping[str, Array], grid: Grid
    ) -> Prediction:
        """Combine `components`, which are in transformed units."""

    @abstractmethod
    def compute_scores(self, prediction: Prediction, labels: FloatArray) -> FloatArray:
        """Return an array of shape (rows, cells, tails)."""

    def compute_half_widths(self, prediction: Prediction, thresholds: TailThresholds) -> Array:
        """Return an array of shape (rows, cells). For one side, it is that bound's distance."""
        half_widths = self._compute_margin(prediction, _compute_mean_threshold(thresholds))
        xp = get_namespace(half_widths)
        if self.is_one_sided:
            half_widths = xp.abs(half_widths)
        elif prediction.quantiles:  # a negative threshold can make the interval empty
            half_widths = xp.clip(half_widths, 0.0, None)
        if not self.has_constant_width:
            return half_widths
        return xp.broadcast_to(half_widths, prediction.point_prediction.shape)

    def compute_bounds(
        self, prediction: Prediction, thresholds: TailThresholds, slack: Array | None = None
    ) -> tuple[Array, Array]:
        """Return the lower and upper bounds, each moved outward by `slack`."""
        lower, upper = self._compute_finite_bounds(prediction, thresholds, slack)
        # The infinite side is NaN wherever the finite side is.
        if self.tails == "upper":
            return upper - math.inf, upper
        return lower, lower + math.inf if self.tails == "lower" else upper

    def compute_interval_scores(
        self,
        prediction: Prediction,
        labels: FloatArray,
        thresholds: TailThresholds,
        miscoverage: float,
    ) -> FloatArray:
        """Return Winkler's interval score, or for one side the pinball loss over `miscoverage`."""
        lower, upper = self.compute_bounds(prediction, thresholds)
        excesses = np.maximum(lower - labels, labels - upper)
        penalties = excesses.clip(min=0) / miscoverage
        return np.asarray(
            penalties - excesses if self.is_one_sided else upper - lower + 2 * penalties
        )

    def compute_upper_side_mask(
        self, prediction: Prediction, labels: FloatArray, thresholds: TailThresholds
    ) -> BoolArray:
        """Mask the labels that are above the interval, if they are outside it."""
        if self.is_one_sided:
            return np.full(labels.shape, self.tails == "upper")
        if self.tail_count == 1 and not prediction.quantiles:
            return np.asarray(labels > prediction.point_prediction)
        lower, upper = self.compute_bounds(prediction, thresholds)
        return np.asarray(labels > (lower + upper) / 2)

    @abstractmethod
    def _compute_margin(self, prediction: Prediction, threshold: Array) -> Array:
        """Return the signed distance of a bound from the center, at `threshold`."""

    @abstractmethod
    def _compute_finite_bounds(
        self, prediction: Prediction, thresholds: TailThresholds, slack: Array | None
    ) -> tuple[Array, Array]:
        """A single threshold applies to both sides."""

    def _select_tails(self, lower_scores: FloatArray, upper_scores: FloatArray) -> FloatArray:
        """From each side's signed scores, return an array of shape (rows, cells, tails)."""
        if self.tails == "symmetric":
            return np.maximum(lower_scores, upper_scores)[..., None]
        if self.tails == "equal":
            return np.stack([lower_scores, upper_scores], axis=-1)
        return (upper_scores if self.tails == "upper" else lower_scores)[..., None]

    def compute_model_scale(self, prediction: Prediction) -> Array:
        """Return the model's own uncertainty estimate, or 0.0 if it gives none."""
        return 0.0

    def compute_nominal_threshold(self, tail_probability: float) -> float:
        """Return the threshold of the model's own interval, given its miss rate on one side."""
        raise NotImplementedError

    def compute_float32_error(self) -> float:
        """Bound the relative error of the scale in single precision, if the score computes it."""
        if not self.scale_model:
            return 0.0
        return _SCALE_ARITHMETIC_ERROR + self.scale_model.compute_float32_error()

    def compute_float32_location_error(self) -> float:
        """Bound the absolute error of the location in single precision."""
        model = self.scale_model and self.scale_model.location_model
        return model.compute_float32_error() if model else 0.0


class AbsoluteScore(ConformityScore):
    """|label - prediction|. Unless the tails are symmetric, each has the signed difference."""

    name: ClassVar[ScoreName] = "absolute"
    has_constant_width = True

    def build_prediction(
        self, components: PredictionComponents, inputs: Mapping[str, Array], grid: Grid
    ) -> Prediction:
        return Prediction(components["prediction"])

    def compute_scores(self, prediction: Prediction, labels: FloatArray) -> FloatArray:
        residuals: FloatArray = labels - prediction.center
        if self.tails == "symmetric":
            return np.abs(residuals, out=residuals)[..., None]
        return self._select_tails(0.0 - residuals, residuals)

    def _compute_finite_bounds(
        self, prediction: Prediction, thresholds: TailThresholds, slack: Array | None
    ) -> tuple[Array, Array]:
        margins = [_add_slack(self._compute_margin(prediction, tail), slack) for tail in thresholds]
        center = prediction.center
        return center - margins[0], center + margins[-1]

    def _compute_margin(self, prediction: Prediction, threshold: Array) -> Array:
        return threshold


class _ScaledScore(AbsoluteScore):
    """|label - prediction| / scale."""

    has_constant_width = False

    def compute_scores(self, prediction: Prediction, labels: FloatArray) -> FloatArray:
        assert prediction.scale is not None
        scores = super().compute_scores(prediction, labels)
        np.divide(scores, prediction.scale[..., None], out=scores, where=scores != 0)
        return np.clip(scores, -INFINITE_SCORE, INFINITE_SCORE, out=scores)

    def _compute_margin(self, prediction: Prediction, threshold: Array) -> Array:
        return threshold * prediction.scale


class NormalizedScore(_ScaledScore):
    """The scale is the standard deviation that the model returns."""

    name = "normalized"
    required_components = ("prediction", "std")
    has_nominal_interval = True

    def compute_nominal_threshold(self, tail_probability: float) -> float:
        return -NormalDist().inv_cdf(tail_probability)

    def build_prediction(
        self, components: PredictionComponents, inputs: Mapping[str, Array], grid: Grid
    ) -> Prediction:
        return Prediction(components["prediction"], components["std"])

    def compute_model_scale(self, prediction: Prediction) -> Array:
        return prediction.scale


class LearnedScore(_ScaledScore):
    """The scale comes from a model that is fitted on a part of the calibration table."""

    name = "learned"
    needs_scale_model = True

    def __init__(self, tails: Tails = "symmetric", scale_model: ScaleModel | None = None) -> None:
        super().__init__(tails)
        self.scale_model = scale_model

    def build_prediction(
        self, components: PredictionComponents, inputs: Mapping[str, Array], grid: Grid
    ) -> Prediction:
        """Until `scale_model` is fitted, the scale is 1 and the scores are absolute errors."""
        center = components["prediction"]
        if not self.scale_model:
            return Prediction(center, np.broadcast_to(1.0, center.shape))
        scale, location = self.scale_model.predict(inputs, center, grid)
        return Prediction(center, scale, location=location)


class QuantileScore(ConformityScore):
    """max(lower - label, label - upper), as in conformalized quantile regression."""

    name = "quantile"
    required_components = ("lower", "upper")
    has_nominal_interval = True

    def compute_nominal_threshold(self, tail_probability: float) -> float:
        return 0.0

    def build_prediction(
        self, components: PredictionComponents, inputs: Mapping[str, Array], grid: Grid
    ) -> Prediction:
        lower, upper = components["lower"], components["upper"]
        center = components["prediction"] if "prediction" in components else (lower + upper) / 2
        xp = get_namespace(lower)
        sorted_quantiles = xp.minimum(lower, upper), xp.maximum(lower, upper)  # they may cross
        return Prediction(center, quantiles=sorted_quantiles)

    def compute_scores(self, prediction: Prediction, labels: FloatArray) -> FloatArray:
        lower, upper = self._get_quantiles(prediction)
        return self._select_tails(lower - labels, labels - upper)

    def _compute_margin(self, prediction: Prediction, threshold: Array) -> Array:
        lower, upper = self._get_quantiles(prediction)
        return (upper - lower) / 2 + threshold

    def _compute_finite_bounds(
        self, prediction: Prediction, thresholds: TailThresholds, slack: Array | None
    ) -> tuple[Array, Array]:
        lower, upper = self._get_quantiles(prediction)
        margins = [_add_slack(tail, slack) for tail in thresholds]
        bounds = lower - margins[0], upper + margins[-1]
        if self.is_one_sided or all(
            isinstance(tail, np.ndarray) and tail.min(initial=0) >= 0 for tail in thresholds
        ):
            return bounds
        # A negative threshold can make the interval empty; it then collapses to its midpoint.
        xp, midpoint = get_namespace(lower), (lower + upper) / 2
        if self.tail_count > 1:
            midpoint = midpoint + (thresholds[1] - thresholds[0]) / 2
        low, high = (midpoint,) * 2 if slack is None else (midpoint - slack, midpoint + slack)
        return xp.minimum(bounds[0], low), xp.maximum(bounds[1], high)

    def compute_model_scale(self, prediction: Prediction) -> Array:
        return self.compute_half_widths(prediction, [0.0])

    def _get_quantiles(self, prediction: Prediction) -> tuple[Array, Array]:
        assert prediction.quantiles
        return prediction.quantiles


CONFORMITY_SCORES: dict[ScoreName, ConformityScore] = {
    score.name: score
    for score in (AbsoluteScore(), NormalizedScore(), QuantileScore(), LearnedScore())
}


def get_score(
    name: ScoreName, scale_model: ScaleModel | None = None, tails: Tails = "symmetric"
) -> ConformityScore:
    score = CONFORMITY_SCORES[name]
    return LearnedScore(tails, scale_model) if score.needs_scale_model else type(score)(tails)


def _compute_mean_threshold(thresholds: TailThresholds) -> Array:
    return thresholds[0] if len(thresholds) == 1 else (thresholds[0] + thresholds[1]) / 2


def _add_slack(margin: Array, slack: Array | None) -> Array:
    return margin if slack is None else margin + slack
