"""`approve` changes every spec's files or none, wherever it is interrupted."""

import errno
import itertools
import os
import shutil
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

from pytest_conformal import load_record
from pytest_conformal.cli import main
from pytest_conformal.publishing import publish_session
from pytest_conformal.records.results import GateSession, Provenance
from pytest_conformal.records.store import RecordStore
from support import MODEL_SHA256, REPOSITORY, Project

CELL_COUNT = 60
WRITE_FUNCTIONS = ("mkdir", "fsync", "rename", "replace", "unlink", "rmdir")


class ProcessKilled(BaseException):
    pass


def publish_array_specs(project, seed, names):
    """Certify specs whose records have sidecars. `names` maps each file's stem to a spec name."""
    rng = np.random.default_rng(seed)
    for table in ("cal", "test"):
        signal, errors = rng.normal(size=(2, 100, CELL_COUNT))
        path = project.write_file(f"specs/{table}.npz", "")
        np.savez(path, y=20 * signal + errors / (1 + seed), y_pred=20 * signal)
    splits = {"test": {"data": "test.npz", "coverage": "measured", "demonstrate": 0.7}}
    certificates = []
    for stem, name in names.items():
        project.write_spec(stem, name=name, calibration={"data": "cal.npz"}, splits=splits)
        certificates.append(project.certify(stem, reports="reports"))
    session = GateSession(certificates, provenance=Provenance(root=".."))
    publish_session(session, RecordStore(Path("reports")))


def read_approved_files():
    """An approval's time differs between runs, so only its reviewer is compared."""
    return {
        path.name: b"Ada" in path.read_bytes() if path.suffix == ".approval" else path.read_bytes()
        for path in Path("reports/approved").iterdir()
    }


@pytest.fixture(scope="module")
def retrained_directory(tmp_path_factory):
    """Specs a and b are approved. The last session has new records, and renames b to c."""
    project = Project(tmp_path_factory.mktemp("retrained"))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(project.root)
        publish_array_specs(project, 0, {"a": "a", "b": "b"})
        assert main(["approve"]) == 0
        publish_array_specs(project, 1, {"a": "a", "b": "c"})
    return project.root


@pytest.fixture(autouse=True)
def restore_project(project, retrained_directory, monkeypatch):
    def restore_files():
        shutil.rmtree("reports", ignore_errors=True)
        shutil.copytree(retrained_directory, project.root, dirs_exist_ok=True)

    monkeypatch.chdir(project.root)
    restore_files()
    return restore_files


def approve_with_fault(write_index, error, failing_functions):
    """From the write at `write_index` on, `failing_functions` raise. Return whether any did."""
    write_indices, errors = itertools.count(), []

    def wrap_function(function):
        def call_or_raise(*arguments, **options):
            if next(write_indices) >= write_index:
                errors.append(error)
                raise error
            return function(*arguments, **options)

        return call_or_raise

    with pytest.MonkeyPatch.context() as monkeypatch, suppress(ProcessKilled):
        for name in failing_functions:
            monkeypatch.setattr(os, name, wrap_function(getattr(os, name)))
        assert main(["approve", "--reviewer", "Ada"]) == bool(errors)
    return bool(errors)


@pytest.mark.parametrize(
    ("error", "failing_functions"),
    [
        (ProcessKilled(), WRITE_FUNCTIONS),  # so no cleanup handler can write either
        (OSError(errno.ENOSPC, "No space left on device"), ("fsync", "rename", "replace")),
    ],
    ids=["killed", "full-disk"],
)
def test_interrupted_approval_is_all_or_none(restore_project, error, failing_functions):
    old_files = read_approved_files()
    assert main(["approve", "--reviewer", "Ada"]) == 0
    new_files = read_approved_files()
    assert sorted(name[0] for name in new_files) == list("aaaccc")
    assert not {name for name in old_files.keys() & new_files.keys() if name.endswith(".npz")}

    outcomes = []
    for write_index in itertools.count():
        restore_project()
        if not approve_with_fault(write_index, error, failing_functions):
            break
        paths = list(Path("reports/approved").glob("*.json"))
        assert {path.stem for path in paths} in ({"a", "b"}, {"a", "b", "c"}, {"a", "c"})
        for path in paths:
            _, upper = load_record(path, MODEL_SHA256).interval("y", np.zeros((1, CELL_COUNT)))
            assert np.isfinite(upper).all()
        with RecordStore(Path("reports")).lock():  # the first step of every gate run
            outcomes.append([old_files, new_files].index(read_approved_files()))
    assert outcomes == sorted(outcomes)
    assert min(outcomes.count(0), outcomes.count(1)) >= 6


@pytest.mark.parametrize(
    "run_next_command",
    [
        lambda project: project.certify("a", reports="reports"),
        lambda _: main(["approve"]),
        lambda _: RecordStore(Path("reports")).read_history("a"),
    ],
)
def test_next_command_completes_a_committed_approval(project, run_next_command):
    assert approve_with_fault(1, ProcessKilled(), ["replace"])
    run_next_command(project)
    files = read_approved_files()
    assert sorted(name[0] for name in files) == list("aaaccc")
    assert files["a.approval"] is files["c.approval"] is True


def test_sidecar_of_a_released_record_is_replaced():
    for suffix in (".json", ".npz"):
        shutil.copy(REPOSITORY / f"tests/records/format-2{suffix}", f"reports/approved/a{suffix}")
    assert main(["approve"]) == 0
    assert sorted(name[0] for name in read_approved_files()) == list("aaaccc")


def test_reviewer_and_reason_are_stored_separately_from_the_unchanged_record(project, invoke_cli):
    start_time = datetime.now(UTC).replace(microsecond=0)
    assert main(["approve", "--reviewer", "Ada Ünal", "--reason", 'Wider "q"\nrange']) == 0
    assert main(["approve"]) == 0
    record_path = Path("reports", project.read_results()["specs"]["a"]["record"])
    assert Path("reports/approved/a.json").read_bytes() == record_path.read_bytes()
    approval = project.certify("a", reports="reports").approval
    assert (approval.reviewer, approval.reason) == ("Ada Ünal", 'Wider "q"\nrange')
    assert start_time <= datetime.fromisoformat(approval.time) <= datetime.now(UTC)
    result = invoke_cli("approve", "--withdraw", "a", "--reason", "Retired")
    assert result.error_code == "approval-conflicting-options"


def test_approval_of_another_record_is_ignored():
    old_record = Path("reports/approved/a.json").read_bytes()
    old_sidecars = {path: path.read_bytes() for path in Path("reports/approved").glob("a.*.npz")}
    assert main(["approve", "--reviewer", "Ada"]) == 0
    for path, content in {Path("reports/approved/a.json"): old_record, **old_sidecars}.items():
        path.write_bytes(content)
    assert RecordStore(Path("reports")).read_history("a").approval is None
