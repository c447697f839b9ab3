"""Files from which a reader could return incorrect values without raising an error."""

from datetime import date

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
import zarr
from tests.io.table_reading import read_table

from pytest_conformal.categories import canonicalize, parse_seconds
from pytest_conformal.io.files import expand_patterns, list_member_files
from pytest_conformal.io.tables import MemoryTable, read_column_names
from support import raises_code

pytestmark = pytest.mark.tables


@pytest.mark.parametrize("format_name", ["NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i2", "i4"])
def test_undeclared_netcdf_fill_value_is_missing(table_path, format_name, dtype):
    with netCDF4.Dataset(table_path, "w", format=format_name) as file:
        file.createDimension("row", 3)
        file.createVariable("y", dtype, "row", fill_value=False)[:] = np.ma.masked_equal(
            [1, 2, 3], 2
        )
    assert read_table(table_path, ["y"]) == {"y": [1, None, 3]}


def write_preallocated(path, columns, format_name="hdf5", **options):
    group = h5py.File(path, "w") if format_name == "hdf5" else zarr.open_group(path, mode="w")
    create_array = group.create_dataset if format_name == "hdf5" else group.create_array
    for name, values in columns.items():
        array = create_array(name, shape=(100, *values.shape[1:]), dtype="f8", **options)
        array[: len(values)] = values
    if format_name == "hdf5":
        group.close()


@pytest.mark.parametrize("format_name", ["hdf5", "zarr"])
@pytest.mark.parametrize("input_row_count", [60, 100])
@pytest.mark.parametrize("cell_shape", [(), (3,)])
def test_unwritten_tail_is_rejected(table_path, format_name, input_row_count, cell_shape):
    rng = np.random.default_rng(0)
    y = rng.normal(size=(60, *cell_shape))
    y[::3] = 0
    write_preallocated(
        table_path, {"x": rng.normal(size=input_row_count), "y": y, "y_pred": y * 1.1}, format_name
    )
    with raises_code("table-unwritten-rows") as error:
        read_table(table_path, ["x", "y", "y_pred"])
    error.match(" 40 rows .*y, y_pred")


def test_valid_trailing_zeros_are_accepted(table_path):
    pulses = np.tile(np.r_[np.linspace(0.1, 0.9, 15), np.zeros(10)], 4)
    flags = np.repeat(np.eye(4), 25, axis=0)
    write_preallocated(table_path, {"x": pulses, "y": pulses, "a": flags[:, 0], "b": flags[:, 1]})
    assert read_table(table_path, ["x", "y", "a", "b"])["y"] == pulses.tolist()
    write_preallocated(table_path, {"y": np.sort(pulses)[::-1]}, fillvalue=np.nan)
    assert read_table(table_path, ["y"])["y"][-1] == 0


def test_hdf5_links_resolve_as_in_h5py(table_path):
    with h5py.File(table_path, "w") as file:
        file["old/x"], file["old/y"], file["new/a"], file["new/b"] = [1], [2], [3], [4]
        file["x"], file["y"] = h5py.SoftLink("/new/a"), file["new/b"]
        file["latest"], file["new/loop"] = h5py.SoftLink("/old"), h5py.SoftLink("/")
        file["a"], file["b"] = h5py.SoftLink("/gone"), h5py.ExternalLink("other.h5", "/b")
    names = ["x", "y", "old/x", "latest/y", "/new/b"]
    with h5py.File(table_path) as file:
        assert read_table(table_path, names) == {name: file[name][:].tolist() for name in names}
    for name, code in {"a": "table-broken-link", "b": "table-external-data"}.items():
        with raises_code(code):
            read_table(table_path, [name])


TIMES = pd.to_datetime(["2024-01-01", "2024-03-05 06:07:08.250", None], format="ISO8601")


def make_cf_writer(units, dtype, **options):
    encoding = {"t": {"units": units, "dtype": dtype, "_FillValue": -1, **options}}
    return lambda frame, path: xr.Dataset.from_dataframe(frame).to_netcdf(path, encoding=encoding)


def write_npz(frame, path):
    with path.open("wb") as file:
        np.savez(file, t=frame.t.to_numpy())


def add_time_zone(frame):
    return frame.assign(t=frame.t.dt.tz_localize("UTC").dt.tz_convert("Asia/Kolkata"))


WRITERS = {
    "ms": lambda frame, path: frame.astype({"t": "M8[ms]"}).to_parquet(path),
    "ns": lambda frame, path: frame.astype({"t": "M8[ns]"}).to_parquet(path),
    "time zone": lambda frame, path: add_time_zone(frame).to_parquet(path),
    "csv": lambda frame, path: frame.to_csv(path),
    "time zone csv": lambda frame, path: add_time_zone(frame).to_csv(path),
    "iso csv": lambda frame, path: frame.to_csv(path, date_format="%Y-%m-%dT%H:%M:%S.%fZ"),
    "npz": write_npz,
    "days": make_cf_writer("days since 1850-1-1", "f8"),
    "milliseconds": make_cf_writer("milliseconds since 2020-05-06 07:00:00", "i8"),
    "memory": lambda frame, path: MemoryTable("frame", add_time_zone(frame)),
}


@pytest.mark.parametrize("format_name", WRITERS)
def test_times_are_equal_in_every_unit_and_format(table_path, format_name):
    source = WRITERS[format_name](pd.DataFrame({"t": TIMES}), table_path) or table_path
    assert read_table(source, ["t"]) == {"t": [TIMES[0].timestamp(), TIMES[1].timestamp(), None]}
    names = [canonicalize(name) for name in read_table(source, [], ["t"])["t"]]
    assert names == ["2024-01-01", "2024-03-05T06:07:08.25", ""]
    assert parse_seconds("2024-03-05 07:07:08.25+01:00") == TIMES[1].timestamp()


@pytest.mark.parametrize("unit", ["ms", "ns"])
@pytest.mark.parametrize("write", [pd.DataFrame.to_parquet, pd.DataFrame.to_csv, write_npz])
def test_durations_are_read_as_seconds(table_path, write, unit):
    write(
        pd.DataFrame({"t": pd.to_timedelta([1140, -500, 86_400_000], "ms").as_unit(unit)}),
        table_path,
    )
    assert read_table(table_path, ["t"]) == {"t": [1.14, -0.5, 86_400]}
    assert [canonicalize(name) for name in read_table(table_path, [], ["t"])["t"]] == [
        "1.14",
        "-0.5",
        "1 days",
    ]


def test_parquet_dates_are_read_as_seconds_or_categories(table_path):
    pq.write_table(pa.table({"t": [date(1970, 1, 2)]}), table_path)
    assert read_table(table_path, ["t"], ["t"]) == {"t": [86_400, "1970-01-02"]}


@pytest.mark.parametrize(
    ("units", "count"),
    [("hours since 1-1-1 00:00:0.0", 17_522_904), ("seconds since 1992-10-8 15:15:42.5 -06:00", 9)],
)
def test_cf_epochs_match_netcdf4(table_path, units, count):
    with netCDF4.Dataset(table_path, "w") as file:
        file.createDimension("row", 1)
        for name, attributes in {
            "t": {"units": units},
            "y": {"units": "ms"},
            "noleap_time": {"units": units, "calendar": "noleap"},
        }.items():
            file.createVariable(name, "f8", "row").setncatts(attributes)
            file[name][:] = count
    expected = canonicalize(netCDF4.num2date(count, units).isoformat())
    assert read_table(table_path, ["y"], ["t"]) == {"y": [count], "t": [expected]}
    with raises_code("table-unsupported-time") as error:
        read_table(table_path, ["noleap_time"])
    error.match("'noleap'")


def test_canonicalize_preserves_distinct_ids():
    names = ["20240101", "2024-01", "2024-01-01-05", "2024-01-01_0", "2024-13-01", "2024-W01-1"]
    names += ["2024-01-01", "007", "7", "1e5", "12:00", "12:00:00", "43200", "30 days", "a.0"]
    assert [canonicalize(name) for name in names] == names
    assert canonicalize("2024-01-01 00:00:00.000000001") != canonicalize("2024-01-01")


@pytest.mark.parametrize("pattern", ["table", "table/*", "table/*/*/*.parquet", "table/**"])
def test_partition_keys_are_read_as_columns(table_path, pattern):
    frame = pd.DataFrame({"run": [2, 10, 10], "mode": ["L/H", "a b", None], "x": [1.0, 2.0, 3.0]})
    frame.to_parquet(table_path, partition_cols=["run", "mode"])
    (table_path / "_SUCCESS").touch()
    (table_path / "run=2" / ".part.crc").touch()
    sources = expand_patterns([pattern], table_path.parent)
    rows = []
    for source in sources:
        actual = read_table(source, ["x"], numeric_or_categorical=("run",)) | read_table(
            source, [], ["mode"]
        )
        rows += zip(actual["x"], actual["run"], actual["mode"], strict=True)
        assert read_column_names(source) == ["x", "run", "mode"]
    assert sorted(rows) == [(1, 2, "L/H"), (2, 10, "a b"), (3, 10, "")]
    member_files = {file for source in sources for file in list_member_files(source)}
    assert member_files == set(table_path.rglob("*.parquet"))


def test_empty_partitions_are_skipped_and_other_formats_rejected(table_path):
    table_path.mkdir()
    for number, values in {10: [3.0], 0: [], 2: [1.0, 2.0]}.items():
        pd.DataFrame({"x": values}, dtype=float).to_parquet(table_path / f"part.{number}.parquet")
    assert read_table(table_path, ["x"]) == {"x": [1, 2, 3]}
    with raises_code("file-duplicate"):
        expand_patterns(["table", "table/part.2.parquet"], table_path.parent)
    (table_path / "more.csv").write_text("x\n4\n")
    with raises_code("table-mixed-formats") as error:
        read_table(table_path, ["x"])
    error.match(r"more\.csv")


@pytest.mark.parametrize("write", [pd.DataFrame.to_parquet, pd.DataFrame.to_csv])
@pytest.mark.parametrize(
    "index",
    [pd.RangeIndex(4, 8, 2, name="run"), pd.Index([4, 6], name="run"), pd.Index(["4", "6"])],
)
def test_pandas_index_is_read_as_a_column(table_path, write, index):
    write(pd.DataFrame({"x": [1.0, 2.0]}, index), table_path)
    name = index.name or "index"
    assert read_table(table_path, ["x"], [name]) == {"x": [1, 2], name: ["4", "6"]}
