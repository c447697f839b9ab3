"""Spec discovery, working directories, and the plugin's overhead in projects without specs."""

import shutil
from itertools import groupby
from types import SimpleNamespace

import pytest

from plugin.helpers import COVERAGE_CASE_ID, PASSING_TEST, read_record_files, run_gate
from pytest_conformal.plugin.discovery import is_spec
from support import REPOSITORY

EMPTY_CONFIG = SimpleNamespace(getini=lambda name: [])
INTERLEAVE_CONFTEST = """
import pytest

@pytest.hookimpl(wrapper=True, tryfirst=True)  # as pytest-randomly does
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.name)
    yield
"""
TYPOS = ["comformal", "confromal", "conformla", "confomal", "confirmal", "conformall", "Conformal"]


@pytest.mark.parametrize(
    "content",
    [
        *(f"{key}: 1\n".encode() for key in TYPOS),
        b"# note\n%YAML 1.1\n---\nname: m\r\n'conformal' : 1\r\n",
        b"  name: m\n  conformal: 1\n",
        b'{"name": "m",\n "conformal": 1}',
        b"conformal: 1\nmodel: [unclosed\n",
        b"model: m\noutputs: y\ncalibration: c\nsplits: s\n",
        "conformal: 1\n".encode("utf-8-sig"),
        "conformal: 1\n".encode("utf-16"),
    ],
)
def test_spec_is_recognised(tmp_path, content):
    (path := tmp_path / "a.yml").write_bytes(content)
    assert is_spec(path, EMPTY_CONFIG)


@pytest.mark.parametrize(
    "content",
    [
        *(f"{key}: 1\n".encode() for key in ("conform", "confirm", "informal", "conformance")),
        b"conformal_map: 1\n",
        b"",
        b"# conformal: 1\n",
        b"mapping:\n  conformal: 1\n",
        b"- conformal: 1\n",
        b'{"mapping": {"conformal": true}}',
        b"model: m\noutputs: y\n",
        bytes(range(256)),
    ],
)
def test_other_yaml_is_not_a_spec(tmp_path, content):
    (path := tmp_path / "a.yaml").write_bytes(content)
    assert not is_spec(path, EMPTY_CONFIG)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("extends: _base.yaml\nconfidence: 0.8\n", True),
        ("name: a\nextends: 'sub/middle.yml'  # of two\n", True),
        ('{"extends": "_base.yaml"}', True),
        ("extends:\n  _base.yaml\n", True),
        ("extends: _mispelt.yaml\n", True),
        ("extends: gone.yaml\nsplits: {}\n", True),
        ("extends: default\nrules: {}\n", False),
        ("extends: lint.yaml\nrules: {}\n", False),
        ("extends: gone.yaml\nrules: {}\n", False),
        ("extends: a.yaml\n", False),
        ("services:\n  web:\n    extends: {file: _base.yaml}\n", False),
    ],
)
def test_file_that_extends_a_spec_is_a_spec(project, text, expected):
    base = project.write_file("_base.yaml", "conformal: 1\n")
    project.write_file("sub/middle.yml", "extends: ../_base.yaml\n")
    project.write_file("lint.yaml", "extends: default\n")
    assert is_spec(project.write_file("a.yaml", text), EMPTY_CONFIG) == expected
    assert not is_spec(base, EMPTY_CONFIG)


@pytest.mark.parametrize("arguments", [["specs"], ["specs/_base.yaml", "specs/m.yaml"]])
def test_base_spec_is_not_run(gate, arguments):
    gate.write_spec("_base")
    gate.write_file("specs/m.yaml", "extends: _base.yaml\n")
    assert run_gate(gate, *arguments) == (0, "certified")
    assert list(gate.read_results()["specs"]) == ["m"]


def test_reordered_cases_stay_grouped_by_spec(gate):
    gate.write_spec("n")
    gate.write_file("conftest.py", INTERLEAVE_CONFTEST)
    listing = gate.run_pytest("specs", "--collect-only", "-q").stdout.splitlines()
    paths = [line.partition("::")[0] for line in listing if "::" in line]
    assert len(list(groupby(paths))) == 2


def test_control_characters_are_escaped(gate):
    name = "y\x1b[2J\x07\u202e"
    gate.write_valid_tables(row_count=400, outputs=(name,))
    gate.write_spec(outputs={name: {"max_half_width": 0.01}})
    gate.write_spec("n", outputs=["\x1b]0;absent\x07"])
    completed = gate.run_pytest("specs", "-v", "-rA")
    assert r"width[y\x1b[2J\x07\u202e] FAILED" in completed.stdout
    assert not set(completed.stdout) & set("\x1b\x07\u202e")


def test_invalid_spec_reports_location_and_does_not_block_other_specs(gate):
    text = (gate.root / "specs/m.yaml").read_text()
    gate.write_file("specs/typo.yaml", text.replace("conformal", "confromal"))
    gate.write_file("specs/compose.yaml", "services: {}\n")
    gate.write_file("named.yaml", "services: {}\n")
    gate.write_file("configured/empty.yaml", "")
    gate.write_file("pytest.ini", "[pytest]\nconformal_specs = configured\n")
    completed = gate.run_pytest("specs", "named.yaml", "configured")
    assert completed.returncode == 1
    (error,) = (case for case in gate.read_results()["cases"] if case["spec"] == "typo")
    assert error["code"] == "spec-unknown-key"
    assert error["message"].startswith("specs/typo.yaml:1: confromal: ")
    assert "'conformal'" in error["message"]
    assert error["message"] in completed.stdout
    assert "Traceback" not in completed.stdout
    verdicts = {name: spec["verdict"] for name, spec in gate.read_results()["specs"].items()}
    assert verdicts == {"m": "certified"} | dict.fromkeys(["typo", "named", "empty"], "rejected")


def test_pytest_plugins_entry_does_not_duplicate_cases(gate):
    gate.write_file("conftest.py", "pytest_plugins = ['pytest_conformal']")
    assert gate.run_pytest("specs", "--collect-only", "-q").stdout.count(COVERAGE_CASE_ID) == 1


def test_one_file_runs_without_its_siblings(gate):
    gate.write_file("specs/broken.yaml", "conformal: 1\n")
    assert run_gate(gate, "specs/m.yaml") == (0, "certified")


def test_duplicate_name_is_an_error_and_overwrites_no_record(gate):
    gate.write_spec("z", name="M")
    gate.write_spec("zz", name="a")
    gate.write_spec("a")
    assert run_gate(gate, "specs/zz.yaml", "specs/a.yaml", "specs/m.yaml", "specs/z.yaml")[0] == 1
    errors = [case for case in gate.read_results()["cases"] if case["verdict"] == "error"]
    assert [error["code"] for error in errors] == ["spec-duplicate-name"] * 2
    assert all(text in errors[0]["message"] for text in ("'a'", "specs/zz.yaml"))
    assert all(text in errors[1]["message"] for text in ("'M'", "specs/m.yaml"))
    assert sorted(read_record_files(gate)) == [
        f"reports/records/{name}/abababababab.json" for name in "am"
    ]


def test_symlink_to_specs_directory_does_not_duplicate_cases(gate):
    (gate.root / "link").symlink_to("specs")
    assert run_gate(gate, ".") == (0, "certified")
    names = [case["id"].partition("::")[2] for case in gate.read_results()["cases"]]
    assert len(names) == len(set(names))


def test_specs_that_pytest_skips_make_session_incomplete(gate):
    gate.write_file("pytest.ini", "[pytest]\nconformal_specs = specs\n")
    (gate.root / "specs/gone.yaml").symlink_to("missing.yaml")
    gate.write_file("specs/build/n.yaml", "conformal: 1\n")
    gate.write_file("specs/.ipynb_checkpoints/m.yaml", "conformal: 1\n")
    assert run_gate(gate) == (1, "incomplete")
    assert list(gate.read_results()["specs"]) == ["n", "gone", "m"]


def test_any_working_directory_gives_the_same_ids_and_files(gate, tmp_path_factory):
    assert run_gate(gate, "m.yaml", cwd=gate.root / "specs") == (0, "certified")
    assert COVERAGE_CASE_ID in [case["id"] for case in gate.read_results()["cases"]]
    other_directory = tmp_path_factory.mktemp("other_directory")
    completed = gate.run_pytest(gate.root / "specs", "--conformal-reports=out", cwd=other_directory)
    assert completed.returncode == 0
    assert gate.read_results(other_directory / "out")["cases"] == gate.read_results()["cases"]
    assert gate.run_cli("approve", "--reports", "out", cwd=other_directory).returncode == 0


def test_session_without_specs_writes_nothing_and_imports_no_numpy(gate):
    heavy_modules = "{'numpy', 'scipy', 'mapie', 'pydantic', 'yaml'}"
    statement = f"print('loaded', {heavy_modules} & set(sys.modules))"
    conftest = f"import sys\ndef pytest_unconfigure():\n    {statement}"
    gate.write_file("conftest.py", conftest)
    gate.write_file("test_other.py", PASSING_TEST)
    gate.write_file("compose.yaml", "services: {}\n")
    completed = gate.run_pytest("--ignore=specs", "--disable-plugin-autoload", "-ppytest_conformal")
    assert completed.returncode == 0
    assert "loaded set()" in completed.stdout
    assert not (gate.root / "reports").exists()


@pytest.fixture
def repository_layout(gate):
    (gate.root / "pytest.ini").unlink()
    for name in ("conftest.py", "pyproject.toml"):
        shutil.copy(REPOSITORY / name, gate.root)
    gate.write_file("verification/test_other.py", PASSING_TEST)
    return gate


@pytest.mark.parametrize(
    ("directory", "arguments", "expected_count"),
    [
        (".", ["verification/"], 1),
        (".", [], 1),
        ("verification", ["."], 1),
        (".", ["verification", "specs"], 1),
        (".", ["verification/test_other.py"], 0),
    ],
)
def test_root_conftest_adds_the_specs_once(repository_layout, directory, arguments, expected_count):
    project = repository_layout
    listing = project.run_pytest(
        *arguments, "--collect-only", "-q", cwd=project.root / directory
    ).stdout
    assert listing.count("test_other.py::test_other") == 1
    assert listing.count("m.yaml::coverage[test-y]") == expected_count


def test_gate_without_the_plugin_does_not_pass(repository_layout):
    completed = repository_layout.run_pytest("verification", "-p", "no:pytest_conformal")
    assert completed.returncode == 4
    assert "Missing required plugins: pytest-conformal" in completed.stdout


def test_gate_without_a_spec_does_not_pass(repository_layout):
    repository_layout.write_file(
        "reports/approved/m.json", f'{{"cases": [{{"id": "{COVERAGE_CASE_ID}"}}]}}'
    )
    (repository_layout.root / "specs/m.yaml").unlink()
    completed = repository_layout.run_pytest("verification")
    assert completed.returncode == 4
    (usage_error,) = (line for line in completed.stdout.splitlines() if line.startswith("ERROR: "))
    assert "specs/m.yaml" in usage_error
    assert "specs/m.yaml" in " ".join(repository_layout.read_results()["omissions"])
