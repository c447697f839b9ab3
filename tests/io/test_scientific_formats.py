"""netCDF, Zarr and HDF5: the values that xarray gives, and data that must not be read."""

import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from tests.io.table_reading import convert_to_list, read_table

from pytest_conformal import certify
from pytest_conformal.io.tables import (
    ColumnRequest,
    MemoryTable,
    find_table_extra,
    open_table,
    read_column_names,
)
from support import raises_code

pytestmark = [
    pytest.mark.tables,
    pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:The data type"),
]
NETCDF_FORMATS = ["NETCDF4", "NETCDF3_CLASSIC"]
FORMATS = [*NETCDF_FORMATS, "zarr2", "zarr3"]


def write_dataset(dataset, path, format_name, **options):
    if format_name == "memory":
        return MemoryTable("frame", dataset)
    if format_name.startswith("zarr"):
        dataset.to_zarr(path, zarr_format=int(format_name[-1]), **options)
    else:
        dataset.to_netcdf(path, format=format_name, engine="netcdf4", **options)
    return path


def write_raw_variable(path, format_name, raw, attributes, row_count=None, **options):
    with netCDF4.Dataset(path, "w", format=format_name) as file:
        file.createDimension("row", row_count or len(raw))
        variable = file.createVariable("y", raw.dtype, "row", **options)
        variable[: len(raw)] = raw
        variable.setncatts(attributes)


def build_spec(calibration, test, **output):
    return {
        "conformal": 1,
        "model": {"sha256": "a" * 64},
        "outputs": {"y": output},
        "calibration": {"data": calibration, "group": "none"},
        "splits": {"test": {"data": test, "group": "none", "coverage": "exchangeable"}},
    }


@pytest.mark.parametrize("format_name", FORMATS)
def test_decoded_values_equal_xarray(table_path, format_name):
    encoding = {
        "packed": {"dtype": "i2", "scale_factor": np.float32(0.1), "_FillValue": -1},
        "offset": {"dtype": "i4", "add_offset": 7.5, "scale_factor": 1e-3, "_FillValue": -9},
        "marked": {"dtype": "f4", "missing_value": 1e20, "_FillValue": None},
        "zero_fill": {"dtype": "i2", "_FillValue": 0},
        "plain": {},
    }
    dataset = xr.Dataset(dict.fromkeys(encoding, ("row", [1.0, np.nan, 0, 33])))
    dataset["mode"], dataset["ok"] = ("row", ["é", "H", "H", "L"]), dataset.plain > 0
    write_dataset(dataset, table_path, format_name, encoding=encoding)
    engine = "zarr" if format_name.startswith("zarr") else "netcdf4"
    expected = xr.load_dataset(table_path, engine=engine)
    assert read_table(table_path, encoding, ["mode", "ok"]) == {
        **{name: convert_to_list(expected[name].values) for name in encoding},
        "mode": ["é", "H", "H", "L"],
        "ok": ["true", "false", "false", "true"],
    }


@pytest.mark.parametrize("epoch", ["20000101", "2000/01/01", "2000-1-1"])
def test_time_units_are_decoded_in_every_spelling(table_path, epoch):
    attributes = {"units": f"days since {epoch}"}
    write_raw_variable(table_path, "NETCDF4", np.array([0, 1.5]), attributes, row_count=3)
    assert read_table(table_path, ["y"]) == {"y": [946_684_800, 946_814_400, None]}


def test_time_units_without_an_exact_date(table_path):
    write_raw_variable(table_path, "NETCDF4", np.ones(1), {"units": "seconds since breakdown"})
    assert read_table(table_path, ["y"]) == {"y": [1]}
    write_raw_variable(table_path, "NETCDF4", np.ones(1), {"units": "months since 2000-01-01"})
    with raises_code("table-unsupported-time"):
        read_table(table_path, ["y"])


@pytest.mark.parametrize("format_name", FORMATS)
def test_durations_are_decoded_as_seconds(table_path, format_name):
    lead = pd.to_timedelta([6, 12, None], "h")
    write_dataset(xr.Dataset({"lead": ("row", lead)}), table_path, format_name)
    assert read_table(table_path, ["lead"]) == {"lead": [21_600, 43_200, None]}


@pytest.mark.parametrize("spelling", ["true", "True"])
def test_unsigned_attribute_matches_netcdf4(table_path, spelling):
    attributes = {"_Unsigned": spelling, "valid_range": np.array([0, -6], "i1")}
    write_raw_variable(table_path, "NETCDF3_CLASSIC", np.array([-56, 3, -2], "i1"), attributes)
    assert read_table(table_path, ["y"]) == {"y": [200, 3, None]}


def test_masked_64_bit_ids_stay_distinct(table_path):
    write_raw_variable(table_path, "NETCDF4", np.array([2**60, 2**60 + 1, -1]), {}, fill_value=-1)
    assert read_table(table_path, [], ["y"]) == {"y": [str(2**60), str(2**60 + 1), ""]}


def test_plain_hdf5_attributes_are_decoded(table_path):
    with h5py.File(table_path, "w") as file:
        file["y"], file["t"] = np.array([2, -1], ">i2"), [0, 1]
        file["y"].attrs.update(scale_factor=[0.5], _FillValue=[-1])
        file["t"].attrs["units"] = np.bytes_("hours since 1970-01-01")
    assert read_table(table_path, ["y", "t"]) == {"y": [1, None], "t": [0, 3600]}


@pytest.mark.parametrize("format_name", NETCDF_FORMATS)
def test_unwritten_packed_value_is_missing(table_path, format_name):
    attributes = {"scale_factor": 0.5, "add_offset": 2.0}
    write_raw_variable(table_path, format_name, np.array([2], "i2"), attributes, row_count=2)
    assert xr.load_dataset(table_path, engine="netcdf4").y[1] == -16381.5
    assert read_table(table_path, ["y"]) == {"y": [3, None]}


def test_unwritten_netcdf_chunks_without_prefilling_are_rejected(table_path):
    options = {"fill_value": False, "chunksizes": (2,)}
    write_raw_variable(table_path, "NETCDF4", np.ones(2), {}, row_count=4, **options)
    with raises_code("table-unwritten-rows"):
        read_table(table_path, ["y"])


@pytest.mark.parametrize("format_name", ["NETCDF3_CLASSIC", "NETCDF3_64BIT", "NETCDF3_64BIT_DATA"])
@pytest.mark.parametrize("unlimited_dims", [[], ["row"]])
def test_classic_netcdf_is_rejected_at_every_truncation(table_path, format_name, unlimited_dims):
    variables = {"x": ("row", np.ones(3, "i2"), {"units": "m"}), "y": ("row", [1.0, 2, 3])}
    write_dataset(xr.Dataset(variables), table_path, format_name, unlimited_dims=unlimited_dims)
    assert read_table(table_path) == {"x": [1, 1, 1], "y": [1, 2, 3]}
    content = table_path.read_bytes()
    for size in range(4, content.index(np.array(3, ">f8").tobytes()) + 8):
        table_path.write_bytes(content[:size])
        with raises_code("file-unreadable"):
            read_table(table_path)


def test_netcdf_groups_and_compound_types(table_path):
    records = np.array([(1, 2.5), (3, 4.5)], [("n", "i4"), ("t", "f8")])
    with netCDF4.Dataset(table_path, "w") as file:
        file.createDimension("row", 2)
        group = file.createGroup("a").createGroup("b")
        group.createVariable("y", "f8", "row")[:] = [5, 6]
        record_type = file.createCompoundType(records.dtype, "record")
        file.createVariable("records", record_type, "row")[:] = records
    assert read_table(table_path, ["a/b/y", "t"]) == {"a/b/y": [5, 6], "t": [2.5, 4.5]}


def test_netcdf_suffix_selects_a_reader_that_needs_no_h5py(table_path, monkeypatch):
    path = table_path.with_suffix(".nc")
    with h5py.File(path, "w") as file:
        file["y"] = [1.0]
    monkeypatch.setitem(sys.modules, "h5py", None)
    with raises_code("table-unsupported-format"):
        read_table(path, ["y"])
    for format_name in NETCDF_FORMATS:
        write_raw_variable(path, format_name, np.ones(2), {})
        assert (find_table_extra(path), read_table(path, ["y"])) == ("netcdf", {"y": [1, 1]})


def test_netcdf_is_read_from_several_threads(table_path):
    write_raw_variable(table_path, "NETCDF4", np.arange(500.0), {}, compression="zlib")
    with ThreadPoolExecutor(4) as executor:
        tables = list(executor.map(lambda _: read_table(table_path, ["y"]), range(40)))
    assert tables == [{"y": list(range(500))}] * 40


@pytest.mark.parametrize("format_name", [*NETCDF_FORMATS, "zarr3"])
def test_packed_field_is_streamed(table_path, format_name):
    field = np.ones((256, 1 << 16), "i2")
    dataset = xr.Dataset({"y": (("row", "cell"), field, {"scale_factor": 0.5})})
    write_dataset(dataset, table_path, format_name)
    table = open_table(table_path, ColumnRequest(("y",)))
    tracemalloc.start()
    total = sum(batch.numbers["y"].sum() for batch in table.iter_batches())
    peak_size = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == field.size / 2
    assert peak_size < field.nbytes


@pytest.mark.parametrize("format_name", [*FORMATS, "memory"])
def test_single_time_slice_is_one_row(table_path, format_name):
    dataset = xr.Dataset({"y": (("time", "rho"), [[1.0, 2, 3]])})
    source = write_dataset(dataset, table_path, format_name)
    assert read_table(source, ["y"]) == {"y": [[1, 2, 3]]}
    assert read_table(source, ["y"], row_dimensions=("time", "rho")) == {"y": [1, 2, 3]}


@pytest.mark.parametrize("format_name", ["NETCDF4", "zarr3", "memory"])
def test_variable_on_another_grid_is_rejected(table_path, format_name):
    dataset = xr.Dataset(
        {
            "y": (("time", "face", "species"), np.ones((2, 3, 2))),
            "mass": ("species", [2.0, 3]),
            "temperature": (("time", "cell"), np.ones((2, 3))),
        }
    )
    source, rows = write_dataset(dataset, table_path, format_name), ("time", "face")
    assert read_table(source, ["y", "mass"], row_dimensions=rows)["mass"] == [[2, 3]] * 6
    with raises_code("table-dimension-mismatch") as error:
        read_table(source, ["y", "temperature"], row_dimensions=rows)
    error.match("'temperature'.*'cell'.*'face'")


def test_unnamed_axis_of_another_length_is_rejected():
    columns = {"time": np.arange(2), "face": np.arange(3), "y": np.ones((2, 3))}
    source = MemoryTable("frame", columns | {"x": np.ones((2, 4))})
    with raises_code("table-dimension-mismatch"):
        read_table(source, row_dimensions=("time", "face"))


@pytest.mark.parametrize("cover", ["whole", "cells", 0.9])
def test_cover_on_a_scalar_is_rejected(rng, cover):
    tables = [{"y": rng.normal(size=200), "y_pred": rng.normal(size=200)} for _ in range(2)]
    certificate = certify(build_spec(*tables, cover=cover))
    assert "spec-requires-array" in {case.code for case in certificate.cases}


ZARR_LAYOUTS = {
    "format 2": (2, {"chunks": (10, 2)}),
    "format 2 without fill value": (2, {"chunks": (10, 2), "fill_value": None}),
    "format 3": (3, {"chunks": (10, 2)}),
    "shards": (3, {"chunks": (10, 2), "shards": (40, 4)}),
    "leading shard index": (
        3,
        {"chunks": (10, 2), "shards": {"shape": (40, 4), "index_location": "start"}},
    ),
}


def write_zarr_with_zeros(path, layout, zero_names, region=np.s_[20:30], **options):
    """Write x and y, with zeros in `region` of `zero_names`. Return the values."""
    zarr_format, layout_options = ZARR_LAYOUTS[layout]
    group, columns = zarr.open_group(path, mode="w", zarr_format=zarr_format), {}
    for name in ("x", "y"):
        values = np.arange(1.5, 166).reshape(55, 3)
        values[region] *= name not in zero_names
        group.create_array(name, shape=(55, 3), dtype="f8", **layout_options | options)[:] = values
        columns[name] = values.tolist()
    return columns


@pytest.mark.parametrize("layout", ZARR_LAYOUTS)
def test_absent_zarr_chunks_are_zeros_only_in_inputs_of_written_rows(table_path, layout):
    outputs = frozenset("y")
    expected = write_zarr_with_zeros(table_path, layout, ["x"])
    assert read_table(table_path, outputs=outputs) == expected
    write_zarr_with_zeros(table_path, layout, ["y"], np.s_[50:, 2:])
    with raises_code("table-unwritten-rows"):
        read_table(table_path, outputs=outputs)
    write_zarr_with_zeros(table_path, layout, ["x", "y"])
    with raises_code("table-unwritten-rows"):
        read_table(table_path)
    options = {"config": {"write_empty_chunks": True}}
    expected = write_zarr_with_zeros(table_path, layout, ["x", "y"], **options)
    assert read_table(table_path, outputs=outputs) == expected


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("fill_value", [np.nan, -999])
def test_absent_zarr_chunk_with_a_fill_value_is_missing(table_path, zarr_format, fill_value):
    group = zarr.open_group(table_path, mode="w", zarr_format=zarr_format)
    group.create_array("y", shape=(3,), chunks=(1,), dtype="f8", fill_value=fill_value)[1:] = [0, 1]
    assert read_table(table_path, ["y"], outputs=frozenset("y")) == {"y": [None, 0, 1]}


@pytest.mark.parametrize("name", ["y", "y_pred"])
def test_gate_rejects_absent_zarr_chunks_of_outputs(table_path, rng, name):
    tables = [{"y": rng.normal(size=200), "y_pred": rng.normal(size=200)} for _ in range(2)]
    tables[0][name][50:100] = 0
    group = zarr.open_group(table_path, mode="w")
    for column, values in tables[0].items():
        group.create_array(column, data=values, chunks=(50,))
    certificate = certify(build_spec("table", tables[1]))
    assert "table-unwritten-rows" in {case.code for case in certificate.cases}


def test_pandas_hdf5_data_is_rejected(table_path):
    with h5py.File(table_path, "w") as file:
        file["frame/table"] = np.ones(2, [("y", "f8"), ("mode", "i1")])
        file["frame/meta/mode/values"] = [b"H", b"L"]
        file["frame"].attrs["pandas_type"] = np.bytes_("frame_table")
    with raises_code("table-unsupported-format") as error:
        read_column_names(table_path)
    error.match("pandas")
    with h5py.File(table_path, "a") as file:
        file["x"] = [1, 2]
    assert read_table(table_path, ["x"]) == {"x": [1, 2]}
    with raises_code("table-unsupported-format"):
        read_table(table_path, ["x"], ["mode"])


@pytest.mark.parametrize("class_name", ["string", "char", "datetime", "categorical"])
def test_matlab_text_and_objects_are_rejected(table_path, class_name):
    with h5py.File(table_path, "w", userblock_size=512) as file:
        file["y"], file["run"] = np.ones((1, 6)), np.array([[0xDD000000, 2, 1, 1, 1, 1]], "u4")
        file["y"].attrs["MATLAB_class"] = np.bytes_("double")
        file["run"].attrs["MATLAB_class"] = np.bytes_(class_name)
    assert read_table(table_path, ["y"]) == {"y": [1] * 6}
    with raises_code("table-unsupported-type") as error:
        read_table(table_path, ["y"], ["run"])
    error.match(f"'run'.*`{class_name}`")
