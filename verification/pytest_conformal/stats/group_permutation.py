"""An exact coverage test that permutes groups between calibration and test, and recalibrates.

A permutation is a boolean row that is true for the groups assigned to calibration. The first one
is always the observed assignment.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import combinations

import numpy as np

from pytest_conformal.arrays import BoolArray, FloatArray, IntArray
from pytest_conformal.stats.acceptance import AcceptanceRegion
from pytest_conformal.stats.independence import compute_effective_size_from_scores
from pytest_conformal.stats.rank import compute_conformal_rank, compute_finite_threshold
from pytest_conformal.stats.tails import compute_tail_confidence

# The cost is O(groups * permutations). With more groups, the subsample test has enough power.
_MAX_GROUP_COUNT = 2_000
_MAX_GROUP_SIZE_RATIO = 2
_MIN_SAMPLED_PERMUTATIONS = 2_000
_MAX_PERMUTATIONS = 50_000
_PERMUTATION_BATCH_SIZE = 1_000
_ROUNDING_TOLERANCE = 1e-12
# Test scores are rescaled if at most this fraction of permutations exceeds the observed coverage.
_RESCALING_P_VALUE = 0.05


@dataclass(frozen=True)
class PooledScores:
    """Calibration and test scores that share a threshold. Calibration group ids come first."""

    scores: FloatArray  # (rows,), or (rows, 2) under `tails: equal`
    group_ids: IntArray


def can_permute_groups(calibration_group_sizes: IntArray, test_group_sizes: IntArray) -> bool:
    """Require similar group sizes: mixing small and large groups understates the variance."""
    table_sizes = calibration_group_sizes, test_group_sizes
    mean_sizes = [sizes[sizes > 0].mean() for sizes in table_sizes]
    group_count = sum(np.count_nonzero(sizes) for sizes in table_sizes)
    return bool(
        group_count <= _MAX_GROUP_COUNT
        and max(mean_sizes) <= _MAX_GROUP_SIZE_RATIO * min(mean_sizes)
    )


@dataclass(frozen=True)
class GroupPermutationTest:
    calibration_group_count: int
    test_group_count: int
    confidence: Fraction
    is_new_group: bool = False  # weight groups equally, as the `new-run` guarantee does

    def compute_region(
        self, outputs: Sequence[Sequence[PooledScores]], two_sided: Sequence[bool], alpha: float
    ) -> AcceptanceRegion:
        """Return one region for all outputs, from each permutation's minimum and maximum coverage.

        Each output has one pool per bin, and adds `alpha` to the family-wise error rate.
        """
        family_alpha = alpha * len(outputs)
        permutations = self._generate_permutations(family_alpha)
        permutation_count = len(permutations)
        # Permutations are few and undercoverage is the worse error, so its tail gets most of alpha.
        upper_tail_count = math.floor(alpha * sum(two_sided) / 4 * permutation_count + 1e-9)
        lower_tail_count = math.floor(family_alpha * permutation_count + 1e-9) - upper_tail_count
        minima, maxima = np.ones(permutation_count), np.zeros(permutation_count)
        for pools, is_two_sided in zip(outputs, two_sided, strict=True):
            tail_test, tails = self._split_tails(pools)
            coverages, strict_coverages = tail_test._combine_tails(tails, permutations)
            if is_two_sided:
                maxima = np.maximum(maxima, strict_coverages)
            if np.mean(coverages > coverages[0]) <= _RESCALING_P_VALUE:
                rescaled = [[*map(tail_test._rescale_test_scores, tail)] for tail in tails]
                coverages, _ = tail_test._combine_tails(rescaled, permutations)
            minima = np.minimum(minima, coverages)
        center = float(self.confidence)
        ratios = self._compute_standard_error_ratios(outputs, permutations)
        minima, maxima = (
            np.sort(center + (extrema - center) * ratios) for extrema in (minima, maxima)
        )
        lower, upper = 0.0, 1.0
        if lower_tail_count:
            lower = max(0.0, float(minima[lower_tail_count]) - _ROUNDING_TOLERANCE)
        if upper_tail_count:
            upper = min(1.0, float(maxima[-1 - upper_tail_count]) + _ROUNDING_TOLERANCE)
        method = f"exact permutation test on groups ({permutation_count:,} permutations)"
        return AcceptanceRegion(lower, upper, method)

    def compute_coverages(
        self, pools: Sequence[PooledScores], permutations: BoolArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return each permutation's fractions of test scores <= and < its threshold."""
        counts = sum(
            np.concatenate(list(self._iter_counts(pool, permutations)), axis=1) for pool in pools
        )
        covered_counts, strict_counts, total_counts = np.asarray(counts)
        return covered_counts / total_counts, strict_counts / total_counts

    def _split_tails(
        self, pools: Sequence[PooledScores]
    ) -> tuple[GroupPermutationTest, list[Sequence[PooledScores]]]:
        """Return the test at the level of one tail, and the pools of each tail."""
        if pools[0].scores.ndim == 1:
            return self, [pools]
        tail_test = replace(self, confidence=compute_tail_confidence(self.confidence, 2))
        return tail_test, [
            [replace(pool, scores=pool.scores[:, tail]) for pool in pools] for tail in range(2)
        ]

    def _combine_tails(
        self, tails: Sequence[Sequence[PooledScores]], permutations: BoolArray
    ) -> FloatArray:
        """Return `compute_coverages` of the interval, whose misses are those of all tails."""
        coverages = [self.compute_coverages(pools, permutations) for pools in tails]
        return np.asarray(np.sum(coverages, axis=0) - (len(tails) - 1))

    def _compute_standard_error_ratios(
        self, outputs: Sequence[Sequence[PooledScores]], permutations: BoolArray
    ) -> FloatArray:
        """Return the observed assignment's standard error divided by each permutation's.

        The test is exact with or without this studentization. It adapts the region to the observed
        assignment, whose group sizes may be atypical.
        """
        group_ids = np.concatenate([pool.group_ids for pool in outputs[0]])
        row_count = len(group_ids)
        sizes = np.bincount(group_ids, minlength=permutations.shape[1]).astype(float)
        design_effect = np.mean(
            [
                row_count
                / compute_effective_size_from_scores(
                    np.concatenate([pool.scores for pool in pools]), group_ids, test.confidence
                )
                for test, tails in map(self._split_tails, outputs)
                for pools in tails
            ]
        )
        correlation = min(1.0, (design_effect - 1) / max(sizes @ sizes / row_count - 1, 1))
        group_variances = sizes * (1 + (sizes - 1) * correlation)
        variances = sum(
            np.einsum("pg,g->p", mask, group_variances) / np.einsum("pg,g->p", mask, sizes) ** 2
            for mask in (permutations, ~permutations)
        )
        return np.asarray(np.sqrt(np.asarray(variances)[0] / variances))

    def _generate_permutations(self, family_alpha: float) -> BoolArray:
        """Enumerate all assignments if there are few enough, and otherwise sample them."""
        calibration_count = self.calibration_group_count
        group_count = calibration_count + self.test_group_count
        sample_count = min(
            max(_MIN_SAMPLED_PERMUTATIONS, math.ceil(20 / family_alpha)), _MAX_PERMUTATIONS
        )
        if math.comb(group_count, calibration_count) <= sample_count:
            group_indices = np.array(list(combinations(range(group_count), calibration_count)))
            permutations = np.zeros((len(group_indices), group_count), dtype=bool)
            np.put_along_axis(permutations, group_indices, True, axis=1)
            return permutations
        permutations = np.tile(np.arange(group_count) < calibration_count, (sample_count, 1))
        permutations[1:] = np.random.default_rng(0).permuted(permutations[1:], axis=1)
        return permutations

    def _iter_counts(self, pool: PooledScores, permutations: BoolArray) -> Iterator[FloatArray]:
        """Yield the covered, strictly covered and total test counts, as (3, batch size) arrays."""
        index = _ScoreIndex(pool, permutations.shape[1])
        row_count, candidate_thresholds = len(index.scores), np.append(index.scores, np.inf)
        for start in range(0, len(permutations), _PERMUTATION_BATCH_SIZE):
            calibration_indicators = permutations[start : start + _PERMUTATION_BATCH_SIZE]
            calibration_weights = calibration_indicators.astype(float)
            positions = index.find_weighted_quantiles(
                *self._compute_quantile_weights(calibration_weights, index.group_sizes)
            )
            thresholds = candidate_thresholds[np.minimum(positions, row_count)]
            test_weights = 1 - calibration_weights
            covered_stops = np.searchsorted(index.scores, thresholds, "right")
            strict_stops = np.searchsorted(index.scores, thresholds, "left")
            yield np.stack(
                [
                    index.compute_prefix_weights(test_weights, covered_stops),
                    index.compute_prefix_weights(test_weights, strict_stops),
                    test_weights @ index.group_sizes,
                ]
            )

    def _compute_quantile_weights(
        self, calibration_weights: FloatArray, group_sizes: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the row weight in each group, and the cumulative weight at the threshold."""
        if self.is_new_group:
            group_counts = calibration_weights @ (group_sizes > 0)
            target_weights = float(self.confidence) * (group_counts + 1) - 1e-9
            return calibration_weights / np.maximum(group_sizes, 1), target_weights
        row_counts, inverse = np.unique(calibration_weights @ group_sizes, return_inverse=True)
        ranks = [compute_conformal_rank(int(count), self.confidence) for count in row_counts]
        return calibration_weights, np.array(ranks, dtype=float)[inverse]

    def _rescale_test_scores(self, pool: PooledScores) -> PooledScores:
        """Scale small test scores up to the calibration scale, or they widen the shared region."""
        test_mask = pool.group_ids >= self.calibration_group_count
        if not test_mask.any():
            return pool
        scores = pool.scores - min(0.0, pool.scores.min())
        test_threshold = compute_finite_threshold(scores[test_mask], self.confidence)
        calibration_threshold = compute_finite_threshold(scores[~test_mask], self.confidence)
        if test_threshold >= calibration_threshold:
            return pool
        if test_threshold == 0:
            return replace(pool, scores=np.zeros_like(scores))
        factor = calibration_threshold / test_threshold
        return replace(pool, scores=np.where(test_mask, scores * factor, scores))


class _ScoreIndex:
    """Sorted scores with per-group prefix counts by block, so that all permutations share a sort.

    In both methods, `weights` has shape (permutations, groups) and applies to each row of a group.
    """

    def __init__(self, pool: PooledScores, group_count: int) -> None:
        order = np.argsort(pool.scores)
        self.scores = pool.scores[order]
        row_count = len(order)
        self._block_size = max(4, math.isqrt(row_count) // 3)
        block_count = row_count // self._block_size + 1
        self._group_ids = np.zeros((block_count, self._block_size), dtype=np.int32)
        self._group_ids.flat[:row_count] = pool.group_ids[order]
        next_blocks = np.arange(row_count) // self._block_size + 1
        flat_indices = next_blocks * group_count + self._group_ids.flat[:row_count]
        counts = np.bincount(flat_indices, minlength=(block_count + 1) * group_count)
        # Shape (blocks + 1, groups).
        self._prefix_counts = np.cumsum(counts.reshape(-1, group_count), axis=0, dtype=float)
        self.group_sizes: FloatArray = self._prefix_counts[-1]

    def find_weighted_quantiles(self, weights: FloatArray, targets: FloatArray) -> IntArray:
        """Find where each cumulative weight reaches its target, or an index past the last score."""
        prefix_weights = weights @ self._prefix_counts.T
        blocks = np.minimum(
            (prefix_weights[:, 1:] < targets[:, None]).sum(axis=1), len(self._group_ids) - 1
        )
        block_weights = np.take_along_axis(weights, self._group_ids[blocks], axis=1).cumsum(axis=1)
        remainders = targets - prefix_weights[np.arange(len(blocks)), blocks]
        offsets = (block_weights < remainders[:, None]).sum(axis=1)
        return np.asarray(blocks * self._block_size + offsets)

    def compute_prefix_weights(self, weights: FloatArray, stops: IntArray) -> FloatArray:
        """Return each permutation's total weight of `scores[:stop]`."""
        blocks, offsets = np.divmod(stops, self._block_size)
        partial_weights = np.take_along_axis(weights, self._group_ids[blocks], axis=1)
        partial_weights *= np.arange(self._block_size) < offsets[:, None]
        full_block_weights = np.einsum("pg,pg->p", weights, self._prefix_counts[blocks])
        return np.asarray(full_block_weights + partial_weights.sum(axis=1))
