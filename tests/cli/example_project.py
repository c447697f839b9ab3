"""The files that a new user starts with: an ONNX model and CSV tables."""

import csv

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WEIGHTS = np.array([[3, -1], [1, 4], [-2, 2]], np.float32)
INPUT_NAMES, OUTPUT_NAMES = ("density", "temperature", "field"), ("heat", "particles")
INIT_ARGUMENTS = ("--model", "model.onnx", "--calibration", "cal.csv", "--test", "test.csv")


def write_model(path, inputs=None, outputs=None):
    """Write a linear model. With `inputs` or `outputs`, each scalar is a named tensor."""

    def describe_tensors(names, default_name, width):
        shapes = dict.fromkeys(names, 1) if names else {default_name: width}
        describe = helper.make_tensor_value_info
        return [describe(name, TensorProto.FLOAT, ["rows", n]) for name, n in shapes.items()]

    nodes = [helper.make_node("MatMul", ["input", "weights"], ["output"])]
    if inputs:
        nodes.insert(0, helper.make_node("Concat", inputs, ["input"], axis=1))
    if outputs:
        nodes.append(helper.make_node("Split", ["output"], outputs, axis=1))
    signature = describe_tensors(inputs, "input", 3), describe_tensors(outputs, "output", 2)
    graph = helper.make_graph(nodes, "m", *signature, [numpy_helper.from_array(WEIGHTS, "weights")])
    opset = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opset, ir_version=9), path)


def write_tables(directory, inputs=INPUT_NAMES, outputs=OUTPUT_NAMES, order=None, row_count=400):
    """`order` selects the columns, from the inputs, the outputs and `run`."""
    for seed, name in enumerate(("cal.csv", "test.csv", "train.csv")):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(row_count, 3))
        y = x @ WEIGHTS + rng.normal(scale=0.1, size=(row_count, 2))
        columns = dict(zip((*inputs, *outputs), np.hstack([x, y]).T, strict=True))
        columns["run"] = 1_000 * seed + np.arange(row_count) // 10
        names = order or (*inputs, *outputs)
        with (directory / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([names, *zip(*map(columns.get, names), strict=True)])


def write_example_project(directory):
    write_model(directory / "model.onnx")
    write_tables(directory)


def take_snapshot(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
