"""End-to-end tests of `score: learned`, from a spec to a served interval."""

import numpy as np
import pandas as pd
import pytest

from pytest_conformal import certify, load_record
from pytest_conformal.conformal import scale_model_fit
from pytest_conformal.conformal.scale_model import AdditiveRbfModel
from support import MODEL_SHA256, generate_stored_columns, raises_code

LEARNED_OUTPUTS = {"y": {"score": "learned"}}
MIXED_INPUTS = {"x": {}, "mode": {"type": "category"}, "spin": {"missing": "allow"}}


def generate_mixed_table(rng, row_count):
    """Generate errors whose scale depends on a number, a category and a missing value."""
    table = generate_stored_columns(rng, row_count) | {"mode": rng.choice(["7", "low"], row_count)}
    table["spin"] = np.where(rng.uniform(size=row_count) < 0.3, np.nan, rng.normal(size=row_count))
    std = (0.3 + table["x"]) * np.where(table["mode"] == "7", 4, 1) * (1 + np.isnan(table["spin"]))
    return pd.DataFrame(table | {"y": table["y_pred"] + std * rng.normal(size=row_count)})


def build_spec(calibration, test, **overrides):
    return {
        "model": {"sha256": MODEL_SHA256},
        "outputs": LEARNED_OUTPUTS,
        "calibration": {"data": calibration},
        "splits": {"test": {"data": test, "coverage": "exchangeable"}},
    } | overrides


def get_covered_count(certificate):
    return next(case.figures["covered"] for case in certificate.cases if case.check == "coverage")


def test_served_intervals_reproduce_covered_count_for_mixed_inputs(project, rng):
    project.write_table("cal.csv", generate_mixed_table(rng, 1_500))
    project.write_table("test.csv", test := generate_mixed_table(rng, 3_000))
    project.write_spec(inputs=MIXED_INPUTS, outputs=LEARNED_OUTPUTS)
    record = load_record(project.write_record(), MODEL_SHA256)
    lower, upper = record.interval("y", test.y_pred, inputs=test)
    covered_mask = (lower <= test.y) & (test.y <= upper)
    assert covered_mask.sum() == get_covered_count(project.certify())
    assert covered_mask.groupby([test["mode"], test.spin.isna()]).mean().between(0.8, 0.97).all()
    assert record.data["calibration"]["rows_set_aside"] == 900

    row = test[test["mode"] == "7"].iloc[0]
    bounds = record.interval("y", row.y_pred, inputs={"x": row.x, "mode": 7.0, "spin": row.spin})
    assert bounds == (lower[row.name], upper[row.name])
    with raises_code("serving-missing-input") as error:
        record.interval("y", test.y_pred)
    error.match(r"\bx\b")


@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize("group", [None, "run"])
def test_thresholds_are_invariant_to_row_order(rng, group, joint):
    table = pd.DataFrame(generate_stored_columns(rng, 400, outputs="yz", group_count=group and 40))
    test = generate_stored_columns(rng, 200, outputs="yz")

    def compute_thresholds(calibration):
        outputs = LEARNED_OUTPUTS | {"z": {}}
        spec = build_spec(calibration, test, inputs=["x"], outputs=outputs, joint=joint)
        spec["calibration"]["group"] = group or "none"
        entries = certify(spec).record_data.outputs.values()
        return [(entry.threshold, entry.half_width) for entry in entries]

    assert compute_thresholds(table) == compute_thresholds(table.sample(frac=1, random_state=0))


def test_fit_rows_consist_of_complete_groups(rng):
    calibration = generate_stored_columns(rng, 370, group_count=10)
    spec = build_spec(calibration, generate_stored_columns(rng, 200))
    spec["calibration"]["group"] = "run"
    assert certify(spec).record_data.calibration.fit_row_count == 6 * 37


def test_too_small_calibration_error_reports_rows_left_after_fit(rng):
    spec = build_spec(generate_stored_columns(rng, 10), generate_stored_columns(rng, 200))
    (case,) = certify(spec).cases
    assert case.code == "calibration-too-small"
    assert "8 calibration rows" in case.message
    assert "2 of the table's 10 rows" in case.message


@pytest.mark.parametrize(("row_count", "expected"), [(50, 10), (100, 40), (150, 90), (500, 300)])
def test_small_table_keeps_more_rows_for_the_threshold(rng, row_count, expected):
    spec = build_spec(generate_stored_columns(rng, row_count), generate_stored_columns(rng, 200))
    assert certify(spec).record_data.calibration.fit_row_count == expected


def generate_peaks(rng, row_count):
    """Generate Gaussian profiles whose only error is a small displacement."""

    def compute_profiles(centers):
        return np.exp(-(((np.linspace(0, 1, 40) - centers) / 0.04) ** 2))

    centers = rng.uniform(0.1, 0.9, size=(row_count, 1))
    true_centers = centers + 0.005 * rng.normal(size=(row_count, 1))
    return {"y": compute_profiles(true_centers), "y_pred": compute_profiles(centers)}


def test_learned_score_covers_displaced_peak(rng):
    calibration, test = generate_peaks(rng, 500), generate_peaks(rng, 500)

    def compute_peak_coverage(spec):
        certificate = certify(spec)
        assert certificate.verdict == "certified"
        lower, upper = certificate.record.interval("y", test["y_pred"])
        covered_mask = (lower <= test["y"]) & (test["y"] <= upper)
        assert covered_mask.sum() == get_covered_count(certificate)
        return covered_mask[test["y"] > 0.1].mean()

    constant_width_spec = build_spec(calibration, test, outputs=["y"])
    assert "coverage-slice-too-low" in {case.code for case in certify(constant_width_spec).cases}
    constant_width_spec["splits"]["test"]["slices"] = "none"
    assert compute_peak_coverage(constant_width_spec) < 0.6
    assert compute_peak_coverage(build_spec(calibration, test, outputs=LEARNED_OUTPUTS)) > 0.85


def test_served_intervals_match_under_jax_jit(rng):
    jax = pytest.importorskip("jax")
    test = generate_mixed_table(rng, 300)
    record = certify(build_spec(generate_mixed_table(rng, 500), test, inputs=MIXED_INPUTS)).record

    def compute_bounds(predictions, x):
        return record.interval("y", predictions, inputs=dict(test) | {"x": x})

    arguments = test.y_pred.to_numpy(), test.x.to_numpy()
    assert np.allclose(jax.jit(compute_bounds)(*arguments), compute_bounds(*arguments), atol=3e-3)


def test_constant_fallback_skips_the_final_fit_and_the_basis(monkeypatch, rng):
    tables = [generate_stored_columns(rng, 500) for _ in range(2)]
    for table in tables:
        table["y"] = table["y_pred"] + rng.choice([-1, 1], 500) * rng.uniform(0.99, 1, 500)
    monkeypatch.setattr(scale_model_fit, "select_shrinkage_factor", lambda *_: 0.0)
    monkeypatch.delattr(scale_model_fit, "PenalizedLogisticRegression")
    monkeypatch.delattr(AdditiveRbfModel, "predict")
    record = certify(build_spec(*tables, inputs=["x"])).record
    lower, upper = record.interval("y", [-5.0, 0.0, 5.0], inputs={"x": [0.1, 0.5, 0.9]})
    np.testing.assert_allclose(upper - lower, 2 * 0.999, atol=0.002)
