"""Finite-sample properties of the threshold that determines every half-width."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from pytest_conformal.checks.exact_rank import find_discrepancy
from pytest_conformal.conformal.order_statistics import CoverageGuarantee, calibrate_bin
from pytest_conformal.errors import InputError

pytestmark = pytest.mark.conformal_gate

confidences = st.integers(1, 99).map(lambda percent: Fraction(percent, 100))


@st.composite
def generate_scores(draw):
    """Generate up to 400 scores, with or without ties, at any scale and of either sign."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    row_count = draw(st.integers(1, 400))
    distinct_count = draw(st.sampled_from([1, 3, 20, 2**52]))
    values = rng.integers(distinct_count, size=row_count) / distinct_count
    return (values - draw(st.sampled_from([0, 0.5]))) * 10.0 ** draw(st.integers(-30, 30))


def compute_threshold(scores, confidence):
    try:
        return calibrate_bin(scores[:, None], None, CoverageGuarantee(confidence)).values[0]
    except InputError:  # too few scores for a finite threshold
        return np.inf


@given(generate_scores(), confidences)
@example(np.arange(74.0), Fraction("0.68"))  # a floating-point ceil is one rank too high
@example(np.arange(9.0), Fraction("0.9"))  # the minimum calibration size
@example(np.arange(8.0), Fraction("0.9"))
def test_half_width_equals_brute_force_order_statistic(scores, confidence):
    valid_thresholds = [
        score
        for score in scores
        if Fraction(int((scores <= score).sum()), len(scores) + 1) >= confidence
    ]
    assert compute_threshold(scores, confidence) == min(valid_thresholds, default=np.inf)


@given(generate_scores(), confidences)
@example(np.arange(24.0), Fraction("0.56"))  # MAPIE is one rank higher in these two examples
@example(np.arange(149.0), Fraction("0.82"))
def test_half_width_matches_mapie(scores, confidence):
    scores = np.resize(scores, max(len(scores), int(confidence / (1 - confidence)) + 1))
    guarantee = CoverageGuarantee(confidence)
    calibration = calibrate_bin(scores[:, None], None, guarantee)
    allowed_thresholds = [calibration.values[0]]
    if ((len(scores) + 1) * confidence).denominator == 1:
        allowed_thresholds.append([*sorted(scores), np.inf][calibration.rank])
    assert calibration.mapie_thresholds[0] in allowed_thresholds
    assert find_discrepancy(calibration, guarantee) is None


@given(st.integers(1, 12), confidences, st.integers(0, 2**32))
def test_leave_one_out_coverage_is_rank_over_n_plus_one(row_count, confidence, seed):
    scores = np.random.default_rng(seed).permutation(row_count + 1).astype(float)
    covered_count = sum(
        score <= compute_threshold(np.delete(scores, index), confidence)
        for index, score in enumerate(scores)
    )
    assert covered_count == next(
        rank for rank in range(row_count + 2) if Fraction(rank, row_count + 1) >= confidence
    )


@given(generate_scores(), confidences, confidences)
def test_half_width_is_nondecreasing_in_confidence(scores, first_confidence, second_confidence):
    lower, upper = sorted([first_confidence, second_confidence])
    assert compute_threshold(scores, lower) <= compute_threshold(scores, upper)


@given(generate_scores(), confidences, st.integers(0, 2**32))
def test_half_width_is_invariant_to_row_order(scores, confidence, seed):
    shuffled_scores = np.random.default_rng(seed).permutation(scores)
    assert compute_threshold(shuffled_scores, confidence) == compute_threshold(scores, confidence)
