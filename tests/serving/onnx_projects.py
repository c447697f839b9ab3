"""Small ONNX models with every kind of output, and specs that certify them."""

from dataclasses import dataclass

import ndonnx as ndx
import numpy as np
import onnx
import onnxruntime

from pytest_conformal import Record, load_record
from pytest_conformal.cli import main
from pytest_conformal.io.hashes import compute_file_sha256

INPUT_NAMES = ["a", "b", "mode"]
GRID_SHAPE = (2, 3)


@dataclass(frozen=True)
class SpecOptions:
    score: str = "absolute"
    transform: str = "identity"
    by: str | None = None  # "edges", "category" or "prediction"
    guard: str | None = None  # "box", "column", "python" or "domain"
    cover: str | float | None = None  # makes y an array, with one masked cell
    returns: str = "physical"
    joint: bool = False
    tails: str = "symmetric"  # of y and z
    confidence: float | None = None  # an extra level, which is the one that is served


@dataclass(frozen=True)
class ServingExample:
    """The arguments of `Record.intervals`, and its result on NumPy arrays."""

    record: Record
    inputs: np.ndarray
    predictions: dict
    accepted: np.ndarray | None
    bounds: dict
    confidence: float | None


def write_model(path, options):
    x = ndx.argument(shape=("rows", 3), dtype=ndx.float32)
    a, b = x[:, 0], x[:, 1]
    outputs = {}
    for name, mean in (("y", 6 * a - 3 + b), ("z", 2 - 5 * b * a)):
        std = 0.05 + 0.2 * ndx.abs(a)
        if name == "y" and options.cover:
            offsets = ndx.asarray(np.arange(6, dtype=np.float32).reshape(GRID_SHAPE) / 4)
            mean, std = mean[:, None, None] + offsets, std[:, None, None] + 0 * offsets
        for suffix, values in (("", mean), ("_lower", mean - 2 * std), ("_upper", mean + 2 * std)):
            is_physical = options.returns == "physical"
            outputs[name + suffix] = to_physical(options, values, ndx) if is_physical else values
        outputs[f"{name}_std"] = std
    onnx.save(ndx.build({"x": x}, outputs), path)


def to_physical(options, values, xp=np):
    if options.transform == "signed-log":
        return xp.sign(values) * (xp.exp(xp.abs(values)) - 1)
    return xp.exp(values) if options.transform == "log" else values


def generate_inputs(rng, row_count):
    columns = [*rng.uniform(-0.1, 1.1, (2, row_count)), rng.integers(3, size=row_count)]
    return np.column_stack(columns).astype(np.float32)


def predict(model_path, x, **extra_inputs):
    session = onnxruntime.InferenceSession(model_path)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, {"x": x, **extra_inputs}), strict=True))


def certify_model(project, options):
    """Return the paths of the record and the model."""
    rng, model_path = np.random.default_rng(0), project.write_file("specs/model.onnx", "")
    truth_path = model_path.with_name("truth.onnx")
    write_model(truth_path, SpecOptions(cover=options.cover))
    write_model(model_path, options)
    for filename in ("cal.npz", "test.npz"):
        x = generate_inputs(rng, 2_500)
        truth, columns = predict(truth_path, x), dict(zip(INPUT_NAMES, x.T, strict=True))
        for name in "yz":
            labels = truth[name] + truth[f"{name}_std"] * rng.normal(size=truth[name].shape)
            columns[name] = to_physical(options, labels)
        if options.cover:
            columns["y"][:, 0, 1] = np.nan
        np.savez(model_path.with_name(filename), ok=x[:, 0] < 0.9, **columns)
    project.write_file(
        "specs/guard.py", "def accepts(x): return abs(x[:, 0] - 0.4) + 0 * x.sum(1) < 0.5"
    )
    output = {"score": options.score, "transform": options.transform, "tails": options.tails}
    has_prediction_bins = options.by == "prediction" and not options.joint
    prediction_bins = {"by": {"prediction": [0.7]}} if has_prediction_bins else {}
    column_bins = {
        "edges": {"by": {"column": "b", "edges": [0.3, 0.7]}},
        "category": {"by": "mode"},
    }
    guards = {"box": {"a": [0.1, None]}, "column": "ok", "python": "guard.py:accepts"}
    domain = {"a": [0, 0.9], "b": [0.1, 1], "mode": [0, 2]}
    cover = {"cover": "whole" if options.joint and options.cover == "cells" else options.cover}
    model_sha256 = compute_file_sha256(model_path)
    project.write_spec(
        model={"onnx": "model.onnx", "returns": options.returns},
        inputs=INPUT_NAMES,
        # At an extra level, labels that the bounds of z cut off would make its claim fail.
        outputs={
            "y": output | (cover if options.cover else prediction_bins),
            "z": output | prediction_bins | {"bounds": [-200, 1e4 if options.confidence else 8]},
        },
        joint=options.joint,
        confidence=options.confidence and [0.9, options.confidence],
        calibration={"data": "cal.npz"} | column_bins.get(options.by, {}),
        # The bounds of z cut off labels on purpose, which the default slices would reject.
        splits={"test": {"data": "test.npz", "coverage": [0.7, 1], "slices": "none"}},
        guard={options.guard: guards[options.guard]} if options.guard in guards else None,
        domain=domain if options.guard == "domain" else None,
        search={"budget": 1_000},
        waivers=[{"case": "bounds[z]", "model": model_sha256, "reason": "It tests clipping."}],
    )
    return project.write_record(), model_path


def build_example(record_path, model_path, options):
    record = load_record(record_path, model_path)
    inputs = generate_inputs(np.random.default_rng(1), 300)
    inputs[:2, 1] = [0.1, np.nan]  # a domain limit and a missing value
    predictions = predict(model_path, inputs)
    accepted = inputs[:, 0] < 0.9 if options.guard in ("column", "python") else None
    bounds = record.intervals(
        predictions, inputs=inputs, accepted=accepted, confidence=options.confidence
    )
    return ServingExample(record, inputs, predictions, accepted, bounds, options.confidence)


def run_export(record_path, model_path, output_path, *options):
    """Return the exit code."""
    return main(
        [
            "export",
            str(record_path),
            "--model",
            str(model_path),
            "--output",
            str(output_path),
            *options,
        ]
    )


def compute_exported_bounds(record_path, model_path, example):
    exported_path = model_path.with_name("served.onnx")
    options = [f"--confidence={example.confidence}"] if example.confidence else []
    assert run_export(record_path, model_path, exported_path, *options) == 0
    extra_inputs = {} if example.accepted is None else {"accepted": example.accepted}
    outputs = predict(exported_path, example.inputs, **extra_inputs)
    return {name: (outputs[f"{name}_lower"], outputs[f"{name}_upper"]) for name in "yz"}


def assert_rounded_outwards(actual_bounds, expected_bounds):
    for name, (lower, upper) in expected_bounds.items():
        actual_lower, actual_upper = map(np.asarray, actual_bounds[name])
        assert actual_lower.dtype == actual_upper.dtype == np.float32
        assert 0.3 < np.mean(~np.isnan(lower)) < 1
        # A one-sided interval has no finite width, so its tolerance follows its finite bound.
        finite_bound = np.minimum(np.abs(lower), np.abs(upper))
        widths = np.where(np.isinf(upper - lower), 0.1 * (1 + finite_bound), upper - lower)
        tolerance = 1e-3 * np.nan_to_num(widths) + 1e-5
        assert np.isclose(
            [actual_lower, actual_upper], [lower, upper], rtol=2e-5, atol=tolerance, equal_nan=True
        ).all()
        assert not (actual_lower > lower).any()
        assert not (actual_upper < upper).any()
