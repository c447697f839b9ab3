"""Properties of the new-group, PAC, simultaneous and per-bin coverage guarantees."""

from fractions import Fraction
from math import ceil, comb

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_conformal.checks.exact_rank import find_discrepancy
from pytest_conformal.conformal.binning import Binning
from pytest_conformal.conformal.order_statistics import CoverageGuarantee, calibrate_bin
from pytest_conformal.conformal.simultaneous import CellScale, compute_joint_scores

pytestmark = pytest.mark.conformal_gate

generators = st.integers(0, 2**32).map(np.random.default_rng)
confidences = st.integers(30, 80).map(lambda percent: Fraction(percent, 100))
# Leave-one-out tests calibrate once per row or group, so they run fewer examples.
leave_one_out_settings = settings(max_examples=settings().max_examples // 3)


@leave_one_out_settings
@given(generators, st.integers(5, 9), confidences)
def test_new_group_guarantee_covers_held_out_group_on_average(rng, group_count, confidence):
    group_ids = np.repeat(np.arange(group_count), rng.integers(1, 12, group_count))
    scores = rng.exponential(size=group_count)[group_ids] * rng.integers(1, 9, len(group_ids))
    guarantee = CoverageGuarantee(confidence, per_group=True)
    coverages = []
    for group_id in range(group_count):
        test_mask = group_ids == group_id
        calibration = calibrate_bin(scores[~test_mask, None], group_ids[~test_mask], guarantee)
        assert find_discrepancy(calibration, guarantee) is None
        covered_mask = scores[test_mask] <= calibration.values[0]
        coverages.append(Fraction(int(covered_mask.sum()), len(covered_mask)))
    assert sum(coverages) / group_count >= confidence


@given(st.integers(25, 80), confidences, st.sampled_from([0.51, 0.9, 0.99]))
def test_pac_guarantee_uses_lowest_sufficient_rank(row_count, confidence, probability):
    def compute_probability(rank):
        """Return P(the rank-th smallest of `row_count` uniform scores >= confidence)."""
        return sum(
            comb(row_count, count) * confidence**count * (1 - confidence) ** (row_count - count)
            for count in range(rank)
        )

    guarantee = CoverageGuarantee(confidence, probability=probability)
    calibration = calibrate_bin(np.arange(1.0, row_count + 1)[:, None], None, guarantee)
    rank = calibration.rank
    assert compute_probability(rank - 1) < probability <= compute_probability(rank)
    assert calibration.values[0] == calibration.mapie_thresholds[0] == rank


@leave_one_out_settings
@given(generators, st.integers(1, 3), st.integers(1, 5), st.floats(0.01, 1), confidences)
def test_joint_threshold_covers_required_cells_of_every_output(
    rng, output_count, cell_count, cell_fraction, confidence
):
    row_count, required_cell_count = 10, ceil(cell_fraction * cell_count)
    shape = (row_count + 5, cell_count)
    scores = {
        str(index): rng.normal(size=shape) * 10.0 ** rng.integers(-6, 6, cell_count)
        for index in range(output_count)
    }
    scales = {
        name: CellScale.from_scores(
            values, np.arange(row_count, len(values)), required_cell_count, 0.9
        )
        for name, values in scores.items()
    }
    covered_count = 0
    for test_row in range(row_count):
        calibration_scores = {
            name: np.delete(values[:row_count], test_row, axis=0) for name, values in scores.items()
        }
        joint_scores = compute_joint_scores(scales, calibration_scores)
        (threshold,) = calibrate_bin(joint_scores, None, CoverageGuarantee(confidence)).values
        covered_masks = (
            scores[name][test_row] <= scale.compute_cell_thresholds(threshold, slice(None))
            for name, scale in scales.items()
        )
        covered_count += all(mask.sum() >= required_cell_count for mask in covered_masks)
    assert covered_count - 1 < row_count * confidence <= covered_count


@given(
    st.lists(st.integers(-5, 5), min_size=1, unique=True),
    st.integers(-12, 12).map(lambda numerator: numerator / 2),
)
def test_each_value_has_one_bin_and_edge_is_in_upper_bin(edges, value):
    (bin_index,) = Binning("x", sorted(edges)).assign_by_edges(np.array([value]))
    assert bin_index == sum(edge <= value for edge in edges)
