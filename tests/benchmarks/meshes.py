"""CPU time and peak memory of variable sizes, against a fixed array with as many values.

PYTHONPATH=tests python -m benchmarks.meshes [--rows 10000]
"""

import argparse
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pytest_conformal import certify


def write_table(path, sizes, rng):
    offsets = np.append(0, np.cumsum(sizes))
    predictions = rng.uniform(0, 100, offsets[-1])
    columns = {"u": predictions + rng.normal(size=offsets[-1]), "u_pred": predictions}
    lists = {name: pa.LargeListArray.from_arrays(offsets, columns[name]) for name in columns}
    pq.write_table(pa.table(lists), path, compression="none", use_dictionary=False)


def measure_certification(directory, prefix, output_keys):
    """Return the CPU seconds, and the peak of traced memory in megabytes."""
    test = {"data": f"{directory}/{prefix}-test.parquet", "coverage": "exchangeable"}
    spec = {
        "model": {"sha256": "ab" * 32},
        "outputs": {"u": output_keys},
        "calibration": {"data": f"{directory}/{prefix}-calibration.parquet"},
        "splits": {"test": test},
    }
    tracemalloc.start()
    start = time.process_time()
    certificate = certify(spec)
    seconds, peak_bytes = time.process_time() - start, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "error" not in {case.verdict for case in certificate.cases}
    return seconds, peak_bytes / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000, help="number of samples per table")
    row_count, rng = parser.parse_args().rows, np.random.default_rng(0)
    sizes = np.geomspace(10, 10_000, row_count).round().astype(int)
    import pytest_conformal.conformal.mapie_quantile  # noqa: F401 (so that it is not timed)

    with tempfile.TemporaryDirectory() as directory:
        for table in ("calibration", "test"):
            write_table(Path(directory, f"variable-{table}.parquet"), rng.permutation(sizes), rng)
            fixed_sizes = np.full(row_count, round(sizes.mean()))
            write_table(Path(directory, f"fixed-{table}.parquet"), fixed_sizes, rng)
        print(f"{sizes.sum():,} values per table\n\n| `cover` | Fixed | Variable | Time ratio |")
        for cover in ("cells", "whole", 0.95):
            fixed, variable = (
                measure_certification(
                    directory, prefix, {"cover": cover, "variable_size": is_variable}
                )
                for prefix, is_variable in (("fixed", False), ("variable", True))
            )
            cells = (f"{seconds:.1f} s, {memory:.0f} MB" for seconds, memory in (fixed, variable))
            print(f"| `{cover}` | {' | '.join(cells)} | {variable[0] / fixed[0]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
