"""Trace the files that user code reads and the packages that it imports."""

import ast
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from types import FrameType
from typing import Any

from pytest_conformal.models.imports import PACKAGE_DIRECTORY, SourceOnlyLoader, is_library

_AUDIT_EVENTS = frozenset(
    {"open", "ctypes.dlopen", "sqlite3.connect", "os.rename", "pickle.find_class"}
)
# These read source lines to format warnings, and the metadata of installed packages.
_IGNORED_MODULES = ("linecache", "importlib.metadata", "importlib_metadata")
_LOADER_MODULES = ("pytest_conformal.models.functions", "pytest_conformal.models.imports")
_SYSTEM_PATHS = ("/proc", "/sys", "/etc", "/usr/lib", "/usr/share", "~/.cache", "~/Library/Caches")

# The tracer and start time (ns) of each call in progress. The innermost call is last.
_call_stack: list[tuple[FileAccessTracer, int]] = []


@dataclass(frozen=True)
class Dependencies:
    """The user's files, source file first, and the version of each imported package."""

    files: tuple[Path, ...]
    packages: dict[str, str]


class FileAccessTracer:
    """Records file access through an audit hook, which files opened by native code bypass."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._read_paths: set[Path] = set()
        self._written_paths: set[Path] = set()
        self._indirect_imports: set[str] = set()

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        _install_audit_hook()
        _call_stack.append((self, time.time_ns()))
        try:
            return function(*args, **kwargs)
        finally:
            _call_stack.pop()

    def collect_dependencies(self, source: Path, module_files: Mapping[str, Path]) -> Dependencies:
        """Packages are parsed from import statements, so `sys.modules` does not affect them."""
        read_paths = {p for p in self._read_paths if self._is_user_file(p) and p.is_file()}
        other_files = {p.resolve(): p for p in sorted({*read_paths, *module_files.values()})}
        other_files.pop(source.resolve(), None)
        files = (source, *other_files.values())
        imported = {name for path in files if path.suffix == ".py" for name in _iter_imports(path)}
        top_level_names = {name.partition(".")[0] for name in imported | self._indirect_imports}
        user_names = {name.partition(".")[0] for name in module_files}
        return Dependencies(files, get_package_versions(top_level_names - user_names))

    def record_import(self, module_name: str) -> None:
        """Record a module that a model file requires, although no import statement names it."""
        self._indirect_imports.add(module_name)

    def record_event(self, event: str, args: tuple[Any, ...], start_time_ns: int) -> None:
        if event == "pickle.find_class":
            self.record_import(args[0])
        elif event == "os.rename":
            if _to_absolute_path(args[0]) in self._written_paths:
                self._written_paths.add(_to_absolute_path(args[1]))
        elif isinstance(args[0], str | bytes | os.PathLike):
            path, flags = _to_absolute_path(args[0]), args[2] if event == "open" else os.O_RDONLY
            if flags & (os.O_TRUNC | os.O_EXCL):
                self._written_paths.add(path)
            elif not flags & os.O_WRONLY and path not in self._written_paths:
                if path.parent.name == "__pycache__":
                    path = Path(source_from_cache(str(path)))
                # A file modified during this call is the output of a subprocess.
                if not start_time_ns < path.stat().st_mtime_ns <= time.time_ns():
                    self._read_paths.add(path)

    def _is_user_file(self, path: Path) -> bool:
        if is_library(path):
            return False
        environment_paths = (f"{sys.prefix}/{name}" for name in ("lib", "share", "pyvenv.cfg"))
        system_paths = (
            Path(os.path.expanduser(name))  # noqa: PTH111 - Path.expanduser raises without a home
            for name in (*_SYSTEM_PATHS, *environment_paths)
        )
        return not any(
            path.is_relative_to(system_path) and not self._directory.is_relative_to(system_path)
            for system_path in system_paths
        )


def get_package_versions(module_names: Iterable[str]) -> dict[str, str]:
    """Return the version of each installed distribution that provides a top-level module."""
    third_party = set(module_names) - sys.stdlib_module_names - {PACKAGE_DIRECTORY.name, "__main__"}
    return dict(sorted(item for name in third_party for item in _find_distributions(name)))


@cache
def _find_distributions(module_name: str) -> list[tuple[str, str]]:
    from importlib import metadata

    # Most distributions have the name of their module, and the full index is slow to build.
    with suppress(metadata.PackageNotFoundError):
        return [(module_name, metadata.version(module_name))]
    return [(name, metadata.version(name)) for name in _index_distributions().get(module_name, ())]


@cache
def _index_distributions() -> Mapping[str, list[str]]:
    from importlib import metadata

    return metadata.packages_distributions()


def _iter_imports(path: Path) -> Iterator[str]:
    with suppress(SyntaxError, ValueError):  # the file may have been read as data, not imported
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module


def _to_absolute_path(name: Any) -> Path:
    return Path(os.fsdecode(name)).absolute()


@cache
def _install_audit_hook() -> None:
    def handle_event(event: str, args: tuple[Any, ...]) -> None:
        if _call_stack and event in _AUDIT_EVENTS and _is_user_access(sys._getframe().f_back):
            with suppress(OSError, ValueError, IndexError):  # raising would fail the user's call
                tracer, start_time_ns = _call_stack[-1]
                tracer.record_event(event, args, start_time_ns)

    sys.addaudithook(handle_event)


def _is_user_access(frame: FrameType | None) -> bool:
    """Return False for file access by this package, or by a library during its import."""
    # fsspec's event loop runs the requests for remote tables, and reads their credentials.
    if threading.current_thread().name == "fsspecIO":
        return False
    ignored_prefixes = (*_IGNORED_MODULES, f"{PACKAGE_DIRECTORY.name}.")
    while frame and frame.f_code is not FileAccessTracer.call.__code__:
        module_name = str(frame.f_globals.get("__name__"))
        if module_name.startswith(ignored_prefixes) and module_name not in _LOADER_MODULES:
            return False
        if frame.f_code.co_name == "<module>" and (file := frame.f_globals.get("__file__")):
            is_named_in_spec = isinstance(frame.f_globals.get("__loader__"), SourceOnlyLoader)
            return is_named_in_spec or not is_library(file)
        frame = frame.f_back
    return True  # a thread with no frame of this package was started by user code
