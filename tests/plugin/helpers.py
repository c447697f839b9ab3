"""Helpers for the plugin's tests."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np

from support import generate_stored_columns

COVERAGE_CASE_ID = "specs/m.yaml::coverage[test-y]"
PASSING_TEST = "def test_other():\n    pass\n"
GATE_TEST = (
    "import pytest\n\n{preamble}\n@pytest.mark.conformal_gate\ndef test_gate():\n    {body}\n"
)


def run_gate(project, *arguments, **options):
    """Run pytest, and return its exit status and the verdict in results.json."""
    process = project.run_pytest(*arguments, **options)
    print(process.stdout)
    assert "pytest_conformal/" not in process.stdout, "the plugin crashed"
    return process.returncode, project.read_results()["verdict"]


def write_undercovered_split(project):
    project.write_table("test.csv", generate_stored_columns(np.random.default_rng(1), 400, scale=3))


def write_previous_results(project):
    results = {"format": 1, "verdict": "certified", "specs": {}, "cases": []}
    project.write_file("reports/results.json", json.dumps(results))
    project.write_file("reports/summary.md", "certified")


def read_record_files(project):
    paths = (project.root / "reports").glob("*/**/*.json")
    return {path.relative_to(project.root).as_posix(): path.read_bytes() for path in paths}


def write_python_model(project, body="pass", stem="m"):
    """Write a valid spec whose model is a function that first executes `body`."""
    rng = np.random.default_rng(0)
    for name in ("cal.csv", "test.csv"):
        x = rng.uniform(size=400)
        project.write_table(name, {"x": x, "y": 50 * x + rng.normal(size=400)})
    source = f"import os, pathlib, time\ndef predict(x):\n    {body}\n    return 50 * x\n"
    project.write_file("specs/model.py", source)
    project.write_spec(stem, model={"python": "model.py:predict"}, inputs=["x"])


@contextmanager
def start_process(directory, *arguments, **options):
    defaults = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(
        [sys.executable, *arguments], cwd=directory, **defaults | options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_file(path, process):
    deadline = time.monotonic() + 120
    while not path.exists():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)
