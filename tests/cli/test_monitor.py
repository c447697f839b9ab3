import json
from pathlib import Path

import numpy as np
import pytest

from pytest_conformal import load_record
from support import MODEL_SHA256, generate_stored_columns


@pytest.fixture
def approve_spec(project, invoke_cli):
    def certify_and_approve(**keys):
        project.write_spec(**keys)
        assert project.certify(reports="reports").verdict == "certified"
        assert invoke_cli("approve").exit_status == 0

    return certify_and_approve


@pytest.fixture
def run_monitor(project, invoke_cli):
    def monitor_columns(columns):
        result = invoke_cli(
            "monitor", "specs/m.yaml", project.write_table("new.csv", columns), "--json"
        )
        summary = json.loads(result.stdout)
        assert (result.exit_status, result.error_code) == (
            (1, "monitor-alarm") if summary["alarm"] else (0, None)
        )
        return summary

    return monitor_columns


def scale_errors(columns, name, start, factor):
    errors = columns[name] - columns[f"{name}_pred"]
    columns[name][start:] += (factor - 1) * errors[start:]
    return columns


def test_late_change_is_found_at_the_same_row_on_every_run(
    project, approve_spec, run_monitor, invoke_cli, rng
):
    project.write_valid_tables(outputs="yz")
    approve_spec(outputs=["y", "z"])
    columns = scale_errors(generate_stored_columns(rng, 5_500, "yz"), "z", 5_000, 2)
    summary = run_monitor(columns)
    alarm_row = summary["first_alarm_row"]
    assert 5_000 < alarm_row < 5_300
    assert [entry["alarm"] for entry in summary["outputs"].values()] == [False, True]
    assert Path("reports/monitor/m.html").read_text().count("<svg") == 4
    for row_count, expected in ((alarm_row - 1, None), (alarm_row, alarm_row)):
        prefix = {name: values[:row_count] for name, values in columns.items()}
        assert run_monitor(prefix)["first_alarm_row"] == expected

    for index, rows in enumerate((slice(3_000), slice(3_000, None))):
        project.write_table(f"week{index}.csv", {name: columns[name][rows] for name in columns})
    result = invoke_cli("monitor", "specs/m.yaml", "specs/week*.csv")
    assert f"{alarm_row:,}" in result.stdout


@pytest.mark.parametrize(
    "keys",
    [
        {"joint": True},
        {"outputs": {"y": {"score": "learned"}, "z": {"by": {"prediction": [0]}}}},
        {"calibration": {"data": "cal.csv", "by": {"column": "x", "edges": [0.5]}}},
        {"guard": {"box": {"x": [0, 0.8]}}},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_coverage_is_that_of_the_served_intervals(project, approve_spec, run_monitor, rng, keys):
    project.write_valid_tables(outputs="yz")
    approve_spec(**{"inputs": ["x"], "outputs": ["y", "z"]} | keys)
    Path("specs/cal.csv").unlink()  # only the record is used
    columns = generate_stored_columns(rng, 500, "yz")
    intervals = load_record("reports/approved/m.json", MODEL_SHA256).intervals(
        {name: columns[f"{name}_pred"] for name in "yz"}, inputs={"x": columns["x"]}
    )
    # NaN marks a row without an interval.
    covered = {
        name: 0 * lower + ((lower <= columns[name]) & (columns[name] <= upper))
        for name, (lower, upper) in intervals.items()
    }
    expected = {"joint": covered["y"] * covered["z"]} if "joint" in keys else covered
    outputs = run_monitor(columns)["outputs"]
    assert outputs.keys() == expected.keys()
    for name, values in expected.items():
        assert outputs[name]["coverage"] == pytest.approx(np.nanmean(values))
        assert outputs[name]["rows"] == np.isfinite(values).sum()


def test_a_group_is_one_observation(project, approve_spec, run_monitor, rng):
    project.write_valid_tables(group_count=200, correlation=0.3)
    approve_spec(
        calibration={"data": "cal.csv", "group": "run"},
        splits={"test": {"data": "test.csv", "group": "run", "coverage": "exchangeable"}},
    )
    columns = generate_stored_columns(rng, 20_000, group_count=200, correlation=0.3)
    columns["y"][:100] += 50
    assert not run_monitor(columns)["alarm"]
    alarm_row = run_monitor(scale_errors(columns, "y", 10_000, 2))["first_alarm_row"]
    assert 10_000 < alarm_row < 15_000
    assert alarm_row % 100 == 0


def test_monitor_requires_the_approved_spec_and_model(project, approve_spec, invoke_cli):
    arguments = "monitor", "specs/m.yaml", "specs/test.csv"
    project.write_valid_tables()
    project.write_spec()
    assert invoke_cli(*arguments).error_code == "monitor-not-approved"
    approve_spec()
    assert invoke_cli(*arguments).exit_status == 0
    assert invoke_cli(*arguments[:2], "absent.csv").error_code == "file-not-found"
    for keys in ({"model": {"sha256": "cd" * 32}}, {"confidence": 0.8}, {"inputs": ["x"]}):
        project.write_spec(**keys)
        assert invoke_cli(*arguments).error_code == "monitor-spec-changed"
