"""Hypothesis tests of a split's coverage under `calibration: none`.

A mean of n independent values in [0, 1] is less dispersed, in the convex order, than a binomial
proportion with the same expectation (Hoeffding, 1963). The binomial's expected shortfall therefore
bounds the mean coverage of groups or arrays, whatever the dependence within them.
"""

from copy import replace

import numpy as np

from pytest_conformal.arrays import BoolArray
from pytest_conformal.coverage.significance import CoverageTest, CoverageTestResult
from pytest_conformal.scan.results import ScanResults
from pytest_conformal.stats.acceptance import (
    compute_cell_mean_region,
    compute_exact_region,
    find_undercovered_cells,
)
from pytest_conformal.stats.coverage_distribution import BinomialDistribution

GROUP_MEAN_METHOD = "binomial expected-shortfall bound on the mean coverage"


class NominalCoverageTest(CoverageTest):
    """Tests the null hypothesis that the true coverage equals `confidence`."""

    def __init__(self, results: ScanResults, split_name: str) -> None:
        super().__init__(results, split_name)
        self.has_independent_rows = not self._split.is_grouped

    def run(self, target: str) -> CoverageTestResult:
        counts = self._split.get_coverage_counts(target)
        distributions = [self._build_binomial(counts.independent_count)]
        is_two_sided = self._claims[target].kind == "exchangeable"
        arguments = distributions, self.get_alpha(target), is_two_sided
        if counts.group_coverages is None:
            region, mean_coverage = compute_exact_region(*arguments), None
            method = "exact binomial test on independent rows"
        else:
            region, method = compute_cell_mean_region(*arguments), GROUP_MEAN_METHOD
            coverages, frequencies = counts.group_coverages
            mean_coverage = float(np.average(coverages, weights=frequencies))
            counts = replace(counts, covered_count=round(mean_coverage * counts.total_count))
        bounds, violation = (
            region.get_tie_adjusted_bounds(counts),
            region.find_rejection_side(counts),
        )
        return CoverageTestResult(bounds, method, violation, mean_coverage)

    def build_distributions(self, target: str) -> list[BinomialDistribution]:
        return [self._build_binomial(self._split.table.row_count / self._split_duplication)]

    def find_undercovered_cells(self, output: str) -> BoolArray:
        """Mask the cells whose coverage is significantly low, with a Bonferroni correction."""
        alpha, group_ids = self.get_alpha(output), self._split.table.sample.group_ids
        if group_ids is None:
            counts = self._split.get_target_counts(output).cell_covered_counts
            distinct_counts = np.ceil(counts / self._split_duplication).astype(int)
            return find_undercovered_cells(distinct_counts, self.build_distributions(output), alpha)
        cell_mask, group_sizes = (
            self._split.sample_coverage[output].cell_mask,
            np.bincount(group_ids),
        )
        group_count = np.count_nonzero(group_sizes)
        coverages = np.einsum("r,rc->c", 1 / group_sizes[group_ids], cell_mask) / group_count
        distributions = [self._build_binomial(group_count / self._split_duplication)]
        region = compute_cell_mean_region(distributions, alpha / len(coverages), two_sided=False)
        return np.asarray(coverages < region.lower)

    def _build_binomial(self, independent_count: float) -> BinomialDistribution:
        return BinomialDistribution(float(self._spec.confidence), max(1, round(independent_count)))
