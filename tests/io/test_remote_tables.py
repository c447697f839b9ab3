"""Tables at URLs: in fsspec's memory file system, and on S3 and HTTP servers on loopback."""

import os
import pickle
import socket
import sys
import threading
import tracemalloc
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

import fsspec
import fsspec.asyn
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import yaml
from blake3 import blake3
from tests.io.table_reading import read_table

from doc_pages import read_example
from pytest_conformal import certify
from pytest_conformal.cli import main
from pytest_conformal.io import fsspec_client, remote
from pytest_conformal.io.files import expand_patterns
from pytest_conformal.io.hashes import compute_table_digest
from pytest_conformal.models.dependencies import FileAccessTracer
from pytest_conformal.resources import FileManifest
from pytest_conformal.spec.loading import load_spec
from support import generate_stored_columns, raises_code

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
SECRET = "dummy-secret-7f3a"


def write_hdf5(frame, path):
    with pytest.importorskip("h5py").File(path, "w") as file:
        file.update({name: frame[name].to_numpy() for name in frame})


def write_partitions(frame, path):
    frame.assign(part=frame.index % 11).to_parquet(path, partition_cols=["part"])
    for name in ("_SUCCESS", ".hidden.crc"):
        (path / name).write_text("metadata")


WRITERS = {
    "t.csv": partial(pd.DataFrame.to_csv, lineterminator="\r\n"),
    "t.csv.gz": pd.DataFrame.to_csv,
    "t.parquet": pd.DataFrame.to_parquet,
    "partitioned": write_partitions,
    "t.feather": pd.DataFrame.to_feather,
    "t.npz": lambda frame, path: np.savez(path, **frame),
    "t.h5": write_hdf5,
    "t.nc": lambda frame, path: xr.Dataset(frame).to_netcdf(path, engine="netcdf4"),
    "t.zarr": lambda frame, path: xr.Dataset(frame).to_zarr(path, zarr_format=2),
}


@pytest.fixture(autouse=True)
def isolate_clients(monkeypatch, tmp_path):
    """No client may use the developer's account, a proxy or a metadata service."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    environment = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": f"id-{SECRET}",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_MAX_ATTEMPTS": "1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(fsspec.config, "conf", {})
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def set_s3_endpoint(monkeypatch):
    def set_endpoint(port):
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        fsspec.get_filesystem_class("s3").clear_instance_cache()

    return set_endpoint


@pytest.fixture(scope="module")
def s3_port():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield server.get_host_and_port()[1]
    server.stop()


@pytest.fixture
def s3_url(s3_port, set_s3_endpoint):
    set_s3_endpoint(s3_port)
    fsspec.filesystem("s3").mkdir(bucket := uuid4().hex)
    return f"s3://{bucket}"


@pytest.fixture
def memory_url():
    return f"memory://{uuid4().hex}"


@pytest.fixture(params=["memory_url", "s3_url"])
def root_url(request):
    return request.getfixturevalue(request.param)


class RequestHandler(SimpleHTTPRequestHandler):
    """Serves the working directory, but answers /403 with that status, and so on."""

    def send_head(self):
        if self.path[1:].isdigit():
            return self.send_error(int(self.path[1:]), SECRET)
        return super().send_head()

    def log_message(self, *_):
        pass


@pytest.fixture
def http_url():
    with ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def write_object(url, content):
    with fsspec.open(url, "wb") as file:
        file.write(content)


def upload_directory(directory, url):
    for path in directory.rglob("*"):
        if path.is_file():
            write_object(f"{url}/{path.relative_to(directory).as_posix()}", path.read_bytes())


def write_remote_spec(project, url):
    project.write_valid_tables(row_count=200)
    upload_directory(project.root / "specs", url)
    split = {"data": f"{url}/test.csv", "coverage": "exchangeable"}
    return project.write_spec(calibration={"data": f"{url}/cal.csv"}, splits={"test": split})


def get_calibration_error(project, data):
    project.write_valid_tables(row_count=20)
    project.write_spec(calibration={"data": data})
    error = project.get_error()
    assert "specs/m.yaml:7: calibration.data: " in error.message
    assert SECRET not in error.message
    return error


def list_files_with_secret(directory):
    files = [path for path in directory.rglob("*") if path.is_file()]
    assert files
    return [path.name for path in files if SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize("name", WRITERS)
def test_record_equals_that_of_local_table(project, rng, root_url, name):
    project.write_valid_tables(row_count=200)
    (directory := project.root / "specs/tables").mkdir()
    frame = pd.DataFrame(generate_stored_columns(rng, 300))[["y", "y_pred"]] * 1.01
    WRITERS[name](frame, directory / name)
    upload_directory(directory, root_url)
    records = []
    for root in ("tables", root_url):
        project.write_spec(calibration={"data": f"{root}/{name}"})
        certificate = project.certify()
        assert certificate.verdict == "certified", [case.message for case in certificate.cases]
        record = certificate.record_data
        text = repr(record).replace(record.spec_sha256, "")
        records.append(text.replace(f"{root}/", "ROOT/"))
    assert f"ROOT/{name}" in records[0]
    assert records[0] == records[1]


@pytest.mark.parametrize("pattern", ["*.csv", "**/*.csv", "*", "**", "[ab].csv", "c[1].csv", "*/"])
def test_pattern_matches_same_tables_as_on_disk(project, root_url, pattern):
    for name in ("a.csv", "b.csv", "c[1].csv", ".d.csv", "old/a.csv", ".git/a.csv", "_SUCCESS"):
        project.write_file(f"tables/{name}", "x,y\n1,2\n")
    write_partitions(pd.DataFrame({"x": [1, 2]}), project.root / "tables/e.parquet")
    upload_directory(directory := project.root / "tables", root_url)
    expected = [path.relative_to(directory) for path in expand_patterns([pattern], directory)]
    actual = expand_patterns([f"{root_url}/{pattern}"], directory)
    assert [path.url for path in actual] == [f"{root_url}/{name}" for name in expected]


@pytest.mark.parametrize("name", ["t.csv", "t.parquet", "t.feather", "t.npz"])
def test_change_of_object_is_detected_by_reader(project, rng, root_url, name):
    def upload_table():
        WRITERS[name](pd.DataFrame({"x": rng.random(80_000), "y": rng.random(80_000)}), name)
        write_object(f"{root_url}/{name}", (project.root / name).read_bytes())

    upload_table()
    (source,) = expand_patterns([f"{root_url}/{name}"], project.root)
    if name != "t.npz":  # it would be downloaded before the change
        assert read_table(source) == read_table(project.root / name)
    upload_table()
    with raises_code("file-modified"):
        read_table(source)


@pytest.mark.parametrize("is_deleted", [False, True])
def test_change_after_last_read_is_detected(project, root_url, is_deleted):
    manifest = FileManifest.from_spec(load_spec(write_remote_spec(project, root_url)))
    manifest.raise_if_modified()
    filesystem, path = fsspec.url_to_fs(f"{root_url}/cal.csv")
    if is_deleted:
        filesystem.rm(path)
    else:
        filesystem.pipe(path, filesystem.cat(path).replace(b"1", b"2"))
    with raises_code("file-modified") as error:
        manifest.raise_if_modified()
    assert "specs/m.yaml:7: calibration.data: " in str(error.value)


def test_large_object_is_hashed_in_bounded_memory(project, memory_url):
    content = b"x,y\n" + b"1,2\n" * 15_000_000
    write_object(f"{memory_url}/t.csv", content)
    (source,) = expand_patterns([f"{memory_url}/t.csv"], project.root)
    tracemalloc.start()
    digest = compute_table_digest(source)
    _, peak_size = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert digest == f"blake3:{blake3(content).hexdigest()}"
    assert peak_size < len(content) / 2


def test_parquet_reader_requests_only_selected_columns(project, rng, memory_url, monkeypatch):
    content = pd.DataFrame(rng.random((20_000, 20))).rename(columns=str).to_parquet()
    write_object(f"{memory_url}/t.parquet", content)
    sizes = []

    def fetch_range(url, offset, size):
        sizes.append(size)
        return fsspec_client.fetch_range(url, offset, size)

    monkeypatch.setattr(remote, "fetch_range", fetch_range)
    (source,) = expand_patterns([f"{memory_url}/t.parquet"], project.root)
    assert len(read_table(source, ["7"])["7"]) == 20_000
    assert 8 * 20_000 < sum(sizes) < len(content) / 10


def test_other_process_reads_pickled_manifest(project, s3_url):
    manifest = FileManifest.from_spec(load_spec(write_remote_spec(project, s3_url)))
    (project.root / "manifest").write_bytes(content := pickle.dumps(manifest))
    assert SECRET.encode() not in content
    script = (
        "import pickle; from pytest_conformal.io.tables import ColumnRequest, open_table;"
        "(source,) = pickle.load(open('manifest', 'rb')).table_sources['calibration',];"
        "print(next(open_table(source, ColumnRequest(('y',))).iter_batches()).numbers['y'][-1])"
    )
    actual = float(project.run_process(sys.executable, "-c", script).stdout)
    assert actual == read_table(project.root / "specs/cal.csv", ["y"])["y"][-1]


def test_download_stays_inside_its_directory(project, memory_url):
    for name in ("zarr.json", "../outside"):
        write_object(f"{memory_url}/t.zarr/{name}", b"{}")
    (source,) = expand_patterns([f"{memory_url}/t.zarr"], project.root)
    assert len(source.members) == 2
    directory = remote.ensure_local_path(source).parent
    assert {path.name for path in directory.rglob("*")} == {"table", "zarr.json"}


def test_session_writes_no_credentials_and_refuses_them_in_url(project, s3_url):
    write_remote_spec(project, s3_url)
    project.write_spec("signed", calibration={"data": f"{s3_url}/cal.csv?Signature={SECRET}"})
    output = project.run_pytest("specs", "-vv", "--showlocals", "--junitxml=junit.xml").stdout
    assert "specs/signed.yaml:7: calibration.data: " in output
    assert list(project.root.glob("reports/**/*.html"))
    assert f"{s3_url}/cal.csv" in next(project.root.glob("reports/*/m/*.json")).read_text()
    assert SECRET not in output
    assert list_files_with_secret(project.root) == ["signed.yaml"]


@pytest.mark.parametrize(
    "url", [f"memory://user:a/{SECRET}@bucket/t.csv", f"memory://t.csv?token={SECRET}"]
)
def test_url_with_credentials_is_refused_without_quoting_it(project, capsys, url):
    for keys in (
        {"calibration": {"data": [url, url]}},
        {"calibration": url},
        {"calibration": {"data": "cal.csv", "toward": url}},
        {"splits": {"test": url}},
        {"model": {"onnx": url}},
    ):
        with raises_code("url-credentials") as error:
            load_spec(project.write_spec(**keys))
        assert SECRET not in str(error.value)
    project.write_file("model.py", "def predict(x): return x")
    assert main(["init", "--model", "model.py:predict", "--calibration", url, "--test", url]) == 1
    assert "'@' or '?'" in (stderr := capsys.readouterr().err)
    assert SECRET not in stderr


def test_description_may_be_url_with_query(project):
    split = {"data": "t.csv", "coverage": "exchangeable", "about": "memory://notes?run=1"}
    assert load_spec(project.write_spec(splits={"test": split})).spec.splits["test"].about


@pytest.mark.parametrize(
    ("name", "code"), [("absent.csv", "file-not-found"), ("absent/*.csv", "file-no-match")]
)
def test_missing_object_gives_one_error(project, root_url, name, code):
    assert get_calibration_error(project, f"{root_url}/{name}").code == code


def test_unknown_protocol_and_remote_model_are_refused(project):
    assert get_calibration_error(project, "s4://bucket/t.csv").code == "url-unsupported"
    project.write_spec(model={"onnx": "memory://model.onnx"}, inputs=["x"])
    assert project.get_error().code == "url-unsupported"


def test_missing_protocol_package_gives_one_error(project, s3_url, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    error = get_calibration_error(project, f"{s3_url}/t.csv")
    assert error.code == "missing-extra"
    assert "`python -m pip install s3fs`" in error.message


@pytest.mark.parametrize("has_credentials", [True, False])
def test_refused_login_gives_one_error(project, s3_url, monkeypatch, has_credentials):
    write_remote_spec(project, s3_url)
    if has_credentials:
        monkeypatch.setattr("moto.settings.INITIAL_NO_AUTH_ACTION_COUNT", 0)
    else:
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        fsspec.get_filesystem_class("s3").clear_instance_cache()
    assert get_calibration_error(project, f"{s3_url}/cal.csv").code == "file-permission-denied"


@pytest.mark.parametrize("protocol", ["s3", "http"])
@pytest.mark.parametrize("is_listening", [False, True])
def test_unreachable_server_gives_one_error(
    project, set_s3_endpoint, monkeypatch, protocol, is_listening
):
    monkeypatch.setitem(fsspec.config.conf, "http", {"retries": 0})
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        set_s3_endpoint(port := server.getsockname()[1])
        if is_listening:  # it never responds
            server.listen()
            monkeypatch.setattr(fsspec_client, "METADATA_TIMEOUT_SECONDS", 0.2)
        url = "s3://bucket/*.csv" if protocol == "s3" else f"http://127.0.0.1:{port}/t.csv"
        error = get_calibration_error(project, url)
    assert error.code == "url-request-failed"
    assert ("TimeoutError" in error.message) == is_listening


@pytest.mark.parametrize(
    ("status", "code"),
    [(400, "url-request-failed"), (403, "file-permission-denied"), (404, "file-not-found")],
)
def test_http_status_gives_one_error(project, http_url, status, code):
    assert get_calibration_error(project, f"{http_url}/{status}").code == code


def test_retry_does_not_log_authorization_header(project, http_url, monkeypatch, caplog):
    options = {"headers": {"X-Api-Key": SECRET}, "retries": 1, "retry_wait": 0.01}
    monkeypatch.setitem(fsspec.config.conf, "http", options)
    assert get_calibration_error(project, f"{http_url}/503").code == "url-request-failed"
    assert SECRET not in caplog.text


def test_reads_by_library_threads_are_not_attributed_to_model(project):
    WRITERS["t.zarr"](pd.DataFrame({"x": [1.0], "y": [2.0]}), project.root / "t.zarr")
    credentials_path = project.write_file("credentials", SECRET)

    async def refresh_credentials():
        credentials_path.read_bytes()

    def read_during_model_call():
        assert read_table(project.root / "t.zarr") == {"x": [1], "y": [2]}
        fsspec.asyn.sync(fsspec.asyn.get_loop(), refresh_credentials)

    (tracer := FileAccessTracer(project.root)).call(read_during_model_call)
    model_path = project.write_file("model.py", "")
    assert tracer.collect_dependencies(model_path, {}).files == (model_path,)


def test_dask_workers_read_tables_at_urls(project, http_url, dask_client):
    project.write_valid_tables()
    split = {"data": f"{http_url}/specs/test.csv", "coverage": "exchangeable"}
    project.write_spec(calibration={"data": f"{http_url}/specs/cal.csv"}, splits={"test": split})
    expected = project.certify().serialized_record.text
    assert project.certify(executor=dask_client).serialized_record.text == expected


def test_table_is_read_over_http(project, http_url):
    project.write_file("t.csv", "x,y\n1,2\n")
    (source,) = expand_patterns([f"{http_url}/t.csv"], project.root)
    assert read_table(source) == {"x": [1], "y": [2]}


def test_approval_follows_content_of_inherited_url(project, memory_url):
    base = write_remote_spec(project, memory_url).rename(project.root / "base.yaml")
    path = project.write_file("specs/m.yaml", f"extends: ../{base.name}\n")
    certify(path, reports="reports")
    assert main(["approve"]) == 0
    assert certify(path, reports="reports").changes == ()
    project.write_valid_tables(row_count=200, seed=1)
    upload_directory(project.root / "specs", memory_url)
    assert len(certify(path, reports="reports").changes) >= 2


def test_commands_accept_urls(project, rng, memory_url):
    project.write_file("model.py", "def predict(x): return 2 * x")
    for name in ("cal", "test", "states"):
        x = rng.uniform(size=500)
        frame = pd.DataFrame({"x": x, "y": 2 * x + rng.normal(0, 0.1, 500)})
        write_object(f"{memory_url}/{name}.parquet", frame.to_parquet())
    tables = ["--calibration", f"{memory_url}/cal.parquet", "--test", f"{memory_url}/t*.parquet"]
    arguments = ["--model", "model.py:predict", "--inputs", "x", "--outputs", "y", *tables]
    assert main(["init", *arguments, "--ci", "github"]) == 0
    assert "[remote]" in (project.root / ".github/workflows/conformal.yml").read_text()
    assert certify("specs/model.yaml", reports="reports").verdict == "certified"
    assert main(["approve"]) == 0
    arguments = ["specs/model.yaml", f"{memory_url}/states.parquet"]
    assert main(["drift", *arguments]) == main(["monitor", *arguments]) == 0
    assert main(["select", *arguments, "--count", "7", "--output", "selected.csv"]) == 0
    assert len(pd.read_csv("selected.csv")) == 7


def test_local_session_does_not_import_fsspec(project, rng):
    project.write_valid_tables(row_count=200)
    pd.DataFrame(generate_stored_columns(rng, 300)).to_parquet("specs/cal.parquet")
    script = (
        "import sys, pytest_conformal;"
        "print(pytest_conformal.certify(sys.argv[1]).verdict, 'fsspec' in sys.modules)"
    )
    path = project.write_spec(calibration={"data": "cal.parquet"})
    assert project.run_process(sys.executable, "-c", script, path).stdout == "certified False\n"


def test_documented_example_is_certified(project, rng, s3_url):
    fsspec.filesystem("s3").mkdir("runs")
    for name in ("calibration/1.parquet", "calibration/2.parquet"):
        frame = pd.DataFrame(generate_stored_columns(rng, 300))
        write_object(f"s3://runs/{name}", frame.to_parquet())
    project.write_valid_tables(row_count=200)
    project.write_spec(**yaml.safe_load(read_example("inputs#tables-at-urls:yaml")))
    certificate = project.certify()
    assert certificate.verdict == "certified"
    assert "s3://runs/calibration/2.parquet" in certificate.record_data.files
