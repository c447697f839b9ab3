"""Guards, filters and groups select rows, and every selected row is counted."""

import hashlib
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from blake3 import blake3

from pytest_conformal.io.tables import cache
from support import generate_stored_columns, get_rejecting_cases


def compute_errors(columns):
    return np.abs(columns["y"] - columns["y_pred"])


def compute_threshold(scores):
    return np.sort(scores)[-(-(len(scores) + 1) * 9 // 10) - 1]


@pytest.mark.parametrize(
    "guard", [{"box": {"x": [None, 0.6]}}, {"column": "is_valid"}, {"python": "guard.py:accepts"}]
)
def test_guard_filters_calibration_and_test_rows(project, rng, guard):
    accepted_errors = []
    for name in ("cal.csv", "test.csv"):
        columns = generate_stored_columns(rng, 1_000)
        columns["is_valid"] = columns["x"] <= 0.6
        accepted_errors.append(compute_errors(columns)[columns["is_valid"]])
        columns["y"][~columns["is_valid"]] = np.nan  # the simulator failed on these rows
        project.write_table(name, columns)
    project.write_file("specs/guard.py", "def accepts(x): return x[:, 0] <= 0.6")
    project.write_spec(inputs=["x"], guard=guard)
    record = json.loads(project.write_record().read_bytes())
    figures = project.get_cases()["coverage[test-y]"].figures
    assert record["verdict"] == "certified"
    assert record["outputs"]["y"]["threshold"] == compute_threshold(accepted_errors[0])
    assert record["guard"]["verified"] == ("column" not in guard)
    assert (figures["covered"], figures["total"]) == (
        (accepted_errors[1] <= compute_threshold(accepted_errors[0])).sum(),
        len(accepted_errors[1]),
    )


@pytest.mark.parametrize(
    ("group_ids", "where", "row_count"),
    [
        (["007", "7", "8"], ["007"], 100),
        (["7.0", "8.0", "9.0"], [7, 8], 200),
        (["1", "2", "3"], {"min": 2}, 200),
        (["L", "H", "h"], "H", 100),
    ],
)
def test_where_filter_selects_rows(project, rng, group_ids, where, row_count):
    project.write_valid_tables()
    project.write_table(
        "cal.csv", generate_stored_columns(rng, 300) | {"run": np.repeat(group_ids, 100)}
    )
    project.write_spec(calibration={"data": "cal.csv", "where": {"run": where}, "group": "none"})
    assert project.get_cases()["exact_rank[y]"].figures["rows"] == row_count


def test_missing_labels_are_dropped_on_request_and_counted(project, rng):
    project.write_valid_tables()
    columns = generate_stored_columns(rng, 500)
    columns["y"][:7] = np.nan
    project.write_table("cal.csv", columns)
    project.write_spec(calibration={"data": "cal.csv", "drop_missing": True})
    calibration = json.loads(project.write_record().read_bytes())["calibration"]
    assert (calibration["rows"], calibration["dropped"]) == (493, 7)

    columns["y_pred"][9] = np.nan
    project.write_table("cal.csv", columns)
    assert project.get_cases()["exact_rank[y]"].verdict == "error"


@pytest.mark.parametrize("group", [{"each": "file"}, {"column": "run", "scope": "table"}])
def test_each_file_of_a_pattern_can_be_a_group(project, rng, group):
    for directory in ("cal", "test"):
        for index in range(40):
            project.write_table(
                f"{directory}/{index}.csv", generate_stored_columns(rng, 50, group_count=1)
            )
    project.write_spec(
        calibration={"data": "cal/*.csv", "group": group},
        splits={"test": {"data": "test/*.csv", "group": group, "coverage": "exchangeable"}},
    )
    cases = project.get_cases()
    assert not get_rejecting_cases(cases)
    assert cases["coverage[test-y]"].figures["runs"] == 40


@pytest.mark.parametrize("order", ["random", "ascending", "descending"])
def test_split_with_many_batches_is_counted_exactly(project, rng, order):
    calibration, test = generate_stored_columns(rng, 70_000), generate_stored_columns(rng, 300_000)
    if order != "random":
        indices = np.argsort(compute_errors(test) * (1 if order == "ascending" else -1))
        test = {name: values[indices] for name, values in test.items()}
    project.write_table("cal.csv", calibration)
    pyarrow.parquet.write_table(pa.table(test), project.root / "specs/test.parquet")
    project.write_spec(splits={"test": {"data": "test.parquet", "coverage": "exchangeable"}})
    figures = project.get_cases()["coverage[test-y]"].figures
    assert (
        figures["covered"]
        == (compute_errors(test) <= compute_threshold(compute_errors(calibration))).sum()
    )
    assert figures["needed_half_width"] == pytest.approx(
        compute_threshold(compute_errors(test)), rel=0.01
    )
    assert figures["sampled_rows"] <= 50_000


def test_each_table_is_read_and_predicted_once(project, rng, monkeypatch):
    for name in ("cal.csv", "test.csv"):
        x = rng.uniform(size=1_000)
        y, z = [x, -x] + 0.01 * rng.normal(size=(2, 1_000))
        project.write_table(name, {"x": x, "y": y, "z": z})
    log = project.root / "calls"
    project.write_file(
        "specs/m.py",
        "def f(x):\n"
        f"    with open({str(log)!r}, 'a') as log: print(len(x), file=log)\n"
        "    return x * [1, -1]\n",
    )
    split = {"data": "test.csv", "coverage": "exchangeable", "slices": {"by": "x", "min": 0.7}}
    project.write_spec(
        model={"python": "m.py:f"}, inputs=["x"], outputs=["y", "z"], splits={"t": split}
    )
    opened, original = [], cache.open_table
    monkeypatch.setattr(cache, "open_table", lambda p, c: opened.append(p.name) or original(p, c))
    project.write_record()
    assert opened == ["cal.csv", "cal.csv", "test.csv"]  # the first read infers array shapes
    # The additional rows are the determinism check.
    assert 2_000 <= sum(map(int, log.read_text().split())) < 2_050


def test_record_contains_hash_of_every_file(project):
    project.write_valid_tables()
    guard = project.write_file("specs/guard.py", "def accepts(x): return x[:, 0] < 2")
    spec = project.write_spec(inputs=["x"], guard={"python": "guard.py:accepts"})
    record = json.loads(project.write_record().read_bytes())

    def compute_sha256(path):
        return hashlib.sha256(path.read_bytes()).hexdigest()

    assert record["spec_sha256"] == compute_sha256(spec)
    assert record["guard"]["sha256"] == compute_sha256(guard)
    for name in ("cal.csv", "test.csv"):
        assert (
            record["files"][name]
            == f"blake3:{blake3(spec.with_name(name).read_bytes()).hexdigest()}"
        )


@pytest.mark.parametrize("float32_file", ["train.parquet", "test.parquet"])
def test_overlap_detects_float32_copies_of_a_single_input(project, rng, float32_file):
    project.write_valid_tables(seed=1)
    test, training = generate_stored_columns(rng, 1_000), generate_stored_columns(rng, 1_000)
    training["x"][:100] = test["x"][:100]
    for name, columns in (("train.parquet", training), ("test.parquet", test)):
        columns["x"] = columns["x"].astype(np.float32 if name == float32_file else float)
        pyarrow.parquet.write_table(pa.table(columns), project.root / "specs" / name)
    splits = {"test": {"data": "test.parquet", "coverage": "exchangeable"}}
    project.write_spec(inputs=["x"], training={"data": "train.parquet"}, splits=splits)
    assert project.get_cases()["overlap[test]"].figures["shared_rows"] == 100
