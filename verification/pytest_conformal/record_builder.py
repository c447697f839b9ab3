"""Builds a spec's record from its scan results and its cases."""

import hashlib
import json
import platform
from contextlib import suppress
from copy import replace
from functools import cache
from importlib.metadata import PackageNotFoundError, version

import numpy as np
from msgspec import UNSET, UnsetType
from msgspec.structs import asdict

from pytest_conformal.arrays import map_row_blocks, transform_rows
from pytest_conformal.conformal.limits import Limits
from pytest_conformal.io.hashes import compute_model_identity
from pytest_conformal.records.cases import CaseResult
from pytest_conformal.records.certificate import Certificate
from pytest_conformal.records.metrics import CoverageMetrics
from pytest_conformal.records.schema import (
    BinEntry,
    CalibrationEntry,
    DerivedEntry,
    GuardEntry,
    JointEntry,
    LevelEntry,
    ModelEntry,
    ModelKind,
    OutputEntry,
    RecordData,
    TableEntry,
    WaiverEntry,
)
from pytest_conformal.resources import GUARD, MODEL
from pytest_conformal.scan.fingerprints import compute_fingerprint
from pytest_conformal.scan.interval_summary import summarize_intervals
from pytest_conformal.scan.reader import TableSummary
from pytest_conformal.scan.results import LabelledTable, ScanResults
from pytest_conformal.spec.requirements import extract_requirements
from pytest_conformal.spec.schema import JOINT, Spec

_RECORDED_DISTRIBUTIONS = (
    "pytest-conformal",
    "mapie",
    "numpy",
    "scipy",
    "scikit-learn",
    "onnxruntime",
    "pyarrow",
    "pytest",
)


def build_record(results: ScanResults, certificate: Certificate) -> RecordData:
    """`certificate` must contain all of the spec's cases."""
    spec, model_sha256, training = results.spec, results.model_sha256, results.training
    predictor = results.calibration.predictor if spec.calibration else None
    input_kinds = predictor.region.inputs if predictor else {}
    residuals = predictor.error_sample.errors if predictor else {}
    lower_bounds = _collect_lower_bounds(spec, certificate.coverage_cases)
    has_calibration_table = predictor and not spec.is_uncalibrated
    is_rejected = certificate.verdict == "rejected"
    return RecordData(
        name=spec.name,
        verdict="rejected" if is_rejected else "no-interval" if spec.no_interval else "certified",
        coverage_lower_bound=certificate.shown,
        use=spec.use,
        label_source=spec.labels,
        model_sha256=model_sha256,
        model=_build_model_entry(results),
        spec_sha256=results.source.sha256,
        files=results.file_hashes,
        in_memory=bool(results.source.objects),
        no_interval=spec.no_interval,
        confidence=None if spec.no_interval else float(spec.confidence),
        inputs=tuple(spec.inputs),
        input_kinds={name: kind for name, kind in input_kinds.items() if not kind.is_plain},
        input_ranges=_compute_input_ranges(results) if predictor else {},
        domain=dict(spec.domain),
        tested_ranges=predictor.region.domain if predictor and not spec.domain else {},
        guard=_build_guard_entry(results),
        training=_build_table_entry(results, training) if training else None,
        calibration=_build_calibration_entry(results) if has_calibration_table else None,
        splits={
            name: _build_labelled_table_entry(results, split.table)
            for name, split in results.splits.items()
            if spec.has_held_out_data
        },
        outputs={
            name: replace(
                _build_output_entry(results, name, lower_bounds[name]),
                extra_levels=_build_level_entries(results, certificate, name) or UNSET,
            )
            for name in residuals
        },
        joint=_build_joint_entry(results) if spec.joint else None,
        residuals={
            name: matrix[:, 0] if matrix.shape[1] == 1 else matrix
            for name, matrix in residuals.items()
        }
        or None,
        residual_bins=predictor.error_sample.bin_indices if predictor else {},
        residual_group_ids=predictor.error_sample.group_ids if predictor else None,
        residual_layout=predictor.error_sample.layout if predictor else None,
        requirements=extract_requirements(spec),
        waivers=tuple(
            WaiverEntry(
                case=waiver.case_name,
                model=waiver.model,
                reason=waiver.reason,
                is_expired=not model_sha256.startswith(waiver.model),
            )
            for waiver in spec.waivers
        ),
        versions=_get_versions(),
        cases=tuple(case.to_entry() for case in certificate.cases),
    )


def _collect_lower_bounds(
    spec: Spec, cases: list[tuple[CaseResult, CoverageMetrics]]
) -> dict[str, list[float]]:
    """Return the coverage lower bound of every claim, by output. A joint claim is on all."""
    lower_bounds: dict[str, list[float]] = {name: [] for name in spec.outputs}
    for case, metrics in cases:
        if metrics.required_coverage is not None:
            for name in spec.outputs if spec.joint and case.output == JOINT else [str(case.output)]:
                lower_bounds[name].append(metrics.coverage_lower_bound)
    return lower_bounds


def _compute_input_ranges(results: ScanResults) -> dict[str, Limits]:
    ranges: dict[str, Limits] = {}
    for name, values in results.calibration.table.sample.inputs.items():
        if values.dtype != object:
            extremes = map_row_blocks(
                lambda rows: [np.fmin.reduce(rows, None), np.fmax.reduce(rows, None)], values
            )
            if not np.isnan(extremes).all():
                ranges[name] = float(np.nanmin(extremes)), float(np.nanmax(extremes))
    return ranges


def _build_model_entry(results: ScanResults) -> ModelEntry:
    model, manifest = results.spec.model, results.manifest
    identity, paths = manifest.model_identity, manifest.code_files[MODEL]
    file_kinds: tuple[ModelKind, ...] = ("onnx", "joblib", "booster")
    kind: ModelKind = next((key for key in file_kinds if getattr(model, key)), "python")
    return ModelEntry(
        kind="memory" if not identity else "stored" if model.sha256 else kind,
        hash_verified=bool(identity and paths),
        returns=model.returns,
        files=tuple(map(manifest.to_relative_path, paths)),
        digests=dict(identity.files) if identity else {},
        function=identity.function if identity else None,
        packages=results.surrogate.loader.get_model_packages(),
    )


def _build_guard_entry(results: ScanResults) -> GuardEntry | None:
    if not (guard := results.spec.guard):
        return None
    settings = guard.model_dump(include={"box", "column", "python"}, exclude_none=True)
    settings_sha256 = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    paths = results.manifest.code_files[GUARD]
    # The function's name is not hashed, since `python` stores it.
    identity = compute_model_identity(paths) if paths else None
    return GuardEntry(
        box=guard.box,
        column=guard.column,
        python=guard.python,
        takes=results.surrogate.loader.guard_takes,
        sha256=identity.sha256 if identity else settings_sha256,
        verified=guard.column is None,
        files=dict(identity.files) if identity else {},
    )


def _build_derived_entry(results: ScanResults, output: str) -> DerivedEntry | UnsetType:
    if not (function := results.spec.outputs[output].derived):
        return UNSET
    identity = compute_model_identity(results.manifest.code_files["outputs", output])
    return DerivedEntry(python=function, sha256=identity.sha256, files=dict(identity.files))


def _build_table_entry(results: ScanResults, summary: TableSummary) -> TableEntry:
    manifest = results.manifest
    files = tuple(map(manifest.to_relative_path, manifest.list_table_files(summary.key)))
    digests = " ".join(sorted(results.file_hashes[file] for file in files))
    return TableEntry(
        row_count=summary.row_count,
        group_count=len(summary.group_names) if summary.settings.grouping else None,
        dropped_row_count=summary.dropped_row_count,
        digest=hashlib.sha256(digests.encode()).hexdigest() if files else None,
        files=files,
        description=getattr(summary.settings, "about", None),
    )


def _build_labelled_table_entry(results: ScanResults, table: LabelledTable) -> TableEntry:
    spec = results.spec
    return replace(
        _build_table_entry(results, table.summary),
        row_count=table.row_count,
        excluded_row_count=table.excluded_row_count,
        out_of_range_count=table.range_counts.outside_count,
        predictions_checksum=table.predictions_checksum if spec.has_stored_predictions else None,
        prediction_sketch=table.prediction_sketch or UNSET,
        fingerprint=compute_fingerprint(spec, table),
    )


def _build_calibration_entry(results: ScanResults) -> CalibrationEntry:
    calibration = results.calibration
    guarantee, group_ids = calibration.guarantee, calibration.group_ids
    guarantee_name = "new-run" if guarantee.per_group else "marginal"
    target_entry = None
    if calibration.shift:
        guarantee_name, target = "estimated weights", calibration.shift.target
        target_entry = replace(
            _build_table_entry(results, target.summary),
            row_count=target.accepted_row_count,
            excluded_row_count=target.summary.row_count - target.accepted_row_count,
        )
    # The counts are those of the target with the fewest calibration rows.
    smallest = max(calibration.targets.values(), key=lambda target: target.fit_row_count)
    entry = _build_labelled_table_entry(results, calibration.table)
    entry = replace(entry, row_count=entry.row_count - smallest.fit_row_count)
    if smallest.fit_row_count and group_ids is not None:
        group_count = len(np.unique(smallest.select_calibration_rows(group_ids)))
        entry = replace(entry, group_count=group_count)
    probability = guarantee.probability
    return CalibrationEntry(
        **asdict(entry),
        guarantee={"probability": probability} if probability else guarantee_name,
        is_valid_for_new_group=None if group_ids is None else guarantee.per_group,
        binning=calibration.predictor.binning,
        fit_row_count=smallest.fit_row_count,
        target_distribution=target_entry,
    )


def _build_joint_entry(results: ScanResults) -> JointEntry:
    joint = results.calibration.targets[JOINT]
    scalars = {name: scale for name, scale in joint.scales.items() if len(scale.scales) == 1}
    return JointEntry(
        offsets={name: float(scale.offsets[0]) for name, scale in scalars.items()},
        scales={name: float(scale.scales[0]) for name, scale in scalars.items()},
        fit_row_count=joint.fit_row_count,
    )


def _build_output_entry(results: ScanResults, name: str, lower_bounds: list[float]) -> OutputEntry:
    spec, calibration = results.spec, results.calibration
    settings, interval = spec.outputs[name], calibration.get_interval(name)
    method, widths = interval.method, calibration.compute_widths(name)
    is_array = bool(method.grid.shape)
    bin_calibrations = calibration.targets[JOINT if spec.joint else name].bins
    threshold_matrix = interval.thresholds.to_matrix()
    has_matrix = is_array or method.score.tail_count > 1
    thresholds = [None if has_matrix else float(row[0]) for row in threshold_matrix]
    # Without bins, `widths.bins` is empty and the other two lists have one element.
    bins = tuple(
        BinEntry(
            bin_name=bin_name,
            half_width=half_width.median,
            mean_half_width=half_width.mean,
            row_count=bin_calibration.row_count,
            rank=bin_calibration.rank,
            threshold=threshold,
            is_served=index not in interval.untested_bins,
        )
        for index, ((bin_name, half_width), bin_calibration, threshold) in enumerate(
            zip(widths.bins.items(), bin_calibrations, thresholds, strict=False)
        )
    )
    has_single_rank = not (bins or spec.is_uncalibrated or settings.is_pointwise)
    cover = settings.cover or ("whole" if spec.joint else "cells")
    point_predictions = calibration.table.sample.outputs[name].prediction.point_prediction
    row_means = transform_rows(lambda rows: rows.mean(axis=1), point_predictions)
    return OutputEntry(
        transform=settings.transform,
        score=settings.score,
        stored_tails=settings.tails,
        unit=settings.unit,
        bounds=settings.bounds,
        tested_range=interval.tested_range,
        model_names=settings.component_names,
        derived=_build_derived_entry(results, name),
        is_claimed=bool(lower_bounds),
        coverage_lower_bound=min(lower_bounds, default=None),
        rank=bin_calibrations[0].rank if has_single_rank else None,
        threshold=None if bins else thresholds[0],
        half_width=widths.overall.median,
        mean_half_width=widths.overall.mean,
        typical_prediction=float(method.to_physical(np.median(row_means))),
        bins=bins or None,
        prediction_binning=method.prediction_binning,
        cover=cover if method.grid.row_shape else None,
        grid=method.grid,
        scale_model=method.score.scale_model,
        cell_thresholds=threshold_matrix if has_matrix else None,
        summary=summarize_intervals(calibration, name),
    )


def _build_level_entries(
    results: ScanResults, certificate: Certificate, output: str
) -> tuple[LevelEntry, ...]:
    entries = []
    for level, calibration in results.calibration.extra_levels.items():
        cases = [
            case for case in certificate.extra_level_cases if case[1].confidence == float(level)
        ]
        lower_bounds = _collect_lower_bounds(results.spec, cases)[output]
        interval = calibration.get_interval(output)
        entries.append(
            LevelEntry(
                confidence=float(level),
                coverage_lower_bound=min(lower_bounds, default=None),
                half_width=interval.typical_half_width,
                thresholds=interval.thresholds.to_matrix(),
            )
        )
    return tuple(entries)


@cache
def _get_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _RECORDED_DISTRIBUTIONS:
        with suppress(PackageNotFoundError):  # onnxruntime is optional
            versions[name] = version(name)
    return versions
