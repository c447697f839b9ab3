"""Declare and run all checks, convert their results to case results, and apply waivers."""

from collections import Counter
from collections.abc import Iterator
from copy import replace
from itertools import groupby

from pytest_conformal.checks import (
    bounds,
    closed_loop,
    coverage,
    demonstrate,
    exact_rank,
    guard,
    independence,
    no_interval,
    overlap,
    regression,
    robustness,
    slices,
    toward,
    width,
)
from pytest_conformal.checks.base import Case, Check, CheckResult
from pytest_conformal.errors import InputError, suggest_name
from pytest_conformal.records.cases import (
    ERROR_TITLE,
    REJECTING_VERDICTS,
    CaseResult,
    Diagnostic,
    Verdict,
)
from pytest_conformal.records.codec import to_builtins
from pytest_conformal.records.metrics import CoverageMetrics
from pytest_conformal.records.schema import History
from pytest_conformal.scan.results import ScanResults
from pytest_conformal.spec.loading import SpecFile
from pytest_conformal.spec.schema import Spec

# Root causes come first: leaked rows or swapped outputs explain a coverage failure.
CHECKS: tuple[Check, ...] = (
    no_interval,
    exact_rank,
    overlap,
    independence,
    width,
    toward,
    coverage,
    demonstrate,
    slices,
    guard,
    bounds,
    robustness,
    closed_loop,
    regression,
)
_PER_LEVEL_CHECKS: tuple[Check, ...] = (exact_rank, toward, coverage)


def declare_all_cases(source: SpecFile, history: History) -> dict[Check, list[Case]]:
    """Return the cases of each check that has any, and validate the case names of waivers."""
    declared = {check: list(_declare_cases(check, source.spec, history)) for check in CHECKS}
    all_cases = [case for cases in declared.values() for case in cases]
    name_counts = Counter(case.name for case in all_cases)
    for case in all_cases:
        if name_counts[case.name] > 1:
            problem = f"the case name {case.name} is not unique. Rename one split."
            raise source.make_error(problem, *case.key, code="spec-duplicate-case")
    # A regression case exists only while a record is approved, so its waiver is always valid.
    valid_names = [*name_counts, *(f"regression[{output}]" for output in source.spec.outputs)]
    for index, waiver in enumerate(source.spec.waivers):
        if waiver.case_name not in valid_names:
            suggestion = suggest_name(waiver.case_name, valid_names)
            problem = f"there is no case '{waiver.case}'. {suggestion}"
            raise source.make_error(
                problem, "waivers", index, "case", code="spec-unknown-waiver-case"
            )
    return {check: cases for check, cases in declared.items() if cases}


def _declare_cases(check: Check, spec: Spec, history: History) -> Iterator[Case]:
    yield from check.declare_cases(spec, history)
    for level, level_spec in spec.extra_levels.items() if check in _PER_LEVEL_CHECKS else ():
        for case in check.declare_cases(level_spec, history):
            if not case.split or level_spec.get_required_coverage(case.split, case.output):
                yield replace(case, extra_level=level)


def run_checks(
    declared: dict[Check, list[Case]], results: ScanResults, path: str
) -> list[CaseResult]:
    """Evaluate the declared cases, whose ids start with `path`.

    An unreadable split gives one `error` case. Then only the cases of readable splits are run.
    """
    case_results, unreported_errors = [], dict(results.split_errors)
    for check, cases in declared.items():
        for case in cases:
            if error := unreported_errors.pop(case.split, None):
                case_results.append(build_error_case(case, error, results.source, path))
        runnable_cases = [
            case for case in cases if case.split in results.splits or not results.split_errors
        ]
        for level, level_cases in groupby(runnable_cases, lambda case: case.extra_level):
            level_results = results.select_level(level) if level else results
            case_results += _run_check(check, list(level_cases), level_results, path)
    return case_results


def build_error_case(case: Case, error: InputError, source: SpecFile, path: str) -> CaseResult:
    diagnostic = Diagnostic(error.code, str(error), ERROR_TITLE)
    return _build_case_result(case, "error", diagnostic, source, path)


def _run_check(
    check: Check, cases: list[Case], results: ScanResults, path: str
) -> list[CaseResult]:
    """An InputError becomes the result of the current case; the remaining cases get no result."""
    case_results: list[CaseResult] = []
    try:
        for case, check_result in zip(cases, check.evaluate_cases(cases, results), strict=True):
            case_result = _convert_check_result(case, check_result, results.source, path)
            case_results.append(_apply_waivers(case_result, results))
    except InputError as error:
        case_results.append(build_error_case(cases[len(case_results)], error, results.source, path))
    return case_results


def _convert_check_result(
    case: Case, result: CheckResult, source: SpecFile, path: str
) -> CaseResult:
    diagnostic, metrics = result.diagnostic, result.metrics
    if result.verdict not in REJECTING_VERDICTS:
        diagnostic = replace(diagnostic, title="", hint="")
    if case.extra_level:  # its warnings would repeat those of the first level
        message = f"at confidence {float(case.extra_level)}, {diagnostic.message}"
        diagnostic = replace(diagnostic, message=message, warnings=())
    coverage_metrics = metrics if isinstance(metrics, CoverageMetrics) else None
    return replace(
        _build_case_result(case, result.verdict, diagnostic, source, path),
        figures=to_builtins(metrics),
        coverage_metrics=None if case.extra_level else coverage_metrics,
        extra_level_metrics=coverage_metrics if case.extra_level else None,
    )


def _build_case_result(
    case: Case, verdict: Verdict, diagnostic: Diagnostic, source: SpecFile, path: str
) -> CaseResult:
    return CaseResult(
        id=f"{path}::{case.name}",
        spec=source.spec.name,
        check=case.check,
        split=case.split or None,
        output=case.output or None,
        line=source.get_line(case.key),
        verdict=verdict,
        code=diagnostic.code,
        message=" ".join(filter(None, [diagnostic.message, *diagnostic.warnings, diagnostic.hint])),
        figures={},
        diagnostic=diagnostic,
    )


def _apply_waivers(case: CaseResult, results: ScanResults) -> CaseResult:
    waivers = [waiver for waiver in results.spec.waivers if waiver.case_name == case.name]
    if not waivers or case.verdict not in REJECTING_VERDICTS:
        return case
    for waiver in waivers:
        if results.model_sha256.startswith(waiver.model):
            return replace(
                case,
                verdict="waived",
                message=f"{case.diagnostic.message} Waived: {waiver.reason}",
                figures=case.figures | {"waiver": waiver.reason, "unwaived": case.verdict},
                waiver_reason=waiver.reason,
            )
    expiry_note = f"The waiver has expired: it applies to model {waivers[-1].model[:12]}."
    diagnostic = replace(case.diagnostic, message=f"{case.diagnostic.message} {expiry_note}")
    return replace(case, message=f"{case.message} {expiry_note}", diagnostic=diagnostic)
