"""Detect rows and groups that the training, calibration and test tables share."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from msgspec import Struct, field

from pytest_conformal.arrays import FloatArray, iter_blocks, map_row_blocks
from pytest_conformal.categories import get_natural_sort_key
from pytest_conformal.checks.base import Case, CheckResult
from pytest_conformal.errors import format_count, format_list
from pytest_conformal.io.files import list_member_files
from pytest_conformal.records.cases import Diagnostic
from pytest_conformal.records.schema import History
from pytest_conformal.scan.points import SampledPoints
from pytest_conformal.scan.reader import TableSummary
from pytest_conformal.scan.results import LabelledTable, ScanResults
from pytest_conformal.scan.row_index import Matches
from pytest_conformal.scan.sample import Sample
from pytest_conformal.spec.schema import Spec
from pytest_conformal.stats.duplicates import (
    MAX_TOLERATED_MATCH_FRACTION,
    is_high_cardinality,
    is_leakage,
)

_MIN_DISTINCT_SCORE_COUNT = 10
# Relative to a column's mean magnitude, so that a copy with fewer digits still matches.
_COPY_TOLERANCE = 1e-3


class TableOverlap(Struct, frozen=True, kw_only=True):
    """The overlap with one reference table: training or calibration."""

    matching_row_count: int = field(name="matching_rows")
    is_coincidental: bool = field(name="by_chance")
    first_match_location: str | None = field(name="first")
    shared_groups: tuple[str, ...] = field(name="runs")
    are_groups_compared: bool = field(name="runs_compared")


class OverlapMetrics(Struct, frozen=True, kw_only=True):
    row_count: int = field(name="examined")
    shared_row_count: int = field(name="shared_rows")
    shared_group_count: int = field(name="shared_runs")
    overlaps: dict[str, TableOverlap] = field(name="against")  # by reference table
    duplicate_files: dict[str, str] = field(name="copied_files")  # duplicate -> original


def declare_cases(spec: Spec, history: History) -> Iterator[Case]:
    if spec.training and not spec.is_uncalibrated:
        yield Case("overlap", ("calibration",))
    for split_name in spec.held_out_splits:
        yield Case("overlap", ("splits", split_name), split_name)


def evaluate_cases(cases: Sequence[Case], results: ScanResults) -> Iterator[CheckResult]:
    calibration_table = results.calibration.table
    for case in cases:
        table = results.splits[case.split].table if case.split else calibration_table
        duplicate_files = _find_duplicate_files(results, table.summary)
        if case is cases[0]:  # without `training`, the calibration table has no case
            duplicate_files |= _find_duplicate_files(results, calibration_table.summary)
        overlaps = {name: _measure_overlap(results, table, name) for name in table.matches}
        shared_groups = {group for overlap in overlaps.values() for group in overlap.shared_groups}
        metrics = OverlapMetrics(
            row_count=table.scored_row_count,
            shared_row_count=max(
                (overlap.matching_row_count for overlap in overlaps.values()), default=0
            ),
            shared_group_count=len(shared_groups),
            overlaps=overlaps,
            duplicate_files=duplicate_files,
        )
        table_name = case.split or "calibration"
        if failures := list(_iter_failures(metrics, table_name)):
            codes, messages = zip(*failures, strict=True)
            hint = "Overlap biases the measured coverage. Use disjoint tables."
            diagnostic = Diagnostic(codes[0], " ".join(messages), "The tables overlap", hint)
            yield CheckResult("fail", diagnostic, metrics)
        else:
            diagnostic = _describe_pass(metrics, table_name, bool(results.training))
            yield CheckResult("pass", diagnostic, metrics)


def _iter_failures(metrics: OverlapMetrics, table_name: str) -> Iterator[tuple[str, str]]:
    """Yield the code and message of each kind of overlap."""
    for duplicate, original in metrics.duplicate_files.items():
        yield "overlap-duplicate-file", f"{duplicate} is a copy of {original}."
    for reference_name, overlap in metrics.overlaps.items():
        if not overlap.is_coincidental:
            rows = f"{overlap.matching_row_count:,} of its {metrics.row_count:,} rows"
            location = overlap.first_match_location
            suffix = f" (first at {location})" if location else ""
            yield (
                "overlap-shared-rows",
                f"{table_name} shares {rows} with {reference_name}{suffix}.",
            )
        if groups := overlap.shared_groups:
            message = (
                f"{table_name} shares {format_count(len(groups), 'group')} with {reference_name}: "
                f"{format_list(groups)} (if group ids are local to each table, "
                "set `group: {column: ..., scope: table}`)."
            )
            yield "overlap-shared-group", message


def _describe_pass(metrics: OverlapMetrics, table_name: str, has_training: bool) -> Diagnostic:
    references = " or ".join(metrics.overlaps)
    message = f"{table_name} ({metrics.row_count:,} rows) shares no rows with {references}"
    if not references:
        message = f"{table_name} ({metrics.row_count:,} rows) has no duplicate file"
    if metrics.shared_row_count:
        is_negligible = metrics.shared_row_count < MAX_TOLERATED_MATCH_FRACTION * metrics.row_count
        reason = "a negligible fraction" if is_negligible else "consistent with random collisions"
        message += f", except {metrics.shared_row_count:,} ({reason})"
    if names := [name for name, overlap in metrics.overlaps.items() if overlap.are_groups_compared]:
        message += f", and no groups with {' or '.join(names)}"
    limitation = "Overlap with the training data was not checked: the spec has no `training`."
    return Diagnostic(
        "overlap-pass", f"{message}.", limitations=() if has_training else (limitation,)
    )


def _measure_overlap(
    results: ScanResults, table: LabelledTable, reference_name: str
) -> TableOverlap:
    calibration_table, matches = results.calibration.table, table.matches[reference_name]
    if reference_name == "training" and results.training:
        reference, is_copy = results.training, False
    else:
        reference = calibration_table.summary
        is_copy = _is_approximate_copy(calibration_table, table)
    is_leaked = (
        is_copy
        or _is_same_selection(results, table.summary, reference)
        or _has_excess_matches(matches, table.scored_row_count, calibration_table.sample)
    )
    groups, reference_groups = table.summary.global_group_names, reference.global_group_names
    return TableOverlap(
        matching_row_count=table.scored_row_count if is_copy else matches.row_count,
        is_coincidental=not is_leaked,
        first_match_location=matches.locate_first() if is_leaked and matches.locate_first else None,
        shared_groups=tuple(sorted(groups & reference_groups, key=get_natural_sort_key)),
        are_groups_compared=bool(groups and reference_groups),
    )


def _has_excess_matches(matches: Matches, row_count: int, sample: Sample) -> bool:
    if matches.row_count < MAX_TOLERATED_MATCH_FRACTION * row_count:
        return False
    columns = [*sample.inputs.values()] or [
        output.compute_cell_scores() for output in sample.outputs.values()
    ]
    has_high_cardinality = any(
        is_high_cardinality(column.reshape(len(column), -1).sum(axis=1))
        for column in columns
        if column.dtype != object
    )
    return is_leakage(*matches.count_occurrences(), row_count, has_high_cardinality)


def _get_file_digests(results: ScanResults, table: TableSummary) -> dict[str, str]:
    """One digest for each path in the spec, since a directory may contain identical files."""
    manifest = results.manifest
    return {
        manifest.to_relative_path(path): " ".join(
            results.file_hashes[manifest.to_relative_path(file)] for file in list_member_files(path)
        )
        for path in manifest.list_table_paths(table.key)
    }


def _find_duplicate_files(results: ScanResults, table: TableSummary) -> dict[str, str]:
    """A glob pattern that also matches a backup file would count the same rows twice."""
    first_paths: dict[str, str] = {}
    originals = {
        path: first_paths.setdefault(digest, path)
        for path, digest in _get_file_digests(results, table).items()
    }
    return {path: original for path, original in originals.items() if path != original}


def _is_approximate_copy(first: LabelledTable, second: LabelledTable) -> bool:
    """Row hashes miss a rounded copy, and a copy on a coarse grid, where all rows collide."""
    if first.row_count != second.row_count or len(first.sample) != len(second.sample):
        return False
    first_columns, second_columns = _iter_columns(first.sample), _iter_columns(second.sample)
    return all(map(_has_same_values, first_columns, second_columns, strict=False)) and any(
        len(np.unique(output.compute_cell_scores())) >= _MIN_DISTINCT_SCORE_COUNT
        for output in first.sample.outputs.values()
    )


def _iter_columns(sample: Sample) -> Iterator[FloatArray]:
    for output in sample.outputs.values():
        if isinstance(output, SampledPoints):  # a rounded copy has other sampled points
            yield output.prediction_extremes
        else:
            yield output.prediction.point_prediction
        yield output.compute_cell_scores()
    for values in sample.inputs.values():
        if values.dtype != object:
            yield np.nan_to_num(values.reshape(len(values), -1))


def _has_same_values(first: FloatArray, second: FloatArray) -> bool:
    """Compare within `_COPY_TOLERANCE`, ignoring the row order."""
    tolerance = (
        _COPY_TOLERANCE * sum(map_row_blocks(lambda rows: abs(rows).sum(), first)) / first.size
    )
    # The maxima distinguish most tables, which avoids the sort.
    summaries = (partial(np.max, axis=0), partial(np.sort, axis=0))
    return all(
        np.abs(np.subtract(summarize(first[:, cells]), summarize(second[:, cells]))).max()
        <= tolerance
        for summarize in summaries
        for cells in iter_blocks(first.shape[1], len(first))
    )


def _is_same_selection(results: ScanResults, first: TableSummary, second: TableSummary) -> bool:
    """The same rows of the same file overlap, even if their values collide by coincidence too."""
    filters = [table.settings.where for table in (first, second)]
    if all(filters) and filters[0] != filters[1]:
        return False
    first_digests, second_digests = (
        set(_get_file_digests(results, table).values()) for table in (first, second)
    )
    return bool(first_digests & second_digests)
