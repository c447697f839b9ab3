"""Convert typed arrays to the numeric and categorical columns of a batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_conformal.arrays import BoolArray, FloatArray, IntArray, find_segment_starts
from pytest_conformal.categories import TimeType, get_time_type
from pytest_conformal.category_arrays import (
    ObjectArray,
    StoredType,
    factorize_objects,
    format_category,
)
from pytest_conformal.errors import InputError
from pytest_conformal.io.tables.batch import Batch, Categorical, RowLocator
from pytest_conformal.io.tables.columns import ColumnSelection
from pytest_conformal.io.tables.parsing import find_first_value, parse_numeric_column

_SECOND = np.timedelta64(1, "s")
_TIME_TYPES: dict[str, TimeType] = {"M": "date", "m": "duration"}


@dataclass(frozen=True)
class TypedColumn:
    """An array of numbers, booleans, times or strings, with a mask of missing values."""

    data: NDArray[Any]
    missing_mask: BoolArray | None = None
    stored_type: StoredType | None = None  # by default, that of `data`
    objects: ObjectArray | None = None  # the caller's own values, if `data` was converted from them
    is_ragged: bool = False  # whether `data` holds one numeric array for each row

    def map_arrays(self, function: Callable[[NDArray[Any]], NDArray[Any]]) -> TypedColumn:
        """Apply an indexing or reshaping `function` to the data, the mask and the objects."""
        mask = None if self.missing_mask is None else function(self.missing_mask)
        objects = None if self.objects is None else function(self.objects)
        return replace(self, data=function(self.data), missing_mask=mask, objects=objects)

    def to_floats(self) -> FloatArray:
        """Convert to float64, with times in seconds and NaN for missing values."""
        data = self.data
        if data.dtype.kind == "M":  # in two steps, so that rounding is the same for every unit
            whole_seconds = data.astype("M8[s]")
            data = whole_seconds.astype(np.int64) + (data - whole_seconds) / _SECOND
        elif data.dtype.kind == "m":
            data = data / _SECOND
        floats = np.asarray(data, np.float64, order="C")
        return floats if self.missing_mask is None else np.where(self.missing_mask, np.nan, floats)

    def to_categorical(self) -> Categorical:
        data = (self.data if self.objects is None else self.objects).reshape(-1)
        codes, values = factorize_objects(data) if data.dtype == object else _factorize(data)
        is_text = data.dtype.kind in "SUTO"
        stored_type = self.stored_type or StoredType(
            "str" if is_text else data.dtype.newbyteorder("=")
        )
        if is_text and not stored_type.is_in_memory:  # HDF5 and netCDF store strings as bytes
            values = [format_category(v) if isinstance(v, bytes) else v for v in values]
        if self.objects is None and self.missing_mask is not None and self.missing_mask.any():
            masked_codes = np.where(self.missing_mask.ravel(), -1, codes)
            used_codes, codes = np.unique(masked_codes, return_inverse=True)
            values = [np.nan, *(values[code] for code in used_codes[1:])]
        return Categorical.from_values(values, codes, stored_type)


type Column = TypedColumn | Categorical


def build_batch(
    row_count: int,
    columns: Mapping[int, Column],
    selection: ColumnSelection,
    locate_row: RowLocator,
    decimal_mark: str = ".",
) -> Batch:
    """Build a batch from `columns`, which is keyed by column index."""

    def get_scalar_column(index: int, name: str) -> Column:
        if isinstance(column := columns[index], TypedColumn) and column.data.size != row_count:
            raise InputError(
                f"{locate_row(0)}: column '{name}' contains arrays of shape "
                f"{column.data.shape[1:]}, but must have one value per row. Use another column.",
                code="table-unexpected-array",
            )
        return column

    time_types: dict[str, TimeType] = {}

    def convert_to_floats(column: Column, name: str) -> FloatArray:
        if isinstance(column, TypedColumn) and column.is_ragged:
            return column.data
        if isinstance(column, TypedColumn) and column.data.dtype.kind in "biufMm":
            if time_type := _TIME_TYPES.get(column.data.dtype.kind):
                time_types[name] = time_type
            return column.to_floats()
        strings = _convert_to_categorical(column)
        if time_type := get_time_type(find_first_value(strings.names)):
            time_types[name] = time_type
        cell_count = len(strings.codes) // row_count
        values = parse_numeric_column(
            strings.names,
            name,
            lambda code: locate_row(int(np.argmax(strings.codes == code)) // cell_count),
            decimal_mark,
        )[strings.codes]
        return values.reshape(column.data.shape) if isinstance(column, TypedColumn) else values

    numbers = {
        name: convert_to_floats(columns[index], name) for name, index in selection.numeric.items()
    }
    for name, stack in selection.stacks.items():
        cells = [
            convert_to_floats(get_scalar_column(index, name), name).reshape(row_count)
            for index in stack.indices
        ]
        numbers[name] = np.ascontiguousarray(np.array(cells).T).reshape(row_count, *stack.shape)
    numbers = {
        name: values.reshape(row_count) if values.size == row_count else values
        for name, values in numbers.items()
    }
    batch = Batch(row_count, numbers, {}, locate_row, selection.units, time_types)
    for name, index in selection.categorical.items():
        column = get_scalar_column(index, name)
        if selection.defers_categoricals:
            batch.deferred[name] = partial(_convert_rows, column)
        else:
            batch.categoricals[name] = _convert_to_categorical(column)
    return batch


def _convert_rows(column: Column, indices: IntArray) -> Categorical:
    if isinstance(column, Categorical):
        return column.take_rows(indices)
    return column.map_arrays(lambda array: array[indices]).to_categorical()


def _convert_to_categorical(column: Column) -> Categorical:
    return column if isinstance(column, Categorical) else column.to_categorical()


def _factorize(data: NDArray[Any]) -> tuple[IntArray, list[Any]]:
    # The rows of a group are usually contiguous, so sort only the first of each segment.
    segment_starts = find_segment_starts(data)[: len(data)]
    unique_values, codes = np.unique(data[segment_starts], return_inverse=True)
    codes = np.repeat(codes, np.diff(segment_starts, append=len(data)))
    # Python's own types would change the precision of a float or a time.
    return codes, list(unique_values) if data.dtype.kind in "fMm" else unique_values.tolist()
