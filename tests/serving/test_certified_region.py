"""A record serves exactly the outputs and inputs that the gate tested."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest

from pytest_conformal import load_record
from support import MODEL_SHA256, generate_stored_columns, raises_code


def test_unclaimed_output_requires_uncertified(project):
    project.write_valid_tables(outputs="yz")
    split = {"data": "test.csv", "coverage": {"y": "exchangeable", "z": "measured"}}
    project.write_spec(outputs=["y", "z"], splits={"test": split})
    record = load_record(project.write_record(), MODEL_SHA256)
    for serve in (
        lambda **options: record.interval("z", 1.0, **options),
        lambda **options: record.intervals({"y": 1.0, "z": 1.0}, **options)["z"],
        lambda **options: record.sample({"z": 1.0}, 2, **options)["z"],
        lambda **options: record.perturb({"z": 1.0}, 2, **options)["z"],
    ):
        with raises_code("serving-unclaimed-output") as error:
            serve()
        assert "uncertified=True" in str(error.value)
        assert np.isfinite(serve(uncertified=True)).all()


def test_inputs_outside_the_domain_or_with_a_disallowed_missing_value_give_nan(project, rng):
    for name in ("cal.csv", "test.csv"):
        x, spin = rng.uniform(0, 1.25, (2, 1_000))
        y = 9 * x + x**4 * rng.normal(size=1_000)
        project.write_table(name, {"x": x, "spin": np.where(spin < 0.1, np.nan, spin), "y": y})
    model_path = project.write_file("specs/model.py", "def predict(x): return 9 * x[:, 0]")
    project.write_spec(
        model={"python": "model.py:predict"},
        inputs={"x": None, "spin": {"missing": "allow"}},
        domain={"x": [0, 1], "spin": [0, 2]},
    )
    record = load_record(project.write_record(), model_path)
    inputs = {"x": [0.5, 1.0, 1.01, np.nan, 0.5, 0.5], "spin": [1, 1, 1, 1, np.nan, np.inf]}
    lower, _ = record.interval("y", np.zeros(6), inputs=inputs)
    assert np.isnan(lower).tolist() == [False, False, True, True, False, True]
    # The gate counted exactly the rows that are served.
    lower, upper = record.interval("y", 9 * x, inputs={"x": x, "spin": spin})
    figures = project.get_cases()["coverage[test-y]"].figures
    assert figures["covered"] == ((lower <= y) & (y <= upper)).sum()
    assert figures["total"] == (x <= 1).sum()


@pytest.mark.parametrize(
    "make_frame",
    [
        dict,
        pd.DataFrame,
        pl.DataFrame,
        pa.table,
        pa.record_batch,
        lambda columns: pd.DataFrame(columns).to_records(),
    ],
)
def test_frame_columns_are_matched_by_name(project, rng, make_frame):
    for name in ("cal.csv", "test.csv"):
        columns = generate_stored_columns(rng, 1_000) | {"w": rng.uniform(size=1_000)}
        scale = np.where(columns["x"] < 0.5, 1, 5)
        columns["y"] = columns["y_pred"] + (columns["y"] - columns["y_pred"]) * scale
        project.write_table(name, columns)
    project.write_spec(
        inputs=["x", "w"], calibration={"data": "cal.csv", "by": {"column": "x", "edges": [0.5]}}
    )
    record = load_record(project.write_record(), MODEL_SHA256)
    _, upper = record.interval("y", [0, 0], inputs=make_frame({"w": [0.9, 0.1], "x": [0.1, 0.9]}))
    assert upper == pytest.approx([1.64, 8.2], rel=0.15)


def test_gate_and_record_parse_a_yes_no_guard_column_equally(project, rng):
    for name in ("cal.csv", "test.csv"):
        columns = generate_stored_columns(rng, 600)
        project.write_table(name, columns | {"ok": rng.choice(["yes", "No"], 600)})
    project.write_spec(guard={"column": "ok"})
    record = load_record(project.write_record(), MODEL_SHA256)
    lower, _ = record.interval("y", [0, 0], inputs={"ok": ["yes", "No"]})
    assert np.isnan(lower).tolist() == [False, True]
    with raises_code("serving-invalid-guard-value") as error:
        record.interval("y", [0, 0], inputs={"ok": ["yes", "maybe"]})
    assert "'maybe'" in str(error.value)


def test_gate_counts_coverage_of_the_clipped_interval(project, rng):
    for name in ("cal.csv", "test.csv"):
        predictions = rng.uniform(0, 30, 3_000)
        labels = predictions + rng.normal(size=3_000)
        project.write_table(name, {"y": labels, "y_pred": predictions})
    project.write_spec(
        outputs={"y": {"bounds": [0, None]}},
        splits={"test": {"data": "test.csv", "coverage": [0.8, 1]}},
    )
    lower, upper = load_record(project.write_record(), MODEL_SHA256).interval("y", predictions)
    figures = project.get_cases()["coverage[test-y]"].figures
    assert lower.min() == 0
    assert figures["outside_bounds"] == (labels < 0).sum() > 0
    assert figures["covered"] == ((lower <= labels) & (labels <= upper)).sum()


# float32 rounds 0.3 up and 0.7 down.
@pytest.mark.parametrize(
    ("edge", "expected_row_counts"), [(0.3, [400, 1_200]), (0.7, [1_200, 400])]
)
def test_float32_value_equals_the_limit_that_it_rounds(project, edge, expected_row_counts):
    values = [0.1, 0.3, 0.5, 0.7, 0.9]
    float32_values = np.float32(values)
    for suffix, save in (("csv", pd.DataFrame.to_csv), ("parquet", pd.DataFrame.to_parquet)):
        for name, seed in (("cal", 1), ("test", 2)):
            columns = generate_stored_columns(np.random.default_rng(seed), 2_000)
            frame = pd.DataFrame(columns | {"x": np.tile(float32_values, 400)})
            save(frame, project.write_file(f"specs/{name}.{suffix}", ""), index=False)
        limits = {"where": {"x": {"min": 0.1, "max": 0.7}}, "by": {"column": "x", "edges": [edge]}}
        project.write_spec(
            guard={"box": {"x": [0.1, 0.7]}},
            calibration={"data": f"cal.{suffix}", **limits},
            splits={"test": {"data": f"test.{suffix}", "coverage": "exchangeable"}},
        )
        record = load_record(project.write_record(), MODEL_SHA256)
        row_counts = [entry["rows"] for entry in record.data["outputs"]["y"]["bins"]]
        assert row_counts == expected_row_counts
        np.testing.assert_array_equal(
            record.interval("y", 0.0, inputs={"x": float32_values})[1],
            record.interval("y", 0.0, inputs={"x": values})[1],
        )


@pytest.mark.parametrize("model", [object(), print, [3], b"m.onnx"])
def test_load_record_rejects_a_model_that_is_not_a_path_or_hash(project, model):
    project.write_valid_tables(row_count=200)
    project.write_spec()
    with raises_code("record-invalid-argument") as error:
        load_record(project.write_record(), model)
    assert repr(model) in str(error.value)
