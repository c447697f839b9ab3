"""Splits that select rows of one table read it once, and get the results of separate reads."""

import pickle
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from pytest_conformal import certify
from pytest_conformal.io.tables import ColumnRequest, cache
from pytest_conformal.io.tables.arrow_table import ArrowTable
from pytest_conformal.io.tables.text.table import TextTable
from pytest_conformal.scan import fingerprints
from support import MODEL_SHA256, generate_stored_columns

SITE_COUNT = 8


@pytest.fixture
def columns(project, rng):
    """Write both tables in both formats. Return the test table, which has several batches."""
    for stem, row_count in (("cal", 500), ("test", 70_000)):
        columns = generate_stored_columns(rng, row_count)
        columns["site"] = rng.integers(100, size=row_count)
        path = project.write_table(f"{stem}.csv", columns)
        pyarrow.parquet.write_table(pa.table(columns), path.with_suffix(".parquet"))
    return columns


def build_splits(data):
    return {
        f"s{site}": {"data": data, "where": {"site": [site]}, "coverage": [0.5, 1.0]}
        for site in range(SITE_COUNT)
    }


def count_calls(monkeypatch, table_type):
    counts = Counter()

    def wrap_method(name):
        method = getattr(table_type, name)
        monkeypatch.setattr(table_type, name, lambda *args: counts.update([name]) or method(*args))

    wrap_method("__init__")
    wrap_method("read_segment")
    return counts


@pytest.mark.parametrize(
    ("name", "table_type"), [("test.csv", TextTable), ("test.parquet", ArrowTable)]
)
def test_shared_table_is_read_once_with_equal_results(
    project, columns, monkeypatch, name, table_type
):
    calibration = {"data": "cal.parquet" if table_type is TextTable else "cal.csv"}
    project.write_spec(calibration=calibration, splits=build_splits(name))
    counts = count_calls(monkeypatch, table_type)
    cached = project.certify()
    assert counts["__init__"] == 1
    assert counts.pop("read_segment") <= 2  # the first batch is also read on its own
    monkeypatch.setattr(cache, "_MAX_BYTE_COUNT", 10**6)  # about half of the table
    uncached = project.certify()
    assert counts["read_segment"] >= SITE_COUNT
    assert [(case.name, case.message) for case in cached.cases] == [
        (case.name, case.message) for case in uncached.cases
    ]
    for site in range(SITE_COUNT):
        (case,) = (case for case in cached.cases if case.name == f"coverage[s{site}-y]")
        assert f"{np.count_nonzero(columns['site'] == site):,}" in case.message


def test_error_in_shared_memory_table_names_its_own_split(project, columns):
    index = np.flatnonzero(columns["site"] == 5)[-1]
    columns["y"][index] = np.nan
    certificate = certify(
        {
            "model": {"sha256": MODEL_SHA256},
            "outputs": ["y"],
            "calibration": {"data": project.root / "specs/cal.csv"},
            "splits": build_splits(columns),
        }
    )
    (error,) = (case for case in certificate.cases if case.verdict == "error")
    assert f"s5, row {index + 1}:" in error.message


def test_cached_table_is_pickled_without_its_batches(project, columns):
    path = project.root / "specs/test.parquet"
    table = cache.TableCache([path, path]).open_table(path, ColumnRequest(("y",)))
    batches = list(table.iter_batches())
    assert next(table.iter_batches()) is batches[0]
    pickled = pickle.dumps(table)
    assert len(pickled) < 10_000
    values = [batch.numbers["y"] for batch in pickle.loads(pickled).iter_batches()]
    assert np.array_equal(np.concatenate(values), columns["y"])


def test_each_split_is_compared_only_with_related_recorded_tables(project, columns, monkeypatch):
    project.write_spec(splits=build_splits("test.parquet"))
    project.certify(reports=project.root / "reports")
    columns["y_pred"] += 0.01
    pyarrow.parquet.write_table(pa.table(columns), project.root / "specs/test.parquet")
    comparisons = []
    monkeypatch.setattr(
        fingerprints, "has_same_predictions", lambda *pair: comparisons.append(pair)
    )
    assert project.certify(reports=project.root / "reports").record_data
    assert not comparisons
