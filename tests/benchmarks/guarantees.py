"""The true coverage of each guarantee, from complete specs on normal errors, where it is exact.

Run: python tests/benchmarks/guarantees.py [TRIALS]
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

sys.path.insert(0, str(Path(__file__).parents[1]))

from pytest_conformal.resources import FileManifest
from pytest_conformal.scan.calibration import calibrate_table
from pytest_conformal.spec.loading import load_spec
from pytest_conformal.surrogate import Surrogate
from support import Project, generate_stored_columns

X_GRID = (np.arange(200) + 0.5) / 200  # midpoint quadrature over the uniform input x


class Scenario(NamedTuple):
    generate_columns: Callable  # from a generator to the calibration table
    spec_keys: dict
    compute_coverage: Callable  # from {output: threshold of each bin} to the true coverage


def compute_normal_coverage(half_width):
    return np.maximum(2 * ndtr(half_width) - 1, 0)


def compute_true_std(x):
    return 0.2 + 2 * x


def compute_homoscedastic_coverage(thresholds):
    """Return the probability that all outputs are covered, for independent unit-std errors."""
    return np.prod([compute_normal_coverage(values[0]) for values in thresholds.values()])


def compute_heteroscedastic_coverage(half_widths, x=X_GRID):
    return compute_normal_coverage(half_widths / compute_true_std(x)).mean()


def generate_independent_columns(rng):
    return generate_stored_columns(rng, 190)


def generate_correlated_columns(rng):
    return generate_stored_columns(rng, 480, group_count=12, correlation=0.6)


def generate_heteroscedastic_columns(rng):
    """The errors grow with x, and the model's std and quantiles are misspecified."""
    columns = generate_stored_columns(rng, 190)
    columns["y"] = columns["y_pred"] + compute_true_std(columns["x"]) * rng.normal(size=190)
    model_std = 1 + columns["x"]
    return columns | {
        "y_std": model_std,
        "y_lower": columns["y_pred"] - model_std,
        "y_upper": columns["y_pred"] + model_std,
    }


def build_calibration_keys(**keys):
    return {"calibration": {"data": "cal.csv", **keys}}


SCENARIOS = {
    "marginal": Scenario(generate_independent_columns, {}, compute_homoscedastic_coverage),
    "probability 0.95": Scenario(
        generate_independent_columns,
        build_calibration_keys(guarantee={"probability": 0.95}),
        compute_homoscedastic_coverage,
    ),
    "pooled runs": Scenario(
        generate_correlated_columns,
        build_calibration_keys(group="run"),
        compute_homoscedastic_coverage,
    ),
    "new-run": Scenario(
        generate_correlated_columns,
        build_calibration_keys(group="run", guarantee="new-run"),
        compute_homoscedastic_coverage,
    ),
    "normalized": Scenario(
        generate_heteroscedastic_columns,
        {"outputs": {"y": {"score": "normalized"}}},
        lambda thresholds: compute_heteroscedastic_coverage(thresholds["y"][0] * (1 + X_GRID)),
    ),
    "quantile": Scenario(
        generate_heteroscedastic_columns,
        {"outputs": {"y": {"score": "quantile"}}},
        lambda thresholds: compute_heteroscedastic_coverage(thresholds["y"][0] + 1 + X_GRID),
    ),
    "by, hardest bin": Scenario(
        generate_heteroscedastic_columns,
        build_calibration_keys(by={"column": "x", "edges": [0.7]}),
        lambda thresholds: compute_heteroscedastic_coverage(
            thresholds["y"][1], X_GRID[X_GRID >= 0.7]
        ),
    ),
    "joint, three outputs": Scenario(
        lambda rng: generate_stored_columns(rng, 190, outputs="abc"),
        {"outputs": list("abc"), "joint": True},
        compute_homoscedastic_coverage,
    ),
}


def simulate_true_coverages(scenario_name, trial_count):
    """Return the true coverage of each of `trial_count` independent calibrations."""
    scenario, rng, coverages = SCENARIOS[scenario_name], np.random.default_rng(0), []
    with tempfile.TemporaryDirectory() as directory:
        project = Project(Path(directory))
        project.write_file("specs/test.csv", "never read")
        source = load_spec(project.write_spec(**scenario.spec_keys))
        for _ in range(trial_count):
            project.write_table("cal.csv", scenario.generate_columns(rng))
            surrogate = Surrogate.from_manifest(FileManifest.from_spec(source), {})
            calibration, _ = calibrate_table(surrogate, {})
            thresholds = {
                name: interval.thresholds.to_matrix()[:, 0]
                for name, interval in calibration.predictor.outputs.items()
            }
            coverages.append(scenario.compute_coverage(thresholds))
    return np.array(coverages)


def main():
    trial_count = int(sys.argv[1]) if sys.argv[1:] else 2_000
    print("| Method | Mean true coverage | Calibrations that reach 0.9 |\n|---|---|---|")
    for name in SCENARIOS:
        coverages = simulate_true_coverages(name, trial_count)
        print(f"| {name} | {coverages.mean():.3f} | {np.mean(coverages >= 0.9):.1%} |")


if __name__ == "__main__":
    main()
