"""How the time grows with the number of splits in one table, and of distinct categories.

Run: python tests/benchmarks/scaling.py DIRECTORY [BENCHMARK ...]     (writes about 2 GB of tables)
"""

import sys
import time
from functools import partial
from itertools import product
from pathlib import Path
from timeit import repeat

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import workloads
from benchmarks.speed import REPEAT_COUNT, build_gate_command, run_benchmarks, time_interleaved
from support import generate_stored_columns

FORMATS = ("csv", "parquet")
SPLIT_ROW_COUNT = 200
CATEGORY_ROW_COUNT = 3 * 10**6
BAND = (0.6, 1.0)  # so wide that 1,000 small splits all pass, and the record is written


def generate_split_columns(rng, row_count, order):
    indices = np.arange(row_count) // SPLIT_ROW_COUNT
    indices = rng.permutation(indices) if order == "shuffled" else indices
    return generate_stored_columns(rng, row_count) | {"site": np.char.mod("s%d", indices)}


def write_shared_table_spec(project, split_count, table_format, order):
    """Each split selects its rows of one table, which grows with the number of splits."""
    stem = f"splits-{split_count}-{order}-{table_format}"
    calibration = workloads.write_table(project, "splits-cal.csv", 5_000, generate_stored_columns)
    table = workloads.write_table(
        project,
        f"{stem}.{table_format}",
        split_count * SPLIT_ROW_COUNT,
        partial(generate_split_columns, order=order),
    )
    keys = {"data": table.name, "coverage": BAND}
    sites = [f"s{index}" for index in range(split_count)]
    splits = {site: keys | {"where": {"site": [site]}} for site in sites}
    project.write_spec(stem, inputs=["x"], calibration={"data": calibration.name}, splits=splits)
    return stem


def time_certify(project, stem):
    """Return the lowest CPU time of the repeats."""

    def certify_spec():
        assert project.certify(stem).serialized_record

    return min(repeat(certify_spec, timer=time.process_time, repeat=REPEAT_COUNT, number=1))


def print_ratios(project, label, small_stem, large_stem):
    """Time `pytest` as a process, and `certify` in this one. One small split gives the start-up."""
    stems = (write_shared_table_spec(project, 1, "csv", "sorted"), small_stem, large_stem)
    timings = time_interleaved(project.root, {stem: build_gate_command(stem) for stem in stems})
    start_up, small, large = (timing.seconds for timing in timings.values())
    _, small_cpu, large_cpu = (time_certify(project, stem) for stem in stems)
    print(
        f"  {label}: pytest {large / small:.1f} "
        f"({(large - start_up) / (small - start_up):.1f} without start-up), "
        f"certify {large_cpu / small_cpu:.1f} ({large_cpu:.1f} CPU seconds)",
        flush=True,
    )


def measure_splits(project):
    for table_format, order in product(FORMATS, ("sorted", "shuffled")):
        stems = [
            write_shared_table_spec(project, split_count, table_format, order)
            for split_count in (100, 1_000)
        ]
        print_ratios(project, f"{order} {table_format}, 1,000 splits / 100", *stems)


def generate_category_columns(rng, row_count, category_count, value_type):
    """Each chunk of 1e6 rows has every category, in random order."""
    values = rng.permutation(row_count) % category_count
    values = np.char.mod("part-%d", values) if value_type == "strings" else values
    return generate_stored_columns(rng, row_count) | {"part": values}


def write_category_spec(project, role, category_count, table_format, value_type):
    """`role` is that of the column with the categories: an input, `group` or `where`."""
    suffix = f"{category_count}-{value_type}"
    generate_columns = partial(
        generate_category_columns, category_count=category_count, value_type=value_type
    )
    calibration, test = (
        {"data": workloads.write_table(project, name, row_count, generate_columns).name}
        for name, row_count in (
            (f"parts-cal-{suffix}.{table_format}", 10**4),
            (f"parts-test-{suffix}.{table_format}", CATEGORY_ROW_COUNT),
        )
    )
    inputs = {"x": {}} | ({"part": {"type": "category"}} if role == "input" else {})
    if role == "group":
        calibration["group"], test["group"] = "none", {"column": "part", "scope": "table"}
    if role == "where":
        indices = range(min(category_count // 2, 100))
        test["where"] = {"part": [f"part-{i}" if value_type == "strings" else i for i in indices]}
    stem = f"parts-{role}-{suffix}-{table_format}"
    splits = {"test": test | {"coverage": BAND}}
    project.write_spec(stem, inputs=inputs, calibration=calibration, splits=splits)
    return stem


def measure_categories(project, role, baseline_count=2):
    for table_format, value_type in product(FORMATS, ("strings", "integers")):
        stems = [
            write_category_spec(project, role, category_count, table_format, value_type)
            for category_count in (baseline_count, 10**6)
        ]
        label = f"{value_type} in {table_format}, 1e6 values / {baseline_count}"
        print_ratios(project, label, *stems)


BENCHMARKS = {
    "splits": measure_splits,
    "input": partial(measure_categories, role="input"),
    "group": partial(measure_categories, role="group", baseline_count=100),  # two would not pass
    "where": partial(measure_categories, role="where"),
}


if __name__ == "__main__":
    run_benchmarks(BENCHMARKS)
