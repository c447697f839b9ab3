"""The reports directory: its layout, its lock and atomic writes."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import replace
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec

from pytest_conformal.arrays import spill_rows
from pytest_conformal.errors import InputError
from pytest_conformal.io.files import format_path
from pytest_conformal.records import transaction
from pytest_conformal.records.approval_schema import Approval
from pytest_conformal.records.files import (
    DecodedRecord,
    SerializedRecord,
    find_sidecar_paths,
    read_record,
)
from pytest_conformal.records.locations import read_approved_spec_paths, read_spec_path
from pytest_conformal.records.schema import History, RecordHeader

RESULTS_FILENAME = "results.json"
REPORT_FILENAME = "report.html"
SUMMARY_FILENAME = "summary.md"
METRICS_FILENAME = "metrics.json"
SESSION_FILENAMES = (REPORT_FILENAME, SUMMARY_FILENAME, METRICS_FILENAME, RESULTS_FILENAME)
_WITHDRAWN_SUFFIX = ".withdrawn"


def format_record_path(spec_name: str, model_sha256: str) -> str:
    return f"records/{spec_name}/{model_sha256[:12]}.json"


def format_approved_path(spec_name: str) -> str:
    return f"approved/{spec_name}.json"


def find_reports_directory() -> Path:
    """pytest writes to its root directory, wherever in the repository it was started."""
    for directory in (Path.cwd(), *Path.cwd().parents):
        if any((directory / "reports" / name).exists() for name in (RESULTS_FILENAME, "approved")):
            return directory / "reports"
        if (directory / ".git").exists():
            break
    return Path("reports")


def get_approval_path(record_path: Path) -> Path:
    return record_path.with_suffix(".approval")


@dataclass(frozen=True)
class RecordStore:
    directory: Path

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other writers, so that the files stay consistent with each other."""
        from filelock import FileLock

        file_lock = FileLock(self.directory / "records" / ".lock")
        with convert_write_errors(self.directory / "records"):
            file_lock.acquire()
        try:
            self._apply_committed_approval()
            yield
        finally:
            file_lock.release()

    def recover_approval(self) -> None:
        """Complete an `approve` that was interrupted after its commit."""
        if transaction.has_committed_changes(self.directory / "approved"):
            with self.lock():
                pass

    def replace_approved(self, contents: Mapping[Path, bytes], spec_names: Iterable[str]) -> None:
        """Replace all approved files of `spec_names` with `contents`, or none. Needs the lock."""
        record_paths = [self.directory / format_approved_path(name) for name in spec_names]
        old_names = [
            path.name
            for record_path in record_paths
            for path in (
                record_path,
                get_approval_path(record_path),
                *find_sidecar_paths(record_path),
            )
        ]
        new_contents = {path.name: content for path, content in contents.items()}
        with convert_write_errors(self.directory / "approved", "No approval was changed. "):
            transaction.commit_changes(self.directory / "approved", new_contents, old_names)
        self._apply_committed_approval()

    def write_file(self, relative_path: str, content: str | bytes) -> None:
        """Write atomically, even if the disk is full or the process is killed."""
        target = self.directory / relative_path
        temporary = target.with_name(f".{os.urandom(8).hex()}.tmp")
        encoded = content.encode(errors="replace") if isinstance(content, str) else content
        try:
            with convert_write_errors(target):
                target.parent.mkdir(parents=True, exist_ok=True)
                transaction.write_new_file(temporary, encoded)
                temporary.replace(target)
        finally:
            with suppress(OSError):
                temporary.unlink()

    def remove_files(self, *relative_paths: str) -> None:
        for relative_path in relative_paths:
            with suppress(OSError):
                (self.directory / relative_path).unlink()

    def write_record(self, relative_path: str, record: SerializedRecord) -> None:
        files = record.get_files(Path(relative_path))
        for path, content in files.items():
            self.write_file(str(path), content)
        sidecar_paths = find_sidecar_paths(self.directory / relative_path)
        stale_paths = {path.relative_to(self.directory) for path in sidecar_paths} - files.keys()
        self.remove_files(relative_path + _WITHDRAWN_SUFFIX, *map(str, stale_paths))

    def withdraw_record(self, spec_name: str, spec_path: str, model_sha256: str | None) -> None:
        """Rename the record of `model_sha256`, or the spec's latest record if that is None."""
        if model_sha256:
            record_paths = [self.directory / format_record_path(spec_name, model_sha256)]
        else:
            record_paths = self._find_latest_records(spec_name, spec_path)
        for path in record_paths:
            if path.suffix == ".json" and path.exists():
                with convert_write_errors(path):
                    path.replace(path.with_name(path.name + _WITHDRAWN_SUFFIX))

    @cached_property
    def approved_spec_paths(self) -> dict[str, str]:
        self.recover_approval()
        return read_approved_spec_paths(self.directory)

    def list_spec_names(self) -> set[str]:
        """Return the names of the specs that have any record."""
        self.recover_approval()
        names = {path.stem for path in self.directory.glob("approved/*.json")}
        return names | {path.parent.name for path in self.directory.glob("records/*/*.json*")}

    def read_history(self, spec_name: str) -> History:
        self.recover_approval()
        path = self.directory / format_approved_path(spec_name)
        decoded = read_record(path) if path.is_file() else None
        approved = decoded.data if decoded else None
        if approved and (approved.name != spec_name or approved.verdict == "rejected"):
            problem = (
                f"is the record of '{approved.name}', not of '{spec_name}'"
                if approved.name != spec_name
                else "has the verdict rejected"
            )
            raise InputError(
                f"{format_path(path)} {problem}, so it is not a valid baseline. "
                "Delete it, run the gate and approve again.",
                code="record-invalid-baseline",
            )
        if approved:  # a field's residuals would occupy memory throughout the session
            approved = replace(approved, residuals=spill_rows(approved.residuals))
        headers = map(_read_header, [path, *self._list_records(spec_name)])
        approval = read_approval(path, decoded) if decoded else None
        return History(approved, tuple(header for header in headers if header), approval)

    def _apply_committed_approval(self) -> None:
        status = "The approval is committed, and the next command completes it. "
        with convert_write_errors(self.directory / "approved", status):
            transaction.apply_committed(self.directory / "approved")

    def _find_latest_records(self, spec_name: str, spec_path: str) -> list[Path]:
        """Match by `spec_path` first: `spec_name` is a guess if the spec could not be parsed."""
        latest_by_name = {
            name: max(paths, key=os.path.getmtime)
            for name in self.list_spec_names()
            if (paths := self._list_records(name))
        }
        matches = [path for path in latest_by_name.values() if read_spec_path(path) == spec_path]
        return matches or [path for name, path in latest_by_name.items() if name == spec_name]

    def _list_records(self, spec_name: str) -> list[Path]:
        return sorted((self.directory / "records" / spec_name).glob("*.json*"))


def read_approval(record_path: Path, record: DecodedRecord) -> Approval | None:
    """Return None unless a valid approval of exactly `record` is stored beside `record_path`."""
    with suppress(OSError, ValueError, msgspec.DecodeError):
        approval = msgspec.json.decode(get_approval_path(record_path).read_bytes(), type=Approval)
        return approval if approval.record_checksum == record.checksum else None
    return None


def _read_header(record_path: Path) -> RecordHeader | None:
    """Decode only the header's keys: msgspec skips the others without building objects."""
    with suppress(OSError, ValueError, msgspec.DecodeError):
        return msgspec.json.decode(record_path.read_bytes(), type=RecordHeader)
    return None


@contextmanager
def convert_write_errors(path: Path, status: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot write {format_path(path)}: {error.strerror}. {status}Make the directory "
            "writable, free disk space, or choose another directory (in pytest, with "
            "--conformal-reports).",
            code="file-write-failed",
        ) from None
