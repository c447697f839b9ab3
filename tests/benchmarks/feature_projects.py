"""A project at each of three sizes, with the tables, models and spec of every feature."""

import gzip

import h5py
import lightgbm
import netCDF4
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import xgboost

from support import Project, generate_stored_columns

# size: (calibration rows, test rows)
ROW_COUNTS = {"small": (1_000, 2_000), "large": (20_000, 200_000), "tenfold": (200_000, 2_000_000)}
OUTPUTS = ["y", "z"]
_HETEROSCEDASTIC_OUTPUTS = ["v", "w"]  # with a bias and spread that grow with x
BASELINE = "plain Parquet"
SMALL_GROUP_SIZE = 5
MEAN_POINT_COUNT = 20
_TEST_FILE_NAMES = (
    *("test.csv", "test.csv.gz", "test-decimal-comma.csv", "test-aligned.txt", "test-fortran.txt"),
    *("test.npz", "test.h5", "test.nc"),
)
_MODEL_SOURCE = """
import numpy as np
def predict(x): return np.column_stack([x[:, 0], -x[:, 0]])
def accepts(x): return (x[:, 0] >= 0) & (x[:, 0] < 0.8)
def simulate(model): return {"end": sum(model([0.5])[0] for _ in range(100))}
def compute_total(values): return values["y"] - values["z"]
"""


def generate_frame(rng, row_count, first_group):
    """The column `run` has large groups, and `shot` has groups of `SMALL_GROUP_SIZE` rows."""
    group_count = max(50, row_count // 5_000)
    columns = generate_stored_columns(
        rng, row_count, OUTPUTS, group_count=group_count, first_group=first_group
    )
    for name, sign in zip(OUTPUTS, (1, -1), strict=True):
        predictions = sign * columns["x"]
        columns |= {
            name: predictions + 0.01 * rng.normal(size=row_count),
            f"{name}_pred": predictions,
            f"{name}_std": 1 + columns["x"],
            f"{name}_lower": predictions - 0.02,
            f"{name}_upper": predictions + 0.02,
        }
    for name, output in zip(_HETEROSCEDASTIC_OUTPUTS, OUTPUTS, strict=True):
        predictions = columns[f"{name}_pred"] = columns[f"{output}_pred"]
        columns[name] = predictions + (0.1 + columns["x"]) * (columns[output] - predictions + 0.01)
    shots = first_group * 1_000 + np.arange(row_count) // SMALL_GROUP_SIZE
    return pd.DataFrame(columns | {"mode": rng.integers(5, size=row_count), "shot": shots})


def write_formats(directory, frame):
    frame = frame[["x", "y", "z", "y_pred", "z_pred"]]
    csv_path, aligned_path = directory / "test.csv", directory / "test-aligned.txt"
    # One formatted text gives all five files, since formatting takes longer than any benchmark.
    line_format = " ".join(["%16.9e"] * frame.shape[1]) + "\n"
    text = ((line_format * len(frame)) % tuple(frame.to_numpy().ravel().tolist())).encode()
    text = f"{' '.join(frame)}\n".encode() + text
    aligned_path.write_bytes(text)
    (directory / "test-fortran.txt").write_bytes(text.replace(b"e-", b"D-").replace(b"e+", b"D+"))
    text = text.replace(b"\n ", b"\n").replace(b"  ", b" ").replace(b" ", b",")
    csv_path.write_bytes(text)
    decimal_comma_text = text.replace(b",", b";").replace(b".", b",")
    (directory / "test-decimal-comma.csv").write_bytes(decimal_comma_text)
    (directory / "test.csv.gz").write_bytes(gzip.compress(text, 1))
    np.savez(directory / "test.npz", **frame)
    frame.to_feather(directory / "test.feather")
    dataset = frame.to_xarray().drop_vars("index")
    dataset.to_zarr(directory / "test.zarr", mode="w", consolidated=False)
    encoding = {name: {"chunks": len(frame)} for name in frame}
    dataset.to_zarr(
        directory / "test-one-chunk.zarr", mode="w", encoding=encoding, consolidated=False
    )
    with (
        h5py.File(directory / "test.h5", "w") as hdf5,
        netCDF4.Dataset(directory / "test.nc", "w") as netcdf,
    ):
        netcdf.createDimension("row", len(frame))
        for name in frame:
            hdf5[name] = netcdf.createVariable(name, "f8", "row")[:] = frame[name].to_numpy()


def write_fields(path, rng, row_count):
    with h5py.File(path, "w") as file:
        file["u_pred"] = predictions = rng.random((row_count, 8, 8), np.float32)
        file["u"] = predictions + 0.01 * rng.standard_normal(predictions.shape, np.float32)


def write_meshes(path, rng, sample_count):
    sizes = rng.integers(MEAN_POINT_COUNT // 2, MEAN_POINT_COUNT * 3 // 2 + 1, sample_count)
    offsets = np.cumulative_sum(sizes, include_initial=True)
    predictions = rng.uniform(size=offsets[-1])
    labels = predictions + 0.01 * rng.normal(size=offsets[-1])
    columns = {
        "x": rng.uniform(size=sample_count),
        "u": pa.LargeListArray.from_arrays(offsets, labels),
        "u_pred": pa.LargeListArray.from_arrays(offsets, predictions),
    }
    pyarrow.parquet.write_table(pa.table(columns), path)


def write_boosters(directory, frame):
    """Ten shallow trees each, so that the row measures the gate more than the model."""
    inputs, labels = frame[["x"]], frame["y"]
    parameters = {"max_depth": 4, "learning_rate": 0.8}
    booster = lightgbm.train(parameters | {"verbose": -1}, lightgbm.Dataset(inputs, labels), 10)
    booster.save_model(directory / "lightgbm.txt")
    booster = xgboost.train(parameters, xgboost.DMatrix(inputs, labels), 10)
    booster.save_model(directory / "xgboost.json")


def create_project(root, size):
    """Write the files of a size, unless they exist. Arrays have as many values as the scalars."""
    project, rng = Project(root / size), np.random.default_rng(0)
    directory = project.write_file("specs/m.py", _MODEL_SOURCE).parent
    if (directory / "loop.json").exists():
        return project
    calibration_row_count, test_row_count = ROW_COUNTS[size]
    generate_frame(rng, calibration_row_count, 0).to_parquet(directory / "cal.parquet")
    generate_frame(rng, test_row_count, 20_000).to_parquet(directory / "train.parquet")
    test_frame = generate_frame(rng, test_row_count, 10_000)
    test_frame.to_parquet(directory / "test.parquet")
    write_formats(directory, test_frame)
    write_boosters(directory, generate_frame(rng, 2_000, 0))
    for role, row_count in zip(("cal", "test"), ROW_COUNTS[size], strict=True):
        value_count = row_count * len(OUTPUTS)
        write_fields(directory / f"field-{role}.h5", rng, max(100, value_count // 8**2))
        write_meshes(directory / f"mesh-{role}.parquet", rng, value_count // MEAN_POINT_COUNT)
    project.write_file("specs/loop.json", '{"end": 50}')  # last, so it marks a complete project
    return project


def build_keys(calibration=(), test=(), **spec_keys):
    """Return the baseline spec's keys, with these additions to each table and to the spec."""
    split = {"data": "test.parquet", "coverage": "exchangeable", "group": "none"} | dict(test)
    return {
        "inputs": ["x"],
        "outputs": OUTPUTS,
        "calibration": {"data": "cal.parquet", "group": "none"} | dict(calibration),
        "splits": {"t": split},
    } | spec_keys


def build_output_keys(test=(), names=OUTPUTS, **settings):
    return build_keys(test=test, outputs={name: dict(settings) for name in names})


def build_field_keys(cover):
    tables = {"data": "field-cal.h5"}, {"data": "field-test.h5"}
    return build_keys(*tables, inputs=None, outputs={"u": {"cover": cover}})


def build_mesh_keys(**settings):
    tables = {"data": "mesh-cal.parquet"}, {"data": "mesh-test.parquet"}
    return build_keys(*tables, outputs={"u": {"variable_size": True} | settings})


_RUNS, _SHOTS, _MODEL = {"group": "run"}, {"group": "shot"}, {"python": "m.py:predict"}
_GUARD = {"python": "m.py:accepts", "min_served": 0.5, "fallback": _MODEL}
_LOOP = {"python": "m.py:simulate", "reference": "loop.json", "tolerances": {"end": 1}}
_DERIVED_OUTPUTS = {"y": {}, "z": {}, "total": {"derived": "m.py:compute_total"}}

# The spec keys of each feature of release 0.3.0.
OLDER_FEATURES = {
    **{name: build_keys(test={"data": name}) for name in _TEST_FILE_NAMES},
    "where": build_keys(test={"where": {"mode": [0, 1]}}),
    "training": build_keys(training={"data": "train.parquet"}),
    "normalized": build_output_keys(score="normalized"),
    "quantile": build_output_keys(score="quantile"),
    "by, bins": build_keys({"by": {"column": "x", "edges": [0.3, 0.7]}}),
    "by, categories": build_keys({"by": "mode"}),
    "joint": build_keys(joint=True),
    "probability": build_keys({"guarantee": {"probability": 0.95}}),
    "runs, test only": build_keys(test=_RUNS),
    "new-run": build_keys(_RUNS | {"guarantee": "new-run"}, _RUNS),
    "demonstrate": build_keys(test={"demonstrate": 0.8}),
    "slices": build_keys(test={"slices": {"by": ["x", "mode"], "min": 0.8}}),
    "Python model": build_keys(model=_MODEL),
    "guard and fallback": build_keys(model=_MODEL, guard=_GUARD),
    "bounds and robustness": build_keys(model=_MODEL, domain={"x": [0, 1]}, robustness={}),
    "closed loop": build_keys(model=_MODEL, closed_loop=_LOOP),
    **{f"array, cover: {cover}": build_field_keys(cover) for cover in ("cells", "whole", 0.9)},
}
# Those that release 0.4.0 added or replaced.
NEWER_FEATURES = {
    "test.feather": build_keys(test={"data": "test.feather"}),
    "test.zarr": build_keys(test={"data": "test.zarr"}),
    "test-one-chunk.zarr": build_keys(test={"data": "test-one-chunk.zarr"}),
    "three confidence levels": build_keys(confidence=[0.9, 0.68, 0.95]),
    "tails: equal": build_output_keys(tails="equal"),
    "tails: upper": build_output_keys(tails="upper"),
    "learned": build_output_keys(names=_HETEROSCEDASTIC_OUTPUTS, score="learned"),
    "learned, tails: equal": build_output_keys(
        names=_HETEROSCEDASTIC_OUTPUTS, score="learned", tails="equal"
    ),
    "learned, constant fallback": build_output_keys(score="learned"),
    "derived": build_keys(outputs=_DERIVED_OUTPUTS),
    **{f"variable_size, cover: {c}": build_mesh_keys(cover=c) for c in ("cells", "whole", 0.9)},
    "variable_size, learned": build_mesh_keys(score="learned"),
    "calibration: none": build_output_keys({"coverage": "conservative"}, score="quantile")
    | {"calibration": "none"},
    "splits: none": build_keys({"data": "test.parquet"}, splits="none", training="none"),
    "sequential": build_keys(test={"sequential": True}),
    "slices: none": build_keys(test={"slices": "none"}),
    "domain: none": build_keys(domain="none"),
    "few large groups": build_keys(_RUNS, _RUNS),
    "many small groups": build_keys(_SHOTS, _SHOTS),
    "many small groups, sequential": build_keys(_SHOTS, _SHOTS | {"sequential": True}),
    "coordinates": build_keys(_RUNS | {"coordinates": ["x"]}, _RUNS),
    "LightGBM booster": build_keys(model={"booster": "lightgbm.txt"}, outputs=["y"]),
    "XGBoost booster": build_keys(model={"booster": "xgboost.json"}, outputs=["y"]),
}
FEATURES = {BASELINE: build_keys()} | OLDER_FEATURES | NEWER_FEATURES
