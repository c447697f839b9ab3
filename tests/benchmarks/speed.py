"""Process times of the gate, against scripts on peer libraries and against reading plus inference.

Run: python tests/benchmarks/speed.py DIRECTORY [BENCHMARK ...]     (writes about 20 GB of tables)
"""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from distributed import LocalCluster

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import peers, workloads
from support import REPOSITORY, Project

REPEAT_COUNT = int(os.environ.get("REPEATS", 3))
# The test dependencies bring plugins that a user's gate would not load.
UNRELATED_PLUGINS = ("zarr", "jaxtyping", "hypothesispytest", "xdist", "xdist.looponfail")
PYTEST = [sys.executable, "-m", "pytest", "-q", *(f"-pno:{name}" for name in UNRELATED_PLUGINS)]
ENVIRONMENT = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # otherwise every process recompiles
LIBRARIES = ("crepes", "mapie", "puncc")
# A child inherits its parent's peak memory, so a small process launches the command.
LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:])
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime, usage.ru_maxrss / 1024)
"""


@dataclass
class Timing:
    seconds: float
    user_cpu_seconds: float
    peak_megabytes: float
    output: str


def time_command(directory, command):
    start_time = time.perf_counter()
    arguments = [sys.executable, "-S", "-c", LAUNCHER, *map(str, command)]
    stdout = subprocess.check_output(arguments, cwd=directory, env=ENVIRONMENT, text=True)
    *lines, resource_usage_line = stdout.splitlines()
    assert not any(line.startswith(("ERROR", "  error")) for line in lines), stdout
    return Timing(
        time.perf_counter() - start_time, *map(float, resource_usage_line.split()), "\n".join(lines)
    )


def time_interleaved(directory, commands, repeat_count=REPEAT_COUNT):
    """Print and return each command's median times, which discount a cold-cache first repeat."""
    samples = {name: [] for name in commands}
    for _ in range(repeat_count):
        for name, command in commands.items():
            samples[name].append(time_command(directory, command))
    timings = {}
    for name, repeats in samples.items():
        timing = timings[name] = Timing(
            median(repeat.seconds for repeat in repeats),
            median(repeat.user_cpu_seconds for repeat in repeats),
            max(repeat.peak_megabytes for repeat in repeats),
            repeats[0].output,
        )
        print(
            f"  {name}: {timing.seconds:.3f} s ({timing.user_cpu_seconds:.2f} s user), "
            f"{timing.peak_megabytes:,.0f} MB"
        )
    return timings


def build_gate_command(stem):
    return [*PYTEST, f"specs/{stem}.yaml", f"--conformal-reports=reports/{stem}"]


def build_peer_command(library, *paths):
    return [sys.executable, peers.__file__, library, *paths]


def compare_with_peers(
    project, stem, paths, libraries=LIBRARIES, count_tolerance=100, **extra_commands
):
    """Time the gate and each library, and check that their covered counts agree.

    `count_tolerance` allows for a library that takes the next order statistic.
    """
    commands = {"gate": build_gate_command(stem)}
    commands |= {name: build_peer_command(name, *paths) for name in libraries}
    timings = time_interleaved(project.root, commands | extra_commands)
    gate_counts = {
        case["output"]: case["figures"]["covered"]
        for case in project.read_results(f"reports/{stem}")["cases"]
        if case["check"] == "coverage"
    }
    for name in libraries:
        peer_counts = json.loads(timings[name].output)
        difference = max(abs(count - gate_counts[output]) for output, count in peer_counts.items())
        ratio = timings[name].seconds / timings["gate"].seconds
        print(f"  {name} / gate: {ratio:.2f}; their counts differ by at most {difference}")
        assert difference <= count_tolerance, f"{name}: {difference=} exceeds {count_tolerance=}"
    return timings


def write_spec(project, stem, calibration_path, *test_paths, table_keys=(), split_keys=(), **keys):
    """Write a spec with one split. `table_keys` apply to both tables."""
    calibration = {"data": calibration_path.name} | dict(table_keys)
    test = calibration | {"data": [path.name for path in test_paths], "coverage": "exchangeable"}
    keys = {"outputs": workloads.SIGNED_LOG_OUTPUTS} | keys
    project.write_spec(
        stem, calibration=calibration, splits={"test": test | dict(split_keys)}, **keys
    )


def write_tables(project, generate_columns, **row_counts):
    return [
        workloads.write_table(project, f"{stem}.parquet", row_count, generate_columns)
        for stem, row_count in row_counts.items()
    ]


def measure_parquet(project):
    row_counts = {"cal": 10**6, "tenth": 2 * 10**6, "large": 2 * 10**7}
    row_counts |= {f"more-{index}": 2 * 10**7 for index in range(4)}
    calibration, small_table, large, *additional = write_tables(
        project, workloads.generate_output_columns, **row_counts
    )
    write_spec(project, "large", calibration, large)
    write_spec(project, "largest", calibration, large, *additional)
    tenth_commands = {
        f"{name}, a tenth": build_peer_command(name, calibration, small_table) for name in LIBRARIES
    }
    timings = compare_with_peers(project, "large", [calibration, large], **tenth_commands)
    timings |= time_interleaved(project.root, {"1e8 rows": build_gate_command("largest")})
    gate_row_seconds = (timings["1e8 rows"].seconds - timings["gate"].seconds) / 8e7
    peer_row_seconds = min(
        (timings[name].seconds - timings[f"{name}, a tenth"].seconds) / 1.8e7 for name in LIBRARIES
    )
    print(
        f"  marginal time per row, fastest peer / gate: {peer_row_seconds / gate_row_seconds:.2f} "
        f"({gate_row_seconds * 1e9:.0f} ns)"
    )


def measure_parquet_features(project):
    """The Parquet benchmark with groups and slices, and with eight inputs and a training table."""
    paths = write_tables(project, workloads.generate_output_columns, cal=10**6, large=2 * 10**7)
    write_spec(project, "large", *paths)
    paths = write_tables(
        project, workloads.generate_grouped_columns, runs_cal=10**6, runs_test=2 * 10**7
    )
    group_keys, slice_keys = {"group": "run"}, {"slices": {"by": ["x"], "min": 0.8}}
    write_spec(project, "group", *paths, table_keys=group_keys)
    write_spec(project, "slices", *paths, table_keys={"group": "none"}, split_keys=slice_keys)
    write_spec(project, "both", *paths, table_keys=group_keys, split_keys=slice_keys)
    row_counts = {"inputs_train": 10**6, "inputs_cal": 10**6, "inputs_test": 2 * 10**7}
    training, *paths = write_tables(project, workloads.generate_columns_with_inputs, **row_counts)
    write_spec(project, "inputs", *paths, inputs=peers.INPUTS, training={"data": training.name})
    stems = ("large", "group", "slices", "both", "inputs")
    timings = time_interleaved(project.root, {stem: build_gate_command(stem) for stem in stems})
    for stem in stems[1:]:
        print(f"  {stem} / plain: {timings[stem].seconds / timings['large'].seconds:.2f}")


def measure_memory(project):
    """The growth from 1e7 to 2e7 rows of one output, where all bounded buffers are full."""
    generate_columns = partial(workloads.generate_output_columns, outputs=["y"])
    row_counts = {"one_few": 10**4, "one_half": 10**7, "one_rest": 10**7, "one_test": 10**4}
    small, first_half, second_half, test = write_tables(project, generate_columns, **row_counts)
    splits = {"test": {"data": test.name, "coverage": "exchangeable"}}
    for role in ("calibration", "training"):
        commands = {}
        for size, paths in (("half", [first_half]), ("full", [first_half, second_half])):
            keys = {"calibration": {"data": small.name}}
            keys[role] = {"data": [path.name for path in paths]}
            project.write_spec(f"{role}-{size}", splits=splits, **keys)
            commands[size] = build_gate_command(f"{role}-{size}")
        half, full = time_interleaved(project.root, commands, repeat_count=1).values()
        bytes_per_row = (full.peak_megabytes - half.peak_megabytes) * 2**20 / 1e7
        print(f"  {role}: {bytes_per_row:.0f} bytes per row")


def measure_many_outputs(project):
    commands = {}
    for output_count in (1_000, 5_000):
        stem = f"wide-{output_count}"
        outputs = {f"y{index}": {"transform": "signed-log"} for index in range(output_count)}
        row_counts = {f"{stem}-{role}": 1_000 for role in ("cal", "test")}
        generate_columns = partial(workloads.generate_output_columns, outputs=outputs)
        paths = write_tables(project, generate_columns, **row_counts)
        write_spec(project, stem, *paths, outputs=outputs)
        commands[stem] = build_gate_command(stem)
    narrow, wide = time_interleaved(project.root, commands, repeat_count=1).values()
    print(f"  five times the outputs: {wide.seconds / narrow.seconds:.1f} times the time")


def measure_field(project):
    """MAPIE has to loop over the cells."""
    side_length = 256
    paths = [
        workloads.write_fields(project, f"field-{role}.h5", 1_000, side_length)
        for role in ("cal", "test")
    ]
    write_spec(project, "field", *paths, outputs=["u"])
    commands = {}
    for stem, cover in (("field-whole", "whole"), ("field-fraction", 0.95)):
        write_spec(project, stem, *paths, outputs={"u": {"cover": cover}})
        commands[stem] = build_gate_command(stem)
    compare_with_peers(
        project, "field", paths, ["puncc", "mapie"], count_tolerance=side_length**2, **commands
    )


def measure_large_fields(project):
    commands = {}
    for stem, side_length in (("1e6-cells", 1_000), ("1e7-cells", 3_163)):
        paths = [
            workloads.write_fields(project, f"{stem}-{role}.h5", 120, side_length)
            for role in ("cal", "test")
        ]
        write_spec(project, stem, *paths, outputs=["u"])
        commands[stem] = build_gate_command(stem)
    (small,) = time_interleaved(project.root, {"1e6 cells": commands["1e6-cells"]}).values()
    (large,) = time_interleaved(project.root, {"1e7 cells": commands["1e7-cells"]}, 1).values()
    print(
        f"  ten times the cells: {large.seconds / small.seconds:.1f} times the time, "
        f"{large.peak_megabytes / small.peak_megabytes:.1f} times the memory"
    )


def measure_cluster(project):
    """Each cluster is already running, and the median discounts its workers' first imports."""
    project.write_file("specs/slow.py", workloads.SLOW_MODEL)
    row_counts = {"slow_cal": 16_000, "slow_test": 48_000}
    paths = write_tables(project, workloads.generate_slow_model_columns, **row_counts)
    model = {"python": "slow.py:predict"}
    write_spec(project, "slow", *paths, model=model, inputs=["x"], outputs=["y"])
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    commands = {}
    with LocalCluster(n_workers=1, **options) as one, LocalCluster(n_workers=2, **options) as two:
        for name, cluster in (("one worker", one), ("two workers", two)):
            scheduler_option = f"--conformal-scheduler={cluster.scheduler_address}"
            commands[name] = [*build_gate_command("slow"), scheduler_option]
        on_one, on_two = time_interleaved(project.root, commands).values()
    print(f"  one worker / two workers: {on_one.seconds / on_two.seconds:.2f}")


def measure_onnx(project):
    model_path = project.root / "specs" / "network.onnx"
    generate_columns = workloads.write_network(model_path)
    paths = [
        workloads.write_table(project, name, row_count, generate_columns)
        for name, row_count in (("network-cal.csv", 10**5), ("network-test.csv", 2 * 10**6))
    ]
    write_spec(project, "network", *paths, model={"onnx": model_path.name}, inputs=peers.INPUTS)
    floor_command = build_peer_command("floor", *paths, model_path)
    timings = compare_with_peers(project, "network", [*paths, model_path], floor=floor_command)
    ratio = timings["gate"].seconds / timings["floor"].seconds
    print(f"  gate / reading and inference: {ratio:.2f}")


def measure_reference_gate(project):
    reports_option = f"--conformal-reports={project.root / 'reports' / 'reference'}"
    test_path = project.write_file("test_start.py", "import mapie.regression\ndef test(): pass\n")
    commands = {
        "reference gate": [*PYTEST, "verification/", reports_option],
        "one spec": [*PYTEST, "specs/transport-mast-u.yaml", reports_option],
        "start-up": [*PYTEST, test_path],
    }
    timings = time_interleaved(REPOSITORY, commands)
    print(f"  one spec / start-up: {timings['one spec'].seconds / timings['start-up'].seconds:.2f}")


def measure_many_specs(project, spec_count=200):
    subproject = Project(project.root / "many")
    for seed in range(spec_count):
        if seed % 2:
            sizes = {"row_counts": (190 + seed, 548), "group_counts": (4, 8)}
        else:
            sizes = {"row_counts": (1_500 + seed, 1_500)}
        workloads.write_spec_with_tables(subproject, f"spec-{seed}", seed, **sizes)
    time_interleaved(subproject.root, {f"{spec_count} specs": [*PYTEST, "specs"]}, repeat_count=1)
    assert len(subproject.read_results()["specs"]) == spec_count


def measure_plugin_overhead(project):
    """The start-up time that the plugin adds to a project without specs."""
    subproject = Project(project.root / "unrelated")
    subproject.write_file(
        "test_it.py", "import sys\ndef test(): assert 'numpy' not in sys.modules\n"
    )
    without_plugin = [*PYTEST, "-pno:pytest_conformal"]
    html_options = [f"-pno:{name}" for name in ("html", "html_fixtures", "metadata")]
    commands = {
        "with": PYTEST,
        "without": without_plugin,
        "without pytest-html too": without_plugin + html_options,
    }
    timings = time_interleaved(subproject.root, commands, repeat_count=21)
    assert "1 passed" in timings["with"].output
    print(f"  added: {1000 * (timings['with'].seconds - timings['without'].seconds):.0f} ms")


BENCHMARKS = {
    "parquet": measure_parquet,
    "harder": measure_parquet_features,
    "onnx": measure_onnx,
    "field": measure_field,
    "cells": measure_large_fields,
    "cluster": measure_cluster,
    "wide": measure_many_outputs,
    "memory": measure_memory,
    "reference": measure_reference_gate,
    "many": measure_many_specs,
    "unrelated": measure_plugin_overhead,
}


def run_benchmarks(benchmarks):
    for name in sys.argv[2:] or benchmarks:
        print(name, flush=True)
        benchmarks[name](Project(Path(sys.argv[1]).resolve()))


if __name__ == "__main__":
    run_benchmarks(BENCHMARKS)
