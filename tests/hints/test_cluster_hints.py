"""Each fault of a Dask cluster is one error, which following its hint removes."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import zarr

from model_project import get_error, write_model_spec
from pytest_conformal import certify
from pytest_conformal.scan import cluster
from support import generate_stored_columns, raises_code


def test_model_that_always_kills_its_worker_is_one_error(project, dask_client):
    def set_allowed_failures(count, dask_scheduler):
        dask_scheduler.allowed_failures = count

    spec = write_model_spec(project, "os._exit(0)", row_count=100)
    dask_client.run_on_scheduler(set_allowed_failures, 0)
    try:
        assert get_error(certify(spec, executor=dask_client)).code == "cluster-worker-lost"
    finally:
        dask_client.run_on_scheduler(set_allowed_failures, 3)
        dask_client.wait_for_workers(2, timeout=120)
    assert certify(write_model_spec(project), executor=dask_client).verdict == "certified"


@pytest.mark.parametrize("name", ["model.py", "test.csv"])
def test_worker_with_other_file_contents_is_an_error(project, dask_client, monkeypatch, name):
    """The file has other contents only while the workers run, as if they had a stale copy."""
    spec = write_model_spec(project, row_count=200)
    path, unpack_outcome = project.root / "specs" / name, cluster._unpack_outcome
    contents, serialize_task = path.read_bytes(), cluster._serialize_task

    def serialize_and_replace(task):
        path.write_bytes(contents + b"# stale\n")
        return serialize_task(task)

    def restore_and_unpack(*arguments):
        path.write_bytes(contents)
        return unpack_outcome(*arguments)

    monkeypatch.setattr(cluster, "_serialize_task", serialize_and_replace)
    monkeypatch.setattr(cluster, "_unpack_outcome", restore_and_unpack)
    monkeypatch.setattr("pytest_conformal.resources.FileManifest.raise_if_modified", lambda _: None)
    error = get_error(certify(spec, executor=dask_client))
    assert error.code == "cluster-file-mismatch"
    assert name in error.message
    monkeypatch.undo()
    assert certify(spec, executor=dask_client).verdict == "certified"


def test_worker_without_a_chunk_of_a_store_is_an_error(project, rng, dask_client, monkeypatch):
    project.write_valid_tables(row_count=200)
    store_path = project.root / "specs/cal.zarr"
    store = zarr.open_group(store_path, mode="w")
    for name, values in generate_stored_columns(rng, 200).items():
        store.create_array(name, data=values, chunks=(100,))
    spec, serialize_task = (
        project.write_spec(calibration={"data": "cal.zarr"}),
        cluster._serialize_task,
    )
    monkeypatch.setattr(
        cluster,
        "_serialize_task",
        lambda task: (store_path / "y/c/1").unlink() or serialize_task(task),
    )
    assert get_error(certify(spec, executor=dask_client)).code == "cluster-file-mismatch"


def test_worker_with_other_package_version_is_an_error(project, dask_client, monkeypatch):
    find_version = cluster._find_version
    monkeypatch.setattr(
        cluster, "_find_version", lambda name: "0.1" if name == "scipy" else find_version(name)
    )
    spec = write_model_spec(project, row_count=200)
    assert get_error(certify(spec, executor=dask_client)).code == "cluster-package-mismatch"
    monkeypatch.undo()
    assert certify(spec, executor=dask_client).verdict == "certified"


def test_file_that_model_reads_on_worker_must_be_hashed(project, dask_client):
    project.write_file("specs/weights.txt", "2")
    statement = "(pathlib.Path(__file__).parent / 'weights.txt').read_text()"
    spec = write_model_spec(project, statement, row_count=200)
    assert get_error(certify(spec, executor=dask_client)).code == "file-unlisted"
    spec = project.write_spec(
        model={"python": "model.py:predict", "files": ["weights.txt"]}, inputs=["x"]
    )
    assert certify(spec, executor=dask_client).verdict == "certified"


def test_model_that_cannot_be_pickled_is_an_error(project, dask_client):
    spec, lock = write_model_spec(project), threading.Lock()
    keys = {"extends": str(spec), "model": lambda x: lock and 2 * x}
    assert get_error(certify(keys, executor=dask_client)).code == "cluster-unpicklable"
    assert certify(spec, executor=dask_client).verdict == "certified"


def test_other_executor_is_refused(project):
    spec = write_model_spec(project)
    with raises_code("executor-unsupported"):
        certify(spec, executor=4)
    with ThreadPoolExecutor(4) as pool:
        assert certify(spec, executor=pool).verdict == "certified"


def test_scheduler_that_does_not_answer_is_an_error(dask_client, monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_TIMEOUT_SECONDS", 0.5)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with raises_code("cluster-unreachable"):
            cluster.connect_to_scheduler(f"tcp://127.0.0.1:{unused.getsockname()[1]}")
    monkeypatch.undo()
    with cluster.connect_to_scheduler(dask_client.scheduler.address) as client:
        assert len(client.nthreads()) == 2
