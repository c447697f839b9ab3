"""Checks whether the intervals or the spec's requirements changed since the approved record."""

import math
from collections.abc import Callable, Iterator, Sequence
from copy import replace
from functools import cache, partial

import msgspec
import numpy as np
from msgspec.structs import asdict

from pytest_conformal.arrays import IntArray
from pytest_conformal.checks.base import Case, CheckResult
from pytest_conformal.checks.interval_comparison import Comparison, Statistic, build_comparisons
from pytest_conformal.errors import InputError
from pytest_conformal.record_diff import WidthChange
from pytest_conformal.records.cases import Diagnostic
from pytest_conformal.records.schema import History, RecordData
from pytest_conformal.scan.recalibration import (
    can_restore_level,
    can_restore_transform,
    get_interval_keys,
    recalibrate_as_approved,
)
from pytest_conformal.scan.results import Calibration, ScanResults
from pytest_conformal.spec.requirements import Change, diff_requirements, extract_requirements
from pytest_conformal.spec.schema import Spec
from pytest_conformal.stats.widening import compute_widening_p_values

_MAX_NOISE_ALLOWANCE = 0.5  # the widening beyond `max_widening` that sampling noise can excuse
_ROUNDING_TOLERANCE = 1e-4  # of the values in a record's summary


class RequirementsMetrics(msgspec.Struct, frozen=True, kw_only=True):
    changes: tuple[Change, ...]
    approved_model_sha256: str


class Widening(WidthChange, frozen=True):
    """`bin_name` is the bin or cell, or None for all rows."""

    statistic: Statistic
    p_value: float  # of the hypothesis that the widening is at most `max_widening`


class RegressionMetrics(msgspec.Struct, frozen=True, kw_only=True):
    half_width: float
    approved_model_sha256: str
    max_widening: float
    approved_half_width: float | None = None
    widening: float | None = None
    overall: WidthChange | None = msgspec.field(default=None, name="whole")
    worst_bin: WidthChange | None = None
    interval_score: WidthChange | None = None
    # For each statistic: the overall one if it fails, and the worst bin or cell that fails.
    failures: tuple[Widening, ...] = ()
    # The changes that give the served half-widths different meanings.
    incomparable_changes: tuple[Change, ...] = msgspec.field(default=(), name="incomparable")


def declare_cases(spec: Spec, history: History) -> Iterator[Case]:
    if history.approved:
        for name in spec.outputs if spec.calibration else ():
            yield Case("regression", ("outputs", name), output=name)
        yield Case("regression", ())


def evaluate_cases(cases: Sequence[Case], results: ScanResults) -> Iterator[CheckResult]:
    approved = results.history.approved
    assert approved
    changes = diff_requirements(approved.requirements, extract_requirements(results.spec))
    recalibrate = cache(
        partial(recalibrate_as_approved, results.surrogate, approved, results.executor)
    )
    for case in cases:
        if case.output:
            yield _evaluate_output(case.output, approved, changes, results, recalibrate)
        else:
            yield _evaluate_requirements(approved, changes)


def _evaluate_requirements(approved: RecordData, changes: list[Change]) -> CheckResult:
    metrics = RequirementsMetrics(
        changes=tuple(sorted(changes, key=lambda change: not change.is_loosened)),
        approved_model_sha256=approved.model_sha256,
    )
    if not changes:
        message = "the spec's requirements are unchanged since approval."
        return CheckResult("pass", Diagnostic("regression-spec-unchanged", message), metrics)
    message = f"the spec changed since approval: {'; '.join(map(str, metrics.changes))}."
    return CheckResult("measured", Diagnostic("regression-spec-changed", message), metrics)


def _evaluate_output(
    output: str,
    approved: RecordData,
    changes: list[Change],
    results: ScanResults,
    recalibrate: Callable[[], Calibration],
) -> CheckResult:
    spec, calibration = results.spec, results.calibration
    metrics = RegressionMetrics(
        half_width=calibration.compute_widths(output).overall.median,
        approved_model_sha256=approved.model_sha256,
        max_widening=spec.max_widening,
    )
    if not (approved_output := approved.outputs.get(output)):
        message = f"{output} has no interval in the approved record."
        return CheckResult("measured", Diagnostic("regression-new-output", message), metrics)
    changed = tuple(change for change in changes if change.key in get_interval_keys(output))
    metrics = replace(
        metrics, approved_half_width=approved_output.half_width, incomparable_changes=changed
    )
    if not can_restore_transform(spec, approved, output):
        reason = "The model returns values or a std in the units of the new transform."
        return _build_incomparable_result(output, reason, metrics)
    if not can_restore_level(spec, approved, output):
        reason = "Under `calibration: none`, the model's quantiles give no other interval."
        return _build_incomparable_result(output, reason, metrics)
    if changed:
        try:
            calibration = recalibrate()
        except InputError as error:
            reason = f"Calibration with the approved settings failed: {error}"
            return _build_incomparable_result(output, reason, metrics)
    comparisons = build_comparisons(approved, calibration, output)
    # A single bound moves away from the prediction when a retrain merely removes a bias.
    tested = comparisons[1:] if calibration.get_interval(output).method.score.is_one_sided else None
    alpha = spec.false_alarm / len(spec.outputs)
    return _evaluate_comparisons(output, comparisons, tested or comparisons, alpha, metrics)


def _build_incomparable_result(output: str, reason: str, metrics: RegressionMetrics) -> CheckResult:
    changes = " and ".join(map(str, metrics.incomparable_changes))
    diagnostic = Diagnostic(
        "regression-incomparable",
        f"{output} cannot be compared with the approved record, because {changes}. {reason}",
        "The intervals cannot be compared with the approved ones",
        f"Review the half-widths, and accept them with a waiver of regression[{output}].",
    )
    return CheckResult("inconclusive", diagnostic, metrics)


def _evaluate_comparisons(
    output: str,
    comparisons: list[Comparison],
    tested: list[Comparison],
    alpha: float,
    metrics: RegressionMetrics,
) -> CheckResult:
    failures, unresolved = [], []
    for comparison in tested:
        failed, excused = _find_widenings(comparison, metrics.max_widening, alpha / len(tested))
        failures += failed
        unresolved += excused
    overall, interval_score = (_get_change(comparison, 0) for comparison in comparisons)
    bin_indices = range(1, 1 + len(comparisons[0].bin_names))
    bin_changes = (_get_change(comparisons[0], index) for index in bin_indices)
    metrics = replace(
        metrics,
        widening=overall.widening,
        overall=overall,
        worst_bin=max(bin_changes, key=lambda change: change.widening, default=None),
        interval_score=interval_score,
        failures=tuple(failures),
    )
    limit = f"`max_widening` allows {100 * metrics.max_widening:+g}%"
    if failures:
        message = f"{output} has {'; '.join(map(_format_widening, failures))}; {limit}."
    else:
        change = _get_change(tested[0], 0)
        statistic = "a half-width" if tested[0].statistic == "half-width" else "an interval score"
        message = f"{output} has {statistic} of {_format_change(change)}; {limit}."
        if change.widening > metrics.max_widening:
            message += " The excess is not statistically significant."
    if metrics.incomparable_changes:
        changes = " and ".join(map(str, metrics.incomparable_changes))
        message += f" It was calibrated with the approved settings for this, because {changes}."
    warnings = [
        f"{output} has {_format_widening(widening)}, which sampling noise can explain."
        for widening in ([] if failures else unresolved[:1])
    ]
    diagnostic = Diagnostic(
        "regression-widened" if failures else "regression-pass",
        message,
        "The half-width or interval score increased since approval",
        "Fix the model, or accept the change with a waiver or a larger `max_widening`.",
        tuple(warnings),
    )
    return CheckResult("fail" if failures else "pass", diagnostic, metrics)


def _find_widenings(
    comparison: Comparison, max_widening: float, alpha: float
) -> tuple[list[Widening], list[Widening]]:
    """Return the widenings that fail, and the worst one above the cap that does not fail.

    The bins and cells share half of `alpha`, with a Bonferroni correction.
    """
    approved, current = comparison.approved, comparison.current
    alphas = np.full(len(current.values), alpha)
    if local_count := len(alphas) - 1:
        alphas[0], alphas[1:] = alpha / 2, alpha / 2 / local_count
    max_ratio = (1 + max_widening) * (1 + _ROUNDING_TOLERANCE)
    p_values = compute_widening_p_values(approved, current, max_ratio)
    capped_mask = current.values > (max_ratio + _MAX_NOISE_ALLOWANCE) * approved.values
    # An equal model often exceeds the cap in a small bin or in one of many cells. There the cap
    # therefore applies only to a value that has increased significantly.
    increased_mask = compute_widening_p_values(approved, current, 1) < alphas
    increased_mask[0] = True
    failed_mask = (p_values < alphas) | (capped_mask & increased_mask)

    def select_worst(indices: IntArray) -> list[Widening]:
        return [
            Widening(
                **asdict(_get_change(comparison, i)),
                statistic=comparison.statistic,
                p_value=float(p_values[i]),
            )
            for i in indices[np.argsort(p_values[indices], kind="stable")[:1]].tolist()
        ]

    failed = np.flatnonzero(failed_mask)
    return (
        select_worst(failed[failed == 0]) + select_worst(failed[failed > 0]),
        select_worst(np.flatnonzero(capped_mask & ~failed_mask)),
    )


def _get_change(comparison: Comparison, index: int) -> WidthChange:
    approved, current = comparison.approved.values[index], comparison.current.values[index]
    return WidthChange(comparison.describe_location(index), float(approved), float(current))


def _format_widening(widening: Widening) -> str:
    location = f" at {widening.bin_name}" if widening.bin_name else ""
    return f"a mean {widening.statistic}{location} of {_format_change(widening)}"


def _format_change(change: WidthChange) -> str:
    percentage = f" ({change.widening:+.1%})" if math.isfinite(change.widening) else ""
    return (
        f"{change.current_half_width:.3g}, against the approved "
        f"{change.approved_half_width:.3g}{percentage}"
    )
