"""The effect on a `coverage` case of the rows that lie outside the tested ranges."""

from copy import replace

from pytest_conformal.checks.base import CheckResult
from pytest_conformal.errors import format_count
from pytest_conformal.records.cases import Diagnostic, Verdict
from pytest_conformal.records.metrics import CoverageMetrics
from pytest_conformal.scan.results import SplitResult

_TITLE = "Too many rows are outside the tested range"
# A stated `domain` would not suffice: it leaves the tested range of the predictions in force.
_HINT = "Calibrate on data that spans this split. To test and serve these rows, set `domain: none`."


def apply_range_exclusions(
    verdict: Verdict, diagnostic: Diagnostic, metrics: CoverageMetrics, split: SplitResult
) -> CheckResult:
    """A claim must also hold if each excluded row, which gets no interval, counts as a miss."""
    counts, required = split.table.range_counts, metrics.required_coverage
    if not counts.outside_count:
        return CheckResult(verdict, diagnostic, metrics)
    metrics = replace(metrics, out_of_range_fraction=1 - counts.inside_fraction)
    scope = "excludes them" if counts.inside_count else "is that of extrapolate=True"
    sentence = (
        f"{split.name} has {format_count(counts.outside_count, 'row')} "
        f"({metrics.out_of_range_fraction:.1%}) outside the tested range, where nothing is served; "
        f"its coverage {scope}."
    )
    message = f"{diagnostic.message} {sentence}"
    if verdict != "fail" and required is not None:
        # If the lower bound is too low without the exclusions, more rows may still suffice.
        lower_bound = metrics.coverage_lower_bound
        coverage = lower_bound if lower_bound >= required else metrics.coverage
        if coverage * counts.inside_fraction < required <= coverage:
            message += f" With those rows as misses, a coverage of {required:g} is not shown."
            diagnostic = Diagnostic("coverage-outside-range", message, _TITLE, _HINT)
            return CheckResult("inconclusive", diagnostic, metrics)
    return CheckResult(verdict, replace(diagnostic, message=message), metrics)
