"""Records the hash of a model without labels, and the reason why it has no interval."""

from collections.abc import Iterator, Sequence

import msgspec

from pytest_conformal.checks.base import Case, CheckResult
from pytest_conformal.records.cases import Diagnostic
from pytest_conformal.records.schema import History
from pytest_conformal.scan.results import ScanResults
from pytest_conformal.spec.schema import Spec


class NoIntervalMetrics(msgspec.Struct, frozen=True):
    model_sha256: str


def declare_cases(spec: Spec, history: History) -> Iterator[Case]:
    if spec.no_interval:
        yield Case("no_interval", ("no_interval",))


def evaluate_cases(cases: Sequence[Case], results: ScanResults) -> Iterator[CheckResult]:
    message = f"model {results.model_sha256[:12]} has no interval: {results.spec.no_interval}"
    metrics = NoIntervalMetrics(results.model_sha256)
    yield CheckResult("pass", Diagnostic("no-interval-pass", message), metrics)
