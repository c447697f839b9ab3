"""Test for autocorrelated scores in a table without `group`, whose rows must be independent."""

from collections.abc import Iterator, Sequence

from msgspec import Struct, field

from pytest_conformal.checks.base import Case, CheckResult
from pytest_conformal.records.cases import Diagnostic
from pytest_conformal.records.schema import History
from pytest_conformal.scan.results import ScanResults
from pytest_conformal.spec.schema import Spec
from pytest_conformal.stats.independence import INDEPENDENCE_ALPHA, run_serial_correlation_test

_MAX_TOTAL_ALPHA = 1e-3  # of all tables, or a valid spec with many splits would often fail


class IndependenceMetrics(Struct, frozen=True, kw_only=True):
    serial_correlation: float  # the maximum over the outputs
    output: str
    duplication_factor: float = field(name="copies")


def declare_cases(spec: Spec, history: History) -> Iterator[Case]:
    if spec.calibration and spec.calibration.group is None and not spec.is_uncalibrated:
        yield Case("independence", ("calibration",))
    for split_name, split in spec.held_out_splits.items():
        if split.group is None and spec.has_required_coverage(split_name):
            yield Case("independence", ("splits", split_name), split_name)


def evaluate_cases(cases: Sequence[Case], results: ScanResults) -> Iterator[CheckResult]:
    alpha = min(INDEPENDENCE_ALPHA, _MAX_TOTAL_ALPHA / max(1, len(cases)))
    for case in cases:
        table = results.splits[case.split].table if case.split else results.calibration.table
        scores_by_output = table.dependence.leading_scores
        test_results = {
            output: run_serial_correlation_test(scores, alpha / len(scores_by_output))
            for output, scores in scores_by_output.items()
        }
        output = max(test_results, key=lambda name: test_results[name].correlation)
        metrics = IndependenceMetrics(
            serial_correlation=test_results[output].correlation,
            output=output,
            duplication_factor=table.duplication_factor,
        )
        table_name = case.split or "calibration"
        if test_results[output].is_significant:
            yield CheckResult("fail", _describe_failure(metrics, table_name), metrics)
        else:
            yield CheckResult("pass", _describe_pass(metrics, table_name), metrics)


def _describe_failure(metrics: IndependenceMetrics, table_name: str) -> Diagnostic:
    return Diagnostic(
        "independence-autocorrelated",
        f"in {table_name}, the residuals of {metrics.output} are autocorrelated (lag-1 rank "
        f"correlation {metrics.serial_correlation:.2f}), which reduces the effective sample size.",
        "The rows are not independent",
        "Set `group: COLUMN` to the column that identifies dependent rows. If the rows are "
        "independent and only sorted, set `group: none`.",
    )


def _describe_pass(metrics: IndependenceMetrics, table_name: str) -> Diagnostic:
    message = f"the residuals in {table_name} have no significant autocorrelation."
    if metrics.duplication_factor > 1:
        message += f" Each row occurs {metrics.duplication_factor:.3g} times and is counted once."
    return Diagnostic("independence-pass", message)
