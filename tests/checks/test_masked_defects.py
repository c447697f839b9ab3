"""Defects that an aggregate, such as a median, a total or a file list, would mask."""

import json

import numpy as np
import pytest

from support import generate_stored_columns, get_rejecting_cases, raises_code

BINNED_CALIBRATION = {"data": "cal.csv", "by": {"column": "x", "edges": [0.7]}}


def test_degraded_minority_bin_fails_width_and_regression(project, rng):
    project.write_valid_tables(20_000)
    project.write_spec(calibration=BINNED_CALIBRATION, outputs={"y": {"max_half_width": 2.5}})
    approved_path = project.write_record()
    project.write_valid_tables(20_000, seed=1)
    assert not get_rejecting_cases(project.get_cases(approved=approved_path))
    for filename in ("cal.csv", "test.csv"):
        table = generate_stored_columns(rng, 1_000)
        project.write_table(filename, table | {"y_pred": table["y_pred"] + 3 * (table["x"] >= 0.7)})
    cases = project.get_cases(approved=approved_path)
    assert get_rejecting_cases(cases) == ["width[y]", "regression[y]"]
    assert all("x >= 0.7" in cases[name].message for name in get_rejecting_cases(cases))


def test_bin_without_test_rows_gives_warning(project):
    split = {"data": "test.csv", "where": {"x": {"max": 0.6}}, "coverage": "exchangeable"}
    project.write_valid_tables()
    project.write_spec(calibration=BINNED_CALIBRATION, splits={"test": split})
    case = project.get_cases()["coverage[test-y]"]
    assert case.figures["bins"][1]["total"] == 0
    assert "x >= 0.7" in case.diagnostic.warnings[0]


def test_duplicate_file_in_glob_pattern_fails_overlap(project):
    project.write_valid_tables()
    project.write_file("specs/test-backup.csv", (project.root / "specs/test.csv").read_text())
    project.write_spec(splits={"test": {"data": "test*.csv", "coverage": [0.8, 1]}})
    case = project.get_cases()["overlap[test]"]
    assert (case.verdict, case.code) == ("fail", "overlap-duplicate-file")
    assert case.figures["copied_files"] == {"test.csv": "test-backup.csv"}
    assert "test-backup.csv" in case.message


def test_calibration_filter_on_label_raises(project):
    project.write_spec(calibration={"data": "cal.csv", "where": {"y": {"max": 3}}})
    with raises_code("spec-label-as-input") as error:
        project.get_cases()
    assert "'y'" in str(error.value)


@pytest.mark.parametrize(
    "expression",
    ["x[:, 0] < np.quantile(x[:, 0], 0.8)", "np.random.default_rng(len(x)).random(len(x)) < 0.5"],
)
def test_batch_dependent_guard_is_detected(project, expression):
    project.write_valid_tables()
    project.write_file("specs/guard.py", f"import numpy as np\ndef accepts(x): return {expression}")
    project.write_spec(inputs=["x"], guard={"python": "guard.py:accepts"})
    assert project.get_cases()["guard"].code == "guard-nondeterministic"


def test_joint_interval_keeps_zero_width_of_exact_output(project, rng):
    exact_output = dict.fromkeys(["u", "u_pred"], np.zeros(1_000))
    for filename in ("cal.csv", "test.csv"):
        project.write_table(filename, generate_stored_columns(rng, 1_000) | exact_output)
    project.write_spec(joint=True, outputs={"y": {}, "u": {"max_half_width": 1e-30}})
    assert not get_rejecting_cases(project.get_cases())


def test_bin_names_distinguish_edges_that_differ_in_fifth_digit(project, rng):
    for filename in ("cal.csv", "test.csv"):
        table = generate_stored_columns(rng, 1_000)
        project.write_table(filename, table | {"x": 1_000 + 0.4 * table["x"]})
    binning = {"column": "x", "edges": [1000.1, 1000.2, 1000.3]}
    project.write_spec(calibration={"data": "cal.csv", "by": binning})
    bins = json.loads(project.write_record().read_bytes())["outputs"]["y"]["bins"]
    bin_names = [entry["bin"] for entry in bins]
    assert bin_names[1:3] == ["1000.1 <= x < 1000.2", "1000.2 <= x < 1000.3"]
