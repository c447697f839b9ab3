"""The compact summary at the end of a pytest session."""

import textwrap
from collections import Counter
from collections.abc import Iterator

from pytest_conformal.errors import format_list
from pytest_conformal.records.certificate import Certificate
from pytest_conformal.records.results import GateSession
from pytest_conformal.report import scope, summary, widths
from pytest_conformal.report.formatting import format_coverage, replace_unprintable

type Line = tuple[str, str | None]  # text and colour
_COLOURS = {"certified": "green", "rejected": "red", "incomplete": "yellow"}
_MAX_TABLE_COUNT, _MAX_OUTPUT_COUNT, _MAX_NOTICE_COUNT = 16, 12, 8
_VERDICT_SUFFIXES = {
    "pass": "",
    "measured": "~",
    "waived": " waived",
    "inconclusive": " ?",
    "fail": " FAIL",
}


def render_terminal_lines(session: GateSession, width: int = 80) -> Iterator[Line]:
    certificates = session.certificates
    for certificate in certificates:
        include_table = len(certificates) <= _MAX_TABLE_COUNT or certificate.verdict == "rejected"
        yield from render_spec_lines(certificate, width, include_table=include_table)
    unapproved_names = [
        certificate.name
        for certificate in certificates
        if certificate.coverage_cases and not certificate.approved_model_sha256
    ]
    if unapproved_names:
        text = f"No approved record to compare with: {format_list(unapproved_names)}"
        yield from _wrap_text(text, None, width)
    coverage_cases = (case for entry in certificates for case, _ in entry.coverage_cases)
    if any(case.verdict == "measured" for case in coverage_cases):
        yield "~ measured only: not part of the verdict", None
    for omission in session.omissions:
        yield f"incomplete: {replace_unprintable(omission)}", "yellow"
    for test_id in summary.get_failed_gate_tests(session):
        yield f"failed: {replace_unprintable(test_id)}", "red"
    counts = Counter(certificate.verdict for certificate in certificates)
    totals = ", ".join(f"{count} {verdict}" for verdict, count in counts.items()) or "no specs"
    text = f"Verdict: {session.verdict} ({totals}){summary.format_session_bound_suffix(session)}"
    yield from _wrap_text(text, _COLOURS[session.verdict], width)


def render_spec_lines(
    certificate: Certificate,
    width: int = 80,
    *,
    include_table: bool = True,
    include_messages: bool = False,
) -> Iterator[Line]:
    bound = summary.format_bound_suffix(certificate)
    heading_lines = [f"{certificate.name}: {certificate.verdict}{bound}"]
    if certificate.model_sha256:
        heading_lines.append(f"  model {certificate.model_sha256[:12]}")
    joined_heading = ", ".join(map(str.strip, heading_lines))
    for line in [joined_heading] if len(joined_heading) <= width else heading_lines:
        yield from _wrap_text(line, _COLOURS.get(certificate.verdict), width)
    if include_table:
        yield from ((f"  {line}", None) for line in _render_table(certificate, width - 2))
    for index, reason in enumerate(summary.get_rejection_reasons(certificate)):
        first_case = reason.cases[0]
        text = f"  {first_case.verdict}: {reason.title}"
        if first_case.verdict != "error":
            text += f" ({format_list((case.name for case in reason.cases), max_count=3)})"
        # pytest has already printed each failure in full, so only the first hint is repeated.
        message = first_case.diagnostic.message if include_messages else ""
        text += f". {message} {reason.hint if index == 0 else ''}"
        yield from _wrap_text(text.replace(".  ", ". "), "red", width)
    notices = {"changed": certificate.changes, "note": summary.get_warnings(certificate)}
    for label, messages in notices.items():
        for message in messages[:_MAX_NOTICE_COUNT]:
            yield from _wrap_text(f"  {label}: {message}", "yellow", width)
        if (omitted_count := len(messages) - _MAX_NOTICE_COUNT) > 0:
            yield f"  {label}: {omitted_count:,} more, in results.json", "yellow"


def _render_table(certificate: Certificate, width: int) -> Iterator[str]:
    """Render one column per output, wrapped into blocks of at most `width` characters."""
    if not (splits := scope.group_by_split(certificate)):
        return
    outputs = list(dict.fromkeys(output for cases in splits.values() for output in cases))
    if len(outputs) > _MAX_OUTPUT_COUNT:
        outputs = scope.rank_outputs(certificate)
    row_counts, claims = [], []
    for cases in splits.values():
        split_metrics = [metrics for _, metrics in cases.values()]
        row_counts.append(f"{split_metrics[0].row_count:,}")
        claim_texts = (
            metrics.claim_text for metrics in split_metrics if metrics.required_coverage is not None
        )
        claims.append(" / ".join(dict.fromkeys(claim_texts)) or "-")
    split_column = _format_column(["coverage", *splits, "half-width"], width // 4)
    blocks = [
        [
            split_column,
            _format_column(["rows", *row_counts, ""], width // 6),
            _format_column(["required", *claims, ""], width // 3),
        ]
    ]
    for output in outputs[:_MAX_OUTPUT_COUNT]:
        cells = [_format_cell(cases.get(output)) for cases in splits.values()]
        half_width = widths.format_half_width(widths.get_output_entry(certificate, output))
        column = _format_column([output, *cells, half_width], width // 2)
        block_width = sum(len(previous_column[0]) + 2 for previous_column in blocks[-1])
        if block_width + len(column[0]) > width:
            blocks.append([split_column])
        blocks[-1].append(column)
    yield from ("  ".join(row).rstrip() for block in blocks for row in zip(*block, strict=True))
    if len(outputs) > _MAX_OUTPUT_COUNT:
        yield f"the {_MAX_OUTPUT_COUNT} worst of {len(outputs):,} outputs"


def _format_column(cells: list[str], max_width: int) -> list[str]:
    truncated = [cell if len(cell) <= max_width else f"{cell[: max_width - 2]}.." for cell in cells]
    column_width = max(map(len, truncated))
    return [replace_unprintable(cell).ljust(column_width) for cell in truncated]


def _format_cell(coverage_case: scope.CoverageCase | None) -> str:
    if not coverage_case:
        return ""
    case, metrics = coverage_case
    return format_coverage(metrics) + _VERDICT_SUFFIXES[case.verdict]


def _wrap_text(text: str, colour: str | None, width: int) -> Iterator[Line]:
    for line in textwrap.wrap(
        replace_unprintable(text),
        width,
        subsequent_indent="    ",
        break_long_words=False,
        break_on_hyphens=False,
    ):
        yield line, colour
