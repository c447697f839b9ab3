"""pytest-xdist, on this machine and over a socket."""

import re
import shutil
from contextlib import ExitStack

import pytest

from plugin.helpers import (
    COVERAGE_CASE_ID,
    GATE_TEST,
    read_record_files,
    run_gate,
    start_process,
    write_python_model,
)
from support import MODEL_SHA256, REPOSITORY


def test_two_workers_match_a_serial_run_and_keep_each_spec_together(gate):
    shutil.copy(REPOSITORY / "conftest.py", gate.root)
    gate.write_file("verification/test_gate.py", GATE_TEST.format(preamble="", body="pass"))
    gate.write_valid_tables(row_count=400, outputs=("y", "z"))
    for stem, outputs in {"a": ["y"], "b": ["y", "z"], "c": ["z"]}.items():
        gate.write_spec(stem, outputs=outputs)
    assert run_gate(gate, "verification") == (0, "certified")
    serial, serial_records = gate.read_results(), read_record_files(gate)
    shutil.rmtree(gate.root / "reports")

    completed = gate.run_pytest("verification", "-n", "2", "-v")
    assert completed.returncode == 0
    for key in ("verdict", "cases", "specs", "gate_tests"):
        assert gate.read_results()[key] == serial[key]
    assert read_record_files(gate) == serial_records
    assignments = set(re.findall(r"\[(gw\d)\].*PASSED (specs/\w+\.yaml)", completed.stdout))
    assert len(assignments) == 4
    assert {worker for worker, _ in assignments} == {"gw0", "gw1"}


@pytest.mark.parametrize(
    ("arguments", "conftest", "status"),
    [
        (["-k", "not coverage"], "", 0),
        ([], "def pytest_collection_modifyitems(items):\n    items.pop()", 1),
    ],
)
def test_omission_on_worker_makes_session_incomplete(gate, arguments, conftest, status):
    gate.write_file("conftest.py", conftest)
    assert run_gate(gate, "specs", "-n", "1", *arguments) == (status, "incomplete")


def test_crashing_model_runs_once_and_certifies_nothing(gate):
    write_python_model(gate, "os.system('echo call >> calls'), os._exit(1)")
    gate.write_spec("n", outputs=None, calibration=None, splits=None, no_interval="No labels.")
    assert run_gate(gate, "specs", "-n", "1") == (1, "incomplete")
    assert (gate.root / "calls").read_text().split() == ["call"]
    assert {case["spec"] for case in gate.read_results()["cases"]} == {"n"}
    assert not read_record_files(gate)


def test_socket_workers_receive_approved_record_without_shared_directory(gate, tmp_path_factory):
    gate.write_spec("n")
    assert run_gate(gate) == (0, "certified")
    assert gate.run_cli("approve").returncode == 0
    gate.write_valid_tables(row_count=400, seed=1, scale=2)
    gate.write_spec(model={"sha256": MODEL_SHA256[::-1]})

    checkouts, transports = [tmp_path_factory.mktemp("worker") for _ in range(2)], []
    with ExitStack() as servers:
        for checkout in checkouts:
            without_reports = shutil.ignore_patterns("reports")
            shutil.copytree(gate.root, checkout, ignore=without_reports, dirs_exist_ok=True)
            server = servers.enter_context(
                start_process(checkout, "-u", "-m", "execnet.script.socketserver", "127.0.0.1:0")
            )
            port = re.search(r"'127\.0\.0\.1', (\d+)", server.stdout.readline())[1]
            transports += ["--tx", f"socket=127.0.0.1:{port}//chdir={checkout}"]
        assert run_gate(gate, "-d", *transports, "-o", "testpaths=specs") == (1, "rejected")

    verdicts = {case["id"]: case["verdict"] for case in gate.read_results()["cases"]}
    assert verdicts[COVERAGE_CASE_ID] == "pass"
    assert verdicts["specs/m.yaml::regression[y]"] == "fail"
    assert verdicts["specs/n.yaml::regression[y]"] == "fail"
    assert f"reports/records/m/{MODEL_SHA256[::-1][:12]}.json" in read_record_files(gate)
    assert not any((checkout / "reports").exists() for checkout in checkouts)
