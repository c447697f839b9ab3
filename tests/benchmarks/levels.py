"""The CPU time of three confidence levels, over that of one.

PYTHONPATH=tests python -m benchmarks.levels
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from support import Project, generate_stored_columns

OUTPUTS = ["u", "v", "w"]
SIZES = [(1_000, 1_000), (20_000, 200_000), (100_000, 2_000_000)]  # calibration rows, test rows
REPEAT_COUNT = 5


def measure_cpu_time(project, stem):
    start = time.process_time()
    project.certify(stem, reports=project.root / "reports")
    return time.process_time() - start


def measure_cost_ratio(project, row_counts):
    rng = np.random.default_rng(0)
    for stem, confidence in (("one", 0.9), ("three", [0.9, 0.68, 0.95])):
        project.write_spec(
            stem,
            confidence=confidence,
            inputs=["x"],
            outputs=OUTPUTS,
            calibration={"data": "cal.parquet"},
            splits={"test": {"data": "test.parquet", "coverage": "exchangeable"}},
        )
    for name, row_count in zip(("cal", "test"), row_counts, strict=True):
        table = pa.table(generate_stored_columns(rng, row_count, OUTPUTS))
        pyarrow.parquet.write_table(table, project.root / "specs" / f"{name}.parquet")
    times = [
        [measure_cpu_time(project, stem) for stem in ("one", "three")] for _ in range(REPEAT_COUNT)
    ]
    one, three = np.min(times, axis=0)
    return three / one


def main():
    for row_counts in SIZES:
        with tempfile.TemporaryDirectory() as directory:
            ratio = measure_cost_ratio(Project(Path(directory)), row_counts)
        print(f"{row_counts[0]:,} + {row_counts[1]:,} rows: {ratio:.2f}", flush=True)


if __name__ == "__main__":
    main()
