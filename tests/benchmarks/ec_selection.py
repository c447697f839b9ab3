"""Cross-validate methods for `ec`'s absorbed_fraction by run, without reading its test table.

Run from the repository's root: python -m tests.benchmarks.ec_selection
"""

from pathlib import Path

import numpy as np
import pandas as pd
from fixtures.ec.columns import INPUTS
from fixtures.ec.guard import accepts
from onnxruntime import InferenceSession

from pytest_conformal import certify
from pytest_conformal.serving.predictor_builder import build_predictor

DIRECTORY = Path(__file__).parents[2] / "fixtures/ec"
FOLD_COUNT = 4
EDGES = [[0.7], [0.9], [0.7, 0.9], [0.9, 0.99], [0.7, 0.9, 0.99]]
METHODS = [{}, {"score": "learned"}, *({"by": {"prediction": edges}} for edges in EDGES)]


def load_table(name):
    table = pd.read_csv(DIRECTORY / f"{name}.csv")
    x = table[list(INPUTS)].to_numpy()
    (outputs,) = InferenceSession(DIRECTORY / "model.onnx").run(None, {"x": np.float32(x)})
    table = table.assign(y=table["absorbed_fraction"], y_pred=np.float64(outputs[:, 2]))
    return table[accepts(x)]


def compute_covered_mask(table, keys, seed):
    """Each run is tested in the fold that does not calibrate on it."""
    runs = np.random.default_rng(seed).permutation(table["run"].unique())
    covered_mask = np.zeros(len(table), dtype=bool)
    for fold in range(FOLD_COUNT):
        fold_mask = table["run"].isin(runs[fold::FOLD_COUNT]).to_numpy()
        test = table[fold_mask]
        spec = {
            "model": {"sha256": "a" * 64},
            "inputs": INPUTS,
            "outputs": {"y": {"bounds": [0, 1], **keys}},
            "calibration": {"data": table[~fold_mask], "group": "run"},
            "splits": {
                "fold": {"data": test, "group": "run", "coverage": [0.01, 1], "slices": "none"}
            },
        }
        # Only the calibration matters here, so this ignores the verdict and the tested range.
        interval = build_predictor(certify(spec).record_data, None).outputs["y"]
        components = {"prediction": test[["y_pred"]].to_numpy()}
        inputs = {name: test[name].to_numpy() for name in INPUTS}
        prediction = interval.method.build_prediction(components, None, inputs)
        lower, upper = interval.compute_bounds(prediction)
        covered_mask[fold_mask] = (lower[:, 0] <= test["y"]) & (test["y"] <= upper[:, 0])
    return covered_mask


if __name__ == "__main__":
    for name, repeat_count in {"calibration": 3, "train": 1}.items():
        table = load_table(name)
        deciles = pd.qcut(table["y_pred"], 10, labels=False).to_numpy()
        for keys in METHODS:
            masks = [compute_covered_mask(table, keys, seed) for seed in range(repeat_count)]
            coverages = pd.Series(np.mean(masks, axis=0)).groupby(deciles).mean()
            print(f"{name}, {keys}: the worst decile has {coverages.min():.3f}", flush=True)
