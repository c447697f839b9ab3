"""Assembles the HTML report, which is readable without scripts or CSS, and the notebook view."""

from collections.abc import Iterable, Iterator
from importlib.resources import files

from pytest_conformal.records.certificate import Certificate
from pytest_conformal.records.plots import Plot
from pytest_conformal.records.results import GateSession
from pytest_conformal.report import summary
from pytest_conformal.report.comparison import render_comparison
from pytest_conformal.report.coverage_chart import CHART_CAPTION
from pytest_conformal.report.details import render_details
from pytest_conformal.report.markup import Html, render_definitions, render_note, render_tag
from pytest_conformal.report.overview import render_banner, render_model_card, render_model_heading
from pytest_conformal.report.svg import render_plot
from pytest_conformal.report.terminal import render_spec_lines

# page.css uses this element to collapse the content that pytest-html adds after it.
PYTEST_ROWS_TOGGLE = render_tag(
    "details", render_tag("summary", "pytest's results table and environment"), id="pytest-rows"
)
_MAX_DETAILS_LENGTH = 1_100_000  # in characters; specs beyond it have no plots or cases
_TERMS = {
    "Spec": "One calibration of a model's prediction intervals, and the requirements on them. "
    "Each checked requirement is a case.",
    "Split": "A table of labels (true values) that tests the intervals and was not used to "
    "calibrate them. A row is one sample; a group is the rows of one simulation or experiment.",
    "Calibration": "The table whose residuals set the width of the intervals. A split is "
    "exchangeable with it if both were sampled from the same distribution.",
    "Coverage": "The fraction of labels inside their prediction intervals: 0.9 is nine in ten.",
    "Coverage lower bound": "The one-sided 95% lower confidence bound on the true coverage, for "
    "the worst certified output and split. More test data moves it closer to the coverage.",
    "Nominal and required coverage": "The intervals are calibrated for the nominal coverage. The "
    "required coverage is the minimum for the lower bound. It is lower, because a finite sample "
    "cannot demonstrate the nominal coverage itself.",
    "Acceptance region": "The coverages that a split's claim allows. Unless the spec states them, "
    "they are those that sampling variability explains.",
    "Slice": "The rows of a split in one range of an input or of a prediction.",
    "Tested range": "The range of inputs and predictions that the tables support. No interval is "
    "served outside it, outside the spec's domain, or for an input that its guard excludes.",
    "Inconclusive": "The evidence neither establishes nor refutes a requirement. The spec is "
    "rejected until it does.",
    "Not certified": "The coverage was measured, but no claim on it was established.",
    "Half-width (±)": "Half of the width of a prediction interval, or the distance from the "
    "prediction to a one-sided bound. In log units, 0.1 is about 10%. "
    "Signed-log units approximate log units for values over 1, and physical units below.",
    "Score": "The interval score: the interval's width, plus a penalty for each label outside it. "
    "A lower score is better, for the same output, split, units, nominal coverage and sides.",
}


class DisplayedCertificate(Certificate):
    """A certificate with a text representation for the REPL and an HTML one for notebooks."""

    def __repr__(self) -> str:
        lines = render_spec_lines(self, width=100, include_messages=True)
        return "\n".join(text for text, _ in lines)

    def _repr_html_(self) -> str:
        (model,) = summary.group_by_model([self])
        return render_tag(
            "div",
            # Unlike page.css, this stylesheet affects nothing outside the element.
            render_tag("style", Html(_read_stylesheet("style.css"))),
            render_model_card(model),
            render_comparison([self]),
            render_details(self, is_abridged=False, is_open=False),
            class_="conformal",
        )


def render_head() -> str:
    """Return the elements that must precede `render_body` in any page."""
    viewport = '<meta name="viewport" content="width=device-width, initial-scale=1"/>'
    return f"{viewport}<style>{_read_stylesheet('page.css')}{_read_stylesheet('style.css')}</style>"


def render_document(session: GateSession) -> str:
    """Return a complete page, for a session without pytest-html."""
    title = render_tag("title", summary.format_title(session))
    head = f'<head><meta charset="utf-8"/>{render_head()}{title}</head>'
    return f'<!DOCTYPE html><html lang="en">{head}<body>{render_body(session)}</body></html>'


def render_plot_document(title: str, plots: Iterable[Plot]) -> str:
    """Return a complete page that has only `plots`, each with its caption."""
    figures = (
        render_tag("figure", render_plot(plot), render_tag("figcaption", plot.caption))
        for plot in plots
    )
    head = f'<head><meta charset="utf-8"/>{render_tag("title", title)}</head>'
    body = render_tag("body", render_tag("h1", title), figures, style="font-family: sans-serif")
    return f'<!DOCTYPE html><html lang="en">{head}{body}</html>'


def render_body(session: GateSession) -> str:
    """Return the report's `main` element."""
    models = summary.group_by_model(session.certificates)
    has_charts = any(certificate.coverage_upper_bounds for certificate in session.certificates)
    pointer = " The limitations of each spec are listed with its plots, below."
    body = render_tag(
        "main",
        render_banner(session, models),
        map(render_model_card, models),
        render_note(CHART_CAPTION) if has_charts else None,
        render_tag("h2", "Limitations"),
        render_tag("p", summary.GENERAL_LIMITATIONS, pointer),
        render_tag("h2", "Widths and coverage") if models else None,
        _render_model_sections(models, expand_all=len(session.certificates) == 1),
        render_tag("h2", "Terms", id="terms"),
        render_definitions(_TERMS),
        render_tag("h2", "Provenance"),
        _render_provenance(session),
        id="conformal",
        class_="conformal",
    )
    # An undecodable file name contains surrogates, which UTF-8 cannot encode.
    return body.encode(errors="replace").decode()


def _render_model_sections(models: list[summary.ModelSummary], expand_all: bool) -> Iterator[Html]:
    details_length = 0
    for model in models:
        parts = [render_model_heading(model), *render_comparison(model.certificates)]
        for certificate in model.certificates:
            details = render_details(
                certificate,
                is_abridged=details_length >= _MAX_DETAILS_LENGTH,
                is_open=expand_all or certificate.verdict == "rejected",
            )
            parts.append(details)
            details_length += len(details)
        yield render_tag("section", parts)


def _render_provenance(session: GateSession) -> Html:
    versions = (
        f"{package} {version}"
        for certificate in session.certificates
        if certificate.record_data
        for package, version in certificate.record_data.versions.items()
    )
    outcomes = list(session.gate_tests.values())
    entries = {
        "Command": session.provenance.command,
        "Source": summary.format_commit(session),
        "Versions": ", ".join(dict.fromkeys(versions)),
        "Gate tests": f"{outcomes.count('pass')} of {len(outcomes)} passed" if outcomes else "",
    }
    return render_definitions({name: value for name, value in entries.items() if value})


def _read_stylesheet(filename: str) -> str:
    return files(__package__).joinpath(filename).read_text(encoding="utf-8")
