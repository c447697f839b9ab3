"""Hypothesis tests of a split's coverage, with the method that suits its dependence structure."""

from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from pytest_conformal.arrays import FloatArray, IntArray, take_rows
from pytest_conformal.conformal.binning import group_rows_by_bin
from pytest_conformal.conformal.order_statistics import BinCalibration
from pytest_conformal.records.metrics import BinCoverage
from pytest_conformal.scan.results import ScanResults
from pytest_conformal.stats.acceptance import (
    AcceptanceRegion,
    compute_cell_mean_region,
    compute_exact_region,
)
from pytest_conformal.stats.covariate_shift import (
    build_weighted_distributions,
    compute_conservative_effective_size,
    compute_kish_size,
)
from pytest_conformal.stats.coverage_counts import CoverageCounts
from pytest_conformal.stats.coverage_distribution import CoverageDistribution, NullDistribution
from pytest_conformal.stats.group_permutation import (
    GroupPermutationTest,
    PooledScores,
    can_permute_groups,
)
from pytest_conformal.stats.group_subsample import (
    GroupSubsampleResult,
    ScoreSample,
    run_group_subsample_test,
)
from pytest_conformal.stats.tails import reduce_all_tails

POINT_TEST_METHOD = "exact beta-binomial test on one point per independent row"


@dataclass(frozen=True)
class CoverageTestResult:
    acceptance_region: tuple[float, float]
    method: str
    violation: Literal["low", "high", "bin"] | None
    tested_coverage: float | None = None  # set if the test uses a subsample of the split
    bins: tuple[BinCoverage, ...] = ()  # set if each bin is tested too


class CoverageTest:
    """Tests the null hypothesis that one split is exchangeable with the calibration data."""

    def __init__(self, results: ScanResults, split_name: str) -> None:
        self._spec, self._calibration = results.spec, results.calibration
        self._split = results.splits[split_name]
        self._claims = results.spec.get_claims(split_name)
        self._calibration_duplication = self._calibration.table.duplication_factor
        self._split_duplication = self._split.table.duplication_factor
        self.has_independent_rows = (
            not self._split.is_grouped and self._calibration.group_ids is None
        )

    def run(self, target: str) -> CoverageTestResult:
        """Test a claim that is `exchangeable` or `conservative`."""
        alpha, counts = self.get_alpha(target), self._split.get_unmasked_counts(target)
        distributions = self.build_distributions(target)
        # The threshold of all points has no known distribution, but that of one point per row has.
        is_pointwise = self._spec.is_pointwise(target)
        if not is_pointwise and (self.has_independent_rows or self._calibration.shift):
            if len(distributions) <= 1:
                return _compare_counts(self._compute_region(target, distributions, alpha), counts)
            # Half of alpha goes to the overall test, and half to the per-bin tests.
            result = _compare_counts(self._compute_region(target, distributions, alpha / 2), counts)
            bins = self._test_bins(target, distributions, alpha / 2)
            has_outlier = any(bin_coverage.is_outlier for bin_coverage in bins)
            violation = result.violation or ("bin" if has_outlier else None)
            return replace(result, bins=bins, violation=violation)
        if (
            not is_pointwise
            and self._split.get_units_per_row(target) == 1
            and (region := self._permutation_region)
        ):
            # Correlation within groups never reduces the sampling variability.
            independent_region = self._compute_region(target, distributions, alpha)
            return _compare_counts(region.widen_to(independent_region), counts)
        subsample = self._run_subsample_test(
            target, self._get_calibration_scores(target), self._compute_split_scores(target)
        )
        return CoverageTestResult(
            subsample.region.get_tie_adjusted_bounds(subsample.counts),
            POINT_TEST_METHOD if is_pointwise else subsample.region.method,
            subsample.find_rejection_side(counts),
            subsample.counts.coverage,
        )

    def run_cell_subsample_test(self, output: str) -> GroupSubsampleResult:
        """Run the group subsample test on an array's per-cell scores, whatever its `cover`."""
        scores, sample = self._calibration.scores, self._split.table.sample
        tail_count = self._calibration.get_interval(output).method.score.tail_count
        calibration_scores = ScoreSample(
            scores.scores[output],
            scores.group_ids,
            scores.bin_indices.get(output),
            self._calibration_duplication,
            tail_count,
        )
        if (fit_mask := scores.fit_masks.get(output)) is not None:
            # The scale model was fitted to these rows, so their scores are not exchangeable.
            calibration_scores = take_rows(calibration_scores, np.flatnonzero(~fit_mask))
        split_scores = ScoreSample(
            sample.outputs[output].compute_score_matrix(),
            sample.group_ids,
            self._split.sample_coverage[output].bin_indices,
            self._split_duplication,
            tail_count,
        )
        return self._run_subsample_test(output, calibration_scores, split_scores)

    def get_alpha(self, target: str) -> float:
        """For an array, half of the case's significance level goes to the per-cell tests."""
        is_array = len(self._split.get_target_counts(target).cell_covered_counts) > 0
        return self._spec.case_alpha / (2 if is_array else 1)

    def get_bin_coverages(self, target: str) -> tuple[BinCoverage, ...]:
        output = target if target in self._spec.outputs else next(iter(self._spec.outputs))
        names = self._calibration.predictor.get_bin_names(output)
        return tuple(
            BinCoverage(name, counts.covered_count, counts.total_count)
            for name, counts in zip(
                names, self._split.get_bin_coverage_counts(target), strict=False
            )
        )

    def build_distributions(self, target: str) -> Sequence[NullDistribution]:
        """Return each bin's null distribution for independent rows; for an array, of one cell."""
        bins = self._calibration.targets[target].bins
        row_counts = self._split.get_target_counts(target).bin_row_counts
        if shift := self._calibration.shift:
            return self._build_weighted_distributions(
                bins, row_counts, shift.target.independent_count
            )
        return [
            CoverageDistribution(
                calibration.row_count, calibration.coverage_rank, row_count
            ).deduplicate(self._calibration_duplication, self._split_duplication)
            for calibration, row_count in zip(bins, row_counts.tolist(), strict=True)
        ]

    def _build_weighted_distributions(
        self, bins: list[BinCalibration], row_counts: IntArray, target_sample_size: int
    ) -> list[CoverageDistribution]:
        """An approximation from effective sample sizes, in which a group counts as one row."""
        confidence, calibration_sizes = self._spec.confidence, []
        for calibration in bins:
            missed_fractions = np.concatenate(
                [
                    (~reduce_all_tails(scores < calibration.values, calibration.tail_count)).mean(1)
                    for scores in calibration.iter_score_blocks()
                ]
            )
            effective_size = compute_conservative_effective_size(
                np.asarray(calibration.weights), missed_fractions, calibration.group_ids, confidence
            )
            calibration_sizes.append(effective_size / self._calibration_duplication)
        test_sizes = row_counts / self._split_duplication
        if self._split.is_grouped:
            group_count = compute_kish_size(self._split.counts.group_row_counts.astype(float))
            test_sizes = row_counts * group_count / row_counts.sum()
        return build_weighted_distributions(
            calibration_sizes, test_sizes.tolist(), target_sample_size, confidence
        )

    def _run_subsample_test(
        self, target: str, calibration_scores: ScoreSample, split_scores: ScoreSample
    ) -> GroupSubsampleResult:
        seed = int(self._calibration.scores.row_hashes.sum())
        alpha, two_sided = self.get_alpha(target), self._is_two_sided(target)
        return run_group_subsample_test(
            calibration_scores, split_scores, self._spec.confidence, alpha, two_sided, seed
        )

    def _is_two_sided(self, target: str) -> bool:
        may_overcover = self._calibration.targets[target].may_overcover
        return self._claims[target].kind == "exchangeable" and not may_overcover

    def _compute_region(
        self, target: str, distributions: Sequence[NullDistribution], alpha: float
    ) -> AcceptanceRegion:
        is_per_row = self._split.get_units_per_row(target) == 1
        compute_region = compute_exact_region if is_per_row else compute_cell_mean_region
        region = compute_region(distributions, alpha, self._is_two_sided(target))
        if self._calibration.shift:
            return replace(region, method="approximate test with estimated weights")
        return region

    def _test_bins(
        self, target: str, distributions: Sequence[NullDistribution], alpha: float
    ) -> tuple[BinCoverage, ...]:
        """Test each nonempty bin, with a Bonferroni correction."""
        bin_counts, tested_bins = self._split.get_bin_coverage_counts(target), []
        nonempty_count = sum(bool(counts.total_count) for counts in bin_counts)
        for bin_coverage, distribution, counts in zip(
            self.get_bin_coverages(target), distributions, bin_counts, strict=True
        ):
            if counts.total_count:
                region = self._compute_region(target, [distribution], alpha / nonempty_count)
                bin_coverage = replace(
                    bin_coverage,
                    acceptance_region=region.get_tie_adjusted_bounds(counts),
                    is_outlier=bool(region.find_rejection_side(counts)),
                )
            tested_bins.append(bin_coverage)
        return tuple(tested_bins)

    def _get_calibration_scores(self, target: str) -> ScoreSample:
        calibration, group_ids = self._calibration.targets[target], self._calibration.group_ids
        if group_ids is not None:
            group_ids = calibration.select_calibration_rows(group_ids)
        bin_scores = [bin_calibration.get_scores() for bin_calibration in calibration.bins]
        duplication_factor, tail_count = self._calibration_duplication, calibration.tail_count
        if len(bin_scores) == 1:
            return ScoreSample(bin_scores[0], group_ids, None, duplication_factor, tail_count)
        row_counts = [bin_calibration.row_count for bin_calibration in calibration.bins]
        bin_indices = np.repeat(range(len(row_counts)), row_counts)
        return ScoreSample(
            np.concatenate(bin_scores), group_ids, bin_indices, duplication_factor, tail_count
        )

    def _compute_split_scores(self, target: str) -> ScoreSample:
        """Score the split's sample, which has all rows unless the split is large."""
        sample, calibration = self._split.table.sample, self._calibration.targets[target]
        scores = calibration.compute_target_scores(
            {
                name: sample.outputs[name].compute_score_matrix()
                for name in calibration.target.outputs
            }
        )
        bin_indices = self._split.sample_coverage[target].bin_indices
        return ScoreSample(
            scores, sample.group_ids, bin_indices, self._split_duplication, calibration.tail_count
        )

    @cached_property
    def _permutation_region(self) -> AcceptanceRegion | None:
        """One region for all targets, since the number of distinct permutations is limited."""
        targets = [
            target
            for target, claim in self._claims.items()
            if claim.is_statistical and self._split.get_units_per_row(target) == 1
        ]
        score_pairs = [
            (self._get_calibration_scores(target), self._compute_split_scores(target))
            for target in targets
        ]
        calibration_ids, split_ids = (scores.group_ids for scores in score_pairs[0])
        if (
            calibration_ids is None
            or split_ids is None
            or max(self._calibration_duplication, self._split_duplication) > 1
            or not can_permute_groups(np.bincount(calibration_ids), np.bincount(split_ids))
        ):
            return None
        calibration_groups, split_groups = np.unique(calibration_ids), np.unique(split_ids)
        # A target that reserves groups for fitting has a different set of permutations.
        if not all(
            np.array_equal(np.unique(np.asarray(scores.group_ids)), calibration_groups)
            for scores, _ in score_pairs
        ):
            return None
        pooled_scores = [
            _pool_scores(*pair, calibration_groups, split_groups) for pair in score_pairs
        ]
        test = GroupPermutationTest(
            len(calibration_groups),
            len(split_groups),
            self._spec.confidence,
            self._calibration.guarantee.per_group,
        )
        two_sided = [self._is_two_sided(target) for target in targets]
        return test.compute_region(pooled_scores, two_sided, min(map(self.get_alpha, targets)))


def _compare_counts(region: AcceptanceRegion, counts: CoverageCounts) -> CoverageTestResult:
    return CoverageTestResult(
        region.get_tie_adjusted_bounds(counts), region.method, region.find_rejection_side(counts)
    )


def _pool_scores(
    calibration: ScoreSample,
    split: ScoreSample,
    calibration_groups: IntArray,
    split_groups: IntArray,
) -> list[PooledScores]:
    """Concatenate both samples for each bin, numbering the calibration's groups first."""
    assert calibration.group_ids is not None
    assert split.group_ids is not None
    scores: FloatArray = np.concatenate([calibration.values, split.values])
    scores = scores[:, 0] if split.tail_count == 1 else scores
    group_ids = np.append(
        np.searchsorted(calibration_groups, calibration.group_ids),
        len(calibration_groups) + np.searchsorted(split_groups, split.group_ids),
    )
    if calibration.bin_indices is None or split.bin_indices is None:
        return [PooledScores(scores, group_ids)]
    bin_indices = np.concatenate([calibration.bin_indices, split.bin_indices])
    return [
        PooledScores(scores[rows], group_ids[rows])
        for rows in group_rows_by_bin(bin_indices, int(bin_indices.max()) + 1)
    ]
