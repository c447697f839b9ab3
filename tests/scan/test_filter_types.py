"""A `where` filter compares values of one type."""

import numpy as np
import pandas as pd
import pytest

from scan.assertions import assert_error
from support import generate_stored_columns

DATES = pd.to_datetime(["2024-01-01", "2024-07-01"])
DURATIONS = pd.to_timedelta(["1 days", "3 days"])


def write_project(project, rng, values, selection, file_name="test.parquet"):
    """The test table has 400 rows with the first of `values`, and 600 with the second."""
    project.write_table("cal.csv", generate_stored_columns(rng, 1_000))
    frame = pd.DataFrame(generate_stored_columns(rng, 1_000))
    frame["stamp"] = pd.Index(values).repeat([400, 600])
    path = project.root / file_name
    frame.to_csv(path, index=False) if path.suffix == ".csv" else frame.to_parquet(path)
    split = {"data": str(path), "coverage": "exchangeable", "where": {"stamp": selection}}
    project.write_spec(splits={"test": split})


@pytest.mark.parametrize("file_name", ["test.csv", "test.parquet"])
@pytest.mark.parametrize(
    ("values", "selection"),
    [
        ([20240101, 20240701], {"max": "2024-06-01"}),
        ([45292.0, 45474.0], {"max": "2024-06-01"}),
        (DATES.as_unit("ms").astype(np.int64), {"min": "2024-06-01"}),
        ([1, 3], {"max": "2 days"}),
        (DURATIONS, {"max": "2024-06-01"}),
        (DATES, {"min": "20240601"}),
    ],
    ids=["digits", "excel", "milliseconds", "duration-limit", "duration-column", "number-limit"],
)
def test_limit_of_another_type_is_an_error(project, rng, values, selection, file_name):
    write_project(project, rng, values, selection, file_name)
    (limit,) = selection.values()
    assert_error(project, "table-filter-type", f"{limit}.*'stamp'")


@pytest.mark.parametrize(
    ("values", "selection"),
    [
        (DATES, {"max": "2024-06-01"}),
        (DATES.date, {"max": "2024-06-01"}),
        (DATES.astype(str), {"max": "2024-06-01"}),
        (DURATIONS, {"max": "2 days"}),
        (DURATIONS, {"max": 100_000}),
        ([20240101, 20240701], {"max": 20240601}),
        (["1.10", "1.1"], "1.10"),
        (["NA", "EU"], "NA"),
        ([1.1, 1.2], "1.10"),
    ],
)
def test_filter_of_the_column_type_selects_its_rows(project, rng, values, selection):
    write_project(project, rng, values, selection)
    assert project.get_cases()["coverage[test-y]"].figures["total"] == 400
