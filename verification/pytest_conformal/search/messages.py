"""Message fragments for the results of searches and proofs."""

from collections.abc import Mapping
from decimal import ROUND_CEILING, ROUND_FLOOR, Context

from pytest_conformal.errors import format_list
from pytest_conformal.records.cases import Diagnostic
from pytest_conformal.search.proving import Proof
from pytest_conformal.spec.schema import Spec

PROOF_LIMITATION = "A proof is for the ONNX graph in real arithmetic, plus a rounding error bound."
_UNPROVED_TITLE = "A claim could not be proved"


def format_inputs(inputs: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={_format_input(value)}" for name, value in inputs.items())


def format_bound(value: float, *, round_up: bool) -> str:
    """Round to four significant digits, in the direction that keeps the bound valid."""
    context = Context(4, ROUND_CEILING if round_up else ROUND_FLOOR)
    return f"{float(context.create_decimal(repr(value))):g}"


def describe_discrete_inputs(spec: Spec, suffix: str = "") -> str:
    """Return a sentence on the sampled categories and missing values, or "" if there are none."""
    categorical = [name for name, settings in spec.inputs.items() if settings.is_category]
    nullable = [
        name
        for name, settings in spec.inputs.items()
        if settings.missing and not settings.is_category
    ]
    subjects = {"the tables' categories of": categorical, "missing values of": nullable}
    sampled = [f"{subject} {format_list(names)}" for subject, names in subjects.items() if names]
    return f" The search sampled {' and '.join(sampled)}{suffix}." if sampled else ""


def describe_incomplete_proof(
    check: str, search_diagnostic: Diagnostic, proof: Proof, scope: str, spec: Spec
) -> Diagnostic:
    """Extend `search_diagnostic` with the reason why `proof` does not cover all of `scope`."""
    if proof.unsupported_reason:
        code, reason = "proof-unsupported", f"It is not proved, because {proof.unsupported_reason}."
        hint = f"Export the model as a dense ONNX network, or remove `{check}` from `prove`."
    else:
        percentage = format_bound(100 * proof.proved_fraction, round_up=False)
        code = "unproved"
        reason = f"It is proved for only {percentage}% of {scope}, after {proof.box_count:,} boxes."
        if spec.guard and spec.guard.python:
            reason += " A proof also covers the inputs that a Python guard excludes."
        hint = f"Increase `search.budget`, or remove `{check}` from `prove`."
    return Diagnostic(
        f"{check}-{code}",
        f"{search_diagnostic.message} {reason}",
        _UNPROVED_TITLE,
        hint,
        limitations=search_diagnostic.limitations,
    )


def _format_input(value: object) -> str:
    if isinstance(value, list):
        return "[...]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
