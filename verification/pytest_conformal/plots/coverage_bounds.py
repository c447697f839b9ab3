"""The upper ends of the confidence intervals in the report's coverage chart."""

from copy import replace

from pytest_conformal.scan.results import ScanResults
from pytest_conformal.stats.coverage_counts import CoverageCounts


def compute_coverage_upper_bounds(results: ScanResults) -> dict[str, dict[str, float]]:
    """Return the one-sided upper confidence bounds by split, then by target."""
    return {
        name: {
            target: _compute_upper_bound(split.get_coverage_counts(target))
            for target in results.spec.get_claims(name)
        }
        for name, split in results.splits.items()
    }


def _compute_upper_bound(counts: CoverageCounts) -> float:
    """It is the complement of the lower bound on the miss rate."""
    misses = replace(counts, covered_count=counts.total_count - counts.covered_count)
    if counts.group_sizes is not None and counts.group_covered_counts is not None:
        group_miss_counts = counts.group_sizes - counts.group_covered_counts
        misses = replace(misses, group_covered_counts=group_miss_counts)
    return 1 - misses.lower_bound
