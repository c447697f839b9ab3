"""`pytest-conformal monitor`: test an approved record on labelled rows as they arrive."""

import json
import math
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pytest_conformal.arrays import FloatArray, IntArray
from pytest_conformal.baseline import resolve_history
from pytest_conformal.errors import InputError, escape_unprintable, format_count, format_list
from pytest_conformal.exits import trap_process_exit
from pytest_conformal.io.files import format_path
from pytest_conformal.records.plots import Plot, Series
from pytest_conformal.records.schema import RecordData
from pytest_conformal.records.store import RecordStore, find_reports_directory
from pytest_conformal.report.page import render_plot_document
from pytest_conformal.resources import GUARD, MONITORED, FileManifest
from pytest_conformal.scan.stream import CoverageStream, scan_stream
from pytest_conformal.serving.record import Record
from pytest_conformal.spec.loading import SpecFile, load_spec
from pytest_conformal.spec.requirements import diff_requirements, extract_requirements
from pytest_conformal.spec.schema import Spec
from pytest_conformal.spec.tables import Table
from pytest_conformal.spec.variable_size import raise_if_variable_size
from pytest_conformal.stats.change_detection import (
    compute_log_e_values,
    compute_log_threshold,
    find_first_alarm,
)

_MAX_PLOTTED_TARGET_COUNT = 12
_EVIDENCE_POINT_COUNT, _COVERAGE_POINT_COUNT = 300, 40


@dataclass(frozen=True)
class _TargetStatus:
    stream: CoverageStream
    required_coverage: float
    log_e_values: FloatArray
    first_alarm_row: int | None

    @property
    def coverage(self) -> float | None:
        return float(self.stream.coverages.mean()) if len(self.stream.coverages) else None


def run_command(options: Namespace) -> None:
    store = RecordStore(options.reports or find_reports_directory())
    source = load_spec(options.spec)
    raise_if_variable_size(source.spec, "monitor")
    approved, required = _read_approved_record(source, store), _get_required_coverages(source.spec)
    manifest = FileManifest.from_spec(source, table_keys=())
    _validate_unchanged(manifest, approved)
    table = _get_table_settings(source.spec, options.table)
    manifest = manifest.with_table(MONITORED, table, Path.cwd())
    with trap_process_exit():
        row_count, streams = scan_stream(manifest, Record(approved, {}).predictor)
    statuses = {
        name: _evaluate_stream(streams[name], coverage, len(required))
        for name, coverage in required.items()
    }
    alarm_rows = {name: row for name, status in statuses.items() if (row := status.first_alarm_row)}
    plot_path = f"monitor/{source.spec.name}.html"
    if options.json:
        print(json.dumps(_summarize_statuses(statuses, row_count)))
    else:
        outcome = "alarm" if alarm_rows else "no alarm"
        print(f"{source.spec.name}: {outcome} in {format_count(row_count, 'row')}.")
        for name, status in statuses.items():
            print(escape_unprintable(f"  {name}: {_format_status(status, row_count)}"))
    store.write_file(plot_path, _render_plots(source.spec.name, statuses))
    if not options.json:
        print(escape_unprintable(f"Plot: {format_path(store.directory / plot_path)}"))
    if alarm_rows:
        raise InputError(
            f"the coverage of {format_list(alarm_rows)} fell below the required coverage, by row "
            f"{min(alarm_rows.values()):,}. Calibrate and test on recent rows, with a "
            "`max_widening` that allows the wider intervals. Run the gate and approve again, and "
            "then monitor a new table.",
            code="monitor-alarm",
        )
    if untested := [name for name, status in statuses.items() if status.coverage is None]:
        raise InputError(
            f"the record serves {format_list(untested)} on none of the rows, so nothing was "
            "tested. Check the units of the inputs and predictions.",
            code="monitor-no-served-rows",
        )


def _read_approved_record(source: SpecFile, store: RecordStore) -> RecordData:
    if source.spec.no_interval:
        raise InputError(
            f"{source.spec.name} has no interval, so there is no coverage to monitor.",
            code="monitor-no-interval",
        )
    if not (approved := resolve_history(source, store, store.directory.parent).approved):
        raise InputError(
            f"{format_path(store.directory / 'approved')} has no record of '{source.spec.name}'. "
            "Run the gate and `pytest-conformal approve` first, or pass --reports.",
            code="monitor-not-approved",
        )
    return approved


def _validate_unchanged(manifest: FileManifest, approved: RecordData) -> None:
    """The spec supplies the model, guard and derived functions, which must be the record's."""
    spec, identity = manifest.source.spec, manifest.model_identity
    changes = diff_requirements(approved.requirements, extract_requirements(spec))
    changed = [change.key for change in changes]
    changed += ["inputs"] if tuple(spec.inputs) != approved.inputs else []
    changed += [] if identity and identity.sha256 == approved.model_sha256 else ["the model"]
    hashes = manifest.compute_hashes()
    sections = [GUARD, *(("outputs", name) for name in spec.derived_outputs)]
    paths = (path for section in sections for path in manifest.code_files.get(section, ()))
    files = dict.fromkeys(map(manifest.to_relative_path, paths))
    changed += [file for file in files if hashes[file] not in approved.files.values()]
    if changed:
        raise InputError(
            f"{format_list(changed)} changed since {approved.name} was approved. Restore the "
            "approved version, or run the gate and approve again.",
            code="monitor-spec-changed",
        )


def _get_required_coverages(spec: Spec) -> dict[str, float]:
    """Take each target's lowest claim, since new rows may resemble any of the claimed splits."""
    required: dict[str, float] = {}
    for split in spec.splits:
        for target in spec.get_claims(split):
            if coverage := spec.get_required_coverage(split, target):
                required[target] = min(coverage, required.get(target, 1))
    return required


def _get_table_settings(spec: Spec, pattern: str) -> Table:
    """Read the table like a split with a claim. Prefer a grouped one, which is conservative."""
    claimed = [split for name, split in spec.splits.items() if spec.has_required_coverage(name)]
    split = next((split for split in claimed if split.grouping), claimed[0])
    return Table.model_construct(
        data=(pattern,), rows=split.rows, group=split.group, drop_missing=split.drop_missing
    )


def _evaluate_stream(
    stream: CoverageStream, required_coverage: float, target_count: int
) -> _TargetStatus:
    log_e_values = compute_log_e_values(stream.coverages, required_coverage)
    index = find_first_alarm(log_e_values, target_count)
    alarm_row = None if index is None else int(stream.row_numbers[index])
    return _TargetStatus(stream, required_coverage, log_e_values, alarm_row)


def _summarize_statuses(statuses: dict[str, _TargetStatus], row_count: int) -> dict[str, object]:
    alarm_rows = [status.first_alarm_row for status in statuses.values() if status.first_alarm_row]
    outputs = {
        name: {
            "alarm": bool(status.first_alarm_row),
            "first_alarm_row": status.first_alarm_row,
            "coverage": status.coverage,
            "required": status.required_coverage,
            "rows": status.stream.served_row_count,
        }
        for name, status in statuses.items()
    }
    return {
        "alarm": bool(alarm_rows),
        "first_alarm_row": min(alarm_rows, default=None),
        "rows": row_count,
        "outputs": outputs,
    }


def _format_status(status: _TargetStatus, row_count: int) -> str:
    if status.coverage is None:
        return "no row is served"
    text = (
        f"coverage {status.coverage:.3f} overall; at least {status.required_coverage:g} is required"
    )
    if excluded_count := row_count - status.stream.served_row_count:
        text += f"; {format_count(excluded_count, 'row')} excluded"
    return text + (f"; alarm at row {status.first_alarm_row:,}" if status.first_alarm_row else "")


def _render_plots(spec_name: str, statuses: dict[str, _TargetStatus]) -> str:
    threshold, plots = compute_log_threshold(len(statuses)) / math.log(10), []
    observed = [name for name, status in statuses.items() if status.coverage is not None]
    observed.sort(key=lambda name: -statuses[name].log_e_values.max())
    for name in observed[:_MAX_PLOTTED_TARGET_COUNT]:
        status, stream = statuses[name], statuses[name].stream
        starts, row_numbers = _split_into_blocks(stream, _COVERAGE_POINT_COUNT)
        sizes = np.diff(starts, append=len(stream.coverages))
        coverages = np.add.reduceat(stream.coverages, starts) / sizes
        plots.append(
            Plot(
                name,
                "row",
                "coverage",
                (Series("", row_numbers, tuple(coverages.tolist())),),
                "The coverage of consecutive blocks of rows. The dashed line is the required one.",
                reference_line=status.required_coverage,
                y_axis_includes=(1,),
            )
        )
        starts, row_numbers = _split_into_blocks(stream, _EVIDENCE_POINT_COUNT)
        evidence = np.maximum.reduceat(status.log_e_values, starts) / math.log(10)
        # Evidence keeps growing after an alarm, which would make the threshold unreadable.
        plots.append(
            Plot(
                name,
                "row",
                "evidence (log10 of the e-value)",
                (Series("", row_numbers, tuple(evidence.clip(max=3 * threshold).tolist())),),
                "The evidence that coverage has fallen. Reaching the dashed line raises an alarm.",
                reference_line=threshold,
            )
        )
    return render_plot_document(f"Coverage monitor: {spec_name}", plots)


def _split_into_blocks(
    stream: CoverageStream, max_count: int
) -> tuple[IntArray, tuple[float, ...]]:
    """Return each block's first index, and its last row number."""
    count = len(stream.coverages)
    edges = np.linspace(0, count, min(count, max_count) + 1).astype(np.int64)
    return edges[:-1], tuple(stream.row_numbers[edges[1:] - 1].tolist())
