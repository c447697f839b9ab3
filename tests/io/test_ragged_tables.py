"""Rows of variable size, from each table format and from Python models."""

import runpy

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import xarray as xr

from mesh_tables import build_spec, certify_meshes, generate_meshes, get_coverage, pad_rows
from pytest_conformal import certify, load_record
from support import REPOSITORY


def pad_table(table):
    return {name: rows if name == "a" else pad_rows(rows) for name, rows in table.items()}


def to_arrow(table):
    return pa.table({name: [row.tolist() for row in rows] for name, rows in table.items()})


def to_dataset(table):
    dimensions = "sample", "node", "component"
    return xr.Dataset({n: (dimensions[: v.ndim], v) for n, v in pad_table(table).items()})


def write_hdf5(table, path):
    with h5py.File(path, "w") as file:
        file.update(pad_table(table))


WRITERS = {
    "parquet": lambda table, path: pq.write_table(to_arrow(table), path, row_group_size=128),
    "feather": lambda table, path: pyarrow.feather.write_feather(to_arrow(table), path),
    "npz": lambda table, path: np.savez(path, **pad_table(table)),
    "h5": write_hdf5,
    "nc": lambda table, path: to_dataset(table).to_netcdf(path),
    "zarr": lambda table, path: to_dataset(table).to_zarr(path, consolidated=False),
}
CONVERTERS = {
    "padded": pad_table,
    "padded lists": lambda table: to_arrow(pad_table(table)),
    "arrow": to_arrow,
    "pandas": lambda table: to_arrow(table).to_pandas(),
    "lists": lambda table: to_arrow(table).to_pydict(),
    "xarray": to_dataset,
}


def get_error(certificate):
    return next(case for case in certificate.cases if case.verdict == "error")


@pytest.mark.parametrize("point_shape", [(), (3,)])
@pytest.mark.parametrize("form", [*WRITERS, *CONVERTERS])
def test_every_form_gives_the_counts_of_lists(form, point_shape, tmp_path):
    sources = []
    for seed in (1, 2):
        table, path = (
            generate_meshes(seed, 500, point_shape=point_shape),
            tmp_path / f"{seed}.{form}",
        )
        if form in WRITERS:
            WRITERS[form](table, path)
        sources.append(str(path) if form in WRITERS else CONVERTERS[form](table))
    expected = get_coverage(certify_meshes(point_shape)[1])
    assert get_coverage(certify(build_spec(*sources))) == expected


def test_numbered_columns_may_be_padded():
    def to_frame(table):
        padded = pad_table(table)
        cells = {f"{n}_{i}": v for n in ("x", "u", "u_pred") for i, v in enumerate(padded[n].T)}
        return pd.DataFrame(cells | {"a": table["a"]})

    spec = build_spec(*(to_frame(generate_meshes(seed, 500)) for seed in (1, 2)), columns="u_*")
    spec["inputs"]["x"]["columns"] = "x_*"
    assert get_coverage(certify(spec)) == get_coverage(certify_meshes()[1])


@pytest.mark.parametrize("convert", [dict, pad_table, to_arrow])
@pytest.mark.parametrize(
    ("column", "damage", "code"),
    [
        ("u_pred", lambda row: row[:-1], "variable-size-mismatch"),
        ("u", lambda row: row[:-1], "variable-size-mismatch"),
        ("u", lambda row: row[:0], "table-missing-value"),
        ("u", lambda row: np.r_[np.nan, row[1:]], "table-missing-value"),
        ("x", lambda row: np.r_[np.nan, row[1:]], "table-missing-value"),
        ("u_pred", lambda row: np.r_[np.inf, row[1:]], "model-non-finite-prediction"),
    ],
)
def test_invalid_row_is_named(convert, column, damage, code, monkeypatch):
    monkeypatch.setattr("pytest_conformal.io.tables.ragged_columns.MAX_BATCH_VALUE_COUNT", 500)
    table = generate_meshes(1)
    table[column][206] = damage(table[column][206])
    error = get_error(certify(build_spec(convert(table), generate_meshes(2))))
    assert error.code == code
    assert "row 207" in error.message


def test_drop_missing_drops_empty_and_incomplete_rows():
    test = generate_meshes(2)
    test["u"][3], test["u"][8][0] = None, np.nan
    spec = build_spec(generate_meshes(1), test)
    spec["splits"]["test"]["drop_missing"] = True
    assert certify(spec).record_data.splits["test"].dropped_row_count == 2


@pytest.mark.parametrize("point_shape", [(), (3,)])
@pytest.mark.parametrize("convert", [dict, pad_table, to_arrow])
@pytest.mark.parametrize("inputs", [["a"], ["a", "x"]])
def test_ragged_rows_without_the_key_get_a_hint(convert, point_shape, inputs):
    tables = (convert(generate_meshes(seed, 50, point_shape=point_shape)) for seed in (1, 2))
    certificate = certify(build_spec(*tables) | {"outputs": ["u"], "inputs": inputs})
    assert "variable_size: true" in get_error(certificate).message


def build_model_spec(model, **keys):
    def generate_table(seed):
        table = generate_meshes(seed)
        labels = [
            u - p + 9 * x for x, u, p in zip(table["x"], table["u"], table["u_pred"], strict=True)
        ]
        totals = [row.sum() for row in labels]
        return {"a": table["a"], "x": table["x"], "u": labels, "total": totals}

    return build_spec(generate_table(1), generate_table(2)) | {"model": model} | keys


def test_python_model_gets_and_returns_lists():
    def predict(rows):
        assert isinstance(rows, list)
        return [9 * row for row in rows]

    spec = build_model_spec(predict, inputs={"x": {"variable_size": True}})
    certificate = certify(spec)
    assert certificate.verdict == "certified"
    padded = certify(spec | {"model": lambda rows: 9 * pad_rows(rows)})
    assert get_coverage(padded) == get_coverage(certificate)


@pytest.mark.parametrize("score", ["absolute", "learned"])
def test_scalar_output_may_have_ragged_inputs(score):
    def predict(inputs):
        fields = [9 * row for row in inputs["x"]]
        return {"u": fields, "total": [row.sum() for row in fields]}

    spec = build_model_spec(predict)
    spec["outputs"]["total"] = {"score": score}
    certificate, test = certify(spec), spec["splits"]["test"]["data"]
    lower, upper = certificate.record.intervals(predict(test), inputs=test)["total"]
    covered_count = ((lower <= test["total"]) & (test["total"] <= upper)).sum()
    assert covered_count == get_coverage(certificate, "total").covered_count


@pytest.mark.parametrize(
    ("predict", "code"),
    [
        (lambda inputs: [row[1:] for row in inputs["x"]], "variable-size-mismatch"),
        (lambda inputs: np.concatenate(inputs["x"]), "model-row-count"),
        (lambda inputs: [np.c_[row, row] for row in inputs["x"]], "variable-size-shape-mismatch"),
        (lambda inputs: sorted(inputs["x"], key=len), "model-batch-dependent"),
    ],
)
def test_invalid_model_result_is_an_error(predict, code):
    assert get_error(certify(build_model_spec(predict))).code == code


def test_rod_example_certifies_and_serves_its_counts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(REPOSITORY / "docs/examples/rod_meshes.py", run_name="__main__")
    x = np.linspace(0, 1, 201)[1:-1]
    exact = (1 - np.cosh(3 * (x - 0.5)) / np.cosh(1.5)) / 9
    np.testing.assert_allclose(example["solve_temperature"](x, 9), exact, rtol=1e-4)

    certificate = certify("rod.yaml", "reports")
    assert certificate.verdict == "certified"
    (path,) = tmp_path.glob("reports/records/rod/*.json")
    record, table = load_record(path, "rod_model.py"), pd.read_parquet("test.parquet")
    predictions = runpy.run_path("rod_model.py")["predict"](table)
    rows = zip(
        table.temperature, *record.interval("temperature", predictions, inputs=table), strict=True
    )
    covered_count = sum(((lower <= label) & (label <= upper)).all() for label, lower, upper in rows)
    assert covered_count == get_coverage(certificate, "temperature").covered_count


def test_ragged_input_needs_no_ragged_output():
    class Estimator:
        def predict(self, rows):
            return [9 * row.sum() for row in rows]

    keys = {"inputs": {"x": {"variable_size": True}}, "outputs": ["total"]}
    spec = build_model_spec(Estimator(), **keys)
    certificate, rows = certify(spec), [np.full(30, 0.5), np.full(900, 0.5)]
    assert certificate.verdict == "certified"
    lower, _ = certificate.record.interval("total", [135, 135], inputs=rows)
    assert np.isnan(lower).tolist() == [False, True]


def test_ragged_output_needs_no_ragged_input():
    def predict(inputs):
        return [np.log(np.arange(1, 1 + int(10 * a)) * a) for a in inputs[:, 0]]

    def generate_table(seed):
        rng = np.random.default_rng(seed)
        a = rng.uniform(1, 2, 300)
        return {"a": a, "u": [np.exp(rng.normal(row, 0.1)) for row in predict(a[:, None])]}

    spec = build_spec(generate_table(1), generate_table(2), transform="log")
    spec |= {"model": {"python": predict, "returns": "transformed"}, "inputs": ["a"]}
    spec["splits"]["test"]["sequential"] = True
    certificate = certify(spec)
    assert certificate.verdict == "certified"
    assert certificate.record_data.outputs["u"].threshold == pytest.approx(0.1645, rel=0.05)


def test_where_selects_ragged_rows_and_training_overlap_is_found():
    table = generate_meshes(1, 600) | {"part": ["first", "second"] * 300}
    spec = build_spec(table, table)
    spec["calibration"]["where"] = {"part": ["first"]}
    spec["splits"]["test"]["where"] = {"part": ["second"]}
    assert certify(spec | {"training": {"data": generate_meshes(3)}}).verdict == "certified"
    cases = certify(
        spec | {"training": {"data": to_arrow(pad_table(generate_meshes(1, 600)))}}
    ).cases
    assert {case.check for case in cases if case.verdict == "fail"} == {"overlap"}
