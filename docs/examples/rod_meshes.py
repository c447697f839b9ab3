"""A surrogate on meshes of varying size: solve heat conduction, and write the tables and the spec.

Run it in an empty directory, then run `pytest rod.yaml`.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.linalg import solveh_banded

SPEC = """\
conformal: 1
use: Temperature at the nodes of a heated rod that loses heat along its length.
model: {python: rod_model.py:predict}
inputs:
  x: {variable_size: true}
  loss:
outputs:
  temperature: {variable_size: true, cover: whole, score: learned}
calibration: {data: calibration.parquet}
splits:
  test: {data: test.parquet, coverage: exchangeable}
"""
MODEL = '''\
def predict(inputs):
    """A parabola, scaled by the one-term Galerkin solution."""
    rods = zip(inputs["x"], inputs["loss"], strict=True)
    return [x * (1 - x) * 5 / (10 + loss) for x, loss in rods]
'''


def solve_temperature(x, loss):
    """Solve -T'' + loss T = 1 at the interior nodes `x` by finite elements; T(0) = T(1) = 0."""
    lengths = np.diff(x, prepend=0, append=1)
    volumes = (lengths[:-1] + lengths[1:]) / 2
    diagonal = 1 / lengths[:-1] + 1 / lengths[1:] + loss * volumes
    return solveh_banded([diagonal, -1 / lengths[1:]], volumes, lower=True)


def write_simulations(path, row_count, rng):
    meshes = [np.sort(rng.uniform(size=size)) for size in rng.integers(10, 200, row_count)]
    losses = rng.uniform(1, 20, row_count)
    temperatures = list(map(solve_temperature, meshes, losses, strict=True))
    pq.write_table(pa.table({"x": meshes, "loss": losses, "temperature": temperatures}), path)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    write_simulations("calibration.parquet", 500, rng)
    write_simulations("test.parquet", 500, rng)
    Path("rod_model.py").write_text(MODEL, encoding="utf-8")
    Path("rod.yaml").write_text(SPEC, encoding="utf-8")
