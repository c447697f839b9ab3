"""Baselines for the speed benchmark: a script on each peer library, and reading plus inference.

Run: python peers.py LIBRARY CALIBRATION TEST [MODEL.onnx]
Prints each output's covered count as JSON. LIBRARY `floor` only reads the tables and predicts.
"""

import json
import sys

import numpy as np

OUTPUTS = [f"y{index}" for index in range(6)]
INPUTS = [f"x{index}" for index in range(8)]


class IdentityEstimator:
    """A fitted estimator whose only feature is its prediction."""

    fitted_ = True

    def fit(self, *_):
        return self

    def predict(self, features):
        return features[:, 0]


def apply_signed_log(values):
    return np.sign(values) * np.log1p(np.abs(values))


def load_table(path, model_path):
    """Read the table, and add the predictions of the model if there is one."""
    import pandas as pd

    table = pd.read_csv(path, engine="pyarrow") if path.endswith(".csv") else pd.read_parquet(path)
    if model_path:
        import onnxruntime

        session = onnxruntime.InferenceSession(model_path)
        inputs = table[INPUTS].to_numpy(np.float32)
        batches = np.array_split(inputs, 1 + len(inputs) // 8_192)
        predictions = np.vstack([session.run(None, {"x": batch})[0] for batch in batches])
        table[[f"{name}_pred" for name in OUTPUTS]] = predictions.astype(float)
    return table


def extract_output(table, name):
    """Return the labels and the predictions, in signed-log units."""
    return [apply_signed_log(table[column].to_numpy()) for column in (name, f"{name}_pred")]


def compute_crepes_bounds(labels, predictions, test_predictions):
    from crepes import ConformalRegressor

    regressor = ConformalRegressor().fit(labels - predictions)
    return regressor.predict_int(test_predictions, confidence=0.9).T


def compute_mapie_bounds(labels, predictions, test_predictions):
    from mapie.regression import SplitConformalRegressor

    regressor = SplitConformalRegressor(IdentityEstimator(), confidence_level=0.9, prefit=True)
    regressor.conformalize(predictions[:, None], labels)
    return regressor.predict_interval(test_predictions[:, None])[1][:, :, 0].T


def compute_puncc_bounds(labels, predictions, test_predictions):
    from deel.puncc.api.prediction import BasePredictor
    from deel.puncc.regression import SplitCP

    regressor = SplitCP(BasePredictor(IdentityEstimator(), is_trained=True), train=False)
    regressor.fit(X_calib=predictions[:, None], y_calib=labels)
    return regressor.predict(test_predictions[:, None], alpha=0.1)[1:]


BOUND_FUNCTIONS = {
    "crepes": compute_crepes_bounds,
    "mapie": compute_mapie_bounds,
    "puncc": compute_puncc_bounds,
}


def read_and_predict(paths, model_path):
    """The lower bound on any gate's time: the fastest available reader, and no calibration."""
    import onnxruntime
    import pyarrow.csv

    session = onnxruntime.InferenceSession(model_path)
    for path in paths:
        for batch in pyarrow.csv.read_csv(path).to_batches():
            inputs = np.column_stack([batch[name] for name in INPUTS]).astype(np.float32)
            session.run(None, {"x": inputs})


def count_covered_cells(library, *paths):
    """puncc calibrates all cells at once, and MAPIE one cell at a time."""
    import h5py

    files = [h5py.File(path) for path in paths]
    labels, predictions, test_labels, test_predictions = (
        file[name][:].reshape(len(file[name]), -1) for file in files for name in ("u", "u_pred")
    )
    if library == "puncc":
        lower, upper = compute_puncc_bounds(labels, predictions, test_predictions)
    else:
        # MAPIE's consistency check fails in single precision.
        cells = zip(labels.T, predictions.T, test_predictions.T, strict=True)
        bounds = [compute_mapie_bounds(*(array.astype(float) for array in cell)) for cell in cells]
        lower, upper = np.array(bounds).transpose(1, 2, 0)
    return {"u": int(((lower <= test_labels) & (test_labels <= upper)).sum())}


def count_covered_rows(library, calibration_path, test_path, model_path):
    calibration, test = load_table(calibration_path, model_path), load_table(test_path, model_path)
    covered_counts = {}
    for name in OUTPUTS:
        labels, predictions = extract_output(test, name)
        lower, upper = BOUND_FUNCTIONS[library](*extract_output(calibration, name), predictions)
        covered_counts[name] = int(((lower <= labels) & (labels <= upper)).sum())
    return covered_counts


def main(library, calibration_path, test_path, model_path=None):
    if library == "floor":
        read_and_predict([calibration_path, test_path], model_path)
    elif test_path.endswith(".h5"):
        print(json.dumps(count_covered_cells(library, calibration_path, test_path)))
    else:
        print(json.dumps(count_covered_rows(library, calibration_path, test_path, model_path)))


if __name__ == "__main__":
    main(*sys.argv[1:])
