"""A record's JSON file and its sidecar: checksummed on writing, and verified on reading."""

import hashlib
import json
import re
from copy import replace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_conformal.errors import InputError
from pytest_conformal.io.files import format_path, read_file_prefix, translate_read_errors
from pytest_conformal.records import codec
from pytest_conformal.records.migrations import migrate_format_1
from pytest_conformal.records.schema import RECORD_FORMAT, RecordData

_MAX_INLINE_RESIDUAL_COUNT = 10_000  # so that a record of scalar outputs needs no sidecar
_CHECKSUM_KEY = "checksum"
_ARRAY_REFERENCE = re.compile(r'"array": "([0-9a-f]{64})"')
_RESTORE_HINT = "Restore it from git, or delete {}, run the gate and approve again."


@dataclass(frozen=True)
class SerializedRecord:
    text: str
    arrays: bytes | None  # the content of the sidecar file

    def get_files(self, record_path: Path) -> dict[Path, bytes]:
        """Return each file's content, in the order in which they must be written."""
        files = {record_path: self.text.encode()}
        if not self.arrays:
            return files
        return {get_sidecar_path(record_path, json.loads(self.text)): self.arrays} | files


@dataclass(frozen=True)
class DecodedRecord:
    data: RecordData
    content: dict[str, Any]  # the parsed JSON, without migration

    @property
    def checksum(self) -> str:
        return str(self.content.get(_CHECKSUM_KEY, ""))  # format 1 has none


def get_sidecar_path(record_path: Path, content: dict[str, Any]) -> Path:
    """From format 3 the name has the arrays' hash, so a new sidecar never overwrites an old one."""
    if content["format"] < 3:
        return record_path.with_suffix(".npz")
    digests = sorted(set(_ARRAY_REFERENCE.findall(json.dumps(content))))
    arrays_hash = hashlib.sha256("".join(digests).encode()).hexdigest()
    return record_path.with_suffix(f".arrays-{arrays_hash[:16]}.npz")


def find_sidecar_paths(record_path: Path) -> list[Path]:
    """Return the existing sidecars of any record that was stored at `record_path`."""
    pattern = re.compile(re.escape(record_path.stem) + r"(\.arrays-[0-9a-f]{16})?\.npz")
    return [path for path in record_path.parent.glob("*.npz") if pattern.fullmatch(path.name)]


def serialize_record(data: RecordData) -> SerializedRecord:
    sidecar_arrays: codec.ArraysByDigest = {}
    content = codec.to_builtins(
        replace(data, outputs={}), sidecar_arrays, _MAX_INLINE_RESIDUAL_COUNT
    )
    content["outputs"] = codec.to_builtins(data.outputs, sidecar_arrays)
    content = codec.sanitize_json(content)
    content[_CHECKSUM_KEY] = _compute_checksum(content)
    packed_arrays = codec.pack_arrays(sidecar_arrays) if sidecar_arrays else None
    return SerializedRecord(codec.format_json(content) + "\n", packed_arrays)


def read_record(path: Path) -> DecodedRecord:
    required_keys = ("name", "model_sha256", "outputs")
    content = codec.read_versioned_json(path, "a record", required_keys, RECORD_FORMAT)
    try:
        if content["format"] == 1 and _CHECKSUM_KEY not in content:
            return DecodedRecord(migrate_format_1(content), content)
        if content.get(_CHECKSUM_KEY) != _compute_checksum(content):
            raise ValueError("its checksum does not match")
        data = codec.from_builtins(content, RecordData, _SidecarArrays(path, content))
        return DecodedRecord(data, content)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        if isinstance(error.__cause__, InputError):  # from the sidecar, wrapped by msgspec
            raise error.__cause__ from None
        raise InputError(
            f"{format_path(path)} was edited or merged incorrectly ({error}). "
            + _RESTORE_HINT.format("it"),
            code="record-corrupt",
        ) from None


class _SidecarArrays(dict[str, Any]):
    """Arrays by digest. The sidecar file is read on the first lookup."""

    def __init__(self, record_path: Path, content: dict[str, Any]) -> None:
        self._record_path, self._content = record_path, content

    def __missing__(self, digest: str) -> Any:
        path = get_sidecar_path(self._record_path, self._content)
        read_file_prefix(path)  # raises for a missing file or a Git LFS pointer
        with translate_read_errors(path, "a record's arrays"):
            self.update(codec.unpack_arrays(path.read_bytes()))
        if digest not in self:
            raise InputError(
                f"{format_path(path)} was edited, or belongs to another record. "
                + _RESTORE_HINT.format(format_path(self._record_path)),
                code="record-sidecar-mismatch",
            )
        return self[digest]


def _compute_checksum(content: dict[str, Any]) -> str:
    """Hash the values, so that layout and line endings do not matter."""
    values = {key: value for key, value in content.items() if key != _CHECKSUM_KEY}
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
