"""`tails`, against order statistics that are computed by sorting, and against MAPIE."""

import json
import math
from fractions import Fraction

import numpy as np
import pytest
from mapie.conformity_scores import AbsoluteConformityScore
from mapie.regression import SplitConformalRegressor
from scipy.stats import betabinom
from sklearn.linear_model import LinearRegression

from pytest_conformal import certify, load_record
from skewed_tables import build_spec, get_cases, make_table, serve_table
from support import MODEL_SHA256, get_rejecting_cases, raises_code

TAILS = ("equal", "upper", "lower")
SCORES = ("absolute", "normalized", "quantile", "learned")


@pytest.mark.parametrize("row_count", [100, 250, 1001])
def test_equal_tails_match_mapie_asymmetric_score(row_count):
    rng = np.random.default_rng(row_count)
    calibration, test = make_table(rng, row_count), make_table(rng)
    record = certify(build_spec(calibration, test, {"tails": "equal"})).record
    identity = LinearRegression().fit([[0], [1]], [0, 1])
    score = AbsoluteConformityScore(sym=False)
    regressor = SplitConformalRegressor(identity, 0.9, conformity_score=score, prefit=True)
    regressor.conformalize(calibration["data"]["y_pred"][:, None], calibration["data"]["y"])
    _, expected = regressor.predict_interval(test["data"]["y_pred"][:, None])
    np.testing.assert_allclose(np.transpose(serve_table(record, test)), expected[..., 0], 1e-12)


@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("tails", TAILS)
def test_served_intervals_have_reported_miss_rates(tails, score, shape):
    rng = np.random.default_rng(1)
    calibration, test = make_table(rng, 2_000, shape), make_table(rng, 2_000, shape)
    certificate = certify(build_spec(calibration, test, {"tails": tails, "score": score}))
    cases = get_cases(certificate)
    assert get_rejecting_cases(cases) == []
    lower, upper = serve_table(certificate.record, test)
    labels, figures = test["data"]["y"], cases["coverage[test-y]"].figures
    actual = figures["miss_rate_below"], figures["miss_rate_above"]
    assert actual == pytest.approx((np.mean(labels < lower), np.mean(labels > upper)))
    assert sum(actual) == pytest.approx(1 - figures["coverage"])
    expected = {"equal": (0.05, 0.05), "upper": (0, 0.1), "lower": (0.1, 0)}[tails]
    if score == "learned" and shape:  # a minimum threshold applies
        assert np.all(np.array(actual) < np.array(expected) + 0.03)
    else:
        assert actual == pytest.approx(expected, abs=0.03)
    assert np.isneginf(lower).all() == (tails == "upper")
    assert np.isposinf(upper).all() == (tails == "lower")


def test_symmetric_interval_reports_unequal_miss_rates():
    rng = np.random.default_rng(2)
    cases = get_cases(certify(build_spec(make_table(rng), make_table(rng), {})))
    figures = cases["coverage[test-y]"].figures
    assert (figures["confidence"], figures["miss_rate_below"]) == (0.9, 0)
    assert figures["miss_rate_above"] == pytest.approx(1 - figures["coverage"])


@pytest.mark.parametrize("tails", TAILS)
def test_each_bin_has_exact_order_statistics(tails):
    rng = np.random.default_rng(3)
    calibration, test = make_table(rng), make_table(rng)
    calibration["by"] = {"column": "x", "edges": [0.4]}
    record = certify(build_spec(calibration, test, {"tails": tails})).record
    columns, level = calibration["data"], Fraction(19 if tails == "equal" else 18, 20)
    for x, mask in ((0.2, columns["x"] < 0.4), (0.7, columns["x"] >= 0.4)):
        errors = np.sort((columns["y"] - columns["y_pred"])[mask])
        rank = math.ceil((len(errors) + 1) * level)
        expected = [
            -np.inf if tails == "upper" else 20 + errors[-rank],
            np.inf if tails == "lower" else 20 + errors[rank - 1],
        ]
        assert np.ravel(record.interval("y", [20.0], inputs={"x": [x]})) == pytest.approx(expected)


def test_equal_tails_use_rank_gap_in_beta_binomial():
    rng = np.random.default_rng(4)
    spec = build_spec(make_table(rng, 50), make_table(rng, 400), {"tails": "equal"})
    figures = get_cases(certify(spec))["coverage[test-y]"].figures
    distribution = betabinom(400, 47, 4)  # both ranks are 49 of 50
    assert figures["expected_range"] == pytest.approx(distribution.ppf([0.05, 0.95]) / 400)


@pytest.mark.parametrize("cover", ["whole", 0.75])
@pytest.mark.parametrize("tails", TAILS)
def test_simultaneous_coverage_with_tails(tails, cover):
    rng = np.random.default_rng(5)
    calibration, test = make_table(rng, 4_000, (8,)), make_table(rng, 4_000, (8,))
    certificate = certify(build_spec(calibration, test, {"tails": tails, "cover": cover}))
    cases = get_cases(certificate)
    assert get_rejecting_cases(cases) == []
    (lower, upper), labels = serve_table(certificate.record, test), test["data"]["y"]
    covered_counts = ((lower <= labels) & (labels <= upper)).sum(axis=1)
    coverage = np.mean(covered_counts >= (8 if cover == "whole" else 6))
    figures = cases["coverage[test-y]"].figures
    assert figures["coverage"] == pytest.approx(coverage)
    assert coverage == pytest.approx(0.9, abs=0.02)
    if tails == "equal":
        assert figures["miss_rate_below"] == pytest.approx(figures["miss_rate_above"], abs=0.04)


@pytest.mark.parametrize(
    ("test_group_size", "method"), [(10, "permutation"), (2, "one row per group")]
)
@pytest.mark.parametrize(("shift", "verdict"), [(0, "pass"), (-0.4, "fail"), (2, "fail")])
def test_group_tests_detect_shift_to_either_side(shift, verdict, test_group_size, method):
    rng = np.random.default_rng(6)
    calibration = make_table(rng, 2_000, group_size=10)
    test = make_table(rng, 1_000, group_size=test_group_size, shift=shift)
    case = get_cases(certify(build_spec(calibration, test, {"tails": "equal"})))["coverage[test-y]"]
    assert case.verdict == verdict
    assert method in case.figures["method"]


def test_equal_tails_require_twice_the_calibration_rows():
    rng = np.random.default_rng(7)
    for row_count, is_too_small in ((18, True), (19, False)):
        spec = build_spec(make_table(rng, row_count), make_table(rng), {"tails": "equal"})
        assert (certify(spec).cases[0].code == "calibration-too-small") == is_too_small


def test_single_table_rejects_equal_tails():
    table = make_table(np.random.default_rng(8))
    with raises_code("spec-conflicting-keys"):
        certify(build_spec(table, table, {"tails": "equal"}, splits="none", training="none"))


def test_one_sided_record_is_finite_json_and_stops_at_bounds(project):
    project.write_valid_tables()
    project.write_spec(outputs={"y": {"tails": "upper", "bounds": [-500, None]}})
    path = project.write_record()
    output = json.loads(path.read_text(), parse_constant=pytest.fail)["outputs"]["y"]
    lower, upper = load_record(path, MODEL_SHA256).interval("y", [1.0, np.nan])
    np.testing.assert_allclose([lower, upper], [[-500, np.nan], [1 + output["half_width"], np.nan]])
    assert output["half_width"] == pytest.approx(1.28, abs=0.15)


@pytest.mark.parametrize(("bias", "scale", "verdict"), [(1, 1, "pass"), (0, 0.5, "fail")])
def test_one_sided_regression_ignores_bias(project, bias, scale, verdict):
    """`bias` and `scale` are those of the approved model's errors."""
    rng = np.random.default_rng(9)
    labels, errors = rng.normal(size=(2, 2, 1_000)) * [[[20]], [[1]]]

    def write_model(sha256, offsets):
        for name, y, offset in zip(("cal.csv", "test.csv"), labels, offsets, strict=True):
            project.write_table(name, {"y": y, "y_pred": y + offset})
        project.write_spec(model={"sha256": sha256}, outputs={"y": {"tails": "upper"}})

    write_model(MODEL_SHA256, bias + scale * errors)
    approved = project.write_record()
    write_model("cd" * 32, errors)
    assert project.get_cases(approved=approved)["regression[y]"].verdict == verdict
