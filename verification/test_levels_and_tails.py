"""The interval of each confidence level and each tail, against exact ranks found by counting."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_conformal.conformal.calibration import CalibrationScores, Target, calibrate_target
from pytest_conformal.conformal.grid import Grid
from pytest_conformal.conformal.order_statistics import CoverageGuarantee
from pytest_conformal.conformal.scores import get_score
from pytest_conformal.errors import InputError

pytestmark = pytest.mark.conformal_gate

levels = st.integers(11, 95).map(lambda percent: Fraction(percent, 100))
all_tails = st.sampled_from(["symmetric", "equal", "upper", "lower"])


@st.composite
def generate_errors(draw, distinct_counts=(1, 3, 20, 2**20)):
    """Generate biased errors of shape (rows, cells). They are integers, so arithmetic is exact."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = draw(st.integers(1, 60)), draw(st.integers(1, 3))
    distinct_count = draw(st.sampled_from(distinct_counts))
    return rng.integers(distinct_count, size=shape) - float(draw(st.integers(0, distinct_count)))


def compute_bounds(errors, tails, level, score_name="absolute"):
    """Return the bounds of each cell around a prediction of 0, and the rank of their coverage."""
    score, zeros = get_score(score_name, tails=tails), np.zeros_like(errors)
    components = {"prediction": zeros, "std": zeros + 4, "lower": zeros - 2, "upper": zeros + 2}
    prediction = score.build_prediction(components, {}, Grid())
    matrix = score.compute_scores(prediction, errors).reshape(len(errors), -1)
    row_hashes = np.arange(len(errors), dtype=np.uint64)
    table = CalibrationScores({"y": matrix}, {}, {"y": []}, None, row_hashes, {}, None, {})
    try:
        calibrated = calibrate_target(
            Target(("y",), {}, {"y": tails}), table, CoverageGuarantee(level), level
        )
    except InputError:  # too few rows for a finite threshold
        return np.full(errors.shape[1], -np.inf), np.full(errors.shape[1], np.inf), len(errors) + 1
    thresholds = calibrated.build_output_thresholds("y").select(prediction)
    lower, upper = score.compute_bounds(prediction, thresholds)
    return lower[0], upper[0], calibrated.bins[0].coverage_rank


def find_upper_bound(values, level):
    counts = (values[:, None] >= values).sum(axis=1).tolist()
    is_sufficient = [Fraction(count, len(values) + 1) >= level for count in counts]
    return min(values[is_sufficient], default=np.inf)


@given(
    generate_errors(), all_tails, levels, st.sampled_from(["absolute", "normalized", "quantile"])
)
def test_bounds_equal_brute_force_order_statistics(errors, tails, level, score_name):
    lower, upper, _ = compute_bounds(errors, tails, level, score_name)
    tail_level = (1 + level) / 2 if tails == "equal" else level
    for cell, values in enumerate(errors.T):
        below, above = (abs(values),) * 2 if tails == "symmetric" else (-values, values)
        assert lower[cell] == (
            -np.inf if tails == "upper" else -find_upper_bound(below, tail_level)
        )
        assert upper[cell] == (np.inf if tails == "lower" else find_upper_bound(above, tail_level))


@given(generate_errors(distinct_counts=[2**40]), all_tails, levels)
def test_leave_one_out_coverage_equals_coverage_rank(errors, tails, level):
    """Each row is equally likely to be the new one, so this is the exact marginal coverage."""
    errors, covered_count = np.vstack([errors[:25, :1], [[0.5]]]), 0
    for index, (error,) in enumerate(errors):
        lower, upper, rank = compute_bounds(np.delete(errors, index, axis=0), tails, level)
        covered_count += bool(lower[0] <= error <= upper[0])
    assert covered_count == rank >= level * len(errors)


@given(generate_errors(), all_tails, levels, levels)
def test_intervals_are_nested_by_level(errors, tails, first_level, second_level):
    narrow, wide = (
        compute_bounds(errors, tails, level) for level in sorted([first_level, second_level])
    )
    assert (wide[0] <= narrow[0]).all()
    assert (narrow[1] <= wide[1]).all()
