"""What a reviewer reads in a spec's summary: the worst failure, the chart and the other facts."""

import re
from copy import replace

import numpy as np
import pytest
from scipy.stats import binomtest

from pytest_conformal.records.approval_schema import Approval
from pytest_conformal.records.certificate import Certificate
from pytest_conformal.records.files import read_record
from pytest_conformal.report.facts import collect_facts
from pytest_conformal.report.scope import describe_serving_conditions
from pytest_conformal.report.summary import get_rejection_reasons, group_by_model
from report.parsing import build_page, get_text, render_all_summaries, render_first_screen
from report.scenarios import make_splits, run_pipeline
from support import REPOSITORY, generate_stored_columns


@pytest.mark.parametrize("scales", [(1.5, 3, 2), (0.7, 0.2, 0.5)])
def test_summary_quotes_the_worst_output(project, rng, scales):
    project.write_valid_tables(outputs="abc")
    columns = {}
    for name, scale in zip("abc", scales, strict=True):
        columns |= generate_stored_columns(rng, 1_000, name, scale)
    project.write_table("test.csv", columns)
    project.write_spec(outputs=list("abc"))
    certificate = run_pipeline(project)
    (reason,) = get_rejection_reasons(certificate)
    assert [case.output for case in reason.cases] == ["b", "c", "a"]
    assert f"{certificate.metrics['test/b/coverage']:.3f} of test" in render_first_screen(
        certificate
    )


@pytest.mark.parametrize("has_low_slice", [False, True])
def test_rejection_summary_names_a_slice_only_if_it_is_undercovered(project, rng, has_low_slice):
    project.write_valid_tables()
    columns = generate_stored_columns(rng, 2_000, scale=1.3)
    low_mask = (columns["x"] < 0.1) & has_low_slice
    project.write_table("test.csv", columns | {"y": columns["y"] + 10 * low_mask})
    project.write_spec(inputs=["x"])
    certificate = run_pipeline(project)
    ((case, metrics),) = certificate.coverage_cases
    assert case.verdict == "fail"
    description = metrics.worst_slice.description
    assert (description in render_first_screen(certificate)) == has_low_slice
    assert description in get_text(build_page(certificate))


def test_inconclusive_spec_is_styled_unlike_a_failure(scenarios):
    for name, css_class in {"few-rows": "is-inconclusive", "narrow": "is-rejected"}.items():
        page = build_page(scenarios[name])
        assert css_class in page.find("header").get("class")
        assert css_class in page.find("article/div").get("class")
    mixed_page = build_page(scenarios["few-rows"], scenarios["narrow"])
    assert "is-rejected" in mixed_page.find("header").get("class")


def test_inconclusive_banner_states_a_coverage_below_the_requirement(project, rng):
    project.write_valid_tables()
    predictions = rng.normal(scale=20, size=10)
    errors = np.linspace(0, 1, 10) + 2 * (np.arange(10) % 4 == 0)  # 3 of them are missed
    project.write_table("test.csv", {"y": predictions + errors, "y_pred": predictions})
    project.write_spec()
    certificate = run_pipeline(project)
    header, coverage = (
        build_page(certificate).find("header"),
        certificate.metrics["test/y/coverage"],
    )
    assert "is-inconclusive" in header.get("class")
    assert coverage == 0.7
    assert f"{coverage:.3f}" in get_text(header)


def test_required_coverage_follows_the_lower_bound(project):
    project.write_valid_tables()
    project.write_spec(splits=make_splits(demonstrate=0.83))
    for text in render_all_summaries(run_pipeline(project)):
        assert re.search(r"lower bound 0\.\d+ \(required 0\.83\)", text)


def test_rejected_spec_is_not_described_as_served(scenarios):
    certified = scenarios["binned"]
    rejected = replace(certified, cases=scenarios["narrow"].cases)
    assert "Served" in describe_serving_conditions(certified)
    assert "Served" not in render_first_screen(rejected)


def test_missing_approval_is_flagged_in_every_format(scenarios):
    pattern = re.compile("not yet approved|no approved record", re.I)
    assert all(map(pattern.search, render_all_summaries(scenarios["valid"])))
    assert not any(map(pattern.search, render_all_summaries(scenarios["retrained"])))


def test_approval_states_model_reviewer_date_and_reason(scenarios):
    approval = Approval(
        time="2026-03-04T05:06:07+00:00", reviewer="Ada", reason="New grid.", record_checksum=""
    )
    certificate = replace(scenarios["retrained"], approval=approval)
    expected_parts = (certificate.approved_model_sha256[:12], "Ada", "2026-03-04", "New grid.")
    for text in render_all_summaries(certificate)[:2]:
        assert all(part in text for part in expected_parts)


def test_table_has_approved_coverage_after_a_retrain(scenarios):
    certificate = scenarios["retrained"]
    (coverage,) = certificate.approved_coverages.values()
    assert coverage != certificate.metrics["test/y/coverage"]
    assert f"{coverage:.3f}" in get_text(build_page(certificate).find("section//table"))


@pytest.mark.parametrize(
    ("name", "term"), [("valid", "absolute"), ("scores", "normalized"), ("binned", "Mondrian")]
)
def test_method_is_named(scenarios, name, term):
    assert term in collect_facts(scenarios[name])["Method"]
    assert ("Mondrian" in render_first_screen(scenarios[name])) == (name == "binned")


def test_label_source_and_input_units_are_displayed(project):
    project.write_valid_tables()
    project.write_spec(labels="TGLF, SAT_RULE 2", inputs={"x": {"unit": "keV"}})
    for text in render_all_summaries(run_pipeline(project))[:2]:
        assert "TGLF, SAT_RULE 2" in text
        assert "x (keV)" in text


def test_proofs_closed_loop_and_fallback_are_summarized():
    record = read_record(REPOSITORY / "reports/approved/ec.json").data
    cases = [replace(case, code=f"{case.check}-proved") for case in record.cases]
    facts = collect_facts(Certificate("ec", "ec.yaml", tuple(cases), record_data=record))
    figures = {case.name: case.figures for case in cases}
    coverages = [errors["system_coverage"] for errors in figures["guard[test]"]["outputs"].values()]
    assert f"{min(coverages):.3f}" in facts["Coverage with the fallback"]
    assert f"{figures['closed_loop[delivered_energy]']['difference']:.3g}" in facts["Closed loop"]
    assert facts["Proofs"].count(" proved ") == 2


def test_chart_places_confidence_interval_and_requirement_on_its_axis(project, rng):
    project.write_valid_tables(row_count=300)
    project.write_table("hard.csv", generate_stored_columns(rng, 200, scale=2))
    project.write_spec(
        splits=make_splits() | {"hard": {"data": "hard.csv", "coverage": "measured"}}
    )
    certificate = run_pipeline(project)
    chart = build_page(certificate).find("article//svg")
    ticks = {
        float(text.get("x")): float(text.text)
        for text in chart.iter("text")
        if re.fullmatch(r"[\d.]+", text.text)
    }
    to_coverage = np.poly1d(np.polyfit(list(ticks), list(ticks.values()), 1))
    bars = chart.findall("path[@class='bar']")
    for bar, (_, metrics) in zip(bars, certificate.coverage_cases, strict=True):
        left, _, right = map(float, re.findall(r"[\d.]+", bar.get("d")))
        expected = binomtest(metrics.covered_count, metrics.total_count).proportion_ci(0.9)
        assert to_coverage([left, right]) == pytest.approx(expected, abs=1e-3)
    _, requirement = chart.findall("path[@class='requirement']")  # the first is in the legend
    assert to_coverage(float(requirement.get("d")[1:].split()[0])) == pytest.approx(0.8, abs=1e-3)


def test_chart_and_table_agree_that_joint_claim_certifies_each_output(scenarios):
    page = build_page(scenarios["joint"])
    for element in ("article//svg", "section//table"):
        assert get_text(page.find(element)).count("✓") == 3


def test_extra_levels_and_tails_are_displayed(project):
    project.write_valid_tables()
    project.write_spec(confidence=[0.9, 0.68], outputs={"y": {"tails": "upper"}})
    certificate = run_pipeline(project)
    for text in render_all_summaries(certificate)[:2]:
        assert "0.68" in text
        assert "one-sided (upper)" in text
    row = build_page(certificate).find("section/div[@class='fold']//tbody/tr")
    nominal, coverage, lower_bound, required = (float(cell.text) for cell in row[1:5])
    assert (nominal, required) == (0.68, 0.58)
    assert coverage == pytest.approx(certificate.metrics["test/y/0.68/coverage"], abs=5e-4)
    assert 0 <= certificate.metrics["test/y/0.68/lower_bound"] - lower_bound < 0.01


def test_derived_output_is_identified():
    record = read_record(REPOSITORY / "reports/approved/transport-mast-u-normalized.json").data
    text = collect_facts(Certificate("m", "m.yaml", record_data=record))["Method"]
    assert [name for name in record.outputs if name in text] == ["Q_total"]


def test_model_is_named_by_its_file_if_any_spec_reads_it():
    certificates = [
        Certificate(name, name, model_sha256=record.model_sha256, record_data=record)
        for name in ("torax-calibrated", "torax-flux")
        for record in [read_record(REPOSITORY / f"reports/approved/{name}.json").data]
    ]
    assert [model.name for model in group_by_model(certificates)] == ["torax/model.onnx"]
