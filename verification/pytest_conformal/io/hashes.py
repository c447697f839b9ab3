"""File digests, and the hash that identifies a model.

A text file has the same digest with LF and CRLF line endings, because Git converts them on
checkout.
"""

import hashlib
import io
import os
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pytest_conformal.errors import InputError, format_list
from pytest_conformal.io.files import (
    get_relative_path,
    make_absolute,
    read_file_prefix,
    translate_read_errors,
)
from pytest_conformal.io.onnx_files import list_onnx_files
from pytest_conformal.io.remote import TablePath, get_file_size
from pytest_conformal.models.functions import find_function_source
from pytest_conformal.models.imports import INSTALL_DIRECTORY_NAMES

StrPath = str | os.PathLike[str]

# Each block must reacquire the GIL while another thread runs Python, so blocks are large.
_BLOCK_SIZE = 8 << 20
# A smaller file can be rewritten within the resolution of file timestamps.
_MIN_CACHED_FILE_SIZE = 1 << 20
_NON_TEXT_BYTES = bytes(set(range(32)) - set(b"\b\t\n\f\r\x1a\x1b"))


class FileVersion(NamedTuple):
    """File metadata that differs after any write, because ctime cannot be reset."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int
    link_ctime_ns: int


class _Digests(NamedTuple):
    normalized: str  # of the content with CRLF converted to LF, if it is text
    raw: str


@dataclass(frozen=True)
class ModelIdentity:
    """A model's hash, and what it was computed from.

    `files` maps paths relative to their common directory to digests. `function` has the form
    `adapter.py:predict`.
    """

    sha256: str
    files: dict[str, str]
    function: str | None = None


_digest_cache: dict[object, _Digests] = {}
_digest_locks: dict[object, threading.Lock] = {}


def get_file_version(path: Path) -> FileVersion:
    with translate_read_errors(path):
        stat, link_stat = path.stat(), path.lstat()
    return FileVersion(
        stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, link_stat.st_ctime_ns
    )


def compute_file_sha256(path: Path) -> str:
    """Return the digest that `sha256sum` prints, except for text with CRLF line endings."""
    return _get_digests(path, hashlib.sha256).normalized


def compute_table_digest(path: TablePath) -> str:
    """Return a BLAKE3 digest, which is several times faster to compute than SHA-256."""
    from blake3 import blake3

    return f"blake3:{_get_digests(path, blake3).normalized}"


def has_digest(path: TablePath, digest: str) -> bool:
    """Whether the file has a record's `digest`. Record format 1 did not normalize CRLF."""
    if digest.startswith("blake3:"):
        return compute_table_digest(path) == digest
    return digest in _get_digests(path, hashlib.sha256)


def compute_unordered_hashes(paths: Iterable[Path]) -> list[str]:
    """Hash without file names, normalized and raw. `model.sha256` may be either result."""
    file_digests = (_get_digests(path, hashlib.sha256) for path in _deduplicate_paths(paths))
    return [combine_digests(digests) for digests in zip(*file_digests, strict=True)]


def combine_digests(digests: Iterable[str]) -> str:
    """Hash the digests in sorted order, one per line. A single digest is returned unchanged."""
    sorted_digests = sorted(digests)
    if len(sorted_digests) == 1:
        return sorted_digests[0]
    return hashlib.sha256("".join(f"{digest}\n" for digest in sorted_digests).encode()).hexdigest()


def compute_model_identity(paths: Iterable[Path], function: str | None = None) -> ModelIdentity:
    """The first path defines `function`, which is a bare name or `adapter.py:predict`."""
    paths = _deduplicate_paths(paths)
    files = dict(zip(_get_portable_names(paths), map(compute_file_sha256, paths), strict=True))
    function_name = function and function.rpartition(":")[2].strip()
    function = function_name and f"{next(iter(files))}:{function_name}"
    # Names are hashed only where files could be swapped, or another function selected.
    is_single_file = len(paths) == 1 and function_name in (None, "predict")
    is_graph_with_weights = (
        len(paths) == 2 and not function_name and _add_external_weights(paths[:1]) == paths
    )
    if is_single_file or is_graph_with_weights:
        return ModelIdentity(combine_digests(files.values()), files, function)
    return ModelIdentity(_hash_with_names(files, function), files, function)


def resolve_model_hash(model: StrPath | Sequence[StrPath], expected: ModelIdentity) -> str:
    """Return the hash of `model`, which equals `expected.sha256` only for the same model.

    If `model` is only `adapter.py:predict`, the other files are expected at the relative paths
    that they had at certification.
    """
    if isinstance(model, str) and re.fullmatch("[0-9a-fA-F]{64}", model):
        return model.lower()
    references = [model] if isinstance(model, str | os.PathLike) else model
    paths, function = _parse_model_references(references)
    is_same_function = True
    if function and expected.function:
        file_name, _, function_name = expected.function.rpartition(":")
        source = file_name if file_name in expected.files else next(iter(expected.files))
        is_same_function = function == function_name.strip() and has_digest(
            paths[0], expected.files[source]
        )
        if is_same_function and len(paths) == 1:
            paths += [
                paths[0].parent / get_relative_path(Path(name), Path(source).parent)
                for name in expected.files
                if name != source
            ]
    if is_same_function and (
        _matches_identity(paths, expected)
        or _matches_identity(paths := _add_external_weights(paths), expected)
    ):
        return expected.sha256
    actual = compute_model_identity(paths, function or expected.function)
    if is_same_function and set(actual.files.values()) < set(expected.files.values()):
        alternative = f", or '{expected.function}'" if expected.function else ""
        raise InputError(
            f"model lists only {format_list(actual.files)}. "
            f"Pass all its files ({format_list(expected.files)}){alternative}.",
            code="model-incomplete-files",
        )
    # The hash of record format 1 does not depend on file names or on the function.
    if expected.files and actual.sha256 == expected.sha256:
        return _hash_with_names(actual.files, actual.function)
    return actual.sha256


def _parse_model_references(references: Sequence[StrPath]) -> tuple[list[Path], str | None]:
    """Return the files, with the function's source file first, and the function's name."""
    paths: list[Path] = []
    function = None
    for reference in references:
        if not isinstance(reference, str) or Path(reference).exists():
            paths.append(Path(reference))
        elif re.fullmatch(r".+:[\w.]+", reference):
            paths.insert(0, find_function_source(reference, Path.cwd()))
            function = reference.rpartition(":")[2]
        else:
            raise InputError(
                f"model '{reference}' is not an existing file, a function such as "
                "'adapter.py:predict', or a hash of 64 digits.",
                code="model-invalid-reference",
            )
    return _deduplicate_paths(paths), function


def _matches_identity(paths: list[Path], expected: ModelIdentity) -> bool:
    """A file may be moved or renamed, but must not have the name of another expected file."""
    if not expected.files:
        return expected.sha256 in compute_unordered_hashes(paths)
    unmatched_paths = list(paths)
    for name, digest in sorted(expected.files.items(), key=lambda item: -item[0].count("/")):
        suffix = tuple(part for part in Path(name).parts if part != "..")
        same_name_paths = [
            path for path in unmatched_paths if make_absolute(path).parts[-len(suffix) :] == suffix
        ]
        matches = [path for path in same_name_paths or unmatched_paths if has_digest(path, digest)]
        if not matches:
            return False
        unmatched_paths.remove(matches[0])
    return not unmatched_paths


def _add_external_weights(paths: list[Path]) -> list[Path]:
    return _deduplicate_paths(
        file
        for path in paths
        for file in (list_onnx_files(path) if path.suffix == ".onnx" else [path])
    )


def _deduplicate_paths(paths: Iterable[Path]) -> list[Path]:
    return list({path.resolve(): path for path in paths}.values())


def _get_portable_names(paths: list[Path]) -> list[str]:
    """Return names that do not depend on the location of the repository or of site-packages."""
    paths = [make_absolute(path) for path in paths]
    site_directories = {
        path: parent
        for path in paths
        for parent in path.parents
        if parent.name in INSTALL_DIRECTORY_NAMES
    }
    project_directories = [path.parent for path in paths if path not in site_directories]
    common_directory = Path(os.path.commonpath(project_directories or [Path()]))
    return [get_relative_path(path, site_directories.get(path, common_directory)) for path in paths]


def _hash_with_names(files: dict[str, str], function: str | None) -> str:
    lines = [f"{digest}  {name}" for name, digest in files.items()]
    return combine_digests([*lines, f"function {function}"])


def _get_digests(path: TablePath, create_hasher: Callable[[], Any]) -> _Digests:
    """Hash each version of a large file once, across all threads."""
    version = get_file_version(path) if isinstance(path, Path) else path.version
    if not version or version.size < _MIN_CACHED_FILE_SIZE:
        return _compute_digests(path, create_hasher)
    key = (path.resolve(), version, create_hasher)
    with _digest_locks.setdefault(key, threading.Lock()):
        if key not in _digest_cache:
            _digest_cache[key] = _compute_digests(path, create_hasher)
        return _digest_cache[key]


def _compute_digests(path: TablePath, create_hasher: Callable[[], Any]) -> _Digests:
    read_file_prefix(path)
    hasher, is_binary, has_cr = create_hasher(), False, False
    with translate_read_errors(path), path.open("rb") as file:
        block = bytearray(min(_BLOCK_SIZE, get_file_size(path)))
        while size := file.readinto(block):
            del block[size:]
            hasher.update(block)
            is_binary = is_binary or b"\0" in block
            has_cr = has_cr or b"\r" in block
        normalized = _hash_as_text(path, create_hasher()) if has_cr and not is_binary else None
    return _Digests(normalized or hasher.hexdigest(), hasher.hexdigest())


def _hash_as_text(path: TablePath, hasher: Any) -> str | None:
    """Hash with CRLF converted to LF. Return None for a control character or a bare CR."""
    with io.TextIOWrapper(path.open("rb"), encoding="latin-1") as file:
        while block := file.read(_BLOCK_SIZE).encode("latin-1"):
            if len(block.translate(None, _NON_TEXT_BYTES)) < len(block):
                return None
            hasher.update(block)
        return str(hasher.hexdigest()) if file.newlines in ("\r\n", ("\n", "\r\n")) else None
