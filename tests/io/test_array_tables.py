import subprocess
import sys

import h5py
import hdf5plugin
import netCDF4
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
from tests.io.table_reading import convert_to_list, read_table

from pytest_conformal.arrays import Axis
from pytest_conformal.io.files import expand_patterns, list_member_files
from pytest_conformal.io.tables import ColumnRequest, MemoryTable, open_table, store_table
from support import raises_code

pytestmark = [
    pytest.mark.tables,
    pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:The data type"),
]
RNG = np.random.default_rng(0)


def make_netcdf_writer(netcdf_format, **options):
    def write_netcdf(dataset, path):
        dataset.to_netcdf(path, format=netcdf_format, engine="netcdf4", **options)
        return path

    return write_netcdf


def make_zarr_writer(version):
    def write_zarr(dataset, path):
        dataset.to_zarr(path, zarr_format=version)
        return path

    return write_zarr


def make_npz_writer(order):
    def write_npz(dataset, path):
        arrays = {name: np.asarray(dataset[name].values, order=order) for name in dataset.variables}
        with path.open("wb") as file:
            np.savez_compressed(file, **arrays)
        return path

    return write_npz


def write_hdf5(dataset, path):
    with h5py.File(path, "w") as file:
        for name, variable in dataset.variables.items():
            file.create_dataset(name, data=variable.values)
    return path


def write_parquet(dataset, path):
    columns = {name: variable.values.tolist() for name, variable in dataset.data_vars.items()}
    pq.write_table(pa.table(columns), path, row_group_size=2)
    return path


NAMED_DIMENSION_WRITERS = {
    "netcdf4": make_netcdf_writer("NETCDF4"),
    "classic": make_netcdf_writer("NETCDF3_CLASSIC"),
    "records": make_netcdf_writer("NETCDF3_64BIT", unlimited_dims=["time"]),
    "cdf5": make_netcdf_writer("NETCDF3_64BIT_DATA", unlimited_dims=["time"]),
    "zarr2": make_zarr_writer(2),
    "zarr3": make_zarr_writer(3),
    "xarray": lambda dataset, path: MemoryTable("frame", dataset),
}
ARRAY_WRITERS = NAMED_DIMENSION_WRITERS | {
    "hdf5": write_hdf5,
    "npz": make_npz_writer("C"),
    "fortran order": make_npz_writer("F"),
}
ALL_WRITERS = ARRAY_WRITERS | {"parquet": write_parquet}


@pytest.fixture
def dataset():
    field = RNG.normal(size=(5, 3, 2))
    field[1, 2, 0] = np.nan
    return xr.Dataset(
        {
            "field": (("time", "rho", "angle"), field),
            "profile": (("time", "rho"), RNG.normal(size=(5, 3)).astype("f4")),
            "power": ("time", np.arange(1, 6, dtype="i2")),
        },
        {"time": np.arange(5) / 10, "rho": ("rho", [0.0, 0.5, 1.0], {"units": "m"})},
    )


@pytest.mark.parametrize("format_name", ALL_WRITERS)
def test_arrays_preserve_shape_and_missing_values(table_path, dataset, format_name):
    assert read_table(ALL_WRITERS[format_name](dataset, table_path), list(dataset)) == {
        name: convert_to_list(dataset[name].values) for name in dataset
    }


@pytest.mark.parametrize("format_name", NAMED_DIMENSION_WRITERS)
def test_get_axes_returns_names_coordinates_and_units(table_path, dataset, format_name):
    table = open_table(
        NAMED_DIMENSION_WRITERS[format_name](dataset, table_path), ColumnRequest(("field", "power"))
    )
    assert table.get_axes("field") == (Axis("rho", (0, 0.5, 1), "m"), Axis("angle", None, None))
    assert table.get_axes("power") == ()


@pytest.mark.parametrize("format_name", ARRAY_WRITERS)
@pytest.mark.parametrize("batch_size", [2, 7, 100])
@pytest.mark.parametrize("row_dimensions", [("time", "rho"), ("rho", "time")])
def test_row_dimensions_match_xarray_stack(
    table_path, dataset, format_name, row_dimensions, batch_size, monkeypatch
):
    monkeypatch.setattr(store_table, "compute_batch_size", lambda _: batch_size)
    dataset["transposed"], dataset["shear"] = dataset.profile.T * 2, dataset.rho + 1
    if format_name in ("classic", "netcdf4", "xarray", "zarr3", "hdf5"):
        dataset["current"] = 15.0
    if format_name in ("records", "cdf5"):  # the record dimension has to come first
        del dataset["transposed"]
    names = [*dataset, "time", "rho"]
    expected = (
        xr.broadcast(dataset, exclude=["angle"])[0].stack(row=row_dimensions).transpose("row", ...)
    )
    actual = read_table(
        ARRAY_WRITERS[format_name](dataset, table_path), names, row_dimensions=row_dimensions
    )
    assert actual == {name: convert_to_list(expected[name].values) for name in names}


def test_dimension_without_coordinates_is_read_as_indices(table_path, dataset):
    actual = read_table(
        NAMED_DIMENSION_WRITERS["netcdf4"](dataset, table_path),
        ["field"],
        ["angle"],
        row_dimensions=("rho", "angle"),
    )
    assert actual["angle"] == ["0", "1"] * 3
    assert actual["field"] == convert_to_list(dataset.field.values.reshape(5, 6).T)


def test_named_row_dimension_is_detected_on_any_axis(table_path):
    square = np.arange(9.0).reshape(3, 3)
    data = xr.Dataset({"x": ("row", [1.0, 2, 3]), "y": (("rho", "row"), square)})
    assert (
        read_table(NAMED_DIMENSION_WRITERS["netcdf4"](data, table_path))["y"] == square.T.tolist()
    )


def test_invalid_row_dimensions_are_rejected(table_path, dataset):
    NAMED_DIMENSION_WRITERS["netcdf4"](dataset, table_path)
    with raises_code("table-missing-dimension") as error:
        read_table(table_path, ["profile"], row_dimensions=("tim",))
    error.match("'tim'.*'time'")
    with raises_code("table-dimension-mismatch") as error:
        read_table(table_path, ["profile", "rho"])
    error.match(r"`rows: \[time, rho\]`")
    write_hdf5(dataset.isel(time=slice(3)), table_path)
    with raises_code("table-unnamed-dimensions"):
        read_table(table_path, ["profile"], row_dimensions=("time", "rho"))
    write_parquet(dataset, table_path)
    with raises_code("table-missing-dimension") as error:
        read_table(table_path, ["profile"], row_dimensions=("time",))
    error.match("'time'")


@pytest.mark.parametrize("format_name", ["hdf5", "parquet"])
def test_large_arrays_are_read_in_small_ordered_batches(table_path, format_name):
    field = RNG.integers(1, 9, size=(12, 1 << 19), dtype="i1")
    if format_name == "hdf5":
        write_hdf5(xr.Dataset({"y": (("row", "cell"), field)}), table_path)
    else:
        lists = pa.FixedSizeListArray.from_arrays(field.ravel(), 1 << 19)
        pq.write_table(pa.table({"y": lists}), table_path, row_group_size=3)
    batches = list(open_table(table_path, ColumnRequest(("y",))).iter_batches())
    assert max(batch.row_count for batch in batches) == 1
    assert np.array_equal(np.concatenate([batch.numbers["y"] for batch in batches]), field)
    assert batches[-1].locate_row(batches[-1].row_count - 1) == "table, row 12"


def test_parquet_lists_with_nulls_tensors_and_ragged_rows(table_path):
    tensor = np.arange(18.0).reshape(3, 2, 3)
    columns = {
        "nested": [None, [[1, 2], None], [[3, None], [5, 6]]],
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(tensor),
        "ragged": [[[1], [2]], None, [[1], [2, 3]]],
    }
    pq.write_table(pa.table(columns), table_path)
    assert read_table(table_path, ["nested", "tensor"]) == {
        "nested": [[[None] * 2] * 2, [[1, 2], [None] * 2], [[3, None], [5, 6]]],
        "tensor": tensor.tolist(),
    }
    with raises_code("table-ragged-array") as error:
        read_table(table_path, ["ragged"])
    error.match(r"row 3: .*'ragged'.* 2 values.*\(2, 1\)")


@pytest.mark.parametrize("write_method", ["to_csv", "to_parquet", None])
def test_numbered_columns_are_stacked_in_numeric_order(table_path, write_method):
    names = ["p_10", "p_pred_1", "p_2 [W]", "p_0.5", "f_1_0", "f_0_1", "f_0_0", "f_1_1", "g_0_0"]
    frame = pd.DataFrame([range(11)], columns=[*names, "g_1_1", "P_2"])
    if write_method:
        getattr(frame, write_method)(table_path)
    source = table_path if write_method else MemoryTable("frame", frame)
    patterns = {"p": "p_*", "f": "f_*_*", "g": "g_*_*", "q": "q_*"}
    actual = read_table(source, ["p", "f"], patterns=patterns)
    assert actual == {"p": [[3, 2, 0]], "f": [[[6, 5], [4, 7]]]}
    table = open_table(source, ColumnRequest(("p",), patterns=patterns))
    assert table.get_axes("p") == (Axis(None, (0.5, 2, 10), None),)
    with raises_code("table-incomplete-grid"):
        read_table(source, ["g"], patterns=patterns)
    with raises_code("table-missing-column") as error:
        read_table(source, ["q"], patterns=patterns)
    error.match(r"'q_\*'")


COLUMNS = {"a/x": [1.5, None], "y": [[1, 2], [3, 4]], "run": ["a", None]}


@pytest.mark.parametrize(
    "data",
    [
        COLUMNS,
        pd.DataFrame(COLUMNS).set_index("run"),
        pd.DataFrame(COLUMNS).astype({"a/x": "Float64", "run": "category"}),
        pl.DataFrame(COLUMNS),
        pl.DataFrame(COLUMNS).cast({"run": pl.Categorical, "y": pl.Array(pl.Int8, 2)}),
        pa.table(COLUMNS),
        COLUMNS | {"a/x": np.ma.masked_equal([1.5, 9], 9), "y": list(np.array(COLUMNS["y"]))},
        np.array(
            [(1.5, (1, 2), "a"), (np.nan, (3, 4), "")],
            [("a/x", "f4"), ("y", "i4", 2), ("run", "U1")],
        ),
    ],
    ids=lambda data: type(data).__module__,
)
def test_memory_table_types_give_equal_values(data):
    assert read_table(MemoryTable("frame", data), ["a/x", "y"], ["run"]) == COLUMNS | {
        "run": ["a", ""]
    }


@pytest.mark.parametrize(
    ("data", "code", "pattern"),
    [
        (np.ones((3, 2)), "table-unsupported-format", "^frame .*ndarray"),
        ({"x": [1, 2], "y": [1]}, "table-length-mismatch", "'y' has 1 .*'x' has 2"),
        ({"x": [1, 2], "y": [[1, 2], [3]]}, "table-ragged-array", "frame, row 2: .*'y'.* 1 "),
        ({"x": [1, 2], "y": ["1", "a"]}, "table-invalid-number", "frame, row 2: 'a' .*'y'"),
        ({"x": [], "y": []}, "table-no-rows", "^frame "),
        ({"x": [1, 2], "y": [{}, 3]}, "table-unsupported-type", "'y'"),
    ],
)
def test_invalid_memory_table_is_rejected(data, code, pattern):
    with raises_code(code) as error:
        read_table(MemoryTable("frame", data))
    error.match(pattern)


def test_pattern_matches_zarr_store_and_all_its_files_are_members(table_path, dataset):
    store = make_zarr_writer(2)(dataset, table_path.with_suffix(".zarr"))
    assert expand_patterns(["*.zarr"], table_path.parent) == [store]
    assert set(list_member_files(store)) == {file for file in store.rglob("*") if file.is_file()}


def test_matlab_matrices_are_transposed(table_path):
    matrix = np.arange(1.0, 10).reshape(3, 3)
    with h5py.File(table_path, "w", userblock_size=512) as file:
        for name, value in {"x": matrix[:, :1], "y": matrix}.items():
            file.create_dataset(name, data=value.T).attrs["MATLAB_class"] = np.bytes_("double")
    assert read_table(table_path) == {"x": [1, 4, 7], "y": matrix.tolist()}


def test_zstd_filter_is_registered_on_demand(table_path):
    with h5py.File(table_path, "w") as file:
        file.create_dataset("x", data=np.arange(500.0), **hdf5plugin.Zstd())
    # A new process has not imported hdf5plugin.
    script = (
        "from pathlib import Path;"
        "from pytest_conformal.io.tables import ColumnRequest, open_table;"
        "table = open_table(Path('table'), ColumnRequest(('x',)));"
        "print(next(table.iter_batches()).numbers['x'].sum())"
    )
    assert float(subprocess.check_output([sys.executable, "-c", script])) == 499 * 250


@pytest.mark.parametrize("name", ["time", "rho"])
def test_time_dependent_coordinates_are_read(table_path, name):
    grid = np.arange(1.0, 7).reshape(2, 3)
    with netCDF4.Dataset(table_path, "w") as file:
        file.createDimension("time", 2), file.createDimension("rho", 3)
        for variable_name in (name, "y"):
            file.createVariable(variable_name, "f8", ("time", "rho"))[:] = grid
    actual = read_table(table_path, [name, "y"], row_dimensions=("time", "rho"))
    assert actual == dict.fromkeys((name, "y"), grid.ravel().tolist())
    with h5py.File(table_path) as file, h5py.File("copy", "w") as copy:
        file.copy("y", copy)
    assert read_table(table_path.with_name("copy"), ["y"]) == {"y": grid.tolist()}


def test_memory_table_with_single_row_or_mixed_type_index():
    assert read_table(MemoryTable("frame", {"y": np.ones((1, 2))}), ["y"]) == {"y": [[1, 1]]}
    frame = pd.DataFrame(index=[7, "a", np.nan])
    assert read_table(MemoryTable("frame", frame), [], ["index"]) == {"index": ["7", "a", ""]}


def test_netcdf_variable_with_the_name_of_a_dimension(table_path):
    with netCDF4.Dataset(table_path, "w") as file:
        file.createDimension("row", 2), file.createDimension("y", 3)
        file.createVariable("y", "f8", "row")[:] = [4, 5]
        file.createGroup("old").createVariable("y", "f8", "row")[:] = [8, 9]
    assert read_table(table_path, ["y"]) == {"y": [4, 5]}
