"""Test whether the empirical coverage of a split is consistent with the spec's claim."""

from collections.abc import Iterator, Sequence
from copy import replace

from msgspec.structs import asdict

from pytest_conformal.checks.base import Case, CheckResult
from pytest_conformal.checks.coverage_messages import build_diagnostic
from pytest_conformal.checks.range_exclusions import apply_range_exclusions
from pytest_conformal.coverage.cells import describe_largest_region, find_failing_cells
from pytest_conformal.coverage.default_slices import SliceHints, evaluate_default_slices
from pytest_conformal.coverage.diagnosis import SampleDiagnosis
from pytest_conformal.coverage.lower_bound import LowerBoundTest
from pytest_conformal.coverage.nominal import NominalCoverageTest
from pytest_conformal.coverage.significance import CoverageTest
from pytest_conformal.records.cases import Verdict
from pytest_conformal.records.metrics import CoverageMetrics, SliceCoverage
from pytest_conformal.records.schema import History
from pytest_conformal.scan.results import ScanResults
from pytest_conformal.spec.schema import Spec
from pytest_conformal.stats.acceptance import compute_detectable_coverage
from pytest_conformal.stats.coverage_distribution import compute_expected_range
from pytest_conformal.stats.independence import compute_effective_sample_size

# A statistical claim that passes is still diagnosed this far outside the expected range.
_DIAGNOSIS_DISTANCE = 0.03


def declare_cases(spec: Spec, history: History) -> Iterator[Case]:
    for split_name in spec.splits:
        for target in spec.get_claims(split_name):
            yield Case("coverage", ("splits", split_name, "coverage", target), split_name, target)


def evaluate_cases(cases: Sequence[Case], results: ScanResults) -> Iterator[CheckResult]:
    test_type = NominalCoverageTest if results.spec.is_uncalibrated else CoverageTest
    tests = {name: test_type(results, name) for name in results.splits}
    diagnoses = {name: SampleDiagnosis(results, name) for name in results.splits}
    lower_bound_test, slice_hints = LowerBoundTest(results), SliceHints(results)
    for case in cases:
        test = tests[case.split]
        metrics = _summarize_counts(case, results, test)
        metrics = _add_claim_test(metrics, case, results, test)
        metrics = _add_cell_tests(metrics, case, results, test)
        metrics, slice_hint = _add_slice_tests(metrics, case, results, slice_hints)
        verdict, metrics, size_hint = _determine_verdict(metrics, case, results, lower_bound_test)
        metrics = _add_diagnosis(metrics, verdict, case, results, diagnoses[case.split])
        diagnostic = build_diagnostic(metrics, verdict, results, case.split, case.output)
        if hint := slice_hint or size_hint:
            diagnostic = replace(diagnostic, hint=hint)
        yield apply_range_exclusions(verdict, diagnostic, metrics, results.splits[case.split])


def _summarize_counts(case: Case, results: ScanResults, test: CoverageTest) -> CoverageMetrics:
    split, target = results.splits[case.split], case.output
    counts, table = split.get_coverage_counts(target), split.table
    below_count, above_count = split.get_target_counts(target).side_miss_counts.tolist()
    metrics = CoverageMetrics(
        confidence=float(results.spec.confidence),
        miss_rate_below=below_count / counts.total_count,
        miss_rate_above=above_count / counts.total_count,
        covered_count=counts.covered_count,
        total_count=counts.total_count,
        row_count=table.row_count,
        coverage=counts.coverage,
        tie_count=counts.tie_count,
        coverage_lower_bound=counts.lower_bound,
        claim_text=str(results.spec.get_claims(case.split)[target]),
        required_coverage=results.spec.get_required_coverage(case.split, target),
        joint_coverage=split.counts.jointly_covered_count / table.row_count,
        out_of_bounds_count=split.get_target_counts(target).out_of_bounds_count,
        sampled_row_count=len(table.sample) if len(table.sample) < table.row_count else None,
        bins=test.get_bin_coverages(target),
    )
    is_per_row = split.get_units_per_row(target) == 1 and not results.spec.is_pointwise(target)
    if target in results.calibration.targets and is_per_row:
        distributions = test.build_distributions(target)
        lower, upper = compute_expected_range(
            [distribution for distribution in distributions if distribution.test_size]
        )
        unmasked = split.get_unmasked_counts(target)
        coverage_without_ties = (unmasked.covered_count - unmasked.tie_count) / unmasked.total_count
        distance = max(lower - unmasked.coverage, coverage_without_ties - upper, 0.0)
        metrics = replace(metrics, expected_range=(lower, upper), outside_expected_range=distance)
    covered_counts, sizes = counts.group_covered_counts, counts.group_sizes
    if split.is_grouped and covered_counts is not None and sizes is not None:
        groups = zip(
            table.summary.group_names, covered_counts.tolist(), sizes.tolist(), strict=False
        )
        metrics = replace(
            metrics,
            group_count=counts.group_count,
            effective_sample_size=compute_effective_sample_size(covered_counts, sizes),
            group_coverage={name: count / size for name, count, size in groups if size},
        )
    if target in results.spec.outputs:
        metrics = _add_output_metrics(metrics, case, results)
    return metrics


def _add_output_metrics(
    metrics: CoverageMetrics, case: Case, results: ScanResults
) -> CoverageMetrics:
    split, output = results.splits[case.split], case.output
    counts, row_count = split.get_target_counts(output), split.table.row_count
    prediction_stats = split.table.prediction_stats[output]
    metrics = replace(
        metrics,
        mean_half_width=counts.half_width_sum.compute_mean(row_count),
        interval_score=counts.interval_score_sum.compute_mean(row_count),
        crossed_quantile_count=prediction_stats.crossed_quantile_count,
        zero_scale_count=prediction_stats.zero_scale_count,
    )
    grid = results.get_grid(output)
    if not grid.row_shape:
        return metrics
    simultaneous_coverage = int(counts.missed_cell_histogram[0]) / row_count
    metrics = replace(metrics, simultaneous_coverage=simultaneous_coverage)
    if grid.is_variable:
        return metrics
    cell_index = int(counts.cell_covered_counts.argmin())
    covered_count = int(counts.cell_covered_counts[cell_index])
    worst_cell = SliceCoverage(
        grid.describe_cell(cell_index), output, covered_count / row_count, covered_count, row_count
    )
    return replace(metrics, worst_cell=worst_cell)


def _add_claim_test(
    metrics: CoverageMetrics, case: Case, results: ScanResults, test: CoverageTest
) -> CoverageMetrics:
    """Compare the coverage with the claim's fixed band or statistical acceptance region."""
    claim, split = results.spec.get_claims(case.split)[case.output], results.splits[case.split]
    if claim.kind == "band":
        lower, upper = claim.band
        metrics = replace(metrics, acceptance_region=claim.band, method="fixed band")
        if lower <= metrics.coverage <= upper:
            return metrics
        return replace(metrics, violation="low" if metrics.coverage < lower else "high")
    if not claim.is_statistical:
        return metrics
    test_result, detectable_coverage = test.run(case.output), None
    if test.has_independent_rows and split.get_units_per_row(case.output) == 1:
        detectable_coverage = compute_detectable_coverage(
            test_result.acceptance_region[0],
            split.get_coverage_counts(case.output).independent_count,
        )
    tested_coverage = test_result.tested_coverage
    if tested_coverage is None and split.has_masked_units(case.output):
        tested_coverage = split.get_unmasked_counts(case.output).coverage
    return replace(
        metrics,
        acceptance_region=test_result.acceptance_region,
        method=test_result.method,
        violation=test_result.violation,
        tested_coverage=tested_coverage,
        bins=test_result.bins or metrics.bins,
        alpha=results.spec.case_alpha,
        detectable_coverage=detectable_coverage,
    )


def _add_cell_tests(
    metrics: CoverageMetrics, case: Case, results: ScanResults, test: CoverageTest
) -> CoverageMetrics:
    if not metrics.worst_cell or metrics.required_coverage is None or results.spec.joint:
        return metrics
    failing_mask = find_failing_cells(
        results, case.split, case.output, metrics.required_coverage, test
    )
    if not failing_mask.any():
        return metrics
    grid = results.get_grid(case.output)
    covered_counts = results.splits[case.split].get_target_counts(case.output).cell_covered_counts
    return replace(
        metrics,
        violation=metrics.violation or "cell",
        undercovered_cell_count=int(failing_mask.sum()),
        undercovered_region=describe_largest_region(
            grid, case.output, covered_counts, metrics.row_count, failing_mask
        ),
    )


def _add_slice_tests(
    metrics: CoverageMetrics, case: Case, results: ScanResults, hints: SliceHints
) -> tuple[CoverageMetrics, str]:
    """Also return the hint, if a slice is the violation."""
    if not (test := evaluate_default_slices(results, case.split, case.output)):
        return metrics, ""
    worst_slice = test.worst_slice.to_metrics()
    metrics = replace(metrics, worst_slice=worst_slice, default_slices=test.metrics)
    # If the whole split is too low, that rejects the spec, and separate bins would not fix it.
    is_split_too_low = metrics.coverage < (metrics.required_coverage or 0)
    if metrics.violation or is_split_too_low or not test.undercovered_slices:
        return metrics, ""
    hint = hints.format_hint(case.output, test.undercovered_slices)
    return replace(metrics, violation="slice"), hint


def _determine_verdict(
    metrics: CoverageMetrics, case: Case, results: ScanResults, test: LowerBoundTest
) -> tuple[Verdict, CoverageMetrics, str]:
    """Without a violation, the lower confidence bound determines the verdict and the hint."""
    required_coverage, has_region = metrics.required_coverage, bool(metrics.acceptance_region)
    if required_coverage is not None and not has_region:
        metrics = replace(metrics, claim_text=f"at least {required_coverage:g}")
    if metrics.violation:
        return "fail", metrics, ""
    if required_coverage is None:
        return "pass" if has_region else "measured", metrics, ""
    if has_region and results.spec.splits[case.split].demonstrate:
        return "pass", metrics, ""  # the `demonstrate` case tests the lower bound
    result = test.run(case.split, case.output)
    return result.outcome, replace(metrics, **asdict(result.required_size)), result.hint


def _add_diagnosis(
    metrics: CoverageMetrics,
    verdict: Verdict,
    case: Case,
    results: ScanResults,
    diagnosis: SampleDiagnosis,
) -> CoverageMetrics:
    if case.output in results.spec.outputs:
        metrics = replace(
            metrics,
            half_width=diagnosis.compute_half_width(case.output),
            required_half_width=diagnosis.compute_required_half_width(case.output),
            weighted_coverage=diagnosis.compute_weighted_coverage(case.output),
            uncalibrated_coverage=diagnosis.compute_uncalibrated_coverage(case.output),
            median_width=diagnosis.compute_median_width(case.output),
        )
    tolerance = _DIAGNOSIS_DISTANCE if metrics.alpha else 0
    is_split_failure = verdict == "fail" and metrics.violation != "slice"
    if is_split_failure or metrics.outside_expected_range > tolerance:
        actual, required = metrics.half_width, metrics.required_half_width
        width_ratio = actual / required if actual and required else None
        metrics = replace(metrics, width_ratio=width_ratio, shifted_inputs=diagnosis.shifted_inputs)
    return metrics
