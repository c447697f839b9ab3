"""`splits: none` certifies from the calibration table alone."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import beta

from pytest_conformal import certify, load_record
from pytest_conformal.spec.loading import load_spec
from support import MODEL_SHA256, generate_stored_columns, raises_code

SINGLE_TABLE_KEYS = {"splits": "none", "training": "none"}


def certify_columns(columns, outputs=("y",), **keys):
    calibration = {"data": columns} | ({"group": "run"} if "run" in columns else {})
    spec = {"model": {"sha256": MODEL_SHA256}, "outputs": outputs, "calibration": calibration}
    return certify(spec | SINGLE_TABLE_KEYS | keys)


@pytest.mark.parametrize(
    ("row_count", "outputs", "rank", "verdict"),
    [
        (29, "y", 27, "rejected"),
        (30, "y", 28, "certified"),
        (30, "yz", 28, "rejected"),
        (100, "yz", 91, "certified"),
    ],
)
def test_bound_is_a_quantile_of_the_exact_coverage_distribution(
    rng, row_count, outputs, rank, verdict
):
    certificate = certify_columns(generate_stored_columns(rng, row_count, outputs), list(outputs))
    assert certificate.verdict == verdict
    assert certificate.shown == pytest.approx(
        beta.ppf(0.05 / len(outputs), rank, row_count + 1 - rank)
    )


@pytest.mark.parametrize(("row_count", "outputs"), [(12, "y"), (35, "xyz")])
def test_following_the_hint_certifies(rng, row_count, outputs):
    names = [f"{name}1" for name in outputs]
    certificate = certify_columns(generate_stored_columns(rng, row_count, names), names)
    case, metrics = certificate.coverage_cases[0]
    assert case.code == "coverage-inconclusive"
    required_count = metrics.required_calibration_row_count
    assert metrics.new_label_count == required_count - row_count
    for count, verdict in ((required_count - 1, "rejected"), (required_count, "certified")):
        assert certify_columns(generate_stored_columns(rng, count, names), names).verdict == verdict


def test_groups_count_as_observations(rng):
    columns = generate_stored_columns(rng, 800, group_count=8, correlation=0.6)
    ((case, metrics),) = certify_columns(columns).coverage_cases
    assert case.verdict == "inconclusive"
    group_count = metrics.required_calibration_group_count
    columns = generate_stored_columns(
        rng, 100 * group_count, group_count=group_count, correlation=0.6
    )
    assert certify_columns(columns).verdict == "certified"


def test_record_and_reports_say_that_no_held_out_data_was_tested(project, monkeypatch):
    monkeypatch.chdir(project.root)
    project.write_valid_tables(row_count=200)
    project.write_spec(**SINGLE_TABLE_KEYS)
    certificate = project.certify(reports="reports")
    assert [case.name for case in certificate.cases if case.split] == ["coverage[calibration-y]"]
    for text in (
        repr(certificate),
        *(
            Path("reports", name).read_text()
            for name in ("report.html", "summary.md", "results.json")
        ),
    ):
        assert "no held-out data" in text.lower()
    record_path = Path("reports", project.read_results()["specs"]["m"]["record"])
    content = json.loads(record_path.read_bytes())
    assert (content["splits"], content["requirements"]["splits"]) == ({}, "none")
    assert np.isfinite(load_record(record_path, MODEL_SHA256).interval("y", [0.0])).all()


def test_removing_the_test_split_is_a_loosened_requirement(project):
    project.write_valid_tables()
    project.write_spec()
    approved_path = project.write_record()
    project.write_spec(**SINGLE_TABLE_KEYS)
    changes = project.get_cases(approved=approved_path)["regression"].figures["changes"]
    assert {"key": "splits", "approved": "nothing", "now": "none", "loosened": True} in changes


def test_training_rows_and_undercovered_regions_are_still_found(rng):
    columns = generate_stored_columns(rng, 2_000)
    leaked = certify_columns(columns, inputs=["x"], training={"data": columns})
    assert "overlap-shared-rows" in {case.code for case in leaked.cases}
    columns["y"] += 5 * (columns["x"] < 0.08)
    undercovered = certify_columns(columns, inputs=["x"])
    assert "coverage-slice-too-low" in {case.code for case in undercovered.cases}


@pytest.mark.parametrize(
    ("keys", "code", "other_key"),
    [
        ({"training": None}, "spec-missing-dependency", "training"),
        ({"joint": True}, "spec-conflicting-keys", "joint"),
        ({"outputs": {"y": {"score": "learned"}}}, "spec-conflicting-keys", "score"),
        ({"outputs": {"y": {"cover": "whole"}}}, "spec-conflicting-keys", "cover"),
        ({"outputs": {"y": {"by": {"prediction": [0]}}}}, "spec-conflicting-keys", "by"),
        ({"calibration": {"data": "cal.csv", "by": "x"}}, "spec-conflicting-keys", "by"),
        (
            {"calibration": {"data": "cal.csv", "toward": "x.csv"}},
            "spec-conflicting-keys",
            "toward",
        ),
    ],
)
def test_unsupported_combination_is_refused_on_loading(project, keys, code, other_key):
    with raises_code(code) as error:
        load_spec(project.write_spec(**SINGLE_TABLE_KEYS | keys))
    assert "splits" in str(error.value)
    assert other_key in str(error.value)


def test_array_output_is_refused(rng):
    predictions = 20 * rng.normal(size=(100, 5))
    columns = {"y": predictions + rng.normal(size=(100, 5)), "y_pred": predictions}
    assert [case.code for case in certify_columns(columns).cases] == ["spec-requires-scalar"]
