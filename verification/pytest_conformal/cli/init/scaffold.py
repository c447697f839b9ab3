"""The configuration files that `pytest verification/` and CI require in a repository."""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pytest_conformal.cli.init.dependencies import JobDependencies
from pytest_conformal.cli.init.wheel import build_wheel
from pytest_conformal.errors import InputError, format_list
from pytest_conformal.io.files import format_path
from pytest_conformal.plugin.discovery import GATE_DIRECTORY
from pytest_conformal.records.store import SESSION_FILENAMES

_GATE_PATH = Path(GATE_DIRECTORY)
_GITHUB_WORKFLOW = Path(".github/workflows/conformal.yml")
_GITLAB_PIPELINE = Path(".gitlab-ci.yml")
_GITLAB_INCLUDE = Path(".gitlab/conformal.yml")
_SESSION_OUTPUTS = (*SESSION_FILENAMES, "junit.xml", "records")
_CONFTEST_TEMPLATE = '''\
"""Makes `pytest verification/` run the specs in specs/ too."""

from pathlib import Path

import pytest

from pytest_conformal.plugin import add_specs

ROOT = Path(__file__).resolve().parents[{depth}]


@pytest.hookimpl(tryfirst=True)
def pytest_collection(session):
    add_specs(session.config, ROOT / "specs", whenever=ROOT / "verification")
'''
_PYTEST_INI = """\
# Makes this directory pytest's rootdir, so that reports/ is found from any working directory.
[pytest]
required_plugins = pytest-conformal
"""
# The files that define pytest's rootdir, and the section that each must contain to do so.
_ROOTDIR_FILES = dict.fromkeys(["pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml"], "")
_ROOTDIR_FILES |= {"pyproject.toml": "", "tox.ini": "[pytest]", "setup.cfg": "[tool:pytest]"}


def find_reports_directory() -> Path:
    """A configuration file in verification/ makes that the rootdir of `pytest verification/`."""
    return _GATE_PATH / "reports" if _is_rootdir(_GATE_PATH) else Path("reports")


def build_missing_files(
    ci_provider: str | None, dependencies: JobDependencies
) -> dict[Path, bytes]:
    if ci_provider is None:
        has_gitlab_job = _GITLAB_INCLUDE.exists() or _contains_text(
            _GITLAB_PIPELINE, "pytest_conformal"
        )
        ci_provider = "gitlab" if has_gitlab_job else "github"
    reports_directory = find_reports_directory()
    texts = _build_conftest_files()
    if not _is_rootdir(Path()) and not _is_rootdir(_GATE_PATH):
        texts[Path("pytest.ini")] = _PYTEST_INI
    texts[reports_directory / ".gitignore"] = _render_gitignore(reports_directory)
    if ci_provider == "github":
        texts[_GITHUB_WORKFLOW] = _render_job("workflow.yml", reports_directory, dependencies)
    elif ci_provider == "gitlab" and not _contains_text(_GITLAB_PIPELINE, "pytest_conformal"):
        job_path = _GITLAB_INCLUDE if _GITLAB_PIPELINE.exists() else _GITLAB_PIPELINE
        texts[job_path] = _render_job("gitlab.yml", reports_directory, dependencies)
    files = {path: text.encode() for path, text in texts.items() if not os.path.lexists(path)}
    if ci_provider != "none" and not any(_GATE_PATH.glob("vendor/pytest_conformal-*.whl")):
        name, content = build_wheel()
        files[_GATE_PATH / "vendor" / name] = content
    return files


def write_new_files(files: dict[Path, bytes]) -> list[Path]:
    """Write all `files` or none, so that the command can be retried after a failure."""
    written_paths: list[Path] = []
    try:
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                written_paths.append(path)
                file.write(content)
    except OSError as error:
        for written_path in written_paths:
            written_path.unlink()
        raise InputError(
            f"cannot create {error.filename or path}: {error.strerror}. Nothing was written. "
            "Make its directory writable, or rename the file that already has this path.",
            code="init-write-failed",
        ) from None
    return written_paths


def iter_ci_notices(required_paths: Sequence[Path], dependencies: JobDependencies) -> Iterator[str]:
    if unavailable := dict.fromkeys(map(format_path, _find_unavailable_paths(required_paths))):
        yield (
            f"Unavailable in CI: {format_list(unavailable)} "
            "(outside this directory, or ignored by Git)."
        )
    if _GITLAB_INCLUDE in required_paths:
        yield f"Add `include: {_GITLAB_INCLUDE.as_posix()}` to {_GITLAB_PIPELINE}."
    command = dependencies.format_install_command()
    job_paths = (_GITHUB_WORKFLOW, _GITLAB_PIPELINE, _GITLAB_INCLUDE)
    if not any(_contains_text(path, command) for path in job_paths):
        if dependencies.extras or dependencies.index_pins:
            yield f"The existing CI job was not changed. For this spec, have it run: {command}"
    elif dependencies.index_pins:
        yield (
            f"The CI job installs {' '.join(dependencies.index_pins)} from PyPI. "
            "If one of these is a private package, configure its index in the job."
        )
    if dependencies.direct_packages:
        yield (
            f"Have the CI job install {format_list(dependencies.direct_packages, 50)}, which the "
            "model imports, from the same path or URL as in this environment."
        )


def _render_job(template_name: str, reports_directory: Path, dependencies: JobDependencies) -> str:
    text = Path(__file__).with_name(template_name).read_text(encoding="utf-8")
    text = text.replace("PYTHON", f"{sys.version_info.major}.{sys.version_info.minor}")
    text = text.replace("REPORTS", reports_directory.as_posix())
    return text.replace("INSTALL_COMMAND", dependencies.format_install_command())


def _find_unavailable_paths(paths: Sequence[Path]) -> list[Path]:
    """Return the paths that a clone of the repository would not contain."""
    external_paths = [path for path in paths if not path.resolve().is_relative_to(Path.cwd())]
    stdin = b"\0".join(bytes(path) for path in paths if path not in external_paths)
    stdout = b""
    with suppress(OSError):
        command = ["git", "check-ignore", "-z", "--stdin"]
        stdout = subprocess.run(command, input=stdin, capture_output=True).stdout
    return external_paths + [Path(os.fsdecode(name)) for name in stdout.split(b"\0") if name]


def _build_conftest_files() -> dict[Path, str]:
    # Before it collects a directory, pytest also loads the conftest.py of each test* subdirectory.
    default_path = _GATE_PATH / "conftest.py"
    fallback_path = _GATE_PATH / "test_conformal" / "conftest.py"
    conftest_paths = (Path("conftest.py"), default_path, fallback_path)
    if any(_contains_text(path, "add_specs(") for path in conftest_paths):
        return {}
    if not os.path.lexists(default_path):
        return {default_path: _CONFTEST_TEMPLATE.format(depth=1)}
    if os.path.lexists(fallback_path):
        raise InputError(
            f"{default_path} and {fallback_path} both exist. Add this to the first, and run "
            f"`init` again:\n\n{_CONFTEST_TEMPLATE.format(depth=1)}",
            code="init-conftest-exists",
        )
    docstring = '"""A package, so that its conftest does not shadow the parent\'s conftest."""\n'
    return {
        fallback_path: _CONFTEST_TEMPLATE.format(depth=2),
        fallback_path.with_name("__init__.py"): docstring,
    }


def _render_gitignore(reports_directory: Path) -> str:
    generated_names = (*_SESSION_OUTPUTS, "approved")
    if any(path.name not in generated_names for path in reports_directory.glob("*")):
        return "".join(f"/{name}\n" for name in _SESSION_OUTPUTS)  # other files are the user's
    return "/*\n!/.gitignore\n!/approved/\n"


def _is_rootdir(directory: Path) -> bool:
    return any(
        _contains_text(directory / name, section) for name, section in _ROOTDIR_FILES.items()
    )


def _contains_text(path: Path, text: str) -> bool:
    return path.is_file() and text.encode() in path.read_bytes()
