"""The HTML report below its first screen, the terminal table and the notebook view."""

import math
import re
from copy import replace

import numpy as np
import pytest

from pytest_conformal.records.results import GateSession
from pytest_conformal.report.markdown import MAX_CHARACTERS, render_markdown
from pytest_conformal.report.page import render_body
from pytest_conformal.report.terminal import render_terminal_lines
from report.parsing import build_page, get_text, parse_page
from report.scenarios import MARKUP_NAME, make_splits, run_pipeline
from support import Project, generate_stored_columns


def test_each_bin_half_width_is_displayed(project, rng):
    for name in ("cal.csv", "test.csv"):
        columns = generate_stored_columns(rng, 1_500)
        stable_mask = columns["x"] < 0.6
        project.write_table(
            name, {key: np.where(stable_mask, 0, np.abs(columns[key])) for key in ("y", "y_pred")}
        )
    project.write_spec(outputs={"y": {"by": {"prediction": [1e-3]}}})
    certificate = run_pipeline(project)
    zero_bin, active_bin = certificate.record_data.outputs["y"].bins
    assert zero_bin.half_width == 0 < active_bin.half_width
    for text in (
        get_text(build_page(certificate)),
        render_markdown(GateSession([certificate])),
        repr(certificate),
    ):
        assert f"{active_bin.half_width:.3g}" in text


def test_comparison_has_scores_and_marks_uncertified_cells(project, rng):
    project.write_valid_tables()
    project.write_table("hard.csv", generate_stored_columns(rng, 500, scale=1.5))
    project.write_spec(
        "one", splits=make_splits() | {"hard": {"data": "hard.csv", "coverage": "measured"}}
    )
    project.write_spec("two", confidence=0.95)
    certificates = [run_pipeline(project, "one"), run_pipeline(project, "two")]
    cells = [get_text(cell) for cell in build_page(*certificates).find("section//table").iter("td")]
    for case, metrics in (
        entry for certificate in certificates for entry in certificate.coverage_cases
    ):
        (cell,) = (cell for cell in cells if f"{metrics.coverage:.3f}" in cell)
        assert f"{metrics.mean_half_width:.3g}" in cell
        assert f"{metrics.interval_score:.3g}" in cell
        assert ("not certified" in cell) == (case.verdict == "measured")


def test_comparison_labels_incomparable_scores_and_separates_other_outputs(project):
    project.write_valid_tables(outputs=("y", "z"))
    outputs_by_spec = {
        "a": {"y": {}},
        "b": {"y": {"transform": "signed-log"}},
        "c": {"y": {"tails": "upper"}},
        "d": {"z": {}},
    }
    for name, outputs in outputs_by_spec.items():
        project.write_spec(name, outputs=outputs)
    page = build_page(*(run_pipeline(project, name) for name in outputs_by_spec))
    assert [
        sorted(get_text(row[1]) for row in table.findall("tbody/tr"))
        for table in page.findall("section/div/table")
    ] == [["a physical units", "b signed-log units", "c physical units, one-sided (upper)"], ["d"]]


def test_only_rejected_spec_is_expanded(scenarios):
    page = build_page(scenarios["valid"], scenarios["narrow"])
    is_expanded = {
        get_text(element).partition(":")[0]: "open" in element.attrib
        for element in page.iter("details")
    }
    assert is_expanded["narrow"]
    assert not is_expanded["valid"]


@pytest.mark.parametrize(
    ("name", "limitation"),
    [("pooled", "new group"), ("expired", "expired")],
)
def test_spec_limitations_are_listed(scenarios, name, limitation):
    assert limitation in get_text(build_page(scenarios[name]).find("section/div[@class='fold']/ul"))


def test_page_is_self_contained_and_escapes_names(scenarios):
    page = build_page(*scenarios.values())
    elements = list(page.iter())
    ids = [element.get("id") for element in elements if element.get("id")]
    assert len(ids) == len(set(ids))
    assert not {element.tag for element in elements} & {"script", "style", "img", "link"}
    assert not [element for element in elements if "style" in element.attrib]
    assert {link.get("href") for link in page.iter("a")} <= {f"#{id}" for id in ids}
    assert MARKUP_NAME in get_text(page)
    assert not re.search(r"\b(None|nan|inf)\b", get_text(page))


def test_non_finite_values_are_not_printed(scenarios):
    certificate = scenarios["valid"]
    outputs = {
        "y": replace(
            certificate.record_data.outputs["y"], half_width=math.inf, transform="signed-log"
        )
    }
    certificate = replace(
        certificate, record_data=replace(certificate.record_data, outputs=outputs)
    )
    assert not re.search(
        r"\b(None|nan|inf)\b", get_text(build_page(certificate)) + repr(certificate)
    )


@pytest.mark.parametrize("name", ["valid", "narrow"])
def test_report_size_is_bounded_with_200_models(scenarios, name):
    certificates = [
        replace(scenarios[name], name=f"m{i}", model_sha256=f"{i:064}") for i in range(200)
    ]
    page = render_body(GateSession(certificates))
    assert len(page) < 2_000_000
    assert len(render_markdown(GateSession(certificates))) <= MAX_CHARACTERS
    assert len(parse_page(page).findall("article")) == 200


@pytest.mark.parametrize("width", [60, 80, 200])
def test_terminal_fits_200_outputs_and_includes_failure(many_output_certificate, width):
    lines = [
        text
        for text, _ in render_terminal_lines(GateSession([many_output_certificate]), width=width)
    ]
    assert max(map(len, lines)) <= width
    assert len(lines) < 30
    header_index = next(index for index, line in enumerate(lines) if "flux_150" in line)
    assert lines[header_index + 1].index("FAIL") > lines[header_index].index("flux_150")


def test_table_of_200_outputs_is_truncated_and_includes_failure(many_output_certificate):
    table = build_page(many_output_certificate).find("section//table")
    assert len(table.findall("tbody/tr")) < 50
    assert "flux_150" in get_text(table)


@pytest.fixture(scope="module")
def many_output_certificate(tmp_path_factory):
    project, rng = Project(tmp_path_factory.mktemp("outputs")), np.random.default_rng(0)
    outputs = [f"flux_{index}" for index in range(200)]
    project.write_table("cal.csv", generate_stored_columns(rng, 300, outputs))
    project.write_table(
        "test.csv",
        generate_stored_columns(rng, 300, outputs)
        | generate_stored_columns(rng, 300, ["flux_150"], 3),
    )
    project.write_spec(outputs=outputs)
    return run_pipeline(project)


def test_notebook_view_has_only_scoped_styles(scenarios):
    view = scenarios["markup"]._repr_html_()
    style, _, body = view.partition("</style>")
    assert "rejected" in body
    assert "<svg" in body
    assert "<img" not in body
    assert re.findall(r"^([^\s/}].*) \{$", style, re.M) == [".conformal"]
