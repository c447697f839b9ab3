"""The time of `certify()` with each reader, score and check, as a multiple of the plain spec's.

Run: python tests/benchmarks/features.py DIRECTORY [--rows REGEX] [--sizes SIZE...] [--cpu]
feature_serving.py and feature_commands.py take the same arguments. `toward` and `drift` are timed
by `adaptive.py cost`, and export by exported.py.
"""

import sys
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import peers, workloads
from benchmarks.feature_projects import BASELINE, FEATURES, build_keys, create_project
from benchmarks.timing import Benchmark
from pytest_conformal import certify
from support import MODEL_SHA256, Project

# The width of both hidden layers of the proved network.
_NETWORK_WIDTHS = {"small": 8, "large": 32, "tenfold": 100}


def prepare_spec(keys, project):
    project.write_spec(**keys)
    return project.write_record


def prepare_retrain(keys, approved_keys, project):
    approved_path = prepare_spec(approved_keys, project)()
    project.write_spec(**keys)
    return partial(project.get_cases, approved=approved_path)


def prepare_data_frames(project):
    spec = build_keys(
        calibration={"data": pd.read_parquet(project.root / "specs" / "cal.parquet")},
        test={"data": pd.read_parquet(project.root / "specs" / "test.parquet")},
        model={"sha256": MODEL_SHA256},
    )
    return lambda: certify(spec).serialized_record.text


_GROUPED_KEYS = FEATURES["many small groups"]
# Each function takes a project, and returns the action to time.
PREPARERS = {name: partial(prepare_spec, keys) for name, keys in FEATURES.items()} | {
    "retrain": partial(prepare_retrain, build_keys(), build_keys()),
    "retrain, new confidence": partial(prepare_retrain, build_keys(confidence=0.95), build_keys()),
    "retrain, many small groups": partial(prepare_retrain, _GROUPED_KEYS, _GROUPED_KEYS),
    "data frames": prepare_data_frames,
}


def measure_proofs(benchmark, _name, size):
    """The baseline is the same spec with searches instead of proofs."""
    project, width = Project(benchmark.directory / "proofs"), _NETWORK_WIDTHS[size]
    keys = {
        "model": {"onnx": "net.onnx"},
        "inputs": peers.INPUTS,
        "outputs": {name: {"bounds": [-100, 100]} for name in peers.OUTPUTS},
        "domain": {name: [-1, 1] for name in peers.INPUTS},
        "robustness": {"radius": 0.001, "max_change": 2},
    }
    model_path = project.root / "specs" / "net.onnx"
    generate_columns = workloads.write_network(model_path, (8, width, width, 6))
    for name, seed in (("cal.csv", 3), ("test.csv", 4)):
        project.write_table(name, generate_columns(np.random.default_rng(seed), 500))
    return [
        benchmark.measure_seconds(prepare_spec(keys | {"prove": prove}, project))
        for prove in (["bounds", "robustness"], None)
    ]


def main():
    benchmark = Benchmark.from_arguments(__doc__)

    @cache
    def measure_feature(name, size):
        action = PREPARERS[name](create_project(benchmark.directory, size))
        if name == BASELINE or size == benchmark.sizes[0]:
            action()  # imports the feature's libraries
        return benchmark.measure_seconds(action)

    def measure_row(name, size):
        return measure_feature(name, size), measure_feature(BASELINE, size)

    benchmark.print_table("certify()", PREPARERS, measure_row)
    benchmark.print_table("Against searches", ["prove"], partial(measure_proofs, benchmark))


if __name__ == "__main__":
    main()
