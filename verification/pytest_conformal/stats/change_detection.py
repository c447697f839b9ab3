"""An anytime-valid test of whether coverage has fallen below a required level, from any index on.

One e-process starts at each observation. Their weighted sum is a supermartingale, because the
weights sum to 1. Unlike a single e-process, it is not delayed by a long period of good coverage.
"""

import math

import numpy as np

from pytest_conformal.arrays import FloatArray
from pytest_conformal.stats.e_process import BETTING_FRACTION_COUNT, compute_returns

# The probability of ever raising an alarm, if the coverage stays exactly at the required level.
ALARM_ALPHA = 0.05
_MEDIAN_START_INDEX = 10_000  # the e-processes that start before it have half of the weight
_WINDOW_SIZE = 16  # a product of this many factors, each from 1/64 to 1e9, cannot overflow
_BLOCK_SIZE = 256 * _WINDOW_SIZE


def compute_log_e_values(coverages: FloatArray, required_coverage: float) -> FloatArray:
    """Return the evidence after each of `coverages`, which are independent values in [0, 1].

    For each betting fraction, this solves sum = (sum + weight) * factor in closed form. Logarithms
    are slow, so they only carry the sums from one window of observations to the next.
    """
    padded = np.pad(coverages, (0, -len(coverages) % _WINDOW_SIZE))
    log_e_values, log_sums = np.empty(len(padded)), np.full((1, BETTING_FRACTION_COUNT), -np.inf)
    for start in range(0, len(padded), _BLOCK_SIZE):
        # The axes are the index within a window, the window, and the betting fraction.
        window_starts = np.arange(start, min(start + _BLOCK_SIZE, len(padded)), _WINDOW_SIZE)
        indices = np.arange(_WINDOW_SIZE)[:, None] + window_starts
        factors = 1 + compute_returns(1 - padded[indices], 1 - required_coverage)
        unstarted_weights = _MEDIAN_START_INDEX / (_MEDIAN_START_INDEX + indices + 1)
        weights = (unstarted_weights / (_MEDIAN_START_INDEX + indices))[..., None]
        products, new_sums = _accumulate_windows(factors, weights)

        log_products = np.cumsum(np.log(products[-1]), axis=0)
        log_terms = np.vstack([log_sums[-1], np.log(new_sums[-1]) - log_products])
        log_sums = np.logaddexp.accumulate(log_terms, axis=0)
        log_sums[1:] += log_products
        shifts = log_sums[:-1].max(axis=1).clip(min=0)
        old_totals = np.einsum("iwf,wf->iw", products, np.exp(log_sums[:-1] - shifts[:, None]))
        new_means = new_sums.mean(axis=2) + unstarted_weights
        means = old_totals / BETTING_FRACTION_COUNT + new_means * np.exp(-shifts)
        log_e_values[indices] = shifts + np.log(means)
    return log_e_values[: len(coverages)]


def _accumulate_windows(factors: FloatArray, weights: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the products of `factors`, and the sums of the e-processes that start in a window."""
    products, sums = factors.copy(), weights * factors
    for index in range(1, len(factors)):
        products[index] *= products[index - 1]
        sums[index] += sums[index - 1] * factors[index]
    return products, sums


def compute_log_threshold(target_count: int) -> float:
    """Return the evidence that raises an alarm, with a Bonferroni correction over the targets."""
    return math.log(target_count / ALARM_ALPHA)


def find_first_alarm(log_e_values: FloatArray, target_count: int = 1) -> int | None:
    alarm_indices = np.flatnonzero(log_e_values >= compute_log_threshold(target_count))
    return int(alarm_indices[0]) if len(alarm_indices) else None
