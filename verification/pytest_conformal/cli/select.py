"""`pytest-conformal select`: choose the rows of an unlabelled table that should be labelled."""

from argparse import Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from pytest_conformal.coverage.lower_bound import format_plan, plan_labels
from pytest_conformal.errors import InputError, escape_unprintable, format_count, format_list
from pytest_conformal.exits import trap_process_exit
from pytest_conformal.io.files import format_path
from pytest_conformal.io.tables.subset import SUBSET_SUFFIXES, serialize_subset
from pytest_conformal.records.schema import History
from pytest_conformal.records.store import RecordStore
from pytest_conformal.resources import (
    CALIBRATION,
    DRIFT,
    FileManifest,
    TableKey,
    find_missing_tables,
    get_tables,
)
from pytest_conformal.scan.candidates import Candidates, find_candidates
from pytest_conformal.scan.columns import get_input_columns
from pytest_conformal.scan.executors import ThreadExecutor
from pytest_conformal.scan.reader import find_undeclared_group_column
from pytest_conformal.scan.tables import scan_tables
from pytest_conformal.spec.loading import SpecFile, load_spec
from pytest_conformal.spec.schema import Spec
from pytest_conformal.spec.tables import Group
from pytest_conformal.spec.variable_size import raise_if_variable_size
from pytest_conformal.stats.sample_size import (
    MAX_SAMPLE_SIZE,
    SampleSize,
    compute_single_table_size,
    compute_size_to_demonstrate,
    find_common_size,
)

_GROUP_SIZES = (1, 2, 3, 5, 10, 30)  # the rows per group that a default count may assume


def run_command(options: Namespace) -> None:
    source, output_path = load_spec(options.spec), options.output
    _validate_spec(source)
    missing_keys = find_missing_tables(source)
    manifest = _build_manifest(source, missing_keys, options.states, options.group)
    _validate_output_path(output_path, manifest)
    with trap_process_exit():
        candidates = find_candidates(manifest)
        _report_candidates(candidates, missing_keys)
        count = options.count or (
            _count_labels_for_missing_tables(source.spec, missing_keys, candidates)
            if missing_keys
            else _count_labels_for_plan(source)
        )
    if count > (available_count := len(candidates.row_offsets)):
        print(f"{format_count(count, 'row')} were requested, so all candidates are selected.")
        count = available_count
    content = serialize_subset(
        manifest.list_table_paths(DRIFT),
        replace(get_input_columns(source.spec), row_dimensions=manifest.tables[DRIFT].rows),
        candidates.partition_indices[:count],
        candidates.row_offsets[:count],
        output_path.suffix.lower(),
    )
    RecordStore(output_path.parent).write_file(output_path.name, content)
    size = format_count(count, "row")
    if candidates.group_ids is not None:
        size += f" of {format_count(len(np.unique(candidates.group_ids[:count])), 'group')}"
    print(escape_unprintable(f"Wrote {size} to {format_path(output_path)}."))
    print("Label all of them: omitting difficult rows would bias the coverage.")


def _validate_spec(source: SpecFile) -> None:
    raise_if_variable_size(source.spec, "select")
    if source.spec.no_interval:
        problem = "is set, so the spec needs no labels."
        raise source.make_error(problem, "no_interval", code="select-no-interval")
    if not source.spec.inputs:
        problem = "is missing. `select` needs the input columns to recognize labelled rows."
        raise source.make_error(problem, "inputs", code="spec-missing-key")


def _build_manifest(
    source: SpecFile, missing_keys: list[TableKey], pattern: str, group_column: str | None
) -> FileManifest:
    tables = get_tables(source.spec)
    manifest = FileManifest.from_spec(source, tables.keys() - missing_keys)
    manifest = manifest.with_drift_table(pattern, Path.cwd())
    # A table that does not exist yet still declares its groups.
    declared = replace(manifest, tables=tables | dict(manifest.tables))
    groupings = [table.grouping for table in tables.values() if table.grouping]
    group = next((grouping for grouping in groupings if grouping.each), None)
    is_independent = not groupings and any(table.group == "none" for table in tables.values())
    if not group_column and not is_independent:
        group_column = find_undeclared_group_column(declared, DRIFT)
    if group_column:
        group = Group(column=group_column)
    return manifest.with_table(
        DRIFT, manifest.tables[DRIFT].model_copy(update={"group": group}), Path.cwd()
    )


def _validate_output_path(path: Path, manifest: FileManifest) -> None:
    if path.suffix.lower() not in SUBSET_SUFFIXES:
        raise InputError(
            f"--output is {format_path(path)}, but must end in {' or '.join(SUBSET_SUFFIXES)}.",
            code="select-unsupported-output",
        )
    files = (file for key in manifest.tables for file in manifest.list_table_files(key))
    if path.resolve() in {file.resolve() for file in files}:
        raise InputError(
            f"--output is {format_path(path)}, which is STATES or a table of the spec. Choose "
            "another file, so that no rows are overwritten.",
            code="select-overwrites-table",
        )


def _report_candidates(candidates: Candidates, missing_keys: list[TableKey]) -> None:
    count, accepted_count = len(candidates.row_offsets), candidates.accepted_row_count
    if not count:
        raise InputError(
            f"all {accepted_count:,} accepted rows of STATES are labelled already, or are in a "
            "group of the training or calibration table. Pass a table of other inputs.",
            code="select-no-candidates",
        )
    if missing_keys:
        names = format_list(key[-1] for key in missing_keys)
        print(escape_unprintable(f"Tables that do not exist yet: {names}."))
    print(
        f"{count:,} of {candidates.total_row_count:,} rows are candidates. The guard or domain "
        f"excludes {candidates.total_row_count - accepted_count:,}, and {accepted_count - count:,} "
        "are labelled or in a training or calibration group."
    )


def _count_labels_for_plan(source: SpecFile) -> int:
    """Return the count that the gate's hint states."""
    results = scan_tables(FileManifest.from_spec(source), History(), ThreadExecutor())
    for error in results.split_errors.values():
        raise error
    if not (plan := plan_labels(results)).new_label_count:
        raise InputError(
            f"no lower bound of {source.spec.name} is inconclusive for lack of labels, so there "
            "is no default count. Pass --count.",
            code="select-count-required",
        )
    print(escape_unprintable(format_plan(plan, source.spec)))
    return plan.new_label_count


def _count_labels_for_missing_tables(
    spec: Spec, missing_keys: list[TableKey], candidates: Candidates
) -> int:
    """Return the fewest labels with which a valid spec passes with the planned power."""
    group_ids, table_count = candidates.group_ids, len(missing_keys)
    for group_size in [None] if group_ids is None else _GROUP_SIZES:
        size = _compute_table_size(spec, candidates, group_size)
        if size and (group_ids is None or size * table_count <= len(np.unique(group_ids))):
            if table_count > 1:
                print(f"Divide the rows equally among the {table_count} tables, by whole groups.")
            return size * table_count * (group_size or 1)
    raise InputError(
        "the calibration table, or the number of groups in STATES, is too small to demonstrate "
        "the required coverage with 90% power. See `pytest-conformal plan`, or "
        "pass --count.",
        code="select-count-required",
    )


def _compute_table_size(spec: Spec, candidates: Candidates, group_size: int | None) -> int | None:
    """Return the row or group count that suffices for every confidence level."""
    level_specs = [spec, *spec.extra_levels.values()]

    def compute_level_size(level_spec: Spec, min_count: int) -> int | None:
        confidence = level_spec.confidence
        required_coverage = max(
            level_spec.get_required_coverage(split, target) or 0
            for split in spec.splits
            for target in spec.get_claims(split)
        )
        template = SampleSize.from_counts(group_size or 1, group_size and 1, confidence)
        if not spec.has_held_out_data:
            min_size, alpha = template.with_count(min_count), spec.lower_bound_alpha
            return compute_single_table_size(required_coverage, confidence, min_size, alpha)
        calibration = SampleSize(MAX_SAMPLE_SIZE) if spec.is_uncalibrated else None
        if summary := candidates.labelled_tables.get(CALIBRATION):
            group_count = len(summary.group_names) if summary.settings.grouping else None
            calibration = SampleSize.from_counts(summary.row_count, group_count, confidence)
        case_count = len(spec.targets) * len(level_specs)
        is_sequential = any(split.sequential for split in spec.splits.values())
        return compute_size_to_demonstrate(
            required_coverage, confidence, template, calibration, case_count, is_sequential
        )

    solvers = [partial(compute_level_size, level_spec) for level_spec in level_specs]
    return find_common_size(solvers, 1) if all(solve(1) for solve in solvers) else None
