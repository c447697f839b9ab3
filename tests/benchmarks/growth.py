"""How the coverage distribution and the report scale, as ratios of CPU time in one process.

Run: python tests/benchmarks/growth.py
"""

import sys
import time
from dataclasses import replace
from fractions import Fraction
from functools import partial
from pathlib import Path
from timeit import timeit

sys.path.insert(0, str(Path(__file__).parents[1]))

from pytest_conformal import certify
from pytest_conformal.records.results import GateSession
from pytest_conformal.report.markdown import render_markdown
from pytest_conformal.report.page import render_body
from pytest_conformal.stats.coverage_distribution import (
    CoverageDistribution,
    compute_expected_range,
)
from pytest_conformal.stats.rank import compute_conformal_rank
from support import REPOSITORY


def print_time_ratio(label, workload, small_size, large_size):
    workload(small_size + 1)  # warm-up, so that no import is timed
    small_seconds, large_seconds = (
        timeit(partial(workload, size), timer=time.process_time, number=1)
        for size in (small_size, large_size)
    )
    print(
        f"{label}: {large_size:,} take {large_seconds / small_seconds:.1f} times as long as "
        f"{small_size:,} ({large_seconds:.2f} s)"
    )


def compute_expected_ranges(test_size):
    rank = compute_conformal_rank(1_000, Fraction("0.9"))
    distribution = CoverageDistribution(1_000, rank, test_size)
    compute_expected_range([distribution])
    compute_expected_range([distribution] * 2)


def render_reports(certificate, spec_count):
    session = GateSession([replace(certificate, name=f"ec-{index}") for index in range(spec_count)])
    render_body(session)
    render_markdown(session)


def main():
    print_time_ratio(
        "test rows in the coverage distribution", compute_expected_ranges, 10**4, 10**8
    )
    certificate = certify(REPOSITORY / "specs/ec.yaml")
    print_time_ratio("specs in the report", partial(render_reports, certificate), 20, 200)


if __name__ == "__main__":
    main()
