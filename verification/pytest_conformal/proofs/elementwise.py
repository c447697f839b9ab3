"""Enclose elementwise functions between two parallel lines, with one rule for all of them."""

from collections.abc import Callable
from copy import replace
from dataclasses import dataclass

import numpy as np
from scipy.special import erf

from pytest_conformal.arrays import FloatArray
from pytest_conformal.proofs.forms import (
    FLOAT64_MARGIN,
    UNDERFLOW_THRESHOLD,
    UNIT_ROUNDOFF,
    AffineForm,
    round_outward,
)

# Runtimes approximate transcendental functions. This is several times ONNX Runtime's worst error.
APPROXIMATION_ERROR = 16 * UNIT_ROUNDOFF
_SEGMENT_COUNT = 4

type ArrayFunction = Callable[[FloatArray], FloatArray]


@dataclass(frozen=True)
class ElementwiseRule:
    """Between `knots`, `function` is smooth and monotone, and `curvature` has no local maximum."""

    function: ArrayFunction
    curvature: ArrayFunction | float = 0.0  # an upper bound on |f''|
    knots: tuple[float, ...] = ()
    # A runtime's error is at most APPROXIMATION_ERROR * (|f| + error_scale). None if it is exact.
    error_scale: ArrayFunction | float | None = 1.0
    min_value: float = -np.inf  # no runtime returns less

    def __call__(self, x: AffineForm) -> AffineForm:
        width = x.upper - x.lower
        interior = [x.lower + width * (i / _SEGMENT_COUNT) for i in range(1, _SEGMENT_COUNT)]
        knots = [np.clip(knot, x.lower, x.upper) for knot in self.knots]
        points = np.stack([x.lower, x.upper, *interior, *knots])
        values = self.function(points)
        lower, upper = values.min(axis=0), values.max(axis=0)

        # The residual from the chord is exact at the points. The curvature bounds it between them.
        slope = (values[1] - values[0]) / np.where(width > 0, width, 1)
        residuals = values - slope * points
        min_residual, max_residual = residuals.min(axis=0), residuals.max(axis=0)
        curvature = _compute_maximum(self.curvature, points)
        error = (max_residual - min_residual) / 2 + curvature * (width / _SEGMENT_COUNT) ** 2 / 8
        chord_mask = error < (upper - lower) / 2  # elsewhere a constant is tighter than the chord
        slope = np.where(chord_mask, slope, 0)
        offset = np.where(chord_mask, max_residual + min_residual, upper + lower) / 2
        error = np.where(chord_mask, error, (upper - lower) / 2)

        magnitude = np.maximum(-lower, upper)
        error += FLOAT64_MARGIN * (magnitude + np.abs(slope) * x.magnitude)
        if self.error_scale is not None:
            scale = _compute_maximum(self.error_scale, points[:2])
            error += APPROXIMATION_ERROR * (magnitude + scale) + UNDERFLOW_THRESHOLD
            lower, upper = round_outward(
                np.maximum(lower - APPROXIMATION_ERROR * (np.abs(lower) + scale), self.min_value),
                upper + APPROXIMATION_ERROR * (np.abs(upper) + scale),
            )
        return x.apply_affine(slope, offset, error).with_bounds(lower, upper)


def _compute_maximum(function: ArrayFunction | float, points: FloatArray) -> FloatArray | float:
    return function(points).max(axis=0) if callable(function) else function


def _compute_sigmoid(x: FloatArray) -> FloatArray:
    return np.asarray(1 / (1 + np.exp(-x)))


RELU = ElementwiseRule(lambda x: np.maximum(x, 0), knots=(0,), error_scale=None)
ABS = ElementwiseRule(np.abs, knots=(0,), error_scale=None)
SIGMOID = ElementwiseRule(_compute_sigmoid, 0.097)
TANH = ElementwiseRule(np.tanh, 0.77)
ERF = ElementwiseRule(erf, 0.968)
SOFTPLUS = ElementwiseRule(lambda x: np.logaddexp(x, 0), 0.25, min_value=0)
EXP = ElementwiseRule(np.exp, np.exp, error_scale=UNDERFLOW_THRESHOLD, min_value=0)
LOG = ElementwiseRule(np.log, lambda x: x**-2.0)
SILU = ElementwiseRule(lambda x: x * _compute_sigmoid(x), 0.5, (-1.2784645427610738,), np.abs)
GELU = ElementwiseRule(lambda x: x * (1 + erf(x / 2**0.5)) / 2, 0.8, (-0.7517915246935645,), np.abs)
TANH_GELU = replace(
    GELU,
    function=lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x))) / 2,
    knots=(-0.7524614220710163,),
)
SIGNED_EXP = ElementwiseRule(
    lambda x: np.sign(x) * np.expm1(np.abs(x)), lambda x: np.exp(np.abs(x)), (0,)
)


def build_leaky_relu(alpha: float) -> ElementwiseRule:
    return ElementwiseRule(lambda x: np.where(x < 0, alpha * x, x), knots=(0,), error_scale=0.0)


def build_elu(alpha: float) -> ElementwiseRule:
    return ElementwiseRule(
        lambda x: np.where(x < 0, alpha * np.expm1(x), x), abs(alpha), (0,), abs(alpha)
    )


def build_power(p: float) -> ElementwiseRule:
    return ElementwiseRule(
        lambda x: x**p, lambda x: abs(p * (p - 1)) * np.abs(x) ** (p - 2), (0,), 0.0
    )
