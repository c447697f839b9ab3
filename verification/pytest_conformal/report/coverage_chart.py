"""A forest plot of one spec: each coverage, with its confidence interval and its requirement."""

import math
from collections.abc import Iterator
from itertools import groupby

from pytest_conformal.records.certificate import Certificate
from pytest_conformal.report import scope
from pytest_conformal.report.formatting import VERDICT_ORDER, VERDICT_SYMBOLS, format_coverage
from pytest_conformal.report.markup import Content, render_tag
from pytest_conformal.report.svg import (
    AXIS_COLOUR,
    TITLE_COLOUR,
    LinearScale,
    render_path,
    render_svg,
    render_text,
)

_MAX_ROW_COUNT = 16
_LABEL_RIGHT, _LEFT, _RIGHT, _VALUE_LEFT, _ROW_HEIGHT = 112, 120, 278, 286, 13
_MAX_OUTPUT_LENGTH, _MAX_SPLIT_LENGTH = 17, 18
_COLOURS = {"pass": "#14683a", "fail": "#b3261e", "inconclusive": "#5b3fa3", "waived": "#855000"}
_MARKER = "m-3 0a3 3 0 1 0 6 0a3 3 0 1 0-6 0"
CHART_CAPTION = (
    "In the charts, a dot is an observed coverage. Its confidence interval starts at the "
    "coverage lower bound, which must reach the required coverage. Only ✓ is certified."
)


def render_coverage_chart(certificate: Certificate) -> Content:
    record, splits = certificate.record_data, scope.group_by_split(certificate)
    all_cases = [entry for cases in splits.values() for entry in cases.values()]
    if not (record and record.confidence and all_cases):
        return None
    ranked = sorted(all_cases, key=lambda entry: _get_sort_key(certificate, entry))
    displayed_ids = {case.id for case, _ in ranked[:_MAX_ROW_COUNT]}
    cases = [entry for entry in all_cases if entry[0].id in displayed_ids]
    values = [2 * record.confidence - 1]
    for _, metrics in cases:
        values += [metrics.coverage_lower_bound, metrics.required_coverage or 1]
    scale = LinearScale(max(math.floor(10 * min(values) - 0.1) / 10, 0), 1, _LEFT, _RIGHT)
    rows: list[Content] = []
    y = 0
    for split, split_cases in groupby(cases, key=lambda entry: entry[0].split or ""):
        y += _ROW_HEIGHT
        style = {"text_anchor": "start", "font_weight": "bold", "fill": TITLE_COLOUR}
        rows.append(render_text(0, y - 2, split, _MAX_SPLIT_LENGTH, **style))
        for entry in split_cases:
            y += _ROW_HEIGHT
            rows.append(list(_render_row(certificate, entry, scale, y - 6)))
    axis = list(_render_axis(scale, record.confidence, y + 3))
    if len(cases) < len(all_cases):
        y += _ROW_HEIGHT
        axis.append(render_text(170, y + 32, f"the {len(cases)} worst of {len(all_cases):,}"))
    title = f"{certificate.name}: the coverage of each output on each split"
    return render_tag("div", render_svg(title, y + 37, axis, rows), class_="chart")


def _get_sort_key(certificate: Certificate, entry: scope.CoverageCase) -> tuple[int, float]:
    case, metrics = entry
    verdict = scope.get_coverage_verdict(certificate, case, metrics)
    return min(VERDICT_ORDER[verdict], VERDICT_ORDER[case.verdict]), metrics.coverage


def _render_row(
    certificate: Certificate, entry: scope.CoverageCase, scale: LinearScale, y: float
) -> Iterator[Content]:
    case, metrics = entry
    verdict = scope.get_coverage_verdict(certificate, case, metrics)
    colour, output = _COLOURS.get(verdict, AXIS_COLOUR), case.output or ""
    upper_bound = certificate.coverage_upper_bounds[case.split or ""][output]
    yield render_text(_LABEL_RIGHT, y + 4, output, _MAX_OUTPUT_LENGTH, text_anchor="end")
    if metrics.required_coverage is not None:
        yield _render_requirement(scale(metrics.required_coverage), y)
    bar = f"M{scale(metrics.coverage_lower_bound)} {y}H{scale(upper_bound)}"
    yield render_path(bar, stroke=colour, stroke_width=2, class_="bar")
    fill = "#fff" if verdict == "measured" else colour
    yield render_path(f"M{scale(metrics.coverage)} {y}{_MARKER}", fill, stroke=colour)
    text = f"{VERDICT_SYMBOLS[verdict]} {format_coverage(metrics)}"
    yield render_text(_VALUE_LEFT, y + 4, text, text_anchor="start", fill=colour)


def _render_axis(scale: LinearScale, confidence: float, y: float) -> Iterator[Content]:
    ticks = scale.compute_ticks()
    commands = f"M{_LEFT} {y}H{_RIGHT}" + "".join(f"M{scale(tick)} {y}v3" for tick in ticks)
    yield render_path(commands, stroke=AXIS_COLOUR)
    yield [render_text(scale(tick), y + 14, f"{tick:g}") for tick in ticks]
    yield render_text(_LABEL_RIGHT - 8, y + 14, "coverage", text_anchor="end")
    nominal_lines = f"M{scale(confidence)} 4V{y}M238 {y + 19}v12"
    yield render_path(nominal_lines, stroke=AXIS_COLOUR, stroke_dasharray="2 2")
    yield render_path(f"M14 {y + 25}h14", stroke=AXIS_COLOUR, stroke_width=2)
    yield render_text(32, y + 29, "confidence interval", text_anchor="start")
    yield _render_requirement(160, y + 25)
    yield render_text(166, y + 29, "required", text_anchor="start")
    yield render_text(244, y + 29, f"nominal {confidence:g}", text_anchor="start")


def _render_requirement(x: float, y: float) -> Content:
    return render_path(
        f"M{x} {y - 5.5}v11", stroke=TITLE_COLOUR, stroke_width=2, class_="requirement"
    )
