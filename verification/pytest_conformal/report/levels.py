"""The coverage of a spec at its extra confidence levels."""

from pytest_conformal.records.certificate import Certificate
from pytest_conformal.report.formatting import VERDICT_ORDER, format_coverage, format_lower_bound
from pytest_conformal.report.markup import (
    Content,
    render_badge,
    render_note,
    render_row,
    render_table,
    render_tag,
)

_MAX_ROW_COUNT = 24
_HEADER = ["Output and split", "Nominal", "Coverage", "Lower bound", "Required", "Verdict"]


def render_extra_levels(certificate: Certificate) -> Content:
    if not (cases := certificate.extra_level_cases):
        return None
    cases = sorted(cases, key=lambda entry: (VERDICT_ORDER[entry[0].verdict], entry[1].confidence))
    rows = (
        render_row(
            f"{case.output} on {case.split}",
            f"{metrics.confidence:g}",
            format_coverage(metrics),
            format_lower_bound(metrics.coverage_lower_bound, metrics.required_coverage or 0),
            "none" if metrics.required_coverage is None else f"{metrics.required_coverage:g}",
            render_badge(case.verdict),
            css_class="first",
            labels=["", *_HEADER[1:]],
        )
        for case, metrics in cases[:_MAX_ROW_COUNT]
    )
    omitted_count = len(cases) - _MAX_ROW_COUNT
    return [
        render_tag("h4", "Other confidence levels"),
        render_table(_HEADER, rows, "figures examples"),
        render_note(f"And {omitted_count:,} more, in results.json.") if omitted_count > 0 else None,
    ]
