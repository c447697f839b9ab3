"""Per-cell coverage tests of an array output."""

import numpy as np
import scipy

from pytest_conformal.arrays import BoolArray, IntArray, iter_blocks
from pytest_conformal.conformal.grid import Grid
from pytest_conformal.coverage.nominal import NominalCoverageTest
from pytest_conformal.coverage.significance import CoverageTest
from pytest_conformal.records.metrics import SliceCoverage
from pytest_conformal.scan.results import Calibration, ScanResults
from pytest_conformal.stats.acceptance import (
    find_degraded_cells,
    find_largest_component,
    find_undercovered_cells,
)
from pytest_conformal.stats.tails import reduce_all_tails


def find_failing_cells(
    results: ScanResults, split_name: str, output: str, required_coverage: float, test: CoverageTest
) -> BoolArray:
    """Mark the cells whose coverage is significantly below calibration's and below the claim."""
    spec, split, alpha = results.spec, results.splits[split_name], test.get_alpha(output)
    covered_counts = split.get_target_counts(output).cell_covered_counts
    row_count, duplication_factor = split.table.row_count, split.table.duplication_factor
    distinct_covered_counts = np.ceil(covered_counts / duplication_factor).astype(int)
    distinct_row_count = int(np.ceil(row_count / duplication_factor))
    if isinstance(test, NominalCoverageTest):
        significant_mask = test.find_undercovered_cells(output)
    elif test.has_independent_rows and split.get_units_per_row(output) > 1:
        significant_mask = find_undercovered_cells(
            distinct_covered_counts, test.build_distributions(output), alpha
        )
    elif results.calibration.shift:  # the tests below do not support weights
        return np.zeros(len(covered_counts), dtype=bool)
    elif test.has_independent_rows:
        calibration_counts = _count_calibration_coverage(results.calibration, output)
        significant_mask = find_degraded_cells(
            distinct_covered_counts, distinct_row_count, *calibration_counts, alpha
        )
    else:
        significant_mask = test.run_cell_subsample_test(output).undercovered_mask
    if spec.get_claims(split_name)[output].is_statistical:
        return significant_mask & (covered_counts < float(spec.confidence) * row_count)
    critical_count = scipy.stats.binom.ppf(
        alpha / len(covered_counts), distinct_row_count, required_coverage
    )
    return np.asarray(significant_mask & (distinct_covered_counts < critical_count))


def describe_largest_region(
    grid: Grid, output: str, covered_counts: IntArray, row_count: int, failing_mask: BoolArray
) -> SliceCoverage:
    """Describe the largest connected component of `failing_mask` by its first and last cells."""
    region_mask = find_largest_component(grid.from_cells(failing_mask[None].astype(float))[0] == 1)
    cells = np.flatnonzero(grid.to_cells(region_mask[None])[0])
    corners = dict.fromkeys(grid.describe_cell(int(cell)) for cell in cells[[0, -1]])
    covered_count, total_count = int(covered_counts[cells].sum()), row_count * len(cells)
    return SliceCoverage(
        " to ".join(corners), output, covered_count / total_count, covered_count, total_count
    )


def _count_calibration_coverage(calibration: Calibration, output: str) -> tuple[IntArray, int]:
    """Return each cell's covered count and the row count, of the rows that set the thresholds."""
    scores, duplication_factor = calibration.scores, calibration.table.duplication_factor
    row_indices = calibration.targets[output].select_calibration_rows(
        np.arange(len(scores.row_hashes))
    )
    interval = calibration.get_interval(output)
    thresholds, tail_count = interval.thresholds.to_matrix(), interval.method.score.tail_count
    bin_indices = scores.bin_indices.get(output)
    covered_counts = np.zeros(interval.method.grid.cell_count, dtype=int)
    for block in iter_blocks(len(row_indices), len(covered_counts)):
        rows = row_indices[block]
        row_thresholds = thresholds[0 if bin_indices is None else bin_indices[rows]]
        column_mask = scores.scores[output][rows] <= row_thresholds
        covered_counts += reduce_all_tails(column_mask, tail_count).sum(axis=0)
    distinct_row_count = max(1, round(len(row_indices) / duplication_factor))
    return (covered_counts // duplication_factor).astype(int), distinct_row_count
