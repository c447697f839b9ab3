from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from scipy.stats import binom, kstest

from pytest_conformal import certify
from pytest_conformal.io.tables import batch
from pytest_conformal.stats.coverage_counts import CoverageCounts
from support import REPOSITORY, generate_stored_columns

GROUPED_KEYS = {
    "calibration": {"data": "cal.csv", "group": "run"},
    "splits": {"test": {"data": "test.csv", "group": "run", "coverage": "exchangeable"}},
}


@pytest.fixture
def rng():
    """With the seed of `write_valid_tables`, new inputs would repeat the labelled ones."""
    return np.random.default_rng(1)


@pytest.fixture
def run_select(invoke_cli):
    def select_rows(states_path, *options):
        result = invoke_cli("select", "specs/m.yaml", states_path, "--output", "out.csv", *options)
        assert result.exit_status == 0, result.stderr
        return pd.read_csv("out.csv")

    return select_rows


def test_sample_is_uniform_repeatable_accepted_and_unlabelled(project, run_select, rng):
    project.write_valid_tables(row_count=300)
    project.write_spec(inputs=["x"], guard={"box": {"x": [0, 0.5]}})
    labelled = [pd.read_csv(f"specs/{name}.csv")["x"] for name in ("cal", "test")]
    unlabelled = np.sort(rng.uniform(size=3_000))
    path = project.write_table("states.csv", {"x": np.concatenate([*labelled, unlabelled])})
    selected = run_select(path, "--count", 400)["x"]
    assert selected.nunique() == 400
    assert set(selected) <= set(unlabelled[unlabelled <= 0.5])
    assert kstest(2 * selected, "uniform").pvalue > 0.01
    assert run_select(path, "--count", 100)["x"].tolist() == selected[:100].tolist()
    assert len(run_select(path, "--count", 10_000)) == np.sum(unlabelled <= 0.5)


def test_sample_is_spread_over_the_groups_that_a_split_may_have(project, run_select, rng):
    project.write_valid_tables(row_count=30, group_count=10)  # runs 0 to 9, and 1000 to 1009
    project.write_spec(inputs=["x"], **GROUPED_KEYS)
    sizes = {0: 50, 1_000: 50, 20: 1} | dict.fromkeys(range(30, 40), 10) | {40: 1_000}
    runs = np.repeat(list(sizes), list(sizes.values()))
    path = project.write_table("states.csv", {"x": rng.uniform(size=len(runs)), "run": runs})
    assert run_select(path, "--count", 12)["run"].nunique() == 12
    counts = run_select(path, "--count", 46)["run"].value_counts().to_dict()
    assert counts == {1_000: 1, 20: 1} | dict.fromkeys(range(30, 41), 4)


def test_declared_group_column_precedes_another_with_a_group_name(project, run_select, rng):
    project.write_valid_tables(row_count=30, group_count=10)
    project.write_spec(inputs=["x"], **GROUPED_KEYS)
    columns = {"x": rng.uniform(size=200), "shot": np.zeros(200), "run": 20 + np.arange(200) // 10}
    path = project.write_table("states.csv", columns)
    assert run_select(path, "--count", 20)["run"].nunique() == 20


def test_every_column_is_copied_with_its_type(project, invoke_cli, run_select, rng):
    project.write_spec(inputs=["x"])
    columns = {
        "x": rng.uniform(size=50),
        "serial": 2**60 + np.arange(50),
        "day": [date(2026, 1, 1) + timedelta(days) for days in range(50)],
        "note": ["NA", None, " a,b ", "007", ""] * 10,
        "profile": rng.normal(size=(50, 3)).tolist(),
    }
    pq.write_table(table := pa.table(columns), "states.parquet")
    arguments = "select", "specs/m.yaml", "states.parquet", "--count", 50, "--output"
    assert invoke_cli(*arguments, "out.parquet").exit_status == 0
    assert pq.read_table("out.parquet").sort_by("serial").to_pylist() == table.to_pylist()
    assert invoke_cli(*arguments, "out.csv").error_code == "select-unsupported-output"
    assert invoke_cli(*arguments, "out.xlsx").error_code == "select-unsupported-output"
    assert invoke_cli(*arguments, "states.parquet").error_code == "select-overwrites-table"
    run_select(project.write_file("states.csv", "x,note\n0.5,007\n"), "--count", 1)
    assert pd.read_csv("out.csv", dtype=str).to_numpy().tolist() == [["0.5", "007"]]


def test_only_selected_values_are_converted(project, run_select, rng, monkeypatch):
    project.write_valid_tables(row_count=300)
    project.write_spec(inputs=["x"])
    states = pd.DataFrame(rng.uniform(size=(5_000, 2)), columns=["x", "other"])
    states.to_parquet(path := project.root / "states.parquet")
    counts, format_categories = [], batch.format_distinct_categories

    def count_categories(values):
        counts.append(len(values))
        return format_categories(values)

    monkeypatch.setattr(batch, "format_distinct_categories", count_categories)
    selected = run_select(path, "--count", 10)
    assert counts == [10, 10]
    assert len(selected.round(12).merge(states.round(12))) == 10


def test_default_count_is_what_the_spec_needs(project, invoke_cli, run_select, rng):
    project.write_valid_tables(row_count=12)
    project.write_spec(inputs=["x"])
    path = project.write_table("states.csv", {"x": rng.uniform(size=3_000)})
    (metrics,) = (metrics for _, metrics in project.certify().coverage_cases)
    assert len(run_select(path)) == metrics.new_label_count

    project.write_valid_tables(row_count=1_000)
    arguments = "select", "specs/m.yaml", path, "--output", "out.csv"
    assert invoke_cli(*arguments).error_code == "select-count-required"
    Path("specs/test.csv").unlink()
    count = len(run_select(path))
    assert f"{count} rows to test" in invoke_cli("plan", "--calibration-rows", 1_000).stdout
    project.write_table("cal.csv", columns := generate_stored_columns(rng, 50))
    project.write_table("states.csv", {"x": columns["x"]})
    assert invoke_cli(*arguments).error_code == "select-no-candidates"


@pytest.mark.parametrize(
    ("confidence", "is_sequential"), [([0.9, 0.95], False), ([0.9, 0.68], False), (0.9, True)]
)
def test_default_count_has_power_for_extra_levels_and_sequential(
    project, run_select, rng, confidence, is_sequential
):
    project.write_valid_tables(row_count=1_000)
    split = {"data": "new.csv", "coverage": "exchangeable", "sequential": is_sequential}
    project.write_spec(inputs=["x"], confidence=confidence, splits={"test": split})
    row_count = len(run_select(project.write_table("states.csv", {"x": rng.uniform(size=3_000)})))
    for level in np.atleast_1d(confidence):
        covered_count = int(binom.ppf(0.1, row_count, level))
        counts = CoverageCounts(covered_count, row_count, is_sequential=is_sequential)
        assert counts.lower_bound >= level - min(0.1, 1 - level)


@pytest.mark.parametrize("splits", ["none", {"test": {"data": "test.csv", "coverage": [0.5, 1]}}])
def test_all_confidence_levels_share_one_label_plan(project, run_select, rng, splits):
    keys = {"confidence": [0.9, 0.94, 0.95], "training": "none", "splits": splits}
    project.write_valid_tables(row_count=20)
    project.write_spec(inputs=["x"], **keys)
    cases = [case for case in project.certify().cases if case.verdict == "inconclusive"]
    assert len(cases) > 1
    (label_count,) = {case.figures["labels_needed"] for case in cases}
    path = project.write_table("states.csv", {"x": rng.uniform(size=3_000)})
    assert len(run_select(path)) == label_count
    if splits == "none":
        project.write_valid_tables(row_count=20 + label_count)
        assert project.certify().verdict == "certified"


def test_candidates_may_have_stored_array_predictions(project, invoke_cli, rng):
    project.write_spec(inputs=["x"])
    columns = {"x": rng.uniform(size=50), "y_pred": rng.normal(size=(50, 3)).tolist()}
    pq.write_table(pa.table(columns), "states.parquet")
    arguments = "select", "specs/m.yaml", "states.parquet", "--count", 5, "--output", "out.parquet"
    assert invoke_cli(*arguments).exit_status == 0
    assert np.shape(pq.read_table("out.parquet")["y_pred"].to_pylist()) == (5, 3)


def test_ec_is_certified_on_two_selected_labels_per_run(project, run_select):
    pytest.importorskip("onnxruntime")
    Path("fixtures").symlink_to(REPOSITORY / "fixtures")
    keys = yaml.safe_load((REPOSITORY / "specs/ec.yaml").read_bytes())
    keys = {key: keys[key] for key in keys.keys() - {"robustness", "prove", "closed_loop"}}
    keys["splits"]["test"]["data"] = "test.csv"
    spec_path = project.write_spec(**keys)
    pool = pd.read_csv("fixtures/ec/test.csv")
    pool.drop(columns=list(keys["outputs"])).to_csv("states.csv", index_label="position")
    selected = run_select("states.csv", "--count", 414)
    assert selected["run"].nunique() == 207
    pool.loc[selected["position"]].to_csv("specs/test.csv", index=False)
    certificate = certify(spec_path)
    assert certificate.verdict == "certified"
    assert certificate.shown >= 0.8


def test_single_table_can_be_selected_approved_and_monitored(project, invoke_cli, run_select, rng):
    project.write_spec(inputs=["x"], splits="none", training="none", guard={"box": {"x": [0, 0.9]}})
    pool_path = project.write_table("pool.csv", generate_stored_columns(rng, 500))
    selected = run_select(pool_path)
    assert len(selected) == 14  # the smallest n with 0.8**n <= 0.05
    selected.to_csv("specs/cal.csv", index=False)
    assert project.certify(reports="reports").verdict == "certified"
    assert invoke_cli("approve").exit_status == 0
    assert invoke_cli("monitor", "specs/m.yaml", pool_path).exit_status == 0
