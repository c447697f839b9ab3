"""Approval of the last session's records as baselines, and withdrawal of approvals."""

import hashlib
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from pathlib import Path

from pytest_conformal.errors import InputError, format_list, suggest_name
from pytest_conformal.io.files import format_path, translate_read_errors
from pytest_conformal.records import codec
from pytest_conformal.records.approval_schema import Approval
from pytest_conformal.records.files import (
    DecodedRecord,
    SerializedRecord,
    get_sidecar_path,
    read_record,
)
from pytest_conformal.records.results import SpecEntry, read_results
from pytest_conformal.records.schema import RecordData
from pytest_conformal.records.store import (
    RESULTS_FILENAME,
    RecordStore,
    format_approved_path,
    get_approval_path,
    read_approval,
)

# From a spec's path and its record to the files whose hash differs from the recorded hash.
type ChangedFileFinder = Callable[[Path, RecordData], list[str]]
_RERUN_HINT = "Nothing was approved. Run the whole gate again first."


def approve_records(
    store: RecordStore,
    find_changed_files: ChangedFileFinder,
    reviewer: str | None,
    reason: str | None,
) -> tuple[list[Path], list[Path]]:
    """Approve all records of the last session, or none.

    Returns the written paths, and the deleted paths of the specs that were renamed.
    """
    store.recover_approval()
    if not (results_path := store.directory / RESULTS_FILENAME).is_file():
        raise InputError(
            f"{format_path(results_path)} does not exist. Run the gate first, or pass --reports.",
            code="approval-no-results",
        )
    with store.lock():
        results = read_results(results_path)
        if results.verdict != "certified":
            raise InputError(
                f"the last verdict is {results.verdict}; expected certified. Nothing was approved. "
                "Fix the cases that it lists, and run the whole gate again.",
                code="approval-not-certified",
            )
        root_directory = store.directory.resolve() / results.provenance.root
        time = datetime.now(UTC).isoformat(timespec="seconds")
        record_paths = {
            name: store.directory / format_approved_path(name) for name in results.specs
        }
        contents: dict[Path, bytes] = {}
        for name, path in record_paths.items():
            entry = results.specs[name]
            record, files = _read_verified_record(store, root_directory, entry, find_changed_files)
            # Approving the same record again without a reviewer or reason must not erase them.
            approval = None if reviewer or reason else read_approval(path, record)
            approval = approval or Approval(
                time=time, reviewer=reviewer, reason=reason, record_checksum=record.checksum
            )
            approval_text = codec.format_json(codec.sanitize_json(codec.to_builtins(approval)))
            contents |= files.get_files(path)
            contents[get_approval_path(path)] = f"{approval_text}\n".encode()
        old_names = {entry.renamed_from for entry in results.specs.values()} - results.specs.keys()
        superseded_names = sorted(name for name in store.approved_spec_paths if name in old_names)
        store.replace_approved(contents, [*record_paths, *superseded_names])
    deleted_paths = [store.directory / format_approved_path(name) for name in superseded_names]
    return list(record_paths.values()), deleted_paths


def withdraw_approvals(store: RecordStore, spec_names: Iterable[str]) -> list[Path]:
    """Delete the approved records of `spec_names`. If any name has none, delete nothing."""
    store.recover_approval()
    approved = {path.stem: path for path in sorted(store.directory.glob("approved/*.json"))}
    unique_names = list(dict.fromkeys(spec_names))
    for name in unique_names:
        if name not in approved:
            raise InputError(
                f"{format_path(store.directory / 'approved')} has no record of '{name}'. "
                + suggest_name(name, approved),
                code="approval-no-record",
            )
    with store.lock():
        store.replace_approved({}, unique_names)
    return [approved[name] for name in unique_names]


def _read_verified_record(
    store: RecordStore,
    root_directory: Path,
    entry: SpecEntry,
    find_changed_files: ChangedFileFinder,
) -> tuple[DecodedRecord, SerializedRecord]:
    """Raise an InputError if the record or any file that it hashes changed after the session."""
    if entry.record_path is None:
        raise InputError(
            f"the last run wrote no record for {entry.spec_path}. {_RERUN_HINT}",
            code="approval-no-record",
        )
    record_path, spec_path = store.directory / entry.record_path, root_directory / entry.spec_path
    with translate_read_errors(record_path):
        content = record_path.read_bytes()
    if hashlib.sha256(content).hexdigest() != entry.record_sha256:
        raise InputError(
            f"{format_path(record_path)} has changed since the run. {_RERUN_HINT}",
            code="approval-record-changed",
        )
    record = read_record(record_path)  # also verifies the sidecar
    data = record.data
    if data.in_memory or not spec_path.suffix:
        raise InputError(
            f"{data.name} was passed in memory, so its record has no file hashes to verify. To "
            "approve it, save the model and the tables, name them in a spec file, and run that.",
            code="approval-in-memory",
        )
    if changed_files := find_changed_files(spec_path, data):
        raise InputError(
            f"{data.name}: {format_list(changed_files)} changed since the run. {_RERUN_HINT}",
            code="approval-files-changed",
        )
    sidecar_path = get_sidecar_path(record_path, record.content)
    arrays = sidecar_path.read_bytes() if sidecar_path.exists() else None
    return record, SerializedRecord(content.decode(), arrays)
