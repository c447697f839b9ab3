"""Checks how far an output changes, in half-widths, under a small perturbation of the inputs."""

from collections.abc import Iterator, Sequence
from copy import replace

import msgspec

from pytest_conformal.checks.base import Case, CheckResult
from pytest_conformal.records.cases import Diagnostic, Verdict
from pytest_conformal.records.schema import History
from pytest_conformal.scan.results import ScanResults
from pytest_conformal.search.messages import (
    PROOF_LIMITATION,
    describe_discrete_inputs,
    describe_incomplete_proof,
    format_bound,
    format_inputs,
)
from pytest_conformal.search.proving import Proof
from pytest_conformal.search.robustness import prove_max_change, search_largest_changes
from pytest_conformal.spec.schema import Spec

_SEARCH_LIMITATION = (
    "Robustness was searched, not proved: a discontinuity could lie between the sampled points."
)


class RobustnessMetrics(msgspec.Struct, frozen=True, kw_only=True):
    change: float
    max_change: float
    radius: float
    evaluation_count: int = msgspec.field(name="evaluations")
    input_pair: tuple[dict[str, object], ...] = msgspec.field(name="inputs")
    is_proved: bool = msgspec.field(name="proved")
    proof: Proof | None
    change_at_test_rows: float | None = msgspec.field(name="change_at_test_states")


def declare_cases(spec: Spec, history: History) -> Iterator[Case]:
    for name in spec.outputs if spec.robustness else ():
        yield Case("robustness", ("robustness",), output=name)


def evaluate_cases(cases: Sequence[Case], results: ScanResults) -> Iterator[CheckResult]:
    settings = results.spec.robustness
    assert settings
    searched = search_largest_changes(results, settings.radius)
    unrefuted = {
        case.output: searched[case.output]
        for case in cases
        if searched[case.output].change <= settings.max_change
    }
    if unrefuted and "robustness" in results.spec.prove:
        searched |= prove_max_change(results, unrefuted, settings.radius, settings.max_change)
    for case in cases:
        largest = searched[case.output]
        metrics = RobustnessMetrics(
            change=largest.change,
            max_change=settings.max_change,
            radius=settings.radius,
            evaluation_count=largest.evaluation_count,
            input_pair=largest.input_pair,
            is_proved=bool(largest.proof and largest.proof.bound),
            proof=largest.proof,
            change_at_test_rows=largest.change_at_test_rows,
        )
        verdict: Verdict = "inconclusive" if largest.proof and not metrics.is_proved else "pass"
        if case.output not in unrefuted or largest.is_refuted:
            verdict = "fail"
        yield CheckResult(
            verdict, _build_diagnostic(case.output, verdict, metrics, results), metrics
        )


def _build_diagnostic(
    output: str, verdict: Verdict, metrics: RobustnessMetrics, results: ScanResults
) -> Diagnostic:
    neighborhood = f"within a radius of {metrics.radius:g} of the domain"
    if verdict == "fail":
        first, second = map(format_inputs, metrics.input_pair)
        return Diagnostic(
            "robustness-violated",
            f"{output} changes by {metrics.change:.3g} half-widths between ({first}) and "
            f"({second}), {neighborhood}; `max_change` is {metrics.max_change:g}.",
            "The prediction is too sensitive to its inputs",
            "Smooth the model there, or increase `max_change` if the reference code is as steep.",
        )
    claim = f"{output} may change by {metrics.max_change:g} half-widths {neighborhood}."
    search_summary = (
        f"none found in {metrics.evaluation_count:,} evaluations (the largest is "
        f"{metrics.change:.3g})."
    ) + describe_discrete_inputs(results.spec, ", equal in both points of a pair")
    tables = [split.table for split in results.splits.values()]
    test_rows = f"{sum(table.row_count for table in tables):,} test rows"
    if metrics.proof and metrics.proof.bound:
        upper_bound = format_bound(max(map(abs, metrics.proof.bound)), round_up=True)
        return Diagnostic(
            "robustness-proved",
            f"{claim} Proved around all {test_rows}: at most {upper_bound}, and the largest found "
            f"is {metrics.change_at_test_rows:.3g}. Larger changes elsewhere: {search_summary}",
            limitations=(PROOF_LIMITATION, "Robustness is proved around the test rows only."),
        )
    message = f"{claim} Larger changes: {search_summary}"
    diagnostic = Diagnostic("robustness-pass", message, limitations=(_SEARCH_LIMITATION,))
    if not metrics.proof:
        return diagnostic
    diagnostic = describe_incomplete_proof(
        "robustness", diagnostic, metrics.proof, f"the {test_rows}", results.spec
    )
    if any(len(table.sample) < table.row_count for table in tables):
        hint = "Only a sample of a split of this size is kept in memory. Prove on a smaller split."
        return replace(diagnostic, hint=hint)
    return diagnostic
