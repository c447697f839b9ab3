"""One thread, many threads and a Dask cluster give the same record."""

import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from distributed import Client

from doc_pages import read_example
from model_project import get_error, write_model_spec
from pytest_conformal import certify
from pytest_conformal.io.tables import batch
from pytest_conformal.io.tables.text import blocks
from pytest_conformal.scan import calibration, tables
from random_specs import RandomSpec
from support import REPOSITORY, generate_stored_columns


@pytest.fixture
def small_segments(monkeypatch):
    """Give a table of a few thousand rows many chunks, and more rows than its sample."""
    monkeypatch.setattr(batch, "MAX_BATCH_ROW_COUNT", 100)
    monkeypatch.setattr(blocks, "_BLOCK_SIZE", 30_000)
    monkeypatch.setattr(blocks, "_SEGMENT_SIZE", 30_000)
    monkeypatch.setattr(calibration, "_MAX_SAMPLE_SIZE", 500)
    monkeypatch.setattr(tables, "_MAX_SPLIT_SAMPLE_SIZE", 500)


def compute_record(spec, executor):
    certificate = certify(spec, executor=executor)
    assert certificate.serialized_record, [case.message for case in certificate.cases]
    return certificate.serialized_record.text


def compute_on_threads(spec, thread_count):
    with ThreadPoolExecutor(thread_count) as pool:
        return compute_record(spec, pool)


def write_frame(path, frame):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        frame.to_parquet(path, row_group_size=300)
    elif path.suffix == ".feather":
        frame.to_feather(path, chunksize=300)
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            for name, column in frame.items():
                file.create_dataset(name, data=column, chunks=(450,), compression="gzip")
    elif path.suffix == ".nc":
        frame.to_xarray().to_netcdf(path)
    elif path.suffix == ".npz":
        np.savez_compressed(path, **frame)
    else:
        frame.to_csv(path, index=False)


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "parquet", "feather", "h5", "nc", "npz"])
def test_formats_give_one_record_on_every_executor(
    project, rng, dask_client, small_segments, suffix
):
    for index, name in enumerate(("cal", "test")):
        frame = pd.DataFrame(generate_stored_columns(rng, 3_600, group_count=90, correlation=0.2))
        frame["run"] += 1_000 * index
        frame["mode"] = rng.integers(3, size=len(frame))
        frame = frame.sample(frac=1, random_state=0, ignore_index=True)
        write_frame(project.root / "specs" / f"{name}.{suffix}", frame)
    keys = {"group": "run", "where": {"x": {"max": 0.9}}}
    split = keys | {"data": f"test.{suffix}", "coverage": "exchangeable"}
    spec = project.write_spec(
        inputs=["x"],
        guard={"box": {"x": [0.05, 1]}},
        calibration=keys | {"data": f"cal.{suffix}", "by": "mode"},
        splits={"test": split | {"slices": {"by": ["mode", "x"], "min": 0.5}}},
    )
    expected = compute_on_threads(spec, 1)
    assert compute_on_threads(spec, 5) == expected
    assert compute_record(spec, dask_client) == expected


@pytest.mark.parametrize("seed", range(4))
def test_random_specs_give_one_record_on_every_executor(dask_client, small_segments, seed):
    generator = RandomSpec(seed)
    spec = generator.build_spec() | {"training": generator.build_table(2_000)}
    dask_client.upload_file(str(REPOSITORY / "tests/random_specs.py"))
    expected = compute_on_threads(spec, 1)
    assert compute_on_threads(spec, 3) == expected
    assert compute_record(spec, dask_client) == expected


def test_reference_spec_with_onnx_model_and_guard_gives_one_record(dask_client, small_segments):
    spec = REPOSITORY / "specs/transport-mast-u.yaml"
    expected = compute_on_threads(spec, 1)
    assert compute_on_threads(spec, 3) == expected
    assert compute_record(spec, dask_client) == expected


@pytest.mark.parametrize("thread_count", [1, 3])
def test_blank_lines_and_comments_do_not_change_sample(project, small_segments, thread_count):
    project.write_valid_tables(3_000)
    spec = project.write_spec(inputs=["x"])
    expected = certify(spec).plots
    for name in ("cal.csv", "test.csv"):
        lines = (project.root / "specs" / name).read_text().splitlines()
        for index in (2_900, 1_700, 1_700, 20):
            lines[index:index] = ["", "# a comment"]
        project.write_file(f"specs/{name}", "\n".join(lines) + "\n")
    with ThreadPoolExecutor(thread_count) as pool:
        actual = certify(spec, executor=pool).plots
    assert actual == expected


def test_quoted_line_breaks_are_not_cut(project, rng, small_segments):
    for name in ("cal.csv", "test.csv"):
        columns = generate_stored_columns(rng, 2_000)
        project.write_table(name, columns | {"note": ["a\n1,2,3,4\nb"] * 2_000})
    coverage = certify(project.write_spec()).cases
    (case,) = (case for case in coverage if case.check == "coverage")
    assert case.figures["rows"] == 2_000


def test_first_fault_in_table_order_is_one_error_with_its_line(
    project, dask_client, small_segments
):
    project.write_valid_tables(3_000)
    lines = (project.root / "specs/test.csv").read_text().splitlines()
    lines[1_999], lines[2_899] = "0.5,0.5,", "0.5,0.5,text"
    project.write_file("specs/test.csv", "\n".join(lines) + "\n")
    spec = project.write_spec()
    errors = [get_error(certify(spec, executor=executor)) for executor in (None, dask_client)]
    assert errors[0].message == errors[1].message
    assert errors[0].code == "table-missing-value"
    assert "test.csv:2000:" in errors[0].message


def test_threads_call_python_model_on_calling_thread(small_segments):
    thread_ids, rng = set(), np.random.default_rng(0)

    def predict(inputs):
        thread_ids.add(threading.get_ident())
        return inputs

    def build_table():
        x = rng.uniform(size=2_000)
        return {"data": {"x": x, "y": x + rng.normal(size=2_000)}}

    split = build_table() | {"coverage": "exchangeable"}
    spec = {"model": predict, "inputs": ["x"], "outputs": ["y"], "splits": {"test": split}}
    compute_on_threads(spec | {"calibration": build_table()}, 4)
    assert thread_ids == {threading.get_ident()}


def test_keyboard_interrupt_in_model_leaves_no_thread(project, small_segments):
    spec = write_model_spec(project, "raise KeyboardInterrupt")
    with ThreadPoolExecutor(3) as pool:
        with pytest.raises(KeyboardInterrupt):
            certify(spec, executor=pool)
        barrier = threading.Barrier(3, timeout=30)
        assert len(list(pool.map(lambda _: barrier.wait(), range(3)))) == 3


def test_both_workers_predict_and_record_lists_their_packages(project, dask_client):
    directory = project.root / "calls"
    directory.mkdir()
    spec = write_model_spec(
        project, f"time.sleep(0.1); os.makedirs(f'{directory}/{{os.getpid()}}', exist_ok=True)"
    )
    actual = compute_record(spec, dask_client)
    assert {int(path.name) for path in directory.iterdir()} >= {
        *dask_client.run(os.getpid).values()
    }
    assert '"scipy"' in actual
    assert actual == compute_on_threads(spec, 1)


def test_killed_worker_is_retried(project, dask_client):
    marker = project.root / "kill"
    statement = f"if os.path.isdir('{marker}') and x[0, 0] > 0.5: os.rmdir('{marker}'); os._exit(9)"
    spec = write_model_spec(project, statement)
    expected, process_ids = compute_on_threads(spec, 2), {*dask_client.run(os.getpid).values()}
    marker.mkdir()
    assert compute_record(spec, dask_client) == expected
    dask_client.wait_for_workers(2, timeout=120)
    assert not marker.exists()
    assert {*dask_client.run(os.getpid).values()} != process_ids


def test_documented_cluster_gives_record_of_one_thread(project):
    write_model_spec(project)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    example = read_example("running#a-dask-cluster:sh").replace("8786", str(port))
    *servers, (_, *arguments) = (line.rstrip(" &").split() for line in example.splitlines())
    with ExitStack() as stack:
        for program, *options in servers:
            command = [Path(sys.executable).with_name(program), *options]
            server = subprocess.Popen([*command, "--dashboard-address", "127.0.0.1:0"])
            stack.enter_context(server)
            stack.callback(server.terminate)
        Client(f"127.0.0.1:{port}", timeout=120, set_as_default=False).close()
        on_cluster = project.run_pytest(*arguments)
    on_thread = project.run_pytest("specs", "--conformal-workers=1", "--conformal-reports=other")
    assert on_cluster.returncode == on_thread.returncode == 0, on_cluster.stdout + on_thread.stdout
    first, second = (path.read_text() for path in project.root.glob("*/records/m/*.json"))
    assert first == second


@pytest.mark.parametrize(
    "options",
    [["--conformal-workers=0"], ["--conformal-workers=2", "--conformal-scheduler=127.0.0.1:1"]],
)
def test_invalid_pytest_options_are_usage_errors(project, options):
    assert project.run_pytest(".", *options).returncode == pytest.ExitCode.USAGE_ERROR
