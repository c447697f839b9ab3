"""`pytest-conformal approve`."""

from argparse import Namespace
from pathlib import Path

from pytest_conformal.errors import InputError
from pytest_conformal.io.files import format_path
from pytest_conformal.records.approval import approve_records, withdraw_approvals
from pytest_conformal.records.schema import RecordData
from pytest_conformal.records.store import RecordStore, find_reports_directory
from pytest_conformal.resources import FileManifest
from pytest_conformal.spec.loading import load_spec


def run_command(options: Namespace) -> None:
    store = RecordStore(options.reports or find_reports_directory())
    if options.withdraw:
        if options.reviewer or options.reason:
            raise InputError(
                "--withdraw deletes an approval, so --reviewer and --reason would not be stored. "
                "Omit them, and state the reason in the commit.",
                code="approval-conflicting-options",
            )
        for path in withdraw_approvals(store, options.withdraw):
            print(f"Deleted {format_path(path)}. Commit that, and run the gate again.")
        return
    written_paths, deleted_paths = approve_records(
        store, _find_changed_files, options.reviewer, options.reason
    )
    for path in written_paths:
        print(f"Approved {format_path(path)}")
    for path in deleted_paths:
        print(f"Deleted {format_path(path)}, since its spec has a new name")
    approved_directory = format_path(store.directory / "approved")
    print(f"Commit {approved_directory}, so that later runs are compared with it.")


def _find_changed_files(spec_path: Path, record: RecordData) -> list[str]:
    source = load_spec(spec_path)
    if source.sha256 != record.spec_sha256:
        return [" or its base ".join(format_path(document.path) for document in source.documents)]
    recorded, current = record.files, FileManifest.from_spec(source).compute_hashes()
    return [file for file in recorded | current if recorded.get(file) != current.get(file)]
