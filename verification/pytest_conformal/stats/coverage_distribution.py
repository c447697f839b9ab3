"""The null distribution of the number of covered test rows.

For exchangeable rows without ties it is BetaBinomial(m, k, n + 1 - k), where n is the calibration
size, k the threshold's rank and m the test size (arXiv 2303.02770). Each bin has one distribution,
and the functions here describe the sum over independent bins.
Without a calibration, the distribution is binomial.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import scipy  # `scipy.stats` is slow to import, and loads lazily on first use
from scipy.special import softmax

from pytest_conformal.arrays import FloatArray, IntArray

_EXPECTED_RANGE_TAIL = 0.05  # the expected range is the central 90%
_MAX_LATTICE_POINTS = 200_000
_SUPPORT_RADIUS_IN_STDS = 30


class CoverageDistribution(NamedTuple):
    calibration_size: int
    rank: int
    test_size: int

    @property
    def mean(self) -> float:
        """The expected coverage, as a fraction of the test rows."""
        return self.rank / (self.calibration_size + 1)

    def compute_cdf(self, covered_count: int) -> float:
        """Return P(count <= covered_count).

        Uses the hypergeometric identity: SciPy's beta-binomial tail is slow and inaccurate.
        """
        n, k, m = self
        if covered_count >= m:
            return 1.0
        return float(scipy.stats.hypergeom.sf(k - 1, n + m, n, k + covered_count))

    def compute_log_pmf(self, covered_counts: IntArray) -> FloatArray:
        n, k, m = self
        return np.asarray(scipy.stats.betabinom.logpmf(covered_counts, m, k, n + 1 - k))

    @property
    def overdispersion(self) -> float:
        """The variance divided by that of a binomial distribution with the same mean."""
        return (self.calibration_size + 1 + self.test_size) / (self.calibration_size + 2)

    def to_miss_distribution(self) -> CoverageDistribution:
        """Return the distribution of the number of uncovered test rows."""
        return self._replace(rank=self.calibration_size + 1 - self.rank)

    def deduplicate(self, calibration_factor: float, test_factor: float) -> CoverageDistribution:
        """Return the distribution for the distinct rows, given each table's duplication factor."""
        calibration_size = max(1, round(self.calibration_size / calibration_factor))
        rank = min(math.ceil(self.rank / calibration_factor), calibration_size)
        return CoverageDistribution(calibration_size, rank, math.ceil(self.test_size / test_factor))


class BinomialDistribution(NamedTuple):
    """For an interval whose true coverage is exactly `mean`."""

    mean: float
    test_size: int

    @property
    def overdispersion(self) -> float:
        return 1.0

    def compute_cdf(self, covered_count: int) -> float:
        return float(scipy.stats.binom.cdf(covered_count, self.test_size, self.mean))

    def compute_log_pmf(self, covered_counts: IntArray) -> FloatArray:
        return np.asarray(scipy.stats.binom.logpmf(covered_counts, self.test_size, self.mean))

    def to_miss_distribution(self) -> BinomialDistribution:
        return self._replace(mean=1 - self.mean)


type NullDistribution = CoverageDistribution | BinomialDistribution


def count_test_rows(distributions: Sequence[NullDistribution]) -> int:
    return sum(distribution.test_size for distribution in distributions)


def compute_count_range(
    distributions: Sequence[NullDistribution], lower_alpha: float, upper_alpha: float
) -> tuple[int, int]:
    """Return counts with P(sum < lower) <= lower_alpha and P(sum > upper) <= upper_alpha."""
    misses = tuple(distribution.to_miss_distribution() for distribution in distributions)
    return (
        _compute_critical_count(tuple(distributions), lower_alpha),
        count_test_rows(distributions) - _compute_critical_count(misses, upper_alpha),
    )


def compute_expected_range(distributions: Sequence[NullDistribution]) -> tuple[float, float]:
    """Return the central 90% interval of the test coverage."""
    test_size = count_test_rows(distributions)
    lower, upper = compute_count_range(distributions, _EXPECTED_RANGE_TAIL, _EXPECTED_RANGE_TAIL)
    return lower / test_size, upper / test_size


def compute_expected_shortfall(distributions: Sequence[NullDistribution], alpha: float) -> float:
    """Return the mean count in the lower tail of probability `alpha`."""
    counts, pmf = _convolve_distributions(distributions)
    return float(counts @ np.diff(np.minimum(np.cumsum(pmf), alpha), prepend=0) / alpha)


@lru_cache(maxsize=4096)
def _compute_critical_count(distributions: tuple[NullDistribution, ...], alpha: float) -> int:
    """Return the smallest count whose cumulative probability exceeds `alpha`."""
    if alpha <= 0 or any(distribution.mean <= 0 for distribution in distributions):
        return 0
    if len(distributions) > 1:
        counts, pmf = _convolve_distributions(distributions)
        return int(counts[np.argmax(np.cumsum(pmf) > alpha)])
    (distribution,) = distributions
    return bisect_left(
        range(distribution.test_size),
        True,
        key=lambda count: distribution.compute_cdf(count) > alpha,
    )


def _convolve_distributions(
    distributions: Sequence[NullDistribution],
) -> tuple[IntArray, FloatArray]:
    """Return the support of the sum and its probability mass function."""
    supports = [_truncate_support(distribution) for distribution in distributions]
    width = sum(upper - lower for lower, upper in supports)
    step = 1 + width // _MAX_LATTICE_POINTS
    point_count = width // step + 1
    fft_length = 1 << point_count.bit_length()
    spectrum = np.ones(fft_length // 2 + 1, dtype=complex)
    for distribution, (lower, upper) in zip(distributions, supports, strict=True):
        counts = np.arange(lower, upper + 1, step)
        pmf = softmax(distribution.compute_log_pmf(counts))
        spectrum *= np.fft.rfft(pmf, fft_length)
    # A coarse lattice can displace each term by one step, so shift the support down by that much.
    start = sum(lower for lower, _ in supports) - (step - 1) * len(distributions)
    support = np.maximum(start + step * np.arange(point_count), 0)
    return support, np.fft.irfft(spectrum)[:point_count]


def _truncate_support(distribution: NullDistribution) -> tuple[int, int]:
    """Return the range of counts outside which the probability is negligible."""
    m, mean = distribution.test_size, distribution.mean
    std = math.sqrt(m * mean * (1 - mean) * distribution.overdispersion)
    radius = _SUPPORT_RADIUS_IN_STDS * (std + 1)
    return max(0, math.floor(m * mean - radius)), min(m, math.ceil(m * mean + radius))
