"""A table at a URL, pinned to the version that it had when the spec's files were resolved."""

import atexit
import glob
import io
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any, Literal, Self

from pytest_conformal.errors import InputError
from pytest_conformal.io.fsspec_client import (
    ObjectVersion,
    fetch_listing,
    fetch_matches,
    fetch_range,
    fetch_version,
)
from pytest_conformal.io.urls import validate_url

REQUEST_SIZE = 4 << 20  # bytes; large enough that the transfer outweighs the latency
# Signatures, footers and small objects are read several times, so they are cached.
_MAX_CACHED_RANGE_SIZE, _MAX_CACHED_OBJECT_SIZE = 1 << 16, 1 << 20
_CONCURRENT_REQUEST_COUNT = 16

type TablePath = Path | RemotePath


@dataclass(frozen=True)
class RemotePath:
    """An object or a directory. It holds no credentials or connection, so it can be pickled.

    Its methods are those of `Path` that the table readers use.
    """

    url: str
    version: ObjectVersion | None  # None for a directory
    members: Mapping[str, RemotePath] = field(default_factory=dict, hash=False, repr=False)

    @classmethod
    def from_url(cls, url: str) -> RemotePath:
        if version := fetch_version(url):
            return cls(url, version)
        url = url.rstrip("/")
        listing = fetch_listing(url).items()
        return cls(url, None, {name: cls(f"{url}/{name}", version) for name, version in listing})

    def __str__(self) -> str:
        return self.url

    @property
    def name(self) -> str:
        return PurePosixPath(self.url).name

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.url).suffix

    def is_dir(self) -> bool:
        return self.version is None

    def resolve(self) -> Self:
        return self

    def open(self, mode: Literal["rb"], buffering: int = REQUEST_SIZE) -> Any:
        """With `buffering=0`, only the bytes that are read are requested."""
        if local_path := _local_paths.get(self):
            return local_path.open(mode)
        reader = _RangeReader(self)
        return io.BufferedReader(reader, buffering) if buffering else reader

    def raise_if_modified(self) -> None:
        try:
            is_modified = fetch_version(self.url) != self.version
        except InputError as error:
            if not (is_modified := error.code == "file-not-found"):
                raise
        if is_modified:
            message = f"{self.url} changed during the run. Run the gate again."
            raise InputError(message, code="file-modified")


class _RangeReader(io.RawIOBase):
    def __init__(self, path: RemotePath) -> None:
        self._path, self._size, self._position = path, get_file_size(path), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if (size := min(len(buffer), self._size - self._position)) <= 0:
            return 0
        if self._size <= _MAX_CACHED_OBJECT_SIZE:
            data = _read_cached_range(self._path, 0, self._size)[self._position :][:size]
        else:
            read = _read_cached_range if size <= _MAX_CACHED_RANGE_SIZE else _read_range
            data = read(self._path, self._position, size)
        buffer[:size] = data
        self._position += size
        return size


def _read_range(path: RemotePath, offset: int, size: int) -> bytes:
    """Check the version after each read, so that every process reads the bytes that are hashed."""
    try:
        return fetch_range(path.url, offset, size)
    finally:  # a change may also be the reason that the request failed
        path.raise_if_modified()


_read_cached_range = lru_cache(maxsize=64)(_read_range)
_local_paths: dict[RemotePath, Path] = {}
_download_locks: dict[RemotePath, threading.Lock] = {}


def get_file_size(path: TablePath) -> int:
    if isinstance(path, Path):
        return path.stat().st_size
    return path.version.size if path.version else 0


def find_matching_urls(pattern: str) -> list[str]:
    """Return the sorted matches, without hidden files. An existing name is not a pattern."""
    validate_url(pattern)
    scheme, _, location = pattern.partition("://")
    root, separator, _ = re.split(r"[*[]", location)[0].rpartition("/")
    if glob.escape(pattern) == pattern or not separator:
        return [pattern]
    try:
        fetch_version(pattern)
    except InputError as error:
        if error.code != "file-not-found":
            raise
    else:
        return [pattern]
    root_url, name_pattern = f"{scheme}://{root}", location[len(root) + 1 :].rstrip("/")
    regex = re.compile(glob.translate(name_pattern, recursive=True, seps="/"))
    names = filter(regex.match, fetch_matches(root_url, name_pattern))
    urls = sorted({f"{root_url}/{name.rstrip('/')}" for name in names})
    for url in urls:
        validate_url(url)  # the links of an HTTP index page may be signed
    return urls


def map_concurrently[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Overlap the latency of requests. The first error cancels those that have not started."""
    with ThreadPoolExecutor(_CONCURRENT_REQUEST_COUNT) as executor:
        return list(executor.map(function, items))


def ensure_local_path(path: TablePath) -> Path:
    """Download a remote table once in each process, for a library that needs a local file."""
    if isinstance(path, Path):
        return path
    with _download_locks.setdefault(path, threading.Lock()):
        if path not in _local_paths:
            with _translate_download_errors(path):
                directory = tempfile.mkdtemp(prefix="pytest-conformal-")
            atexit.register(shutil.rmtree, directory, ignore_errors=True)
            root = Path(directory, "table")
            # An object's name may contain `..`, which must not leave the directory.
            targets = {
                member: target
                for name, member in (path.members or {"": path}).items()
                if (target := Path(os.path.normpath(root / name))).is_relative_to(root)
            }
            map_concurrently(lambda member: _download_file(member, targets[member]), targets)
            _local_paths.update({**targets, path: root})
        return _local_paths[path]


def _download_file(path: RemotePath, target: Path) -> None:
    with _translate_download_errors(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        with path.open("rb", buffering=0) as source, target.open("wb") as file:
            shutil.copyfileobj(source, file, REQUEST_SIZE)


@contextmanager
def _translate_download_errors(path: RemotePath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{path} cannot be copied to {tempfile.gettempdir()} ({error.strerror}). "
            "Set TMPDIR to a writable directory with enough free space.",
            code="url-download-failed",
        ) from None
