"""An exported file serves the same tested ranges and bins as its record."""

import ndonnx as ndx
import numpy as np
import onnx

from pytest_conformal import load_record
from serving.onnx_projects import predict, run_export


def export_project(project, model, tables, **keys):
    """Return the record, and the path of the exported file."""
    model_path = project.write_file("specs/m.onnx", "")
    onnx.save(model, model_path)
    for name, columns in zip(("cal.npz", "test.npz"), tables, strict=True):
        np.savez(model_path.with_name(name), **columns)
    split = {"data": "test.npz", "coverage": "conservative"}
    defaults = {"model": {"onnx": "m.onnx"}, "calibration": {"data": "cal.npz"}}
    project.write_spec(**defaults | keys, splits={"test": split})
    record_path, exported_path = project.write_record(), model_path.with_name("served.onnx")
    assert run_export(record_path, model_path, exported_path) == 0
    return load_record(record_path, model_path), exported_path


def test_export_excludes_inputs_predictions_and_bins_as_the_record_does(project, rng):
    def generate_table(max_b):
        a, b = rng.uniform(0, 1, 1_000), rng.uniform(0, max_b, 1_000)
        errors = rng.normal(size=(3, 1_000))
        labels = {"y": 100 * a**4, "z": 50 * a, "w": 100 * b}
        return {"a": a, "b": b} | {name: labels[name] + errors[i] for i, name in enumerate(labels)}

    x = ndx.argument(shape=("rows", 2), dtype=ndx.float32)
    model = ndx.build({"x": x}, {"y": 100 * x[:, 0] ** 4, "z": 50 * x[:, 0], "w": 100 * x[:, 1]})
    outputs = {"y": {}, "z": {}, "w": {"by": {"prediction": [60]}}}
    tables = generate_table(1), generate_table(0.5)
    record, path = export_project(project, model, tables, inputs=["a", "b"], outputs=outputs)
    inputs = np.float32([[0.5, 0.3], [0.5, -9], [1.2, 0.3], [0.5, 0.8]])
    results = predict(path, inputs)
    bounds = record.intervals({name: results[name] for name in outputs}, inputs=inputs)
    for name, expected in {"y": [1, 0, 0, 1], "z": [1, 0, 1, 1], "w": [1, 0, 1, 0]}.items():
        assert np.isfinite(results[f"{name}_lower"]).tolist() == expected
        assert np.isfinite(bounds[name][0]).tolist() == expected


def test_model_exports_although_random_inputs_give_untested_predictions(project, rng):
    def generate_table():
        profiles = rng.uniform(0, 100, (1_000, 1)) + rng.uniform(0, 1, (1_000, 16))
        labels = (np.diff(profiles) ** 2).sum(axis=1) + 0.01 * rng.normal(size=1_000)
        return {"x": profiles, "y": labels}

    x = ndx.argument(shape=("rows", 16), dtype=ndx.float32)
    model = ndx.build({"x": x}, {"y": ndx.sum((x[:, 1:] - x[:, :-1]) ** 2, axis=1)})
    tables = generate_table(), generate_table()
    _, path = export_project(project, model, tables, inputs=["x"])
    inputs = np.float32([tables[1]["x"][0], rng.uniform(0, 100, 16)])
    assert np.isfinite(predict(path, inputs)["y_lower"]).tolist() == [True, False]
