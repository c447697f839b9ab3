"""Comparison of half-widths and requirements with the approved record."""

import numpy as np
import pytest
import yaml
from fixtures.ec.train import fit_model

from support import REPOSITORY, generate_stored_columns

CASE_NAME = "regression[y]"


def evaluate_retrained_model(project, factor, row_count=2_000, group_count=None):
    """Approve a model, then multiply its errors, on the same labels."""
    group = {"group": "run"} if group_count else {}
    split = {"data": "test.csv", "coverage": "exchangeable"} | group
    project.write_spec(calibration={"data": "cal.csv"} | group, splits={"test": split})
    options = {"group_count": group_count, "correlation": 0.3 if group_count else 0}
    project.write_valid_tables(row_count, **options)
    approved = project.write_record()
    table = generate_stored_columns(np.random.default_rng(0), row_count, **options)
    table["y_pred"] = table["y"] + factor * (table["y_pred"] - table["y"])
    project.write_table("cal.csv", table)
    return project.get_cases(approved=approved)[CASE_NAME]


@pytest.mark.parametrize("group_count", [None, 200])
@pytest.mark.parametrize(("factor", "verdict"), [(0.5, "pass"), (1.09, "pass"), (1.3, "fail")])
def test_widening_above_limit_fails_on_same_labels(project, group_count, factor, verdict):
    case = evaluate_retrained_model(project, factor, group_count=group_count)
    assert case.verdict == verdict
    assert case.code == ("regression-pass" if verdict == "pass" else "regression-widened")
    assert f"({factor - 1:+.1%})" in case.message
    assert "+10%" in case.message


@pytest.mark.parametrize(("row_count", "group_count"), [(30, None), (200, 4)])
@pytest.mark.parametrize(("factor", "verdict"), [(1.3, "pass"), (1.59, "pass"), (1.61, "fail")])
def test_noise_excuses_widening_only_up_to_cap(project, row_count, group_count, factor, verdict):
    assert evaluate_retrained_model(project, factor, row_count, group_count).verdict == verdict


def test_widening_on_minority_of_rows_fails(project, rng):
    def write_calibration_table(factor):
        std = np.where(np.arange(1_000) % 20 < 9, factor, 1.0)
        table = generate_stored_columns(np.random.default_rng(0), 1_000, scale=std)
        project.write_table("cal.csv", table | {"y_std": std})

    project.write_table("test.csv", generate_stored_columns(rng, 1_000) | {"y_std": np.ones(1_000)})
    project.write_spec(outputs={"y": {"score": "normalized"}})
    write_calibration_table(1)
    approved = project.write_record()
    write_calibration_table(20)
    case = project.get_cases(approved=approved)[CASE_NAME]
    assert case.verdict == "fail"
    assert case.figures["widening"] == pytest.approx(0.45 * 19, rel=1e-4)


def test_widening_from_zero_half_width_fails(project, rng):
    project.write_valid_tables()
    project.write_spec(waivers=[{"case": "width[y]", "model": "ababab", "reason": "Exact."}])
    exact_columns = generate_stored_columns(rng, 1_000, scale=0)
    project.write_table("cal.csv", exact_columns)
    approved = project.write_record()
    project.write_valid_tables()
    case = project.get_cases(approved=approved)[CASE_NAME]
    assert case.verdict == "fail"
    assert "inf" not in case.message


def test_loosened_requirements_are_reported_and_approval_keeps_acceptance_region(project):
    project.write_valid_tables()
    project.write_spec()
    approved, before = project.write_record(), project.get_cases()
    after = project.get_cases(approved=approved)
    assert after["regression"].verdict == "pass"
    assert after["regression"].code == "regression-spec-unchanged"
    assert after["coverage[test-y]"].figures == before["coverage[test-y]"].figures
    project.write_spec(max_widening=5, splits={"test": {"data": "test.csv", "coverage": [0.5, 1]}})
    case = project.get_cases(approved=approved)["regression"]
    assert case.code == "regression-spec-changed"
    loosened = {
        change["key"]: (change["approved"], change["now"])
        for change in case.figures["changes"]
        if change["loosened"]
    }
    assert loosened["max_widening"] == (0.1, 5.0)
    assert loosened["splits.test.coverage.y"] == ("exchangeable", [0.5, 1.0])
    assert all(key in case.message for key in loosened)


def evaluate_retrained_ec_model(project, seed, steps):
    text = (REPOSITORY / "specs/ec.yaml").read_text(encoding="utf-8")
    spec = yaml.safe_load(text.replace("../", f"{REPOSITORY.as_posix()}/"))
    keys = {key: spec[key] for key in ("model", "inputs", "guard", "calibration", "splits")}
    keys["outputs"] = list(spec["outputs"])
    # An undertrained network also has undercovered slices, which would reject it by themselves.
    keys["splits"]["test"]["slices"] = "none"
    project.write_spec(**keys)
    approved = project.write_record()
    fit_model(project.root / "specs/retrained.onnx", seed, steps)
    project.write_spec(**keys | {"model": {"onnx": "retrained.onnx"}})
    return keys["outputs"], project.get_cases(approved=approved)


def test_an_undertrained_ec_network_covers_but_is_rejected(project):
    outputs, cases = evaluate_retrained_ec_model(project, seed=0, steps=300)
    # Training amplifies platform rounding, so a coverage case may be inconclusive, but none fails.
    failed = [case_name for case_name, case in cases.items() if case.verdict == "fail"]
    assert failed == [f"regression[{name}]" for name in outputs]
    coverages = [cases[f"coverage[test-{name}]"].figures["coverage"] for name in outputs]
    assert np.median(coverages) == pytest.approx(0.9, abs=0.04)
