"""The fraction of exchangeable rows outside the tested ranges, by distribution and table size.

Run `PYTHONPATH=tests python -m benchmarks.tested_range`.
"""

import numpy as np
from scipy import stats

from pytest_conformal.conformal.tested_range import compute_tail_ratio, compute_tested_range

DISTRIBUTIONS = {
    "uniform": stats.uniform(),
    "normal": stats.norm(),
    "lognormal, sigma 2": stats.lognorm(2),
    "Student's t, 3 degrees": stats.t(3),
    "Pareto, index 1": stats.pareto(1),
    "Cauchy": stats.cauchy(),
    "Poisson, mean 3": stats.poisson(3),
}
SIZES = [(30, 2), (30, 10), (100, 10), (1_000, 10)]  # calibration rows, and independent columns


def simulate_ranges(distribution, row_count, column_count, trial_count):
    """Return the lower and the upper limit of one column in each of `trial_count` calibrations."""
    tables = distribution.rvs((trial_count, row_count), random_state=0).astype(float)
    tail_ratio = compute_tail_ratio(column_count, row_count)
    return np.transpose(
        [
            compute_tested_range((values.min(), values.max()), values, None, tail_ratio)
            for values in tables
        ]
    )


def compute_loss(distribution, limits, column_count):
    """Return the exact probability that a new row is outside, averaged over the calibrations."""
    column_loss = np.mean(distribution.cdf(limits[0]) + distribution.sf(limits[1]))
    return 1 - (1 - column_loss) ** column_count


def main():
    print("rows, columns:", *SIZES, sep="\t")
    for name, distribution in DISTRIBUTIONS.items():
        cells = []
        for row_count, column_count in SIZES:
            limits = simulate_ranges(distribution, row_count, column_count, 4_000)
            loss = compute_loss(distribution, limits, column_count)
            cells.append(f"{loss:.2%} (median upper limit {np.median(limits[1]):.3g})")
        print(name, *cells, sep="\t")


if __name__ == "__main__":
    main()
