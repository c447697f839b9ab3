"""Selection and validation of the approved record that a spec is compared with."""

import json
import shutil

import numpy as np
import pytest

from plugin.helpers import run_gate
from pytest_conformal import load_record
from pytest_conformal.cli import main
from support import MODEL_SHA256, REPOSITORY, raises_code


@pytest.fixture
def approve(gate, monkeypatch):
    monkeypatch.chdir(gate.root)

    def approve_spec(stem="m"):
        assert gate.certify(stem, reports="reports").verdict == "certified"
        assert main(["approve"]) == 0

    return approve_spec


def list_approved_files(project):
    return sorted(path.name for path in project.root.glob("reports/approved/*"))


@pytest.mark.parametrize("text", [None, "# later\n"], ids=["deleted", "emptied"])
def test_missing_approved_spec_is_reported_until_withdrawn(gate, approve, text):
    path = gate.write_spec("n", model={"sha256": MODEL_SHA256[::-1]})
    approve("n")
    path.unlink() if text is None else path.write_text(text)
    completed = gate.run_pytest()
    assert (completed.returncode, gate.read_results()["verdict"]) == (1, "incomplete")
    for output in (completed.stdout, (gate.root / "reports/summary.md").read_text()):
        assert "specs/n.yaml" in output
    suggested_command = gate.read_results()["omissions"][0].split("`")[1].split()
    assert main(suggested_command[1:]) == 0
    assert run_gate(gate) == (0, "certified")


def test_missing_approved_spec_is_reported_only_if_its_directory_is_selected(gate, approve):
    path = gate.write_spec("n")
    approve("n")
    approve("m")
    path.unlink()
    assert run_gate(gate, "specs/m.yaml") == (0, "certified")
    (gate.root / "specs/m.yaml").unlink()
    assert run_gate(gate, "specs", "-n1")[1] == "incomplete"
    assert len(gate.read_results()["omissions"]) == 2


@pytest.mark.parametrize(("renamed", "workers"), [("file", "-n1"), ("key", "-n0")])
def test_renamed_spec_keeps_baseline_and_approval_uses_new_name(gate, approve, renamed, workers):
    approve()
    if renamed == "file":
        (gate.root / "specs/m.yaml").rename(gate.root / "specs/new.yaml")
    else:
        gate.write_spec(name="new")
    assert run_gate(gate, "specs", workers) == (0, "certified")
    (change,) = gate.read_results()["specs"]["new"]["changes"]
    assert "renamed" in change
    assert "regression" in {case["check"] for case in gate.read_results()["cases"]}
    assert main(["approve"]) == 0
    assert list_approved_files(gate) == ["new.approval", "new.json"]


def test_renamed_spec_is_rejected_for_widening(gate, approve):
    approve()
    gate.write_valid_tables(row_count=400, seed=1, scale=2)
    gate.write_spec(name="new", model={"sha256": MODEL_SHA256[::-1]})
    assert gate.certify(reports="reports").verdict == "rejected"


def test_copied_spec_is_not_treated_as_renamed(gate, approve):
    approve()
    gate.write_spec("copy")
    approve("copy")
    assert list_approved_files(gate) == ["copy.approval", "copy.json", "m.approval", "m.json"]


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        ("edited", "record-corrupt"),
        ("rejected", "record-invalid-baseline"),
        ("different name", "record-invalid-baseline"),
    ],
)
def test_invalid_baseline_raises_and_replaces_previous_verdict(gate, approve, fault, code):
    approve()
    baseline = gate.root / "reports/approved/m.json"
    if fault == "edited":
        content = json.loads(baseline.read_bytes())
        content["outputs"]["y"]["half_width"] *= 2
        baseline.write_text(json.dumps(content))
    else:
        keys = {"name": "m", "outputs": {"y": {"max_half_width": 0.01}}}
        gate.write_spec("other", **keys if fault == "rejected" else {})
        baseline.write_text(gate.certify("other").serialized_record.text)
    with raises_code(code) as raised:
        gate.certify(reports="reports")
    assert "approved/m.json" in str(raised.value)
    assert gate.read_results()["verdict"] == "rejected"
    assert not list(gate.root.glob("reports/records/m/*.json"))


def test_corrupt_baseline_fails_only_its_spec_on_worker(gate):
    gate.write_spec("n")
    gate.write_file("reports/approved/m.json", "<<<<<<< HEAD\n")
    assert run_gate(gate, "specs", "-n1") == (1, "rejected")
    error = gate.read_results()["cases"][0]
    assert error["code"] == "file-unreadable"
    assert "approved/m.json" in error["message"]
    assert gate.read_results()["specs"]["n"]["verdict"] == "certified"


def test_format_1_baseline_reports_no_changes(project):
    """Release 0.1.0 approved this directory. The spec's underscore prevents its collection here."""
    shutil.copytree(REPOSITORY / "tests/plugin/format-1", project.root, dirs_exist_ok=True)
    (project.root / "specs/_m.yaml").rename(project.root / "specs/m.yaml")
    assert run_gate(project) == (0, "certified")
    assert project.read_results()["specs"]["m"]["changes"] == []
    regression = [case for case in project.read_results()["cases"] if case["check"] == "regression"]
    assert {case["verdict"] for case in regression} == {"pass"}
    (project.root / "specs/m.yaml").unlink()
    assert run_gate(project)[1] == "incomplete"
    assert "specs/m.yaml" in project.read_results()["omissions"][0]


def test_approval_copies_sidecar_arrays(gate, approve, rng):
    for name in ("cal", "test"):
        signal, errors = rng.normal(size=(2, 200, 2_100))
        np.savez(gate.root / f"specs/{name}.npz", y=20 * signal + errors, y_pred=20 * signal)
    splits = {"test": {"data": "test.npz", "coverage": "measured", "demonstrate": 0.8}}
    gate.write_spec(calibration={"data": "cal.npz"}, splits=splits)
    approve()
    assert len(list(gate.root.glob("reports/approved/m.arrays-*.npz"))) == 1
    shutil.rmtree(gate.root / "reports/records")
    _, upper = load_record("reports/approved/m.json", MODEL_SHA256).interval(
        "y", np.zeros((1, 2_100))
    )
    assert upper.mean() == pytest.approx(1.645, abs=0.05)
    assert main(["approve", "--withdraw", "m"]) == 0
    assert not list_approved_files(gate)
