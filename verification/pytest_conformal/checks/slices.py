"""Test whether the coverage of any slice of a split is significantly below `slices.min`."""

import math
from collections.abc import Iterator, Sequence
from copy import replace
from functools import reduce
from operator import add, attrgetter

import numpy as np
from msgspec import Struct, field

from pytest_conformal.arrays import iter_blocks
from pytest_conformal.checks.base import Case, CheckResult
from pytest_conformal.checks.formatting import SAMPLE_SIZE_TITLE, format_target
from pytest_conformal.conformal.binning import MAX_BIN_COUNT
from pytest_conformal.errors import format_count, format_list
from pytest_conformal.records.cases import Diagnostic, Verdict
from pytest_conformal.records.metrics import SliceCoverage
from pytest_conformal.records.schema import History
from pytest_conformal.scan.results import ScanResults
from pytest_conformal.scan.slice_columns import SliceColumns, get_predicted_outputs
from pytest_conformal.scan.slicing import (
    SliceCounter,
    SliceCounts,
    Slicing,
    format_prediction_column,
)
from pytest_conformal.spec.schema import Spec
from pytest_conformal.stats.slicing import evaluate_slices


class SliceMetrics(Struct, frozen=True, kw_only=True):
    required_coverage: float = field(name="required")
    method: str
    alpha: float = field(name="false_alarm")
    worst_slice: SliceCoverage
    slices: tuple[SliceCoverage, ...]
    undersized_slices: tuple[str, ...] = field(name="too_small")
    # A column that has over half of its rows in undersized slices.
    untested_column: str | None = field(default=None, name="unjudged_column")
    required_row_count: int | None = field(default=None, name="rows_needed")
    required_group_count: int | None = field(default=None, name="runs_needed")


def declare_cases(spec: Spec, history: History) -> Iterator[Case]:
    for split_name, split in spec.splits.items():
        for target in spec.targets if split.stated_slices else ():
            yield Case("slices", ("splits", split_name, "slices"), split_name, target)


def evaluate_cases(cases: Sequence[Case], results: ScanResults) -> Iterator[CheckResult]:
    # Only the current split's slicings are cached, since they depend on its values.
    cached_split_name = None
    slicings: dict[str, Slicing] = {}
    for case in cases:
        columns = results.splits[case.split].slice_columns
        assert columns
        if case.split != cached_split_name:
            cached_split_name = case.split
            slicings = {
                name: _build_slicing(columns, name, case, results) for name in columns.values
            }
        verdict, metrics = _test_slices(case, results, columns, slicings)
        yield CheckResult(verdict, _build_diagnostic(metrics, verdict, case, results.spec), metrics)


def _build_slicing(columns: SliceColumns, name: str, case: Case, results: ScanResults) -> Slicing:
    values = columns.values[name]
    if name not in columns.categories:
        return Slicing.from_values(name, values, separate_zeros=name.startswith("predicted "))
    if len(categories := columns.categories[name]) > MAX_BIN_COUNT:
        problem = (
            f"the `slices.by` column {name} has more than {MAX_BIN_COUNT:,} categories. "
            "Slice by a column with fewer categories."
        )
        raise results.source.make_error(problem, *case.key, code="table-too-many-slices")
    return Slicing.from_categories(name, categories)


def _iter_block_counts(
    columns: SliceColumns, slicing: Slicing, target: str, units_per_row: int
) -> Iterator[SliceCounts]:
    values, (covered_counts, totals) = columns.values[slicing.column], columns.unit_counts[target]
    for rows in iter_blocks(len(values), 1):
        group_ids = None if columns.group_ids is None else columns.group_ids[rows]
        if group_ids is None and units_per_row > 1:  # an array's cells are never independent
            group_ids = np.arange(*rows.indices(len(values)))
        counter = SliceCounter(slicing, values[rows], group_ids)
        yield counter.count_units(covered_counts[rows], totals[rows])


def _test_slices(
    case: Case, results: ScanResults, columns: SliceColumns, slicings: dict[str, Slicing]
) -> tuple[Verdict, SliceMetrics]:
    spec, split = results.spec, results.splits[case.split]
    settings = spec.splits[case.split]
    assert settings.stated_slices
    column_names: list[str] = []
    for name in settings.stated_slices.by:
        outputs = get_predicted_outputs(spec, name, case.output)
        column_names += [format_prediction_column(output) for output in outputs] or [name]
    split_counts, slice_counts, slices = split.get_coverage_counts(case.output), [], []
    for slicing in (slicings[name] for name in dict.fromkeys(column_names)):
        blocks = _iter_block_counts(
            columns, slicing, case.output, split.get_units_per_row(case.output)
        )
        for entry in reduce(add, blocks).iter_slices(split_counts.duplication_factor):
            slice_counts.append(entry.counts)
            slices.append(entry.to_metrics())
    test_result = evaluate_slices(slice_counts, settings.stated_slices.min, spec.case_alpha)
    rejected_slices = [slices[index] for index in test_result.rejected_indices]
    undersized_indices = test_result.undersized_indices
    metrics = SliceMetrics(
        required_coverage=settings.stated_slices.min,
        method="exact binomial" if split_counts.group_count is None else "Gaffke test",
        alpha=spec.case_alpha,
        worst_slice=min(rejected_slices or slices, key=attrgetter("coverage")),
        slices=tuple(slices),
        undersized_slices=tuple(slices[index].description for index in undersized_indices),
    )
    if rejected_slices:
        return "fail", metrics
    # A rare category must not reject a valid model, but half of each column must be testable.
    for name in column_names:
        undersized = [slice_counts[i] for i in undersized_indices if slices[i].column == name]
        if 2 * sum(counts.total_count for counts in undersized) <= split_counts.total_count:
            continue
        metrics = replace(metrics, untested_column=name)
        if settings.grouping and name == settings.grouping.column:
            return "inconclusive", metrics
        median_size = np.median([counts.independent_count for counts in undersized])
        size = math.ceil(split_counts.independent_count * test_result.min_size / median_size)
        if split.is_grouped:
            return "inconclusive", replace(metrics, required_group_count=size)
        return "inconclusive", replace(metrics, required_row_count=size)
    return "pass", metrics


def _build_diagnostic(
    metrics: SliceMetrics, verdict: Verdict, case: Case, spec: Spec
) -> Diagnostic:
    worst = metrics.worst_slice
    message = (
        f"{format_target(spec, case.output)} covers {worst.coverage:.3f} of {case.split} "
        f"for {worst.description} ({worst.covered_count:,} of {worst.total_count:,}), "
        f"the worst of {len(metrics.slices)} slices"
    )
    if verdict == "fail":
        return Diagnostic(
            "slices-too-low",
            f"{message}, which is significantly below {metrics.required_coverage:g}.",
            "Coverage is too low in a slice",
            "Calibrate that slice separately with `by`, or use `score: learned`.",
        )
    message += f"; none is significantly below {metrics.required_coverage:g}."
    if column := metrics.untested_column:
        if size := metrics.required_row_count or metrics.required_group_count:
            unit = "rows" if metrics.required_row_count else "groups"
            hint = f"The slices of {column} are too small to test. Use about {size:,} {unit}."
            return Diagnostic("slices-too-small", message, SAMPLE_SIZE_TITLE, hint)
        hint = (
            f"Each slice of {column} is a single group, which cannot be tested. "
            "Slice by another column."
        )
        return Diagnostic("slices-single-group", message, SAMPLE_SIZE_TITLE, hint)
    if not (undersized := metrics.undersized_slices):
        return Diagnostic("slices-pass", message)
    limitation = f"These slices of {case.split} are too small to test: {format_list(undersized)}."
    message += f" The sample is too small to test {format_count(len(undersized), 'slice')}."
    return Diagnostic("slices-pass", message, limitations=(limitation,))
