"""`calibration: none`, and the coverage of a model's own interval when there is a calibration."""

import numpy as np
import pytest
from scipy.stats import binom, norm

from pytest_conformal import certify, load_record
from support import MODEL_SHA256, get_rejecting_cases, raises_code

Z_80, Z_90 = norm.ppf([0.9, 0.95])  # for central intervals of 80% and 90%


def generate_table(seed, row_count=1_000, std_factor=1.0, cell_shape=()):
    """The stated std and quantiles are `std_factor` times the true ones."""
    rng, shape = np.random.default_rng(seed), (row_count, *cell_shape)
    predictions, std = rng.normal(scale=20, size=shape), rng.uniform(0.5, 2, shape)
    return {
        "y": predictions + std * rng.normal(size=shape),
        "y_pred": predictions,
        "y_std": std_factor * std,
        "y_lower": predictions - Z_90 * std_factor * std,
        "y_upper": predictions + Z_90 * std_factor * std,
    }


def build_spec(table, score="normalized", split_keys=None, **keys):
    return {
        "model": {"sha256": MODEL_SHA256},
        "outputs": {"y": {"score": score}},
        "calibration": "none",
        "splits": {"test": {"data": table, "coverage": "exchangeable"} | (split_keys or {})},
    } | keys


def get_coverage_case(certificate):
    (case,) = (case for case in certificate.cases if case.check == "coverage")
    return case


def compute_covered_mask(table):
    return (table["y_lower"] <= table["y"]) & (table["y"] <= table["y_upper"])


@pytest.mark.parametrize("score", ["normalized", "quantile"])
def test_valid_intervals_are_certified_with_the_binomial_region(score):
    table = generate_table(0)
    certificate = certify(build_spec(table, score))
    figures = get_coverage_case(certificate).figures
    assert certificate.verdict == "certified"
    assert figures["covered"] == compute_covered_mask(table).sum()
    expected_region = np.array(binom.interval(1 - figures["false_alarm"], 1_000, 0.9)) / 1_000
    assert figures["band"] == pytest.approx(expected_region)


@pytest.mark.parametrize("score", ["normalized", "quantile"])
@pytest.mark.parametrize(
    ("std_factor", "claim", "code"),
    [
        (0.1, "exchangeable", "coverage-too-low"),
        (0.85, "conservative", "coverage-too-low"),
        (1.3, "exchangeable", "coverage-too-high"),
        (1.3, "conservative", "coverage-pass"),
    ],
)
def test_misscaled_intervals_are_not_rescaled(score, std_factor, claim, code):
    spec = build_spec(generate_table(0, std_factor=std_factor), score, {"coverage": claim})
    assert get_coverage_case(certify(spec)).code == code


@pytest.mark.parametrize("score", ["normalized", "quantile"])
def test_stored_record_serves_the_intervals_of_the_model(project, score):
    project.write_table("test.csv", generate_table(0))
    project.write_spec(calibration="none", outputs={"y": {"score": score}})
    path = project.write_record()
    table = generate_table(1, 20)
    components = ("std",) if score == "normalized" else ("lower", "upper")
    lower, upper = load_record(path, model=MODEL_SHA256).interval(
        "y", table["y_pred"], **{name: table[f"y_{name}"] for name in components}
    )
    assert lower == pytest.approx(table["y_lower"], rel=1e-12)
    assert upper == pytest.approx(table["y_upper"], rel=1e-12)
    cases = project.get_cases(approved=path)
    assert not get_rejecting_cases(cases)
    assert cases["regression"].code == "regression-spec-unchanged"


@pytest.mark.parametrize(
    ("score", "confidence", "tails", "expected_code"),
    [
        ("quantile", 0.8, "symmetric", "regression-incomparable"),
        ("quantile", 0.9, "upper", "regression-incomparable"),
        ("quantile", 0.9, "equal", "regression-widened"),
        ("normalized", 0.8, "symmetric", "regression-widened"),
    ],
)
def test_retrain_is_compared_only_at_the_approved_level(
    project, score, confidence, tails, expected_code
):
    project.write_table("test.csv", table := generate_table(0))
    project.write_spec(calibration="none", outputs={"y": {"score": score}})
    path = project.write_record()
    # With errors this much larger, the 80% interval is as wide as the approved 90% interval.
    factor = Z_90 / Z_80
    table["y"] = table["y_pred"] + factor * (table["y"] - table["y_pred"])
    table["y_std"] *= factor
    if tails == "equal":
        table["y_lower"] = table["y_pred"] - Z_90 * table["y_std"]
        table["y_upper"] = table["y_pred"] + Z_90 * table["y_std"]
    project.write_table("test.csv", table)
    outputs = {"y": {"score": score, "tails": tails}}
    project.write_spec(calibration="none", confidence=confidence, outputs=outputs)
    assert project.get_cases(approved=path)["regression[y]"].code == expected_code


@pytest.mark.parametrize(
    ("tails", "expected"),
    [("equal", (-Z_90, Z_90)), ("upper", (-np.inf, Z_80)), ("lower", (-Z_80, np.inf))],
)
def test_each_tail_is_a_normal_quantile(tails, expected):
    outputs = {"y": {"score": "normalized", "tails": tails}}
    record = certify(build_spec(generate_table(0), outputs=outputs)).record
    assert record.interval("y", 0.0, std=1.0) == pytest.approx(expected)


def test_report_is_written(tmp_path):
    assert certify(build_spec(generate_table(0)), tmp_path).verdict == "certified"
    assert list(tmp_path.glob("*.html"))


def test_groups_are_the_independent_units():
    """Each of 200 groups repeats one error 20 times; 14% of them miss, which is not significant."""
    table = generate_table(0, 4_000)
    table["run"] = np.arange(4_000) // 20
    table["y"] = table["y_pred"] + table["y_std"] * np.where(table["run"] < 28, 3, 0.5)
    ungrouped_spec = build_spec(table, split_keys={"group": "none"})
    assert get_coverage_case(certify(ungrouped_spec)).code == "coverage-too-low"
    figures = get_coverage_case(certify(build_spec(table, split_keys={"group": "run"}))).figures
    assert figures["judged_coverage"] == pytest.approx(0.86)
    assert figures["crossed"] is None


@pytest.mark.parametrize("split_keys", [{"group": "none"}, {"group": "run"}])
def test_array_cells_are_tested_separately(split_keys):
    table = generate_table(0, 400, cell_shape=(40,)) | {"run": np.arange(400) // 2}
    assert certify(build_spec(table, split_keys=split_keys)).verdict == "certified"
    table["y_std"][:, 7] *= 0.3
    case = get_coverage_case(certify(build_spec(table, split_keys=split_keys)))
    assert (case.code, case.figures["low_cells"]) == ("coverage-cells-too-low", 1)


def test_small_split_needs_no_calibration_rows():
    case = get_coverage_case(certify(build_spec(generate_table(0, 25))))
    assert case.code == "coverage-inconclusive"
    assert case.figures["rows_needed"] > 25
    assert case.figures["calibration_rows_needed"] is None


def test_split_must_not_overlap_the_training_table():
    table = generate_table(0)
    certificate = certify(build_spec(table, training={"data": dict(table)}))
    assert "overlap-shared-rows" in {case.code for case in certificate.cases}


@pytest.mark.parametrize(
    "keys",
    [
        {"outputs": ["y"]},
        {"outputs": {"y": {"score": "learned"}}},
        {"outputs": {"y": {"score": "normalized", "by": {"prediction": [0]}}}},
        {"outputs": {"y": {"score": "normalized", "cover": "whole"}}},
        {"joint": True},
        {"splits": "none", "training": "none"},
    ],
)
def test_keys_that_require_a_calibration_table_are_refused(keys):
    with raises_code("spec-conflicting-keys"):
        certify(build_spec(generate_table(0)) | keys)


@pytest.mark.parametrize("score", ["normalized", "quantile"])
def test_calibrated_spec_reports_the_uncalibrated_coverage(score):
    calibration, table = (generate_table(seed, std_factor=0.1) for seed in (1, 0))
    outputs = {"y": {"score": score, "by": {"prediction": [0]}}}
    spec = build_spec(table, calibration={"data": calibration}, outputs=outputs)
    figures = get_coverage_case(certify(spec)).figures
    assert figures["uncalibrated_coverage"] == compute_covered_mask(table).mean() < 0.2
    assert figures["coverage"] > 0.85
