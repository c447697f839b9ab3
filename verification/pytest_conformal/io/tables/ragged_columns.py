"""Columns with `variable_size`: lists of any length, or arrays that are padded with NaN."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from pytest_conformal.arrays import FloatArray, find_segment_starts
from pytest_conformal.errors import InputError
from pytest_conformal.io.tables.batch import MAX_BATCH_VALUE_COUNT, Batch, RowLocator
from pytest_conformal.io.tables.typed_columns import TypedColumn
from pytest_conformal.ragged_arrays import RaggedArray, format_size_column


def convert_row_lists(rows: Iterable[Any], name: str, locate_row: RowLocator) -> TypedColumn:
    """Return one array for each row, without copying those that hold floats. None is empty."""
    arrays = []
    for index, row in enumerate(rows):
        try:
            arrays.append(_convert_row(row))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{locate_row(index)}: {name} has `variable_size`, so each row must be a list or "
                f"an array of numbers ({error}).",
                code="table-unsupported-type",
            ) from error
    return TypedColumn(np.fromiter(arrays, object, len(arrays)), is_ragged=True)


def iter_ragged_batches(batch: Batch, names: Collection[str]) -> Iterator[Batch]:
    """Split `batch` by its number of values, and move the columns `names` to `Batch.ragged`."""
    names = [name for name in names if name in batch.numbers]
    if not names:
        yield batch
        return
    value_counts = np.max([[np.size(row) for row in batch.numbers[n]] for n in names], axis=0)
    starts = find_segment_starts((np.cumsum(value_counts) - value_counts) // MAX_BATCH_VALUE_COUNT)
    for start, stop in zip(starts.tolist(), [*starts[1:].tolist(), batch.row_count], strict=True):
        yield _remove_padding(batch.slice_rows(start, stop), names)


def _convert_row(row: Any) -> FloatArray:
    if row is None or (isinstance(row, float) and np.isnan(row)):
        return np.empty(0)
    if isinstance(row, np.ma.MaskedArray):
        return np.asarray(row.astype(float).filled(np.nan))
    array = np.asarray(row)
    if array.dtype == object:  # as pandas reads nested lists, or a list with None
        array = np.array(array.tolist(), float)
    if not array.ndim or array.dtype.kind not in "biuf":
        raise ValueError(f"it is {row!r:.40}")
    return array


def _remove_padding(batch: Batch, names: list[str]) -> Batch:
    ragged, numbers = {name: _build_ragged_array(batch, name) for name in names}, {}
    for name, column in ragged.items():
        numbers[name] = column.compute_extremes()
        numbers[format_size_column(name)] = column.sizes.astype(float)
    return replace(batch, numbers=batch.numbers | numbers, ragged=ragged)


def _build_ragged_array(batch: Batch, name: str) -> RaggedArray:
    values = batch.numbers[name]
    if values.dtype == object:
        return RaggedArray.from_rows(list(values), lambda row: f"{batch.locate_row(row)}: {name}")
    return RaggedArray.from_padded(values if values.ndim > 1 else values[:, None])
