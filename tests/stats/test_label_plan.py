"""Follow each plan in simulation: keep the labelled rows that it keeps, and draw the others."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pytest

from pytest_conformal.stats.coverage_counts import CoverageCounts
from pytest_conformal.stats.label_plan import (
    ObservedSplit,
    ObservedTarget,
    TableSize,
    compute_label_plan,
)
from pytest_conformal.stats.rank import compute_finite_threshold

CONFIDENCE = Fraction("0.9")


@dataclass(frozen=True)
class Scenario:
    calibration_count: int
    test_count: int
    group_size: int = 1
    correlation: float = 0.0
    output_count: int = 1
    is_exchangeable: bool = True

    def extend_scores(self, rng, scores, count):
        """Return scores of shape (outputs, count, group size) that start with `scores`."""
        shape = (self.output_count, count if scores is None else count - scores.shape[1])
        errors = np.sqrt(self.correlation) * rng.normal(size=(*shape, 1))
        errors = errors + np.sqrt(1 - self.correlation) * rng.normal(size=(*shape, self.group_size))
        return abs(errors) if scores is None else np.concatenate([scores, abs(errors)], axis=1)

    def count_coverage(self, calibration, test, is_sequential=False):
        for calibration_scores, scores in zip(calibration, test, strict=True):
            mask = scores <= compute_finite_threshold(calibration_scores.ravel(), CONFIDENCE)
            groups = mask.sum(axis=1), np.full(len(mask), self.group_size)
            group_fields = groups if self.group_size > 1 else ()
            yield CoverageCounts(
                int(mask.sum()), mask.size, 0, *group_fields, is_sequential=is_sequential
            )

    def get_size(self, count):
        return TableSize(count * self.group_size, count if self.group_size > 1 else None)


def measure_success_rate(rng, scenario, trial_count):
    """Return the fraction of inconclusive valid specs that pass after following their plan."""
    outcomes = []
    while len(outcomes) < trial_count:
        calibration = scenario.extend_scores(rng, None, scenario.calibration_count)
        test = scenario.extend_scores(rng, None, scenario.test_count)
        targets = {
            str(index): ObservedTarget(counts, CONFIDENCE, 0.8, scenario.is_exchangeable)
            for index, counts in enumerate(scenario.count_coverage(calibration, test))
        }
        if all(target.counts.lower_bound >= 0.8 for target in targets.values()):
            continue
        splits = {"test": ObservedSplit(scenario.get_size(scenario.test_count), targets)}
        plan = compute_label_plan(scenario.get_size(scenario.calibration_count), splits)
        if not (test_plan := plan.splits.get("test")):
            outcomes.append(False)
            continue
        calibration_count = plan.calibration.size.independent_count
        calibration = scenario.extend_scores(rng, calibration, calibration_count)
        retained_scores = None if test_plan.action == "replace" else test
        test = scenario.extend_scores(rng, retained_scores, test_plan.size.independent_count)
        all_counts = scenario.count_coverage(calibration, test, test_plan.action == "extend")
        outcomes.append(all(counts.lower_bound >= 0.8 for counts in all_counts))
    return np.mean(outcomes)


SCENARIOS = [
    Scenario(30, 30),
    Scenario(100, 100, output_count=3),
    Scenario(1_000, 20),
    Scenario(20, 1_000),
    Scenario(100, 40, is_exchangeable=False),
    Scenario(4, 8, group_size=20, correlation=0.9),
    Scenario(20, 20, group_size=20, correlation=0.3),  # most plans extend the split
]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_following_plan_certifies_valid_spec(rng, scenario):
    # A true rate of 0.87 is below this limit with probability 0.01.
    assert measure_success_rate(rng, scenario, 100) >= 0.79


def plan_rows(calibration_row_count, **counts_by_split):
    splits = {
        name: ObservedSplit(
            TableSize(counts[1]),
            {"y": ObservedTarget(CoverageCounts(*counts), CONFIDENCE, 0.8, True)},
        )
        for name, counts in counts_by_split.items()
    }
    return compute_label_plan(TableSize(calibration_row_count), splits)


def test_plan_changes_only_the_table_that_is_too_small():
    plan = plan_rows(5_000, test=(9, 10))
    assert plan.calibration.action == "keep"
    assert 100 < plan.new_label_count < 160  # 124 rows have 90% power at a coverage of 0.9
    plan = plan_rows(15, test=(1_560, 2_000))
    assert (plan.calibration.action, plan.splits["test"].action) == ("extend", "keep")
    assert plan.new_label_count == plan.calibration.size.row_count - 15


def test_splits_share_one_calibration_size():
    single, double = plan_rows(30, a=(17, 20)), plan_rows(30, a=(17, 20), b=(17, 20))
    assert double.splits["a"] == double.splits["b"]
    assert double.calibration.size.row_count > single.calibration.size.row_count
