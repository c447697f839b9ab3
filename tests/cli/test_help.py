import os

import pytest


@pytest.mark.parametrize("name", ["init", "plan", "approve", "schema"])
def test_each_command_is_listed_and_has_an_example(invoke_cli, name):
    assert name in invoke_cli("--help").stdout
    assert f"example:\n  pytest-conformal {name} " in invoke_cli(name, "--help").stdout


def test_version_matches_recorded_version(project):
    project.write_valid_tables(row_count=200)
    project.write_spec()
    recorded_version = project.certify().record_data.versions["pytest-conformal"]
    assert project.run_cli("--version").stdout.strip() == recorded_version


def test_missing_command_prints_usage(invoke_cli):
    result = invoke_cli()
    assert result.exit_status == 2
    assert result.stderr.startswith("usage: pytest-conformal")


def test_help_does_not_import_large_packages(project):
    result = project.run_cli("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stdout.splitlines()}
    assert "argparse" in imported_modules
    assert not imported_modules & {"numpy", "pydantic", "pytest"}
