"""The report's examples are real rows, with the intervals that the record serves for them."""

import re

import numpy as np
import pytest
import xarray

from report.parsing import build_page, get_text
from report.scenarios import build_array_scenario, run_pipeline


@pytest.mark.parametrize("transform", ["identity", "log", "signed-log"])
@pytest.mark.parametrize("noise", [0.3, 1e-6])
def test_displayed_interval_equals_served_interval(project, rng, transform, noise):
    for name in ("cal.csv", "test.csv"):
        predictions = np.exp(rng.normal(3, 2, 800))
        errors = noise * rng.normal(size=800)
        labels = predictions + errors if transform == "identity" else predictions * np.exp(errors)
        project.write_table(name, {"y": labels, "y_pred": predictions})
    project.write_spec(outputs={"y": {"transform": transform, "unit": "MW"}})
    certificate = run_pipeline(project)
    match = re.search(r"(\S+) → (\S+) to (\S+) MW", get_text(build_page(certificate)))
    value, lower, upper = (float(text.replace(",", "")) for text in match.groups())
    nearest_prediction = predictions[np.abs(predictions - value).argmin()]
    served_bounds = np.ravel(certificate.record.interval("y", [nearest_prediction]))
    assert [lower, upper] == pytest.approx(served_bounds, abs=0.03 * (upper - lower))
    assert lower < value < upper


def test_normalized_example_uses_the_std_of_its_row(project, rng):
    for name in ("cal.csv", "test.csv"):
        x, predictions = rng.uniform(size=(2, 800)) * [[1], [100]]
        std = np.exp(rng.normal(size=800))
        labels = predictions + std * rng.normal(size=800)
        project.write_table(name, {"x": x, "y": labels, "y_pred": predictions, "y_std": std})
    project.write_spec(inputs=["x"], outputs={"y": {"score": "normalized"}})
    certificate = run_pipeline(project)
    threshold, rows = certificate.record_data.outputs["y"].threshold, certificate.examples["y"]
    assert [row.prediction for row in rows] == pytest.approx([10, 50, 90], abs=5)
    for row in rows:
        (index,) = np.flatnonzero(predictions == row.prediction)
        expected_bounds = row.prediction + np.array([-1, 1]) * threshold * std[index]
        assert [row.lower, row.upper] == pytest.approx(expected_bounds)
        assert row.label == labels[index]
        assert f"x={x[index]:.4g}" in get_text(build_page(certificate))


def test_array_example_uses_the_threshold_of_its_peak_cell(project):
    certificate = build_array_scenario(project, {"radius": np.linspace(2, 4, 50)})
    predictions = xarray.load_dataset(project.root / "specs/test.nc")["T_pred"].values
    (thresholds,) = certificate.record_data.outputs["T"].cell_thresholds
    for row in certificate.examples["T"]:
        ((row_index, cell_index),) = np.argwhere(predictions == row.prediction)
        assert cell_index == predictions[row_index].argmax()
        assert row.upper - row.prediction == pytest.approx(thresholds[cell_index])
