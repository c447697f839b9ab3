"""The gate and a record derive the same bins, guard results and missing values from a column."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from pytest_conformal import certify
from support import raises_code

DAY_SECONDS, START_SECONDS = 86_400, 1_577_836_800
DATES = np.datetime64("2020-01-01", "ns") + np.arange(3) * np.timedelta64(1, "D")
CATEGORY = {"type": "category"}


def build_spec(rng, q_values, q_input=None, by=None, **keys):
    """The scale of the errors depends on the column q. `q_input` declares q as a model input."""

    def generate_table():
        x, q_indices = rng.uniform(size=900), rng.integers(len(q_values), size=900)
        y = 50 * x + 3.0**q_indices * rng.normal(size=900)
        return pd.DataFrame({"x": x, "q": q_values[q_indices], "y": y})

    return {
        "model": {"python": lambda inputs: 50 * inputs["x"], "takes": "dict"},
        "inputs": {"x": {}} if q_input is None else {"x": {}, "q": q_input},
        "outputs": ["y"],
        "calibration": {"data": generate_table()} | ({"by": by} if by else {}),
        "splits": {"test": {"data": generate_table(), "coverage": "exchangeable"}},
    } | keys


def assert_record_reproduces_gate_counts(spec):
    certificate, table = certify(spec), spec["splits"]["test"]["data"]
    lower, upper = certificate.record.interval("y", 50 * table.x, inputs=table)
    ((_, metrics),) = certificate.coverage_cases
    assert np.isfinite(lower).sum() == metrics.row_count
    assert ((lower <= table.y) & (table.y <= upper)).sum() == metrics.covered_count


@pytest.mark.parametrize("q_input", [None, {}, CATEGORY], ids=["column", "number", "category"])
@pytest.mark.parametrize(
    "q_values",
    [
        np.float32([0.1, 0.2, 0.3]),
        np.array([False, True]),
        DATES,
        pd.DatetimeIndex(DATES, tz="Europe/Paris"),
        DATES - DATES[0],
    ],
    ids=["float32", "bool", "date", "zoned", "duration"],
)
def test_every_column_dtype_selects_the_same_bin(rng, q_values, q_input):
    assert_record_reproduces_gate_counts(build_spec(rng, q_values, q_input, by="q"))


@pytest.mark.parametrize("q_values", [DATES, pd.DatetimeIndex(DATES, tz="UTC")])
def test_times_are_compared_in_seconds_with_edges_and_box_limits(rng, q_values):
    by = {"column": "q", "edges": [START_SECONDS + DAY_SECONDS / 2]}
    box = {"q": [START_SECONDS, START_SECONDS + DAY_SECONDS]}
    assert_record_reproduces_gate_counts(build_spec(rng, q_values, by=by))
    assert_record_reproduces_gate_counts(build_spec(rng, q_values, guard={"box": box}))


def test_strings_that_text_files_treat_as_missing_select_the_same_bin(rng):
    spec = build_spec(rng, np.array(["None", " L ", "NA"]), CATEGORY, by="q")
    spec["calibration"]["drop_missing"] = spec["splits"]["test"]["drop_missing"] = True
    assert_record_reproduces_gate_counts(spec)


def test_missing_category_in_a_jax_array_gives_nan(rng):
    jnp = pytest.importorskip("jax.numpy")
    record = certify(build_spec(rng, np.array([1, 2]), CATEGORY)).record
    lower, _ = record.interval("y", jnp.ones(2), inputs={"x": 0.5, "q": jnp.array([1.0, np.nan])})
    assert np.isnan(lower).tolist() == [False, True]


@pytest.mark.parametrize(
    "keys",
    [
        {"by": {"column": "q", "edges": [0.5]}},
        {"guard": {"box": {"q": [0, 1]}}},
        {"guard": {"column": "q"}, "by": "q"},
    ],
)
def test_column_cannot_have_two_types(rng, keys):
    with raises_code("spec-conflicting-keys") as error:
        certify(build_spec(rng, np.array([0, 1]), CATEGORY, **keys))
    assert error.match(r"\bq\b")


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_frames_are_accepted_and_a_misspelled_input_cannot_bypass_the_domain(rng, make_frame):
    spec = build_spec(rng, np.zeros(1), domain={"x": [0, 1]}, search={"budget": 1_000})
    record = certify(spec).record
    bounds = record.intervals(make_frame({"y": [1.0]}))["y"]
    np.testing.assert_array_equal(bounds, record.interval("y", [1.0]))
    with raises_code("serving-missing-input") as error:
        record.interval("y", [1.0], inputs=make_frame({"X": [2.0], "q": [0.0]}))
    assert error.match(r"'x'.*'X'")


@pytest.mark.parametrize("missing", [{}, {"missing": "allow"}])
def test_category_absent_from_all_tables_gives_nan(rng, missing):
    record = certify(build_spec(rng, np.array(["alu", "7"]), CATEGORY | missing)).record
    lower, _ = record.interval(
        "y", np.ones(5), inputs={"x": 0.5, "q": ["alu", 7.0, "Alu", "tin", None]}
    )
    assert np.isfinite(lower).tolist() == [True, True, False, False, bool(missing)]


@pytest.mark.parametrize("coverage", ["exchangeable", "measured"])
def test_new_category_is_served_if_a_claim_was_tested_on_new_categories(rng, coverage):
    spec = build_spec(rng, np.array(["a", "b"]), CATEGORY)
    other_split = build_spec(rng, np.array(["a", "c"]))["splits"]["test"]
    spec["splits"]["other"] = other_split | {"coverage": coverage}
    lower, _ = certify(spec).record.interval(
        "y", np.ones(3), inputs={"x": 0.5, "q": ["b", "c", "d"]}
    )
    assert np.isfinite(lower).tolist() == [True, True, coverage == "exchangeable"]


def test_rare_category_absent_from_the_sample_is_served(rng, monkeypatch):
    monkeypatch.setattr("pytest_conformal.scan.calibration._MAX_SAMPLE_SIZE", 100)
    spec = build_spec(rng, np.array(["a"]), CATEGORY)
    rare_categories = [f"rare {index}" for index in range(30)]
    spec["calibration"]["data"].loc[:29, "q"] = rare_categories
    lower, _ = certify(spec).record.interval(
        "y", np.ones(30), inputs={"x": 0.5, "q": rare_categories}
    )
    assert np.isfinite(lower).all()
