"""Runs a scenario: introduce a fault into a valid project, then apply the fix that its hint gives.

A fault or a fix is one step, or a list of steps. A step is one of these:

- A dict edits the project. A key that starts with "./" is a file, any other is a dotted spec key,
  and the value None removes it. If a dict is the last step, `run_gate` follows it.
- A string is the arguments of the `pytest-conformal` command.
- A function is called with the `Workspace`.

The fault's last step must fail with the scenario's code. Every other step must succeed.
"""

import shlex
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
import yaml

from pytest_conformal import InputError, certify, cli

VALID_SPEC = {
    "conformal": 1,
    "model": {"python": "model.py:predict"},
    "inputs": ["x"],
    "outputs": ["y"],
    "calibration": {"data": "cal.csv"},
    "splits": {"test": {"data": "test.csv", "coverage": "exchangeable"}},
}
PREDICTION = "10 + 30 * x[:, 0]"
STORED = {"model": {"sha256": "ab" * 32}}
NO_INTERVAL = {"no_interval": "No labels exist.", "calibration": None, "splits": None}
UNIT_DOMAIN = {"domain": {"x": [0, 1]}, "search": {"budget": 1_000}}


@dataclass(frozen=True)
class Scenario:
    code: str
    fault: object
    fixes: dict[str, object]  # by the part of the hint that asks for each


class RejectedError(Exception):
    """Its argument is the message of each rejecting case, by code."""


class Workspace:
    """A project in the working directory. It is certified until a step edits it."""

    def __init__(self):
        self.spec, self.message, self.certificate = deepcopy(VALID_SPEC), "", None
        self.apply_edit(make_tables() | make_model(PREDICTION))

    def run_steps(self, steps):
        for step in steps:
            if isinstance(step, dict):
                self.apply_edit(step)
            elif isinstance(step, str):
                self.run_command(step)
            else:
                step(self)

    def apply_edit(self, edit):
        for key, value in edit.items():
            if key.startswith("./"):
                write_file(Path(key), value)
                continue
            *parent_names, name = key.split(".")
            section = self.spec
            for parent_name in parent_names:
                if isinstance(names := section.setdefault(parent_name, {}), list):
                    section[parent_name] = {column: {} for column in names}
                section = section[parent_name]
            if value is None:
                section.pop(name, None)
            else:
                section[name] = deepcopy(value)

    def run_command(self, arguments):
        def raise_error(command, error):
            raise error

        save_spec(self)
        with patch.object(cli, "_print_error", raise_error):
            assert cli.main(shlex.split(arguments)) == 0

    def require_certified(self, certificate):
        self.certificate = certificate
        if certificate.verdict not in ("certified", "no-interval"):
            cases = (c for c in certificate.cases if c.verdict not in ("pass", "measured"))
            raise RejectedError({c.code: c.message for c in cases})


def save_spec(workspace):
    write_file(Path("m.yaml"), yaml.safe_dump(workspace.spec, sort_keys=False))


def run_gate(workspace):
    workspace.require_certified(certify(workspace.spec))


def run_recorded_gate(workspace):
    """Run the spec as the file m.yaml, with the history in reports/."""
    save_spec(workspace)
    workspace.require_certified(certify("m.yaml", reports="reports"))


APPROVE = [run_recorded_gate, "approve"]


def parametrize_fixes(scenarios):
    """Give a test the arguments `scenario` and `hint_part`, once for each fix."""
    parameters = [
        pytest.param(scenario, hint_part, id=f"{scenario.code}: {hint_part}")
        for scenario in scenarios
        for hint_part in scenario.fixes
    ]
    return pytest.mark.parametrize(("scenario", "hint_part"), parameters)


def assert_fix_succeeds(workspace, scenario, hint_part):
    *setup_steps, failing_step = _list_steps(scenario.fault)
    workspace.run_steps(setup_steps)
    with pytest.raises((InputError, RejectedError)) as raised:
        workspace.run_steps([failing_step])
    error = raised.value
    messages = {error.code: str(error)} if isinstance(error, InputError) else error.args[0]
    assert scenario.code in messages, messages
    workspace.message = messages[scenario.code]
    assert hint_part in workspace.message
    workspace.run_steps(_list_steps(scenario.fixes[hint_part]))


def _list_steps(steps):
    steps = steps if isinstance(steps, list) else [steps]
    return [*steps, run_gate] if isinstance(steps[-1], dict) else steps


def write_file(path, content):
    """`content` is text, bytes, a dict of columns, a function that writes `path`, or None."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if content is None:
        path.unlink()
    elif callable(content):
        content(path)
    elif isinstance(content, dict):
        _write_table(path, content)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def _write_table(path, columns):
    match path.suffix:
        case ".csv":
            options = pyarrow.csv.WriteOptions(quoting_header="none")
            pyarrow.csv.write_csv(pa.table(columns), path, options)
        case ".parquet":
            pyarrow.parquet.write_table(pa.table(columns), path)
        case ".npz":
            np.savez(path, **columns)
        case _:  # each column is a pair of dimension names and values
            import xarray

            xarray.Dataset(columns).to_netcdf(path)


def generate_columns(seed, row_count=400, **overrides):
    """Return x, y and y_pred. An override is a function of the sample, a constant, or None."""
    rng = np.random.default_rng(seed)
    x, error = rng.uniform(size=row_count), rng.normal(size=row_count)
    columns = {"x": x, "y": 10 + 30 * x + error, "y_pred": 10 + 30 * x}
    sample = SimpleNamespace(**columns, error=error, index=np.arange(row_count), seed=seed, rng=rng)
    for name, override in overrides.items():
        if override is None:
            del columns[name]
        else:
            columns[name] = override(sample) if callable(override) else np.full(row_count, override)
    return columns


def make_calibration(suffix="csv", **options):
    name = f"cal.{suffix}"
    return {f"./{name}": generate_columns(0, **options), "calibration.data": name}


def make_test(suffix="csv", **options):
    return make_test_file(f"test.{suffix}", generate_columns(1, **options))


def make_test_file(name, content):
    return {f"./{name}": content, "splits.test.data": name}


def make_tables(suffix="csv", **options):
    return make_calibration(suffix, **options) | make_test(suffix, **options)


def make_model(expression):
    return {"./model.py": f"import numpy as np\ndef predict(x): return {expression}\n"}


def replace_first(name, value):
    """Return an override that replaces the first row of the column `name`."""
    return lambda t: np.where(t.index == 0, value, getattr(t, name))


def generate_groups(t):
    return 1_000 * t.seed + t.index // 2


def make_profiles(suffix="npz", cell_count=3, **overrides):
    """Return tables in which y and y_pred are arrays."""

    def generate_predictions(t):
        return t.y_pred[:, None] + np.arange(cell_count)

    def generate_labels(t):
        return generate_predictions(t) + t.rng.normal(size=(len(t.x), cell_count))

    columns = {"y": generate_labels, "y_pred": generate_predictions} | overrides
    return STORED | make_tables(suffix, **columns)


def generate_points(values, extra_count=0):
    """Repeat each value 2, 3 or 4 times, and `extra_count` more."""
    return [np.full(2 + index % 3 + extra_count, value) for index, value in enumerate(values)]


def make_meshes(**overrides):
    """Return tables in which y and y_pred have `variable_size`."""
    columns = {"y": lambda t: generate_points(t.y), "y_pred": lambda t: generate_points(t.y_pred)}
    return (
        STORED | make_tables("parquet", **columns | overrides) | {"outputs.y.variable_size": True}
    )
