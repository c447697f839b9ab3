"""The message, hint and warnings of a `coverage` case."""

from collections.abc import Iterator

from pytest_conformal.checks.formatting import (
    LOWER_BOUND_TITLES,
    format_coverage,
    format_fractions,
    format_lower_bound,
)
from pytest_conformal.coverage.nominal import GROUP_MEAN_METHOD
from pytest_conformal.coverage.significance import POINT_TEST_METHOD
from pytest_conformal.errors import format_count, format_list
from pytest_conformal.records.cases import Diagnostic, Verdict
from pytest_conformal.records.metrics import CoverageMetrics
from pytest_conformal.scan.results import ScanResults
from pytest_conformal.spec.schema import Spec

_MAX_SHIFTED_INPUT_COUNT = 3
_NO_HELD_OUT_DATA_WARNING = (
    "No held-out data was tested (`splits: none`), so the bound applies only to inputs that are "
    "distributed like the calibration table, which the model must never have seen."
)
_VERDICT_CODES = {
    "pass": "coverage-pass",
    "measured": "coverage-measured",
    "fail": "coverage-below-required",
    "inconclusive": "coverage-inconclusive",
}
_VIOLATION_CODES_AND_TITLES = {
    "low": ("coverage-too-low", LOWER_BOUND_TITLES["fail"]),
    "high": ("coverage-too-high", "Coverage is higher than claimed"),
    "bin": ("coverage-bin-outside-region", "Coverage is incorrect in a calibration bin"),
    "cell": ("coverage-cells-too-low", "Coverage is too low in part of the array"),
    "slice": ("coverage-slice-too-low", "Coverage is too low in a slice"),
}


def build_diagnostic(
    metrics: CoverageMetrics, verdict: Verdict, results: ScanResults, split_name: str, target: str
) -> Diagnostic:
    split = results.splits[split_name]
    counts = split.get_coverage_counts(target)
    coverage = format_coverage(
        results, split_name, target, counts, *metrics.acceptance_region or ()
    )
    sentences = [coverage + _format_acceptance_region(metrics, split.has_masked_units(target))]
    if metrics.required_coverage is not None and not metrics.violation:
        sentences.append(format_lower_bound(counts, metrics.required_coverage, split.is_grouped))
    miss_rates, slices = _describe_miss_rates(metrics), _describe_slices(metrics)
    sentences += [miss_rates, slices, *_iter_details(metrics)]
    sentences += _iter_explanations(metrics, results)
    has_low_slice = metrics.default_slices and metrics.default_slices.undercovered_count
    secondary = (miss_rates, slices) if slices and not has_low_slice else (miss_rates,)
    if metrics.violation:
        code, title = _VIOLATION_CODES_AND_TITLES[metrics.violation]
        hint = _format_violation_hint(metrics, results.spec, split_name)
    else:
        code, title = _VERDICT_CODES[verdict], LOWER_BOUND_TITLES.get(verdict, "")
        hint = ""
    warnings = [] if results.spec.has_held_out_data else [_NO_HELD_OUT_DATA_WARNING]
    warnings += _iter_warnings(metrics, results, split_name, target) if verdict == "pass" else ()
    message = " ".join(filter(None, sentences))
    return Diagnostic(code, message, title, hint, tuple(warnings), secondary_sentences=secondary)


def _format_acceptance_region(metrics: CoverageMetrics, has_masked_units: bool) -> str:
    """Return the end of the sentence that `format_coverage` starts."""
    region = metrics.acceptance_region
    if not region:
        return "; it is only measured." if metrics.required_coverage is None else "."
    if not metrics.alpha:
        return f"; the spec requires {region[0]:g} to {region[1]:g}."
    outlier = next((bin_coverage for bin_coverage in metrics.bins if bin_coverage.is_outlier), None)
    if metrics.violation == "bin" and outlier and outlier.acceptance_region:
        coverage, lower, upper = format_fractions(
            outlier.covered_count / outlier.total_count, *outlier.acceptance_region
        )
        return (
            f"; but where {outlier.bin_name} it covers {coverage} ({outlier.covered_count:,} of "
            f"{outlier.total_count:,}), and the acceptance region is {lower} to {upper}."
        )
    tested_coverage = metrics.tested_coverage
    coverage, lower, upper = format_fractions(
        metrics.coverage if tested_coverage is None else tested_coverage, *region
    )
    limits = f"{lower} or more" if region[1] == 1 else f"{lower} to {upper}"
    if tested_coverage is None:
        return f"; the acceptance region is {limits}."
    subset = "in the test that includes them" if has_masked_units else "on one row per group"
    if metrics.method == POINT_TEST_METHOD:
        subset = "on one point per independent row"
    if metrics.method == GROUP_MEAN_METHOD:
        subset = "on average over groups" if metrics.group_count else "on average over rows"
    return f"; {subset} it covers {coverage}, and the acceptance region is {limits}."


def _format_violation_hint(metrics: CoverageMetrics, spec: Spec, split_name: str) -> str:
    """Suggest only the fixes that apply to this spec."""
    lower, upper = metrics.acceptance_region or (0, 1)
    if not metrics.alpha:  # the claim is not statistical
        if not lower <= float(spec.confidence) <= upper:
            return (
                f"The `coverage` band excludes `confidence: {float(spec.confidence):g}`. "
                "Change one of them."
            )
        if metrics.expected_range and not metrics.outside_expected_range:
            return (
                "The deviation is within sampling variability, which a fixed band ignores. "
                "Widen the band, or set `coverage: conservative`."
            )
    if metrics.violation == "high" and spec.is_uncalibrated:
        return (
            "If intervals that are wider than needed are acceptable, set `coverage: conservative`."
        )
    if metrics.violation == "high":
        return (
            "If this split is expected to have smaller errors than the calibration data, "
            "set `coverage: conservative`."
        )
    out_of_bounds_fraction = metrics.out_of_bounds_count / metrics.total_count
    if metrics.coverage < lower <= metrics.coverage + out_of_bounds_fraction:
        return "Widen `bounds` to include the labels, or correct those labels."
    if spec.is_uncalibrated:
        return "Fix the model's intervals, or replace `calibration: none` with a calibration table."
    hint = "Calibrate on data from this split's distribution."
    allows_toward = spec.calibration and not (spec.calibration.toward or spec.variable_size_columns)
    if metrics.shifted_inputs and allows_toward:
        hint += " Without new labels, try `calibration.toward`."
    if any(spec.has_required_coverage(name) for name in spec.splits if name != split_name):
        hint += " If the interval is not intended for this distribution, set `coverage: measured`."
    return hint


def _describe_miss_rates(metrics: CoverageMetrics) -> str:
    return (
        f"The miss rate is {metrics.miss_rate_below:.3f} below the interval and "
        f"{metrics.miss_rate_above:.3f} above it."
    )


def _describe_slices(metrics: CoverageMetrics) -> str:
    if not ((slices := metrics.default_slices) and (worst := metrics.worst_slice)):
        return ""
    verb = "are" if slices.undercovered_count > 1 else "is"
    return (
        f"Of {format_count(slices.slice_count, 'slice')}, "
        f"{slices.undercovered_count or 'none'} {verb} "
        f"significantly below {slices.required_coverage:g}; the worst, {worst.description}, "
        f"has {worst.coverage:.3f} ({worst.covered_count:,} of {worst.total_count:,}), and "
        f"the lowest of their lower bounds is {slices.min_lower_bound:.3f}."
    )


def _iter_details(metrics: CoverageMetrics) -> Iterator[str]:
    if region := metrics.undercovered_region:
        cells = format_count(metrics.undercovered_cell_count, "cell")
        yield (
            f"Coverage is significantly too low in {cells}; the largest connected region, "
            f"{region.description}, has {region.coverage:.3f}."
        )
    if (cell := metrics.worst_cell) and metrics.simultaneous_coverage is not None:
        yield (
            f"Simultaneous coverage of all cells is {metrics.simultaneous_coverage:.3f}, and the "
            f"worst cell, {cell.description}, has {cell.coverage:.3f}."
        )
    elif metrics.simultaneous_coverage is not None:
        yield f"Simultaneous coverage of all points is {metrics.simultaneous_coverage:.3f}."
    if metrics.weighted_coverage is not None:
        yield f"Weighted by label magnitude, coverage is {metrics.weighted_coverage:.3f}."
    if count := metrics.out_of_bounds_count:
        yield f"{format_count(count, 'label')} outside `bounds` cannot be covered."
    if count := metrics.crossed_quantile_count:
        yield f"Crossed quantiles were swapped in {format_count(count, 'prediction')}."
    if count := metrics.zero_scale_count:
        yield f"A scale of 0 gave {format_count(count, 'interval')} of zero width."
    distance = metrics.outside_expected_range
    if distance and metrics.expected_range and not metrics.violation:
        lower, upper = metrics.expected_range
        assumption = " for independent rows" if metrics.detectable_coverage is None else ""
        yield (
            f"The coverage is {format_fractions(distance, 0)[0]} outside the expected "
            f"range{assumption}, {lower:.3f} to {upper:.3f}."
        )


def _iter_explanations(metrics: CoverageMetrics, results: ScanResults) -> Iterator[str]:
    """Explain a deviation by the required half-width and the shifted inputs."""
    is_calibrated = not results.spec.is_uncalibrated
    if is_calibrated and (coverage := metrics.uncalibrated_coverage) is not None:
        yield f"Before calibration, the model's own interval covers {coverage:.3f}."
    if ratio := metrics.width_ratio:
        yield (
            f"A half-width of {metrics.required_half_width:.3g} would cover "
            f"{float(results.spec.confidence):g} of this split; it is {metrics.half_width:.3g}, "
            f"which is {max(ratio, 1 / ratio):.2f} times too {'wide' if ratio > 1 else 'narrow'}."
        )
    shifts = [
        f"{shift.input_name} (interquartile range {_format_range(shift.split_quartiles)}, "
        f"against {_format_range(shift.calibration_quartiles)})"
        for shift in metrics.shifted_inputs[:_MAX_SHIFTED_INPUT_COUNT]
    ]
    if shifts:
        yield f"Inputs shifted from the calibration distribution: {', '.join(shifts)}."
    elif ratio and is_calibrated and results.spec.inputs and not results.calibration.shift:
        yield "No single input is significantly shifted from the calibration distribution."


def _iter_warnings(
    metrics: CoverageMetrics, results: ScanResults, split_name: str, target: str
) -> Iterator[str]:
    table = results.splits[split_name].table
    excluded_row_count = table.summary.row_count - table.scored_row_count
    if excluded_row_count and not results.spec.guard:  # the `guard` case reports its exclusions
        rows = format_count(excluded_row_count, "row")
        yield f"The test excludes {rows} of {split_name} outside `domain`."
    if empty_bins := [entry.bin_name for entry in metrics.bins if not entry.total_count]:
        yield (
            f"{split_name} has no rows where {format_list(empty_bins)}. "
            "A bin that no claim tests is not served."
        )
    if metrics.acceptance_region and not metrics.alpha:
        min_coverage = metrics.acceptance_region[0]
        if low_bins := [
            entry.bin_name
            for entry in metrics.bins
            if entry.covered_count < min_coverage * entry.total_count
        ]:
            yield (
                f"{split_name} is within its `coverage` band overall, "
                f"but below it where {format_list(low_bins)}."
            )
    if results.spec.splits[split_name].slices == "none":
        yield f"{split_name} has `slices: none`, so parts of it may be far below its coverage."


def _format_range(quartiles: tuple[float, ...]) -> str:
    return f"{quartiles[0]:.3g} to {quartiles[-1]:.3g}"
