"""`pytest-conformal drift`: estimate a spec's coverage on unlabelled inputs."""

import json
from argparse import Namespace
from pathlib import Path

import numpy as np

from pytest_conformal.arrays import FloatArray
from pytest_conformal.conformal.calibration import TargetCalibration
from pytest_conformal.coverage.support import (
    compute_covered_fractions,
    compute_support_overlap,
    find_unseen_inputs,
    format_labeling_hint,
    format_support_overlap,
)
from pytest_conformal.errors import InputError, escape_unprintable
from pytest_conformal.exits import trap_process_exit
from pytest_conformal.records.metrics import ShiftedInput
from pytest_conformal.resources import DRIFT, FileManifest
from pytest_conformal.scan.calibration import calibrate_table
from pytest_conformal.scan.results import Calibration
from pytest_conformal.scan.shift import CovariateShift, estimate_shift, find_shifted_inputs
from pytest_conformal.scan.tables import infer_array_grids
from pytest_conformal.spec.loading import load_spec
from pytest_conformal.spec.schema import Spec
from pytest_conformal.spec.variable_size import raise_if_variable_size
from pytest_conformal.surrogate import Surrogate


def run_command(options: Namespace) -> None:
    with trap_process_exit():
        spec, calibration, shift = _scan_tables(options.spec, options.states)
    overlap, weights = compute_support_overlap(calibration, shift), shift.weights.calibration
    coverage = {
        name: _estimate_coverage(target, weights) if overlap.is_sufficient else None
        for name, target in calibration.targets.items()
    }
    required = {name: _get_max_required_coverage(spec, name) for name in coverage}
    reference, current = shift.calibration, shift.target
    sample_sizes = reference.independent_count, current.independent_count
    shifts = {
        shifted.input_name: _format_shift(spec, shifted)
        for shifted in find_shifted_inputs(reference.inputs, current.inputs, sample_sizes)
    }
    if not overlap.is_sufficient:  # with few groups or on a grid, the two-sample test lacks power
        for name, fraction in find_unseen_inputs(shift, spec.confidence).items():
            shifts.setdefault(name, f"{fraction:.0%} of the values are outside the calibration")
    excluded_count = current.summary.row_count - current.accepted_row_count
    if options.json:
        result = {
            "effective_rows": round(overlap.effective_sample_size),
            "coverage": coverage,
            "unreached": overlap.out_of_support_fraction,
            "moved": list(shifts),
            "turned_away": excluded_count,
        }
        print(json.dumps(result))
    else:
        print(format_support_overlap(overlap))
        if excluded_count:
            print(f"{excluded_count:,} more rows are excluded, and get no interval.")
        for name, value in coverage.items():
            estimate = "unknown" if value is None else f"estimated at {value:.2f}"
            claim = f"at least {required[name]:g}" if required[name] else "nothing"
            print(escape_unprintable(f"  {name}: coverage {estimate}; {claim} is claimed"))
        if shifts:
            print("Shifted inputs:")
        elif overlap.is_sufficient:
            print("No input has shifted significantly.")
        elif overlap.out_of_support_fraction:
            print("No single input explains the rows outside the support; a combination may.")
        for name, description in shifts.items():
            print(escape_unprintable(f"  {name}: {description}"))
    if not overlap.is_sufficient:
        raise InputError(
            "the coverage cannot be estimated, since the calibration table has insufficient "
            f"overlap with {options.states}. {format_labeling_hint(overlap)}",
            code="drift-insufficient-support",
        )
    estimates = {name: value for name, value in coverage.items() if value is not None}
    if failing := [name for name, value in estimates.items() if value < (required[name] or 0)]:
        raise InputError(
            f"the estimated coverage of {', '.join(failing)} is below the required coverage. "
            "Calibrate `toward` these rows, and label some of them as a test split.",
            code="drift-coverage-too-low",
        )


def _scan_tables(spec_path: Path, pattern: str) -> tuple[Spec, Calibration, CovariateShift]:
    manifest = FileManifest.from_spec(load_spec(spec_path))
    spec = manifest.source.spec
    raise_if_variable_size(spec, "drift")
    if not spec.calibration:
        raise InputError(
            f"{spec.name} has no interval, so there is no coverage to estimate.",
            code="drift-no-interval",
        )
    if spec.is_uncalibrated:
        raise InputError(
            f"{spec.name} has `calibration: none`, but `drift` reweights the calibration table. "
            "Label some of the new rows and run `pytest-conformal monitor`.",
            code="drift-no-calibration",
        )
    manifest = manifest.with_drift_table(pattern, Path.cwd())
    surrogate = Surrogate.from_manifest(manifest, infer_array_grids(manifest))
    shift = estimate_shift(surrogate, DRIFT)
    calibration, _ = calibrate_table(surrogate, {})
    return spec, calibration, shift


def _estimate_coverage(target: TargetCalibration, weights: FloatArray) -> float:
    """Return the weighted fraction of the calibration rows that is covered."""
    covered_fractions, row_weights = compute_covered_fractions(target, weights)
    return round(float(np.average(covered_fractions, weights=row_weights)), 3)


def _get_max_required_coverage(spec: Spec, target: str) -> float | None:
    requirements = (spec.get_required_coverage(split, target) for split in spec.splits)
    return max(filter(None, requirements), default=None)


def _format_shift(spec: Spec, shifted: ShiftedInput) -> str:
    by = spec.calibration.by if spec.calibration else None
    categorical = [name for name, settings in spec.inputs.items() if settings.is_category]
    if shifted.input_name in categorical or (
        by and not by.edges and by.column == shifted.input_name
    ):
        return "the frequencies of its categories differ"
    quartiles = shifted.split_quartiles, shifted.calibration_quartiles
    current, reference = (f"{values[0]:.3g} to {values[2]:.3g}" for values in quartiles)
    return f"interquartile range {current}, against {reference}"
