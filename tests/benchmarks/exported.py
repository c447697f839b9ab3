"""Inference time of the exported ONNX file against the original model, on one thread.

Export removes the nodes that the intervals do not need. The original model is therefore timed
twice: as saved, and pruned to the tensors that the exported file uses.

Run: python tests/benchmarks/exported.py DIRECTORY
"""

import contextlib
import io
import sys
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

sys.path.insert(0, str(Path(__file__).parents[1]))

from pytest_conformal import cli, load_record
from support import REPOSITORY, Project

BATCH_SIZE = 10_000  # in one batch of a million rows, the hidden layers would take gigabytes
# name: (base spec, fixture directory, keys of each flux)
SPECS = {
    "transport-iter": ("transport-iter", "transport-iter", {}),
    "normalized": ("transport-iter-normalized", "transport-iter", {}),
    "learned": ("_iter", "transport-iter", {"score": "learned"}),
    "ec": ("ec", "ec", {}),
}


def write_record(project, name, base_name, output_keys):
    keys = {"model": None, "outputs": None, "calibration": None, "splits": None, "prove": []}
    if output_keys:
        keys["outputs"] = {flux: dict(output_keys) for flux in ("Q_e", "Q_i", "Gamma_e")}
    project.write_spec(name, extends=str(REPOSITORY / "specs" / f"{base_name}.yaml"), **keys)
    return project.write_record(name)


def prune_model(model_path, record):
    """A reference model names its output tensors after the outputs, or has a single tensor."""
    model, used_names = onnx.shape_inference.infer_shapes(onnx.load(model_path)), set()
    for name, output in record.parsed.outputs.items():
        if output.is_claimed:
            used_names |= {name, f"{name}_std"} if output.score == "normalized" else {name}
    input_names = [tensor.name for tensor in model.graph.input]
    output_names = [tensor.name for tensor in model.graph.output]
    retained_names = sorted(used_names.intersection(output_names) or output_names)
    return (
        onnx.utils.Extractor(model).extract_model(input_names, retained_names).SerializeToString()
    )


def make_runner(model, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    input_name, *mask_names = (tensor.name for tensor in session.get_inputs())
    feeds = {input_name: inputs} | {name: np.ones(len(inputs), bool) for name in mask_names}
    return partial(session.run, None, feeds)


def print_timings(project, name, base_name, fixture_name, output_keys):
    model_path = REPOSITORY / "fixtures" / fixture_name / "model.onnx"
    export_path = project.root / f"{name}.onnx"
    record_path = write_record(project, name, base_name, output_keys)
    start_time = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        options = ["--model", str(model_path), "--output", str(export_path)]
        assert cli.main(["export", str(record_path), *options]) == 0
    cells = [f"{time.perf_counter() - start_time:.2f} s"]

    record = load_record(record_path, model_path)
    lower, upper = np.transpose([record.parsed.input_ranges[key] for key in record.parsed.inputs])
    inputs = np.random.default_rng(0).uniform(lower, upper, (BATCH_SIZE, len(lower)))
    inputs = inputs.astype(np.float32)
    models = export_path, model_path, prune_model(model_path, record)
    for row_count, call_count in ((1, 100), (BATCH_SIZE, 10)):
        runners = [make_runner(model, inputs[:row_count]) for model in models]
        durations = [
            [timeit.timeit(runner, number=call_count) for runner in runners] for _ in range(10)
        ]
        exported, saved, pruned = np.median(durations, axis=0) / call_count / row_count
        cells += [f"{exported * 1e6:.2f} µs", f"{exported / saved:.2f}", f"{exported / pruned:.2f}"]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main():
    print("| Spec | Export | One row | / saved | / pruned | Batched row | / saved | / pruned |")
    for name, settings in SPECS.items():
        print_timings(Project(Path(sys.argv[1]).resolve()), name, *settings)


if __name__ == "__main__":
    main()
