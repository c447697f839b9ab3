"""The hints for a table at a URL, in fsspec's memory file system."""

import os
import tempfile
from pathlib import Path
from unittest.mock import patch

import fsspec
import pytest

from hints.scenarios import (
    Scenario,
    assert_fix_succeeds,
    generate_columns,
    parametrize_fixes,
    run_gate,
)

DATA, BUCKET = "splits.test.data", "memory://hints"
VALID = {DATA: f"{BUCKET}/test.csv"}
NETCDF = {name: ("row", values) for name, values in generate_columns(1).items()}


@pytest.fixture(autouse=True)
def upload_tables(workspace):
    workspace.apply_edit({"./test.nc": NETCDF})
    filesystem = fsspec.filesystem("memory")
    for name in ("test.csv", "test.nc"):
        filesystem.put_file(name, f"{BUCKET}/{name}")
    yield
    filesystem.rm(BUCKET, recursive=True)


def run_without_temporary_directory(workspace):
    with patch.object(tempfile, "tempdir", str(Path("cal.csv").absolute())):
        run_gate(workspace)


def run_with_tmpdir(workspace):
    with patch.object(tempfile, "tempdir", None), patch.dict(os.environ, TMPDIR=str(Path.cwd())):
        run_gate(workspace)


SCENARIOS = [
    Scenario("file-not-found", {DATA: f"{BUCKET}/tset.csv"}, {"Check the URL": VALID}),
    Scenario("url-credentials", {DATA: f"{BUCKET}/test.csv?version=1"}, {"query string": VALID}),
    Scenario("url-unsupported", {DATA: f"simplecache::{BUCKET}/test.csv"}, {"own URL": VALID}),
    Scenario(
        "url-unsupported",
        {"model.files": f"{BUCKET}/test.nc"},
        {"Download this file": {"model.files": "test.nc"}},
    ),
    Scenario(
        "url-download-failed",
        [{DATA: f"{BUCKET}/test.nc"}, run_without_temporary_directory],
        {"Set TMPDIR": run_with_tmpdir},
    ),
]


@parametrize_fixes(SCENARIOS)
def test_following_hint_resolves_error(workspace, scenario, hint_part):
    assert_fix_succeeds(workspace, scenario, hint_part)
