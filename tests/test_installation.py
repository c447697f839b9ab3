"""Install the package outside the checkout, without network access, and run it."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
import yaml

from cli.example_project import INIT_ARGUMENTS, write_example_project
from support import REPOSITORY

PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
OFFLINE_OPTIONS = ("--no-index", "--no-deps", "--no-build-isolation")


@pytest.fixture
def source_directory(tmp_path_factory):
    """A copy of the repository's package and top-level files."""
    directory = tmp_path_factory.mktemp("source")
    ignore_caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(REPOSITORY / "verification", directory / "verification", ignore=ignore_caches)
    for path in REPOSITORY.iterdir():
        if path.is_file() and path.name != ".git":
            shutil.copy(path, directory)
    return directory


@pytest.fixture
def bin_directory(tmp_path_factory, monkeypatch):
    """The bin directory of a new environment, with symlinks to all other installed packages."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    directory = tmp_path_factory.mktemp("environment")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory], check=True)
    (site_packages,) = directory.glob("lib/python*/site-packages")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if "pytest_conformal" not in package.name and package.name != "__pycache__":
            (site_packages / package.name).symlink_to(package)
    return directory / "bin"


def run_checked(project, *command, **options):
    result = project.run_process(*command, **options)
    assert result.returncode == 0, result.stdout
    return result.stdout


def install_package(project, bin_directory, requirement):
    run_checked(
        project, bin_directory / "python", *PIP[1:], "install", *OFFLINE_OPTIONS, requirement
    )


def assert_certifies_example_project(project, bin_directory):
    write_example_project(project.root)
    run_checked(project, bin_directory / "pytest-conformal", "init", *INIT_ARGUMENTS)
    project.write_file("verification/__init__.py", "raise ImportError('not the gate')\n")
    run_checked(project, bin_directory / "python", "-m", "pytest", "specs/")
    assert project.read_results()["specs"]["model"]["verdict"] == "certified"
    run_checked(project, bin_directory / "pytest-conformal", "approve")
    script = "import pytest_conformal; print(pytest_conformal.__file__)"
    assert run_checked(project, bin_directory / "python", "-c", script).startswith(
        str(bin_directory.parent)
    )


def test_install_from_built_wheel(project, source_directory, bin_directory):
    run_checked(
        project,
        *PIP,
        "wheel",
        *OFFLINE_OPTIONS,
        "--wheel-dir",
        source_directory / "dist",
        source_directory,
    )
    (wheel,) = source_directory.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert all(name.startswith(("pytest_conformal/", "pytest_conformal-")) for name in names)
    install_package(project, bin_directory, wheel)
    assert_certifies_example_project(project, bin_directory)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_install_from_git_url(project, source_directory, bin_directory):
    git = (
        "git",
        "-C",
        source_directory,
        "-c",
        "user.name=Test",
        "-c",
        "user.email=test@example.org",
    )
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        run_checked(project, *git, *step)
    install_package(project, bin_directory, f"git+{source_directory.as_uri()}")
    assert_certifies_example_project(project, bin_directory)


def test_generated_workflow_steps_succeed(project, bin_directory):
    write_example_project(project.root)
    assert project.run_cli("init", *INIT_ARGUMENTS).returncode == 0
    workflow = yaml.safe_load((project.root / ".github/workflows/conformal.yml").read_bytes())
    # The symlinked pytest has no script in this environment.
    (bin_directory / "pytest").write_text('#!/bin/sh\nexec python -m pytest "$@"\n')
    (bin_directory / "pytest").chmod(0o755)
    environment = {
        "PATH": f"{bin_directory}{os.pathsep}{os.environ['PATH']}",
        "PIP_NO_INDEX": "1",
        "GITHUB_STEP_SUMMARY": "job-page.md",
    }
    for step in workflow["jobs"]["certify"]["steps"]:
        if "run" in step:
            run_checked(project, "sh", "-ec", step["run"], env=environment)
    assert project.read_results()["verdict"] == "certified"
    assert "certified" in (project.root / "job-page.md").read_text(encoding="utf-8").lower()
