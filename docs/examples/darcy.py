"""A field-to-field surrogate: solve Darcy flow, fit a model, and write the tables and the spec.

Run it in an empty directory, then run `pytest darcy.yaml`.
"""

from pathlib import Path

import h5py
import numpy as np
import onnx
from scipy.linalg import solveh_banded
from scipy.ndimage import gaussian_filter

N = 16  # cells per side
SPEC = """\
conformal: 1
use: Pressure in a square of porous rock, from its permeability.
model: {onnx: darcy.onnx}
inputs: [log_permeability]
outputs:
  pressure: {cover: whole, transform: log}
training: {data: train.h5}
calibration: {data: calibration.h5}
splits:
  test: {data: test.h5, coverage: exchangeable}
"""


def solve_pressure(k):
    """Solve -div(k grad p) = 1 in the unit square by finite volumes; p = 0 on the boundary."""
    resistance = np.pad(0.5 / k, 1)  # of half a cell; zero at the boundary
    x_conductance = 1 / (resistance[1:-1, :-1] + resistance[1:-1, 1:])
    y_conductance = 1 / (resistance[:-1, 1:-1] + resistance[1:, 1:-1])
    bands = np.zeros((N + 1, N, N))
    bands[0] = x_conductance[:, :-1] + x_conductance[:, 1:] + y_conductance[:-1] + y_conductance[1:]
    bands[1, :, :-1] = -x_conductance[:, 1:-1]
    bands[N, :-1] = -y_conductance[1:-1]
    source = np.full(N * N, 1 / N**2)
    return solveh_banded(bands.reshape(N + 1, -1), source, lower=True).reshape(N, N)


def write_simulations(path, row_count, rng):
    log_k = 4 * gaussian_filter(rng.normal(size=(row_count, N, N)), 2, axes=(1, 2), mode="wrap")
    pressure = np.array([solve_pressure(k) for k in np.exp(log_k)])
    with h5py.File(path, "w") as file:
        file["log_permeability"], file["pressure"] = log_k, pressure
        for axis, name in enumerate("yx", start=1):  # dimension scales label the report's axes
            file[name] = (np.arange(N) + 0.5) / N
            file[name].make_scale(name)
            file["pressure"].dims[axis].attach_scale(file[name])
    return log_k, pressure


def fit_surrogate(path, log_k, pressure):
    """Ridge regression from one field to the logarithm of the other, saved as ONNX."""
    x, y = log_k.reshape(-1, N * N), np.log(pressure).reshape(-1, N * N)
    centered_x = x - x.mean(axis=0)
    weights = np.linalg.solve(centered_x.T @ centered_x + 30 * np.eye(N * N), centered_x.T @ y)
    bias = y.mean(axis=0) - x.mean(axis=0) @ weights
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 17]>
        darcy (float[rows, {N}, {N}] log_permeability) => (float[rows, {N}, {N}] pressure) {{
            flat = Flatten(log_permeability)
            logarithm = Gemm(flat, weights, bias)
            cells = Exp(logarithm)
            shape = Shape(log_permeability)
            pressure = Reshape(cells, shape)
        }}""")
    for name, values in {"weights": weights, "bias": bias}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(values), name))
    onnx.save(model, path)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    fit_surrogate("darcy.onnx", *write_simulations("train.h5", 1000, rng))
    write_simulations("calibration.h5", 500, rng)
    write_simulations("test.h5", 500, rng)
    Path("darcy.yaml").write_text(SPEC, encoding="utf-8")
