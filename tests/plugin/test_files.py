"""A session's output files, and the integrity of previous records under failures."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import termios
from contextlib import suppress
from xml.etree import ElementTree

import pytest

from plugin.helpers import (
    COVERAGE_CASE_ID,
    read_record_files,
    run_gate,
    start_process,
    wait_for_file,
    write_python_model,
    write_undercovered_split,
)
from support import MODEL_SHA256

RETRAINED_MODEL = {"sha256": "cd" * 32}
PYTEST_ARGUMENTS = ("-m", "pytest", "specs")
# One session pauses between two writes, until the other has finished or waits for the lock.
PAUSING_CONFTEST = """
import os, pathlib, sys, time

def pytest_configure(config):
    if config.getini("python_files") == ["slow"]:
        sys.addaudithook(pause_before_rename)
    else:
        sys.addaudithook(signal_lock_wait)

def pause_before_rename(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("summary.md"):
        pathlib.Path("paused").touch()
        while not os.path.exists("resume"):
            time.sleep(0.02)

def signal_lock_wait(event, arguments):
    if event == "fcntl.flock":
        pathlib.Path("resume").touch()
"""


def read_strict_json(path):
    return json.loads(path.read_bytes(), parse_constant=pytest.fail)


def certify_and_approve(project):
    assert run_gate(project) == (0, "certified")
    assert project.run_cli("approve").returncode == 0
    return read_record_files(project)


def require_command(*command):
    if not shutil.which(command[0]) or subprocess.run([*command, "true"]).returncode:
        pytest.skip(f"{command[0]} is not available")
    return command


def test_session_writes_output_files_and_junit_properties(gate):
    unlabelled = {"outputs": None, "calibration": None, "splits": None}
    gate.write_spec("scaling", no_interval="No labels.", **unlabelled)
    completed = gate.run_pytest("specs", "--junitxml=junit.xml", "-W", "error")
    assert completed.returncode == 0
    assert "skipped" not in completed.stdout
    reports = gate.root / "reports"
    results = read_strict_json(reports / "results.json")
    assert results["specs"]["m"]["record"] == f"records/m/{MODEL_SHA256[:12]}.json"
    for name, verdict in {"m": "certified", "scaling": "no-interval"}.items():
        assert results["specs"][name]["verdict"] == verdict
        assert read_strict_json(reports / results["specs"][name]["record"])["verdict"] == verdict
    filenames = {path.name for path in reports.iterdir()}
    assert filenames == {"metrics.json", "records", "report.html", "results.json", "summary.md"}

    case = ElementTree.parse(gate.root / "junit.xml").find(".//testcase[@name='coverage[test-y]']")
    properties = {element.get("name"): element.get("value") for element in case.iter("property")}
    figures = next(case["figures"] for case in results["cases"] if case["id"] == COVERAGE_CASE_ID)
    assert (properties["verdict"], properties["code"]) == ("pass", "coverage-pass")
    for key in ("covered", "total", "coverage", "band", "expected_range", "needed_half_width"):
        assert json.loads(properties[key]) == figures[key]


def test_gate_runs_without_the_optional_plugins(gate):
    disable_options = ["-p", "no:html", "-p", "no:xdist", "-p", "no:cacheprovider"]
    assert run_gate(gate, "specs", *disable_options) == (0, "certified")


def test_failure_has_spec_location_and_no_traceback(gate):
    write_undercovered_split(gate)
    completed = gate.run_pytest()
    assert completed.returncode == 1
    case = next(case for case in gate.read_results()["cases"] if case["id"] == COVERAGE_CASE_ID)
    assert case["code"] == "coverage-too-low"
    assert f"\nspecs/m.yaml:11: {case['message']}" in completed.stdout
    assert ".py" not in completed.stdout


@pytest.mark.parametrize("arguments", [[], ["-k", "coverage"]])
def test_one_fault_is_reported_once(gate, arguments):
    gate.write_spec(calibration={"data": "absent.csv"})
    completed = gate.run_pytest("specs", "-rN", *arguments)
    assert (completed.returncode, completed.stdout.count("absent.csv")) == (1, 1)
    assert "1 failed" in completed.stdout
    assert [case["verdict"] for case in gate.read_results()["cases"]] == ["error"]
    assert bool(gate.read_results()["omissions"]) == bool(arguments)


def test_new_hash_on_old_predictions_is_stale_every_time(gate):
    assert run_gate(gate) == (0, "certified")
    previous_records = read_record_files(gate)
    gate.write_spec(model=RETRAINED_MODEL)
    for _ in range(2):
        assert run_gate(gate) == (1, "rejected")
        assert gate.read_results()["cases"][0]["code"] == "model-stale-predictions"
    assert read_record_files(gate) == previous_records


def test_rejected_retrain_replaces_nothing(gate):
    previous_records = certify_and_approve(gate)
    gate.write_valid_tables(row_count=400, seed=1, scale=2)
    gate.write_spec(model=RETRAINED_MODEL)
    assert run_gate(gate) == (1, "rejected")
    failed = [case["check"] for case in gate.read_results()["cases"] if case["verdict"] == "fail"]
    assert failed == ["regression"]
    assert gate.run_cli("approve").returncode == 1
    current_records = read_record_files(gate)
    assert (
        json.loads(current_records.pop("reports/records/m/cdcdcdcdcdcd.json"))["verdict"]
        == "rejected"
    )
    assert current_records == previous_records


@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGINT, 2), (signal.SIGKILL, -9)])
def test_killed_session_is_incomplete_and_keeps_records(gate, signal_number, status):
    write_python_model(
        gate, "os.getenv('HANG') and (pathlib.Path('hung').touch(), time.sleep(3600))"
    )
    previous_records = certify_and_approve(gate)
    options = {
        "env": os.environ | {"HANG": "1"},
        # A shell makes its asynchronous jobs ignore Ctrl-C.
        "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    }
    with start_process(gate.root, *PYTEST_ARGUMENTS, **options) as process:
        wait_for_file(gate.root / "hung", process)
        process.send_signal(signal_number)
        process.communicate(timeout=120)
    assert process.returncode == status
    assert gate.read_results()["verdict"] == "incomplete"
    assert read_record_files(gate) == previous_records
    assert gate.run_cli("approve").returncode == 1


def test_kill_during_record_write_keeps_previous_record(gate):
    previous_records = certify_and_approve(gate)
    kill_statement = "setattr(os, 'fsync', lambda _: os.kill(os.getpid(), 9))"
    gate.write_file("conftest.py", f"import os\ndef pytest_runtest_call():\n    {kill_statement}\n")
    assert run_gate(gate) == (-9, "incomplete")
    assert read_record_files(gate) == previous_records


def test_read_only_directory_fails_session_without_traceback(gate):
    previous_records = certify_and_approve(gate)
    directories = [gate.root / "reports", *(gate.root / "reports").glob("**/")]
    # Permissions apply to root only without the CAP_DAC_OVERRIDE capability.
    drop_privileges = (
        require_command("setpriv", "--bounding-set=-dac_override") if os.geteuid() == 0 else ()
    )
    for directory in directories:
        directory.chmod(0o555)
    completed = gate.run_process(*drop_privileges, sys.executable, *PYTEST_ARGUMENTS)
    for directory in directories:
        directory.chmod(0o755)
    assert completed.returncode == 1
    assert "cannot write reports/" in completed.stdout
    assert "Verdict: incomplete" in completed.stdout
    assert "Traceback" not in completed.stdout
    assert read_record_files(gate) == previous_records


def test_full_disk_fails_session_and_invalidates_previous_results(gate):
    previous_records = certify_and_approve(gate)
    unshare_command = require_command("unshare", "--map-root-user", "--mount")
    script = """
        mkdir disk && mount -t tmpfs -o size=2m tmpfs disk || exit 77
        mv reports/* disk && rm -f disk/report.html disk/summary.md
        cat /dev/zero > disk/filler 2> /dev/null
        "$@" --conformal-reports=disk; status=$?
        rm disk/filler && mv disk/* reports && exit $status
    """
    completed = gate.run_process(
        *unshare_command, "sh", "-c", script, "sh", sys.executable, *PYTEST_ARGUMENTS
    )
    if completed.returncode == 77:
        pytest.skip("a small file system cannot be mounted")
    assert completed.returncode == 1
    assert "No space left on device" in completed.stdout
    assert "Traceback" not in completed.stdout
    assert read_record_files(gate) == previous_records
    assert not list(gate.root.glob("reports/**/.*.tmp"))
    assert gate.run_cli("approve").returncode == 1


def test_full_temporary_directory_makes_session_incomplete(gate):
    unshare_command = require_command("unshare", "--map-root-user", "--mount")
    script = 'mkdir tmp && mount -t tmpfs -o size=16k tmpfs tmp || exit 77; TMPDIR=$PWD/tmp "$@"'
    completed = gate.run_process(
        *unshare_command, "sh", "-c", script, "sh", sys.executable, *PYTEST_ARGUMENTS
    )
    if completed.returncode == 77:
        pytest.skip("a small file system cannot be mounted")
    assert (completed.returncode, gate.read_results()["verdict"]) == (1, "incomplete")
    assert "No space left on device" in gate.read_results()["omissions"][0]
    assert "Traceback" not in completed.stdout
    assert "certification: incomplete" in (gate.root / "reports/report.html").read_text().lower()
    assert not read_record_files(gate)


def test_exception_after_publishing_makes_session_incomplete(gate):
    gate.write_file("conftest.py", "def pytest_unconfigure():\n    raise OSError(28, 'full')\n")
    assert gate.run_pytest().returncode == 1
    assert gate.read_results()["verdict"] == "incomplete"


@pytest.mark.parametrize("statement", ["print({})", "raise ValueError({})"])
def test_model_output_is_truncated_in_reports(gate, statement):
    write_python_model(gate, statement.format("'FIRST' + 'x' * 5_000_000"))
    gate.run_pytest()
    page = (gate.root / "reports/report.html").read_text()
    assert "FIRST" in page
    assert len(page) < 300_000


def test_concurrent_sessions_write_consistent_files(gate):
    gate.write_spec("n", outputs={"y": {"max_half_width": 0.01}})
    gate.write_file("conftest.py", PAUSING_CONFTEST)
    with start_process(
        gate.root, *PYTEST_ARGUMENTS[:2], "specs/m.yaml", "-o", "python_files=slow"
    ) as slow:
        wait_for_file(gate.root / "paused", slow)
        assert gate.run_pytest("specs/n.yaml").returncode == 1
        (gate.root / "resume").touch()
        assert slow.wait(timeout=120) == 0
    verdict = gate.read_results()["verdict"]
    page = (gate.root / "reports/report.html").read_text().lower()
    assert f"certification: {verdict}" in page
    assert verdict in (gate.root / "reports/summary.md").read_text().splitlines()[0].lower()
    assert not list(gate.root.glob("reports/**/.*.tmp"))


@pytest.mark.parametrize(
    ("is_terminal", "ci", "has_progress_bar"),
    [(True, "", True), (True, "true", False), (False, "", False)],
)
def test_progress_shows_only_on_a_terminal_outside_ci(gate, is_terminal, ci, has_progress_bar):
    sleep_once = "os.path.exists('slept') or (pathlib.Path('slept').touch(), time.sleep(1.6))"
    write_python_model(gate, sleep_once)
    reader, writer = pty.openpty() if is_terminal else os.pipe()
    if is_terminal:
        termios.tcsetwinsize(writer, (24, 100))
    options = {"stdout": writer, "stderr": writer, "env": os.environ | {"CI": ci}}
    output = b""
    with start_process(gate.root, *PYTEST_ARGUMENTS, **options):
        os.close(writer)
        with suppress(OSError):  # a pseudoterminal signals EOF with an OSError
            while chunk := os.read(reader, 4096):
                output += chunk
    os.close(reader)
    assert b"Verdict: certified" in output
    assert (b" rows/s" in output) == has_progress_bar
