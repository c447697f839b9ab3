"""The first screen of the HTML report: the session's verdict, then each model's."""

from collections import Counter
from collections.abc import Iterator, Sequence

from pytest_conformal.errors import format_count
from pytest_conformal.records.certificate import Certificate
from pytest_conformal.records.results import GateSession
from pytest_conformal.report import summary
from pytest_conformal.report.coverage_chart import render_coverage_chart
from pytest_conformal.report.facts import collect_facts
from pytest_conformal.report.formatting import VERDICT_SYMBOLS, format_time
from pytest_conformal.report.markup import (
    Content,
    Html,
    make_anchor,
    render_badge,
    render_list,
    render_message,
    render_note,
    render_tag,
)
from pytest_conformal.report.scope import Scope, build_scopes, describe_serving_conditions
from pytest_conformal.report.summary import ModelSummary

type Fact = tuple[str, str]  # a heading, which may be empty, and a text
_MAX_REASON_COUNT, _MAX_NOTICE_COUNT, _MAX_SCOPE_COUNT, _MAX_MODEL_COUNT = 3, 8, 12, 6


def render_banner(session: GateSession, models: list[ModelSummary]) -> Html:
    start_time = format_time(session.provenance.started)
    provenance = " · ".join(filter(None, [start_time, summary.format_commit(session, 12)]))
    needs_review = session.verdict == "certified" and any(
        map(summary.needs_review, session.certificates)
    )
    verdict = summary.get_session_display_verdict(session)
    bound = (
        ", so rejected"
        if verdict == "inconclusive"
        else summary.format_session_bound_suffix(session)
    )
    totals = render_tag("b", summary.format_totals(session))
    # The models' cards may not fit on one screen, so each has a line here.
    model_lines = map(_render_model_line, models) if len(models) > 1 else ()
    return render_tag(
        "header",
        render_tag("h2", render_badge(verdict), bound),
        render_tag("p", totals, " ", _describe_verdict(session)),
        render_list(summary.get_session_problems(session), _MAX_NOTICE_COUNT),
        render_list(model_lines, _MAX_MODEL_COUNT, location="below"),
        render_note(provenance, " · ", render_tag("a", "Terms", href="#terms")),
        class_=f"box is-{'waived' if needs_review else verdict}",
    )


def _describe_verdict(session: GateSession) -> str:
    if summary.get_failed_gate_tests(session):
        return "The verdicts below are unreliable."
    if summary.get_session_display_verdict(session) == "inconclusive":
        return _describe_inconclusive_session(session)
    if session.verdict == "rejected":
        return "Do not serve the intervals of a rejected spec. This session cannot be approved."
    if session.verdict == "incomplete":
        return (
            "Part of the gate did not run, so this session is uncertified and cannot be approved."
        )
    if all(certificate.verdict == "no-interval" for certificate in session.certificates):
        return "No check rejects a model, but no model has prediction intervals."
    return (
        "A spec is one calibration of a model's prediction intervals. Certified specs may be "
        "served for the inputs below. Coverage is the fraction of labels inside their intervals."
    )


def _describe_inconclusive_session(session: GateSession) -> str:
    text = "The evidence neither certifies nor refutes these intervals. Do not serve them yet."
    shortfalls = [
        (metrics.coverage, metrics.required_coverage)
        for certificate in session.certificates
        for case, metrics in certificate.coverage_cases
        if metrics.coverage < (metrics.required_coverage or 0) and case.verdict != "waived"
    ]
    if shortfalls:
        coverage, required = min(shortfalls)
        text += f" An observed coverage of {coverage:.3f} is below the required {required:g}."
    return text


def _render_model_line(model: ModelSummary) -> Content:
    certificates = model.certificates
    line: list[Content] = [render_tag("a", model.name, href=f"#{_make_model_anchor(model)}"), ":"]
    for verdict, count in Counter(map(summary.get_display_verdict, certificates)).items():
        prefix = f" {format_count(count, 'spec')} " if len(certificates) > 1 else " "
        bound = summary.format_bound_suffix(*certificates) if verdict == "certified" else ""
        line += [prefix, render_badge(verdict), bound, "."]
    flags = {
        "Changed": any(certificate.changes for certificate in certificates),
        "Not yet approved": any(map(summary.is_unapproved, certificates)),
    }
    line += [
        render_tag("b", f" {VERDICT_SYMBOLS['waived']} {label}.", class_="is-waived")
        for label, is_set in flags.items()
        if is_set
    ]
    return line


def render_model_card(model: ModelSummary) -> Html:
    """A fact that all of the model's specs share is stated once, after them."""
    all_facts = [_list_facts(certificate) for certificate in model.certificates]
    shared_facts = [fact for fact in all_facts[0] if all(fact in facts for facts in all_facts)]
    entries = (
        _render_entry(certificate, [fact for fact in facts if fact not in shared_facts])
        for certificate, facts in zip(model.certificates, all_facts, strict=True)
    )
    return render_tag(
        "article",
        render_model_heading(model),
        entries,
        _render_facts(shared_facts),
        id=_make_model_anchor(model),
    )


def _list_facts(certificate: Certificate) -> list[Fact]:
    conditions = describe_serving_conditions(certificate)
    return [*[("", conditions)] * bool(conditions), *collect_facts(certificate).items()]


def _render_facts(facts: list[Fact]) -> Content:
    return [
        render_note(heading and render_tag("b", f"{heading}: "), text) for heading, text in facts
    ]


def render_model_heading(model: ModelSummary) -> Html:
    digest = model.sha256 and render_tag("small", model.sha256[:12])
    return render_tag("h3", f"Model {model.name} ", digest)


def _make_model_anchor(model: ModelSummary) -> str:
    return f"model-{make_anchor(model.certificates[0].name)}"


def _render_entry(certificate: Certificate, facts: list[Fact]) -> Html:
    bound, status = summary.format_bound_suffix(certificate), summary.describe_status(certificate)
    verdict = summary.get_display_verdict(certificate)
    link = render_tag("a", certificate.name, href=f"#{make_anchor(certificate.name)}")
    unapproved_flag = render_tag(
        "b", f"{VERDICT_SYMBOLS['waived']} Not yet approved. ", class_="is-waived"
    )
    text_column = render_tag(
        "div",
        render_tag("p", link, ": ", render_badge(verdict), bound),
        certificate.use and render_note(certificate.use),
        _render_rejection(certificate),
        status and render_tag("p", status),
        _render_notices("Changed since approval", certificate.changes),
        render_list(map(_render_scope, build_scopes(certificate)), _MAX_SCOPE_COUNT, "scopes"),
        _render_notices("Warnings", summary.get_warnings(certificate)),
        render_note(unapproved_flag, summary.UNAPPROVED_NOTICE)
        if summary.is_unapproved(certificate)
        else None,
        _render_facts(facts),
    )
    chart = render_coverage_chart(certificate)
    return render_tag("div", text_column, chart, class_=f"entry is-{verdict}")


def _render_rejection(certificate: Certificate) -> Iterator[Html]:
    """Hints are for the spec's author, so they are in the spec's own section."""
    if not (reasons := summary.get_rejection_reasons(certificate)):
        return
    first, *others = reasons
    title = render_tag("b", f"{first.title}. ", class_=f"is-{first.cases[0].verdict}")
    yield render_tag("p", title, render_message(first.message))
    if others:
        yield render_note("Other findings, which may have the same cause:")
        items = (
            [render_tag("b", f"{other.title}. "), render_message(other.message)] for other in others
        )
        yield render_list(items, _MAX_REASON_COUNT, "also")


def _render_scope(scope: Scope) -> Content:
    verdict = "pass" if scope.is_certified else "measured"
    heading = f"{VERDICT_SYMBOLS[verdict]} {scope.heading}"
    return [render_tag("b", heading, class_=f"is-{verdict}"), scope.detail]


def _render_notices(heading: str, messages: Sequence[str]) -> Content:
    if not messages:
        return None
    title = render_tag("b", f"{VERDICT_SYMBOLS['waived']} {heading}", class_="is-waived")
    items = render_list(map(render_message, messages), _MAX_NOTICE_COUNT)
    return render_tag("div", title, items, class_="box is-waived")
