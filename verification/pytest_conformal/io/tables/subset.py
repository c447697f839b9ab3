"""Copy some rows of a table, with all their columns, to a CSV or Parquet file."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from pytest_conformal.arrays import IntArray
from pytest_conformal.errors import InputError
from pytest_conformal.io.remote import TablePath
from pytest_conformal.io.tables import ColumnRequest, open_table, read_column_names

SUBSET_SUFFIXES = (".csv", ".parquet")


def serialize_subset(
    paths: Sequence[TablePath],
    request: ColumnRequest,
    path_indices: IntArray,
    row_offsets: IntArray,
    suffix: str,
) -> bytes:
    """Row i is row `row_offsets[i]` of `paths[path_indices[i]]`. `request` is the spec's."""
    records: list[dict[str, Any]] = [{} for _ in row_offsets]
    text_names = set[str]()
    for path_index in np.unique(path_indices).tolist():
        positions = np.flatnonzero(path_indices == path_index)
        selected = dict(zip(row_offsets[positions].tolist(), positions.tolist(), strict=True))
        text_names |= _read_records(
            paths[path_index], request, {offset: records[i] for offset, i in selected.items()}
        )
    columns = {}
    for name in dict.fromkeys(name for record in records for name in record):
        values = [record.get(name) for record in records]
        try:
            columns[name] = pa.array(values)
        except pa.ArrowException, TypeError:  # the files disagree on its type
            columns[name] = pa.array([None if value is None else str(value) for value in values])
        if suffix == ".parquet" and name in text_names and name in request.numeric:
            with suppress(pa.ArrowInvalid):  # a date stays text
                columns[name] = columns[name].cast(pa.float64())
    table, buffer = pa.table(columns), pa.BufferOutputStream()
    if suffix == ".parquet":
        pyarrow.parquet.write_table(table, buffer)
    elif arrays := [field.name for field in table.schema if pa.types.is_nested(field.type)]:
        raise InputError(
            f"{arrays[0]} has an array in each row, which CSV cannot store. Give --output the "
            "suffix .parquet.",
            code="select-unsupported-output",
        )
    else:
        pyarrow.csv.write_csv(table, buffer)
    return bytes(buffer.getvalue())


def _read_records(
    path: TablePath, request: ColumnRequest, records: dict[int, dict[str, Any]]
) -> set[str]:
    """Fill `records`, which are keyed by row offset. Return the names of the text fields."""
    names, dimensions = tuple(read_column_names(path, request)), request.row_dimensions
    probe = ColumnRequest(numeric_or_categorical=names, row_dimensions=dimensions)
    numbers = next(open_table(path, probe).iter_batches()).numbers
    arrays = tuple(name for name, values in numbers.items() if values.ndim > 1)
    # As a category, a value keeps its type or spelling: a float would round an id or a date.
    scalars = tuple(name for name in names if name not in arrays)
    request = ColumnRequest(arrays, scalars, row_dimensions=dimensions, defers_categoricals=True)
    offsets, start, text_names = np.array(sorted(records)), 0, set()
    for batch in open_table(path, request).iter_batches():
        first, last = np.searchsorted(offsets, [start, start + batch.row_count])
        selected = [records[offset] for offset in offsets[first:last].tolist()]
        indices, start = offsets[first:last] - start, start + batch.row_count
        for name in names if selected else ():
            if name in arrays:
                values = batch.numbers[name][indices].tolist()
            else:
                column = (batch.deferred.get(name) or batch.categoricals[name].take_rows)(indices)
                if column.stored_type is None:
                    text_names.add(name)
                values = [
                    column.values[code]
                    if column.names[code] or column.is_stored_string(code)
                    else None
                    for code in column.codes.tolist()
                ]
            for record, value in zip(selected, values, strict=True):
                record[name] = value
    return text_names
