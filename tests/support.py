"""A temporary user project: tables, specs, and the ways to run them."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
import yaml

from pytest_conformal import InputError, certify
from pytest_conformal.api import Pipeline
from pytest_conformal.records.files import read_record
from pytest_conformal.records.schema import History
from pytest_conformal.records.store import RecordStore, format_record_path
from pytest_conformal.spec.loading import load_spec

REPOSITORY = Path(__file__).parent.parent
MODEL_SHA256 = "ab" * 32


def generate_stored_columns(
    rng, row_count, outputs=("y",), scale=1.0, group_count=None, correlation=0.0, first_group=0
):
    """An input x, and each output's label and stored prediction, with errors of std `scale`."""
    columns = {"x": rng.uniform(size=row_count)}
    group_ids = np.arange(row_count) * (group_count or 1) // row_count
    if group_count:
        columns["run"] = first_group + group_ids
    for name in outputs:
        group_errors = np.sqrt(correlation) * rng.normal(size=group_count or 1)[group_ids]
        errors = group_errors + np.sqrt(1 - correlation) * rng.normal(size=row_count)
        columns[f"{name}_pred"] = rng.normal(scale=20, size=row_count)
        columns[name] = columns[f"{name}_pred"] + scale * errors
    return columns


@contextmanager
def raises_code(code):
    """Like `pytest.raises(InputError)`, and the error must have this `code`."""
    with pytest.raises(InputError) as raised:
        yield raised
    assert raised.value.code == code, f"{raised.value.code}: {raised.value}"


@dataclass
class Project:
    root: Path

    def write_file(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        return path

    def write_table(self, name, columns):
        """Write a CSV file beside the specs."""
        path = self.root / "specs" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        pyarrow.csv.write_csv(pa.table(columns), path)
        return path

    def write_spec(self, stem="m", **keys):
        """Write a spec on stored predictions of y in cal.csv and test.csv. None removes a key."""
        spec = {
            "conformal": 1,
            "model": {"sha256": MODEL_SHA256},
            "outputs": ["y"],
            "calibration": {"data": "cal.csv"},
            "splits": {"test": {"data": "test.csv", "coverage": "exchangeable"}},
        } | keys
        spec = {key: value for key, value in spec.items() if value is not None}
        return self.write_file(f"specs/{stem}.yaml", yaml.safe_dump(spec, sort_keys=False))

    def write_valid_tables(self, row_count=1_000, seed=0, **options):
        """Write cal.csv and test.csv with exchangeable rows."""
        rng = np.random.default_rng(seed)
        self.write_table("cal.csv", generate_stored_columns(rng, row_count, **options))
        test_columns = generate_stored_columns(rng, row_count, first_group=1_000, **options)
        self.write_table("test.csv", test_columns)

    def certify(self, stem="m", **options):
        return certify(self.root / "specs" / f"{stem}.yaml", **options)

    def get_cases(self, stem="m", approved=None):
        """Return every case by name. `approved` is the path of a record to compare with."""
        if not approved:
            return {case.name: case for case in self.certify(stem).cases}
        source = load_spec(self.root / "specs" / f"{stem}.yaml")
        certificate = Pipeline(source, History(read_record(approved).data), "m.yaml").run()
        return {case.name: case for case in certificate.cases}

    def get_error(self, stem="m"):
        """Return the spec's only `error` case."""
        (error,) = (case for case in self.certify(stem).cases if case.verdict == "error")
        return error

    def write_record(self, stem="m"):
        """Write the spec's record, and return its path."""
        certificate = self.certify(stem)
        assert certificate.serialized_record, [case.message for case in certificate.cases]
        name = format_record_path(certificate.name, certificate.model_sha256)
        RecordStore(self.root / "reports").write_record(name, certificate.serialized_record)
        return self.root / "reports" / name

    def run_pytest(self, *arguments, **options):
        return self.run_process(
            sys.executable, "-m", "pytest", *(arguments or ["specs"]), **options
        )

    def run_cli(self, *arguments, **options):
        program = Path(sys.executable).with_name("pytest-conformal")
        return self.run_process(program, *arguments, **options)

    def run_process(self, *command, **options):
        environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
        defaults = {"cwd": self.root, "env": environment, "timeout": 300}
        defaults |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run(list(map(str, command)), check=False, **defaults | options)

    def read_results(self, directory="reports"):
        return json.loads((self.root / directory / "results.json").read_bytes())


def get_rejecting_cases(cases):
    """Return the names of the cases that reject the spec."""
    verdicts = ("fail", "inconclusive", "error")
    return [name for name, case in cases.items() if case.verdict in verdicts]
