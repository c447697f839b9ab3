"""An exact coverage test on one row per group, if groups cannot be permuted (arXiv 1809.07441).

Rows of different groups are independent, so the subsample follows `CoverageDistribution`.
"""

from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from pytest_conformal.arrays import BoolArray, FloatArray, IntArray, iter_blocks
from pytest_conformal.stats.acceptance import (
    AcceptanceRegion,
    RejectionSide,
    compute_cell_mean_region,
    compute_exact_region,
    find_undercovered_cells,
)
from pytest_conformal.stats.coverage_counts import CoverageCounts
from pytest_conformal.stats.coverage_distribution import CoverageDistribution, count_test_rows
from pytest_conformal.stats.rank import compute_conformal_rank, select_order_statistics
from pytest_conformal.stats.tails import (
    can_tails_overlap,
    compute_coverage_rank,
    compute_tail_confidence,
    reduce_all_tails,
)

_METHOD = "exact beta-binomial test on one row per group"


@dataclass(frozen=True)
class ScoreSample:
    """The scores of one table, or of a row sample that was selected independently of them."""

    values: FloatArray  # (rows, cells * tails)
    group_ids: IntArray | None = None
    bin_indices: IntArray | None = None
    duplication_factor: float = 1.0
    tail_count: int = 1

    def select_independent_rows(self, rng: np.random.Generator) -> ScoreSample:
        """Select one row per distinct group, invariant to row order and group numbering."""
        if self.group_ids is None and self.duplication_factor == 1:
            return self
        row_sums = self.values[:, :: self.tail_count].sum(axis=1)
        # A stable sort is several times slower, and matters only if tied rows can differ.
        needs_stable_sort = self.bin_indices is not None or self.values.shape[1] > 1
        order = np.argsort(row_sums, stable=needs_stable_sort)
        if self.group_ids is None:
            row_indices = self._skip_duplicates(order)
        else:
            # Narrow integer types sort faster.
            group_ids = self.group_ids.astype(np.min_scalar_type(self.group_ids.max()))
            order = order[np.argsort(group_ids[order], kind="stable")]
            group_sizes = np.bincount(group_ids)
            group_sizes = group_sizes[group_sizes > 0]
            group_starts = np.cumsum(group_sizes) - group_sizes
            group_sums = np.add.reduceat(row_sums[order], group_starts)
            groups = self._skip_duplicates(np.argsort(group_sums, kind="stable"))
            row_indices = order[group_starts[groups] + rng.integers(group_sizes[groups])]
        bin_indices = None if self.bin_indices is None else self.bin_indices[row_indices]
        return ScoreSample(self.values[row_indices], None, bin_indices, tail_count=self.tail_count)

    def get_bin_scores(self, bin_index: int) -> FloatArray:
        if self.bin_indices is None:
            return self.values
        return self.values[self.bin_indices == bin_index]

    def _skip_duplicates(self, order: IntArray) -> IntArray:
        """Keep one index per `duplication_factor`. Sorting has made duplicates adjacent."""
        return order[np.arange(0, len(order), self.duplication_factor).astype(int)]


@dataclass(frozen=True)
class GroupSubsampleResult:
    counts: CoverageCounts  # of the test subsample, at the calibration subsample's threshold
    region: AcceptanceRegion
    undercovered_mask: BoolArray  # a separate per-cell test at the same alpha

    def find_rejection_side(self, split_counts: CoverageCounts) -> RejectionSide | None:
        """Reject only if the full split agrees, so that subsampling alone causes no failure."""
        side = self.region.find_rejection_side(self.counts)
        return side if side == self.region.find_rejection_side(split_counts) else None


def run_group_subsample_test(
    calibration: ScoreSample,
    test: ScoreSample,
    confidence: Fraction,
    alpha: float,
    two_sided: bool,
    seed: int,
) -> GroupSubsampleResult:
    """Recalibrate and test on one row per group.

    `seed` must be a hash of the calibration data: a constant always selects the same ranks.
    """
    rng = np.random.default_rng(seed)
    calibration, test = calibration.select_independent_rows(rng), test.select_independent_rows(rng)
    column_count, tail_count = test.values.shape[1], test.tail_count
    cell_count = column_count // tail_count
    tail_confidence = compute_tail_confidence(confidence, tail_count)
    distributions, covered_counts, tie_count = [], np.zeros(cell_count, dtype=int), 0
    for bin_index in [0] if test.bin_indices is None else np.unique(test.bin_indices).tolist():
        calibration_scores = calibration.get_bin_scores(bin_index)
        test_scores = test.get_bin_scores(bin_index)
        calibration_size = len(calibration_scores)
        # The distribution is exact for any rank, so clipping the rank keeps the test valid.
        rank = min(compute_conformal_rank(calibration_size, tail_confidence), calibration_size)
        if (coverage_rank := compute_coverage_rank([rank] * tail_count, calibration_size)) < 1:
            continue
        ranks = np.full(column_count, rank)
        thresholds = np.concatenate(
            [
                select_order_statistics(calibration_scores[:, block], ranks[block])
                for block in iter_blocks(column_count, calibration_size)
            ]
        )
        two_sided = two_sided and not can_tails_overlap(thresholds, tail_count)
        covered_mask = reduce_all_tails(test_scores <= thresholds, tail_count)
        strict_mask = reduce_all_tails(test_scores < thresholds, tail_count)
        covered_counts += covered_mask.sum(axis=0)
        tie_count += int(np.count_nonzero(covered_mask & ~strict_mask))
        distributions.append(
            CoverageDistribution(calibration_size, coverage_rank, len(test_scores))
        )
    if not distributions:
        return GroupSubsampleResult(
            CoverageCounts(1, 1),
            AcceptanceRegion(0.0, 1.0, _METHOD),
            np.zeros(cell_count, dtype=bool),
        )
    total_count = cell_count * count_test_rows(distributions)
    compute_region = compute_exact_region if cell_count == 1 else compute_cell_mean_region
    return GroupSubsampleResult(
        CoverageCounts(int(covered_counts.sum()), total_count, tie_count),
        replace(compute_region(distributions, alpha, two_sided), method=_METHOD),
        find_undercovered_cells(covered_counts, distributions, alpha),
    )
