import pickle
import subprocess
import sys
import zipfile
from decimal import Decimal

import h5py
import netCDF4
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tests.io.table_reading import read_table

from pytest_conformal.io.tables import ColumnRequest, open_table, read_column_names
from support import raises_code

pytestmark = pytest.mark.tables


def write_parquet(path, **columns):
    arrays = {
        name: values.tolist() if np.ndim(values) > 1 else values for name, values in columns.items()
    }
    pq.write_table(pa.table(arrays), path, row_group_size=50_000)


def write_npz(path, **columns):
    with path.open("wb") as file:
        np.savez_compressed(file, **columns)


def write_hdf5(path, **columns):
    with h5py.File(path, "w") as file:
        for name, values in columns.items():
            file[name] = values.astype("S") if values.dtype.kind == "U" else values


def write_netcdf4(path, netcdf_format="NETCDF4", **columns):
    with netCDF4.Dataset(path, "w", format=netcdf_format) as file:
        for name, values in columns.items():
            if values.dtype.kind == "U":
                values = values.astype("S").view("S1").reshape(len(values), -1)
            axes = [
                file.createDimension(f"{name}{axis}", length)
                for axis, length in enumerate(values.shape)
            ]
            file.createVariable(name, values.dtype, axes)[:] = values


def write_netcdf3(path, **columns):
    write_netcdf4(path, "NETCDF3_64BIT_OFFSET", **columns)


parametrize_formats = pytest.mark.parametrize(
    "write", [write_parquet, write_npz, write_hdf5, write_netcdf4, write_netcdf3]
)


@parametrize_formats
def test_dtypes_and_shapes_are_converted(table_path, write):
    write(
        table_path,
        x=np.array([0.1, np.nan], "f4"),
        y=np.array([[-3], [4]], "i2"),
        run=np.array(["007", " b"]),
        shot=np.array([7.0, np.nan]),
        χ=np.array([7, 8], "i4"),
        matrix=np.ones((2, 3)),
    )
    assert read_table(
        table_path, ["X", "y"], ["shot", "χ"], numeric_or_categorical=("run", "y")
    ) == {
        "X": [float(np.float32(0.1)), None],
        "y": [-3, 4],
        "run": ["007", " b"],
        "shot": ["7", ""],
        "χ": ["7", "8"],
    }
    assert {"x", "y", "run"} <= set(read_column_names(table_path))


@parametrize_formats
def test_streams_in_order_and_locates_rows(table_path, write):
    x = np.arange(70_000.0)
    write(table_path, x=x, run=(x % 3).astype("i4"))
    assert read_table(table_path, ["x"], ["run"]) == {
        "x": x.tolist(),
        "run": [str(i % 3) for i in range(70_000)],
    }
    table = open_table(table_path, ColumnRequest(("x",)))
    *previous_batches, last_batch = table.iter_batches()
    assert previous_batches
    assert table.max_row_count == 70_000
    assert last_batch.locate_row(last_batch.row_count - 1) == "table, row 70000"


@parametrize_formats
def test_invalid_requests_and_truncated_files_are_rejected(table_path, write):
    write(table_path, x=np.ones(300), matrix=np.ones((300, 2)), text=np.array(["1.5", "abc"] * 150))
    with raises_code("table-missing-column") as error:
        read_table(table_path, ["xx"])
    error.match("'xx'.*'x'")
    with raises_code("table-unexpected-array") as error:
        read_table(table_path, [], ["matrix"])
    error.match(r"'matrix'.*\(2,\)")
    with raises_code("table-invalid-number") as error:
        read_table(table_path, ["text"])
    error.match("table, row 2: 'abc' .*'text'")
    table_path.write_bytes(table_path.read_bytes()[:-100])
    with raises_code("file-unreadable") as error:
        read_table(table_path, ["x"])
    error.match("^table .*truncated")


@pytest.mark.parametrize("write", [write_parquet, write_npz, write_hdf5, write_netcdf4])
def test_table_without_rows_is_rejected(table_path, write):
    write(table_path, x=np.empty(0))
    with raises_code("table-no-rows"):
        read_table(table_path, ["x"])


@pytest.mark.parametrize("write", [write_parquet, write_npz, write_hdf5])
def test_booleans_are_read_as_numbers_or_categories(table_path, write):
    write(table_path, ok=np.array([True, False]))
    assert read_table(table_path, ["ok"], numeric_or_categorical=("ok",)) == {
        "ok": [1, 0, "true", "false"]
    }


@pytest.mark.parametrize("write", [write_npz, write_hdf5, write_netcdf4, write_netcdf3])
def test_columns_of_different_lengths_are_rejected(table_path, write):
    write(table_path, x=np.ones(3), y=np.ones(4))
    with raises_code("table-length-mismatch") as error:
        read_table(table_path)
    error.match("'y' has 4 .*'x' has 3")


def test_parquet_nulls_decimals_and_categories(table_path):
    columns = {
        "x": pa.array([None, 2], pa.uint8()),
        "y": pa.array([Decimal("0.3"), None]),
        "run": pa.array([None, "a"]).dictionary_encode(),
        "shot": pa.array([2**60 + 1, None]),
        "ok": pa.array([None, True]),
        "empty": pa.nulls(2),
    }
    pq.write_table(pa.table(columns), table_path)
    assert read_table(table_path, ["x", "y", "empty"], ["run", "shot", "ok"]) == {
        "x": [None, 2],
        "y": [0.3, None],
        "empty": [None, None],
        "run": ["", "a"],
        "shot": [str(2**60 + 1), ""],
        "ok": ["", "true"],
    }


def test_parquet_duplicate_column_is_rejected(table_path):
    pq.write_table(pa.table([[1], [2]], names=["x", "x"]), table_path)
    with raises_code("name-ambiguous"):
        read_table(table_path, ["x"])


def test_pickles_are_never_loaded(table_path):
    write_npz(table_path, x=np.array([1, None]), y=np.array([1, 2], ">f8"))
    assert read_table(table_path, ["y"]) == {"y": [1, 2]}
    with raises_code("table-unsupported-type"):
        read_table(table_path)
    table_path.write_bytes(pickle.dumps({}))
    with raises_code("table-unsupported-format") as error:
        read_table(table_path)
    error.match("pickle")


def test_spreadsheet_is_rejected(table_path):
    with zipfile.ZipFile(table_path, "w") as archive:
        archive.writestr("xl/workbook.xml", "")
    with raises_code("table-unsupported-format") as error:
        read_table(table_path)
    error.match("CSV")


@pytest.mark.parametrize("netcdf_format", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_netcdf_fill_values_and_packing(table_path, netcdf_format):
    with netCDF4.Dataset(table_path, "w", format=netcdf_format) as file:
        file.createDimension("row", None)
        file.createVariable("filled", "f4", "row", fill_value=-999)[:] = [1, -999, 3]
        file.createVariable("unwritten", "f8", "row")[:] = np.ma.masked_equal([1, 2, 3], 2)
        for name, dtype, raw_values, attributes in [
            ("marked", "f4", [1, 1e20, 3], {"missing_value": 1e20}),
            ("ranged", "i4", [1, 99, 3], {"valid_range": [0, 9]}),
            ("packed", "i2", [-2, -32767, 2], {"scale_factor": 0.5, "add_offset": 2.0}),
            ("unsigned", "i1", [-56, -1, -54], {"_Unsigned": "true", "add_offset": -199.0}),
        ]:
            variable = file.createVariable(
                name, dtype, "row", fill_value=-1 if dtype == "i1" else None
            )
            variable[:] = raw_values
            variable.setncatts(attributes)
    names = read_column_names(table_path)
    assert len(names) == 6
    assert read_table(table_path, names) == {name: [1, None, 3] for name in names}
    assert read_table(table_path, [], ["ranged"]) == {"ranged": ["1", "", "3"]}


def test_hdf5_groups_compound_types_and_fill_values(table_path):
    with h5py.File(table_path, "w") as file:
        file["a/x"], file["b/x"], file["a/y"] = [1, 2], [3, 4], [[5, 0]]
        file["records"] = np.array([(1, 2.5), (3, 4.5)], [("n", "i4"), ("t", "f8")])
        file.create_dataset("run", data=["é", "b"], dtype=h5py.string_dtype())
        file.create_dataset("part", (2,), "f8", fillvalue=-9e40)[0] = 1
        file.create_dataset("unfinished", (2,), "f8", chunks=(1,))[0] = 1
    assert read_table(table_path, ["b/x", "y", "t", "part"], ["run"]) == {
        "b/x": [3, 4],
        "y": [5, 0],
        "t": [2.5, 4.5],
        "part": [1, None],
        "run": ["é", "b"],
    }
    with raises_code("table-missing-column") as error:
        read_table(table_path, ["x"])
    error.match("column 'x'")
    with raises_code("table-unwritten-rows"):
        read_table(table_path, ["unfinished"])


def test_reader_imports_only_required_libraries(table_path):
    write_parquet(table_path, x=pa.array([1.0, None]), run=pa.array(["a", None]), n=np.ones((2, 1)))
    table_path.with_name("t.csv").write_text("x,run,n\n1,a,1\n,,1\n")
    script = """
import sys
from pathlib import Path
import pytest_conformal.models.functions, pytest_conformal.io.hashes
assert "numpy" not in sys.modules
import pytest_conformal.models.onnx_model, pytest_conformal.models.python_model
from pytest_conformal.io.tables import ColumnRequest, open_table
assert "pyarrow" not in sys.modules
for name in "table", "t.csv":
    list(open_table(Path(name), ColumnRequest(("x", "n"), ("run", "x"))).iter_batches())
assert not {"pandas", "h5py", "scipy", "onnx", "onnxruntime"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
