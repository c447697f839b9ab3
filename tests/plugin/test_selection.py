"""A session that omits a case is incomplete. It exits with 0 only for a command-line selection."""

import pytest

from plugin.helpers import (
    COVERAGE_CASE_ID,
    GATE_TEST,
    PASSING_TEST,
    read_record_files,
    run_gate,
    write_previous_results,
    write_undercovered_split,
)

ITEMS_HOOK = "import pytest\ndef pytest_collection_modifyitems(config, items):\n    "
DROP_HOOK = ITEMS_HOOK + "items[:] = [i for i in items if 'coverage' not in i.name]\n"
DESELECT_HOOK = ITEMS_HOOK + "config.hook.pytest_deselected(items=[items.pop()])\n"
MARK_HOOK = ITEMS_HOOK + "[i.add_marker(pytest.mark.{}) for i in items if 'coverage' in i.name]\n"
EXIT_HOOK = "import pytest\ndef {}:\n    pytest.exit('enough', returncode=0)\n"
RESET_STATUS_HOOK = "def pytest_sessionfinish(session):\n    session.exitstatus = 0\n"


@pytest.mark.parametrize(
    "arguments",
    [
        ["specs", "-qk", "not coverage"],
        ["specs/m.yaml::exact_rank[y]"],
        ["specs", "--deselect", COVERAGE_CASE_ID],
    ],
    ids=["keyword", "id", "deselect"],
)
def test_command_line_selection_keeps_exit_status_and_writes_no_record(gate, arguments):
    write_undercovered_split(gate)
    assert run_gate(gate, *arguments) == (0, "incomplete")
    assert COVERAGE_CASE_ID in gate.read_results()["specs"]["m"]["not_run"]
    assert not read_record_files(gate)


def test_last_failed_reruns_only_the_failed_case(gate):
    gate.write_spec("other", splits={"again": {"data": "again.csv", "coverage": "exchangeable"}})
    (gate.root / "specs/again.csv").write_bytes((gate.root / "specs/test.csv").read_bytes())
    write_undercovered_split(gate)
    assert run_gate(gate) == (1, "rejected")
    gate.write_valid_tables(row_count=400)
    assert run_gate(gate, "specs", "--lf") == (0, "incomplete")
    assert [case["id"] for case in gate.read_results()["cases"]] == [COVERAGE_CASE_ID]


@pytest.mark.parametrize(
    ("arguments", "conftest", "status"),
    [
        (["--ignore", "specs/sub"], "", 0),
        (["--ignore-glob=*/n.yaml"], "", 0),
        ([], "collect_ignore = ['specs/sub/n.yaml']", 1),
        (["--ignore=docs"], "collect_ignore = ['specs/sub']", 1),
    ],
)
def test_ignored_spec_makes_session_incomplete(gate, arguments, conftest, status):
    gate.write_file("specs/sub/n.yaml", "conformal: 1\n")
    gate.write_file("conftest.py", conftest)
    assert run_gate(gate, "specs", *arguments) == (status, "incomplete")
    assert gate.read_results()["omissions"] == ["specs/sub/n.yaml did not run."]


def test_ignoring_the_only_spec_fails_despite_passing_tests(project):
    project.write_file("specs/sub/n.yaml", "conformal: 1\n")
    project.write_file("test_other.py", PASSING_TEST)
    project.write_file("conftest.py", "collect_ignore = ['specs/sub']")
    assert run_gate(project, "test_other.py", "specs") == (1, "incomplete")


@pytest.mark.parametrize(
    ("conftest", "arguments"),
    [
        pytest.param("", ["--setup-only"], id="setup only"),
        pytest.param(MARK_HOOK.format("skip"), [], id="skip"),
        pytest.param(MARK_HOOK.format("xfail"), [], id="xfail that passes"),
        pytest.param(MARK_HOOK.format("skip"), ["-k", "y"], id="skip with keyword"),
        pytest.param(DROP_HOOK, [], id="dropped"),
        pytest.param(DROP_HOOK, ["test_other.py::test_other"], id="dropped with node id"),
        pytest.param(DROP_HOOK, ["--lf"], id="dropped with last failed"),
        pytest.param(DESELECT_HOOK, [], id="deselected by a hook"),
        pytest.param(ITEMS_HOOK + "items.clear()\n" + RESET_STATUS_HOOK, [], id="status reset"),
        pytest.param(EXIT_HOOK.format("pytest_runtest_teardown()"), [], id="exit"),
    ],
)
def test_unrequested_omission_fails_session(gate, conftest, arguments):
    gate.write_file("test_other.py", PASSING_TEST)
    gate.write_file("conftest.py", conftest)
    assert run_gate(gate, "specs", *arguments) == (1, "incomplete")
    assert not read_record_files(gate)


def test_skipped_specs_directory_fails_despite_passing_tests(gate):
    gate.write_file("test_other.py", PASSING_TEST)
    gate.write_file("specs/conftest.py", "import pytest\npytest.importorskip('missing_module')")
    assert run_gate(gate, ".") == (1, "incomplete")


def test_selection_in_addopts_fails_session(gate):
    gate.write_file("pytest.ini", "[pytest]\naddopts = -k 'not coverage'\n")
    assert run_gate(gate) == (1, "incomplete")


@pytest.mark.parametrize(
    "conftest",
    [MARK_HOOK.format("xfail"), RESET_STATUS_HOOK, EXIT_HOOK.format("pytest_sessionfinish()")],
)
def test_no_hook_turns_a_rejection_into_success(gate, conftest):
    write_undercovered_split(gate)
    gate.write_file("conftest.py", conftest)
    write_previous_results(gate)
    assert run_gate(gate) == (1, "rejected")


@pytest.mark.parametrize(
    ("path", "text", "arguments"),
    [
        ("conftest.py", "raise RuntimeError", ["specs"]),
        ("conftest.py", "def pytest_configure():\n    raise RuntimeError", ["specs"]),
        ("conftest.py", EXIT_HOOK.format("pytest_sessionstart()"), ["specs"]),
        ("conftest.py", EXIT_HOOK.format("pytest_collection()"), ["verification"]),
        ("specs/conftest.py", "raise RuntimeError", ["."]),
        ("test_broken.py", "import missing_module", ["."]),
        ("conftest.py", "", ["specs", "missing.yaml"]),
    ],
)
def test_aborted_session_invalidates_previous_results(gate, path, text, arguments):
    write_previous_results(gate)
    gate.write_file("verification/test_other.py", PASSING_TEST)
    gate.write_file(path, text)
    status, verdict = run_gate(gate, *arguments)
    assert status != 0
    assert verdict == "incomplete"
    summary = gate.root / "reports/summary.md"
    assert not summary.exists() or "incomplete" in summary.read_text().lower()


@pytest.mark.parametrize("option", ["--collect-only", "--fixtures"])
def test_listing_option_keeps_previous_results(gate, option):
    write_previous_results(gate)
    assert run_gate(gate, "specs", option) == (0, "certified")
    assert gate.read_results()["specs"] == {}


def test_aborted_session_without_specs_keeps_previous_results(gate):
    write_previous_results(gate)
    gate.write_file("tests/conftest.py", "raise RuntimeError")
    assert run_gate(gate, "tests") == (4, "certified")


@pytest.mark.parametrize(
    ("preamble", "body", "expected"),
    [
        ("", "pass", (0, "certified")),
        ("", "assert False", (1, "rejected")),
        ("", "pytest.xfail()", (1, "incomplete")),
        ("@pytest.mark.parametrize('', [])", "pass", (1, "incomplete")),
        ("pytest.importorskip('missing_module')", "pass", (1, "incomplete")),
    ],
)
def test_marked_tests_are_part_of_the_gate(gate, preamble, body, expected):
    gate.write_file("checks/test_gate.py", GATE_TEST.format(preamble=preamble, body=body))
    assert run_gate(gate, "checks", "specs", "--strict-markers") == expected


def test_unmarked_failure_fails_pytest_but_not_the_model(gate):
    gate.write_file("test_other.py", "def test_other():\n    assert False\n")
    assert run_gate(gate, ".") == (1, "certified")
