"""What a review needs beside the coverage: the method, the other checks and the approval."""

from collections.abc import Iterator

from pytest_conformal.errors import format_count, format_list
from pytest_conformal.records.cases import CaseResult
from pytest_conformal.records.certificate import Certificate
from pytest_conformal.records.schema import RecordData
from pytest_conformal.report.formatting import format_number, format_time

_MAX_INPUT_COUNT = 12
_SCORE_NAMES = {
    "absolute": "absolute residuals",
    "normalized": "residuals normalized by the model's standard deviation",
    "learned": "residuals normalized by a fitted scale model",
    "quantile": "conformalized quantile regression",
}
_TAILS_LABELS = {
    "equal": "equal tails",
    "upper": "one-sided (upper) intervals",
    "lower": "one-sided (lower) intervals",
}


def collect_facts(certificate: Certificate) -> dict[str, str]:
    """Return one sentence for each subject that applies to the spec, by heading."""
    record = certificate.record_data
    facts = {
        "Proofs": _describe_proofs(certificate),
        "Closed loop": _describe_closed_loop(certificate),
        "Coverage with the fallback": _describe_fallback(certificate),
        "Method": "; ".join([_describe_method(record), *_list_variants(record)]) if record else "",
        "Labels": (record.label_source if record else None) or "",
        "Inputs": _describe_inputs(record) if record else "",
        "Approval": _describe_approval(certificate),
    }
    return {heading: f"{text.rstrip('.')}." for heading, text in facts.items() if text}


def _describe_method(record: RecordData) -> str:
    if not (calibration := record.calibration):
        return "the model's own intervals, without calibration" if record.outputs else ""
    outputs = record.outputs.values()
    scores = dict.fromkeys(_SCORE_NAMES.get(output.score, output.score) for output in outputs)
    variants = {
        "Mondrian bins": any(output.bins for output in outputs),
        "covariate-shift weights": calibration.target_distribution,
        "equal weights for groups": calibration.guarantee == "new-run",
        "a PAC guarantee": isinstance(calibration.guarantee, dict),
        "one score for all outputs": record.joint,
    }
    features = [*scores, *(name for name, is_used in variants.items() if is_used)]
    return f"split conformal prediction, with {' and '.join(features)}"


def _list_variants(record: RecordData) -> list[str]:
    """List only what differs from symmetric intervals of the model's outputs, at one level."""
    outputs_by_label: dict[str, list[str]] = {}
    for name, output in record.outputs.items():
        if output.tails != "symmetric":
            outputs_by_label.setdefault(_TAILS_LABELS[output.tails], []).append(name)
        if output.derived:
            outputs_by_label.setdefault("values derived from other outputs", []).append(name)
    parts = [f"{label} for {format_list(names)}" for label, names in outputs_by_label.items()]
    entries = (entry for output in record.outputs.values() for entry in output.extra_levels or ())
    if levels := sorted({entry.confidence for entry in entries}):
        parts.append(f"also at nominal coverage {format_list(f'{level:g}' for level in levels)}")
    return parts


def _describe_inputs(record: RecordData) -> str:
    units = {name: kind.unit for name, kind in record.input_kinds.items() if kind.unit}
    names = (f"{name} ({units[name]})" if name in units else name for name in record.inputs)
    return format_list(names, _MAX_INPUT_COUNT) if units else ""


def _describe_approval(certificate: Certificate) -> str:
    if not certificate.approved_model_sha256:
        return ""
    text = f"model {certificate.approved_model_sha256[:12]}"
    if certificate.approved_model_sha256 != certificate.model_sha256:
        text = f"only the earlier {text}"
    if not (approval := certificate.approval):
        return f"{text}; no reviewer or date was recorded"
    text += f", by {approval.reviewer or 'an unnamed reviewer'}"
    text += f", on {format_time(approval.time)}"
    return f"{text}. Reason: {approval.reason}" if approval.reason else text


def _get_cases(certificate: Certificate, check: str) -> list[CaseResult]:
    return [case for case in certificate.cases if case.check == check and case.figures]


def _describe_proofs(certificate: Certificate) -> str:
    return "; ".join(
        text
        for check, scope in (("bounds", "over the domain"), ("robustness", "around the test rows"))
        for text in _describe_property(certificate, check, scope)
    )


def _describe_property(certificate: Certificate, name: str, scope: str) -> Iterator[str]:
    cases = _get_cases(certificate, name)
    output_count = len(certificate.record_data.outputs) if certificate.record_data else 0
    if name == "bounds":  # without limits, the case only requires finite predictions
        cases = [
            case
            for case in cases
            if case.figures["proof"] or any(limit is not None for limit in case.figures["bounds"])
        ]
    labels = {
        f"{name}-proved": f"proved {scope}",
        f"{name}-pass": "tested on samples, not proved,",
        f"{name}-violated": "violated",
    }
    outputs_by_label: dict[str, list[str]] = {}
    for case in cases:
        outputs_by_label.setdefault(labels.get(case.code, "not proved"), []).append(
            str(case.output)
        )
    for label, outputs in outputs_by_label.items():
        is_all = len(outputs) == output_count > 1
        subject = "output bounds" if name == "bounds" else name
        yield f"{subject} {label} for {'all outputs' if is_all else format_list(outputs)}"


def _describe_closed_loop(certificate: Certificate) -> str:
    if not (cases := _get_cases(certificate, "closed_loop")):
        return ""
    differences = (
        f"{case.output} by {format_number(case.figures['difference'])} "
        f"(tolerance {case.figures['tolerance']:g})"
        for case in sorted(cases, key=lambda case: case.verdict == "pass")
    )
    passed_count = sum(case.verdict == "pass" for case in cases)
    return (
        f"{passed_count} of {format_count(len(cases), 'result')} within tolerance. "
        f"The simulation differs from its reference in {format_list(differences, 3)}"
    )


def _describe_fallback(certificate: Certificate) -> str:
    entries = []
    for case in _get_cases(certificate, "guard"):
        coverages = {
            output: errors["system_coverage"]
            for output, errors in case.figures.get("outputs", {}).items()
            if errors["system_coverage"] is not None
        }
        if coverages:
            output = min(coverages, key=coverages.__getitem__)
            entries.append(f"{coverages[output]:.3f} of all rows of {case.split} ({output})")
    return f"the lowest is {format_list(entries)}. It is measured, not certified" if entries else ""
