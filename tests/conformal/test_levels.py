"""`confidence` as a list, against one spec for each level."""

import numpy as np
import pytest
from scipy.special import ndtr, ndtri

from pytest_conformal import certify, load_record
from pytest_conformal.spec.loading import load_spec_from_mapping
from skewed_tables import build_spec, get_cases, make_table, serve_table
from support import MODEL_SHA256, get_rejecting_cases, raises_code

LEVELS = [0.9, 0.68, 0.95]


def get_curve(certificate):
    """Return the nominal levels, and the observed coverage and its confidence interval."""
    (plot,) = (plot for plot in certificate.plots if plot.x_label == "nominal coverage")
    band, observed, _ = plot.series
    return map(np.array, (observed.x, observed.y, band.y, band.y_upper))


@pytest.mark.parametrize(
    ("settings", "table_options", "calibration_keys"),
    [
        ({}, {}, {}),
        ({"tails": "equal", "score": "quantile"}, {}, {"by": {"column": "x", "edges": [0.4]}}),
        ({"tails": "upper", "score": "normalized"}, {"shape": (3,)}, {}),
        ({"tails": "equal"}, {"group_size": 4}, {"guarantee": "new-run"}),
        ({"tails": "lower"}, {}, {"guarantee": {"probability": 0.9}}),
    ],
)
def test_each_level_equals_its_own_spec(settings, table_options, calibration_keys):
    rng = np.random.default_rng(0)
    calibration, test = (make_table(rng, 1_500, **table_options) for _ in range(2))
    spec = build_spec(calibration | calibration_keys, test, settings)
    certificate = certify(spec | {"confidence": LEVELS})
    assert certificate.record.confidence_levels == tuple(LEVELS)
    for level, suffix in zip(LEVELS, ("", "-0.68", "-0.95"), strict=True):
        single = certify(spec | {"confidence": level})
        actual_bounds = serve_table(certificate.record, test, confidence=level)
        np.testing.assert_array_equal(actual_bounds, serve_table(single.record, test))
        actual = get_cases(certificate)[f"coverage[test-y{suffix}]"].figures
        expected = get_cases(single)["coverage[test-y]"].figures
        for key in ("confidence", "coverage", "lower_bound", "level", "miss_rate_above"):
            assert actual[key] == expected[key]
        assert get_cases(certificate)[f"exact_rank[y{suffix}]"].verdict == "pass"
        if not suffix:
            assert certificate.shown == certificate.record.shown == single.shown


@pytest.mark.parametrize("settings", [{"score": "learned"}, {"cover": "whole", "tails": "equal"}])
def test_fitted_scales_give_nested_intervals(settings):
    rng = np.random.default_rng(1)
    calibration, test = make_table(rng, 3_000, (4,)), make_table(rng, 2_000, (4,))
    certificate = certify(build_spec(calibration, test, settings, confidence=LEVELS))
    lower, upper = np.swapaxes(
        [serve_table(certificate.record, test, confidence=level) for level in sorted(LEVELS)], 0, 1
    )
    assert (np.diff(lower, axis=0) <= 0).all()
    assert (np.diff(upper, axis=0) >= 0).all()
    assert 0.64 < certificate.metrics["test/y/0.68/coverage"] < 0.8


def test_fault_at_one_level_rejects_the_spec():
    rng = np.random.default_rng(2)
    calibration, test = make_table(rng, 2_000), make_table(rng, 2_000)
    columns = test["data"]
    errors = columns["y"] - columns["y_pred"]
    # Raise the errors between the 0.5 and 0.8 quantiles, which leaves higher levels unchanged.
    low, high = np.quantile(errors, [0.5, 0.8])
    errors = np.where((low < errors) & (errors < high), high + 0.01 * errors, errors)
    columns["y"] = columns["y_pred"] + errors
    for claim in ("exchangeable", [0.8, 1]):
        spec = build_spec(calibration, test, {}, confidence=LEVELS)
        spec["splits"]["test"]["coverage"] = claim
        assert get_rejecting_cases(get_cases(certify(spec))) == ["coverage[test-y-0.68]"]


def test_levels_share_false_alarm_budget():
    rng = np.random.default_rng(3)
    spec = build_spec(make_table(rng), make_table(rng), {}, confidence=LEVELS, false_alarm=0.02)
    figures = [case.figures for case in certify(spec).cases if case.check == "coverage"]
    alphas = [entry["false_alarm"] for entry in figures]
    assert alphas == [0.005] * 3
    assert sum(alphas) + figures[0]["default_slices"]["false_alarm"] == pytest.approx(0.02)


def test_demonstrate_applies_to_first_level_only():
    rng = np.random.default_rng(4)
    spec = build_spec(make_table(rng), make_table(rng, 40), {}, confidence=[0.68, 0.95])
    spec["splits"]["test"]["demonstrate"] = 0.3
    cases = get_cases(certify(spec))
    assert cases["demonstrate[test-y]"].verdict == "pass"
    level_case = cases["coverage[test-y-0.95]"]
    assert (level_case.verdict, level_case.figures["level"]) == ("inconclusive", 0.9)


def test_single_table_shares_lower_bound_alpha_among_levels():
    table = make_table(np.random.default_rng(5))
    spec = build_spec(table, table, {"tails": "upper"}, splits="none", training="none")
    one, three = (certify(spec | {"confidence": levels}) for levels in (0.9, LEVELS))
    assert three.verdict == "certified"
    assert three.shown < one.shown


@pytest.mark.parametrize(
    ("levels", "code"),
    [
        ([], "spec-empty-value"),
        ([0.9, "90%"], "spec-duplicate-level"),
        ([0.9, 95], "spec-out-of-range"),
        ([0.9, 0.05], "spec-out-of-range"),
        ([0.9, [0.5]], "spec-invalid-number"),
        (np.linspace(0.5, 0.9, 11), "spec-out-of-range"),
    ],
)
def test_invalid_levels_are_rejected(levels, code):
    table = make_table(np.random.default_rng(6))
    with raises_code(code):
        load_spec_from_mapping(build_spec(table, table, {}, confidence=levels))


def test_stored_record_serves_only_its_levels(project):
    project.write_valid_tables()
    project.write_spec(confidence=LEVELS)
    record = load_record(path := project.write_record(), MODEL_SHA256)
    for level in LEVELS:
        _, upper = record.intervals({"y": [0.0]}, confidence=level)["y"]
        assert 2 * ndtr(upper[0]) - 1 == pytest.approx(level, abs=0.04)
    for level in (0.8, "0.68", [0.68]):
        with raises_code("serving-unknown-confidence"):
            record.interval("y", [0.0], confidence=level)

    project.write_spec(confidence=[0.9, 0.68])
    cases = project.get_cases(approved=path)
    (change,) = cases["regression"].figures["changes"]
    assert (change["key"], change["loosened"]) == ("extra_confidence", True)
    assert cases["regression[y]"].verdict == "pass"


def test_calibration_curve_matches_closed_form(project):
    project.write_valid_tables(row_count=4_000)
    rng = np.random.default_rng(7)
    predictions = rng.normal(scale=20, size=4_000)
    labels = predictions + rng.normal(scale=1.5, size=4_000)
    project.write_table("test.csv", {"y": labels, "y_pred": predictions})
    project.write_spec()
    certificate = project.certify()
    nominal, observed, lower, upper = get_curve(certificate)
    expected = 2 * ndtr(ndtri((1 + nominal) / 2) / 1.5) - 1
    np.testing.assert_allclose(observed, expected, atol=0.03)
    assert ((lower < observed) & (observed < upper) & (upper < nominal)).all()
    assert observed[nominal == 0.9] == pytest.approx(certificate.metrics["test/y/coverage"])


def test_calibration_curve_is_less_certain_for_correlated_groups(project):
    widths = []
    for correlation in (0, 0.95):
        project.write_valid_tables(group_count=40, correlation=correlation)
        table = {"data": "cal.csv", "group": "run"}
        test = table | {"data": "test.csv", "coverage": [0.5, 1]}
        project.write_spec(calibration=table, splits={"test": test})
        nominal, _, lower, upper = get_curve(project.certify())
        widths.append((upper - lower)[nominal == 0.5].item())
    assert widths[0] == pytest.approx(2 * 1.96 * np.sqrt(0.25 * 2 / 1_000), rel=0.25)
    assert widths[1] > 2.5 * widths[0]


def test_uncalibrated_levels_are_normal_intervals():
    rng = np.random.default_rng(8)
    columns = (test := make_table(rng, 2_000))["data"]
    columns["y"] = columns["y_pred"] + columns["y_std"] * rng.normal(size=2_000)
    certificate = certify(build_spec("none", test, {"score": "normalized"}, confidence=LEVELS))
    _, upper = serve_table(certificate.record, test, confidence=0.68)
    np.testing.assert_allclose(upper, columns["y_pred"] + ndtri(0.84) * columns["y_std"])
    nominal, observed, *_ = get_curve(certificate)
    np.testing.assert_allclose(observed, nominal, atol=0.03)
    with raises_code("spec-conflicting-keys"):
        certify(build_spec("none", test, {"score": "quantile"}, confidence=LEVELS))
