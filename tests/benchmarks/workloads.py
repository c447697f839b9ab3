"""Seeded tables, models and specs for the speed benchmarks. A file's name is its seed."""

from itertools import pairwise

import h5py
import numpy as np
import onnx
import onnxruntime
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from onnx import TensorProto, helper, numpy_helper

from benchmarks.peers import INPUTS, OUTPUTS
from support import generate_stored_columns

SIGNED_LOG_OUTPUTS = {name: {"transform": "signed-log"} for name in OUTPUTS}
_CHUNK_ROW_COUNT = 1_000_000
SLOW_MODEL = """
def solve(x):
    y = 0.0
    for _ in range(20_000):
        y += (x - y) / 1_000
    return y

def predict(inputs):
    return [solve(x) for x in inputs[:, 0].tolist()]
"""


def invert_signed_log(values):
    return np.sign(values) * np.expm1(np.abs(values))


def write_table(project, name, row_count, generate_columns):
    """Write a CSV or Parquet file in chunks, unless it exists, and return its path."""
    path = project.root / "specs" / name
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(list(name.encode()))
    writer_type = pyarrow.csv.CSVWriter if name.endswith(".csv") else pyarrow.parquet.ParquetWriter
    chunks = (
        pa.table(generate_columns(rng, min(_CHUNK_ROW_COUNT, row_count - start)))
        for start in range(0, row_count, _CHUNK_ROW_COUNT)
    )
    first_chunk = next(chunks)
    with writer_type(str(path), first_chunk.schema) as writer:
        writer.write_table(first_chunk)
        for chunk in chunks:
            writer.write_table(chunk)
    return path


def generate_output_columns(rng, row_count, outputs=OUTPUTS):
    """Draw labels and stored predictions whose errors are normal in signed-log units."""
    columns = {}
    for name in outputs:
        predictions = rng.normal(1, 2, row_count)
        columns[name] = invert_signed_log(predictions + 0.3 * rng.normal(size=row_count))
        columns[f"{name}_pred"] = invert_signed_log(predictions)
    return columns


def generate_columns_with_inputs(rng, row_count):
    """Two of the inputs lie on a grid, as in a parameter scan."""
    inputs = {name: rng.uniform(size=row_count) for name in INPUTS}
    inputs |= {name: inputs[name].round(1) for name in INPUTS[:2]}
    return generate_output_columns(rng, row_count) | inputs


def generate_grouped_columns(rng, row_count):
    """Groups have 5,000 rows, and x is a column to slice by."""
    group_ids = rng.integers(10**12) + np.arange(row_count) // 5_000
    columns = generate_output_columns(rng, row_count)
    return columns | {"run": group_ids, "x": rng.uniform(size=row_count)}


def generate_slow_model_columns(rng, row_count):
    x = rng.uniform(size=row_count)
    return {"x": x, "y": x + 0.1 * rng.normal(size=row_count)}


def write_fields(project, name, row_count, side_length):
    """Write smooth float32 fields whose errors grow along the last axis, unless the file exists."""
    path, rng = project.root / "specs" / name, np.random.default_rng(list(name.encode()))
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    x = np.linspace(0, 1, side_length, dtype=np.float32)
    frequencies = rng.uniform(1, 9, (row_count, 1, 1)).astype(np.float32)
    phases = np.add.outer(x, x)
    with h5py.File(path, "w") as file:
        for column in ("u_pred", "u"):
            file.create_dataset(column, (row_count, *phases.shape), np.float32)
        for index, frequency in enumerate(frequencies):  # the table may not fit in memory
            file["u_pred"][index] = prediction = np.sin(frequency * phases)
            noise = rng.standard_normal(phases.shape, np.float32)
            file["u"][index] = prediction + (1 + x) / 50 * noise
    return path


def write_network(path, widths=(8, 128, 128, 6)):
    """Write a random tanh network. Return a function that draws inputs and its noisy outputs."""
    rng, nodes, weights, tensor = np.random.default_rng(0), [], [], "x"
    for layer, shape in enumerate(pairwise(widths)):
        matrix = rng.normal(size=shape) * 2 / np.sqrt(shape[0])
        weights.append(numpy_helper.from_array(matrix.astype(np.float32), f"w{layer}"))
        nodes.append(helper.make_node("MatMul", [tensor, f"w{layer}"], [tensor := f"z{layer}"]))
        if layer < len(widths) - 2:
            nodes.append(helper.make_node("Tanh", [tensor], [tensor := f"a{layer}"]))
    graph_inputs, graph_outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, width])]
        for name, width in (("x", widths[0]), (tensor, widths[-1]))
    )
    graph = helper.make_graph(nodes, "network", graph_inputs, graph_outputs, weights)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path
    )
    session = onnxruntime.InferenceSession(path)

    def generate_columns(rng, row_count):
        inputs = rng.uniform(-1, 1, (row_count, len(INPUTS))).round(6)
        predictions = session.run(None, {"x": inputs.astype(np.float32)})[0]
        labels = (predictions + 0.1 * rng.normal(size=predictions.shape)).round(6)
        return dict(zip(INPUTS + OUTPUTS, np.hstack([inputs, labels]).T.copy(), strict=True))

    return generate_columns


def write_spec_with_tables(project, stem, seed, row_counts, group_counts=(None, None)):
    """Write a spec with six outputs. The counts are of the calibration and the test table."""
    rng, tables = np.random.default_rng(seed), []
    for role, row_count, group_count, first_group in zip(
        ("cal", "test"), row_counts, group_counts, (0, 10_000), strict=True
    ):
        name = f"{stem}-{role}.csv"
        options = {"group_count": group_count, "correlation": 0.3} if group_count else {}
        columns = generate_stored_columns(
            rng, row_count, OUTPUTS, first_group=first_group, **options
        )
        project.write_table(name, columns)
        tables.append({"data": name} | ({"group": "run"} if group_count else {}))
    calibration, test = tables
    splits = {"test": test | {"coverage": "exchangeable"}}
    return project.write_spec(
        stem, inputs=["x"], outputs=OUTPUTS, calibration=calibration, splits=splits
    )
