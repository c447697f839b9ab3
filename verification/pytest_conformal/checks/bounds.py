"""Checks that predictions are finite and within `bounds`, on the tables and over the domain."""

from collections.abc import Iterator, Sequence
from functools import partial

import msgspec
import numpy as np

from pytest_conformal.checks.base import Case, CheckResult
from pytest_conformal.conformal.limits import Limits, widen_limits
from pytest_conformal.records.cases import Diagnostic, Verdict
from pytest_conformal.records.schema import History
from pytest_conformal.scan.prediction_stats import Extreme
from pytest_conformal.scan.results import ScanResults
from pytest_conformal.search.extremes import search_extremes
from pytest_conformal.search.messages import (
    PROOF_LIMITATION,
    describe_discrete_inputs,
    describe_incomplete_proof,
    format_bound,
    format_inputs,
)
from pytest_conformal.search.proving import Proof, ProofGoal, prove_goals
from pytest_conformal.spec.schema import Spec

_SEARCH_LIMITATION = (
    "The bounds were searched, not proved: a violation could lie between the sampled points."
)


class BoundsMetrics(msgspec.Struct, frozen=True, kw_only=True):
    bounds: Limits
    min_prediction: float = msgspec.field(name="lowest")
    max_prediction: float = msgspec.field(name="highest")
    evaluation_count: int = msgspec.field(name="evaluations")
    row_count: int = msgspec.field(name="rows")
    is_proved: bool = msgspec.field(name="proved")
    proof: Proof | None
    violation_value: float | None = msgspec.field(name="value")
    violation_inputs: dict[str, object] | None = msgspec.field(name="input")
    violation_location: str | None = msgspec.field(name="place")


def declare_cases(spec: Spec, history: History) -> Iterator[Case]:
    for name, output in spec.outputs.items():
        if output.bounds or spec.domain:
            yield Case("bounds", ("outputs", name, "bounds"), output=name)


def evaluate_cases(cases: Sequence[Case], results: ScanResults) -> Iterator[CheckResult]:
    spec, tables = results.spec, results.labelled_tables
    searched, evaluation_count = search_extremes(results) if spec.domain else ({}, 0)
    limits = {case.output: spec.outputs[case.output].bounds or (None, None) for case in cases}
    extremes_by_output, goals = {}, {}
    for name in limits:
        extremes = [item for table in tables for item in table.prediction_stats[name].extremes]
        extremes_by_output[name] = extremes = extremes + searched.get(name, [])
        if "bounds" in spec.prove and not _find_worst_violation(limits[name], extremes):
            goals[name] = ProofGoal(lambda _, values: values, widen_limits(limits[name]))
    attempts = prove_goals(results, goals) if goals else {}
    for name, extremes in extremes_by_output.items():
        attempt = attempts.get(name)
        if attempt and (inputs := attempt.worst_inputs):
            extremes.append(Extreme(attempt.worst_value, partial(format_inputs, inputs), inputs))
        violation = _find_worst_violation(limits[name], extremes)
        is_proved = bool(attempt and attempt.proof.bound)
        metrics = BoundsMetrics(
            bounds=limits[name],
            min_prediction=min(extreme.value for extreme in extremes),
            max_prediction=max(extreme.value for extreme in extremes),
            evaluation_count=evaluation_count,
            row_count=sum(table.scored_row_count for table in tables),
            is_proved=is_proved,
            proof=attempt.proof if attempt else None,
            violation_value=violation.value if violation else None,
            violation_inputs=violation.inputs if violation else None,
            violation_location=violation.locate() if violation else None,
        )
        verdict: Verdict = (
            "fail" if violation else "inconclusive" if attempt and not is_proved else "pass"
        )
        yield CheckResult(verdict, _build_diagnostic(name, metrics, spec), metrics)


def _find_worst_violation(limits: Limits, extremes: Sequence[Extreme]) -> Extreme | None:
    lower, upper = widen_limits(limits)

    def compute_excess(extreme: Extreme) -> float:
        value = extreme.value
        return max(lower - value, value - upper) if np.isfinite(value) else np.inf

    worst = max(extremes, key=compute_excess)
    return worst if compute_excess(worst) > 0 else None


def _build_diagnostic(output: str, metrics: BoundsMetrics, spec: Spec) -> Diagnostic:
    limits = zip(("at least", "at most"), metrics.bounds, strict=True)
    requirement = " and ".join(
        ["finite", *(f"{relation} {limit:g}" for relation, limit in limits if limit is not None)]
    )
    if (value := metrics.violation_value) is not None:
        value_text = "NaN, or with an invalid scale," if np.isnan(value) else f"{value:.9g}"
        return Diagnostic(
            "bounds-violated" if np.isfinite(value) else "bounds-non-finite",
            f"{output} is predicted as {value_text} at {metrics.violation_location}; it must be "
            f"{requirement}.",
            "A prediction is out of bounds",
            "Fix the model, for example with a final clip, or exclude such inputs with a `guard`.",
        )
    claim = f"{output} must be {requirement}."
    observed_range = (
        f"(predictions range from {metrics.min_prediction:.4g} to {metrics.max_prediction:.4g})"
    )
    if metrics.proof and (bound := metrics.proof.bound):
        lower, upper = format_bound(bound[0], round_up=False), format_bound(bound[1], round_up=True)
        return Diagnostic(
            "bounds-proved",
            f"{claim} Proved over the whole domain: it lies between {lower} and {upper} "
            f"{observed_range}.",
            limitations=(PROOF_LIMITATION,),
        )
    scope = f"on {metrics.row_count:,} table rows {observed_range}."
    if metrics.evaluation_count:
        scope = f"in {metrics.evaluation_count:,} evaluations over the domain and {scope}"
        scope += describe_discrete_inputs(spec)
    diagnostic = Diagnostic(
        "bounds-pass", f"{claim} Violations: none found {scope}", limitations=(_SEARCH_LIMITATION,)
    )
    if not metrics.proof:
        return diagnostic
    return describe_incomplete_proof("bounds", diagnostic, metrics.proof, "the domain", spec)
