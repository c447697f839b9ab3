"""In-memory specs with stored predictions, whose errors are biased and skewed."""

import numpy as np

from support import MODEL_SHA256


def make_table(rng, row_count=600, shape=(), group_size=None, shift=0.0):
    """The errors of y are skewed to the right, and grow with x."""
    x = rng.uniform(size=row_count)
    prediction, std = (np.multiply.outer(v, np.ones(shape)) for v in (30 * x + 5, 0.5 + x))
    errors = rng.exponential(size=prediction.shape) + shift
    columns = {"x": x, "y": prediction + std * errors, "y_pred": prediction, "y_std": std}
    columns |= {"y_lower": prediction, "y_upper": prediction + std}
    if not group_size:
        return {"data": columns}
    columns["run"] = rng.integers(2**30) + np.arange(row_count) // group_size
    return {"data": columns, "group": "run"}


def build_spec(calibration, test, settings, **keys):
    return {
        "model": {"sha256": MODEL_SHA256},
        "inputs": ["x"],
        "outputs": {"y": settings},
        "calibration": calibration,
        "splits": {"test": test | {"coverage": "exchangeable"}},
    } | keys


def get_cases(certificate):
    return {case.name: case for case in certificate.cases}


def serve_table(record, table, **options):
    columns = table["data"]
    components = {name: columns[f"y_{name}"] for name in ("std", "lower", "upper")}
    required = record.predictor.outputs["y"].method.score.required_components
    options |= {name: values for name, values in components.items() if name in required}
    return record.interval("y", columns["y_pred"], inputs={"x": columns["x"]}, **options)
