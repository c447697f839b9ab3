from fractions import Fraction

import numpy as np
import pytest
from scipy.special import ndtr

from pytest_conformal.conformal.density_ratio import estimate_density_ratios
from pytest_conformal.stats.covariate_shift import compute_kish_size, compute_weighted_rank
from pytest_conformal.stats.rank import compute_conformal_rank

CONFIDENCE = Fraction(9, 10)


@pytest.mark.parametrize("confidence", ["0.56", "0.68", "0.82", "0.9", "0.999"])
def test_equal_weights_give_conformal_rank(confidence):
    for row_count in range(1, 200):
        scores, weights = np.arange(row_count), np.full(row_count, 0.3)
        rank = compute_weighted_rank(scores, weights, Fraction(confidence))
        assert rank == compute_conformal_rank(row_count, Fraction(confidence))


def test_weighting_restores_coverage_under_known_shift(rng):
    calibration, target = rng.normal(size=(3_000, 2)), rng.normal([1, 0], size=(2_000, 2))
    scores = np.abs(rng.normal(size=3_000)) * np.exp(calibration[:, 0] / 2)
    ratios = estimate_density_ratios(calibration, target)
    unweighted_coverage, weighted_coverage = (
        np.mean(2 * ndtr(np.sort(scores)[rank - 1] / np.exp(target[:, 0] / 2)) - 1)
        for rank in (2_701, compute_weighted_rank(scores, ratios.calibration, CONFIDENCE))
    )
    assert unweighted_coverage < 0.79
    assert weighted_coverage == pytest.approx(0.9, abs=0.025)
    # The true ratios have an effective size of 3,000 / e. Estimation noise reduces it.
    assert 0.5 < compute_kish_size(ratios.calibration) / (3_000 / np.e) < 1
    assert ratios.compute_out_of_support_fraction(CONFIDENCE) < 0.02


@pytest.mark.parametrize("shifted_fraction", [0.2, 1])
def test_out_of_support_fraction_matches_shifted_fraction(rng, shifted_fraction):
    calibration, target = rng.uniform(size=(2, 1_000, 3))
    target[: int(1_000 * shifted_fraction), 0] += 1
    ratios = estimate_density_ratios(calibration, target)
    actual = ratios.compute_out_of_support_fraction(CONFIDENCE)
    assert actual == pytest.approx(shifted_fraction, abs=0.03)


def test_ratios_are_invariant_to_row_order_and_group_numbering(rng):
    calibration, target = rng.normal(size=(2, 300, 2))
    calibration[::7, 0] = np.nan
    order, group_ids = rng.permutation(300), np.arange(300) // 10
    original = estimate_density_ratios(calibration, target, None, group_ids)
    shuffled = estimate_density_ratios(
        calibration[order], target[order], None, 29 - group_ids[order]
    )
    assert np.array_equal(original.calibration[order], shuffled.calibration)
