"""The hints for tables in binary formats, in memory, and with array columns."""

import zipfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import xarray
import zarr

from hints.scenarios import (
    STORED,
    Scenario,
    assert_fix_succeeds,
    generate_columns,
    generate_points,
    make_meshes,
    make_profiles,
    make_tables,
    make_test,
    make_test_file,
    parametrize_fixes,
)

COLUMNS = generate_columns(1)
DATA, ROWS = "splits.test.data", "splits.test.rows"
GRID = {name: (("time", "radius"), values.reshape(20, 20)) for name, values in COLUMNS.items()}
PLAIN_GRID = {name: values for name, (_, values) in GRID.items()}
GRID_ROWS = {ROWS: ["time", "radius"]}
PROFILE_X = np.linspace(0.1, 0.9, 20)
PROFILE_GRID = {
    "x": ("radius", PROFILE_X),
    "y": (
        ("time", "radius"),
        10 + 30 * PROFILE_X + (COLUMNS["y"] - COLUMNS["y_pred"]).reshape(20, 20),
    ),
}
VARIABLE_SIZE = {"outputs.y.variable_size": True}


def write_hdf5(write_labels=None, name="test.h5"):
    """`write_labels` creates the dataset y in the open file."""

    def write(path):
        with h5py.File(path, "w") as file:
            file["x"] = COLUMNS["x"]
            if write_labels:
                write_labels(file)
            else:
                file["y"] = COLUMNS["y"]

    return make_test_file(name, write)


def link_labels(link):
    return write_hdf5(lambda file: file.update(y=link))


def write_first_chunk(file):
    file.create_dataset("y", (400,), float, chunks=(200,))[:200] = COLUMNS["y"][:200]


def write_unknown_filter(file):
    options = {"compression": 40_000, "allow_unknown_filter": True}
    dataset = file.create_dataset("y", (400,), float, chunks=(400,), **options)
    dataset.id.write_direct_chunk((0,), COLUMNS["y"].tobytes())


def write_zero_tail(fill_value=None, row_count=420):
    def write(path):
        with h5py.File(path, "w") as file:
            for name, values in COLUMNS.items():
                padded = np.pad(values, (0, row_count - 400))
                file.create_dataset(name, data=padded, fillvalue=fill_value)

    return make_test_file("test.h5", write)


def write_zarr(zero_count=0, **options):
    """The first `zero_count` labels are 0, and each chunk has two rows."""

    def write(path):
        group = zarr.open_group(path, mode="w")
        labels = np.where(np.arange(400) < zero_count, 0, COLUMNS["y"])
        group.create_array("x", data=COLUMNS["x"])
        group.create_array("y", data=labels, chunks=(zero_count or 400,), **options)

    return make_test_file("test.zarr", write)


def write_archive(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.write("test.csv", "extracted.csv")


def extract_archive(workspace):
    with zipfile.ZipFile("test.zip") as archive:
        archive.extractall()


def write_days(calendar, convert=lambda dataset: dataset):
    days = xarray.date_range("2001-01-01", periods=400, calendar=calendar, use_cftime=True)
    dataset = xarray.Dataset(
        {name: ("time", values) for name, values in COLUMNS.items()}, {"time": days}
    )
    return make_test_file("test.nc", convert(dataset).to_netcdf) | {
        "splits.test.where.time.min": "2001-01-01"
    }


def write_netcdf(columns):
    return make_test_file("test.nc", columns)


def make_fields(radii=(0, 1), dimensions=("radius", "angle"), seed=1):
    """Return a table whose y has the shape (2, 2). None as `radii` omits the coordinates."""
    columns = make_profiles(cell_count=4)["./test.npz" if seed else "./cal.npz"]
    fields = {
        name: (("row", *dimensions), columns[name].reshape(-1, 2, 2)) for name in ("y", "y_pred")
    }
    return (
        fields
        | {"x": ("row", columns["x"])}
        | ({"radius": ("radius", list(radii))} if radii else {})
    )


def make_numbered_columns(*cells):
    """Return tables with y_CELL and y_pred_CELL. A cell that ends in "!" is empty."""
    columns = {"y": None, "y_pred": None}
    for cell in cells:
        is_empty, cell = cell.endswith("!"), cell.rstrip("!")
        columns[f"y_{cell}"] = np.nan if is_empty else lambda t: t.y
        columns[f"p_{cell}"] = np.nan if is_empty else lambda t: t.y_pred
    pattern = "_*" * (cells[0].count("_") + 1)
    return (
        STORED
        | make_tables(**columns)
        | {"outputs.y": {"columns": f"y{pattern}", "prediction": f"p{pattern}"}}
    )


def generate_vectors(values, width):
    return [np.tile(points[:, None], width).tolist() for points in generate_points(values)]


FIELDS = STORED | {"./cal.nc": make_fields(seed=0), "calibration.data": "cal.nc"}
FRAME = pd.DataFrame(COLUMNS)
PERIODS = pd.period_range("2024-01-01", periods=400, freq="D")
MIXED_DIRECTORY = {
    "./data/test/a.parquet": COLUMNS,
    "./data/test/notes.txt": "1",
    DATA: "data/test",
}

SCENARIOS = [
    Scenario(
        "table-unsupported-format",
        {DATA: np.c_[COLUMNS["x"], COLUMNS["y"]]},
        {"a data frame": {DATA: FRAME}, "a dict of arrays": {DATA: COLUMNS}},
    ),
    Scenario(
        "table-unsupported-format",
        write_hdf5(name="test.nc"),
        {"suffix to .h5": [lambda _: Path("test.nc").rename("test.h5"), {DATA: "test.h5"}]},
    ),
    Scenario(
        "table-unsupported-format",
        make_test_file("test.zip", write_archive),
        {"extract the archive": [extract_archive, {DATA: "extracted.csv"}]},
    ),
    Scenario(
        "table-unsupported-format",
        write_zarr() | {DATA: "test.zarr/y"},
        {"the group": {DATA: "test.zarr"}},
    ),
    Scenario(
        "table-mixed-formats",
        MIXED_DIRECTORY,
        {
            "Move it": {"./data/test/notes.txt": None},
            "/**/*.parquet": {DATA: "data/test/**/*.parquet"},
        },
    ),
    Scenario(
        "table-unsupported-type",
        make_test("npz", y=lambda t: t.y.astype(object)),
        {"real numbers": make_test("npz")},
    ),
    Scenario(
        "table-unsupported-type",
        make_test("parquet", y=lambda t: [{"value": y} for y in t.y]),
        {"a separate column": make_test("parquet")},
    ),
    Scenario(
        "table-unsupported-type",
        make_test_file("test.parquet", FRAME.assign(day=PERIODS).to_parquet)
        | {"splits.test.where.day.min": "2024-01-01"},
        {
            "`to_timestamp()`": {
                "./test.parquet": FRAME.assign(day=PERIODS.to_timestamp()).to_parquet
            }
        },
    ),
    Scenario(
        "table-unsupported-time",
        write_days("noleap"),
        {
            "`convert_calendar`": write_days(
                "noleap", lambda dataset: dataset.convert_calendar("standard")
            )
        },
    ),
    Scenario(
        "table-unsupported-compression",
        write_hdf5(write_unknown_filter),
        {
            "gzip": write_hdf5(
                lambda file: file.create_dataset("y", data=COLUMNS["y"], compression="gzip")
            )
        },
    ),
    Scenario(
        "table-external-data",
        write_hdf5(name="source.h5") | link_labels(h5py.ExternalLink("source.h5", "y")),
        {"those files": {DATA: "source.h5"}},
    ),
    Scenario(
        "table-broken-link",
        link_labels(h5py.SoftLink("/labels")),
        {"Write the file again": write_hdf5()},
    ),
    Scenario(
        "table-unwritten-rows",
        write_hdf5(write_first_chunk),
        {"Write the file again": write_hdf5()},
    ),
    Scenario(
        "table-unwritten-rows",
        write_zero_tail(),
        {
            "Truncate the arrays": write_zero_tail(row_count=400),
            "NaN as the fill value": write_zero_tail(np.nan),
        },
    ),
    Scenario(
        "table-unwritten-rows",
        write_zarr(10),
        {
            "write the store again": write_zarr(),
            "`write_empty_chunks`": write_zarr(10, config={"write_empty_chunks": True}),
            "a fill value of NaN": write_zarr(10, fill_value=np.nan),
        },
    ),
    Scenario(
        "table-scalar-column",
        make_test("npz", x=lambda t: 0.5),
        {"columns of the same length": make_test("npz")},
    ),
    Scenario(
        "table-length-mismatch",
        make_test("npz", x=lambda t: t.x[1:]),
        {"columns of the same length": make_test("npz")},
    ),
    Scenario("table-shape-mismatch", write_netcdf(GRID), {"`rows`": GRID_ROWS}),
    Scenario(
        "table-missing-dimension",
        write_netcdf(GRID) | {ROWS: ["time", "radii"]},
        {"'radius'": GRID_ROWS},
    ),
    Scenario(
        "table-dimension-mismatch",
        write_netcdf(GRID | {"x": ("radius", PROFILE_X), "y_pred": ("time", PROFILE_X)})
        | {"inputs": ["x", "y_pred"]},
        {
            "`rows: [time, radius]`": write_netcdf(
                PROFILE_GRID | {"y_pred": ("time", 10 + 30 * PROFILE_X)}
            )
            | GRID_ROWS
        },
    ),
    Scenario(
        "table-dimension-mismatch",
        write_netcdf(PROFILE_GRID | {"x": ("face", np.linspace(0.1, 0.9, 21))}) | GRID_ROWS,
        {"Interpolate it onto 'time' or 'radius'": write_netcdf(PROFILE_GRID)},
    ),
    Scenario(
        "table-unnamed-dimensions",
        make_test_file("test.npz", PLAIN_GRID) | GRID_ROWS,
        {"as netCDF": write_netcdf(GRID)},
    ),
    Scenario(
        "table-unnamed-dimensions",
        make_test("npz") | {ROWS: "time"},
        {"remove `rows`": {ROWS: None}},
    ),
    Scenario(
        "table-grid-mismatch",
        FIELDS | write_netcdf(make_fields(radii=(0, 2))),
        {
            "Regrid it": write_netcdf(make_fields()),
            "remove the coordinates": write_netcdf(make_fields(radii=None)),
        },
    ),
    Scenario(
        "table-grid-mismatch",
        FIELDS | write_netcdf(make_fields(dimensions=("angle", "radius"))),
        {"Transpose it": write_netcdf(make_fields())},
    ),
    Scenario(
        "table-duplicate-cell",
        make_numbered_columns("1", "01"),
        {"Rename one": make_numbered_columns("1", "2")},
    ),
    Scenario(
        "table-incomplete-grid",
        make_numbered_columns("0_0", "0_1", "1_0"),
        {
            "Add the missing columns": make_numbered_columns("0_0", "0_1", "1_0", "1_1"),
            "leave them empty": make_numbered_columns("0_0", "0_1", "1_0", "1_1!"),
        },
    ),
    Scenario(
        "table-mask-mismatch",
        make_numbered_columns("0", "1", "2")
        | {"./cal.csv": make_numbered_columns("0", "1", "2!")["./cal.csv"]},
        {"the same in every row and table": make_numbered_columns("0", "1", "2!")},
    ),
    Scenario(
        "table-unexpected-array",
        make_profiles() | {"calibration.by": {"column": "y_pred", "edges": [25]}},
        {"another column": {"calibration.by": {"column": "x", "edges": [0.5]}}},
    ),
    Scenario(
        "table-ragged-array",
        make_meshes() | {"outputs": ["y"]},
        {"`variable_size: true`": VARIABLE_SIZE},
    ),
    Scenario(
        "variable-size-mismatch",
        make_meshes(y_pred=lambda t: generate_points(t.y_pred, 1)),
        {
            "needs one label": make_meshes(),
            "Trailing NaN": make_meshes(
                y_pred=lambda t: [np.append(points, np.nan) for points in generate_points(t.y_pred)]
            ),
        },
    ),
    Scenario(
        "variable-size-shape-mismatch",
        make_meshes(y_pred=lambda t: generate_vectors(t.y_pred, 2)),
        {"first axis": make_meshes()},
    ),
]


@parametrize_fixes(SCENARIOS)
def test_following_hint_resolves_error(workspace, scenario, hint_part):
    assert_fix_succeeds(workspace, scenario, hint_part)
