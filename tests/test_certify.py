"""`certify()`, as a notebook or a training script calls it."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

from pytest_conformal import certify, load_record
from support import generate_stored_columns, raises_code


def make_frame(rng, row_count=500):
    a, b = rng.normal(size=(2, row_count))
    return pd.DataFrame({"b": b, "y": 3 * a - b + 0.1 * rng.normal(size=row_count), "a": a})


def make_spec(rng, model):
    return {
        "model": model,
        "inputs": ["a", "b"],
        "outputs": ["y"],
        "calibration": {"data": make_frame(rng)},
        "splits": {"test": {"data": dict(make_frame(rng)), "coverage": "exchangeable"}},
    }


@pytest.mark.parametrize("form", ["estimator", "function"])
def test_objects_in_memory_are_certified_and_served(rng, form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    training = make_frame(rng)
    fitted = LinearRegression().fit(training[["a", "b"]], training["y"])
    spec = make_spec(
        rng, fitted if form == "estimator" else lambda x: x @ fitted.coef_ + fitted.intercept_
    )
    certificate = certify(spec)
    rows = spec["calibration"]["data"]
    half_width = np.sort(np.abs(rows["y"] - fitted.predict(rows[["a", "b"]])))[450]
    assert certificate.verdict == "certified"
    assert certificate.metrics["y/half_width"] == pytest.approx(half_width)
    assert (
        certificate.metrics["shown"]
        == certificate.shown
        == certificate.metrics["test/y/lower_bound"]
    )
    assert {type(value) for value in certificate.metrics.values()} == {float}
    np.testing.assert_allclose(
        certificate.record.interval("y", 1.0), [1 - half_width, 1 + half_width]
    )
    assert not list(tmp_path.iterdir())


def test_load_record_rejects_record_made_in_memory(rng, tmp_path):
    certificate = certify(make_spec(rng, lambda x: x @ [3, -1]), reports=tmp_path)
    entry = json.loads((tmp_path / "results.json").read_bytes())["specs"]["model"]
    assert (entry["verdict"], entry["shown"]) == ("certified", certificate.shown)
    assert "certified" in (tmp_path / "report.html").read_text("utf-8")
    with raises_code("record-in-memory"):
        load_record(tmp_path / entry["record"], certificate.model_sha256)


def test_rejected_certificate_has_no_record(rng):
    certificate = certify(make_spec(rng, lambda x: x @ [-1, 3]))
    assert certificate.verdict == "rejected"
    with raises_code("record-not-certified"):
        certificate.record.interval("y", 1.0)


def test_misspelled_key_raises(rng):
    with raises_code("spec-unknown-key") as raised:
        certify(make_spec(rng, sum) | {"confidense": 0.8})
    assert "'confidence'" in str(raised.value)


@pytest.mark.parametrize("fault", [{"calibration": {"data": "gone.csv"}}, {"inputs": ["nothing"]}])
def test_one_fault_is_one_case(project, fault):
    project.write_valid_tables(outputs="yz")
    project.write_spec(outputs=["y", "z"], **fault)
    certificate = project.certify()
    assert [case.verdict for case in certificate.cases] == ["error"]
    assert len(certificate.blocked_ids) > 5


@pytest.mark.parametrize("extra_keys", [{"joint": True}, {}])
def test_row_order_changes_no_interval(rng, extra_keys):
    rows, test = (pd.DataFrame(generate_stored_columns(rng, 2_000, "yz")) for _ in "ab")
    spec = {"model": {"sha256": "ab" * 32}, "outputs": ["y", "z"], **extra_keys}
    spec["splits"] = {"test": {"data": test, "coverage": "exchangeable"}}
    first, second = (
        certify(spec | {"calibration": {"data": table}}).record.data
        for table in (rows, rows.sample(frac=1, random_state=0))
    )
    assert [output["threshold"] for output in first["outputs"].values()] == [
        output["threshold"] for output in second["outputs"].values()
    ]
    assert first["errors"] == second["errors"]


def test_interval_score_matches_winkler_formula(project, rng):
    project.write_valid_tables()
    project.write_table("test.csv", rows := generate_stored_columns(rng, 700))
    project.write_spec()
    certificate = project.certify()
    lower, upper = certificate.record.interval("y", rows["y_pred"])
    misses = np.maximum(lower - rows["y"], 0) + np.maximum(rows["y"] - upper, 0)
    assert certificate.metrics["test/y/interval_score"] == pytest.approx(
        np.mean(upper - lower + 20 * misses)
    )
    assert certificate.metrics["test/y/mean_half_width"] == pytest.approx(
        np.mean(upper - lower) / 2
    )


def test_certify_runs_without_pytest(project):
    """The import is blocked because SciPy imports numpy.testing, which loads pytest if it can."""
    project.write_valid_tables(row_count=200)
    script = (
        "import sys; sys.modules.update(pytest=None, _pytest=None);"
        "import pytest_conformal; print(pytest_conformal.certify(sys.argv[1]).verdict)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script, project.write_spec()], text=True
    )
    assert output == "certified\n"


@pytest.mark.parametrize(("scale", "offset"), [(1e200, 0), (1e-200, 0), (1, 1e12)])
def test_float32_collisions_are_not_duplicates(rng, scale, offset):
    def make_table():
        return {
            "data": {
                name: values * scale + offset
                for name, values in generate_stored_columns(rng, 600).items()
            }
        }

    splits = {"test": make_table() | {"coverage": "exchangeable"}}
    spec = {
        "model": {"sha256": "ab" * 32},
        "outputs": ["y"],
        "calibration": make_table(),
        "splits": splits,
    }
    assert certify(spec).verdict == "certified"


def test_data_frame_is_shorthand_for_table_section(rng):
    spec, target_inputs = make_spec(rng, lambda x: x @ [3, -1]), make_frame(rng)[["a", "b"]]
    rows = spec["calibration"]["data"]
    assert certify(spec | {"calibration": rows}).metrics == certify(spec).metrics
    bare, explicit = (
        certify(spec | {"calibration": {"data": rows, "toward": toward}})
        for toward in (target_inputs, {"data": target_inputs})
    )
    assert bare.metrics == explicit.metrics
    assert "y/half_width" in bare.metrics
    with raises_code("spec-missing-key") as raised:
        certify(spec | {"splits": {"test": make_frame(rng)}})
    assert "test.coverage" in str(raised.value)
    assert "exchangeable" in str(raised.value)
