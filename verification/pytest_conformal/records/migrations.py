"""Migration from record format 1. It has no checksum, so its redundant fields are cross-checked."""

import math
from copy import replace
from statistics import fmean
from typing import Any

from pytest_conformal.conformal.scores import CONFORMITY_SCORES
from pytest_conformal.io.hashes import combine_digests
from pytest_conformal.records.cases import REJECTING_VERDICTS
from pytest_conformal.records.codec import from_builtins
from pytest_conformal.records.schema import OutputEntry, RecordData


def migrate_format_1(content: dict[str, Any]) -> RecordData:
    """Derive the fields that format 1 lacks. Raises a ValueError for the first inconsistency."""
    data = from_builtins(content, RecordData)
    _require_consistent("imported" in content and "shown" not in content, "its format and its keys")
    _validate_verdict(data)
    _validate_requirements(data)
    for name, output in data.outputs.items():
        _validate_output(data, name, output)
    lower_bounds = {name: _collect_lower_bounds(data, name) for name in data.outputs}
    outputs = {
        name: replace(
            _add_mean_half_widths(output),
            is_claimed=bool(lower_bounds[name]),
            coverage_lower_bound=min(lower_bounds[name], default=None),
        )
        for name, output in data.outputs.items()
    }
    digests = {file: data.files[file] for file in data.model.files}
    valid_hashes = combine_digests(digests.values()), combine_digests(set(digests.values()))
    _require_consistent(
        not digests or data.model_sha256 in valid_hashes, "its model's hash and its files"
    )
    requirements = data.requirements
    domain = {
        name: requirements[k] for name in data.inputs if (k := f"domain.{name}") in requirements
    }
    return replace(
        data,
        coverage_lower_bound=min(
            (bound for bounds in lower_bounds.values() for bound in bounds), default=None
        ),
        model=replace(data.model, digests=digests, function=requirements.get("model.python")),
        outputs=outputs,
        domain={name: (lower, upper) for name, (lower, upper) in domain.items()},
    )


def _add_mean_half_widths(output: OutputEntry) -> OutputEntry:
    """Format 1 stores only medians. With a constant width in each bin, the mean equals them."""
    if not CONFORMITY_SCORES[output.score].has_constant_width:
        return output
    if not output.bins:
        return replace(output, mean_half_width=output.half_width)
    bins = tuple(replace(entry, mean_half_width=entry.half_width) for entry in output.bins)
    mean = fmean([entry.half_width for entry in bins], [entry.row_count for entry in bins])
    return replace(output, bins=bins, mean_half_width=mean)


def _collect_lower_bounds(data: RecordData, output_name: str) -> list[float]:
    """Return the coverage lower bound of every split that has a claim on `output_name`."""
    targets = (output_name, "joint") if data.joint else (output_name,)
    cases = [case for case in data.cases if case.output in targets]
    claims = {
        (case.split, case.output)
        for case in cases
        if case.check in ("coverage", "demonstrate", "slices")
        and case.verdict != "measured"
        and not case.figures.get("cannot_fail")
    }
    return [
        case.figures["lower_bound"]
        for case in cases
        if case.check == "coverage" and (case.split, case.output) in claims
    ]


def _validate_verdict(data: RecordData) -> None:
    is_rejected = any(case.verdict in REJECTING_VERDICTS for case in data.cases)
    expected = "rejected" if is_rejected else "no-interval" if data.no_interval else "certified"
    _require_consistent(bool(data.cases) and data.verdict == expected, "its verdict and its cases")
    _require_consistent(
        all(case.spec == data.name for case in data.cases), "its name and its cases"
    )


def _validate_requirements(data: RecordData) -> None:
    requirements = data.requirements
    if data.outputs:
        _require_consistent(data.confidence == requirements["confidence"], "its confidence levels")
        _require_consistent(data.model.returns == requirements["model.returns"], "its units")
    box = data.guard.box if data.guard else None
    actual_box = {f"guard.box.{name}": list(limits) for name, limits in (box or {}).items()}
    expected_box = {k: limits for k, limits in requirements.items() if k.startswith("guard.box.")}
    _require_consistent(actual_box == expected_box, "its guard and its requirements")
    binning = data.calibration.binning if data.calibration else None
    edges = list(binning.edges) if binning and binning.edges else None
    _require_consistent(
        edges == requirements.get("calibration.by.edges"), "its bins and its requirements"
    )


def _validate_output(data: RecordData, name: str, output: OutputEntry) -> None:
    actual_settings = [output.transform, output.score, output.bounds and list(output.bounds)]
    expected_settings = [
        data.requirements.get(f"outputs.{name}.{key}") for key in ("transform", "score", "bounds")
    ]
    _require_consistent(actual_settings == expected_settings, f"the settings of {name}")
    figures = {(case.check, case.output): case.figures for case in data.cases}
    _require_consistent(
        figures["width", name]["half_width"] == output.half_width, f"the half-widths of {name}"
    )
    rank_figures = figures["exact_rank", "joint" if data.joint else name]
    thresholds = [entry.threshold for entry in output.bins] if output.bins else [output.threshold]
    for actual, bin_figures in zip(
        thresholds, rank_figures.get("bins", [rank_figures]), strict=True
    ):
        expected = bin_figures["threshold"]
        if data.joint:
            expected = data.joint.offsets[name] + expected * data.joint.scales[name]
        _require_consistent(
            actual is not None and math.isclose(actual, expected, rel_tol=1e-12),
            f"the threshold of {name} and its exact_rank case",
        )
    _require_consistent(len((data.residuals or {})[name]) > 0, f"the errors of {name}")


def _require_consistent(is_consistent: bool, subject: str) -> None:
    if not is_consistent:
        raise ValueError(f"{subject} are inconsistent")
