"""Probes the guard with inputs that are non-finite or outside the domain."""

from dataclasses import dataclass

import numpy as np

from pytest_conformal.arrays import BoolArray, InputArrays, concatenate_rows, count_rows, take_rows
from pytest_conformal.errors import InputError
from pytest_conformal.scan.results import ScanResults
from pytest_conformal.spec.schema import Spec

_BASE_ROW_COUNT = 16
_OUT_OF_DOMAIN_OFFSETS = (0.01, 0.5, 100.0)  # as multiples of an input's range


@dataclass(frozen=True)
class GuardProbeResult:
    probe_count: int
    accepted_count: int = 0
    accepted_example: dict[str, object] | None = None
    accepts_all_invalid_row: bool = False  # the row in which every numeric input is invalid
    is_deterministic: bool = True
    error_message: str | None = None  # if the guard raised an exception on the probes


def probe_guard(results: ScanResults) -> GuardProbeResult:
    """Check that the guard still accepts calibration rows, then call it on invalid variants."""

    def compute_guard_mask(inputs: InputArrays) -> BoolArray:
        with np.errstate(all="ignore"):
            return np.asarray(results.surrogate.region.compute_guard_mask(inputs))

    valid_rows = take_rows(dict(results.calibration.table.sample.inputs), slice(_BASE_ROW_COUNT))
    row_count = count_rows(valid_rows)
    single_rows = (take_rows(valid_rows, slice(row, row + 1)) for row in range(row_count))
    if not all(compute_guard_mask(batch).all() for batch in (valid_rows, *single_rows)):
        return GuardProbeResult(row_count, is_deterministic=False)
    if not (batches := _build_invalid_rows(results.spec, valid_rows)):
        return GuardProbeResult(probe_count=0)
    invalid_rows = concatenate_rows(batches)
    probe_count = count_rows(invalid_rows)
    try:
        accepted_mask = compute_guard_mask(invalid_rows)
    except InputError as error:
        return GuardProbeResult(probe_count, error_message=str(error))
    if not accepted_mask.any():
        return GuardProbeResult(probe_count)
    row = accepted_mask.argmax()
    return GuardProbeResult(
        probe_count,
        accepted_count=int(accepted_mask.sum()),
        accepted_example={
            name: str(np.ravel(values[row])[0]) for name, values in invalid_rows.items()
        },
        accepts_all_invalid_row=bool(accepted_mask[0]),
    )


def _build_invalid_rows(
    spec: Spec, valid_rows: dict[str, np.ndarray]
) -> list[dict[str, np.ndarray]]:
    """Return one row with every numeric input invalid, then batches with one invalid input each."""
    invalid_values = {}
    for name, settings in spec.inputs.items():
        if not settings.is_category:
            invalid_values[name] = [*([] if settings.missing else [np.nan]), np.inf, -np.inf]
        if name in spec.domain:
            lower, upper = spec.domain[name]
            offsets = [(upper - lower or 1.0) * factor for factor in _OUT_OF_DOMAIN_OFFSETS]
            invalid_values[name] += [lower - offset for offset in offsets]
            invalid_values[name] += [upper + offset for offset in offsets]
    if not invalid_values:
        return []
    all_invalid = valid_rows | {
        name: np.full_like(valid_rows[name], values[0]) for name, values in invalid_values.items()
    }
    single_invalid = [
        valid_rows | {name: np.full_like(valid_rows[name], value)}
        for name, values in invalid_values.items()
        for value in values
    ]
    return [take_rows(all_invalid, slice(1)), *single_invalid]
