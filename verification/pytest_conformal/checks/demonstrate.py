"""Test whether the 95% lower confidence bound on a split's coverage reaches `demonstrate`."""

from collections.abc import Iterator, Sequence

from msgspec import field
from msgspec.structs import asdict

from pytest_conformal.checks.base import Case, CheckResult
from pytest_conformal.checks.formatting import (
    LOWER_BOUND_TITLES,
    format_coverage,
    format_lower_bound,
)
from pytest_conformal.coverage.lower_bound import LowerBoundTest
from pytest_conformal.records.cases import Diagnostic
from pytest_conformal.records.metrics import RequiredSampleSize
from pytest_conformal.records.schema import History
from pytest_conformal.scan.results import ScanResults
from pytest_conformal.spec.schema import Spec
from pytest_conformal.stats.coverage_counts import CoverageCounts

_CODES = {
    "pass": "demonstrate-pass",
    "fail": "demonstrate-below-required",
    "inconclusive": "demonstrate-inconclusive",
}


class DemonstrateMetrics(RequiredSampleSize, frozen=True, kw_only=True):
    covered_count: int = field(name="covered")
    total_count: int = field(name="total")
    coverage: float
    coverage_lower_bound: float = field(name="lower_bound")
    required_coverage: float = field(name="required")
    method: str


def declare_cases(spec: Spec, history: History) -> Iterator[Case]:
    for split_name, split in spec.splits.items():
        for target in spec.get_claims(split_name) if split.demonstrate else ():
            if spec.get_required_coverage(split_name, target):
                yield Case("demonstrate", ("splits", split_name, "demonstrate"), split_name, target)


def evaluate_cases(cases: Sequence[Case], results: ScanResults) -> Iterator[CheckResult]:
    test = LowerBoundTest(results)
    for case in cases:
        required_coverage = results.spec.splits[case.split].demonstrate
        assert required_coverage
        split = results.splits[case.split]
        counts = split.get_coverage_counts(case.output)
        result = test.run(case.split, case.output)
        metrics = DemonstrateMetrics(
            **asdict(result.required_size),
            covered_count=counts.covered_count,
            total_count=counts.total_count,
            coverage=counts.coverage,
            coverage_lower_bound=counts.lower_bound,
            required_coverage=required_coverage,
            method=_get_method_name(counts),
        )
        diagnostic = Diagnostic(
            _CODES[result.outcome],
            f"{format_coverage(results, case.split, case.output, counts)}. "
            f"{format_lower_bound(counts, required_coverage, split.is_grouped)}",
            LOWER_BOUND_TITLES.get(result.outcome, ""),
            result.hint,
        )
        yield CheckResult(result.outcome, diagnostic, metrics)


def _get_method_name(counts: CoverageCounts) -> str:
    if counts.is_sequential:
        return "anytime-valid bound"
    return "Clopper-Pearson bound" if counts.group_count is None else "Gaffke bound"
