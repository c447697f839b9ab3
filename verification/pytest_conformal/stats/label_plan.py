"""The cheapest table sizes at which all inconclusive lower bounds of a spec pass.

An inconclusive spec probably has a low threshold by sampling variability, and keeps it unless its
calibration table grows. So the power is conditional on the observed coverage.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from operator import attrgetter
from typing import Literal

import numpy as np

from pytest_conformal.arrays import FloatArray, IntArray
from pytest_conformal.stats.acceptance import POWER
from pytest_conformal.stats.coverage_counts import CoverageCounts
from pytest_conformal.stats.sample_size import (
    MAX_SAMPLE_SIZE,
    SampleSize,
    compute_critical_coverage,
    compute_failure_rate,
    compute_single_table_size,
    find_common_size,
)

# Sizes with two significant digits, about 7% apart.
_CANDIDATE_COUNTS = np.unique(
    [float(f"{x:.2g}") for x in np.geomspace(1, MAX_SAMPLE_SIZE, 273).round()]
)
_PRIOR_GROUP_COUNT = 3  # the weight, in groups, of a prior of full correlation
_MAX_CONSISTENT_Z_SCORE = 2

# Extending a split after a test invalidates a fixed-size bound, so that needs `sequential`.
type Action = Literal["keep", "replace", "extend"]


@dataclass(frozen=True)
class TableSize:
    """A table's accepted rows and groups, without duplicates."""

    row_count: int
    group_count: int | None = None
    efficiency: float = 1.0  # the effective fraction of rows that determine the threshold

    @property
    def independent_count(self) -> int:
        return self.group_count or self.row_count

    def count_labels(self, independent_count: float) -> int:
        """Return the row count of that many rows, or of groups of the current mean size."""
        return round(independent_count * self.row_count / self.independent_count)


@dataclass(frozen=True)
class ObservedTarget:
    counts: CoverageCounts
    confidence: Fraction
    required_coverage: float
    is_exchangeable: bool


@dataclass(frozen=True)
class ObservedSplit:
    size: TableSize
    targets: Mapping[Hashable, ObservedTarget]


@dataclass(frozen=True)
class TablePlan:
    action: Action
    size: TableSize  # after the action
    new_label_count: int


@dataclass(frozen=True)
class LabelPlan:
    calibration: TablePlan
    splits: dict[str, TablePlan]  # without splits for which no size is sufficient
    targets: frozenset[tuple[str, Hashable]]  # the (split, target key) pairs that will pass

    @property
    def new_label_count(self) -> int:
        return sum(table.new_label_count for table in (self.calibration, *self.splits.values()))


def compute_label_plan(calibration: TableSize, splits: Mapping[str, ObservedSplit]) -> LabelPlan:
    """Minimize the number of new labels, for a probability of `POWER` that all targets pass."""
    current_count = calibration.independent_count
    calibration_counts = np.r_[current_count, _CANDIDATE_COUNTS[current_count < _CANDIDATE_COUNTS]]
    calibration_costs = np.array(
        [calibration.count_labels(n - current_count) for n in calibration_counts]
    )
    total_costs, split_plans, targets = calibration_costs.astype(float), {}, set()
    for split_name, split in splits.items():
        forecasts = {
            name: _CoverageProjection(target, calibration, calibration_counts)
            for name, target in split.targets.items()
        }
        forecasts = {
            name: projection for name, projection in forecasts.items() if projection.can_pass
        }
        if all(projection.observed_margin >= 0 for projection in forecasts.values()):
            continue
        plans = _plan_split(
            split.size, list(forecasts.values()), POWER ** (1 / len(splits)), calibration_costs
        )
        costs = total_costs + [plan.new_label_count if plan else math.inf for plan in plans]
        if np.isfinite(costs).any():
            total_costs, split_plans[split_name] = costs, plans
            targets |= {(split_name, name) for name in forecasts}
    index = int(total_costs.argmin())
    return LabelPlan(
        _build_table_plan(calibration, "extend" if index else "keep", calibration_counts[index]),
        {name: plan for name, plans in split_plans.items() if (plan := plans[index])},
        frozenset(targets),
    )


def compute_single_table_plan(split_name: str, split: ObservedSplit) -> LabelPlan:
    """Plan for `splits: none`, where `split` is the calibration table at nominal coverage."""
    targets = {
        name: target
        for name, target in split.targets.items()
        if target.counts.coverage > target.required_coverage
    }
    solvers = [partial(_compute_single_table_count, target) for target in targets.values()]
    unchanged = TablePlan("keep", split.size, 0)
    if not (count := find_common_size(solvers, split.size.independent_count + 1)):
        return LabelPlan(unchanged, {}, frozenset())
    # The bound on independent rows depends only on their number, so a second test costs nothing.
    plan = _build_table_plan(split.size, "replace" if split.size.group_count else "extend", count)
    return LabelPlan(plan, {split_name: unchanged}, frozenset((split_name, t) for t in targets))


def _compute_single_table_count(target: ObservedTarget, min_count: int) -> int | None:
    min_size = _estimate_test_size(target.counts, target.confidence).with_count(min_count)
    return compute_single_table_size(
        target.required_coverage, target.confidence, min_size, target.counts.alpha
    )


class _CoverageProjection:
    """The distribution of a target's true coverage, for each candidate calibration size."""

    def __init__(
        self,
        target: ObservedTarget,
        calibration: TableSize,
        calibration_counts: FloatArray,
    ) -> None:
        counts, confidence, required = target.counts, target.confidence, target.required_coverage
        self._required_coverage, self._test = required, _estimate_test_size(counts, confidence)
        self.is_sequential = counts.is_sequential
        self.observed_margin = counts.lower_bound - required
        # The modelled bound must not exceed the actual one on the rows that are already labelled.
        critical_coverage = compute_critical_coverage(required, self._test, counts.is_sequential)
        self._observed = min(counts.coverage, critical_coverage + self.observed_margin)

        size = SampleSize.from_counts(calibration.row_count, calibration.group_count, confidence)
        if size.group_size and self._test.group_size:
            size = replace(size, miss_correlation=self._test.miss_correlation)
        prior_sizes = calibration_counts * calibration.efficiency / size.variance_ratio + 1
        # The rank among pooled rows has no finite-sample correction for the next group.
        prior_means = float(confidence) * (1 - bool(size.group_size) / prior_sizes)
        prior_variances = prior_means * (1 - prior_means) / (prior_sizes + 1)
        prior_size, prior_mean = prior_sizes[0], prior_means[0]
        test_size = self._test.effective_size
        deviation = counts.coverage - prior_mean
        z_score = deviation / math.sqrt(prior_variances[0] * (1 + prior_size / test_size))
        is_consistent = target.is_exchangeable or abs(z_score) <= _MAX_CONSISTENT_Z_SCORE

        # `_retention` is the fraction of the current threshold's error that a larger table retains.
        if is_consistent and required < confidence:
            self._retention = calibration_counts[0] / calibration_counts
            self._mean = prior_mean + deviation * test_size / (prior_size + test_size)
            self._variance = self._mean * (1 - self._mean) / (prior_size + test_size + 1)
            self._new_means = prior_means + self._retention * (self._mean - prior_mean)
            self._added_variances = prior_variances * (1 - self._retention)
        else:  # extrapolate the observed coverage, of which a value near 1 is an overestimate
            self._retention = np.ones_like(calibration_counts)
            self._mean = min(counts.coverage, max(float(confidence), (1 + required) / 2))
            self._new_means = self._mean * self._retention
            self._variance, self._added_variances = 0.0, np.zeros_like(calibration_counts)
        self.can_pass = bool(self._new_means[-1] > required)

    def compute_power(self, plan: TablePlan) -> FloatArray:
        """Return the probability that the lower bound passes, for each calibration size."""
        test = self._test.with_count(plan.size.independent_count)
        retained = 0 if plan.action == "replace" else self._test.count / test.count
        means, is_sequential = self._new_means, self.is_sequential or plan.action == "extend"
        # A retained row's outcome is known, unless the threshold moves across its score.
        row_variances = (1 - retained) * means * (1 - means) + retained * abs(means - self._mean)
        failure_rates = compute_failure_rate(
            compute_critical_coverage(self._required_coverage, test, is_sequential),
            means + retained * (self._observed - self._mean),
            (self._retention - retained) ** 2 * self._variance
            + self._added_variances
            + row_variances / test.effective_size,
        )
        return 1 - failure_rates


def _plan_split(
    size: TableSize,
    forecasts: Sequence[_CoverageProjection],
    min_power: float,
    calibration_costs: IntArray,
) -> list[TablePlan | None]:
    """Return the cheapest plan for each calibration size, or None if it cannot be optimal."""
    plans: list[TablePlan | None] = [None] * len(calibration_costs)
    min_total_cost = math.inf
    candidates = _iter_candidates(size, forecasts[0].is_sequential)
    forecasts = sorted(forecasts, key=attrgetter("observed_margin"))  # the worst rejects soonest
    for plan in sorted(candidates, key=lambda plan: plan.new_label_count):
        if plan.new_label_count >= min_total_cost:
            break
        # Outputs are treated as independent, which is conservative if their errors are correlated.
        powers = np.ones(len(plans))
        for projection in forecasts:
            powers *= projection.compute_power(plan)
            if powers.max() < min_power:
                break
        for index in np.flatnonzero(powers >= min_power):
            plans[index] = plans[index] or plan
            min_total_cost = min(min_total_cost, plan.new_label_count + calibration_costs[index])
    return plans


def _iter_candidates(size: TableSize, is_sequential: bool) -> Iterator[TablePlan]:
    yield _build_table_plan(size, "keep", size.independent_count)
    for count in _CANDIDATE_COUNTS[size.independent_count <= _CANDIDATE_COUNTS]:
        if not is_sequential:  # restarting an e-process would void its guarantee
            yield _build_table_plan(size, "replace", count)
        if count > size.independent_count:
            yield _build_table_plan(size, "extend", count)


def _build_table_plan(size: TableSize, action: Action, count: float) -> TablePlan:
    row_count = size.count_labels(count)
    new_size = replace(size, row_count=row_count, group_count=size.group_count and int(count))
    return TablePlan(action, new_size, row_count - (0 if action == "replace" else size.row_count))


def _estimate_test_size(counts: CoverageCounts, confidence: Fraction) -> SampleSize:
    """Estimate the miss correlation. A few groups understate it, so it is shrunk upward."""
    size = SampleSize.from_counts(counts.total_count, counts.group_count, confidence)
    size = size.with_count(counts.independent_count)
    if counts.group_coverages is None or (group_size := size.group_size or 1) == 1:
        return size
    coverages, frequencies = counts.group_coverages
    mean = float(np.average(coverages, weights=frequencies))
    estimate = size.miss_correlation
    if 0 < mean < 1:
        variance = float(np.average((coverages - mean) ** 2, weights=frequencies))
        estimate = (variance / (mean * (1 - mean)) * group_size - 1) / (group_size - 1)
    estimate += (1 - estimate) * _PRIOR_GROUP_COUNT / (_PRIOR_GROUP_COUNT + size.count)
    # Rounded up, so that outputs share cached results.
    return replace(size, miss_correlation=min(1.0, max(0.0, math.ceil(20 * estimate) / 20)))
