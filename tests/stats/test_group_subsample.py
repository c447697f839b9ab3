from fractions import Fraction

import numpy as np
import pytest

from pytest_conformal.stats.group_subsample import ScoreSample, run_group_subsample_test


def generate_sample(rng, group_count, group_size):
    """Generate scores that are 20 times larger in about a tenth of the groups."""
    group_ids = np.repeat(np.arange(group_count), group_size)
    scales = np.where(rng.uniform(size=group_count) < 0.1, 20, 1)
    scores = np.abs(rng.normal(size=(len(group_ids), 1))) * scales[group_ids, None]
    return ScoreSample(scores, group_ids if group_size > 1 else None)


@pytest.mark.parametrize(
    ("calibration_shape", "test_shape"),
    [((30, 20), (300, 1)), ((300, 1), (30, 20)), ((30, 2), (30, 20))],
)
def test_subsample_test_controls_type_i_error(rng, calibration_shape, test_shape):
    rejections = []
    for seed in range(600):
        calibration = generate_sample(rng, *calibration_shape)
        test = generate_sample(rng, *test_shape)
        result = run_group_subsample_test(
            calibration, test, Fraction("0.9"), alpha=0.1, two_sided=True, seed=seed
        )
        rejections.append(result.region.find_rejection_side(result.counts) is not None)
    assert 0.01 < np.mean(rejections) < 0.11


def test_row_selection_is_invariant_to_row_order_and_group_numbering(rng):
    original, order = generate_sample(rng, 30, 20), rng.permutation(600)
    shuffled = ScoreSample(original.values[order], rng.permutation(30)[original.group_ids[order]])
    expected, actual = (
        sample.select_independent_rows(np.random.default_rng(1)) for sample in (original, shuffled)
    )
    assert actual.values.tolist() == expected.values.tolist()
