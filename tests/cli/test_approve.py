import shutil

import pytest

from cli.example_project import INIT_ARGUMENTS, write_example_project
from pytest_conformal import certify
from support import Project, generate_stored_columns


@pytest.fixture(scope="module")
def certified_directory(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("certified"))
    write_example_project(project.root)
    assert project.run_cli("init", *INIT_ARGUMENTS).returncode == 0
    project.write_valid_tables(row_count=400)
    project.write_spec("a", calibration={"data": "cal*.csv"})
    assert project.run_pytest("verification").returncode == 0
    return project.root


@pytest.fixture(autouse=True)
def certified_project(project, certified_directory):
    shutil.copytree(certified_directory, project.root, dirs_exist_ok=True)


def assert_approval_fails(project, invoke_cli, expected_code):
    """Return the error message."""
    result = invoke_cli("approve")
    assert (result.exit_status, result.error_code) == (1, expected_code)
    assert not (project.root / "reports/approved").exists()
    return result.stderr


def test_records_are_approved_from_subdirectory(project, invoke_cli, monkeypatch):
    monkeypatch.chdir("specs")
    assert invoke_cli("approve").exit_status == 0
    reports = project.root / "reports"
    for name in ("a", "model"):
        record = reports / project.read_results()["specs"][name]["record"]
        assert (reports / f"approved/{name}.json").read_bytes() == record.read_bytes()


@pytest.mark.parametrize(
    ("pattern", "suffix", "modified_code", "removed_code"),
    [
        ("model.onnx", b"\x32\x01x", "approval-files-changed", "file-not-found"),
        ("cal.csv", b"1,2,3,4,5\n", "approval-files-changed", "file-not-found"),
        ("test.csv", b"1,2,3,4,5\n", "approval-files-changed", "file-not-found"),
        ("specs/model.yaml", b"false_alarm: 0.001\n", "approval-files-changed", "spec-unreadable"),
        ("reports/records/model/*.json", b"\n", "approval-record-changed", "file-not-found"),
    ],
)
@pytest.mark.parametrize("is_removed", [False, True])
def test_file_change_after_session_prevents_approval(
    project, invoke_cli, pattern, suffix, modified_code, removed_code, is_removed
):
    (path,) = project.root.glob(pattern)
    path.write_bytes(path.read_bytes() + suffix)
    if is_removed:
        path.unlink()
    expected_code = removed_code if is_removed else modified_code
    assert path.name in assert_approval_fails(project, invoke_cli, expected_code)


def test_new_file_matching_pattern_prevents_approval(project, invoke_cli):
    project.write_file("specs/cal2.csv", "x,y_pred,y\n1,2,3\n")
    assert "cal2.csv" in assert_approval_fails(project, invoke_cli, "approval-files-changed")


def test_rejected_or_incomplete_session_prevents_approval(project, invoke_cli):
    project.run_pytest("specs", "-k", "not width")
    assert "incomplete" in assert_approval_fails(project, invoke_cli, "approval-not-certified")
    project.write_spec("a", outputs={"y": {"max_half_width": 0.01}})
    project.run_pytest()
    assert "rejected" in assert_approval_fails(project, invoke_cli, "approval-not-certified")


def test_corrupt_or_missing_results_prevent_approval(project, invoke_cli):
    results_path = project.write_file("reports/results.json", '{"format": 1, "verd')
    assert "results.json" in assert_approval_fails(project, invoke_cli, "file-unreadable")
    results_path.unlink()
    assert_approval_fails(project, invoke_cli, "approval-no-results")
    result = project.run_cli("approve", "--reports", "reports")
    assert result.returncode == 1
    assert result.stdout.count("\n") == 1
    assert "results.json" in result.stdout


def test_modified_base_spec_prevents_approval(project, invoke_cli):
    base = project.write_spec("_base")
    project.write_file("specs/a.yaml", "extends: _base.yaml\n")
    assert project.certify("a", reports="reports").verdict == "certified"
    base.write_text(base.read_text() + "confidence: 0.8\n")
    assert "_base.yaml" in assert_approval_fails(project, invoke_cli, "approval-files-changed")


def test_in_memory_spec_cannot_be_approved(project, invoke_cli, rng):
    test = {"data": generate_stored_columns(rng, 400), "coverage": "exchangeable"}
    keys = {"model": {"sha256": "cd" * 32}, "outputs": ["y"], "splits": {"test": test}}
    keys |= {"name": "in-memory", "calibration": {"data": generate_stored_columns(rng, 400)}}
    assert certify(keys, "reports").verdict == "certified"
    assert_approval_fails(project, invoke_cli, "approval-in-memory")


def test_withdrawing_unknown_name_deletes_nothing(project, invoke_cli):
    assert invoke_cli("approve").exit_status == 0
    result = invoke_cli("approve", "--withdraw", "a", "model\x1b")
    assert (result.exit_status, result.error_code) == (1, "approval-no-record")
    assert r"'model\x1b'. Did you mean 'model'?" in result.stderr
    assert len(list(project.root.glob("reports/approved/*.json"))) == 2
