import numpy as np
import pytest

from pytest_conformal.stats.duplicates import estimate_duplication_factor


def estimate_factor(values):
    return estimate_duplication_factor(np.unique(values, return_counts=True)[1])


@pytest.mark.parametrize(("row_count", "copy_count"), [(1, 50), (3, 10), (30, 40), (1_000, 2)])
def test_duplication_factor_counts_full_table_copies(rng, row_count, copy_count):
    values = rng.uniform(size=row_count) * (rng.uniform(size=row_count) < 0.6)
    assert estimate_factor(np.tile(values, copy_count)) == copy_count


@pytest.mark.parametrize(
    ("repeated_count", "copy_count", "unique_count"), [(500, 2, 500), (30, 40, 100), (50, 3, 1)]
)
def test_effective_size_of_partial_copy_is_at_most_distinct_row_count(
    rng, repeated_count, copy_count, unique_count
):
    repeated_values = np.tile(rng.uniform(size=repeated_count), copy_count)
    values = np.append(repeated_values, rng.uniform(size=unique_count))
    assert repeated_count <= len(values) / estimate_factor(values) <= repeated_count + unique_count


@pytest.mark.parametrize("point_count", [30, 300, 1_000, 10_000])
def test_exact_zeros_and_grid_points_are_not_duplicates(rng, point_count):
    for _ in range(100):
        assert estimate_factor(rng.integers(point_count, size=2_000)) == 1
        assert estimate_factor(rng.normal(scale=point_count / 6, size=2_000).round().clip(0)) == 1
