import math
from fractions import Fraction
from itertools import combinations

import numpy as np
import pytest

from pytest_conformal.stats.group_permutation import (
    GroupPermutationTest,
    PooledScores,
    can_permute_groups,
)


def list_permutations(group_count, calibration_group_count):
    subsets = combinations(range(group_count), calibration_group_count)
    return np.array([np.isin(range(group_count), subset) for subset in subsets])


def compute_reference_threshold(scores, group_ids, confidence, is_new_group):
    """Accumulate each row's weight in exact arithmetic."""
    group_sizes = np.bincount(group_ids)
    required_weight = confidence * (1 + len(set(group_ids) if is_new_group else group_ids))
    cumulative_weight = 0
    for score, group_id in sorted(zip(scores, group_ids, strict=True)):
        cumulative_weight += Fraction(1, int(group_sizes[group_id])) if is_new_group else 1
        if cumulative_weight >= required_weight:
            return score
    return math.inf


def compute_reference_coverages(pools, permutation, confidence, is_new_group=False):
    counts = np.zeros(3)
    for pool in pools:
        calibration_mask = permutation[pool.group_ids]
        threshold = compute_reference_threshold(
            pool.scores[calibration_mask],
            pool.group_ids[calibration_mask],
            confidence,
            is_new_group,
        )
        scores = pool.scores[~calibration_mask]
        counts += (scores <= threshold).sum(), (scores < threshold).sum(), len(scores)
    return counts[:2] / counts[2]


@pytest.mark.parametrize("is_new_group", [False, True])
@pytest.mark.parametrize("bin_count", [1, 3])
@pytest.mark.parametrize("decimals", [0, 12])
def test_coverages_match_brute_force_for_every_permutation(rng, is_new_group, bin_count, decimals):
    group_ids = np.repeat(np.arange(8), [1, 30, 7, 12, 2, 19, 40, 5])
    scores = np.abs(rng.normal(size=8)[group_ids] + rng.normal(size=len(group_ids))).round(decimals)
    bin_indices = rng.integers(bin_count, size=len(group_ids))
    pools = [
        PooledScores(scores[bin_indices == index], group_ids[bin_indices == index])
        for index in range(bin_count)
    ]
    permutations, confidence = list_permutations(8, 4), Fraction("0.75")
    permutation_test = GroupPermutationTest(4, 4, confidence, is_new_group)
    actual = permutation_test.compute_coverages(pools, permutations)
    expected = [
        compute_reference_coverages(pools, permutation, confidence, is_new_group)
        for permutation in permutations
    ]
    np.testing.assert_allclose(np.transpose(actual), expected)


def test_rejection_rate_over_all_assignments_is_at_most_family_alpha(rng):
    confidence, family_alpha = Fraction("0.8"), 0.1
    group_ids = np.repeat(np.arange(9), rng.integers(15, 26, 9))
    group_effects = rng.normal(size=(2, 9))[:, group_ids]
    output_scores = np.abs(group_effects + rng.normal(size=(2, len(group_ids))))
    permutation_test, rejections = GroupPermutationTest(4, 5, confidence), []
    for permutation in list_permutations(9, 4):
        renumbered_ids = np.argsort(np.argsort(~permutation, kind="stable"))[group_ids]
        outputs = [[PooledScores(scores, renumbered_ids)] for scores in output_scores]
        region = permutation_test.compute_region(outputs, [True, True], family_alpha / 2)
        coverages, strict_coverages = np.transpose(
            [compute_reference_coverages(pools, np.arange(9) < 4, confidence) for pools in outputs]
        )
        rejections.append(coverages.min() < region.lower or strict_coverages.max() > region.upper)
    assert family_alpha / 2 < np.mean(rejections) <= family_alpha


def simulate_region(rng, calibration_sizes, test_sizes, test_scales=(1,)):
    """Return the one-sided region for random scores, with one output per test scale."""
    group_sizes = calibration_sizes + test_sizes
    group_ids = np.repeat(np.arange(len(group_sizes)), group_sizes)
    output_scores = np.abs(rng.normal(size=(len(test_scales), len(group_ids))))
    output_scores[:, group_ids >= len(calibration_sizes)] *= np.array(test_scales)[:, None]
    outputs = [[PooledScores(scores, group_ids)] for scores in output_scores]
    permutation_test = GroupPermutationTest(
        len(calibration_sizes), len(test_sizes), Fraction("0.9")
    )
    return permutation_test.compute_region(outputs, [False] * len(outputs), 0.005)


def test_too_few_permutations_cannot_reject(rng):
    assert simulate_region(rng, [50] * 3, [50] * 3).lower == 0


def test_output_with_small_test_scores_does_not_reduce_power_for_others(rng):
    assert simulate_region(rng, [50] * 4, [50] * 8, test_scales=(1, 0.05)).lower > 0.75


def test_permutation_requires_similar_group_sizes_and_bounded_group_count():
    assert can_permute_groups(np.full(4, 50), np.full(8, 70))
    assert not can_permute_groups(np.full(4, 500), np.full(8, 20))
    assert not can_permute_groups(np.full(4_000, 5), np.full(8, 5))
