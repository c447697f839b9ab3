import doctest
import json
import os

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ks_2samp

from pytest_conformal import load_record
from pytest_conformal.records import certificate as certificate_module
from pytest_conformal.serving import loading
from pytest_conformal.serving import record as record_module
from support import MODEL_SHA256, REPOSITORY, generate_stored_columns, raises_code


@pytest.fixture
def make_record(project):
    def certify_and_load(**keys):
        project.write_valid_tables()
        project.write_spec(**keys)
        return load_record(project.write_record(), MODEL_SHA256)

    return certify_and_load


def generate_log_normal_columns(rng, row_count, outputs="y"):
    """Each output has a label, a prediction, quantiles and a std in log units."""
    columns = {"x": rng.uniform(size=row_count), "mode": rng.choice(["L", "H"], row_count)}
    for name in outputs:
        mean, std = rng.normal(scale=4, size=row_count), 0.1 + 0.2 * columns["x"]
        log_values = {"": mean + std * rng.normal(size=row_count), "_pred": mean}
        log_values |= {"_lower": mean - std, "_upper": mean + std}
        columns |= {name + suffix: np.exp(values) for suffix, values in log_values.items()}
        columns[f"{name}_std"] = std
    return columns


@pytest.mark.parametrize("module", [record_module, loading, certificate_module])
def test_docstring_examples_run(module, monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    results = doctest.testmod(module, extraglobs={"load_record": load_record})
    assert results.attempted > results.failed == 0


@pytest.mark.parametrize("score", ["absolute", "normalized", "quantile"])
@pytest.mark.parametrize("by", [None, {"column": "x", "edges": [0.5]}, "mode"])
@pytest.mark.parametrize("joint", [False, True])
def test_served_bounds_reproduce_the_coverage_of_the_gate(project, rng, score, by, joint):
    project.write_table("cal.csv", generate_log_normal_columns(rng, 1_000, "yz"))
    project.write_table("test.csv", table := generate_log_normal_columns(rng, 1_000, "yz"))
    project.write_spec(
        outputs={name: {"transform": "log", "score": score} for name in "yz"},
        calibration={"data": "cal.csv"} | ({"by": by} if by else {}),
        splits={"test": {"data": "test.csv", "coverage": [0.8, 1]}},
        joint=joint,
    )
    record = load_record(project.write_record(), MODEL_SHA256)
    components = {component: table[f"y_{component}"] for component in ("std", "lower", "upper")}
    lower, upper = record.interval("y", table["y_pred"], inputs=pd.DataFrame(table), **components)
    figures = project.get_cases()["coverage[test-y]"].figures
    assert ((lower <= table["y"]) & (table["y"] <= upper)).sum() == figures["covered"]
    assert np.median(upper - lower) == pytest.approx(figures["median_width"])


def test_label_that_ties_with_a_bound_is_covered(project, rng):
    for name in ("cal.csv", "test.csv"):
        columns = generate_stored_columns(rng, 2_000, scale=0.1)
        columns = {key: values.round(1) for key, values in columns.items()}
        project.write_table(name, columns)
    project.write_spec()
    record = load_record(project.write_record(), MODEL_SHA256)
    labels, predictions = columns["y"], columns["y_pred"]
    lower, upper = record.interval("y", predictions)
    covered_mask = np.abs(labels - predictions) <= record.data["outputs"]["y"]["threshold"]
    assert ((lower <= labels) & (labels <= upper))[covered_mask].all()


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 1, 4)])
def test_signed_log_interval_preserves_any_shape(project, rng, shape):
    for name in ("cal.csv", "test.csv"):
        logs = rng.uniform(-6, 6, 1_000) + [[0], [0.1]] * rng.normal(size=1_000)
        predictions, labels = np.sign(logs) * np.expm1(np.abs(logs))
        project.write_table(name, {"y": labels, "y_pred": predictions})
    project.write_spec(outputs={"y": {"transform": "signed-log"}})
    record = load_record(project.write_record(), MODEL_SHA256)
    factor = np.exp(record.data["outputs"]["y"]["half_width"])
    predictions = np.full(shape, 99, dtype=np.float32)
    lower, upper = record.interval("y", predictions)
    assert lower.shape == upper.shape == shape
    np.testing.assert_allclose(upper, 100 * factor - 1)
    np.testing.assert_allclose(lower, 100 / factor - 1)
    assert (predictions == 99).all()


def test_transformed_predictions_give_physical_bounds(project, rng):
    for name in ("cal.csv", "test.csv"):
        columns = generate_stored_columns(rng, 500)
        project.write_table(name, columns | {"y": np.exp(columns["y"])})
    project.write_spec(
        model={"sha256": MODEL_SHA256, "returns": "transformed"},
        outputs={"y": {"transform": "log"}},
    )
    record = load_record(project.write_record(), MODEL_SHA256)
    half_width = record.data["outputs"]["y"]["half_width"]
    np.testing.assert_allclose(record.interval("y", 2.0), np.exp([2 - half_width, 2 + half_width]))


def test_wrong_model_unknown_output_and_edited_record_raise(project, make_record):
    record = make_record()
    path = project.write_record()
    with raises_code("record-model-mismatch") as error:
        load_record(path, "cd" * 32)
    assert error.match(f"{'ab' * 6}.*{'cd' * 6}")
    with raises_code("record-model-mismatch"):
        load_record(path, project.write_file("other.bin", "weights"))
    with raises_code("serving-unknown-output") as error:
        record.interval("Y", 1.0)
    assert error.match("'Y'.*'y'")
    for edit, code in [
        ({"verdict": "rejected"}, "record-corrupt"),
        ({"format": 4}, "record-newer-format"),
        ({"outputs": {"y": {}}}, "record-corrupt"),
    ]:
        path.write_text(json.dumps(record.data | edit))
        with raises_code(code):
            load_record(path, MODEL_SHA256)


def test_no_interval_record_raises_with_its_reason(project):
    project.write_spec(no_interval="no labels yet", calibration=None, splits=None, outputs=None)
    with raises_code("serving-no-interval") as error:
        load_record(project.write_record(), MODEL_SHA256).interval("y", 1.0)
    assert "no labels yet" in str(error.value)


def test_missing_or_invalid_arguments_raise(project, rng):
    for name in ("cal.csv", "test.csv"):
        project.write_table(name, generate_log_normal_columns(rng, 1_000))
    outputs = {"y": {"transform": "log", "score": "normalized"}}
    project.write_spec(outputs=outputs, calibration={"data": "cal.csv", "by": "mode"})
    record = load_record(project.write_record(), MODEL_SHA256)
    for keywords, code, pattern in [
        ({"inputs": {"mode": "L"}}, "serving-missing-component", "std="),
        ({"std": 1}, "serving-missing-input", "'mode'"),
        ({"std": -1, "inputs": {"mode": "L"}}, "serving-invalid-prediction", "std"),
        ({"std": 1, "inputs": {"mode": "I"}}, "serving-unknown-category", r"\bI\b"),
        ({"std": np.ones((2, 1)), "inputs": {"mode": "L"}}, "serving-shape-mismatch", r"\(2, 1\)"),
    ]:
        with raises_code(code) as error:
            record.interval("y", [1.0, 2.0], **keywords)
        assert error.match(pattern)


def test_box_guard_gives_nan_for_excluded_rows(make_record):
    record = make_record(inputs=["x"], guard={"box": {"x": [0, 0.8]}})
    lower, upper = record.interval("y", np.zeros(3), inputs=[[0.8], [0.9], [np.nan]])
    assert np.isnan(lower).tolist() == np.isnan(upper).tolist() == [False, True, True]
    assert np.isnan(record.interval("y", [0, 0], accepted=[1, 0])[0]).tolist() == [False, True]
    with raises_code("serving-missing-input") as error:
        record.interval("y", np.zeros(3))
    assert "accepted=" in str(error.value)


def test_python_guard_runs_only_if_passed_and_unchanged(project, make_record):
    guard_path = project.write_file("specs/guard.py", "def accepts(x): return abs(x[:, 0]) < 0.8")
    record = make_record(inputs=["x"], guard={"python": "guard.py:accepts"})
    with raises_code("serving-missing-guard") as error:
        record.interval("y", [0.0], inputs=[[0.5]])
    assert "accepted=" in str(error.value)
    path, reference = project.write_record(), f"{os.fspath(guard_path)}:accepts"
    record = load_record(path, MODEL_SHA256, guard=reference)
    lower, _ = record.interval("y", [0, 0], inputs=[[0.5], [0.9]])
    assert np.isnan(lower).tolist() == [False, True]
    guard_path.write_text("def accepts(x): return x[:, 0] < 9")
    with raises_code("record-guard-mismatch"):
        load_record(path, MODEL_SHA256, guard=reference)


def test_sample_preserves_marginal_distributions_and_correlation(project, rng):
    for name in ("test.csv", "cal.csv"):
        columns = generate_stored_columns(rng, 5_000, outputs="yz")
        y_errors = rng.exponential(size=5_000)
        z_errors = -100 * (y_errors + 0.5 * rng.normal(size=5_000))
        columns["z_pred"] *= 100
        labels = {"y": columns["y_pred"] + y_errors, "z": columns["z_pred"] + z_errors}
        project.write_table(name, columns | labels)
    project.write_spec(outputs=["y", "z"])
    record = load_record(project.write_record(), MODEL_SHA256)
    samples = record.sample({"y": 5.0, "z": 0.0}, 20_000, seed=1)
    assert ks_2samp(samples["y"] - 5, y_errors).statistic < 0.015
    assert ks_2samp(samples["z"], z_errors).statistic < 0.015
    correlation = np.corrcoef(samples["y"], samples["z"])[0, 1]
    assert correlation == pytest.approx(np.corrcoef(y_errors, z_errors)[0, 1], abs=0.03)

    independent = record.sample({"y": np.zeros(4)}, 9, held=False)["y"]
    shared = record.sample({"y": np.zeros(4)}, 9, held=True)["y"]
    assert shared.shape == (9, 4)
    assert np.ptp(shared, axis=1).max() == 0 < np.ptp(independent, axis=1).min()


def test_missing_values_give_nan(make_record):
    record = make_record(calibration={"data": "cal.csv", "by": {"column": "x", "edges": [0.5]}})
    predictions = np.ma.array([1.0, 9e36, 1.0], mask=[False, True, False])
    lower, _ = record.interval("y", predictions, inputs={"x": [0.2, 0.2, np.nan]})
    assert np.isnan(lower).tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("predictions", "draw_count", "code", "offending_value"),
    [
        (np.ones((3, 1)), 2, "serving-unnamed-predictions", "ndarray"),
        ({"y": 1.0}, 1e3, "serving-invalid-draw-count", "1000.0"),
        ({"y_std": [1, 2, 3]}, 2, "serving-missing-component", "predictions"),
        ({"y": 1.0, "Y": 1.0}, 2, "serving-unknown-output", "'Y'"),
    ],
)
def test_sample_rejects_invalid_arguments(
    make_record, predictions, draw_count, code, offending_value
):
    with raises_code(code) as error:
        make_record().sample(predictions, draw_count)
    assert offending_value in str(error.value)
