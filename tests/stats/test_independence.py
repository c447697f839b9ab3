import numpy as np
import pytest
from scipy.signal import lfilter

from pytest_conformal.stats.independence import (
    compute_effective_sample_size,
    is_group_id_name,
    run_serial_correlation_test,
)


def test_group_id_columns_are_recognized_by_name():
    assert all(map(is_group_id_name, ["run", "Shot No.", "pulse_id", "TrajectoryID", "irun"]))
    assert not any(map(is_group_id_name, ["run_time", "pulse_length", "truncation", "id", "x"]))


@pytest.mark.parametrize("nonzero_fraction", [1, 0.3, 0.01])
def test_serial_test_controls_type_i_error_with_tied_scores(rng, nonzero_fraction):
    shape = (1_000, 300)
    tables = rng.exponential(size=shape) * (rng.uniform(size=shape) < nonzero_fraction)
    results = [run_serial_correlation_test(scores, 0.01) for scores in tables]
    assert np.mean([result.is_significant for result in results]) < 0.02


def test_serial_test_detects_autocorrelated_residuals(rng):
    tables = lfilter([1], [1, -0.7], rng.normal(size=(50, 1_000)))
    assert all(run_serial_correlation_test(np.abs(errors)).is_significant for errors in tables)


def test_effective_sample_size_is_between_group_count_and_row_count(rng):
    sizes = np.full(400, 50)
    assert compute_effective_sample_size(rng.binomial(sizes, 0.9), sizes) > 0.8 * sizes.sum()
    fully_correlated_counts = sizes * rng.binomial(1, 0.9, 400)
    assert compute_effective_sample_size(fully_correlated_counts, sizes) == pytest.approx(400)
