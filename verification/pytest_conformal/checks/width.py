"""Checks that the interval is informative, since calibration gives any model its coverage."""

import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction

import msgspec
import numpy as np

from pytest_conformal.arrays import FloatArray, iter_blocks, map_cell_blocks
from pytest_conformal.checks.base import Case, CheckResult
from pytest_conformal.errors import format_list
from pytest_conformal.output_mismatch import OutputMismatch, find_output_mismatches
from pytest_conformal.records.cases import Diagnostic, Verdict
from pytest_conformal.records.schema import History
from pytest_conformal.scan.results import ScanResults
from pytest_conformal.spec.schema import Spec
from pytest_conformal.stats.paired_tests import compare_with_constant

_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)


class BinWidth(msgspec.Struct, frozen=True):
    bin_name: str = msgspec.field(name="bin")
    mean_half_width: float = msgspec.field(name="half_width")


class MismatchMetrics(msgspec.Struct, frozen=True):
    description: str = msgspec.field(name="cause")
    hint: str = msgspec.field(name="remedy")
    mean_error: float | None


class WidthMetrics(msgspec.Struct, frozen=True, kw_only=True):
    median_half_width: float = msgspec.field(name="half_width")
    mean_half_width: float
    max_half_width: float | None
    widest_bin: BinWidth | None
    constant_half_width: float
    mean_error: float
    constant_mean_error: float
    r_squared: float = msgspec.field(name="explained")
    mismatch: MismatchMetrics | None = msgspec.field(name="misreading")


def declare_cases(spec: Spec, history: History) -> Iterator[Case]:
    for name in spec.outputs if spec.calibration else ():
        yield Case("width", ("outputs", name, "max_half_width"), output=name)


def evaluate_cases(cases: Sequence[Case], results: ScanResults) -> Iterator[CheckResult]:
    mismatches = find_output_mismatches(results)
    for case in cases:
        yield _evaluate_output(case.output, results, mismatches.get(case.output))


def _evaluate_output(
    output: str, results: ScanResults, mismatch: OutputMismatch | None
) -> CheckResult:
    table, widths = results.calibration.table, results.calibration.compute_widths(output)
    labels, prediction = (
        table.sample.outputs[output].labels,
        table.sample.outputs[output].prediction,
    )
    comparison = compare_with_constant(
        labels, prediction.point_prediction, table.sample.group_ids, table.duplication_factor
    )
    bin_widths = (BinWidth(name, width.mean) for name, width in widths.bins.items())
    widest_bin = max(bin_widths, key=lambda width: width.mean_half_width, default=None)
    verdict: Verdict = comparison.outcome
    if (max_half_width := results.spec.outputs[output].max_half_width) is not None:
        half_width = widest_bin.mean_half_width if widest_bin else widths.overall.mean
        verdict = "pass" if half_width <= max_half_width else "fail"
    corrected_error = (mismatch and mismatch.mean_error) or 0
    if verdict == "fail" and corrected_error > comparison.constant_mean_error:
        mismatch = None  # the corrected predictions would also be worse than a constant
    metrics = WidthMetrics(
        median_half_width=widths.overall.median,
        mean_half_width=widths.overall.mean,
        max_half_width=max_half_width,
        widest_bin=widest_bin,
        constant_half_width=_compute_constant_half_width(labels, results.spec.confidence),
        mean_error=comparison.mean_error,
        constant_mean_error=comparison.constant_mean_error,
        r_squared=comparison.r_squared,
        mismatch=MismatchMetrics(mismatch.description, mismatch.hint, mismatch.mean_error)
        if mismatch
        else None,
    )
    if leakage := _diagnose_label_leakage(output, results):
        return CheckResult("error", leakage, metrics)
    if mismatch:
        return CheckResult("fail", _describe_mismatch(mismatch, comparison.mean_error), metrics)
    return CheckResult(verdict, _build_diagnostic(output, verdict, metrics), metrics)


def _diagnose_label_leakage(output: str, results: ScanResults) -> Diagnostic | None:
    method, table_names = results.surrogate.methods[output], []
    for table in results.labelled_tables:
        sampled = table.sample.outputs[output]
        pair = sampled.labels, sampled.prediction.point_prediction
        with np.errstate(all="ignore"):  # the rounding may precede or follow the transform
            if _is_float32_copy(*pair, np.asarray) or _is_float32_copy(*pair, method.to_physical):
                table_names.append(table.summary.name)
    if not table_names:
        return None
    return Diagnostic(
        "width-predictions-equal-labels",
        f"the predictions of {output} equal its labels, to within float32 rounding, throughout "
        f"{format_list(table_names)}.",
        "The predictions are copies of the labels",
        "Check that no label reaches the model or a prediction column. If the model is exact, "
        f"state that in a waiver of width[{output}].",
    )


def _is_float32_copy(
    labels: FloatArray, predictions: FloatArray, convert: Callable[[FloatArray], FloatArray]
) -> bool:
    """Constant labels are exempt: a model predicts them exactly without having seen them."""
    first_row, is_varying = convert(labels[:1]), False
    for rows in iter_blocks(*labels.shape):
        block = convert(labels[rows])
        tolerances = _FLOAT32_EPSILON * np.abs(block)
        if not (np.abs(convert(predictions[rows]) - block) <= tolerances).all():
            return False
        is_varying = is_varying or bool((np.abs(block - first_row) > tolerances).any())
    return is_varying


def _compute_constant_half_width(labels: FloatArray, confidence: Fraction) -> float:
    """Return half of the shortest interval with `confidence` of the labels, averaged over cells."""
    covered_count = math.ceil(confidence * len(labels))

    def compute_min_widths(cells: slice) -> FloatArray:
        ordered = np.sort(labels[:, cells], axis=0)
        window_widths = ordered[covered_count - 1 :] - ordered[: len(labels) - covered_count + 1]
        return np.asarray(window_widths.min(axis=0))

    return float(np.concatenate(map_cell_blocks(compute_min_widths, *labels.shape)).mean()) / 2


def _describe_mismatch(mismatch: OutputMismatch, mean_error: float) -> Diagnostic:
    message = mismatch.description
    if mismatch.mean_error is not None:
        message += f" (mean error {mismatch.mean_error:.3g}, against {mean_error:.3g})"
    title = "The model's outputs do not match the spec"
    return Diagnostic(f"width-{mismatch.kind}", f"{message}.", title, mismatch.hint)


def _build_diagnostic(output: str, verdict: Verdict, metrics: WidthMetrics) -> Diagnostic:
    message = f"{output} has a mean half-width of {metrics.mean_half_width:.3g}"
    if metrics.max_half_width is not None:
        if widest_bin := metrics.widest_bin:
            message += f", and of {widest_bin.mean_half_width:.3g} where {widest_bin.bin_name}"
        return Diagnostic(
            "width-pass" if verdict == "pass" else "width-too-wide",
            f"{message}; `max_half_width` is {metrics.max_half_width:g}.",
            "The prediction intervals are too wide",
            "Improve the model, or increase `max_half_width`.",
        )
    message += (
        f". Its mean error is {metrics.mean_error:.3g}, against the best constant's "
        f"{metrics.constant_mean_error:.3g}, and its R² is {metrics.r_squared:.3g}."
    )
    if verdict == "pass":
        return Diagnostic("width-pass", message)
    if verdict == "inconclusive":
        return Diagnostic(
            "width-inconclusive",
            f"{message} The improvement over a constant is not statistically significant.",
            "The sample is too small for a verdict",
            "Calibrate on more data, check the order of `inputs`, or set `max_half_width`.",
        )
    return Diagnostic(
        "width-no-skill",
        message,
        "The model is no better than a constant",
        "The model does not outperform a constant. Check the order and units of `inputs`, and fix "
        "the model; or set `max_half_width`.",
    )
