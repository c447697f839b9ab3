"""Checks that a simulation reproduces its reference when it calls the surrogate."""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from pytest_conformal.arrays import FloatArray
from pytest_conformal.checks.base import Case, CheckResult
from pytest_conformal.records.cases import Diagnostic
from pytest_conformal.records.schema import History
from pytest_conformal.scan.results import ScanResults
from pytest_conformal.search.simulation import ERROR_MODES, run_simulations
from pytest_conformal.spec.schema import Spec
from pytest_conformal.stats.rank import compute_central_range


class SensitivityRange(msgspec.Struct, frozen=True):
    """The range between two order statistics of the simulations with sampled errors."""

    draw_count: int = msgspec.field(name="draws")
    lower: FloatArray = msgspec.field(name="low")
    upper: FloatArray = msgspec.field(name="high")
    coverage_probability: float = msgspec.field(name="share_held")  # for a further simulation
    max_width: float = msgspec.field(name="spread")
    contains_reference: bool = msgspec.field(name="reference_inside")
    contained_fraction: float = msgspec.field(name="share_inside")  # of the reference's values


class ClosedLoopMetrics(msgspec.Struct, frozen=True, kw_only=True):
    difference: float
    tolerance: float
    reference: FloatArray
    surrogate: FloatArray
    held_error_range: SensitivityRange | None = msgspec.field(name="held")
    fresh_error_range: SensitivityRange | None = msgspec.field(name="fresh")
    failed_draw_count: int = msgspec.field(name="broken_draws")
    first_error_message: str | None = msgspec.field(name="first_break")


def declare_cases(spec: Spec, history: History) -> Iterator[Case]:
    for name in spec.closed_loop.tolerances if spec.closed_loop else ():
        yield Case("closed_loop", ("closed_loop", "tolerances", name), output=name)


def evaluate_cases(cases: Sequence[Case], results: ScanResults) -> Iterator[CheckResult]:
    settings = results.spec.closed_loop
    assert settings
    simulations = run_simulations(results, settings)
    for case in cases:
        name = case.output
        reference, nominal = simulations.reference[name], simulations.nominal[name]
        ranges = {
            mode: _compute_sensitivity_range([outputs[name] for outputs in draws], reference)
            for mode, draws in simulations.perturbed.items()
        }
        metrics = ClosedLoopMetrics(
            difference=float(np.abs(nominal - reference).max()),
            tolerance=settings.tolerances[name],
            reference=reference,
            surrogate=nominal,
            held_error_range=ranges["held"],
            fresh_error_range=ranges["fresh"],
            failed_draw_count=len(simulations.error_messages),
            first_error_message=next(iter(simulations.error_messages), None),
        )
        is_within_tolerance = metrics.difference <= metrics.tolerance  # False for NaN
        diagnostic = _build_diagnostic(name, is_within_tolerance, metrics)
        yield CheckResult("pass" if is_within_tolerance else "fail", diagnostic, metrics)


def _compute_sensitivity_range(
    draws: list[FloatArray], reference: FloatArray
) -> SensitivityRange | None:
    if not draws:
        return None
    lower, upper, probability = compute_central_range(np.array(draws))
    fraction = float(np.mean((lower <= reference) & (reference <= upper)))
    with np.errstate(invalid="ignore"):
        max_width = float(np.max(upper - lower))
    return SensitivityRange(
        len(draws), lower, upper, probability, max_width, fraction == 1, fraction
    )


def _build_diagnostic(
    name: str, is_within_tolerance: bool, metrics: ClosedLoopMetrics
) -> Diagnostic:
    sentences = [
        f"{name} differs from the reference by {metrics.difference:.3g}; the tolerance is "
        f"{metrics.tolerance:g}.",
        "One reference supports no statistical claim. For one, gate the results of many "
        "scenarios, as docs/coupled-simulations.md in pytest-conformal describes.",
    ]
    ranges = metrics.held_error_range, metrics.fresh_error_range
    sentences += [
        f"With {mode} errors added, {sensitivity.coverage_probability:.0%} of simulations lie in "
        f"a range of {sensitivity.max_width:.3g}."
        for mode, sensitivity in zip(ERROR_MODES, ranges, strict=True)
        if sensitivity
    ]
    warnings: tuple[str, ...] = ()
    if metrics.failed_draw_count:
        sentences.append(
            f"{metrics.failed_draw_count} simulations with sampled errors failed: "
            f"{metrics.first_error_message}"
        )
        warnings = ("Some closed-loop simulations with sampled errors failed; ranges omit them.",)
    return Diagnostic(
        "closed-loop-pass" if is_within_tolerance else "closed-loop-exceeds-tolerance",
        " ".join(sentences),
        "The simulation deviates from its reference",
        "Improve the model on the inputs that the simulation visits.",
        warnings,
    )
