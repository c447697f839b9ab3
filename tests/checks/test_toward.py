"""`calibration.toward` and the `drift` command, on data whose true coverage is known."""

import json

import numpy as np
import pandas as pd
import pytest

from benchmarks.adaptive import build_spec, compute_true_coverage, generate_shifted_table
from pytest_conformal import certify
from pytest_conformal.cli import main
from pytest_conformal.conformal import order_statistics
from support import REPOSITORY, generate_stored_columns


def build_toward_spec(shift, **spec_keys):
    rng = np.random.default_rng(0)
    calibration, test = (
        generate_shifted_table(rng, 2_000),
        generate_shifted_table(rng, 1_000, shift),
    )
    target = generate_shifted_table(rng, 1_000, shift).drop(columns="y")
    return build_spec(calibration, test, toward=target) | spec_keys


def get_case(certificate, check_name):
    return next(case for case in certificate.cases if case.check == check_name)


def test_weighting_restores_coverage_and_is_recorded():
    spec = build_toward_spec(1)
    certificate = certify(spec)
    assert certificate.verdict == "certified"
    assert compute_true_coverage(certificate, 1) == pytest.approx(0.9, abs=0.03)
    assert certificate.record.data["calibration"]["guarantee"] == "estimated weights"
    assert certificate.record.data["calibration"]["toward"]["rows"] == 1_000
    del spec["calibration"]["toward"]
    assert get_case(certify(spec), "coverage").verdict == "fail"


def test_sampled_errors_follow_target_distribution():
    record = certify(build_toward_spec(1)).record
    draws = record.sample({"y": np.zeros(1)}, 5_000, seed=0)["y"]
    assert np.mean(abs(draws) <= record.interval("y", 0.0)[1]) == pytest.approx(0.9, abs=0.02)


def test_target_table_needs_no_labels_or_stored_predictions():
    spec, thresholds = build_toward_spec(1), []
    inputs = spec["calibration"]["toward"]["data"].drop(columns="y_pred")
    for target in (inputs, inputs.assign(y="not a number")):
        spec["calibration"]["toward"]["data"] = target
        thresholds.append(certify(spec).record_data.outputs["y"].threshold)
    assert thresholds[0] == thresholds[1]


def test_weights_stay_aligned_when_rows_without_labels_are_dropped():
    spec = build_toward_spec(1)
    table = spec["calibration"]["data"]
    incomplete_table = pd.concat([table[:100].assign(y=np.nan), table])
    calibration = spec["calibration"] | {"data": incomplete_table, "drop_missing": True}
    assert certify(spec | {"calibration": calibration}).metrics == certify(spec).metrics


def test_undercovered_split_is_rejected_despite_weighting():
    spec = build_toward_spec(1)
    test = spec["splits"]["test"]["data"]
    test["y"] += 0.6 * (test.y - test.y_pred)
    certificate = certify(spec)
    assert (get_case(certificate, "toward").verdict, certificate.verdict) == ("pass", "rejected")


@pytest.mark.parametrize(
    "scenario", ["all out of support", "20% out of support", "too few rows", "outlier groups"]
)
def test_insufficient_support_overlap_is_inconclusive(scenario):
    spec = build_toward_spec(0)  # the split passes, so only the target table decides the verdict
    target = spec["calibration"]["toward"]["data"]
    if scenario == "too few rows":
        target = target[:10]
    elif scenario == "outlier groups":
        target["run"] = np.arange(1_000) // 40
        target.loc[target.run < 3, ["a", "b", "c"]] += 30 * np.repeat(np.eye(3), 40, axis=0)
    else:
        target.loc[: 1_000 if scenario == "all out of support" else 200, "b"] += 8
    spec["calibration"]["toward"]["data"] = target
    certificate = certify(spec)
    case = get_case(certificate, "toward")
    assert certificate.verdict == "rejected"
    assert (case.verdict, case.code) == ("inconclusive", "toward-insufficient-support")
    assert case.figures["rows_to_label"] % 10 == 0
    assert str(case.figures["rows_to_label"]) in case.diagnostic.hint


@pytest.mark.parametrize("offset", [-1, 1])
def test_off_by_one_weighted_rank_fails_exact_rank(monkeypatch, offset):
    compute_rank = order_statistics.compute_weighted_rank
    monkeypatch.setattr(
        order_statistics, "compute_weighted_rank", lambda *args: compute_rank(*args) + offset
    )
    case = get_case(certify(build_toward_spec(1)), "exact_rank")
    assert (case.verdict, case.code) == ("fail", "exact-rank-mismatch")


@pytest.mark.parametrize(
    "output", [{"score": "learned"}, {"by": {"prediction": [0]}}, {}, {"cover": "whole"}], ids=str
)
def test_toward_combines_with_output_options(output):
    spec = build_toward_spec(0.7, outputs={"y": output})
    if not output or "cover" in output:  # these cases use an array output of 6 cells
        for table in (spec["calibration"], spec["splits"]["test"]):
            columns = {name: values.to_numpy() for name, values in table["data"].items()}
            scale = np.exp(columns["a"] / 2)[:, None]
            columns["y_pred"] = columns["y_pred"][:, None] * np.ones(6)
            noise = np.random.default_rng(len(scale)).normal(size=(len(scale), 6))
            table["data"] = columns | {"y": columns["y_pred"] + scale * noise}
        del spec["calibration"]["toward"]["data"]["y_pred"]
    certificate = certify(spec)
    assert certificate.verdict == "certified"
    assert get_case(certificate, "coverage").figures["coverage"] == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize("plasma", ["iter", "mast-u"])
def test_transport_reference_specs_cover_active_learning_split(plasma):
    certificate = certify(REPOSITORY / "specs" / f"transport-{plasma}-active.yaml")
    cases = [
        case for case in certificate.cases if (case.check, case.split) == ("coverage", "v2-active")
    ]
    assert certificate.verdict == "certified"
    assert [case.figures["coverage"] >= 0.87 for case in cases] == [True] * 3


@pytest.fixture
def run_drift(project, capsys):
    """A function that runs `drift` on a table and returns (exit_code, stdout, stderr)."""

    def run_command(table, *options, spec_path=None):
        spec_path = spec_path or project.write_spec(inputs=["a", "b", "c"])
        table_path = project.write_table("inputs.csv", table)
        exit_code = main(["drift", str(spec_path), str(table_path), *options])
        return exit_code, *capsys.readouterr()

    project.write_table("cal.csv", generate_shifted_table(np.random.default_rng(0), 3_000))
    project.write_file("specs/test.csv", "never read")
    return run_command


@pytest.mark.parametrize(
    ("shift", "expected_exit_code", "coverage"),
    [(0, 0, 0.9), (-1, 0, 0.97), (1.2, 1, 0.72), (8, 1, None)],
)
def test_drift_estimates_coverage_without_labels(run_drift, shift, expected_exit_code, coverage):
    table = generate_shifted_table(np.random.default_rng(1), 1_000, shift).drop(columns="y")
    exit_code, stdout, _ = run_drift(table, "--json")
    result = json.loads(stdout)
    assert exit_code == expected_exit_code
    assert result["coverage"] == {"y": coverage and pytest.approx(coverage, abs=0.04)}
    assert result["moved"] == ["a"] * bool(shift)


def test_drift_reports_shifted_input_and_hint(run_drift):
    table = generate_shifted_table(np.random.default_rng(1), 1_000, 1.2)
    _, stdout, stderr = run_drift(table)
    (input_line,) = (line for line in stdout.splitlines() if line.startswith("  a: "))
    assert f"{table.a.quantile(0.25):.3g} to {table.a.quantile(0.75):.3g}" in input_line
    assert " y " in stderr
    assert "`toward`" in stderr


def test_drift_reports_missing_column(run_drift):
    exit_code, _, stderr = run_drift(pd.DataFrame({"a": [1.0], "b": [1.0]}))
    assert exit_code == 1
    assert "'c'" in stderr


def test_drift_gives_no_estimate_for_unseen_category(project, run_drift):
    rng = np.random.default_rng(0)
    calibration = generate_stored_columns(rng, 900) | {"mode": ["L", "H", "I"] * 300}
    project.write_table("cal.csv", calibration)
    spec_path = project.write_spec(inputs={"x": {}, "mode": {"type": "category"}})
    table = generate_stored_columns(rng, 300) | {"mode": ["L", "H", "QH"] * 100}
    exit_code, stdout, stderr = run_drift(table, spec_path=spec_path)
    assert exit_code == 1
    assert "Label about" in stderr
    (input_line,) = (line for line in stdout.splitlines() if line.startswith("  mode: "))
    assert "categor" in input_line
    result = json.loads(run_drift(table, "--json", spec_path=spec_path)[1])
    assert (result["coverage"], result["moved"]) == ({"y": None}, ["mode"])


def test_drift_accepts_new_groups_from_calibration_distribution():
    spec_path, table_path = REPOSITORY / "specs/ec.yaml", REPOSITORY / "fixtures/ec/test.csv"
    assert main(["drift", str(spec_path), str(table_path)]) == 0


def generate_gridded_table(rng, grid, row_count=1_000):
    return pd.DataFrame(generate_stored_columns(rng, row_count)).assign(
        radius=rng.choice(grid, row_count)
    )


GRID = np.linspace(0.3, 0.8, 12)


@pytest.mark.parametrize(
    ("calibration_grid", "target_grid", "expected_inputs"),
    [
        (GRID, GRID + 1e-6, []),
        (GRID, GRID.astype(np.float32).astype(float), []),
        (np.tile(GRID, 100) + np.linspace(1e-7, 1e-6, 1_200), GRID, []),
        ([0.3], [0.3 + 1e-6], []),
        ([0.3], [0.31], ["radius"]),
        (np.linspace(0, 1, 41), np.linspace(0, 1, 41) + 0.0125, ["radius"]),
    ],
)
def test_drift_ignores_rounding_of_grid_but_reports_new_grid_points(
    project, run_drift, rng, calibration_grid, target_grid, expected_inputs
):
    project.write_table("cal.csv", generate_gridded_table(rng, calibration_grid))
    spec_path = project.write_spec(inputs=["x", "radius"])
    target = generate_gridded_table(rng, target_grid)
    exit_code, stdout, _ = run_drift(target, "--json", spec_path=spec_path)
    assert (exit_code, json.loads(stdout)["moved"]) == (len(expected_inputs), expected_inputs)


def test_drift_names_out_of_range_input_of_few_groups(project, run_drift, rng):
    project.write_table("cal.csv", generate_stored_columns(rng, 1_000))
    target = generate_stored_columns(rng, 300, group_count=2)
    target["x"] += 0.9
    spec_path = project.write_spec(inputs=["x"])
    result = json.loads(run_drift(target, "--json", spec_path=spec_path)[1])
    assert result["unreached"] > 0.8
    assert result["moved"] == ["x"]
