"""The collapsible HTML section of one spec: its guarantee, plots, limitations, cases and hashes."""

from collections.abc import Iterator
from itertools import groupby

from pytest_conformal.errors import format_count
from pytest_conformal.records.certificate import Certificate
from pytest_conformal.records.schema import RecordData
from pytest_conformal.report import summary
from pytest_conformal.report.examples import render_examples
from pytest_conformal.report.formatting import format_sample_size
from pytest_conformal.report.levels import render_extra_levels
from pytest_conformal.report.markup import (
    Content,
    Html,
    make_anchor,
    render_badge,
    render_collapsible,
    render_list,
    render_message,
    render_note,
    render_row,
    render_table,
    render_tag,
)
from pytest_conformal.report.svg import render_plot

_MAX_PLOT_COUNT, _MAX_CASE_COUNT = 24, 150
_MAX_FILE_COUNT = 40  # per spec; one table can consist of thousands of files
_COUNT_LABELS = {
    "pass": "passed",
    "fail": "failed",
    "measured": "only measured",
    "error": "in error",
}


def render_details(certificate: Certificate, *, is_abridged: bool, is_open: bool) -> Html:
    counts = summary.count_verdicts(case.verdict for case in certificate.cases)
    totals = ", ".join(
        f"{count:,} {_COUNT_LABELS.get(verdict, verdict)}" for verdict, count in counts.items()
    )
    case_count = format_count(len(certificate.cases), "case")
    title = [
        f"{certificate.name}: plots, limitations and {case_count} ",
        render_tag("small", totals),
    ]
    parts: list[Content] = [_render_hints(certificate), _render_guarantee(certificate.record_data)]
    if not is_abridged:
        parts.append(render_extra_levels(certificate))
        parts.append(render_tag("div", _render_plots(certificate), class_="plots"))
        parts.append(render_examples(certificate))
    if limitations := summary.get_limitations(certificate):
        parts += [render_tag("h4", "Limitations"), render_list(map(render_message, limitations))]
    if is_abridged:
        text = "Plots and cases are omitted to limit the page size. Run this spec separately."
        parts.append(render_note(text))
    else:
        hashes = render_collapsible("Hashes", _render_hashes(certificate))
        parts += [_render_cases(certificate), hashes]
    return render_collapsible(title, parts, is_open=is_open, anchor=make_anchor(certificate.name))


def _render_hints(certificate: Certificate) -> Content:
    items = [
        [render_tag("b", f"{reason.title}. "), render_message(reason.hint)]
        for reason in summary.get_rejection_reasons(certificate)
        if reason.hint
    ]
    heading = render_tag("h4", "Hints for the spec's author")
    return render_tag("div", heading, render_list(items), class_="hints") if items else None


def _render_guarantee(record: RecordData | None) -> Content:
    if not (record and record.outputs):
        return None
    if not (calibration := record.calibration):
        text = f"The model's own intervals were tested for a coverage of {record.confidence:g}."
        return render_tag("p", render_message(f"{text} They are served without calibration."))
    if isinstance(calibration.guarantee, dict):
        guarantee = f"with probability {calibration.guarantee['probability']:g}"
    elif calibration.target_distribution:
        guarantee = (
            "on the `toward` distribution. The weights are estimates, so only a split can verify it"
        )
    elif calibration.guarantee == "new-run":
        guarantee = "on average, for a new group"
    else:
        guarantee = "on average"
    size = format_sample_size(calibration.row_count, calibration.group_count)
    target = "all outputs simultaneously" if record.joint else "each output"
    bins = f" in each bin of {calibration.binning.column}" if calibration.binning else ""
    text = (
        f"Calibrated on {size} for a coverage of {record.confidence:g} for {target}{bins}, "
        f"{guarantee}."
    )
    if calibration.fit_row_count:
        fit_rows = format_count(calibration.fit_row_count, "row")
        text += f" Another {fit_rows} were held out to fit the scale of the intervals."
    return render_tag("p", render_message(text))


def _render_plots(certificate: Certificate) -> Iterator[Html]:
    cases = summary.sort_cases(certificate.cases)
    plots = [*certificate.plots, *(plot for case in cases for plot in case.diagnostic.plots)]
    for caption, figure_plots in groupby(plots[:_MAX_PLOT_COUNT], key=lambda plot: plot.caption):
        panels = render_tag("div", map(render_plot, figure_plots), class_="panels")
        yield render_tag("figure", panels, render_tag("figcaption", render_message(caption)))
    if len(plots) > _MAX_PLOT_COUNT:
        yield render_note(f"Only {_MAX_PLOT_COUNT} of {len(plots):,} plots are displayed.")


def _render_cases(certificate: Certificate) -> Content:
    if not (cases := summary.sort_cases(certificate.cases)):
        return None
    rows = [
        render_row(case.name, render_badge(case.verdict), render_message(case.message))
        for case in cases[:_MAX_CASE_COUNT]
    ]
    omitted_count = len(cases) - len(rows)
    note = render_note(f"And {omitted_count:,} more, in results.json.") if omitted_count else None
    table = render_table(["Case", "Verdict", "Message"], rows, "cases")
    return render_collapsible("All cases", table, note)


def _render_hashes(certificate: Certificate) -> Iterator[Html]:
    hashes = [
        ("model", certificate.model_sha256),
        ("approved model", certificate.approved_model_sha256),
    ]
    omitted_count = 0
    if record := certificate.record_data:
        hashes.append((certificate.path, record.spec_sha256))
        hashes.append(("guard", record.guard.sha256 if record.guard else None))
        hashes += list(record.files.items())[:_MAX_FILE_COUNT]
        omitted_count = len(record.files) - _MAX_FILE_COUNT
    if rows := [render_row(name, render_tag("code", digest)) for name, digest in hashes if digest]:
        yield render_table(["File", "Hash"], rows, "hashes")
    if omitted_count > 0:
        yield render_note(f"The record lists {format_count(omitted_count, 'more file')}.")
