"""Optional dependencies: the error for a missing one, and the CI job that installs them."""

import sys
import tomllib
from importlib.metadata import version
from unittest.mock import Mock

import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from packaging.requirements import Requirement

from cli.example_project import INIT_ARGUMENTS, INPUT_NAMES, OUTPUT_NAMES, write_example_project
from pytest_conformal.cli import main
from pytest_conformal.cli.init.dependencies import find_job_dependencies
from pytest_conformal.io.extras import EXTRA_PACKAGES, require_extra
from support import REPOSITORY, generate_stored_columns, raises_code

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
WHEEL = '"$(echo verification/vendor/pytest_conformal-*.whl)'


@pytest.fixture
def block_imports(monkeypatch):
    def block_packages(*names):
        for name in names:
            monkeypatch.setitem(sys.modules, name, None)

    return block_packages


@pytest.fixture
def onnx_project(project, monkeypatch):
    write_example_project(project.root)
    monkeypatch.chdir(project.root)
    return project


def write_dataset(frame, path):
    dataset = xr.Dataset.from_dataframe(frame)
    if path.suffix == ".zarr":
        dataset.to_zarr(path)
    else:
        dataset.to_netcdf(path, engine="netcdf4")


def read_extra_packages(extra):
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text("utf-8"))["project"]
    for requirement in map(Requirement, project["optional-dependencies"][extra]):
        if requirement.name == project["name"]:
            for included in requirement.extras:
                yield from read_extra_packages(included)
        elif not requirement.marker:
            yield requirement.name


@pytest.mark.parametrize("extra", EXTRA_PACKAGES)
def test_extra_packages_match_pyproject(extra):
    assert set(EXTRA_PACKAGES[extra]) == set(read_extra_packages(extra))


def test_gate_runs_without_any_extra(project):
    project.write_valid_tables(row_count=200)
    blocked = sorted({"hypothesis", *read_extra_packages("all")})
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({blocked}));"
        "import pytest_conformal; print(pytest_conformal.certify(sys.argv[1]).verdict)"
    )
    assert (
        project.run_process(sys.executable, "-c", script, project.write_spec()).stdout
        == "certified\n"
    )


def test_onnx_model_without_extra_gives_one_error(onnx_project, block_imports, capsys):
    assert main(["init", *INIT_ARGUMENTS]) == 0
    block_imports("onnx", "onnxruntime")
    error_case = onnx_project.get_error("model")
    assert error_case.code == "missing-extra"
    assert main(["init", *INIT_ARGUMENTS, "--name", "second"]) == 1
    for message in (error_case.message, capsys.readouterr().err):
        for expected in ("model.onnx", "`onnx`", "`python -m pip install onnx onnxruntime`"):
            assert expected in message


@pytest.mark.parametrize(
    ("suffix", "extra"), [(".h5", "hdf5"), (".nc", "netcdf"), (".zarr", "zarr")]
)
def test_tables_without_extra_give_one_error(project, rng, block_imports, suffix, extra):
    project.write_valid_tables(row_count=200)
    splits = {name: {"data": name + suffix, "coverage": "exchangeable"} for name in ("a", "b")}
    for split in splits.values():
        write_dataset(
            pd.DataFrame(generate_stored_columns(rng, 200)), project.root / "specs" / split["data"]
        )
    project.write_spec(splits=splits)
    block_imports(*EXTRA_PACKAGES[extra])
    command = f"python -m pip install {' '.join(EXTRA_PACKAGES[extra])}"
    error_case = project.get_error()
    assert error_case.code == "missing-extra"
    for expected in (suffix, f"`{extra}`", f"`{command}`"):
        assert expected in error_case.message


def test_export_without_extra_names_only_missing_package(block_imports, capsys):
    block_imports("ndonnx")
    assert main(["export", "record.json", "--model", "model.onnx", "--output", "out.onnx"]) == 1
    stderr = capsys.readouterr().err
    assert "`export`" in stderr
    assert "`python -m pip install ndonnx`" in stderr


def test_error_on_python_315_suggests_314(block_imports, monkeypatch):
    block_imports("onnxruntime")
    monkeypatch.setattr("pytest_conformal.io.extras.sys", Mock(version_info=(3, 15, 0)))
    with raises_code("missing-extra") as error:
        require_extra("onnx", "model.onnx")
    assert "Python 3.14" in str(error.value)


@pytest.mark.parametrize(
    ("ci", "job_path"),
    [("github", ".github/workflows/conformal.yml"), ("gitlab", ".gitlab-ci.yml")],
)
def test_ci_job_installs_extras_and_model_packages(onnx_project, ci, job_path):
    root = onnx_project.root
    training = pd.read_csv("train.csv")
    model = lightgbm.LGBMRegressor(n_estimators=5, verbose=-1, n_jobs=1)
    joblib.dump(model.fit(training[list(INPUT_NAMES)], training[OUTPUT_NAMES[0]]), "model.joblib")
    write_dataset(pd.read_csv("cal.csv"), root / "cal.zarr")
    write_dataset(pd.read_csv("test.csv"), root / "test.nc")
    arguments = ["--model", "model.joblib", "--calibration", "cal.zarr", "--test", "test.nc"]
    assert main(["init", *arguments, "--outputs", OUTPUT_NAMES[0], "--ci", ci]) == 0
    job = (root / job_path).read_text("utf-8")
    assert f'{WHEEL}[netcdf,zarr]" ' in job
    assert f" lightgbm=={version('lightgbm')}" in job


def test_init_prints_install_command_for_existing_ci_job(onnx_project, capsys):
    onnx_project.write_file(".github/workflows/conformal.yml", "name: existing\n")
    assert main(["init", *INIT_ARGUMENTS]) == 0
    assert f'python -m pip install {WHEEL}[onnx]"\n' in capsys.readouterr().out


def test_package_installed_from_path_is_not_requested_from_pypi(project, monkeypatch):
    project.write_file("private_net-1.0.dist-info/METADATA", "Name: private-net\nVersion: 1.0\n")
    project.write_file(
        "private_net-1.0.dist-info/direct_url.json", '{"url": "file:///private-net"}'
    )
    monkeypatch.syspath_prepend(project.root)
    packages = {"private-net": "1.0", "numpy": f"{np.__version__}+local"}
    dependencies = find_job_dependencies("python", packages, [])
    assert dependencies.direct_packages == ["private-net"]
    assert dependencies.format_install_command().endswith(f"*.whl numpy=={np.__version__}")
