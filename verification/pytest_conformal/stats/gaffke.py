"""Gaffke's test and lower confidence bound for the mean of independent values in [0, 1].

The statistic is the weighted mean of the n values and an additional 0, with weights that are
uniform on the simplex. Its CDF at a null mean is a valid p-value for any distribution of the values
(arXiv 2607.08415). For values in {0, 1} the bound is Clopper-Pearson's.

In all functions, `counts` holds the frequency of each of `values`, and may be fractional.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import scipy

from pytest_conformal.arrays import FloatArray

# These limits affect only speed and tightness: every approximation increases the p-value.
_MAX_EXACT_SIZE = 300
_MAX_DISTINCT_VALUES = 2_048
_QUADRATURE_NODE_COUNT = 64
_QUADRATURE_STEP = 0.4  # in units of the integrand's width at the saddle point


def compute_gaffke_p_value(values: FloatArray, counts: FloatArray, null_mean: float) -> float:
    """Return the p-value of the null hypothesis that the true mean is at most `null_mean`."""
    return _build_cdf(values, counts)(null_mean)


def compute_gaffke_bound(values: FloatArray, counts: FloatArray, alpha: float) -> float:
    """Return the one-sided lower confidence bound at level 1 - `alpha`, for `alpha` below 1/e."""
    size = counts.sum() + 1
    mean = float(values @ counts / size)
    if mean == 0:
        return 0.0
    # By Cantelli's inequality, the quantile is within this distance of the statistic's mean.
    variance = ((values - mean) ** 2 @ counts + mean**2) / size / (size + 1)
    lower = max(0.0, mean - math.sqrt(variance / alpha))
    compute_cdf = _build_cdf(values, counts)
    if compute_cdf(mean) <= alpha:
        return mean
    if compute_cdf(lower) >= alpha:  # possible only if the values were rounded down
        lower = 0.0
    return float(scipy.optimize.brentq(lambda x: compute_cdf(x) - alpha, lower, mean, xtol=1e-10))


def _build_cdf(values: FloatArray, counts: FloatArray) -> Callable[[float], float]:
    """Return the statistic's CDF, or a tight upper bound on it if the sample is large."""
    values, counts = np.append(values[counts > 0], 0.0), np.append(counts[counts > 0], 1.0)
    if counts.sum() <= _MAX_EXACT_SIZE and not (counts % 1).any():
        return _build_spline_cdf(np.sort(np.repeat(values, counts.astype(int))))
    if len(values) > _MAX_DISTINCT_VALUES:
        counts = np.bincount((values * _MAX_DISTINCT_VALUES).astype(int), counts).astype(float)
        values, counts = np.flatnonzero(counts) / _MAX_DISTINCT_VALUES, counts[counts > 0]
    return partial(_compute_cdf_upper_bound, values, counts)


def _build_spline_cdf(knots: FloatArray) -> Callable[[float], float]:
    """The density is the B-spline on `knots` (Curry and Schoenberg). One evaluation is O(n^2)."""
    degree = len(knots) - 1
    padded_knots = np.concatenate([np.full(degree, -1.0), knots, np.full(degree + 1, 2.0)])
    coefficients = (np.arange(2 * degree + 1) >= degree).astype(float)
    spline = scipy.interpolate.BSpline.construct_fast(padded_knots, coefficients, degree)
    return lambda null_mean: float(spline(null_mean))


def _compute_cdf_upper_bound(values: FloatArray, counts: FloatArray, null_mean: float) -> float:
    """Invert the Laplace transform of sum(Gamma(counts) * (null_mean - values)) at 0.

    The trapezoidal rule only adds positive terms to the tail probability (Poisson summation), and
    a bound on the truncated part of the integral is added too.
    """
    if null_mean <= 0 or null_mean >= values.max():
        return float(null_mean >= values.max())
    slopes = 1 - values / null_mean  # the transform's first pole is at 1
    saddle = scipy.optimize.brentq(
        lambda point: counts @ (slopes / (1 - point * slopes)) - 1 / point, 1e-15, 1 - 1e-15
    )
    tilted_slopes = slopes / (1 - saddle * slopes)
    step = _QUADRATURE_STEP / math.sqrt(counts @ tilted_slopes**2 + saddle**-2)
    nodes = step * np.arange(_QUADRATURE_NODE_COUNT)
    tangents = np.outer(nodes, tilted_slopes)
    moduli = np.exp(-np.log1p(tangents**2) @ counts / 2)
    terms = (moduli * np.exp(1j * (np.arctan(tangents) @ counts)) / (saddle + 1j * nodes)).real
    # Beyond the last node, the modulus decays at least with this power.
    decay_exponent = counts @ (tangents[-1] ** 2 / (1 + tangents[-1] ** 2))
    integral = step * (terms.sum() - terms[0] / 2) + moduli[-1] / decay_exponent
    return min(1.0, math.exp(-counts @ np.log1p(-saddle * slopes)) * float(integral) / math.pi)
