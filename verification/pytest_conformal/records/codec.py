"""Conversion between typed values and strict JSON, with large arrays in an NPZ sidecar."""

import base64
import hashlib
import io
import json
import math
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from pytest_conformal.errors import InputError
from pytest_conformal.io.files import format_path, read_file_prefix, translate_read_errors

type ArraysByDigest = dict[str, NDArray[Any]]
_MAX_INLINE_SIZE = 2_000


def to_builtins(
    value: object,
    sidecar_arrays: ArraysByDigest | None = None,
    max_vector_size: int = _MAX_INLINE_SIZE,
) -> Any:
    """Convert to dicts, lists and scalars, keyed by wire name.

    Large arrays are added to `sidecar_arrays`, if it is passed, and replaced by their digest.
    `max_vector_size` is the largest one-dimensional array that stays inline.
    """

    def encode_array(array: Any) -> object:
        max_size = max_vector_size if array.ndim == 1 else _MAX_INLINE_SIZE
        if sidecar_arrays is None or array.size <= max_size:
            return array.tolist()
        sidecar_arrays[digest := _compute_array_digest(array)] = array
        return {"array": digest}

    return msgspec.to_builtins(value, enc_hook=encode_array)


def from_builtins[T](
    value: object, target_type: type[T], sidecar_arrays: Mapping[str, NDArray[Any]] = {}
) -> T:
    """Invert `to_builtins`. Raises a ValueError if `value` does not match `target_type`."""

    def decode_array(_array_type: type, encoded: Any) -> NDArray[Any]:
        is_reference = isinstance(encoded, dict)
        array = sidecar_arrays[encoded["array"]] if is_reference else np.asarray(encoded)
        if array.dtype.kind not in "iuf":
            raise ValueError("Expected a numeric array")
        return array

    return msgspec.convert(value, target_type, dec_hook=decode_array)


def pack_arrays(arrays: ArraysByDigest, compression: int = zipfile.ZIP_DEFLATED) -> bytes:
    """Build an NPZ file without timestamps, so that equal arrays give equal bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for digest, array in sorted(arrays.items()):
            info = zipfile.ZipInfo(f"{digest}.npy")
            info.compress_type, info.compress_level = compression, 1
            info.file_size = array.nbytes  # this selects ZIP64 for a large array
            with archive.open(info, "w") as member:
                np.save(member, array)
    return buffer.getvalue()


def unpack_arrays(content: bytes) -> ArraysByDigest:
    with np.load(io.BytesIO(content)) as archive:
        return {_compute_array_digest(array): array for array in archive.values()}


def encode_message(value: object) -> str:
    """Serialize `value` for another process, which calls `decode_message`."""
    arrays: ArraysByDigest = {}
    content = to_builtins(value, arrays)
    return json.dumps([content, base64.b64encode(pack_arrays(arrays, zipfile.ZIP_STORED)).decode()])


def decode_message[T](message: str, target_type: type[T]) -> T:
    content, packed_arrays = json.loads(message)
    return from_builtins(content, target_type, unpack_arrays(base64.b64decode(packed_arrays)))


def sanitize_json(value: Any) -> Any:
    """Replace what strict JSON cannot encode: NaN and infinity become None."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: sanitize_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [sanitize_json(item) for item in value]
    if isinstance(value, str) and not value.isascii():  # a file name may contain surrogates
        return value.encode(errors="replace").decode()
    return value


def format_json(value: Any, depth: int = 3, newline: str = "\n") -> str:
    """Indent only the first `depth` levels, so that a record is short and diffs well."""
    is_flat_list = isinstance(value, list) and not any(isinstance(item, dict) for item in value)
    if not depth or not value or is_flat_list or not isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    indented = newline + " "
    separator = "," + indented
    if isinstance(value, list):
        items = (format_json(item, depth - 1, indented) for item in value)
        return f"[{indented}{separator.join(items)}{newline}]"
    members = (
        f"{format_json(key)}: {format_json(item, depth - 1, indented)}"
        for key, item in value.items()
    )
    return f"{{{indented}{separator.join(members)}{newline}}}"


def read_versioned_json(
    path: Path, description: str, required_keys: tuple[str, ...], max_format: int
) -> dict[str, Any]:
    """Read a JSON object that has `required_keys` and a `format` from 1 to `max_format`."""
    read_file_prefix(path)  # raises for a missing file or a Git LFS pointer
    with translate_read_errors(path, "JSON"):
        content = json.loads(path.read_bytes())
    version = content.get("format") if isinstance(content, dict) else None
    if type(version) is int and version > max_format:
        raise InputError(
            f"{format_path(path)} has format {version}, but this release reads formats up to "
            f"{max_format}. Upgrade pytest-conformal.",
            code="record-newer-format",
        )
    if type(version) is not int or version < 1 or not all(key in content for key in required_keys):
        raise InputError(
            f"{format_path(path)} is not {description} of pytest-conformal, which has the keys "
            f"format, {', '.join(required_keys)}. Check the path, or restore the file.",
            code="record-unrecognized-file",
        )
    return dict(content)


def _compute_array_digest(array: NDArray[Any]) -> str:
    digest = hashlib.sha256(f"{array.dtype.str}{array.shape}".encode())
    digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
