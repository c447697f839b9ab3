"""Compare the lower confidence bound on a split's coverage with the required coverage."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from pytest_conformal.errors import format_count
from pytest_conformal.records.metrics import RequiredSampleSize
from pytest_conformal.scan.results import LabelledTable, ScanResults
from pytest_conformal.spec.schema import LevelSpec, Spec
from pytest_conformal.stats.covariate_shift import compute_kish_size
from pytest_conformal.stats.coverage_counts import Outcome, evaluate_required_coverage
from pytest_conformal.stats.label_plan import (
    LabelPlan,
    ObservedSplit,
    ObservedTarget,
    TablePlan,
    TableSize,
    compute_label_plan,
    compute_single_table_plan,
)
from pytest_conformal.stats.sample_size import MAX_SAMPLE_SIZE

_SMALL_GROUP_SIZE = 2
_LOW_COVERAGE_HINT = (
    "At this coverage, no sample size reaches the required lower bound. Calibrate on data from "
    "this split's distribution, or {}."
)
_ZERO_CELL_HINT = (
    "Cells that are 0 narrow the band for the other cells; `cover: whole` prevents that."
)


@dataclass(frozen=True)
class LowerBoundResult:
    outcome: Outcome
    required_size: RequiredSampleSize = field(default_factory=RequiredSampleSize)
    hint: str = ""


class LowerBoundTest:
    """Evaluates the cases of one spec. All inconclusive cases get the same plan."""

    def __init__(self, results: ScanResults) -> None:
        self._results = results

    def run(self, split_name: str, target: str) -> LowerBoundResult:
        spec, observed = self._results.spec, _observe_target(self._results, split_name, target)
        outcome = _evaluate_target(self._results, observed)
        if outcome == "pass":
            return LowerBoundResult(outcome)
        if outcome == "fail" or (split_name, (target, spec.confidence)) not in self._plan.targets:
            required_size, hint = (
                RequiredSampleSize(),
                _LOW_COVERAGE_HINT.format(_describe_weaker_claim(spec)),
            )
        else:
            required_size = _summarize_plan(self._plan, split_name)
            hint = format_plan(self._plan, spec)
        has_zero_cells = self._results.splits[split_name].has_masked_units(target)
        if has_zero_cells and not _has_whole_cover(spec, target):
            hint = f"{_ZERO_CELL_HINT} {hint}"
        return LowerBoundResult(outcome, required_size, hint)

    @cached_property
    def _plan(self) -> LabelPlan:
        return plan_labels(self._results.parent or self._results)


def _has_whole_cover(spec: Spec, target: str) -> bool:
    if spec.joint:
        return all(output.cover in (None, "whole") for output in spec.outputs.values())
    return spec.outputs[target].cover == "whole"


def plan_labels(results: ScanResults) -> LabelPlan:
    """Return the fewest new labels with which the spec's inconclusive lower bounds would pass.

    One plan serves all confidence levels, so `results` must be those of the first level.
    """
    spec, calibration, splits = results.spec, results.calibration, {}
    results_by_level = [results, *map(results.select_level, spec.extra_levels)]
    for name, split in results.splits.items():
        targets = {
            (target, level.spec.confidence): _observe_target(level, name, target)
            for level in results_by_level
            for target in spec.get_claims(name)
            if spec.get_required_coverage(name, target)
        }
        outcomes = {target: _evaluate_target(results, targets[target]) for target in targets}
        if "inconclusive" in outcomes.values():
            group_count = int(np.count_nonzero(split.counts.group_row_counts))
            splits[name] = ObservedSplit(
                _measure_table(split.table, group_count),
                {target: targets[target] for target in targets if outcomes[target] != "fail"},
            )
    if splits and not spec.has_held_out_data:
        return compute_single_table_plan(*splits.popitem())
    if spec.is_uncalibrated:  # no threshold is estimated, as with an unlimited calibration table
        return compute_label_plan(TableSize(MAX_SAMPLE_SIZE), splits)
    group_count = 0 if calibration.group_ids is None else len(np.unique(calibration.group_ids))
    # Neither rows that fit a scale model nor rows of low weight determine the threshold.
    fit_row_count = max(target.fit_row_count for target in calibration.targets.values())
    efficiency = 1 - fit_row_count / calibration.table.row_count
    if calibration.shift:
        weights = calibration.shift.weights.calibration
        efficiency *= compute_kish_size(weights) / len(weights)
    size = _measure_table(calibration.table, group_count, efficiency)
    return compute_label_plan(size, splits)


def _observe_target(results: ScanResults, split_name: str, target: str) -> ObservedTarget:
    spec, split = results.spec, results.splits[split_name]
    required_coverage = spec.get_required_coverage(split_name, target)
    assert required_coverage is not None
    # The calibration does not guarantee `confidence` on the valid cells alone.
    is_exchangeable = spec.get_claims(split_name)[target].is_statistical
    is_exchangeable &= not split.has_masked_units(target) and not spec.is_uncalibrated
    return ObservedTarget(
        split.get_coverage_counts(target), spec.confidence, required_coverage, is_exchangeable
    )


def _evaluate_target(results: ScanResults, target: ObservedTarget) -> Outcome:
    return evaluate_required_coverage(
        target.counts,
        target.required_coverage,
        target.confidence,
        target.is_exchangeable,
        results.spec.case_alpha,
    )


def _measure_table(table: LabelledTable, group_count: int, efficiency: float = 1.0) -> TableSize:
    row_count, distinct_group_count = (
        max(1, round(count / table.duplication_factor)) for count in (table.row_count, group_count)
    )
    return TableSize(row_count, distinct_group_count if group_count else None, efficiency)


def _summarize_plan(plan: LabelPlan, split_name: str) -> RequiredSampleSize:
    row_count, group_count = _get_required_counts(plan.splits[split_name])
    calibration_row_count, calibration_group_count = _get_required_counts(plan.calibration)
    return RequiredSampleSize(
        required_row_count=row_count,
        required_group_count=group_count,
        required_calibration_row_count=calibration_row_count,
        required_calibration_group_count=calibration_group_count,
        new_label_count=plan.new_label_count,
        split_action=plan.splits[split_name].action,
    )


def _get_required_counts(table: TablePlan) -> tuple[int | None, int | None]:
    """Return the row count or the group count, or neither if the table is sufficient."""
    if table.action == "keep":
        return None, None
    return (
        (None, table.size.group_count) if table.size.group_count else (table.size.row_count, None)
    )


def format_plan(plan: LabelPlan, spec: Spec) -> str:
    steps = []
    if plan.calibration.action == "extend":
        steps.append(f"extend the calibration table to {_format_size(plan.calibration.size)}")
    elif plan.calibration.action == "replace":
        size = _format_size(plan.calibration.size)
        steps.append(f"replace the calibration table with a new table of {size}")
    for name, table in plan.splits.items():
        if table.action == "replace":
            steps.append(f"replace {name} with a new table of {_format_size(table.size)}")
        elif table.action == "extend":
            key = "" if spec.splits[name].sequential else ", with `sequential: true` in that split"
            steps.append(f"extend {name} to {_format_size(table.size)}{key}")
    hint = f"Label about {format_count(plan.new_label_count, 'more row')}: {', and '.join(steps)}."
    hint += f" Or {_describe_weaker_claim(spec)}." if spec.has_held_out_data else ""
    if any(table.action == "replace" for table in plan.splits.values()):
        hint += (
            " To add rows to a tested split, or to retry more than once, set `sequential: true`."
        )
    tables = plan.calibration, *plan.splits.values()
    if any(
        table.new_label_count and table.size.count_labels(1) > _SMALL_GROUP_SIZE for table in tables
    ):
        hint += (
            " Fewer rows from more groups need fewer labels: see "
            f"`pytest-conformal plan --rows-per-run {_SMALL_GROUP_SIZE} --correlation 0.9`."
        )
    return hint


def _format_size(size: TableSize) -> str:
    rows = format_count(size.row_count, "row")
    return f"{format_count(size.group_count, 'group')} ({rows})" if size.group_count else rows


def _describe_weaker_claim(spec: Spec) -> str:
    if isinstance(spec, LevelSpec):
        return f"remove {float(spec.confidence)} from `confidence`"
    return "set a lower `demonstrate`"
