"""Large fields are kept in temporary files and processed in blocks, with the same results."""

import math
import pickle
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from pytest_conformal import arrays, certify, mapped_arrays
from pytest_conformal.io.tables import batch
from pytest_conformal.records.codec import to_builtins
from pytest_conformal.scan.interval_summary import round_significant
from pytest_conformal.stats.widening import find_quantile_window
from support import MODEL_SHA256

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="arrays stay in memory")
CELL_COUNT = 150


def build_spec(output=(), **table_keys):
    def generate_table(seed, row_count=150):
        rng = np.random.default_rng(seed)
        predictions = rng.uniform(1, 2, (row_count, 1)) * np.linspace(1, 9, CELL_COUNT)
        std = 0.05 * predictions * rng.uniform(0.5, 1.5, predictions.shape)
        return {
            "part": np.arange(row_count) % 2,
            "run": 1_000 * seed + np.arange(row_count) // 3,
            "y": predictions + std * rng.normal(size=std.shape),
            "y_pred": predictions,
            "y_std": std,
        }

    group = {"group": table_keys.get("group", "none")}
    return {
        "model": {"sha256": MODEL_SHA256},
        "outputs": {"y": dict(output)},
        "calibration": {"data": generate_table(1)} | group | table_keys,
        "splits": {"test": {"data": generate_table(2), "coverage": "exchangeable"} | group},
    }


def lower_size_limits(monkeypatch):
    monkeypatch.setattr(mapped_arrays, "_MAX_IN_MEMORY_ROW_SIZE", CELL_COUNT - 1)
    monkeypatch.setattr(arrays, "_VALUES_PER_BLOCK", 4_096)
    monkeypatch.setattr(arrays, "_MAX_SERIAL_VALUE_COUNT", 4_096)
    monkeypatch.setattr(arrays, "_MIN_CELLS_PER_BLOCK", 8)


def list_leaves(value):
    if isinstance(value, dict | list | tuple):
        children = value.values() if isinstance(value, dict) else value
        return [leaf for child in children for leaf in list_leaves(child)]
    return [value]


@pytest.mark.parametrize(
    ("output", "table_keys"),
    [
        ({}, {}),
        ({"score": "normalized", "tails": "equal"}, {}),
        ({"transform": "log"}, {"group": "run"}),
        ({"cover": "whole"}, {"by": "part"}),
        ({"cover": 0.9, "tails": "equal"}, {}),
    ],
)
def test_record_and_plots_equal_those_computed_in_memory(monkeypatch, output, table_keys):
    monkeypatch.setattr(batch, "MAX_BATCH_ROW_COUNT", 20)
    expected = certify(build_spec(output, **table_keys))
    lower_size_limits(monkeypatch)
    actual = certify(build_spec(output, **table_keys))
    actual_leaves, expected_leaves = (
        list_leaves(to_builtins([result.record_data, result.plots, result.examples]))
        for result in (actual, expected)
    )
    assert len(expected_leaves) > 20 * CELL_COUNT
    for actual_leaf, expected_leaf in zip(actual_leaves, expected_leaves, strict=True):
        # A sum over blocks may differ in its last bits.
        assert actual_leaf == expected_leaf or math.isclose(
            actual_leaf, expected_leaf, rel_tol=1e-13
        )


def test_missing_temporary_directory_is_an_error_case(monkeypatch, tmp_path):
    lower_size_limits(monkeypatch)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert [case.code for case in certify(build_spec()).cases] == ["file-write-failed"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the resident memory from /proc")
def test_blocks_of_a_spilled_array_do_not_stay_resident(monkeypatch):
    def read_mapped_bytes():
        status = Path("/proc/self/status").read_text()
        return 1024 * sum(map(int, re.findall(r"Rss(?:File|Shmem):\s*(\d+)", status)))

    monkeypatch.setattr(arrays, "_MAX_THREAD_COUNT", 2)
    row = np.arange(2.0**18)[None]
    array = arrays.drain_chunks([row] * 64)
    baseline = read_mapped_bytes()
    results = arrays.map_row_blocks(lambda rows: (rows.sum(), read_mapped_bytes()), array)
    sums, mapped_bytes = zip(*results, strict=True)
    assert sums == (row.sum(),) * 64
    assert max(mapped_bytes) - baseline < array.nbytes / 4
    assert array.sum() == 64 * row.sum()
    assert read_mapped_bytes() - baseline > array.nbytes / 2


def test_spilled_array_is_read_only_and_can_be_pickled(rng):
    values = rng.normal(size=(3, 400, 400)).transpose(0, 2, 1)
    spilled = arrays.spill_rows(values)
    assert not spilled.flags.writeable
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(spilled)), values)


def test_threads_inherit_the_floating_point_error_state():
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        arrays.map_row_blocks(np.log, np.zeros((4, 2**19)))


def test_sort_on_two_threads_equals_numpy(rng):
    values = rng.integers(1_000, size=(3, 2**20 + 1)).astype(float)
    values[rng.uniform(size=values.shape) < 0.1] = np.nan
    np.testing.assert_array_equal(arrays.sort_values(values), np.sort(values, axis=None))


@pytest.mark.parametrize("digit_count", [2, 5])
def test_rounding_equals_formatting(rng, digit_count):
    magnitudes = rng.normal(size=20_000) * 10.0 ** rng.integers(-30, 30, 20_000)
    ties = (rng.integers(10**digit_count, size=20_000) + 0.5) / 10.0 ** rng.integers(0, 9, 20_000)
    powers = 10.0 ** np.arange(-25, 25)
    special = [0, np.inf, np.nan, 5e-324, 1e308]
    values = np.r_[magnitudes, ties, powers, np.nextafter(powers, 0), special]
    expected = [float(f"{value:.{digit_count}g}") for value in values]
    np.testing.assert_array_equal(round_significant(values, digit_count), expected)


@pytest.mark.parametrize("row_count", [1, 2, 11, 40, 1_001])
@pytest.mark.parametrize("level", [0.3, 0.5, 0.9, 0.99])
def test_quantile_window_equals_numpy_quantiles(rng, row_count, level):
    scores = rng.normal(size=(row_count, 30)).round(1)
    window = find_quantile_window(scores, level)
    margin = 1.96 * np.sqrt(level / (1 - level) / row_count)
    levels = np.clip(1 - (1 - level) * np.exp([margin, -margin]), 0, 1)
    expected = np.quantile(scores, levels, axis=0, method="weibull")
    np.testing.assert_allclose([window.lower, window.upper], expected, rtol=0, atol=1e-12)
    np.testing.assert_array_equal(window.miss_mask, scores > np.quantile(scores, level, axis=0))
