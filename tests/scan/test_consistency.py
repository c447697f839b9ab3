"""Tables with inconsistent units or coordinates are errors."""

import re

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from pytest_conformal import certify
from scan.assertions import assert_error
from support import MODEL_SHA256, generate_stored_columns, raises_code

CONSERVATIVE = {"coverage": "conservative"}


def write_table_with_unit(project, name, columns, unit):
    """Write y and y_pred, with the unit of y stored as the file format does."""
    path, frame = project.root / "specs" / name, pd.DataFrame(columns)[["y", "y_pred"]]
    path.parent.mkdir(exist_ok=True)
    if name.endswith(".nc"):
        arrays = xr.Dataset.from_dataframe(frame)
        arrays["y"].attrs = {"units": unit} if unit else {}
        arrays.to_netcdf(path)
    elif name.endswith(".txt"):
        unit_row = f"[{unit}],-\n" * bool(unit)
        path.write_text("y,y_pred\n" + unit_row + frame.to_csv(index=False, header=False))
    else:
        frame = frame.rename(columns={"y": f"y ({unit})"} if unit else {})
        frame.to_parquet(path) if name.endswith(".parquet") else frame.to_csv(path, index=False)
    return name


@pytest.mark.parametrize("suffix", ["csv", "txt", "parquet", "nc"])
@pytest.mark.parametrize(("calibration_unit", "test_unit"), [("eV", "keV"), ("mW", "MW")])
def test_split_in_different_unit_is_an_error(project, rng, suffix, calibration_unit, test_unit):
    write_table_with_unit(project, "cal.csv", generate_stored_columns(rng, 300), calibration_unit)
    rescaled = {name: values / 1e3 for name, values in generate_stored_columns(rng, 300).items()}
    test = write_table_with_unit(project, f"test.{suffix}", rescaled, test_unit)
    project.write_spec(splits={"test": {"data": test} | CONSERVATIVE})
    assert_error(
        project,
        "table-unit-mismatch",
        f"{test} .*y .*'{test_unit}'.* cal.csv .*'{calibration_unit}'",
    )


def test_files_of_one_table_in_different_units_are_an_error(project, rng):
    project.write_valid_tables()
    files = [
        write_table_with_unit(project, f"{unit}.csv", generate_stored_columns(rng, 300), unit)
        for unit in ("J", "kJ")
    ]
    project.write_spec(calibration={"data": files})
    assert_error(project, "table-unit-mismatch", "kJ.csv .*y .*'kJ'.* J.csv .*'J'")


@pytest.mark.parametrize("suffix", ["csv", "txt", "parquet", "nc"])
@pytest.mark.parametrize("unit", ["W m^-2", "W m**-2", "Wm⁻²", "W M-2", "", "-"])
def test_equivalent_or_missing_unit_is_accepted(project, rng, suffix, unit):
    write_table_with_unit(project, "cal.csv", generate_stored_columns(rng, 300), "W m^-2")
    test = write_table_with_unit(project, f"test.{suffix}", generate_stored_columns(rng, 300), unit)
    project.write_spec(splits={"test": {"data": test} | CONSERVATIVE})
    assert project.certify().verdict == "certified"


@pytest.mark.parametrize(
    ("spec_unit", "file_unit", "is_mismatch"),
    [
        ("keV", "eV", True),
        ("kW m^-3", "MW m-3", True),
        ("µm", "m", True),
        ("keV", "KEV", False),
        ("µm", "um", False),
        ("gyro-Bohm", "GB", False),
        ("kW/m^3", "kW m-3", False),
    ],
)
def test_spec_unit_with_different_prefix_is_an_error(
    project, rng, spec_unit, file_unit, is_mismatch
):
    for name in ("cal.csv", "test.csv"):
        write_table_with_unit(project, name, generate_stored_columns(rng, 300), file_unit)
    project.write_spec(outputs={"y": {"unit": spec_unit}})
    if is_mismatch:
        pattern = f"y .*'{re.escape(file_unit)}'.*`unit`.*'{re.escape(spec_unit)}'"
        assert_error(project, "table-unit-mismatch", pattern)
    else:
        assert project.certify().verdict == "certified"


def test_time_units_may_have_different_epochs(project, rng):
    """Both tables hold times of 2020-01-31."""
    for name, origin, day in (("cal.nc", "2020-01-01", 30), ("test.nc", "2020-01-31", 0)):
        columns = {
            key: ("row", values) for key, values in generate_stored_columns(rng, 300).items()
        }
        columns["x"] = ("row", day + columns["x"][1], {"units": f"days since {origin}"})
        (project.root / "specs").mkdir(exist_ok=True)
        xr.Dataset(columns).to_netcdf(project.root / "specs" / name)
    splits = {"test": {"data": "test.nc"} | CONSERVATIVE}
    project.write_spec(inputs=["x"], calibration={"data": "cal.nc"}, splits=splits)
    assert project.certify().verdict == "certified"


def write_profiles(project, rng, name, latitudes):
    predicted = rng.normal(scale=20, size=(300, len(latitudes)))
    arrays = {"y": predicted + rng.normal(size=predicted.shape), "y_pred": predicted}
    variables = {key: (("row", "lat"), values) for key, values in arrays.items()}
    (project.root / "specs").mkdir(exist_ok=True)
    xr.Dataset(variables, {"lat": latitudes}).to_netcdf(project.root / "specs" / name)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_flipped_or_rescaled_coordinates_are_an_error(project, rng, dtype):
    latitudes = np.linspace(-80.1, 80.1, 8)
    write_profiles(project, rng, "cal.nc", latitudes)
    write_profiles(project, rng, "test.nc", latitudes[::-1].astype(dtype))
    project.write_spec(
        calibration={"data": "cal.nc"}, splits={"test": {"data": "test.nc"} | CONSERVATIVE}
    )
    assert_error(project, "table-grid-mismatch", r"test\.nc: y .*\blat\b.* 80\.1.* -80\.1")
    write_profiles(project, rng, "test.nc", (0.6 * latitudes).astype(dtype))
    assert_error(project, "table-grid-mismatch", r"y .*\blat\b")
    for equivalent in (latitudes.astype(dtype), latitudes.round()):
        write_profiles(project, rng, "test.nc", equivalent)
        assert project.certify().verdict == "certified"


STEPS = np.arange(1, 5)
HOUR = np.timedelta64(3_600, "s")
DATES = np.datetime64("2024-01-01T00:00:00") + 6 * HOUR * STEPS


@pytest.mark.parametrize(
    ("expected", "actual", "is_match"),
    [
        (6 * HOUR * STEPS, 24 * HOUR * STEPS, False),
        (6 * HOUR * STEPS, 6 * HOUR * (STEPS + 4), False),
        (6 * HOUR * STEPS, (6 * HOUR * STEPS).astype("m8[ns]"), True),
        (("axis", 6 * STEPS, {"units": "hours"}), 6 * HOUR * STEPS, True),
        (("axis", 6 * STEPS, {"units": "hours"}), ("axis", 6 * STEPS, {"units": "days"}), False),
        (90.0 * STEPS, 90.0 * STEPS - 180, False),
        (90.0 * STEPS, 90.0 * STEPS + 45, False),
        (DATES, DATES + 1_000 * HOUR, True),
        (DATES, DATES + HOUR * STEPS, False),
        (DATES, ("axis", 6 * STEPS, {"units": "hours since 2030-01-01"}), True),
    ],
)
def test_gate_and_serving_require_equal_coordinates(project, rng, expected, actual, is_match):
    def generate_dataset(coordinates):
        predicted = rng.normal(scale=20, size=(300, 4))
        arrays = {"y": predicted + rng.normal(size=predicted.shape), "y_pred": predicted}
        variables = {key: (("row", "axis"), values) for key, values in arrays.items()}
        return xr.Dataset(variables, {"axis": coordinates})

    spec_path = project.write_spec(
        calibration={"data": "cal.nc"}, splits={"test": {"data": "test.nc"} | CONSERVATIVE}
    )
    for name in ("cal.nc", "test.nc"):
        generate_dataset(expected).to_netcdf(spec_path.with_name(name))
    record, dataset = project.certify().record, generate_dataset(actual)
    dataset.to_netcdf(spec_path.with_name("test.nc"))
    if is_match:
        assert project.certify().verdict == "certified"
        assert np.isfinite(record.interval("y", dataset["y_pred"])).all()
    else:
        assert project.get_error().code == "table-grid-mismatch"
        with raises_code("serving-grid-mismatch"):
            record.interval("y", dataset["y_pred"])


def test_serving_rejects_flipped_or_transposed_array(rng):
    def generate_fields():
        predicted = rng.normal(scale=20, size=(200, 4, 4))
        arrays = {"y": predicted + rng.normal(size=predicted.shape), "y_pred": predicted}
        variables = {key: (("row", "r", "z"), values) for key, values in arrays.items()}
        return xr.Dataset(variables, {"r": [1.0, 2, 4, 8]})

    tables = {
        "calibration": {"data": generate_fields()},
        "splits": {"t": {"data": generate_fields()} | CONSERVATIVE},
    }
    record = certify({"model": {"sha256": MODEL_SHA256}, "outputs": ["y"]} | tables).record
    predicted = generate_fields()["y_pred"]
    for equivalent in (predicted, predicted[0], predicted.drop_vars("r")):
        np.testing.assert_array_equal(
            record.interval("y", equivalent), record.interval("y", equivalent.values)
        )
    with raises_code("serving-grid-mismatch") as error:
        record.interval("y", predicted[:, ::-1])
    error.match(r"y .*\br\b")
    with raises_code("serving-grid-mismatch") as error:
        record.intervals({"y": predicted.transpose("row", "z", "r")})
    error.match(r"y .*\(z, r\)")


def test_missing_value_outside_mask_reports_its_coordinate(project, rng):
    write_profiles(project, rng, "cal.nc", [10.0, 20, 30])
    dataset = xr.load_dataset(project.root / "specs" / "cal.nc")
    dataset["y"][:, 1] = np.nan
    dataset.to_netcdf(project.root / "specs" / "test.nc")
    project.write_spec(
        calibration={"data": "cal.nc"}, splits={"test": {"data": "test.nc"} | CONSERVATIVE}
    )
    assert_error(project, "table-missing-value", "lat = 20")
