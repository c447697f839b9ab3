"""Formats real rows, with the intervals that are served for them."""

import math

from pytest_conformal.errors import format_list
from pytest_conformal.records.certificate import Certificate
from pytest_conformal.records.plots import ExampleRow
from pytest_conformal.report import scope
from pytest_conformal.report.formatting import format_number
from pytest_conformal.report.markup import (
    Content,
    render_note,
    render_row,
    render_subtext,
    render_table,
    render_tag,
)
from pytest_conformal.report.widths import get_output_entry

_MAX_OUTPUT_COUNT, _MAX_INPUT_COUNT = 6, 8
_HEADER = ["Output", "Predicted", "Interval", "True", "Row"]


def format_median_example(certificate: Certificate, output: str) -> str:
    """Return text such as "22 → 13.9 to 34.6 MW", or "" if the output has no example."""
    if not (rows := certificate.examples.get(output)):
        return ""
    row = rows[len(rows) // 2]
    prediction, interval, _ = _format_values(row)
    entry = get_output_entry(certificate, output)
    unit = f" {entry.unit}" if entry and entry.unit else ""
    return f"{prediction} → {interval}{unit}" + (f", at {row.cell}" if row.cell else "")


def render_examples(certificate: Certificate) -> Content:
    outputs = [name for name in scope.rank_outputs(certificate) if name in certificate.examples]
    if not outputs:
        return None
    rows = (
        render_row(
            None if index else render_tag("b", scope.format_with_unit(certificate, output)),
            *_format_values(row),
            render_subtext(_describe_row(row)),
            css_class=None if index else "first",
            labels=["", *_HEADER[1:-1], ""],
        )
        for output in outputs[:_MAX_OUTPUT_COUNT]
        for index, row in enumerate(certificate.examples[output])
    )
    text = "These rows have the 10th, 50th and 90th percentile of each output's predictions."
    if len(outputs) > _MAX_OUTPUT_COUNT:
        text += f" Only the {_MAX_OUTPUT_COUNT} worst of {len(outputs):,} outputs are listed."
    table = render_table(_HEADER, rows, "figures examples")
    return [render_tag("h4", "Example rows"), table, render_note(text)]


def _describe_row(row: ExampleRow) -> str:
    inputs = format_list((f"{name}={text}" for name, text in row.inputs.items()), _MAX_INPUT_COUNT)
    return "; ".join(filter(None, [row.split, inputs, row.cell and f"peak at {row.cell}"]))


def _format_values(row: ExampleRow) -> tuple[str, str, str]:
    """Return the prediction, the interval and the label, with enough digits to distinguish them."""
    margins = [abs(bound - row.prediction) for bound in (row.lower, row.upper)]
    margin = max(filter(math.isfinite, margins), default=0)
    magnitude_ratio = min(abs(row.prediction) / (2 * margin), 1e12) if margin else 0
    digit_count = 3 + int(math.log10(max(magnitude_ratio, 1)))
    prediction, lower, upper, label = (
        format_number(value, digit_count)
        for value in (row.prediction, row.lower, row.upper, row.label)
    )
    interval = {
        (True, True): f"{lower} to {upper}",
        (True, False): f"at least {lower}",
        (False, True): f"at most {upper}",
        (False, False): "unbounded",
    }[math.isfinite(row.lower), math.isfinite(row.upper)]
    is_missed = row.label < row.lower or row.label > row.upper
    return prediction, interval, label + " (missed)" * is_missed
