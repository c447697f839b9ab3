"""Writes a session's files, in an order that never exposes a stale or unverified verdict."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from pytest_conformal.errors import InputError
from pytest_conformal.io.files import get_relative_path
from pytest_conformal.records.certificate import Certificate
from pytest_conformal.records.results import GateSession, Provenance
from pytest_conformal.records.store import (
    METRICS_FILENAME,
    REPORT_FILENAME,
    RESULTS_FILENAME,
    SUMMARY_FILENAME,
    RecordStore,
    format_record_path,
)
from pytest_conformal.records.tracker_metrics import serialize_metrics
from pytest_conformal.report.markdown import render_markdown
from pytest_conformal.report.page import render_document

IN_PROGRESS_REASON = "The run is in progress, or was terminated."


def publish_session(
    session: GateSession, store: RecordStore, report_html: str | None = None
) -> None:
    """Write the records, then the reports. `report_html` is pytest-html's page, if it made one."""
    contents = {
        REPORT_FILENAME: report_html or render_document(session),
        SUMMARY_FILENAME: render_markdown(session),
        METRICS_FILENAME: serialize_metrics(session),
        RESULTS_FILENAME: session.serialize_results(),
    }
    try:
        with store.lock():
            _mark_incomplete(store, IN_PROGRESS_REASON)
            _replace_records(session, store)
            for filename, content in contents.items():
                store.write_file(filename, content)
    except InputError as error:
        invalidate_results(store, str(error))
        raise


def publish_certificate(certificate: Certificate, store: RecordStore) -> None:
    """Publish a session of one spec, whose path is relative to the working directory."""
    provenance = collect_provenance("certify()", datetime.now(UTC), Path.cwd(), store.directory)
    publish_session(GateSession([certificate], provenance=provenance), store)


@contextmanager
def mark_in_progress(store: RecordStore | None, spec_path: Path | None) -> Iterator[None]:
    """Invalidate the stored results, and publish a rejection if the block raises an InputError."""
    if store:
        invalidate_results(store, IN_PROGRESS_REASON)
    try:
        yield
    except InputError as error:
        if store and spec_path:
            path = get_relative_path(spec_path, Path.cwd())
            rejection = Certificate.from_error(spec_path.stem, path, [f"{path}::spec"], error)
            publish_certificate(rejection, store)
        raise


def invalidate_results(store: RecordStore, reason: str) -> None:
    """Replace the last session's verdict with "incomplete"."""
    try:
        with store.lock():
            _mark_incomplete(store, reason)
    except InputError:
        # Deletion succeeds even on a full disk.
        store.remove_files(RESULTS_FILENAME, REPORT_FILENAME, SUMMARY_FILENAME, METRICS_FILENAME)


def collect_provenance(
    command: str, start_time: datetime, root_directory: Path, reports_directory: Path
) -> Provenance:
    commit = _run_git(root_directory, "rev-parse", "--verify", "HEAD")
    is_dirty = bool(_run_git(root_directory, "status", "--porcelain", "-uno")) if commit else None
    return Provenance(
        command=command,
        started=start_time.isoformat(timespec="seconds"),
        git_commit=commit,
        git_dirty=is_dirty,
        root=get_relative_path(root_directory.resolve(), reports_directory.resolve()),
    )


def _mark_incomplete(store: RecordStore, reason: str) -> None:
    store.remove_files(REPORT_FILENAME, SUMMARY_FILENAME, METRICS_FILENAME)
    store.write_file(RESULTS_FILENAME, GateSession(incomplete_reasons=[reason]).serialize_results())


def _replace_records(session: GateSession, store: RecordStore) -> None:
    for certificate in session.certificates:
        name, model_sha256 = certificate.name, certificate.model_sha256
        if record := session.get_serialized_record(certificate):
            store.write_record(format_record_path(name, model_sha256 or ""), record)
        elif certificate.verdict == "rejected" or "fail" in session.gate_tests.values():
            store.withdraw_record(name, certificate.path, model_sha256)


def _run_git(directory: Path, *arguments: str) -> str | None:
    """Return its standard output, or None if git is missing or fails."""
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "--no-optional-locks", *arguments]
        result = subprocess.run(command, cwd=directory, capture_output=True, timeout=10, check=True)
        return result.stdout.decode(errors="replace").strip()
    return None
