"""Resolve the paths in a spec, and format paths for messages and records."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import cast

from pytest_conformal.errors import InputError, suggest_name
from pytest_conformal.io.remote import RemotePath, TablePath, find_matching_urls, map_concurrently
from pytest_conformal.io.urls import is_url

_LFS_POINTER_SIGNATURE = b"version https://git-lfs"
_PARQUET_SIGNATURE = b"PAR1"
_ZARR_METADATA_FILES = ("zarr.json", ".zgroup", ".zarray")
_PARQUET_METADATA_FILES = ("_SUCCESS", "_metadata", "_common_metadata")


def make_absolute(path: Path) -> Path:
    """Return the absolute path with `..` removed, without resolving symbolic links."""
    return Path(os.path.normpath(path.absolute()))


def format_path(path: TablePath) -> str:
    """Format `path` for a message: relative to the working directory if it is inside it."""
    if isinstance(path, RemotePath):
        return path.url
    path, working_directory = make_absolute(path), Path.cwd()
    is_inside = path.is_relative_to(working_directory)
    return str(path.relative_to(working_directory) if is_inside else path)


def get_relative_path(path: TablePath, directory: Path) -> str:
    """Return the POSIX path that records store, independent of the repository's location."""
    if isinstance(path, RemotePath):
        return path.url
    return Path(os.path.relpath(path, directory)).as_posix()


def expand_patterns(patterns: Sequence[str], directory: Path) -> list[TablePath]:
    """Return the files and table directories that `patterns` match, sorted within each pattern."""
    paths = [path for pattern in patterns for path in _expand_pattern(pattern, directory)]
    seen_paths: dict[TablePath, TablePath] = {}
    for path in paths:
        for member in list_member_files(path):
            if isinstance(member, Path):  # a remote object was found by a request already
                read_file_prefix(member)
            if (resolved_path := member.resolve()) in seen_paths:
                raise InputError(
                    f"{format_path(member)} is listed twice (first as "
                    f"{format_path(seen_paths[resolved_path])}). List each file once.",
                    code="file-duplicate",
                )
            seen_paths[resolved_path] = member
    return paths


def expand_local_patterns(patterns: Sequence[str], directory: Path) -> list[Path]:
    if any(map(is_url, patterns)):
        message = "only a table may be at a URL. Download this file, and specify its path."
        raise InputError(message, code="url-unsupported")
    return cast("list[Path]", expand_patterns(patterns, directory))


def list_member_files[P: TablePath](path: P) -> list[P]:
    """List the files of a Zarr store or Parquet directory in order; `[path]` for a file."""
    if not path.is_dir():
        return [path]
    with translate_read_errors(path, "a directory"):
        if files := _list_table_files(path):
            return cast("list[P]", files)
        raise IsADirectoryError


def is_zarr_store(path: TablePath) -> bool:
    if isinstance(path, RemotePath):
        return any(name in path.members for name in _ZARR_METADATA_FILES)
    return any((path / name).is_file() for name in _ZARR_METADATA_FILES)


def is_parquet_file(path: TablePath) -> bool:
    return read_file_prefix(path).startswith(_PARQUET_SIGNATURE)


def read_file_prefix(path: TablePath) -> bytes:
    """Read the first 64 bytes. Raise if the file is missing, unreadable or a Git LFS pointer."""
    with translate_read_errors(path), path.open("rb", buffering=0) as file:
        prefix = file.read(64)
    if prefix.startswith(_LFS_POINTER_SIGNATURE):
        raise InputError(
            f"{format_path(path)} is a Git LFS pointer, not the file itself. Run `git lfs pull`.",
            code="file-lfs-pointer",
        )
    return prefix


@contextmanager
def translate_read_errors(path: TablePath, expected_format: str = "a file") -> Iterator[None]:
    """Convert any exception that a reader raises into an InputError that names `path`."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError as error:
        hint = _suggest_path(path) if isinstance(path, Path) else "Check the URL."
        message = f"{format_path(path)} does not exist. {hint}"
        raise InputError(message, code="file-not-found") from error
    except IsADirectoryError as error:
        raise InputError(
            f"{format_path(path)} is a directory. "
            "Specify a file, or append a pattern such as /*.csv to the path.",
            code="file-is-directory",
        ) from error
    except PermissionError as error:
        raise InputError(
            f"{format_path(path)} cannot be read: permission denied. Check its permissions.",
            code="file-permission-denied",
        ) from error
    except Exception as error:  # readers raise nearly every exception type on corrupt files
        reason = " ".join(str(error).split())
        raise InputError(
            f"{format_path(path)} cannot be read as {expected_format} ({reason}). "
            "If it is corrupt or truncated, write or copy it again.",
            code="file-unreadable",
        ) from error


def _expand_pattern(pattern: str, directory: Path) -> Sequence[TablePath]:
    if is_url(pattern):
        return _expand_url(pattern.strip())
    # Path.expanduser raises on a name such as ~$a.csv.
    pattern = os.path.expanduser(pattern)  # noqa: PTH111
    literal_path = directory / pattern
    if os.path.lexists(literal_path) or glob.escape(pattern) == pattern:
        return [literal_path]
    # Unlike Path.glob, this accepts absolute patterns and excludes hidden files.
    names = sorted(glob.glob(pattern, root_dir=directory, recursive=True))  # noqa: PTH207
    if paths := _select_tables(names, partial(map, directory.joinpath)):
        return paths
    hint = _suggest_dvc_pull(literal_path) or "Patterns are relative to the spec."
    raise InputError(f"No file matches {format_path(literal_path)}. {hint}", code="file-no-match")


def _expand_url(pattern: str) -> Sequence[TablePath]:
    if (urls := find_matching_urls(pattern)) == [pattern]:
        return [RemotePath.from_url(pattern)]
    paths = _select_tables(urls, partial(map_concurrently, RemotePath.from_url))
    if paths := [path for path in paths if path.is_dir() or not pattern.endswith("/")]:
        return paths
    raise InputError(f"No file matches {pattern}. Check the URL.", code="file-no-match")


def _select_tables(
    names: list[str], resolve_names: Callable[[list[str]], Iterable[TablePath]]
) -> list[TablePath]:
    """A pattern skips metadata, directories that it descends into, and others such as `old`."""
    names = [name for name in names if Path(name).name not in _PARQUET_METADATA_FILES]
    parents = {parent for name in names for parent in Path(name).parents}
    paths = resolve_names([name for name in names if Path(name) not in parents])
    return [path for path in paths if not path.is_dir() or _is_table_directory(path)]


def _is_table_directory(directory: TablePath) -> bool:
    is_candidate = directory.suffix or "=" in directory.name or is_zarr_store(directory)
    return bool(is_candidate and _list_table_files(directory))


def _list_table_files(directory: TablePath) -> list[TablePath]:
    is_zarr = is_zarr_store(directory)
    members = _list_members(directory, include_hidden=is_zarr)
    if any(Path(name).parts[:1] == ("_delta_log",) for name in members):
        raise InputError(
            f"{format_path(directory)} is a Delta table, whose files may contain deleted rows. "
            "Export it as Parquet.",
            code="table-unsupported-format",
        )
    names = sorted(members, key=partial(re.sub, r"\d+", lambda digits: digits[0].zfill(20)))
    if not is_zarr:
        names = [name for name in names if not _is_metadata_path(name)]
    files = [members[name] for name in names if not members[name].is_dir()]
    return files if is_zarr or any(map(is_parquet_file, files)) else []


def _list_members(directory: TablePath, *, include_hidden: bool) -> Mapping[str, TablePath]:
    """Return the entries at any depth, by their relative names."""
    if isinstance(directory, RemotePath):
        members = directory.members.items()
        return {name: path for name, path in members if include_hidden or "/." not in f"/{name}"}
    names = glob.glob("**", root_dir=directory, recursive=True, include_hidden=include_hidden)  # noqa: PTH207
    return {name: directory / name for name in names}


def _is_metadata_path(name: str) -> bool:
    """Parquet writers mark metadata with a leading underscore; `_key=value` is a partition."""
    return any(part.startswith("_") and "=" not in part for part in Path(name).parts)


def _suggest_dvc_pull(path: Path) -> str:
    """DVC tracks a file or a whole directory by a pointer file beside it."""
    absolute_path = make_absolute(path)
    for tracked in (absolute_path, *absolute_path.parents[:-1]):
        if not tracked.exists() and (pointer := Path(f"{tracked}.dvc")).is_file():
            return f"DVC tracks it in {format_path(pointer)}: run `dvc pull`."
    return ""


def _suggest_path(path: Path) -> str:
    if hint := _suggest_dvc_pull(path):
        return hint
    if path.is_symlink():
        return f"It is a symbolic link to {path.readlink()}, which is missing."
    if os.path.lexists(candidate := path.absolute().parent.parent / path.name):
        return (
            f"But {format_path(candidate)} does: write ../{path.name}, "
            "because paths are relative to the spec."
        )
    sibling_names = sorted(glob.glob("*", root_dir=path.parent))  # noqa: PTH207
    return suggest_name(path.name, sibling_names) or "Paths are relative to the spec."
