"""Array outputs, tested through the public API against plain NumPy."""

import math
import runpy
import shutil

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import xarray as xr
from onnxruntime import InferenceSession

from pytest_conformal import certify, load_record
from support import MODEL_SHA256, REPOSITORY, get_rejecting_cases, raises_code

SHAPE = (4, 5)
TRANSFORMS = {  # (forward, inverse)
    "identity": (lambda y: y, lambda t: t),
    "log": (np.log, np.exp),
    "signed-log": (
        lambda y: np.sign(y) * np.log1p(np.abs(y)),
        lambda t: np.sign(t) * np.expm1(np.abs(t)),
    ),
}
parametrize_cover = pytest.mark.parametrize("cover", ["cells", "whole", 0.8])


def generate_table(rng, row_count=400, shape=SHAPE, transform="identity", scale=1.0):
    """The error scale varies by cell and with x, and errors are correlated within a row."""
    x = rng.uniform(size=row_count)
    row_shape = (row_count, *[1] * len(shape))
    std = 0.1 * np.linspace(1, 4, math.prod(shape)).reshape(shape) * (0.5 + x.reshape(row_shape))
    predictions = rng.normal(scale=3, size=(row_count, *shape))
    errors = std * (0.6 * rng.normal(size=row_shape) + 0.8 * rng.normal(size=predictions.shape))
    to_physical = TRANSFORMS[transform][1]
    return {
        "x": x,
        "y": to_physical(predictions + scale * errors),
        "y_pred": to_physical(predictions),
        "y_std": std,
        "y_lower": to_physical(predictions - std),
        "y_upper": to_physical(predictions + 2 * std),
    }


def generate_masked_table(rng, row_count=400):
    table = generate_table(rng, row_count)
    table["y"][:, 0, :2] = np.nan
    return table


def build_spec(
    calibration, test, output_keys=None, table_keys=None, claim="exchangeable", **spec_keys
):
    return {
        "false_alarm": 1e-4,  # so that none of this file's 100 valid specs is falsely rejected
        "model": {"sha256": MODEL_SHA256},
        "inputs": ["x"],
        "outputs": {"y": output_keys or {}},
        "calibration": {"data": calibration, **(table_keys or {})},
        "splits": {"test": {"data": test, "coverage": claim, **(table_keys or {})}},
    } | spec_keys


def get_case(certificate, name="coverage[test-y]"):
    cases = {case.name: case for case in certificate.cases}
    assert name in cases, repr(certificate)
    return cases[name]


def get_error(spec):
    (error,) = (case for case in certify(spec).cases if case.verdict == "error")
    return error


def compute_bounds(record, table):
    components = {name: table.get(f"y_{name}") for name in ("std", "lower", "upper")}
    return record.interval("y", table["y_pred"], inputs=table, **components)


def compute_covered_mask(record, table):
    """The result has shape (rows, cells), and only the rows and cells that get an interval."""
    lower, upper = compute_bounds(record, table)
    assert lower.shape == upper.shape == table["y"].shape
    return select_served_cells((lower <= table["y"]) & (table["y"] <= upper), lower)


def select_served_cells(values, lower):
    accepted_mask = np.isfinite(lower).reshape(len(lower), -1)
    return values.reshape(len(lower), -1)[accepted_mask.any(axis=1)][:, accepted_mask.any(axis=0)]


def reduce_to_units(covered_mask, valid_mask, cover):
    """Return one value for each unit that `cover` counts: a cell or a row."""
    if cover == "cells":
        return covered_mask[valid_mask]
    required_cell_counts = valid_mask.sum(axis=1) * (1 if cover == "whole" else cover)
    return (covered_mask & valid_mask).sum(axis=1) >= required_cell_counts - 1e-9


def assert_record_matches_figures(certificate, table, cover):
    assert certificate.verdict == "certified", repr(certificate)
    covered_mask = compute_covered_mask(certificate.record, table)
    lower, _ = compute_bounds(certificate.record, table)
    valid_mask = select_served_cells((table["y"] != 0) | (table["y_pred"] != 0), lower)
    unit_mask = reduce_to_units(covered_mask, valid_mask, cover)
    figures = get_case(certificate).figures
    assert (figures["covered"], figures["total"]) == (unit_mask.sum(), unit_mask.size)
    assert figures["whole_coverage"] == covered_mask.all(axis=1).mean()
    assert figures["worst_cell"]["covered"] == covered_mask.sum(axis=0).min()


@parametrize_cover
@pytest.mark.parametrize("score", ["absolute", "normalized", "quantile", "learned"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_served_band_matches_figures_and_covers_holdout(rng, cover, score, transform):
    calibration, test, holdout = (
        generate_table(rng, row_count, transform=transform) for row_count in (1000, 400, 5000)
    )
    output_keys = {"cover": cover, "score": score, "transform": transform}
    certificate = certify(build_spec(calibration, test, output_keys))
    assert_record_matches_figures(certificate, test, cover)
    assert [case.check for case in certificate.cases].count("coverage") == 1
    # A learned band is never narrower than its fitted quantile, so per-cell coverage is higher.
    max_coverage = 0.97 if (cover, score) == ("cells", "learned") else 0.94
    covered_mask = compute_covered_mask(certificate.record, holdout)
    coverage = reduce_to_units(covered_mask, np.ones_like(covered_mask), cover).mean()
    assert 0.86 < coverage < max_coverage


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_threshold_is_order_statistic_of_each_cell(rng, transform):
    calibration, test = (generate_table(rng, transform=transform) for _ in range(2))
    forward = TRANSFORMS[transform][0]
    errors = np.abs(forward(calibration["y"]) - forward(calibration["y_pred"]))
    expected = np.sort(errors, axis=0)[math.ceil(401 * 0.9) - 1]
    record = certify(build_spec(calibration, test, {"transform": transform})).record
    _, upper = record.interval("y", test["y_pred"], extrapolate=True)
    assert np.allclose(forward(upper) - forward(test["y_pred"]), expected, rtol=1e-9)


@parametrize_cover
def test_guard_and_bins_apply_to_entire_rows(rng, cover):
    calibration, test = generate_table(rng, 1500), generate_table(rng, 800)
    test["y"][test["x"] > 0.8] += 50
    spec = build_spec(calibration, test, {"cover": cover}, guard={"box": {"x": [0, 0.8]}})
    spec["calibration"]["by"] = {"column": "x", "edges": [0.4]}
    certificate = certify(spec)
    assert_record_matches_figures(certificate, test, cover)
    lower, upper = compute_bounds(certificate.record, test)
    widths = (upper - lower).mean(axis=(1, 2))
    assert np.array_equal(np.isnan(widths), test["x"] > 0.8)
    assert np.nanmin(widths[test["x"] >= 0.4]) > 1.2 * widths[test["x"] < 0.4].max()


@parametrize_cover
@pytest.mark.parametrize("guarantee", ["marginal", "new-run"])
def test_group_count_determines_sample_size(rng, cover, guarantee):
    calibration, test = (
        generate_table(rng, 900) | {"run": first_group + np.arange(900) // 3}
        for first_group in (0, 1000)
    )
    spec = build_spec(calibration, test, {"cover": cover}, {"group": "run"}, "conservative")
    spec["calibration"]["guarantee"] = guarantee
    certificate = certify(spec)
    assert_record_matches_figures(certificate, test, cover)
    assert get_case(certificate).figures["runs"] == 300
    test["run"] = 1000 + np.arange(900) // 300
    assert get_case(certify(spec)).verdict == "inconclusive"


@parametrize_cover
def test_cell_count_does_not_increase_sample_size(rng, cover):
    tables = generate_table(rng, shape=(500,)), generate_table(rng, 8, (500,))
    assert get_case(certify(build_spec(*tables, {"cover": cover}))).verdict == "inconclusive"


@parametrize_cover
def test_larger_test_errors_fail(rng, cover):
    tables = generate_table(rng), generate_table(rng, scale=1.6)
    certificate = certify(build_spec(*tables, {"cover": cover}))
    case = get_case(certificate)
    assert (case.verdict, case.code) == ("fail", "coverage-too-low")
    with raises_code("record-not-certified"):
        certificate.record  # noqa: B018


@pytest.mark.parametrize("claim", ["exchangeable", "conservative", [0.85, 0.95]])
def test_undercovered_cell_fails_despite_mean_coverage(rng, claim):
    calibration, test = (generate_table(rng, shape=(10, 10)) for _ in range(2))
    test["y"][:, 7, 2] += 2 * (test["y"] - test["y_pred"])[:, 7, 2]
    case = get_case(certify(build_spec(calibration, test, claim=claim)))
    assert case.figures["coverage"] > 0.88
    assert (case.verdict, case.code) == ("fail", "coverage-cells-too-low")
    assert "cell 7, 2" in case.message


@parametrize_cover
def test_bounds_clip_band_and_apply_to_every_cell(rng, cover):
    calibration, test = generate_table(rng), generate_table(rng)
    for table in calibration, test:
        table["y"], table["y_pred"] = table["y"].clip(0), table["y_pred"].clip(0)
    test["y"][:3, 0, 0], test["y_pred"][:3, 0, 0] = -1e-6, 0
    spec = build_spec(calibration, test, {"cover": cover, "bounds": [0, None]})
    spec["splits"]["test"]["demonstrate"] = 0.6  # the cells that are clipped to 0 do not count
    certificate = certify(spec)
    assert_record_matches_figures(certificate, test, cover)
    assert compute_bounds(certificate.record, test)[0].min() == 0
    assert get_case(certificate).figures["outside_bounds"] == 3
    test["y_pred"][9, 3, 4] = -1
    assert get_case(certify(spec), "bounds[y]").verdict == "fail"


@parametrize_cover
@pytest.mark.parametrize("score", ["absolute", "learned"])
def test_constant_cells_are_certified(rng, cover, score):
    calibration, test = generate_table(rng, 1000), generate_table(rng)
    for table in calibration, test:
        table["y"][:, 0], table["y_pred"][:, 0] = 1, 1
    certificate = certify(build_spec(calibration, test, {"cover": cover, "score": score}))
    assert_record_matches_figures(certificate, test, cover)
    assert get_case(certificate, "width[y]").verdict == "pass"


def test_weighted_coverage_reveals_undercovered_peak(rng):
    def generate_peak_table():
        peaks = np.exp(-((np.arange(40) - rng.uniform(0, 39, size=(1000, 1))) ** 2) / 4)
        labels = peaks * rng.normal(1, 0.1, size=(1000, 1))
        return {"x": rng.uniform(size=1000), "y": labels, "y_pred": peaks}

    test = generate_peak_table()
    spec = build_spec(generate_peak_table(), test)
    assert get_case(certify(spec)).code == "coverage-slice-too-low"
    spec["splits"]["test"]["slices"] = "none"
    certificate = certify(spec)
    expected = np.average(compute_covered_mask(certificate.record, test), weights=test["y"])
    case = get_case(certificate)
    assert case.figures["weighted_coverage"] == pytest.approx(expected)
    assert expected < 0.5 < 0.89 < case.figures["coverage"]
    assert f"{expected:.3f}" in case.message


@parametrize_cover
def test_model_that_predicts_mean_profile_is_rejected_by_width(rng, cover):
    calibration, test = generate_table(rng), generate_table(rng)
    profile = 100 * np.arange(20.0).reshape(SHAPE)
    for table in calibration, test:
        table["y"], table["y_pred"] = profile + table["y"], profile + 0 * table["y"]
    certificate = certify(build_spec(calibration, test, {"cover": cover}))
    assert get_case(certificate, "width[y]").verdict in ("fail", "inconclusive")


def test_joint_coverage_combines_array_and_scalar_outputs(rng):
    calibration, test = generate_table(rng, 1000), generate_table(rng)
    for table in calibration, test:
        table["z_pred"] = rng.normal(size=len(table["x"]))
        table["z"] = table["z_pred"] + rng.normal(scale=0.01, size=len(table["x"]))
    certificate = certify(build_spec(calibration, test, outputs=["y", "z"], joint=True))
    lower, upper = certificate.record.interval("z", test["z_pred"])
    covered_mask = compute_covered_mask(certificate.record, test).all(axis=1)
    covered_mask &= (lower <= test["z"]) & (test["z"] <= upper)
    assert get_case(certificate, "coverage[test-joint]").figures["covered"] == covered_mask.sum()


@parametrize_cover
@pytest.mark.parametrize("score", ["absolute", "learned"])
def test_masked_cells_are_excluded(rng, cover, score):
    calibration, test = generate_masked_table(rng, 1000), generate_masked_table(rng)
    test["y_pred"][:, 0, 0] = np.nan
    certificate = certify(build_spec(calibration, test, {"cover": cover, "score": score}))
    assert_record_matches_figures(certificate, test, cover)
    lower, _ = compute_bounds(certificate.record, test)
    assert np.array_equal(np.isnan(lower), np.isnan(test["y"]))


def test_mask_that_differs_between_tables_is_an_error(rng):
    error = get_error(build_spec(generate_masked_table(rng), generate_table(rng)))
    assert error.code == "table-mask-mismatch"
    error = get_error(build_spec(generate_table(rng), generate_masked_table(rng)))
    assert error.code == "table-missing-value"


def test_drop_missing_applies_to_leading_rows(project, rng):
    calibration, test = generate_masked_table(rng), generate_masked_table(rng)
    calibration["y"][:5, 2, 2] = np.nan
    for stem, rows in {"cal-1": slice(5), "cal-2": slice(5, None)}.items():
        save_npz(project.root / stem, {name: values[rows] for name, values in calibration.items()})
    spec = build_spec(str(project.root / "cal-*.npz"), test, table_keys={"drop_missing": True})
    certificate = certify(spec)
    assert_record_matches_figures(certificate, test, "cells")
    assert certificate.record.data["calibration"]["dropped"] == 5


def test_mask_is_inferred_after_row_filter(rng):
    calibration, test = generate_table(rng, 800), generate_masked_table(rng)
    calibration["y"][calibration["x"] < 0.99, 0, :2] = np.nan
    certificate = certify(build_spec(calibration, test, table_keys={"where": {"x": {"max": 0.98}}}))
    assert certificate.verdict == "certified", repr(certificate)


@pytest.mark.parametrize("column", ["y", "y_pred"])
def test_table_shape_mismatch_reports_both_shapes(rng, column):
    test = generate_table(rng)
    test[column] = test[column].transpose(0, 2, 1)
    error = get_error(build_spec(generate_table(rng), test))
    assert error.code == "table-shape-mismatch"
    assert "(4, 5)" in error.message
    assert "(5, 4)" in error.message


@pytest.mark.parametrize("shape", [(5, 4), (4, 6), (4, 1), (19,)])
def test_model_shape_mismatch_reports_both_shapes(rng, shape):
    tables = generate_table(rng), generate_table(rng)
    error = get_error(build_spec(*tables, model=lambda x: np.zeros((len(x), *shape))))
    assert error.code == "model-output-shape"
    assert "4, 5)" in error.message
    assert ", ".join(map(str, shape)) in error.message


def test_masked_array_input_is_passed_to_python_model(rng):
    def generate_masked_inputs():
        u, x = rng.normal(size=(400, *SHAPE)), rng.uniform(size=400)
        u[:, 0, :2] = np.nan
        return {"u": u, "x": x, "y": u + x[:, None, None] + rng.normal(scale=0.1, size=u.shape)}

    def predict(inputs):
        return inputs["u"] + inputs["x"][:, None, None]

    test, calibration = generate_masked_inputs(), generate_masked_inputs()
    model = {"python": predict, "takes": "dict"}
    spec = build_spec(calibration, test, {"cover": "whole"}, model=model, inputs=["u", "x"])
    assert_record_matches_figures(certify(spec), test | {"y_pred": predict(test)}, "whole")


def build_array_input_spec(rng, **spec_keys):
    inputs = rng.normal(size=(2, 400, *SHAPE))
    tables = [{"u": u, "y": u + rng.normal(scale=0.1, size=u.shape)} for u in inputs]
    return build_spec(*tables, model=lambda u: u, inputs=["u"], **spec_keys)


def test_record_accepts_single_array_input_in_model_format(rng):
    record = certify(build_array_input_spec(rng, guard={"box": {"u": [-3, 3]}})).record
    u = np.zeros((2, *SHAPE))
    u[1, 2, 3] = 4
    lower, _ = record.interval("y", u, inputs=u)
    assert np.isfinite(lower[0]).all()
    assert np.isnan(lower[1]).all()


@pytest.mark.parametrize(
    "calibration_keys",
    [{"where": {"u": {"min": 0}}}, {"by": {"column": "u", "edges": [0]}}, {"group": "u"}],
)
def test_array_column_cannot_filter_bin_or_group_rows(rng, calibration_keys):
    spec = build_array_input_spec(rng)
    spec["calibration"] |= calibration_keys
    assert get_error(spec).code == "table-unexpected-array"


def to_dataset(table):
    dimensions = ("state", "r", "z")
    variables = {name: (dimensions[: values.ndim], values) for name, values in table.items()}
    return xr.Dataset(variables, {"r": [0.1, 0.2, 0.3, 0.4], "z": np.arange(5.0) - 2})


def save_npz(stem, table):
    np.savez(path := stem.with_suffix(".npz"), **table)
    return path


def save_hdf5(stem, table):
    with h5py.File(path := stem.with_suffix(".h5"), "w") as file:
        file.update(table)
    return path


def save_netcdf(stem, table):
    to_dataset(table).to_netcdf(path := stem.with_suffix(".nc"))
    return path


def save_classic_netcdf(stem, table):
    to_dataset(table).to_netcdf(path := stem.with_suffix(".nc"), format="NETCDF3_64BIT")
    return path


def save_zarr(stem, table):
    to_dataset(table).to_zarr(path := stem.with_suffix(".zarr"), consolidated=False)
    return path


def save_parquet_lists(stem, table):
    columns = {name: values.tolist() for name, values in table.items()}
    pyarrow.parquet.write_table(pa.table(columns), path := stem.with_suffix(".parquet"))
    return path


def save_numbered_columns(stem, table):
    """The columns are in reverse order, and their numeric and lexicographic orders differ."""
    columns = {
        f"{name}_{r + 8}_{z}": table[name][:, r, z]
        for name in ("y", "y_pred")
        for r, z in reversed(list(np.ndindex(SHAPE)))
    }
    pd.DataFrame({"x": table["x"], **columns}).to_csv(path := stem.with_suffix(".csv"), index=False)
    return path


TABLE_WRITERS = [
    save_npz,
    save_hdf5,
    save_netcdf,
    save_classic_netcdf,
    save_zarr,
    save_parquet_lists,
    save_numbered_columns,
]


@pytest.mark.parametrize("save_table", TABLE_WRITERS)
def test_every_file_format_gives_same_band(tmp_path, rng, save_table):
    tables = {"cal": generate_masked_table(rng), "test": generate_masked_table(rng)}
    paths = [str(save_table(tmp_path / stem, table)) for stem, table in tables.items()]
    output_keys = {"cover": "whole"}
    in_memory_record = certify(build_spec(*tables.values(), output_keys)).record
    expected = compute_bounds(in_memory_record, tables["test"])
    if save_table is save_numbered_columns:
        output_keys["columns"] = "y_*_*"
    certificate = certify(build_spec(*paths, output_keys))
    assert_record_matches_figures(certificate, tables["test"], "whole")
    np.testing.assert_array_equal(compute_bounds(certificate.record, tables["test"]), expected)


def test_cell_is_described_by_file_coordinates(tmp_path, rng):
    calibration, test = generate_table(rng), generate_table(rng)
    test["y"][:, 2, 0] += 1
    paths = save_netcdf(tmp_path / "cal", calibration), save_netcdf(tmp_path / "test", test)
    assert "r = 0.3, z = -2" in get_case(certify(build_spec(*map(str, paths)))).message


@pytest.mark.parametrize("column", ["y", "y_pred"])
def test_transposed_square_array_is_an_error(tmp_path, rng, column):
    calibration, test = (to_dataset(generate_table(rng)).isel(z=slice(4)) for _ in range(2))
    test[column] = test[column].transpose("state", "z", "r")
    calibration.to_netcdf(tmp_path / "cal.nc")
    test.to_netcdf(tmp_path / "test.nc")
    error = get_error(build_spec(str(tmp_path / "cal.nc"), str(tmp_path / "test.nc")))
    assert "(r, z)" in error.message
    assert "(z, r)" in error.message


@pytest.mark.parametrize(
    ("row_dimensions", "cell_shape"), [(["state", "r", "z"], ()), (["state", "r"], (5,))]
)
def test_row_dimensions_are_flattened_and_other_columns_broadcast(
    tmp_path, rng, row_dimensions, cell_shape
):
    flat_tables, paths = [], []
    for first_group in 0, 1000:
        table = generate_table(rng) | {"run": first_group + np.arange(400)}
        paths.append(str(save_netcdf(tmp_path / f"from-{first_group}", table)))
        columns = {name: table[name].reshape(-1, *cell_shape) for name in ("y", "y_pred")}
        repeat_count = len(columns["y"]) // 400
        columns |= {name: table[name].repeat(repeat_count) for name in ("x", "run")}
        flat_tables.append(columns)
    certificate = certify(build_spec(*paths, table_keys={"rows": row_dimensions, "group": "run"}))
    expected = certify(build_spec(*flat_tables, table_keys={"group": "run"}))
    assert certificate.verdict == "certified", repr(certificate)
    assert certificate.metrics == pytest.approx(expected.metrics)


@parametrize_cover
def test_sample_draws_entire_residual_array_of_one_calibration_row(rng, cover):
    calibration, test = generate_masked_table(rng), generate_masked_table(rng)
    record = certify(build_spec(calibration, test, {"cover": cover})).record
    predictions = test["y_pred"][:3]
    draws = record.sample({"y": predictions}, 10, seed=0)["y"]
    assert draws.shape == (10, 3, *SHAPE)
    assert np.isnan(draws[..., 0, :2]).all()
    sampled_residuals = (draws - predictions).reshape(30, 1, *SHAPE)
    calibration_residuals = calibration["y"] - calibration["y_pred"]
    distances = np.nanmax(np.abs(sampled_residuals - calibration_residuals), axis=(2, 3))
    assert distances.min(axis=1).max() < 2e-3
    assert len(set(distances.argmin(axis=1))) > 20
    assert record.interval("y", predictions[0])[0].shape == SHAPE
    with raises_code("serving-shape-mismatch") as error:
        record.interval("y", predictions[0].T)
    assert error.match(r"\(5, 4\).*\(4, 5\)")


def write_npz_project(project, tables, cover, sha256=MODEL_SHA256):
    (directory := project.root / "specs").mkdir(exist_ok=True)
    for stem, table in zip(("cal", "test"), tables, strict=True):
        save_npz(directory / stem, table)
    spec = build_spec("cal.npz", "test.npz", {"cover": cover}, model={"sha256": sha256})
    project.write_spec(**spec)


@parametrize_cover
@pytest.mark.parametrize(("error_ratio", "verdict"), [(1.05, "pass"), (1.55, "fail")])
def test_regression_limits_band_width_of_retrained_model(project, rng, cover, error_ratio, verdict):
    tables = generate_table(rng), generate_table(rng)
    write_npz_project(project, tables, cover)
    approved_path = project.write_record()
    for table in tables:
        table["y_pred"] = table["y"] + error_ratio * (table["y_pred"] - table["y"])
    write_npz_project(project, tables, cover, "cd" * 32)
    cases = project.get_cases(approved=approved_path)
    assert cases["regression[y]"].verdict == verdict
    assert set(get_rejecting_cases(cases)) <= {"regression[y]"}


def test_approve_copies_sidecar_arrays_and_load_verifies_them(project, rng):
    tables = generate_table(rng, shape=(50, 50)), generate_table(rng, shape=(50, 50))
    write_npz_project(project, tables, "whole")
    assert project.run_pytest().returncode == 0
    expected = compute_bounds(project.certify().record, tables[1])
    process = project.run_cli("approve")
    assert process.returncode == 0, process.stdout
    directory = shutil.copytree(project.root / "reports/approved", project.root / "deployed")
    shutil.rmtree(project.root / "reports")
    record_path, sidecar_path = directory / "m.json", next(directory.glob("m.arrays-*.npz"))
    assert record_path.stat().st_size < 50_000
    assert sidecar_path.stat().st_size < 2_050_000
    actual = compute_bounds(load_record(record_path, MODEL_SHA256), tables[1])
    np.testing.assert_array_equal(actual, expected)

    with np.load(sidecar_path) as file:
        modified_arrays = {name: 2 * values for name, values in file.items()}
    np.savez(sidecar_path, **modified_arrays)
    with raises_code("record-sidecar-mismatch"):
        load_record(record_path, MODEL_SHA256)
    sidecar_path.unlink()
    with raises_code("file-not-found") as error:
        load_record(record_path, MODEL_SHA256)
    assert sidecar_path.name in str(error.value)


def test_darcy_example_certifies_array_to_array_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(REPOSITORY / "docs/examples/darcy.py", run_name="__main__")
    # The series solution for uniform permeability has a maximum of 0.07367.
    assert example["solve_pressure"](np.ones((16, 16))).max() == pytest.approx(0.07367, rel=0.005)
    certificate = certify("darcy.yaml")
    with h5py.File("test.h5") as file:
        inputs, pressure = np.float32(file["log_permeability"][:]), file["pressure"][:]
    (predictions,) = InferenceSession("darcy.onnx").run(None, {"log_permeability": inputs})
    lower, upper = certificate.record.interval("pressure", predictions)
    covered_mask = ((lower <= pressure) & (pressure <= upper)).all(axis=(1, 2))
    case = get_case(certificate, "coverage[test-pressure]")
    assert case.figures["covered"] == covered_mask.sum()
    assert ", x = 0." in case.message


def test_reference_profile_has_high_power_weighted_coverage():
    directory = REPOSITORY / "fixtures"
    certificate = certify(REPOSITORY / "specs/ec-profile.yaml")
    table = xr.load_dataset(directory / "ec-profile/test.nc")
    x = np.column_stack([table[name] for name in certificate.record.data["inputs"]])
    profiles, scalars = (
        InferenceSession(directory / name / "model.onnx").run(None, {"x": np.float32(x)})[0]
        for name in ("ec-profile", "ec")
    )
    lower, upper = certificate.record.interval("p_dep", np.float64(profiles), inputs=x)
    covered_mask = ((lower <= table.p_dep) & (table.p_dep <= upper)).values
    covered_count = covered_mask.all(axis=1).sum()
    assert get_case(certificate, "coverage[test-p_dep]").figures["covered"] == covered_count
    megawatts = (table.p_dep * table.volume).values / 1000
    assert np.average(covered_mask, weights=megawatts) > 0.85
    # The scalar EC model was trained on separate labels for the profile's total and centroid.
    absorbed_power = megawatts.sum(axis=1)
    centroids = megawatts @ table.rho.values / absorbed_power
    assert np.median(np.abs(absorbed_power - scalars[:, 2])) < 0.002
    assert np.median(np.abs(centroids - scalars[:, 0])) < 0.002
