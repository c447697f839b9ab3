"""A project whose Python model runs one given statement on each call."""

import numpy as np

MODEL = """
import os, pathlib, time
import scipy

def predict(x):
    {statement}
    return 2 * x[:, 0]
"""


def write_model_spec(project, statement="pass", row_count=5_000):
    rng = np.random.default_rng(0)
    for name in ("cal.csv", "test.csv"):
        x = rng.uniform(size=row_count)
        project.write_table(name, {"x": x, "y": 2 * x + 0.1 * rng.normal(size=row_count)})
    project.write_file("specs/model.py", MODEL.format(statement=statement))
    return project.write_spec(model={"python": "model.py:predict"}, inputs=["x"])


def get_error(certificate):
    (error,) = (case for case in certificate.cases if case.verdict == "error")
    return error
