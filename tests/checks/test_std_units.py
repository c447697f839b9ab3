"""Detection of a std in physical units for an output that has a transform."""

import numpy as np
import pytest

from support import get_rejecting_cases


def write_project(project, transform, compute_std, seed=0):
    """Labels over several decades, with errors of std `true_std` in transformed units."""
    rng = np.random.default_rng(seed)
    for name in ("cal.csv", "test.csv"):
        log_prediction, true_std = rng.uniform(1, 8, 400), rng.uniform(0.05, 0.3, 400)
        values = np.exp([log_prediction, log_prediction + true_std * rng.normal(size=400)])
        if transform == "signed-log":
            values = (values - 1) * rng.choice([-1, 1], 400)
        std = compute_std(true_std, np.exp(log_prediction), rng)
        project.write_table(name, {"y_pred": values[0], "y": values[1], "y_std": std})
    project.write_spec(outputs={"y": {"transform": transform, "score": "normalized"}})


@pytest.mark.parametrize("transform", ["log", "signed-log"])
def test_std_in_physical_units_is_detected(project, transform):
    write_project(project, transform, lambda true_std, magnitude, rng: true_std * magnitude)
    width = project.get_cases()["width[y]"]
    assert (width.verdict, width.code) == ("fail", "width-std-wrong-units")


@pytest.mark.parametrize(
    "compute_std",
    [
        lambda true_std, magnitude, rng: true_std,
        lambda true_std, magnitude, rng: 100 * true_std,
        lambda true_std, magnitude, rng: true_std * rng.lognormal(size=400),
        lambda true_std, magnitude, rng: true_std * np.log(magnitude),
    ],
    ids=["correct", "too large", "noisy", "growing"],
)
def test_inaccurate_std_in_transformed_units_passes(project, compute_std):
    write_project(project, "log", compute_std)
    assert "width[y]" not in get_rejecting_cases(project.get_cases())
