"""The Markdown summary for a pull request or a CI job page."""

import re
from collections.abc import Iterable, Iterator

from pytest_conformal.records.certificate import Certificate
from pytest_conformal.records.results import GateSession
from pytest_conformal.report import scope, summary, widths
from pytest_conformal.report.examples import format_median_example
from pytest_conformal.report.facts import collect_facts
from pytest_conformal.report.formatting import (
    MISSING,
    VERDICT_SYMBOLS,
    format_coverage,
    format_verdict,
    replace_unprintable,
)
from pytest_conformal.report.markup import render_tag

MAX_CHARACTERS = 60_000  # GitHub rejects a comment of more than 65,536 characters
_MAX_ITEM_COUNT, _MAX_OUTPUT_COUNT, _MAX_REASON_COUNT = 24, 30, 3
_MAX_TEXT_LENGTH = 1_000
# An underscore inside a word is not markup, and is common in names, so it is not escaped.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$#]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.I)


def render_markdown(session: GateSession) -> str:
    models = summary.group_by_model(session.certificates)
    certificates = [certificate for model in models for certificate in model.certificates]
    problems = summary.get_session_problems(session)
    symbol = VERDICT_SYMBOLS[summary.get_session_display_verdict(session)]
    blocks = [
        f"## {symbol} {summary.format_title(session)}",
        summary.format_totals(session),
        _render_list(f"**Gate:** {_escape_text(problem)}" for problem in problems),
    ]
    verdicts = _truncate_blocks(_render_verdicts(models), MAX_CHARACTERS * 2 // 3)
    blocks += verdicts
    if len(verdicts) < len(certificates):
        blocks.append(f"And {len(certificates) - len(verdicts):,} more specs, in report.html.")
    command = _escape_text(session.provenance.command or "pytest")
    commit = summary.format_commit(session, 12)
    footer = [
        summary.GENERAL_LIMITATIONS,
        f"From {command}, at {commit}. The full report is report.html.",
    ]
    remaining_length = MAX_CHARACTERS - sum(len(block) + 2 for block in blocks + footer) - 100
    details = _truncate_blocks(map(_render_details, certificates), remaining_length)
    blocks += details
    if len(details) < len(certificates):
        blocks.append(f"The size limit allows the details of only {len(details)} specs.")
    return _join_blocks(blocks + footer) + "\n"


def _render_verdicts(models: list[summary.ModelSummary]) -> Iterator[str]:
    for model in models:
        digest = f" `{model.sha256[:12]}`" if model.sha256 else ""
        heading = f"### Model {_escape_text(model.name)}{digest}"
        for certificate in model.certificates:
            verdict = format_verdict(summary.get_display_verdict(certificate))
            verdict += summary.format_bound_suffix(certificate)
            items = _render_list(_render_messages(certificate))
            yield _join_blocks([heading, f"**{_escape_text(certificate.name)}**: {verdict}", items])
            heading = ""


def _render_messages(certificate: Certificate) -> Iterator[str]:
    for reason in summary.get_rejection_reasons(certificate)[:_MAX_REASON_COUNT]:
        yield f"**{_escape_text(reason.title)}.** {_escape_text(reason.message)}"
    symbol = VERDICT_SYMBOLS["waived"]
    for change in certificate.changes:
        yield f"**{symbol} Changed since approval:** {_escape_text(change)}"
    if summary.is_unapproved(certificate):
        yield f"**{symbol} Not yet approved.** {summary.UNAPPROVED_NOTICE}"
    for warning in summary.get_warnings(certificate):
        yield f"**{symbol} Warning:** {_escape_text(warning)}"
    sentences = [
        summary.describe_status(certificate),
        *(entry.heading + entry.detail for entry in scope.build_scopes(certificate)),
        scope.describe_serving_conditions(certificate),
        *(f"{heading}: {text}" for heading, text in collect_facts(certificate).items()),
    ]
    yield from map(_escape_text, filter(None, sentences))


def _render_details(certificate: Certificate) -> str:
    # Markdown is not parsed inside the `summary` element, so it needs HTML escaping.
    title = render_tag("summary", " ".join(certificate.name.split()), ": metrics and limitations")
    return _join_blocks(
        [
            f"<details>{title}",
            f"Use: {_escape_text(certificate.use)}" if certificate.use else "",
            _render_list(
                f"**Hint:** {_escape_text(reason.title)}. {_escape_text(reason.hint)}"
                for reason in summary.get_rejection_reasons(certificate)
                if reason.hint
            ),
            "\n".join(_render_table(certificate)),
            _render_list(map(_escape_text, summary.get_limitations(certificate))),
            "</details>",
        ]
    )


def _render_table(certificate: Certificate) -> Iterator[str]:
    """Render one row per output, with its interval width and its coverage on each split."""
    if not (splits := scope.group_by_split(certificate)):
        return
    yield _render_row(
        [
            "Output",
            "Prediction → interval",
            *(f"Coverage of {_escape_text(name)}" for name in splits),
        ]
    )
    yield _render_row(["---"] * (2 + len(splits)))
    outputs = scope.rank_outputs(certificate)
    for output in outputs[:_MAX_OUTPUT_COUNT]:
        width = MISSING
        if entry := widths.get_output_entry(certificate, output):
            example = format_median_example(certificate, output)
            width = ". ".join(filter(None, [example, widths.format_bin_half_widths(entry)]))
        cells = (_format_cell(certificate, cases.get(output)) for cases in splits.values())
        yield _render_row([_escape_text(output), _escape_text(width), *cells])
    if len(outputs) > _MAX_OUTPUT_COUNT:
        yield f"\nThese are the {_MAX_OUTPUT_COUNT} worst of {len(outputs):,} outputs."


def _format_cell(certificate: Certificate, coverage_case: scope.CoverageCase | None) -> str:
    if not coverage_case:
        return MISSING
    case, metrics = coverage_case
    if (verdict := scope.get_coverage_verdict(certificate, case, metrics)) == "pass":
        return format_coverage(metrics)
    label = "not certified" if verdict == "measured" else verdict
    return f"{format_coverage(metrics)} ({label})"


def _escape_text(text: str) -> str:
    """Return one line that renders literally: without markup, links, emoji or mentions."""
    line = " ".join(replace_unprintable(text).split())
    if len(line) > _MAX_TEXT_LENGTH:
        line = f"{line[:_MAX_TEXT_LENGTH]}…"
    # A backslash does not prevent a mention or an issue link, but a word joiner does.
    return re.sub(r"[@#]", "\\g<0>\N{WORD JOINER}", _MARKUP.sub(r"\\\g<0>", line))


def _truncate_blocks(blocks: Iterable[str], max_length: int) -> list[str]:
    """Return the longest prefix of `blocks` that fits in `max_length`, with separators."""
    prefix, length = [], 0
    for block in blocks:
        if (length := length + len(block) + 2) > max_length:
            break
        prefix.append(block)
    return prefix


def _join_blocks(blocks: Iterable[str]) -> str:
    return "\n\n".join(filter(None, blocks))


def _render_list(items: Iterable[str]) -> str:
    lines = [f"- {item}" for item in items]
    if len(lines) > _MAX_ITEM_COUNT:
        lines[_MAX_ITEM_COUNT:] = [f"- And {len(lines) - _MAX_ITEM_COUNT:,} more."]
    return "\n".join(lines)


def _render_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
