"""The summary at the top of the HTML report, of the Markdown report and in the terminal."""

import re
from copy import replace

import numpy as np
import pytest

from pytest_conformal.records.cases import Diagnostic
from pytest_conformal.records.results import GateSession
from pytest_conformal.report.markdown import render_markdown
from pytest_conformal.report.page import render_body
from pytest_conformal.report.summary import format_title
from report.parsing import (
    build_page,
    get_text,
    parse_page,
    render_all_summaries,
    render_first_screen,
)
from report.scenarios import build_array_scenario, make_splits, run_pipeline
from support import generate_stored_columns


def strip_formatting(text):
    return re.sub("[` ]", "", text)


def test_specs_are_grouped_by_model_and_sorted_by_severity(scenarios):
    page = build_page(scenarios["valid"], scenarios["waived"], scenarios["narrow"])
    cards = page.findall("article")
    names = [[link.text for link in card.iter("a")] for card in cards]
    assert names == [["narrow"], ["waived", "valid"]]
    assert scenarios["valid"].model_sha256[:12] in get_text(cards[1].find("h3"))


@pytest.mark.parametrize("name", ["valid", "pooled", "joint", "waived"])
def test_lower_bound_follows_verdict_and_is_rounded_down(scenarios, name):
    certificate = scenarios[name]
    title = format_title(GateSession([certificate]))
    for text in [*render_all_summaries(certificate), title, repr(certificate)]:
        bounds = re.findall(r"certified.{0,30}lower bound (0\.\d+)", text)
        assert bounds
        assert all(certificate.shown - 0.01 < float(bound) <= certificate.shown for bound in bounds)


def test_rejected_session_has_no_lower_bound_or_certified_scope(scenarios):
    for text in render_all_summaries(scenarios["narrow"]):
        assert "coverage lower bound" not in text
        assert "Certified for" not in text
    session = GateSession([scenarios["valid"], scenarios["narrow"]])
    assert "lower bound" not in format_title(session)


def test_split_description_and_excluded_fraction_are_displayed(scenarios):
    assert "Last winter's inputs" in render_first_screen(scenarios["valid"])
    table = scenarios["binned"].record_data.splits["test"]
    assert table.row_count + table.excluded_row_count == 600
    assert f"{table.excluded_row_count / 600:.1%}" in render_first_screen(scenarios["binned"])


def test_domain_is_displayed(project, rng):
    project.write_file("specs/model.py", "def predict(x): return 30 * x[:, 0]")
    for name in ("cal.csv", "test.csv"):
        x = rng.uniform(size=1_000)
        project.write_table(name, {"x": x, "y": 30 * x + rng.normal(size=1_000)})
    project.write_spec(model={"python": "model.py:predict"}, inputs=["x"], domain={"x": [0.25, 1]})
    text = render_first_screen(run_pipeline(project))
    assert "x 0.25 to 1" in text
    assert f"{np.mean(x < 0.25):.1%}" in text


def test_each_uncertified_output_is_listed_with_its_coverage(project, rng):
    project.write_valid_tables(outputs=("y", "z"))
    project.write_table("hard.csv", generate_stored_columns(rng, 500, ("y", "z"), scale=1.5))
    splits = make_splits(coverage={"y": "exchangeable", "z": "measured"})
    splits["hard"] = {"data": "hard.csv", "coverage": "measured"}
    project.write_spec(outputs=["y", "z"], splits=splits)
    certificate = run_pipeline(project)
    lines = [get_text(item) for item in build_page(certificate).find("article").iter("li")]
    for case, metrics in certificate.coverage_cases:
        coverage = f"{metrics.coverage:.3f}"
        (line,) = (line for line in lines if coverage in line and case.split in line)
        assert ("Not certified" in line) == (case.verdict == "measured")
        assert case.verdict == "pass" or f"{case.output} {coverage}" in line


@pytest.mark.parametrize("cover", ["cells", "whole"])
def test_simultaneous_coverage_is_stated_once_and_names_its_array(project, cover):
    build_array_scenario(project, {"radius": np.linspace(2, 4, 10)}, cover=cover)
    splits = make_splits(data="test.nc", coverage=[0.2, 1], demonstrate=0.1, slices="none")
    project.write_spec(
        outputs={"T": {"cover": cover}}, calibration={"data": "cal.nc"}, splits=splits
    )
    certificate = run_pipeline(project)
    line = get_text(build_page(certificate).find("article//ul[@class='scopes']/li"))
    assert line.count(f"{certificate.metrics['test/T/whole_coverage']:.3f}") == 1
    assert " T " in line


def test_joint_claim_certifies_every_output(scenarios):
    page = build_page(scenarios["joint"])
    for element in ("article", "section"):
        assert "not certified" not in get_text(page.find(element)).lower()


@pytest.mark.parametrize("name", ["narrow", "few-rows"])
def test_hint_is_in_terminal_and_details_but_not_in_reviewer_summaries(scenarios, name):
    certificate = scenarios[name]
    (diagnostic,) = (case.diagnostic for case in certificate.cases if case.diagnostic.title)
    title, hint = strip_formatting(diagnostic.title), strip_formatting(diagnostic.hint)
    *summaries, terminal = map(strip_formatting, render_all_summaries(certificate))
    assert terminal.index(title) < terminal.index(hint)
    assert all(title in text and hint not in text for text in summaries)
    assert hint in strip_formatting(get_text(build_page(certificate).find(".//*[@class='hints']")))
    assert hint in strip_formatting(render_markdown(GateSession([certificate])).replace("\\", ""))


def test_error_is_reported_once(scenarios):
    assert render_first_screen(scenarios["unreadable"]).count("absent.csv") == 1
    assert "absent.csv" in repr(scenarios["unreadable"])


@pytest.mark.parametrize("name", ["retrained", "waived"])
def test_change_or_waiver_replaces_certified_banner_style(scenarios, name):
    assert scenarios[name].verdict == "certified"
    assert "is-certified" in build_page(scenarios["valid"]).find("header").get("class")
    assert "is-certified" not in build_page(scenarios[name]).find("header").get("class")


def test_changes_and_waivers_appear_in_every_format(scenarios):
    for text in render_all_summaries(scenarios["retrained"], scenarios["waived"]):
        assert "Reviewed" in text
        for change in scenarios["retrained"].changes:
            assert strip_formatting(change) in strip_formatting(text)


def test_banner_permits_serving_only_for_complete_certified_session(scenarios):
    def render_banner(*certificates, **fields):
        html = render_body(GateSession(list(certificates), **fields))
        return get_text(parse_page(html).find("header"))

    valid = scenarios["valid"]
    assert "may be served" in render_banner(valid)
    failed_gate_banner = render_banner(valid, gate_tests={"test_distribution": "fail"})
    assert "test_distribution" in failed_gate_banner
    assert "may be served" not in failed_gate_banner
    assert "may be served" not in render_banner(scenarios["unlabelled"])
    assert "A worker crashed." in render_banner(incomplete_reasons=["A worker crashed."])
    partial = valid.select_cases({valid.cases[0].id})
    assert "incomplete" in render_banner(partial)
    assert "Certified for" in render_first_screen(valid)
    assert "Certified for" not in render_first_screen(partial)


def test_unknown_check_is_rendered_from_its_diagnostic(scenarios):
    texts = {"message": "It rose by 7.", "title": "Energy is not conserved", "hint": "Project it."}
    diagnostic = Diagnostic(
        code="energy-drift", **texts, limitations=("Only totals.",), plots=scenarios["valid"].plots
    )
    case = replace(
        scenarios["narrow"].cases[0],
        check="energy",
        verdict="fail",
        figures={},
        coverage_metrics=None,
        diagnostic=diagnostic,
    )
    certificate = replace(scenarios["valid"], cases=(case,), plots=())
    assert all(text in get_text(build_page(certificate)) for text in texts.values())
    assert "Only totals." in get_text(build_page(certificate))
    assert len(build_page(certificate).findall(".//svg")) == len(diagnostic.plots) > 0
