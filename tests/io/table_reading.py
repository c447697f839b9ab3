"""Read a whole table into lists. Import this as `tests.io`, because `io` is a standard module."""

import numpy as np

from pytest_conformal.io.tables import ColumnRequest, open_table


def read_table(source, numeric=("x", "y"), categorical=(), **options):
    """Return each column's values, with None for NaN, and assert the invariants of a batch.

    For a column that is both numeric and categorical, the categories follow the numbers.
    """
    table = open_table(source, ColumnRequest(tuple(numeric), tuple(categorical), **options))
    columns, row_count = {}, 0
    for batch in table.iter_batches():
        assert 0 < batch.row_count <= 65_536
        row_count += batch.row_count
        for name, values in batch.numbers.items():
            assert (values.dtype, len(values)) == ("float64", batch.row_count)
            assert values.flags.c_contiguous
            assert values.size <= 1 << 20 or batch.row_count == 1
            columns.setdefault(name, []).extend(convert_to_list(values))
        for name, column in batch.categoricals.items():
            assert len(column.values) == len(column.names) == len(set(column.codes.tolist()))
            columns.setdefault(name, []).extend(column.names[code] for code in column.codes)
    assert row_count <= table.max_row_count
    return columns


def convert_to_list(array):
    """Replace NaN by None, which compares equal to itself."""
    return np.where(np.isnan(array), None, array).tolist()
