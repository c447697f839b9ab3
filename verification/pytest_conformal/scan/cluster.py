"""The scan on a Dask cluster, whose workers read the tables and load the model themselves."""

import copy
import pickle
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from importlib import metadata
from pathlib import Path
from threading import RLock
from typing import Any
from uuid import uuid4

import cloudpickle
from distributed import Client, KilledWorker, get_client

from pytest_conformal.errors import InputError
from pytest_conformal.io.hashes import FileVersion, compute_table_digest, get_file_version
from pytest_conformal.resources import MODEL
from pytest_conformal.scan.executors import ProgressCallback, Task, Worker

_PACKAGE_NAME = "pytest-conformal"
_PENDING_TASKS_PER_THREAD = 4
_MIN_PENDING_TASK_COUNT = 16  # for a cluster that starts workers when it has tasks
_CONNECT_TIMEOUT_SECONDS = 10
_WORKER_LOCK = RLock()  # a Dask worker may have several threads


def connect_to_scheduler(address: str) -> Client:
    try:
        return Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"--conformal-scheduler={address}: no Dask scheduler answers ({error}). "
            "Start one with `dask scheduler`, and give the address that it prints.",
            code="cluster-unreachable",
        ) from error


class ClusterExecutor:
    runs_user_code_in_parallel = True

    def __init__(self, client: Client) -> None:
        self._client: Any = client

    def map_task[Argument, Result](
        self, task: Task[Argument, Result], arguments: Iterable[Argument], report: ProgressCallback
    ) -> Generator[Result]:
        client, pending = self._client, deque[Any]()
        try:
            thread_count = sum(client.nthreads().values())
            capacity = max(_MIN_PENDING_TASK_COUNT, _PENDING_TASKS_PER_THREAD * thread_count)
            with self._publish_task(task) as name:
                for index, argument in enumerate(arguments):
                    pending.append(client.submit(_run_task, name, argument, key=(name, index)))
                    if len(pending) >= capacity:
                        yield _unpack_outcome(task, pending.popleft().result(), report)
                while pending:
                    yield _unpack_outcome(task, pending.popleft().result(), report)
        except KilledWorker as error:
            raise task.surrogate.source.make_error(
                f"the same rows ended {error.allowed_failures + 1} Dask workers. If their logs "
                "show a lack of memory, give each more. Otherwise fix the model's crash.",
                *task.table_key,
                code="cluster-worker-lost",
            ) from None
        except (CancelledError, ImportError, OSError, RuntimeError) as error:
            raise task.surrogate.source.make_error(
                f"Dask could not run the scan ({error!r}). Check that the scheduler is running, "
                f"and that it and every worker have {_PACKAGE_NAME} installed.",
                *task.table_key,
                code="cluster-unreachable",
            ) from None
        finally:
            for future in pending:
                future.release()

    @contextmanager
    def _publish_task(self, task: Task[Any, Any]) -> Iterator[str]:
        """Keep `task` on the scheduler, where it survives the loss of every worker.

        As a dependency, it would also draw all the chunks to the one worker that holds it.
        """
        name = f"conformal-scan-{uuid4().hex}"
        self._client.publish_dataset(_serialize_task(task), name=name)
        try:
            yield name
        finally:
            self._client.unpublish_dataset(name)


@dataclass(frozen=True)
class _Outcome:
    result: Any
    error: InputError | None
    row_count: int = 0
    # Of the user code, and of each table file that may be a copy of the client's.
    digests: tuple[tuple[Path, str], ...] = ()
    packages: tuple[tuple[str, str], ...] = ()  # the names and versions that the model imports


def _serialize_task(task: Task[Any, Any]) -> tuple[str, bytes]:
    try:
        return metadata.version(_PACKAGE_NAME), cloudpickle.dumps(task)
    except Exception as error:  # an object's `__reduce__` may raise anything
        raise task.surrogate.source.make_error(
            f"an in-memory model or table cannot be sent to the Dask workers ({error!r}). "
            "Save it to a file, and name that file in the spec.",
            code="cluster-unpicklable",
        ) from error


def _unpack_outcome(task: Task[Any, Any], outcome: _Outcome, report: ProgressCallback) -> Any:
    manifest = task.surrogate.manifest
    for path, digest in outcome.digests:
        if digest != compute_table_digest(path):
            raise manifest.source.make_error(
                f"{manifest.to_relative_path(path)} has other contents on a Dask worker than on "
                "this machine. Copy it again, or put the project on a shared file system.",
                code="cluster-file-mismatch",
            )
    if outcome.error:
        raise outcome.error
    for name, version in outcome.packages:
        if version != (local_version := _find_version(name)):
            raise manifest.source.make_error(
                f"uses {name} {version} on a Dask worker, but this machine has {local_version}. "
                "Install the same version on both.",
                *MODEL,
                code="cluster-package-mismatch",
            )
    task.surrogate.loader.add_worker_packages(dict(outcome.packages))
    report(outcome.row_count)
    return outcome.result


def _find_version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "none"


def _run_task(name: str, argument: Any) -> _Outcome:
    with _WORKER_LOCK:
        remote_task = _fetch_task(name)
    return remote_task.run(argument)


@lru_cache(maxsize=2)
def _fetch_task(name: str) -> _RemoteTask:
    return _RemoteTask(get_client().get_dataset(name))


class _RemoteTask:
    def __init__(self, serialized: tuple[str, bytes]) -> None:
        self._serialized = serialized

    def run(self, argument: Any) -> _Outcome:
        row_counts: list[int] = []
        digests: tuple[tuple[Path, str], ...] = ()
        try:
            with _WORKER_LOCK:
                task, files = self._task, self._unverified_files
            digests = tuple((path, digest) for path, (_, digest) in files.items())
            result = task.function(argument, Worker(_call_with_lock, row_counts.append))
            manifest, loader = task.surrogate.manifest, task.surrogate.loader
            manifest.validate_versions({path: version for path, (version, _) in files.items()})
            with _WORKER_LOCK:
                loader.validate_accessed_files()
                packages = tuple(loader.get_model_packages().items())
        except InputError as error:  # returned, since Dask would log a traceback
            return _Outcome(None, copy.copy(error), digests=digests)
        return _Outcome(result, None, sum(row_counts), digests, packages)

    @cached_property
    def _task(self) -> Task[Any, Any]:
        client_version, data = self._serialized
        if client_version != (version := _find_version(_PACKAGE_NAME)):
            raise InputError(
                f"a Dask worker has {_PACKAGE_NAME} {version}, but this machine has "
                f"{client_version}. Install the same version on both.",
                code="cluster-package-mismatch",
            )
        try:
            task: Task[Any, Any] = pickle.loads(data)
        except ImportError as error:
            raise InputError(
                f"a Dask worker cannot import what the spec needs ({error}). "
                "Install the same packages as on this machine.",
                code="cluster-package-mismatch",
            ) from error
        return task

    @cached_property
    def _unverified_files(self) -> dict[Path, tuple[FileVersion, str]]:
        """The version and digest of the files that the client must compare with its own.

        A table file with the client's inode, size and times is the same file, and is not hashed.
        Nor is an object at a URL, whose version is checked after every read.
        """
        manifest = self._task.surrogate.manifest
        code_paths, key = manifest.list_code_files(), self._task.table_key
        # Those of the client too, since Zarr would read a chunk that this worker lacks as zeros.
        directories = set(manifest.list_table_paths(key))
        members = [p for p in manifest.file_versions if not directories.isdisjoint(p.parents)]
        try:
            paths = [*code_paths, *members, *manifest.list_table_files(key)]
            versions = {path: get_file_version(path) for path in paths if isinstance(path, Path)}
            return {
                path: (version, compute_table_digest(path))
                for path, version in versions.items()
                if path in code_paths or version != manifest.file_versions.get(path)
            }
        except InputError as error:
            raise manifest.source.make_error(
                f"on a Dask worker, {error} Every worker needs the files at the same paths.",
                code="cluster-file-mismatch",
            ) from error


def _call_with_lock(function: Any) -> Any:
    with _WORKER_LOCK:
        return function()
