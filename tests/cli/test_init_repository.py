"""The configuration files that init writes, in repositories with existing files."""

import shutil

import pytest

from cli.example_project import INIT_ARGUMENTS, take_snapshot, write_example_project

USER_CONFTEST = "import pytest\nSIZE = 3\n@pytest.fixture\ndef mesh():\n    return 3\n"
USER_TEST = "from conftest import SIZE\ndef test_mesh(mesh):\n    assert mesh == SIZE\n"
STRICT_PYPROJECT = """
[tool.pytest.ini_options]
testpaths = ["tests"]
addopts = "--strict-markers -m 'not slow'"
markers = ["slow"]
filterwarnings = ["error"]
"""


@pytest.fixture(autouse=True)
def example_project(project):
    write_example_project(project.root)


def test_second_model_adds_one_file(project, invoke_cli):
    assert invoke_cli("init", *INIT_ARGUMENTS).exit_status == 0
    before = take_snapshot(project.root)
    result = invoke_cli("init", *INIT_ARGUMENTS, "--name", "MODEL")
    assert result.error_code == "init-duplicate-name"
    assert "--name" in result.stderr
    assert invoke_cli("init", *INIT_ARGUMENTS, "--name", "second").exit_status == 0
    after = take_snapshot(project.root)
    assert after.pop(project.root / "specs/second.yaml")
    assert after == before
    assert project.run_pytest(".", cwd=project.root / "verification").returncode == 0
    assert list(project.read_results()["specs"]) == ["model", "second"]


@pytest.mark.parametrize(
    "existing_files",
    [
        {"pyproject.toml": STRICT_PYPROJECT, "conftest.py": "", "reports/.gitignore": "*.pdf\n"},
        {"tox.ini": "[pytest]\n", ".github/workflows/conformal.yml": "name: mine\n"},
    ],
)
def test_existing_files_are_preserved_and_gate_runs(project, invoke_cli, existing_files):
    existing_files |= {
        "verification/conftest.py": USER_CONFTEST,
        "verification/test_mesh.py": USER_TEST,
    }
    for name, text in existing_files.items():
        project.write_file(name, text)
    before = take_snapshot(project.root)
    assert invoke_cli("init", *INIT_ARGUMENTS).exit_status == 0
    assert take_snapshot(project.root).items() >= before.items()
    assert not (project.root / "pytest.ini").exists()
    result = project.run_pytest("verification/", "-v")
    assert result.returncode == 0, result.stdout
    assert "test_mesh PASSED" in result.stdout
    assert project.read_results()["specs"]["model"]["verdict"] == "certified"


def test_config_in_verification_changes_reports_directory(project, invoke_cli):
    project.write_file("verification/pytest.ini", "[pytest]\n")
    assert "verification/reports" in invoke_cli("init", *INIT_ARGUMENTS).stdout
    workflow = project.root / ".github/workflows/conformal.yml"
    assert "cat verification/reports/summary.md" in workflow.read_text()
    assert project.run_pytest("verification/").returncode == 0
    assert invoke_cli("approve", "--reports", "verification/reports").exit_status == 0


def test_write_failure_is_rolled_back(project, invoke_cli):
    project.write_file(".github", "a file, where a directory is required")
    before = take_snapshot(project.root)
    assert invoke_cli("init", *INIT_ARGUMENTS).error_code == "init-write-failed"
    assert take_snapshot(project.root) == before


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize("existing_files", [[], ["reports/paper.tex"]])
def test_gitignore_excludes_only_session_outputs(project, invoke_cli, existing_files):
    project.run_process("git", "init")
    project.write_file(".gitignore", "*.onnx\n")
    for name in existing_files:
        project.write_file(name, "")
    assert "Unavailable in CI: model.onnx (" in invoke_cli("init", *INIT_ARGUMENTS).stdout
    for name in ("results.json", "report.html", "records/m/a.json", "approved/m.json"):
        project.write_file(f"reports/{name}", "")
    unignored_paths = project.run_process(
        "git", "ls-files", "--others", "--exclude-standard", "reports"
    ).stdout
    assert unignored_paths.split() == [
        "reports/.gitignore",
        "reports/approved/m.json",
        *existing_files,
    ]
