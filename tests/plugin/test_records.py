"""Which records remain loadable after a pytest session."""

import json
import sys

import pytest

from plugin.helpers import (
    GATE_TEST,
    read_record_files,
    run_gate,
    write_python_model,
    write_undercovered_split,
)
from pytest_conformal import InputError, load_record
from support import MODEL_SHA256

RECORD_PATH = f"reports/records/m/{MODEL_SHA256[:12]}.json"
PEAK_MEMORY_CONFTEST = """
import tracemalloc
def pytest_sessionstart():
    import pytest_conformal.plugin.nodes, mapie.regression
    tracemalloc.start()
def pytest_collection_finish():
    print("peak", tracemalloc.get_traced_memory()[1])
"""


def is_record_loadable(project):
    try:
        load_record(project.root / RECORD_PATH, MODEL_SHA256)
    except InputError:
        return False
    return True


@pytest.fixture
def certified_project(gate):
    gate.write_record()
    assert is_record_loadable(gate)
    return gate


def test_failed_gate_test_withdraws_record(certified_project):
    certified_project.write_file(
        "specs/test_gate.py", GATE_TEST.format(preamble="", body="assert False")
    )
    assert run_gate(certified_project) == (1, "rejected")
    assert not is_record_loadable(certified_project)
    assert certified_project.read_results()["specs"]["m"]["record"] is None


@pytest.mark.parametrize(
    ("text", "arguments", "is_record_written"),
    [
        (GATE_TEST.format(preamble="", body="pytest.skip()"), [], False),
        ("import missing_module", ["--continue-on-collection-errors"], False),
        (GATE_TEST.format(preamble="", body="pass"), ["-k", "not test_gate"], True),
    ],
    ids=["skipped", "broken", "deselected"],
)
def test_untrusted_session_writes_no_record(gate, text, arguments, is_record_written):
    gate.write_file("specs/test_gate.py", text)
    assert run_gate(gate, "specs", *arguments)[1] == "incomplete"
    assert is_record_loadable(gate) == is_record_written


@pytest.mark.parametrize(
    ("name", "text"), [("test.csv", "x,y\n1,2\n"), ("cal.csv", None), ("m.yaml", "conformal: [")]
)
def test_error_withdraws_previous_record_until_fixed(certified_project, name, text):
    path = certified_project.root / "specs" / name
    original_content = path.read_bytes()
    path.write_text(text) if text else path.unlink()
    assert run_gate(certified_project) == (1, "rejected")
    assert not is_record_loadable(certified_project)
    path.write_bytes(original_content)
    assert run_gate(certified_project) == (0, "certified")
    assert is_record_loadable(certified_project)
    assert len(list((certified_project.root / "reports/records/m").iterdir())) == 1


def test_rejection_in_partial_session_withdraws_previous_record(certified_project):
    write_undercovered_split(certified_project)
    assert run_gate(certified_project, "specs", "-k", "coverage") == (1, "rejected")
    assert not is_record_loadable(certified_project)


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
@pytest.mark.parametrize(
    "exit_expression", ["__import__('ctypes').CDLL(None).exit(0)", "os._exit(0)"]
)
def test_model_that_exits_process_fails_session(gate, exit_expression, workers):
    write_python_model(gate, exit_expression)
    completed = gate.run_pytest("specs", workers, "--max-worker-restart=0")
    assert completed.returncode == 1
    assert "Fortran STOP" in completed.stdout
    assert gate.read_results()["verdict"] == "incomplete"
    assert not read_record_files(gate)


@pytest.mark.parametrize("exit_expression", ["ctypes.CDLL(None).exit", "os._exit", "saved_exit"])
def test_exit_is_not_trapped_in_forked_child_or_after_context(project, exit_expression):
    script = f"""
import ctypes, os
from pytest_conformal.exits import trap_process_exit
original_exit = os._exit
with trap_process_exit(), trap_process_exit():
    saved_exit = os._exit
    if not os.fork():
        {exit_expression}(0)
    assert os.wait()[1] == 0
assert os._exit is original_exit
{exit_expression}(7)
"""
    completed = project.run_process(sys.executable, "-c", script)
    assert (completed.returncode, completed.stdout) == (7, "")


def test_previous_records_are_not_fully_loaded(certified_project):
    certified_project.write_file("conftest.py", PEAK_MEMORY_CONFTEST)
    record = json.loads((certified_project.root / RECORD_PATH).read_bytes())
    text = json.dumps(record | {"errors": {"y": [0.5] * 200_000}}, indent=1)
    for index in range(20):
        certified_project.write_file(f"reports/records/m/{index:012}.json", text)
    listing = certified_project.run_pytest("specs", "--collect-only").stdout
    assert int(listing.partition("peak ")[2].split()[0]) < 30e6  # 130 MB if fully loaded


def test_unreadable_spec_withdraws_record_with_custom_name(gate):
    gate.write_spec(name="custom")
    assert run_gate(gate) == (0, "certified")
    gate.write_file("specs/m.yaml", "conformal: [")
    assert run_gate(gate) == (1, "rejected")
    assert not read_record_files(gate)


def test_model_that_exits_process_fails_certify(gate):
    write_python_model(gate, "__import__('ctypes').CDLL(None).exit(0)")
    gate.write_file("reports/results.json", '{"verdict": "certified"}')
    script = "from pytest_conformal import certify; certify('specs/m.yaml', 'reports')"
    assert gate.run_process(sys.executable, "-c", script).returncode == 1
    assert gate.read_results()["verdict"] == "incomplete"
