"""The model receives a table's own categories, and a record matches a caller's as the gate did."""

from datetime import date
from decimal import Decimal
from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from pytest_conformal import certify
from pytest_conformal.io.tables import ColumnRequest, MemoryTable, open_table
from pytest_conformal.models.conversion import build_argument
from pytest_conformal.surrogate import Surrogate

STRINGS = ["EU", "NA", "null", "nan", "1.1", "1.10", "7", "007", " a", "a", "True", "é", ""]
DATES = pd.to_datetime(["2024-01-01 00:00", "2024-01-01 12:30", "2025-06-01 00:00"])
CATEGORY = {"type": "category", "missing": "allow"}
# Each dtype's values, and the missing values that it can hold.
COLUMNS = {
    "object": (STRINGS, object, [None, np.nan]),
    "str": (STRINGS, "str", [None]),
    "string": (STRINGS, "string", [None]),
    "category": (STRINGS, pd.CategoricalDtype(["unused", *STRINGS[::-1]]), [None]),
    "ordered": (STRINGS, pd.CategoricalDtype(STRINGS, ordered=True), [None]),
    "integer-category": ([3, 10, -1], pd.CategoricalDtype([10, 5, 3, -1]), [None]),
    "int64": ([3, 2**53 + 1, 2**53, -1], "int64", []),
    "uint8": ([0, 1, 255], "uint8", []),
    "Int32": ([3, 10, -1], "Int32", [None]),
    "float32": ([0.1, 1.1, 3], "float32", [np.nan]),
    "bool": ([True, False], "bool", []),
    "boolean": ([True, False], "boolean", [None]),
    "datetime": (list(DATES), "M8[us]", [None]),
    "zoned": (list(DATES.tz_localize("Europe/Paris")), "datetime64[us, Europe/Paris]", [None]),
    "timedelta": (list(DATES - DATES[0]), "m8[us]", [None]),
    "date": (list(DATES[1:].date), object, []),
    "decimal": ([Decimal("1.10"), Decimal("2.50")], object, []),
    "mixed": (["1", 1, 1.5, date(2024, 1, 1)], object, [None, np.nan, pd.NA]),
}
ENCODABLE_COLUMNS = ["object", "str", "category", "integer-category", "int64", "float32", "bool"]


def write_arrow_stream(frame, path):
    table = pa.Table.from_pandas(frame)
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=70)


def convert_to_arrays(frame):
    """Array formats store strings, numbers and booleans."""
    arrays = {name: frame[name].to_numpy() for name in frame}
    return {
        name: array.astype(str) if array.dtype == object else array
        for name, array in arrays.items()
    }


def write_hdf5(frame, path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(path, "w") as file:
        for name, values in convert_to_arrays(frame).items():
            file[name] = values.astype(h5py.string_dtype()) if values.dtype.kind == "U" else values


def convert_to_dataset(frame):
    variables = {name: ("row", values) for name, values in convert_to_arrays(frame).items()}
    return pytest.importorskip("xarray").Dataset(variables)


FRAME_WRITERS = {
    "parquet": lambda frame, path: frame.to_parquet(path, row_group_size=70),
    "feather": lambda frame, path: frame.to_feather(path, chunksize=70),
    "arrows": write_arrow_stream,
}
ARRAY_WRITERS = {
    "npz": lambda frame, path: np.savez(path, **convert_to_arrays(frame)),
    "h5": write_hdf5,
    "nc": lambda frame, path: convert_to_dataset(frame).to_netcdf(path),
    "zarr": lambda frame, path: convert_to_dataset(frame).to_zarr(path, consolidated=False),
}


def generate_frame(rng, column, table_format="memory", row_count=200):
    """Return a frame whose label depends on the category, with values that the format can hold."""
    values, dtype, missing_values = COLUMNS[column]
    if table_format in ARRAY_WRITERS and column != "float32":
        missing_values = []
    elif table_format != "memory" and missing_values:  # a file has one kind of null
        missing_values = [missing_values[rng.integers(len(missing_values))]]
    values = [*values, *missing_values]
    codes, x = rng.integers(len(values), size=row_count), rng.random(row_count)
    mode = pd.Series([values[code] for code in codes], dtype=object).astype(dtype)
    y = x + 3 * rng.permutation(len(values))[codes] + rng.normal(0, 0.1, row_count)
    return pd.DataFrame({"x": x, "mode": mode, "y": y})


def store_frame(frame, table_format, path_stem):
    if table_format == "memory":
        return frame
    path = path_stem.with_suffix(f".{table_format}")
    (FRAME_WRITERS | ARRAY_WRITERS)[table_format](frame.reset_index(drop=True), path)
    return path


def build_spec(model, calibration, test, **keys):
    return {
        "model": model,
        "inputs": {"mode": CATEGORY, "x": {}},
        "outputs": ["y"],
        "calibration": {"data": calibration},
        "splits": {"test": {"data": test, "coverage": "exchangeable"}},
    } | keys


def build_encoder_pipeline():
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    columns = make_column_transformer((encoder, ["mode"]), remainder="passthrough")
    return make_pipeline(columns, Ridge(1e-6))


def wrap_estimator(estimator, wrapper):
    match wrapper:
        case "pipeline":
            return make_pipeline(estimator)
        case "search":
            return GridSearchCV(estimator, {}, cv=2)
        case "target":
            return TransformedTargetRegressor(estimator, func=np.arcsinh, inverse_func=np.sinh)
    return estimator


@pytest.fixture
def assert_gate_predicts_as_model(monkeypatch, tmp_path):
    predictions, predict = [], Surrogate.predict

    def record_predictions(surrogate, inputs):
        components = predict(surrogate, inputs)
        predictions.append(dict(zip(inputs["x"], components["y"]["prediction"][:, 0], strict=True)))
        return components

    def assert_equal_predictions(model, frame, table_format):
        calibration = store_frame(frame[:100], table_format, tmp_path / "calibration")
        test = store_frame(frame[100:], table_format, tmp_path / "test")
        certificate = certify(build_spec(model, calibration, test))
        assert not [case.message for case in certificate.cases if case.verdict == "error"]
        actual = {x: value for batch in predictions for x, value in batch.items()}
        expected = model.predict(frame[["x", "mode"]])
        np.testing.assert_allclose([actual[x] for x in frame.x], expected, rtol=1e-12, atol=1e-12)

    monkeypatch.setattr(Surrogate, "predict", record_predictions)
    return assert_equal_predictions


@pytest.mark.parametrize(
    ("column", "table_format"),
    [*product(COLUMNS, ["memory"]), *product([c for c in COLUMNS if c != "mixed"], FRAME_WRITERS)],
)
def test_function_receives_the_column_that_pandas_reads(rng, tmp_path, column, table_format):
    frame = generate_frame(rng, column, table_format)
    source = store_frame(frame, table_format, tmp_path / "table")
    if table_format == "memory":
        source = MemoryTable("table", frame)
    else:
        frame = (
            pd.read_parquet(source) if table_format == "parquet" else pa.table(frame).to_pandas()
        )
    offset = 0
    for batch in open_table(source, ColumnRequest(categorical=("mode",))).iter_batches():
        actual = build_argument({"mode": batch.categoricals["mode"].to_objects()}, "dataframe")[
            "mode"
        ]
        expected = frame["mode"][offset : offset + batch.row_count].reset_index(drop=True)
        pd.testing.assert_series_equal(actual, expected, check_exact=True)
        assert list(map(repr, actual)) == list(map(repr, expected))
        offset += batch.row_count
    assert offset == len(frame)


@pytest.mark.filterwarnings("ignore:.*Zarr")
@pytest.mark.parametrize("table_format", ["memory", *FRAME_WRITERS, *ARRAY_WRITERS])
@pytest.mark.parametrize("column", ENCODABLE_COLUMNS)
def test_gate_predictions_equal_those_of_an_encoder_pipeline(
    assert_gate_predicts_as_model, column, table_format
):
    rng = np.random.default_rng(list(f"{column} {table_format}".encode()))
    frame = generate_frame(rng, column, table_format)
    wrapper = rng.choice(["pipeline", "search", "target"])
    model = wrap_estimator(build_encoder_pipeline(), wrapper).fit(frame[["x", "mode"]], frame.y)
    assert_gate_predicts_as_model(model, frame, table_format)


@pytest.mark.parametrize("table_format", ["memory", "parquet", "npz"])
@pytest.mark.parametrize("column", ["category", "ordered", "integer-category"])
@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_gate_predictions_equal_those_of_a_nested_booster(
    assert_gate_predicts_as_model, library, column, table_format
):
    module = pytest.importorskip(library)
    rng = np.random.default_rng(list(f"{library} {column} {table_format}".encode()))
    frame = generate_frame(rng, column, table_format)
    if library == "lightgbm":
        options = {"verbose": -1, "min_child_samples": 2, "min_data_per_group": 2}
        booster = module.LGBMRegressor(n_estimators=5, n_jobs=1, **options)
    else:
        booster = module.XGBRegressor(n_estimators=5, n_jobs=1, enable_categorical=True)
    wrapper = {"memory": "target", "parquet": "search", "npz": "pipeline"}[table_format]
    model = wrap_estimator(booster, wrapper).fit(frame[["x", "mode"]], frame.y)
    assert_gate_predicts_as_model(model, frame, table_format)


@pytest.mark.parametrize("values", [["1.1", "1.10", None], [1, 2, 10], ["1", "01", "x"]])
def test_text_fields_are_restored_to_the_fitted_categories(
    assert_gate_predicts_as_model, monkeypatch, rng, values
):
    monkeypatch.setitem(COLUMNS, "text", (values, object, []))
    monkeypatch.setitem(FRAME_WRITERS, "csv", lambda frame, path: frame.to_csv(path, index=False))
    frame = generate_frame(rng, "text")
    model = build_encoder_pipeline().fit(frame[["x", "mode"]], frame.y)
    assert_gate_predicts_as_model(model, frame, "csv")


def test_search_passes_the_stored_dtype(rng):
    frame, dtypes = generate_frame(rng, "integer-category"), set()

    def predict(inputs):
        dtypes.add(inputs["mode"].dtype)
        return inputs.x

    model, outputs = {"python": predict, "takes": "dataframe"}, {"y": {"bounds": [-99, 99]}}
    spec = build_spec(model, frame[:100], frame[100:], outputs=outputs, domain={"x": [0, 1]})
    certificate = certify(spec | {"search": {"budget": 1000}})
    assert [case.verdict for case in certificate.cases if case.check == "bounds"] == ["pass"]
    assert dtypes == {frame["mode"].dtype}


def test_record_keeps_stored_strings_apart(rng):
    modes = ["NA", "1.1", "1.10", " a", "a", "2.50"]
    scales = dict(zip(modes, 4.0 ** np.arange(len(modes)), strict=True))
    frame = pd.DataFrame({"x": rng.random(2400), "mode": rng.choice(modes, 2400)})
    frame["y"] = 1e5 * frame.x + frame["mode"].map(scales) * rng.choice([-1, 1], 2400)
    model = {"python": lambda inputs: 1e5 * inputs["x"], "takes": "dict"}
    calibration = {"data": frame[:1200], "by": "mode"}
    spec = build_spec(model, None, frame[1200:]) | {"calibration": calibration}
    spec["splits"]["test"]["coverage"] = "conservative"
    record = certify(spec).record
    inputs = {"x": 0.5, "mode": [*modes, "2.5", "NA "]}
    _, upper = record.interval("y", np.zeros(len(modes) + 2), inputs=inputs)
    np.testing.assert_allclose(upper, [*scales.values(), np.nan, np.nan])


@pytest.mark.parametrize("missing_value", [None, np.nan, pd.NA, ""])
def test_record_accepts_every_missing_value_and_no_spelling_of_one(rng, missing_value):
    frame = pd.DataFrame({"x": rng.random(1000), "y": rng.normal(size=1000)})
    frame["y"] += 1e5 * frame.x
    frame["mode"] = rng.choice(np.array(["L", None], object), 1000)
    model = {"python": lambda inputs: 1e5 * inputs["x"], "takes": "dict"}
    record = certify(build_spec(model, frame[:500], frame[500:])).record
    inputs = {"x": 0.5, "mode": ["L", missing_value, "NA"]}
    _, upper = record.interval("y", np.zeros(3), inputs=inputs)
    assert np.isfinite(upper).tolist() == [True, True, False]
