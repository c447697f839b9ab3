"""A record serves only inside the tested ranges and bins, and the gate counts the same rows."""

import jax
import numpy as np
import pytest

from pytest_conformal import certify, load_record
from support import MODEL_SHA256, raises_code


def generate_table(x, seed, error_scale=1.0, **columns):
    errors = error_scale * np.random.default_rng(seed).normal(size=x.shape)
    return {"x": x, "y": 100 * x + errors, "y_pred": 100 * x, **columns}


def generate_uniform(seed, row_count=1_000, lower=0.0, upper=1.0):
    return np.random.default_rng([seed, 1]).uniform(lower, upper, row_count)


def certify_tables(calibration=None, test=None, calibration_keys=(), splits=(), **keys):
    calibration = calibration or generate_table(generate_uniform(0), 0)
    test = test or generate_table(generate_uniform(1), 1)
    return certify(
        {
            "model": {"sha256": MODEL_SHA256},
            "inputs": ["x"],
            "outputs": ["y"],
            "calibration": {"data": calibration, **dict(calibration_keys)},
            "splits": {"test": {"data": test, "coverage": "conservative"}, **dict(splits)},
        }
        | keys
    )


def get_case(certificate, name="coverage[test-y]"):
    (case,) = (case for case in certificate.cases if case.name == name)
    return case


def get_served_flags(bounds):
    return np.isfinite(np.asarray(bounds[0])).tolist()


@pytest.fixture(scope="module")
def record():
    return certify_tables().record


def test_input_or_prediction_outside_its_range_gives_nan(record):
    assert record.data["tested_ranges"]["x"] == pytest.approx([-0.25, 1.25], abs=0.01)
    assert record.data["outputs"]["y"]["tested_range"] == pytest.approx([-25, 125], abs=1)
    predictions, inputs = [50, 50, 50, 130, -30], {"x": [1.2, 1.3, -1e6, 0.5, 0.5]}
    expected = [True, False, False, False, False]
    assert get_served_flags(record.interval("y", predictions, inputs=inputs)) == expected
    assert np.isfinite(record.sample({"y": predictions}, 1, inputs=inputs)["y"]).tolist() == [
        expected
    ]
    assert record.is_supported(inputs, predictions={"y": predictions}).tolist() == expected
    assert record.is_supported(inputs).tolist() == [True, False, False, True, True]
    assert get_served_flags(record.interval("y", predictions)) == [True, True, True, False, False]


def test_extrapolate_serves_every_finite_input(record):
    predictions, inputs = {"y": [1e8, 50, 50]}, {"x": [0.5, 1e6, np.nan]}
    options = {"inputs": inputs, "extrapolate": True}
    for values in (
        record.interval("y", predictions["y"], **options)[0],
        record.intervals(predictions, **options)["y"][1],
        record.sample(predictions, 1, **options)["y"][0],
        record.perturb(predictions, 3, **options)["y"],
    ):
        assert values[:2] == pytest.approx([1e8, 50], abs=5)
        assert np.isnan(values[2])


def test_extrapolate_keeps_the_guard():
    record = certify_tables(guard={"box": {"x": [0.1, None]}}).record
    inputs = {"x": [0.05, 0.5, 9]}
    assert record.is_supported(inputs).tolist() == [False, True, False]
    bounds = record.interval("y", 50, inputs=inputs, extrapolate=True)
    assert get_served_flags(bounds) == [False, True, True]


def test_is_supported_and_extrapolate_can_be_traced(record):
    def serve(x):
        predictions = {"y": 100 * x[:, 0]}
        _, upper = record.intervals(predictions, inputs=x, extrapolate=True)["y"]
        return record.is_supported(x), record.is_supported(x, predictions=predictions), upper

    x = np.float32([[0.5], [2.0]])
    for results in (jax.jit(serve)(x), jax.vmap(serve)(x[None])):
        *masks, upper = (np.ravel(np.asarray(values)) for values in results)
        assert np.array_equal(masks, [[True, False]] * 2)
        assert upper == pytest.approx([51.64, 201.64], abs=0.2)
    gradient = jax.grad(lambda x: serve(x)[2].sum())(x)
    assert np.ravel(gradient) == pytest.approx([100, 100], rel=1e-3)


def test_inputs_without_a_limited_input_is_an_error(record):
    for inputs in ({}, {"z": 0.5}):
        with raises_code("serving-missing-input"):
            record.interval("y", 50, inputs=inputs)
        with raises_code("serving-missing-input"):
            record.is_supported(inputs)
    assert get_served_flags(record.interval("y", 50, inputs={}, extrapolate=True))


def test_domain_replaces_the_range_of_inputs_but_not_of_predictions():
    record = certify_tables(model=lambda x: 100 * x, domain={"x": [0, 5]}).record
    bounds = record.interval("y", [50, 50, 400], inputs={"x": [4, -0.01, 4]})
    assert get_served_flags(bounds) == [True, False, False]


def test_domain_none_serves_and_counts_every_row():
    test = generate_table(generate_uniform(1, upper=9), 1)
    certificate = certify_tables(test=test, domain="none")
    assert get_case(certificate).figures["total"] == 1_000
    assert get_served_flags(certificate.record.interval("y", 1e8, inputs={"x": 1e6}))
    assert certificate.record.data["requirements"]["domain"] == "none"


@pytest.mark.parametrize("column", ["x", "y_pred"])
def test_gate_counts_exactly_the_served_rows(column):
    test = generate_table(generate_uniform(1), 1)
    test[column][:30] += 1_000
    certificate = certify_tables(test=test)
    lower, upper = certificate.record.interval("y", test["y_pred"], inputs={"x": test["x"]})
    figures = get_case(certificate).figures
    assert figures["total"] == np.isfinite(lower).sum() == 970
    assert figures["covered"] == ((lower <= test["y"]) & (test["y"] <= upper)).sum()
    assert figures["outside_range"] == pytest.approx(0.03)
    assert certificate.record.data["splits"]["test"]["outside_range"] == 30


@pytest.mark.parametrize(
    ("lower", "error_scale", "verdict", "code"),
    [
        (0, 1, "inconclusive", "coverage-outside-range"),
        (2, 1, "inconclusive", "coverage-outside-range"),
        (2, 3, "fail", "coverage-too-low"),
    ],
)
def test_split_mostly_outside_the_range_is_not_certified(lower, error_scale, verdict, code):
    test = generate_table(generate_uniform(1, 2_000, lower, 4), 1, error_scale)
    certificate = certify_tables(test=test)
    case = get_case(certificate)
    assert (certificate.verdict, case.verdict, case.code) == ("rejected", verdict, code)
    assert case.figures["outside_range"] == pytest.approx((test["x"] > 1.25).mean(), abs=0.01)


def test_measured_split_wholly_outside_the_range_does_not_reject():
    table = generate_table(generate_uniform(2, lower=2, upper=4), 2, error_scale=3)
    certificate = certify_tables(splits={"far": {"data": table, "coverage": "measured"}})
    figures = get_case(certificate, "coverage[far-y]").figures
    assert certificate.verdict == "certified"
    assert figures["outside_range"] == 1
    assert figures["coverage"] == pytest.approx(0.42, abs=0.05)


def test_prediction_outside_the_range_can_violate_bounds():
    test = generate_table(generate_uniform(1), 1)
    test["y_pred"][7] = 1e6
    certificate = certify_tables(test=test, outputs={"y": {"bounds": [-50, 150]}})
    assert get_case(certificate, "bounds[y]").verdict == "fail"


def test_group_wholly_outside_the_range_is_excluded():
    def generate_groups(seed):
        return generate_table(
            generate_uniform(seed), seed, run=1_000 * seed + np.arange(1_000) // 5
        )

    test = generate_groups(1)
    test["x"][-5:] = 1e6
    split = {"data": test, "group": "run", "coverage": "conservative"}
    guard = {"box": {"x": [0, None]}, "min_served": 0.99}
    certificate = certify_tables(
        generate_groups(0), None, {"group": "run"}, {"test": split}, guard=guard
    )
    assert certificate.verdict == "certified"
    assert get_case(certificate).figures["runs"] == 199
    assert get_case(certificate, "guard[test]").figures["served_share"] == 1


def test_array_is_not_served_if_any_cell_is_outside_the_range():
    tables = (generate_table(generate_uniform(seed, (500, 3)), seed) for seed in (0, 1))
    record = certify_tables(*tables).record
    predictions = [[50, 50, 50], [50, 50, 1e4], [50, np.nan, 50]]
    expected = [[True] * 3, [False] * 3, [True, False, True]]
    assert get_served_flags(record.interval("y", predictions)) == expected
    assert record.is_supported({"x": [[0, 1, 0], [0, 9, 0]]}).tolist() == [True, False]


def test_constant_input_is_served_in_both_precisions():
    tables = (
        generate_table(generate_uniform(seed), seed, c=np.full(1_000, 0.1)) for seed in (0, 1)
    )
    record = certify_tables(*tables, inputs=["c"]).record
    assert record.is_supported({"c": [0.1, np.float32(0.1), 0.1001]}).tolist() == [
        True,
        True,
        False,
    ]


def test_range_includes_an_extreme_that_is_not_in_the_sample(monkeypatch):
    monkeypatch.setattr("pytest_conformal.scan.calibration._MAX_SAMPLE_SIZE", 50)
    calibration = generate_table(generate_uniform(0, 20_000), 0)
    calibration["x"][12_345] = 101
    record = certify_tables(calibration).record
    assert record.data["input_ranges"]["x"][1] < 1
    assert record.data["tested_ranges"]["x"] == pytest.approx([-25.25, 126.25], abs=0.01)


@pytest.mark.parametrize("by_prediction", [False, True])
def test_bin_without_claimed_rows_is_not_served(project, by_prediction):
    project.write_table("cal.csv", generate_table(generate_uniform(0), 0))
    project.write_table("test.csv", generate_table(generate_uniform(1, upper=0.5), 1))
    project.write_table("other.csv", generate_table(generate_uniform(2), 2))
    project.write_spec(
        inputs=["x"],
        outputs={"y": {"by": {"prediction": [60]}} if by_prediction else {}},
        calibration={"data": "cal.csv"}
        | ({} if by_prediction else {"by": {"column": "x", "edges": [0.6]}}),
        splits={
            "test": {"data": "test.csv", "coverage": "conservative"},
            "other": {"data": "other.csv", "coverage": "measured"},
        },
    )
    record = load_record(project.write_record(), MODEL_SHA256)

    def serve(x, **options):
        return record.interval("y", 100 * x[:, 0], inputs=x, **options)

    x = np.float32([[0.3], [0.8]])
    for bounds in (serve(x), jax.jit(serve)(x)):
        assert get_served_flags(bounds) == [True, False]
    assert get_served_flags(serve(x, extrapolate=True)) == [True, True]
    assert record.is_supported(x).tolist() == [True, by_prediction]
    assert record.is_supported(x, predictions={"y": [30, 80]}).tolist() == [True, False]
