"""Conversion of a session's test reports to its verdict, output files and terminal summary."""

import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import replace
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from shutil import get_terminal_size

import pytest

from pytest_conformal.errors import InputError, escape_unprintable
from pytest_conformal.io.files import format_path
from pytest_conformal.plugin.certificate_payload import decode_certificate
from pytest_conformal.plugin.collection import Declarations, DeclaredSpec
from pytest_conformal.plugin.discovery import get_reports_directory
from pytest_conformal.plugin.html import HtmlReportPlugin
from pytest_conformal.publishing import (
    IN_PROGRESS_REASON,
    collect_provenance,
    invalidate_results,
    publish_session,
)
from pytest_conformal.records.cases import REJECTING_VERDICTS
from pytest_conformal.records.certificate import Certificate
from pytest_conformal.records.codec import decode_message, read_versioned_json
from pytest_conformal.records.results import RESULTS_FORMAT, GateSession
from pytest_conformal.records.store import REPORT_FILENAME, RESULTS_FILENAME, RecordStore
from pytest_conformal.report.terminal import render_terminal_lines

_COMPLETED_EXIT_CODES = (
    pytest.ExitCode.OK,
    pytest.ExitCode.TESTS_FAILED,
    pytest.ExitCode.NO_TESTS_COLLECTED,
)


class OutcomeTracker:
    """Compares the declared cases and gate tests with the outcomes that pytest reported."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.declarations = Declarations()
        self._certificates: dict[str, Certificate] = {}  # by spec path
        self._called_ids: set[str] = set()  # the cases whose `runtest` was called
        self._outcomes: dict[str, set[str]] = {}  # over all phases and reruns: pass, fail, skip

    def merge_worker_declarations(self, message: str) -> None:
        self.declarations.merge(decode_message(message, Declarations))

    def record_report(self, report: pytest.TestReport) -> None:
        outcomes = self._outcomes.setdefault(report.nodeid, set())
        if report.skipped or hasattr(report, "wasxfail"):
            outcomes.add("skip")
        elif report.failed or report.when == "call":
            outcomes.add("fail" if report.failed else "pass")
        if (payload := getattr(report, "conformal", None)) is not None:
            self._called_ids.add(report.nodeid)
        if payload:
            certificate = decode_certificate(payload, self._config)
            # If a spec runs twice, a pass does not override a rejection.
            if certificate.verdict == "rejected" or certificate.path not in self._certificates:
                self._certificates[certificate.path] = certificate

    def build_gate_session(self, incomplete_reasons: list[str]) -> GateSession:
        certificates = {
            path: self._select_executed_cases(certificate)
            for path, certificate in self._certificates.items()
        }
        for node_id, spec in self.declarations.specs.items():
            spec = spec or DeclaredSpec(PurePosixPath(node_id).stem, node_id, [])
            if spec.path not in certificates:
                certificates[spec.path] = Certificate(
                    spec.name,
                    spec.path,
                    not_run_ids=tuple(spec.case_ids),
                    renamed_from=spec.renamed_from,
                )
        gate_tests = {
            node_id: self._get_outcome(node_id) for node_id in self.declarations.gate_test_ids
        }
        not_run_ids = {node_id for node_id, outcome in gate_tests.items() if outcome == "not run"}
        return GateSession(
            certificates=_deduplicate_names(list(certificates.values())),
            gate_tests=gate_tests,
            incomplete_reasons=incomplete_reasons,
            is_trusted=not incomplete_reasons and not_run_ids <= self.declarations.deselected_ids,
        )

    def has_unrequested_omissions(self, gate_session: GateSession) -> bool:
        """Whether anything did not run that the command line did not deselect."""
        not_run_ids = {
            escape_unprintable(node_id)
            for certificate in gate_session.certificates
            for node_id in certificate.not_run_ids
            or (() if certificate.cases else [certificate.path])
        }
        return not (gate_session.is_trusted and not_run_ids <= self.declarations.deselected_ids)

    def _get_outcome(self, node_id: str) -> str:
        outcomes = self._outcomes.get(node_id, set())
        return "fail" if "fail" in outcomes else "pass" if outcomes == {"pass"} else "not run"

    def _select_executed_cases(self, certificate: Certificate) -> Certificate:
        """A rejection counts regardless of pytest's outcome. A pass requires pytest's pass too."""
        cases = certificate.cases
        rejecting_ids = [case.id for case in cases if case.verdict in REJECTING_VERDICTS]
        called_ids = {
            case_id
            for case_id in (*certificate.blocked_ids, *rejecting_ids)
            if escape_unprintable(case_id) in self._called_ids
        }
        passed_ids = {
            case.id for case in cases if self._get_outcome(escape_unprintable(case.id)) == "pass"
        }
        return certificate.select_cases(passed_ids | called_ids)


class SessionFinalizer:
    """Invalidates the previous results on construction, and publishes the new ones at the end."""

    def __init__(self, session: pytest.Session) -> None:
        self.tracker = OutcomeTracker(session.config)
        self.incomplete_reasons: list[str] = []
        self._session = session
        self._store = RecordStore(get_reports_directory(session.config))
        self._start_time = datetime.now(UTC)
        self._is_published = False
        invalidate_results(self._store, IN_PROGRESS_REASON)
        self._html_report = HtmlReportPlugin(session)

    def build_gate_session(
        self, collection_errors: Sequence[pytest.CollectReport], missing_specs: Mapping[str, str]
    ) -> GateSession:
        """`missing_specs` maps the name of each approved spec that no longer exists to its path."""
        config, reasons = self._session.config, list(dict.fromkeys(self.incomplete_reasons))
        reasons += [f"{report.nodeid} could not be collected." for report in collection_errors]
        if self._session.exitstatus not in _COMPLETED_EXIT_CODES and not collection_errors:
            reasons.append("The pytest session was interrupted.")
        self._html_report.gate_session = gate_session = self.tracker.build_gate_session(reasons)
        command = shlex.join(["pytest", *map(str, config.invocation_params.args)])
        gate_session.provenance = collect_provenance(
            command, self._start_time, config.rootpath, self._store.directory
        )
        collected_names = {
            name
            for certificate in gate_session.certificates
            for name in (certificate.name, certificate.renamed_from)
        }
        gate_session.incomplete_reasons += [
            f"{name} is approved, but {path} no longer contains that spec. Restore it, or run "
            f"`pytest-conformal approve --withdraw {shlex.quote(name)}`."
            for name, path in missing_specs.items()
            if name not in collected_names
        ]
        return gate_session

    def record_failure(self, gate_session: GateSession, error: BaseException) -> None:
        """For an exception while other plugins write their files."""
        gate_session.incomplete_reasons.append(_describe_failure(error))
        gate_session.is_trusted = False
        self._html_report.discard_report()

    def invalidate_results(self, error: BaseException) -> None:
        invalidate_results(self._store, _describe_failure(error))

    def publish_results(self, gate_session: GateSession) -> bool:
        """Write the output files, and return whether pytest must exit with a failure."""
        try:
            publish_session(gate_session, self._store, self._html_report.read_report())
            self._is_published = True
        except InputError as error:
            gate_session.incomplete_reasons.append(str(error))
        return (
            gate_session.verdict == "rejected"
            or bool(gate_session.incomplete_reasons)
            or self.tracker.has_unrequested_omissions(gate_session)
        )

    def print_summary(self, terminal: pytest.TerminalReporter) -> None:
        if not (gate_session := self._html_report.gate_session):
            return
        terminal.section("conformal")
        for line, color in render_terminal_lines(gate_session, get_terminal_size().columns):
            terminal.line(line, **{color: True} if color else {})
        if self._is_published:
            report_path = format_path(self._store.directory / REPORT_FILENAME)
            terminal.line(escape_unprintable(f"Report: {report_path}"))


def invalidate_existing_results(reports_directory: Path, reason: str) -> None:
    """For a session that failed before collection. Writes nothing unless a results file exists."""
    required_keys = ("verdict", "specs", "cases")
    with suppress(InputError):
        results_path = reports_directory / RESULTS_FILENAME
        read_versioned_json(results_path, "a results file", required_keys, RESULTS_FORMAT)
        invalidate_results(RecordStore(reports_directory), reason)


def _describe_failure(error: BaseException) -> str:
    if isinstance(error, pytest.UsageError):
        return str(error)
    if not isinstance(error, OSError):
        return f"The pytest session ended with {type(error).__name__}."
    return (
        f"pytest could not write a file: {error}. Free disk space, or set TMPDIR to another "
        "temporary directory."
    )


def _deduplicate_names(certificates: list[Certificate]) -> list[Certificate]:
    """A name determines a record's path, so a spec that loaded has priority for its name."""
    by_name: dict[str, Certificate] = {}
    for certificate in sorted(certificates, key=lambda item: (not item.model_sha256, item.path)):
        if certificate.name in by_name:
            certificate = replace(certificate, name=certificate.path)
        by_name[certificate.name] = certificate
    return sorted(by_name.values(), key=lambda certificate: certificate.path)
