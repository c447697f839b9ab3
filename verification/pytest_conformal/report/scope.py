"""The splits and outputs that a spec is certified for, and the inputs that it serves."""

from dataclasses import dataclass

from pytest_conformal.conformal.limits import Limits
from pytest_conformal.errors import format_list
from pytest_conformal.records.cases import CaseResult
from pytest_conformal.records.certificate import Certificate
from pytest_conformal.records.metrics import CoverageMetrics
from pytest_conformal.report.formatting import (
    VERDICT_ORDER,
    format_coverage,
    format_number,
    format_range,
)
from pytest_conformal.report.widths import get_output_entry

type CoverageCase = tuple[CaseResult, CoverageMetrics]
_MAX_INPUT_COUNT = 12


@dataclass(frozen=True)
class Scope:
    """Either the certified or the uncertified outputs of one split."""

    is_certified: bool
    split: str
    description: str | None
    coverage_text: str

    @property
    def heading(self) -> str:
        prefix = "Certified for inputs like" if self.is_certified else "Not certified for"
        return f"{prefix} {self.split}"

    @property
    def detail(self) -> str:
        """The remainder of the sentence that `heading` starts."""
        description = f" ({self.description.rstrip('.')})" if self.description else ""
        return f"{description}: {self.coverage_text}."


def group_by_split(certificate: Certificate) -> dict[str, dict[str, CoverageCase]]:
    """Return the coverage cases by split, then by output."""
    splits: dict[str, dict[str, CoverageCase]] = {}
    for case, metrics in certificate.coverage_cases:
        splits.setdefault(case.split or "", {})[case.output or ""] = case, metrics
    return splits


def rank_outputs(*certificates: Certificate) -> list[str]:
    """Return the output names by decreasing severity, then by increasing coverage."""

    def get_sort_key(coverage_case: CoverageCase) -> tuple[int, float]:
        case, metrics = coverage_case
        return VERDICT_ORDER[case.verdict], metrics.coverage

    cases = (case for certificate in certificates for case in certificate.coverage_cases)
    return list(dict.fromkeys(case.output or "" for case, _ in sorted(cases, key=get_sort_key)))


def is_certified(certificate: Certificate, case: CaseResult, metrics: CoverageMetrics) -> bool:
    record, is_claimed = certificate.record_data, metrics.required_coverage is not None
    if record and record.joint and not is_claimed:
        # Simultaneous coverage of all outputs implies coverage of each output.
        return any(
            is_certified(certificate, joint_case, joint_metrics)
            for joint_case, joint_metrics in certificate.coverage_cases
            if joint_metrics.required_coverage is not None
            and joint_case.split == case.split
            and joint_case.output not in record.outputs
        )
    return certificate.verdict == "certified" and case.verdict == "pass" and is_claimed


def get_coverage_verdict(
    certificate: Certificate, case: CaseResult, metrics: CoverageMetrics
) -> str:
    """Return the most severe verdict on this coverage. It is "pass" only if it is certified."""
    if case.verdict not in ("pass", "measured"):
        return case.verdict
    verdicts = (
        other.verdict
        for other in certificate.cases
        if other.check in ("demonstrate", "slices")
        and (other.split, other.output) == (case.split, case.output)
    )
    verdict = min([case.verdict, *verdicts], key=VERDICT_ORDER.__getitem__)
    if verdict not in ("pass", "measured"):
        return verdict
    return "pass" if is_certified(certificate, case, metrics) else "measured"


def format_with_unit(certificate: Certificate, output: str) -> str:
    entry = get_output_entry(certificate, output)
    return f"{output} ({entry.unit})" if entry and entry.unit else output


def get_split_description(certificate: Certificate, split: str) -> str | None:
    record = certificate.record_data
    return record.splits[split].description if record and split in record.splits else None


def build_scopes(certificate: Certificate) -> list[Scope]:
    """Return the certified scopes, then the uncertified ones with each output's coverage."""
    if certificate.verdict != "certified":
        return []
    scopes = []
    for split, cases in group_by_split(certificate).items():
        certified: dict[str, CoverageMetrics] = {}
        uncertified: dict[str, CoverageMetrics] = {}
        for output, (case, metrics) in cases.items():
            destination = certified if is_certified(certificate, case, metrics) else uncertified
            destination[output] = metrics
        description = get_split_description(certificate, split)
        if certified:
            claimed = [
                metrics for metrics in certified.values() if metrics.required_coverage is not None
            ]
            text = f"coverage {format_range(metrics.coverage for metrics in claimed)}"
            if uncertified:
                text += f" for {format_list(certified)}"
            else:
                text += _describe_array_coverage(certificate, certified)
            scopes.append(Scope(True, split, description, text))
        if uncertified:
            outputs = sorted(uncertified, key=lambda output: uncertified[output].coverage)
            entries = (f"{output} {format_coverage(uncertified[output])}" for output in outputs)
            text = f"coverage {format_list(entries, max_count=6)}"
            scopes.append(Scope(False, split, None if certified else description, text))
    return sorted(scopes, key=lambda scope: not scope.is_certified)


def _describe_array_coverage(certificate: Certificate, outputs: dict[str, CoverageMetrics]) -> str:
    if certificate.record_data and certificate.record_data.joint:
        return " for all outputs jointly"
    simultaneous = {
        name: metrics.simultaneous_coverage
        for name, metrics in outputs.items()
        if metrics.simultaneous_coverage is not None
    }
    if not simultaneous:
        return ""
    weighted = [
        metrics.weighted_coverage
        for metrics in outputs.values()
        if metrics.weighted_coverage is not None
    ]
    # Cells whose value is zero are trivially covered, and inflate the unweighted coverage.
    weighted_text = f", or {format_range(weighted)} weighted by value" if weighted else ""
    coverages = format_range(simultaneous.values())
    is_repeated = all(simultaneous.get(name) == entry.coverage for name, entry in outputs.items())
    prefix = "" if is_repeated else f"{weighted_text}; {coverages}"
    return f"{prefix} for all of {format_list(simultaneous, 3)} simultaneously"


def describe_serving_conditions(certificate: Certificate) -> str:
    """Describe the domain, the guard, and a tested range that excludes rows. Else return ""."""
    if not (record := certificate.record_data):
        return ""
    conditions = [f"within {_format_box(record.domain)}"] if record.domain else []
    if guard := record.guard:
        function = guard.python and guard.python.rpartition("/")[2]
        rule = _format_box(guard.box) if guard.box else function or f"the column {guard.column}"
        conditions.append(f"where its guard ({rule}) accepts")
    if any(table.out_of_range_count for table in record.splits.values()):
        conditions.append("within the tested range")
    if not conditions:
        return ""
    fractions = [
        f"{excluded_count / (table.row_count + excluded_count):.1%} of {name}"
        for name, table in record.splits.items()
        if (excluded_count := table.excluded_row_count)
    ]
    exclusions = f" Excluded rows: {format_list(fractions)}." if fractions else ""
    verb = "Served" if certificate.verdict in ("certified", "no-interval") else "Evaluated"
    return f"{verb} only {', and '.join(conditions)}.{exclusions}"


def _format_box(box: dict[str, Limits]) -> str:
    ranges = (f"{name} {_format_limits(*limits)}" for name, limits in box.items())
    return format_list(ranges, _MAX_INPUT_COUNT)


def _format_limits(lower: float | None, upper: float | None) -> str:
    if lower is None:
        return f"up to {format_number(upper, 6)}"
    if upper is None:
        return f"from {format_number(lower, 6)}"
    return f"{format_number(lower, 6)} to {format_number(upper, 6)}"
