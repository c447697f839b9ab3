"""The std of a group's summed error under each `held` mode, divided by the true std.

PYTHONPATH=tests python -m benchmarks.draws
"""

from typing import NamedTuple

import numpy as np
import onnxruntime
import pandas as pd

from benchmarks.peers import apply_signed_log
from pytest_conformal import certify
from support import MODEL_SHA256, REPOSITORY, generate_stored_columns

HOLD_MODES = (False, True, "run")
DRAW_COUNT = 4_000
RADII = np.linspace(0, 1, 25)


def simulate_std_ratios(group_count, group_size, correlation, rng):
    """Return the ratio for each mode, on equicorrelated normal errors."""

    def generate_table(first_group):
        columns = generate_stored_columns(
            rng,
            group_count * group_size,
            group_count=group_count,
            correlation=correlation,
            first_group=first_group,
        )
        return {"data": columns, "group": "run"}

    test = generate_table(group_count) | {"coverage": "measured", "demonstrate": 0.5}
    spec = {
        "model": {"sha256": MODEL_SHA256},
        "outputs": ["y"],
        "calibration": generate_table(0),
        "splits": {"test": test},
    }
    record = certify(spec).record
    true_std = np.sqrt(group_size**2 * correlation + group_size * (1 - correlation))
    ratios = {}
    for mode in HOLD_MODES:
        samples = record.sample({"y": np.zeros(group_size)}, DRAW_COUNT, held=mode, seed=0)
        ratios[mode] = samples["y"].sum(axis=1).std() / true_std
    return ratios


class RadialResult(NamedTuple):
    max_mean_error: float  # over radii, in units of the true std
    std_ratios: np.ndarray  # at each radius
    weighted_sum_std_ratio: float


def simulate_radial_draws(matching, group_count, time_count, rng):
    """Compare draws with normal errors whose mean, std and correlation depend on the radius.

    With `matching` "coordinates" the table's rows are shuffled, and with "order" they are not.
    """
    mean, std, weights = 2 * RADII**2 - 0.5, 0.3 + RADII, RADII**2
    covariance = np.outer(std, std) * np.exp(-np.abs(RADII - RADII[:, None]) / 0.3)

    def generate_table(first_group):
        run, time, radius_index = np.indices((group_count, time_count, len(RADII)))
        shared, separate = (
            rng.multivariate_normal(0 * mean, covariance / 2, (group_count, count))
            for count in (1, time_count)
        )
        predictions = rng.normal(scale=100, size=run.shape)
        columns = {"run": first_group + run, "radius": RADII[radius_index], "y_pred": predictions}
        columns["time"] = time
        columns["y"] = predictions + mean + shared + separate
        order = rng.permutation(run.size) if matching == "coordinates" else slice(None)
        data = {name: values.ravel()[order] for name, values in columns.items()}
        return {"data": data, "group": "run"}

    coordinates = {"radius": RADII} if matching == "coordinates" else {}
    spec = {
        "model": {"sha256": MODEL_SHA256},
        "outputs": ["y"],
        "calibration": generate_table(0)
        | ({"coordinates": ["radius", "time"]} if coordinates else {}),
        "splits": {"test": generate_table(group_count) | {"coverage": "conservative"}},
    }
    errors = certify(spec).record.sample(
        {"y": 0 * RADII}, DRAW_COUNT, held="run", coordinates=coordinates, seed=0
    )["y"]
    return RadialResult(
        np.max(np.abs(errors.mean(axis=0) - mean) / std),
        errors.std(axis=0) / std,
        (errors @ weights).std() / np.sqrt(weights @ covariance @ weights),
    )


def compute_held_out_std_ratios(machine):
    """Return each mode's ratio for every flux, in signed-log units, on 20 held-out trajectories."""
    record = certify(REPOSITORY / f"specs/transport-{machine}-trajectories.yaml").record
    directory = REPOSITORY / f"fixtures/transport-{machine}"
    table = pd.read_csv(directory / "v3-trajectories.csv").query("run >= 20")
    feeds = {"x": table[record.data["inputs"]].to_numpy(np.float32)}
    outputs = onnxruntime.InferenceSession(directory / "model.onnx").run(record.outputs, feeds)
    group_size = len(table) // 20
    ratios = {mode: [] for mode in HOLD_MODES}
    for name, predictions in zip(record.outputs, outputs, strict=True):
        errors = apply_signed_log(table[name]) - apply_signed_log(predictions)
        true_std = errors.groupby(table["run"]).sum().std()
        for mode in HOLD_MODES:
            samples = record.sample({name: np.ones(group_size)}, DRAW_COUNT, held=mode, seed=0)
            ratios[mode].append(apply_signed_log(samples[name]).sum(axis=1).std() / true_std)
    return ratios


def print_row(name, results):
    """Print each mode's median and range over `results`, which map modes to ratios."""
    cells = []
    for mode in HOLD_MODES:
        ratios = np.ravel([result[mode] for result in results])
        cells.append(f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})")
    print(f"| {name} | {' | '.join(cells)} |")


def main():
    print('| Runs | `held=False` | `held=True` | `held="run"` |\n|---|--:|--:|--:|')
    rng = np.random.default_rng(0)
    for group_count, group_size, correlation in ((100, 24, 0.1), (100, 24, 0.6), (200, 500, 0.3)):
        results = [
            simulate_std_ratios(group_count, group_size, correlation, rng) for _ in range(20)
        ]
        print_row(f"{group_count} of {group_size} rows, r {correlation}: 20 calibrations", results)
    results = [compute_held_out_std_ratios(machine) for machine in ("iter", "mast-u")]
    print_row("held-out trajectories: six fluxes", results)
    for matching, time_count in (
        ("coordinates", 3),
        ("coordinates", 20),
        ("order", 1),
        ("order", 20),
    ):
        result = simulate_radial_draws(matching, 200, time_count, rng)
        print(
            f"200 runs of {time_count} profiles, by {matching}: means within "
            f"{result.max_mean_error:.2f} std, std ratios {result.std_ratios.min():.2f} to "
            f"{result.std_ratios.max():.2f}, weighted sum {result.weighted_sum_std_ratio:.2f}"
        )


if __name__ == "__main__":
    main()
