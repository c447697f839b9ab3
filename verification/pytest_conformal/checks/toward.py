"""Test whether the calibration inputs overlap the `toward` distribution enough for weighting."""

from collections.abc import Iterator, Sequence

from pytest_conformal.checks.base import Case, CheckResult
from pytest_conformal.coverage.support import (
    compute_support_overlap,
    format_labeling_hint,
    format_support_overlap,
)
from pytest_conformal.records.cases import Diagnostic
from pytest_conformal.records.schema import History
from pytest_conformal.resources import TOWARD
from pytest_conformal.scan.results import ScanResults
from pytest_conformal.spec.schema import Spec


def declare_cases(spec: Spec, history: History) -> Iterator[Case]:
    if spec.calibration and spec.calibration.toward:
        yield Case("toward", TOWARD)


def evaluate_cases(cases: Sequence[Case], results: ScanResults) -> Iterator[CheckResult]:
    assert results.calibration.shift
    overlap = compute_support_overlap(results.calibration, results.calibration.shift)
    message = format_support_overlap(overlap)
    if overlap.is_sufficient:
        yield CheckResult("pass", Diagnostic("toward-pass", message), overlap)
        return
    diagnostic = Diagnostic(
        "toward-insufficient-support",
        message,
        "The calibration data has insufficient overlap with the `toward` data",
        f"{format_labeling_hint(overlap)} Then calibrate on those rows.",
    )
    yield CheckResult("inconclusive", diagnostic, overlap)
