"""The spec that init writes, and its errors for ambiguous or invalid arguments."""

import numpy as np
import pytest
import xarray as xr
import yaml

from cli.example_project import (
    INIT_ARGUMENTS,
    INPUT_NAMES,
    OUTPUT_NAMES,
    WEIGHTS,
    take_snapshot,
    write_example_project,
    write_model,
    write_tables,
)
from pytest_conformal.spec.loading import load_spec
from support import get_rejecting_cases

SHUFFLED_COLUMNS = ("particles", "field", "run", "density", "heat", "temperature")
TABLE_ARGUMENTS = INIT_ARGUMENTS[2:]


@pytest.fixture(autouse=True)
def example_project(project):
    write_example_project(project.root)


def load_passing_spec(project, name="model"):
    assert not get_rejecting_cases(project.get_cases(name))
    return load_spec(project.root / "specs" / f"{name}.yaml").spec


def get_column_names(spec):
    return tuple(spec.inputs), tuple(spec.outputs)


@pytest.mark.parametrize("order", [(*INPUT_NAMES, *OUTPUT_NAMES), (*OUTPUT_NAMES, *INPUT_NAMES)])
def test_labels_are_inferred_as_first_or_last_columns(project, invoke_cli, order):
    write_tables(project.root, order=order)
    result = invoke_cli("init", *INIT_ARGUMENTS)
    assert "Assumed inputs density, temperature, field" in result.stdout
    assert "Assumed outputs heat, particles" in result.stdout
    assert get_column_names(load_passing_spec(project)) == (INPUT_NAMES, OUTPUT_NAMES)


def test_tensor_names_resolve_any_column_order(project, invoke_cli):
    write_model(project.root / "model.onnx", INPUT_NAMES, OUTPUT_NAMES)
    write_tables(project.root, order=SHUFFLED_COLUMNS)
    assert "Assumed that run contains group ids" in invoke_cli("init", *INIT_ARGUMENTS).stdout
    assert get_column_names(load_passing_spec(project)) == (INPUT_NAMES, OUTPUT_NAMES)


@pytest.mark.parametrize(
    "expression",
    ["x @ W", "dict(zip(['heat', 'particles'], (x[:, :3] @ W).T))"],
    ids=["array", "dict"],
)
def test_python_function(project, invoke_cli, expression):
    project.write_file(
        "src/net.py", f"W = {WEIGHTS.tolist()}\ndef predict(x):\n    return {expression}\n"
    )
    assert invoke_cli("init", "--model", "src/net.py:predict", *TABLE_ARGUMENTS).exit_status == 0
    assert get_column_names(load_passing_spec(project, "net")) == (INPUT_NAMES, OUTPUT_NAMES)


@pytest.mark.parametrize(
    "order",
    [
        SHUFFLED_COLUMNS,
        ("field", "density", "temperature", *OUTPUT_NAMES),
        (*INPUT_NAMES, "particles", "heat"),
    ],
)
def test_permuted_columns_require_explicit_options(project, invoke_cli, order):
    write_tables(project.root, order=order)
    before = take_snapshot(project.root)
    result = invoke_cli("init", *INIT_ARGUMENTS)
    assert result.exit_status == 1
    assert result.error_code == "init-no-skill"
    assert "--inputs and --outputs" in result.stderr
    assert take_snapshot(project.root) == before
    assert (
        invoke_cli(
            "init", *INIT_ARGUMENTS, "--inputs", ",".join(INPUT_NAMES), "--outputs", *OUTPUT_NAMES
        ).exit_status
        == 0
    )
    assert get_column_names(load_passing_spec(project)) == (INPUT_NAMES, OUTPUT_NAMES)


def test_options_are_written_to_spec(project, invoke_cli):
    write_tables(project.root, order=("run", *INPUT_NAMES, *OUTPUT_NAMES))
    options = ["--name", "core", "--group", "run", "--training", "train.csv"]
    options += ["--transform", "particles=identity", "--transform", "signed-log"]
    assert invoke_cli("init", *INIT_ARGUMENTS, *options).exit_status == 0
    spec = load_passing_spec(project, "core")
    assert [output.transform for output in spec.outputs.values()] == ["signed-log", "identity"]
    tables = (spec.training, spec.calibration, spec.splits["test"])
    assert [table.group.column for table in tables] == ["run"] * 3


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [(("no", "a: b", "1e-3"), ("null", "χ_e")), (("x, y", "a #b", "[k]"), ("<<", '{q}"'))],
)
def test_names_are_quoted_as_yaml_strings(project, invoke_cli, inputs, outputs):
    write_tables(project.root, inputs, outputs)
    (project.root / "model.onnx").rename(project.root / "my net.onnx")
    flags = ["--inputs", *inputs, "--outputs", *outputs, "--name", "010"]
    assert invoke_cli("init", "--model", "my net.onnx", *TABLE_ARGUMENTS, *flags).exit_status == 0
    assert get_column_names(load_passing_spec(project, "010")) == (inputs, outputs)
    document = yaml.safe_load((project.root / "specs/010.yaml").read_bytes())
    assert (document["name"], *document["inputs"], *document["outputs"]) == (
        "010",
        *inputs,
        *outputs,
    )


@pytest.mark.parametrize(
    ("arguments", "expected_code", "expected_value"),
    [
        (["--model", "modl.onnx"], "file-not-found", "'model.onnx'"),
        (["--model", "cal.csv"], "model-load-failed", "cal.csv"),
        (["--model", "net.py"], "function-invalid-reference", "net.py:predict"),
        (["--test", "cal.csv"], "file-duplicate", "cal.csv"),
        (["--outputs", "haet", "particles"], "table-missing-column", "'heat'"),
        (["--inputs", "density", "--outputs", *OUTPUT_NAMES], "model-input-shape", "3 input(s)"),
        (["--inputs", "heat", "--outputs", *OUTPUT_NAMES], "init-label-as-input", "'heat'"),
        (["--group", "shot"], "table-missing-column", "'shot'"),
        (["--transform", "signedlog"], "init-unknown-transform", "'signed-log'"),
        (["--transform", "haet=log"], "init-unknown-output", "'heat'"),
        (["--name", "../outside"], "spec-invalid-name", "../outside"),
    ],
)
def test_invalid_argument_prints_one_line_and_writes_nothing(
    project, invoke_cli, arguments, expected_code, expected_value
):
    before = take_snapshot(project.root)
    result = invoke_cli("init", *INIT_ARGUMENTS, *arguments)
    assert result.exit_status == 1
    assert result.error_code == expected_code
    assert expected_value in result.stderr
    assert result.stderr.count("\n") == 1
    assert take_snapshot(project.root) == before


def test_rows_option_flattens_dimensions(project, invoke_cli, rng):
    project.write_file("local.py", "def predict(x): return 20 * x[:, 0] * x[:, 1]")
    for index, name in enumerate(("cal.nc", "test.nc")):
        power, rho = rng.uniform(1, 2, 300), np.linspace(0.1, 1, 5)
        flux = 20 * np.outer(power, rho) + rng.normal(size=(300, 5))
        shots = {"shot": 300 * index + np.arange(300), "rho": rho}
        variables = {"power": ("shot", power), "flux": (("shot", "rho"), flux)}
        xr.Dataset(variables, shots).to_netcdf(project.root / name)
    arguments = ["--model", "local.py:predict", "--calibration", "cal.nc", "--test", "test.nc"]
    assert "--rows" in invoke_cli("init", *arguments).stderr
    columns = ["--inputs", "power", "rho", "--outputs", "flux"]
    assert invoke_cli("init", *arguments, *columns, "--rows", "shot", "rho").exit_status == 0
    calibration = load_passing_spec(project, "local").calibration
    assert (calibration.rows, calibration.grouping.column) == (("shot", "rho"), "shot")
