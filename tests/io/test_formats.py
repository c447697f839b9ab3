"""Feather and Arrow files are read, and other known formats are refused by name."""

import gzip

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pytest
from tests.io.table_reading import read_table

from pytest_conformal.io.files import expand_patterns
from pytest_conformal.io.tables import read_column_names
from support import raises_code

FRAME = pd.DataFrame({"x": [1.0, 2.0, None], "mode": ["L", "NA", None], "y": [3, 4, 5]})


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)


def write_with_polars(table, path):
    polars = pytest.importorskip("polars")
    polars.from_arrow(table).cast({"mode": polars.Categorical}).write_ipc(path)


@pytest.mark.parametrize("write", [pyarrow.feather.write_feather, write_stream, write_with_polars])
def test_arrow_file_is_read(tmp_path, write):
    profiles = np.arange(6.0).reshape(3, 2).tolist()
    write(pa.table(FRAME.assign(profile=profiles)), path := tmp_path / "table.arrow")
    assert read_column_names(path) == ["x", "mode", "y", "profile"]
    assert read_table(path, ("profile", "y", "x"), ("mode",)) == {
        "profile": profiles,
        "x": [1, 2, None],
        "y": [3, 4, 5],
        "mode": ["L", "NA", ""],
    }


def test_large_record_batch_is_split(tmp_path):
    table = pa.table({"x": np.arange(70_000), "y": np.arange(70_000) % 3 == 0})
    pyarrow.feather.write_feather(table, tmp_path / "table.feather", chunksize=70_000)
    assert read_table(tmp_path / "table.feather") == table.to_pydict()


@pytest.mark.parametrize("write", [pyarrow.feather.write_feather, write_stream])
def test_every_truncation_is_an_error(tmp_path, write):
    write(pa.table(FRAME), path := tmp_path / "table.arrow")
    content = path.read_bytes()
    for size in range(8, len(content), 8):  # messages are aligned to 8 bytes
        path.write_bytes(content[:size])
        with raises_code("file-unreadable"):
            read_table(path)


@pytest.mark.parametrize(
    ("file_name", "write", "format_name"),
    [
        ("table", lambda path: FRAME.to_json(path, orient="records", lines=True), "JSON Lines"),
        ("table", lambda path: FRAME.to_json(path, orient="records", indent=2), "JSON"),
        ("t.jsonl.gz", lambda path: path.write_bytes(gzip.compress(b'{"x": 1}')), "JSON Lines"),
        ("table", FRAME.to_orc, "ORC"),
        ("table", FRAME.dropna().to_stata, "Stata"),
        ("table", lambda path: FRAME.dropna().to_stata(path, version=118), "Stata"),
        ("table.csv.dvc", lambda path: path.write_text("outs:\n- md5: 0a\n"), "dvc pull"),
    ],
)
def test_unsupported_format_is_named(tmp_path, file_name, write, format_name):
    write(tmp_path / file_name)
    with raises_code("table-unsupported-format") as error:
        read_table(tmp_path / file_name)
    assert format_name in str(error.value).removeprefix(str(tmp_path))


@pytest.mark.parametrize("first_column", ["ORC", "root", "Obj", "SIMPLE", "{x}", "FEA1"])
def test_header_that_resembles_a_signature_is_text(tmp_path, first_column):
    (path := tmp_path / "table.csv").write_text(f"{first_column},x,y\n0,1,2\n")
    assert read_table(path) == {"x": [1], "y": [2]}


@pytest.mark.parametrize(
    ("pattern", "pointer", "code"),
    [
        ("table.csv", "table.csv.dvc", "file-not-found"),
        ("data/runs/table.csv", "data.dvc", "file-not-found"),
        ("data/*.csv", "data.dvc", "file-no-match"),
    ],
)
def test_unpulled_dvc_file_names_its_pointer(tmp_path, pattern, pointer, code):
    (tmp_path / pointer).write_text("outs:\n- md5: 0a\n")
    with raises_code(code) as error:
        expand_patterns([pattern], tmp_path)
    error.match(f"{pointer}.*dvc pull")
