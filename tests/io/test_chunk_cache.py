"""The cache that lets a Zarr chunk be decompressed once, however many batches it holds."""

from collections import Counter

import numpy as np
import pytest

from pytest_conformal import certify
from pytest_conformal.io.tables import batch, chunk_cache
from pytest_conformal.io.tables.chunk_cache import ChunkCache
from support import MODEL_SHA256, generate_stored_columns

VALUES = np.arange(20 * 9).reshape(20, 9)
CHUNK_LENGTHS = [(7, 1, 7, 5), (4, 4, 1)]


@pytest.mark.parametrize("max_size", [1, 400, 10**6])
def test_random_slices_equal_those_of_the_array(monkeypatch, rng, max_size):
    monkeypatch.setattr(chunk_cache, "MAX_CHUNK_CACHE_SIZE", max_size)
    cache = ChunkCache(lambda slices: VALUES[slices].copy(), CHUNK_LENGTHS, VALUES.itemsize)
    for _ in range(500):
        slices = tuple(slice(*np.sort(rng.integers(length + 2, size=2))) for length in VALUES.shape)
        actual = cache.read_slices(slices)
        np.testing.assert_array_equal(actual, VALUES[slices], strict=True)
        actual[:] = -1  # must not reach the cache


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("step", [1, 3, 8])
def test_consecutive_slices_read_each_value_once(axis, step):
    read_counts = np.zeros_like(VALUES)

    def read_slices(slices):
        read_counts[slices] += 1
        return VALUES[slices]

    cache = ChunkCache(read_slices, CHUNK_LENGTHS, VALUES.itemsize)
    for start in range(0, VALUES.shape[axis], step):
        slices = [slice(None), slice(None)]
        slices[axis] = slice(start, start + step)
        cache.read_slices(tuple(slices))
    assert (read_counts == 1).all()


def test_reads_of_a_zarr_chunk_do_not_grow_with_its_batches(monkeypatch, rng, tmp_path):
    zarr = pytest.importorskip("zarr")
    group = zarr.open_group(tmp_path / "test.zarr", mode="w")
    for name, values in generate_stored_columns(rng, 2_000).items():
        group.create_array(name, data=values, chunks=values.shape)
    spec = {
        "model": {"sha256": MODEL_SHA256},
        "outputs": ["y"],
        "calibration": {"data": generate_stored_columns(rng, 200)},
        "splits": {"test": {"data": tmp_path / "test.zarr", "coverage": "exchangeable"}},
    }
    read_array, read_counts = zarr.Array.__getitem__, Counter()

    def count_read(array, slices):
        read_counts[batch.MAX_BATCH_ROW_COUNT] += 1
        return read_array(array, slices)

    monkeypatch.setattr(zarr.Array, "__getitem__", count_read)
    for batch_size in (2_000, 100):
        monkeypatch.setattr(batch, "MAX_BATCH_ROW_COUNT", batch_size)
        assert certify(spec).record_data
    assert 0 < read_counts[100] == read_counts[2_000]
