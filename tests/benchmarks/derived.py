"""Compare the interval of a derived total heat flux with the sum of a `joint` box.

Run: python tests/benchmarks/derived.py
"""

from pathlib import Path

import numpy as np
import pandas as pd
from onnxruntime import InferenceSession

from pytest_conformal import certify

REPOSITORY = Path(__file__).parents[2]
FUNCTION = f"{REPOSITORY}/fixtures/transport_derived.py:compute_total_heat_flux"
FLUXES = ("Q_e", "Q_i")


def compare_intervals(machine):
    """The box has only the two fluxes of the sum, which makes it as narrow as possible."""
    directory = REPOSITORY / "fixtures" / f"transport-{machine}"
    table = pd.read_csv(directory / "v1-test.csv")
    inputs = table.iloc[:, :8]
    session = InferenceSession(directory / "model.onnx")
    tensors = session.run(FLUXES, {"x": inputs.to_numpy(np.float32)})
    predictions = dict(zip(FLUXES, np.float64(tensors).reshape(2, -1), strict=True))
    flux = {"transform": "signed-log"}
    spec = {
        "model": directory / "model.onnx",
        "inputs": list(inputs),
        "outputs": dict.fromkeys(FLUXES, flux),
        "calibration": {"data": directory / "v1-validation.csv"},
        "splits": {"test": {"data": directory / "v1-test.csv", "coverage": "exchangeable"}},
    }
    box = certify(spec | {"joint": True}).record.intervals(predictions, inputs=inputs)
    spec["outputs"]["Q_total"] = flux | {"derived": FUNCTION}
    derived = certify(spec).record.interval("Q_total", sum(predictions.values()), inputs=inputs)
    labels, widths = table["Q_e"] + table["Q_i"], []
    for name, (lower, upper) in {"summed box": np.add(*box.values()), "derived": derived}.items():
        coverage = ((lower <= labels) & (labels <= upper))[np.isfinite(lower)].mean()
        widths.append(np.nanmean(upper - lower))
        print(f"{machine}, {name}: coverage {coverage:.3f}, mean width {widths[-1]:.3g}")
    print(f"{machine}: {1 - widths[1] / widths[0]:.0%} narrower")


if __name__ == "__main__":
    for machine in ("iter", "mast-u"):
        compare_intervals(machine)
