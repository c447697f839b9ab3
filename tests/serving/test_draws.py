import numpy as np
import pytest

from benchmarks.draws import simulate_radial_draws, simulate_std_ratios
from pytest_conformal import certify
from pytest_conformal.conformal.error_sample import ErrorSample
from support import MODEL_SHA256, generate_stored_columns, raises_code


def certify_generated_tables(generate_table, outputs, **calibration):
    splits = {"test": {"data": generate_table(), "coverage": "conservative"}}
    keys = {"model": {"sha256": MODEL_SHA256}, "outputs": outputs, "splits": splits}
    return certify(keys | {"calibration": {"data": generate_table(), **calibration}}).record


@pytest.mark.parametrize("binning", ["column", "prediction"])
def test_sample_draws_correlated_errors_from_the_bin_of_the_row(rng, binning):
    def generate_table(row_count=20_000):
        rare_mask = rng.uniform(size=row_count) < 0.02
        predictions = np.where(rare_mask, 50.0, rng.uniform(100, 5_000, row_count))
        noise = rng.normal(size=row_count)
        heavy_tailed = 30 * rng.standard_t(3, row_count) * (noise > 0) + noise
        errors = np.where(rare_mask, 20 + 2 * noise, heavy_tailed)
        return {
            "mode": rare_mask * 1,
            "y": predictions + errors,
            "y_pred": predictions,
            "z": predictions - errors,
            "z_pred": predictions,
        }

    output = {"by": {"prediction": [60]}} if binning == "prediction" else {}
    calibration = {"by": "mode"} if binning == "column" else {}
    record = certify_generated_tables(generate_table, {"y": output, "z": output}, **calibration)
    samples = record.sample({"y": 50.0, "z": 50.0}, 5_000, seed=0, inputs={"mode": 1})
    assert (samples["y"].mean(), samples["y"].std()) == pytest.approx((70, 2), abs=0.4)
    assert np.corrcoef(samples["y"], samples["z"])[0, 1] < -0.95


@pytest.mark.parametrize(
    ("group_count", "group_size", "correlation"), [(150, 24, 0.1), (100, 300, 0.0), (600, 30, 0.5)]
)
def test_held_run_reproduces_the_std_of_a_group_sum(group_count, group_size, correlation):
    ratios = simulate_std_ratios(group_count, group_size, correlation, np.random.default_rng(0))
    assert ratios["run"] == pytest.approx(1, abs=0.2)
    assert ratios[True] > 1.25


def test_perturb_reproduces_sample(rng):
    record = certify_generated_tables(lambda: generate_stored_columns(rng, 400), ["y"])
    predictions = {"y": np.arange(5.0)}
    perturbed = [record.perturb(predictions, draw)["y"] for draw in record.draws(3, 5, seed=1)]
    np.testing.assert_array_equal(perturbed, record.sample(predictions, 3, seed=1)["y"])
    assert np.ptp(record.perturb(predictions, 10**6)["y"] - predictions["y"]) < 1e-12
    with raises_code("serving-missing-groups"):
        record.sample(predictions, 3, held="run")
    with raises_code("serving-invalid-held"):
        record.sample(predictions, 3, held="group")
    with raises_code("serving-invalid-draw"):
        record.perturb(predictions, 0.5)


@pytest.mark.parametrize(
    ("matching", "group_count", "time_count"),
    [("coordinates", 600, 2), ("coordinates", 200, 10), ("order", 200, 1), ("order", 200, 10)],
)
def test_held_run_reproduces_radial_structure(rng, matching, group_count, time_count):
    result = simulate_radial_draws(matching, group_count, time_count, rng)
    assert result.max_mean_error < 0.3
    assert result.std_ratios == pytest.approx(1, abs=0.2)
    assert result.weighted_sum_std_ratio == pytest.approx(1, abs=0.2)


def generate_grid_table(rng, first_run):
    """The error encodes the row: 100 * (run % 4) + 10 * time index + radius index."""
    run, time, radius = (axis.ravel() for axis in np.indices((40, 3, 4)))
    predictions = rng.normal(scale=1e5, size=run.size)
    return {
        "run": first_run + run,
        "time": 1e6 * time,
        "radius": radius / 4,
        "y_pred": predictions,
        "y": predictions + 100 * (run % 4) + 10 * time + radius,
    }


def certify_grid(rng, table=None, **calibration):
    test = {"data": generate_grid_table(rng, 40), "group": "run", "coverage": "conservative"}
    spec = {
        "model": {"sha256": MODEL_SHA256},
        "outputs": ["y"],
        "calibration": {"data": table or generate_grid_table(rng, 0), "group": "run"} | calibration,
        "splits": {"test": test | {"demonstrate": 0.5}},
    }
    return certify(spec)


def sample_row_codes(record, shape, **arguments):
    samples = record.sample({"y": np.zeros(shape)}, 200, held="run", seed=0, **arguments)
    return np.rint(samples["y"]).astype(int)


def test_each_state_gets_the_error_at_the_nearest_coordinates(rng):
    record = certify_grid(rng, coordinates=["radius", "time"]).record
    coordinates = {"radius": [0.7, -5, 0.3], "time": [[1.9e6], [0.4e6]]}
    codes = sample_row_codes(record, (2, 3), coordinates=coordinates)
    assert (codes % 100 == [[23, 20, 21], [3, 0, 1]]).all()
    assert not np.ptp(codes // 100, axis=(1, 2)).any()
    assert set(np.unique(codes // 100)) == {0, 1, 2, 3}


@pytest.mark.parametrize("names", [["radius"], ["radius", "time"], []])
def test_unmatched_dimension_is_constant_within_a_draw(rng, names):
    record = certify_grid(rng, **({"coordinates": names} if names else {})).record
    coordinates = {"radius": np.arange(4) / 4} if names else None
    codes = sample_row_codes(record, 4, coordinates=coordinates)
    assert (codes % 10 == np.arange(4)).all()
    assert not np.ptp(codes // 10, axis=1).any()
    assert set(codes[:, 0] // 10 % 10) == {0, 1, 2}


def test_coordinate_can_also_be_the_bin_column(rng):
    record = certify_grid(rng, coordinates="radius", by="radius").record
    radii = {"radius": np.arange(4) / 4}
    assert (sample_row_codes(record, 4, coordinates=radii, inputs=radii) % 10 == range(4)).all()


def test_record_without_table_order_cycles_through_one_run():
    sample = ErrorSample({"y": np.zeros((5, 1))}, group_ids=np.array([0, 1, 0, 1, 0]))
    indices = sample.sample_row_indices(100, 3, "run", np.random.default_rng(0), {})
    expected = {(0, 2, 4), (2, 4, 0), (4, 0, 2), (1, 3, 1), (3, 1, 3)}
    assert set(map(tuple, indices.tolist())) == expected


def test_subsampled_runs_require_coordinates(rng, monkeypatch):
    monkeypatch.setattr("pytest_conformal.scan.calibration._MAX_SAMPLE_SIZE", 400)
    with raises_code("serving-missing-coordinates"):
        certify_grid(rng).record.draws(3, 4, held="run")
    record = certify_grid(rng, coordinates="radius").record
    codes = sample_row_codes(record, 4, coordinates={"radius": np.arange(4) / 4})
    assert np.mean(codes % 10 == range(4)) > 0.9


def test_invalid_coordinates_argument_is_refused(rng):
    record = certify_grid(rng, coordinates="radius").record
    for held, coordinates, code in [
        ("run", None, "serving-missing-coordinates"),
        ("run", {"time": 0}, "serving-unknown-coordinate"),
        ("run", [0, 1], "serving-invalid-coordinates"),
        ("run", {"radius": [0, np.nan]}, "serving-invalid-coordinates"),
        ("run", {"radius": [0, 1, 2]}, "serving-shape-mismatch"),
        (True, {"radius": [0, 1]}, "serving-invalid-coordinates"),
    ]:
        with raises_code(code):
            record.draws(3, 2, held=held, coordinates=coordinates)


def test_coordinates_require_a_group_and_finite_values(rng):
    with raises_code("spec-missing-dependency"):
        certify_grid(rng, coordinates="radius", group="none")
    table = generate_grid_table(rng, 0)
    table["radius"][7] = np.nan
    cases = certify_grid(rng, table, coordinates="radius").cases
    assert "table-missing-value" in {case.code for case in cases}
