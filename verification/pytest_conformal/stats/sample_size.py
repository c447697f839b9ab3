"""Power analysis: required numbers of rows or groups, and the coverage that a size can demonstrate.

To demonstrate a coverage is to have the 95% lower confidence bound reach it. Every size is for
a statistical power of `POWER`.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache

import numpy as np
import scipy
from scipy.special import betainc, betaln, ndtr, ndtri, softmax

from pytest_conformal.arrays import FloatArray
from pytest_conformal.stats.acceptance import (
    POWER,
    compute_detectable_coverage,
    compute_exact_region,
)
from pytest_conformal.stats.coverage_counts import (
    LOWER_BOUND_ALPHA,
    compute_clopper_pearson_bound,
    get_p_value_function,
)
from pytest_conformal.stats.coverage_distribution import CoverageDistribution
from pytest_conformal.stats.rank import (
    compute_conformal_rank,
    compute_default_required_coverage,
    compute_min_calibration_size,
)

MAX_SAMPLE_SIZE = 10**8  # rows or groups
ASSUMED_CORRELATION = 0.5  # of the errors within a group, if no estimate is available
# Lowering the required coverage costs no labels, so it can have more power than a planned size.
_DEMONSTRABLE_COVERAGE_POWER = 0.975
_MAX_MODELLED_GROUP_SIZE = 30  # larger groups are modelled at this size, which is conservative
# Of the distance to the required coverage, since a table's groups may vary more than modelled.
_SINGLE_TABLE_MARGIN = 0.1
_GROUP_COUNT_MARGIN = 1.25  # the test on groups estimates their variance from the same groups


@dataclass(frozen=True)
class SampleSize:
    """A number of independent rows or, with `group_size`, of groups with correlated misses."""

    count: int
    group_size: int | None = None
    miss_correlation: float = 0.0

    @classmethod
    def from_counts(
        cls,
        row_count: int,
        group_count: int | None,
        confidence: Fraction,
        correlation: float = ASSUMED_CORRELATION,
    ) -> SampleSize:
        """Model groups as having normal errors with this intraclass `correlation`."""
        if not group_count:
            return cls(row_count)
        offsets = math.sqrt(correlation) * ndtri((np.arange(2_000) + 0.5) / 2_000)
        threshold, std = ndtri((1 + float(confidence)) / 2), math.sqrt(1 - correlation)
        coverages = ndtr((threshold - offsets) / std) - ndtr((-threshold - offsets) / std)
        miss_correlation = coverages.var() / float(confidence * (1 - confidence))
        return cls(group_count, max(1, round(row_count / group_count)), float(miss_correlation))

    @property
    def unit(self) -> str:
        """The unit of `count` in messages and result keys."""
        return "runs" if self.group_size else "rows"

    @property
    def variance_ratio(self) -> float:
        """The variance of one group's coverage, divided by that of one row's."""
        group_size = self.group_size or 1
        return (1 + (group_size - 1) * self.miss_correlation) / group_size

    @property
    def effective_size(self) -> int:
        """The equivalent number of independent rows."""
        return max(1, round(self.count / self.variance_ratio))

    def with_count(self, count: int) -> SampleSize:
        return replace(self, count=count)


def find_min_size(is_sufficient: Callable[[int], bool], start: int = 1) -> int | None:
    """Find the smallest sufficient size by exponential search. None above `MAX_SAMPLE_SIZE`."""
    lower = upper = start
    while not is_sufficient(upper):
        if upper >= MAX_SAMPLE_SIZE:
            return None
        lower, upper = upper, min(2 * upper, MAX_SAMPLE_SIZE)
    return lower + bisect_left(range(lower, upper), True, key=is_sufficient)


def compute_demonstrable_coverage(
    confidence: Fraction, calibration: SampleSize, test: SampleSize, case_count: int = 1
) -> float:
    """Return the highest coverage, in steps of 0.01, that all cases of a valid spec demonstrate.

    The result is at most the default required coverage, and 0 if the sizes are too small for any.
    """

    max_failure_rate = (1 - _DEMONSTRABLE_COVERAGE_POWER) / case_count

    def is_too_high(percent: int) -> bool:
        return not _has_power(percent / 100, confidence, calibration, test, max_failure_rate)

    default_coverage = compute_default_required_coverage(confidence)
    if _has_power(default_coverage, confidence, calibration, test, max_failure_rate):
        return default_coverage
    return bisect_left(range(1, math.ceil(100 * default_coverage)), True, key=is_too_high) / 100


@lru_cache(maxsize=256)
def compute_size_to_demonstrate(
    required_coverage: float,
    confidence: Fraction,
    template: SampleSize,
    calibration: SampleSize | None = None,
    case_count: int = 1,
    is_sequential: bool = False,
) -> int | None:
    """Return the test size at which a valid spec demonstrates `required_coverage`.

    `template` gives the group structure. If `calibration` is None, both tables have the same size.
    """

    def is_sufficient(count: int) -> bool:
        test = template.with_count(count)
        max_failure_rate = (1 - POWER) / case_count
        return _has_power(
            required_coverage,
            confidence,
            calibration or test,
            test,
            max_failure_rate,
            is_sequential,
        )

    start = 1 if template.group_size or calibration else compute_min_calibration_size(confidence)
    return find_min_size(is_sufficient, start)


def compute_single_table_size(
    required_coverage: float, confidence: Fraction, min_size: SampleSize, alpha: float
) -> int | None:
    """Return the size from `min_size` on at which a table demonstrates it on its own rows."""
    margin = _SINGLE_TABLE_MARGIN * (float(confidence) - required_coverage)

    def is_sufficient(count: int) -> bool:
        size = min_size.with_count(count)
        return (
            compute_critical_coverage(required_coverage, size, alpha=alpha) + margin <= confidence
        )

    start = max(min_size.count, compute_min_calibration_size(confidence))
    max_count = find_min_size(is_sufficient, start)
    if min_size.group_size or not max_count:
        return max_count
    for count in range(start, max_count):  # the exact bound is not monotonic in the row count
        rank = compute_conformal_rank(count, confidence)
        if compute_clopper_pearson_bound(rank, count, alpha) >= required_coverage:
            return count
    return max_count


def find_common_size(solvers: Sequence[Callable[[int], int | None]], start: int) -> int | None:
    """Return the first size from `start` on that every solver accepts, or None if none has one.

    A solver returns its first sufficient size from a given one on. A larger size may not suffice.
    """
    size = max(filter(None, (solve(start) for solve in solvers)), default=None)
    return find_common_size(solvers, size) if size and size > start else size


def compute_size_to_detect(
    coverage: float,
    confidence: Fraction,
    alpha: float,
    template: SampleSize,
    calibration: SampleSize | None,
) -> int | None:
    """Return the test size that rejects a true `coverage`. For groups it is approximate."""

    def is_sufficient(count: int) -> bool:
        test = template.with_count(count)
        if template.group_size:
            calibration_count = calibration.count if calibration else count
            if (
                min(count, calibration_count) < 64
                and math.comb(calibration_count + count, count) * alpha < 2
            ):
                return False  # too few permutations for a p-value below alpha
            # Lower coverage increases the variance between groups.
            miss_ratio = float((1 - Fraction(coverage)) / (1 - confidence))
            test = replace(
                template,
                count=int(count / _GROUP_COUNT_MARGIN),
                miss_correlation=min(template.miss_correlation * miss_ratio**0.5, 1.0),
            )
        distribution = _build_distribution(confidence, calibration or test, test.effective_size)
        region = compute_exact_region([distribution], alpha, two_sided=True)
        return compute_detectable_coverage(region.lower, test.effective_size) >= coverage

    start = 1 if template.group_size else compute_min_calibration_size(confidence)
    return find_min_size(is_sufficient, start)


def _has_power(
    required_coverage: float,
    confidence: Fraction,
    calibration: SampleSize,
    test: SampleSize,
    max_failure_rate: float,
    is_sequential: bool = False,
) -> bool:
    """Test the power, including the variability of the true coverage between calibrations."""
    distribution = _build_distribution(confidence, calibration, test.count)
    if not (test.group_size or is_sequential):
        max_failing_count = _compute_max_failing_count(required_coverage, test.count)
        return distribution.compute_cdf(max_failing_count) <= max_failure_rate

    size = calibration.effective_size + 1
    mean = float(confidence) * (1 - 1 / size) if calibration.group_size else distribution.mean
    variance = mean * (1 - mean) * (1 + size / test.effective_size) / (size + 1)
    critical_coverage = compute_critical_coverage(required_coverage, test, is_sequential)
    return bool(compute_failure_rate(critical_coverage, mean, variance) <= max_failure_rate)


@lru_cache(maxsize=4096)
def compute_critical_coverage(
    required_coverage: float,
    test: SampleSize,
    is_sequential: bool = False,
    alpha: float = LOWER_BOUND_ALPHA,
) -> float:
    """Return the empirical coverage at which the lower bound reaches `required_coverage`.

    Per-group coverages have their expected beta-binomial frequencies. The result is infinite if
    full coverage is insufficient.
    """
    group_size = min(test.group_size or 1, _MAX_MODELLED_GROUP_SIZE)
    covered_counts = np.arange(group_size + 1)
    missed_counts = covered_counts[::-1]
    concentration = 1 / np.clip(test.miss_correlation, 1e-6, 1 - 1e-6) - 1
    compute_p_value = get_p_value_function(is_sequential)

    def compute_excess_p_value(coverage: float) -> float:
        a, b = coverage * concentration, (1 - coverage) * concentration
        log_pmf = betaln(covered_counts + a, missed_counts + b)
        frequencies = test.count * softmax(log_pmf - betaln(covered_counts + 1, missed_counts + 1))
        p_value = compute_p_value(covered_counts / group_size, frequencies, required_coverage)
        return math.log(max(p_value, 1e-300) / alpha)

    max_coverage = 1 - 1e-9
    if compute_excess_p_value(max_coverage) > 0:
        return math.inf
    coverage: float = scipy.optimize.brentq(
        compute_excess_p_value, max(required_coverage, 1e-9), max_coverage, xtol=1e-6
    )
    if group_size > 1:
        return coverage
    return (math.ceil(coverage * test.count) - 0.5) / test.count  # continuity correction


def compute_failure_rate(
    critical_coverage: float, mean: FloatArray | float, variance: FloatArray | float
) -> FloatArray:
    """Return P(coverage < `critical_coverage`) for a beta distribution with these moments."""
    mean = np.clip(mean, 1e-9, 1 - 1e-9)
    size = np.maximum(mean * (1 - mean) / np.maximum(variance, 1e-18) - 1, 1e-9)
    return np.asarray(betainc(mean * size, (1 - mean) * size, min(critical_coverage, 1)))


def _build_distribution(
    confidence: Fraction, calibration: SampleSize, test_size: int
) -> CoverageDistribution:
    calibration_size = calibration.effective_size
    if calibration.group_size:
        # The rank among pooled rows has no finite-sample correction for the next group.
        rank = max(1, round(calibration_size * confidence))
    else:
        rank = compute_conformal_rank(calibration_size, confidence)
    return CoverageDistribution(calibration_size, min(rank, calibration_size), test_size)


def _compute_max_failing_count(required_coverage: float, row_count: int) -> int:
    """Return the highest covered count whose lower bound is below `required_coverage`."""
    return int(scipy.stats.binom.isf(LOWER_BOUND_ALPHA, row_count, required_coverage))
