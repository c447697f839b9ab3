"""An anytime-valid test and lower confidence bound for the mean of independent values in [0, 1].

If the true mean is at most `null_mean`, the product of 1 - f + f * value / null_mean is a
supermartingale for each betting fraction f, and so is its average over f. By Ville's inequality,
that e-process ever reaches 1 / alpha with probability at most alpha (arXiv 2010.09686).

In all functions, `counts` holds the frequency of each of `values`, and may be fractional.
"""

import math

import numpy as np
import scipy

from pytest_conformal.arrays import FloatArray

BETTING_FRACTION_COUNT = 32
# A uniform distribution on (0, 1).
_BETTING_FRACTIONS = (np.arange(BETTING_FRACTION_COUNT) + 0.5) / BETTING_FRACTION_COUNT
_MIN_NULL_MEAN = 1e-9


def compute_returns(values: FloatArray, null_mean: float) -> FloatArray:
    """Return the e-process's factors minus 1, with a last axis of betting fractions."""
    return np.multiply.outer(values / max(null_mean, _MIN_NULL_MEAN) - 1, _BETTING_FRACTIONS)


def compute_log_e_value(values: FloatArray, counts: FloatArray, null_mean: float) -> float:
    """Return the logarithm of the e-value against a true mean of at most `null_mean`."""
    log_products = counts @ np.log1p(compute_returns(values, null_mean))
    return float(np.logaddexp.reduce(log_products)) - math.log(len(log_products))


def compute_anytime_p_value(values: FloatArray, counts: FloatArray, null_mean: float) -> float:
    """Return a p-value that is valid at any stopping time."""
    return math.exp(-max(0.0, compute_log_e_value(values, counts, null_mean)))


def compute_anytime_bound(values: FloatArray, counts: FloatArray, alpha: float) -> float:
    """Return a lower bound that holds for all sample sizes at once with probability 1 - `alpha`."""

    def compute_excess(null_mean: float) -> float:
        return compute_log_e_value(values, counts, null_mean) + math.log(alpha)

    if compute_excess(0.0) <= 0:
        return 0.0
    return float(scipy.optimize.brentq(compute_excess, 0.0, 1.0, xtol=1e-10))
