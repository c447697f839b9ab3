"""Read tables that the caller passes as objects. They are never modified."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import nullcontext
from copy import replace
from typing import Any

import numpy as np

from pytest_conformal.category_arrays import IN_MEMORY_OBJECTS, StoredType
from pytest_conformal.errors import InputError
from pytest_conformal.io.names import match_names
from pytest_conformal.io.tables.batch import MemoryTable, make_row_locator
from pytest_conformal.io.tables.columns import ColumnRequest
from pytest_conformal.io.tables.ragged_columns import convert_row_lists
from pytest_conformal.io.tables.store_table import StoreTable
from pytest_conformal.io.tables.stores import ArrayStore, Variable
from pytest_conformal.io.tables.typed_columns import TypedColumn
from pytest_conformal.ragged_arrays import VARIABLE_SIZE_HINT


class _MemoryStore(ArrayStore):
    allows_row_vectors = False

    def __init__(self, table: MemoryTable, variable_size: Collection[str]) -> None:
        self._location, self._columns = table.name, _list_columns(table)
        header = [name for name, _ in self._columns]
        indices = match_names(variable_size, header, table.name, "column")
        self._ragged_paths = {header[index] for index in indices.values()}
        self._variable_cache: dict[str, Variable] = {}

    def list_paths(self, requested_names: Sequence[str]) -> list[str]:
        return [name for name, _ in self._columns]

    def build_header(self, paths: list[str], requested_names: Sequence[str]) -> list[str]:
        return list(paths)  # a slash, as in `a/L_T`, is not a group separator here

    def get_variable(self, path: str) -> Variable:
        if path not in self._variable_cache:
            column = next(column for name, column in self._columns if name == path)
            try:
                converted = self._convert_column(column, path)
            except InputError:
                raise
            except (TypeError, ValueError, RuntimeError) as error:
                raise InputError(
                    f"{self._location}: column '{path}' cannot be read ({error}). "
                    "It must contain numbers, strings, or arrays of one shape. "
                    f"{VARIABLE_SIZE_HINT}",
                    code="table-unsupported-type",
                ) from error
            data, dimensions = converted.data, getattr(column, "dims", ())
            self._variable_cache[path] = Variable(
                data.shape,
                np.dtype("U") if data.dtype.kind == "O" else data.dtype,
                lambda slices: converted.map_arrays(lambda array: np.asarray(array[slices])),
                tuple(map(str, dimensions)),
                {"units": column.attrs.get("units", "")} if dimensions else {},
            )
        return self._variable_cache[path]

    def _convert_column(self, column: Any, name: str) -> TypedColumn:
        if isinstance(column, np.ma.MaskedArray):
            data = self._convert_column(column.data, name).data
            return TypedColumn(data, np.ma.getmaskarray(column))
        is_arrow = hasattr(column, "to_arrow") or hasattr(column, "null_count")
        is_pandas_extension = hasattr(getattr(column, "dtype", None), "na_value")
        if is_arrow or is_pandas_extension:
            converted = self._convert_with_arrow(
                column.to_arrow() if hasattr(column, "to_arrow") else column, name
            )
            stored_type = (
                StoredType(column.dtype, is_in_memory=True) if is_pandas_extension else None
            )
            return replace(converted, stored_type=stored_type or converted.stored_type)
        is_list = isinstance(column, list)
        if name in self._ragged_paths and (
            isinstance(column, list | tuple) or (np.ndim(column) == 1 and column.dtype == object)
        ):
            return convert_row_lists(column, name, make_row_locator(self._location, 0))
        column = np.asarray(column, object if is_list else None)
        if column.dtype.kind != "O":
            return TypedColumn(column)
        if column.size and np.ndim(column.flat[0]) > 1:
            return TypedColumn(np.stack(column.tolist()))
        shape, values = column.shape, column.ravel().tolist()
        value_types = set(map(type, values))
        if str in value_types and all(issubclass(cls, Hashable) for cls in value_types):
            return TypedColumn(column, stored_type=IN_MEMORY_OBJECTS)
        converted = self._convert_with_arrow(values, name).map_arrays(
            lambda array: array.reshape(shape + array.shape[1:])
        )
        if converted.data.shape != shape or (is_list and len(value_types) == 1):
            return converted
        return replace(converted, stored_type=IN_MEMORY_OBJECTS, objects=column)

    def _convert_with_arrow(self, column: Any, name: str) -> TypedColumn:
        import pyarrow as pa

        from pytest_conformal.io.tables import arrow

        if not isinstance(column, pa.Array | pa.ChunkedArray):
            column = pa.array(column, from_pandas=True)
        array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        if not len(array):
            return TypedColumn(np.empty(0))
        if getattr(array.type, "extension_name", None) == "pandas.period":
            raise ValueError("it contains periods; convert them with `to_timestamp()`")
        if name in self._ragged_paths and arrow.is_ragged_type(array.type):
            return arrow.convert_ragged_array(array, name, make_row_locator(self._location, 0))
        if arrow.is_list_type(array.type) and (shape := arrow.infer_row_shape(array)):
            return arrow.convert_list_array(array, shape, name, make_row_locator(self._location, 0))
        return arrow.convert_to_typed_column(array)


def _list_columns(table: MemoryTable) -> list[tuple[str, Any]]:
    data: Any = table.data
    if hasattr(data, "data_vars"):  # xarray
        columns = list(data.variables.items())
    elif isinstance(data, Mapping):
        columns = list(data.items())
    elif hasattr(data, "iloc") and hasattr(data, "columns"):  # pandas
        index = data.index
        levels = [name for name in index.names if name is not None and name not in data.columns]
        columns = [*data.items(), *((name, index.get_level_values(name)) for name in levels)]
        if index.names == [None] and not hasattr(index, "step"):
            columns.append(("", index))
    elif hasattr(data, "column_names"):  # Arrow
        columns = [(name, data[name]) for name in data.column_names]
    elif hasattr(data, "get_columns"):  # Polars
        columns = [(column.name, column) for column in data.get_columns()]
    elif isinstance(data, np.ndarray) and data.dtype.names:
        columns = [(name, data[name]) for name in data.dtype.names]
    else:
        raise InputError(
            f"{table.name} has type {type(data).__name__}, which has no named columns. "
            "Pass a data frame or a dict of arrays.",
            code="table-unsupported-format",
        )
    return [(str(name), column) for name, column in columns]


def open_table(table: MemoryTable, request: ColumnRequest) -> StoreTable:
    store = _MemoryStore(table, request.variable_size)
    return StoreTable(table.name, lambda: nullcontext(store), request)


def read_column_names(table: MemoryTable, _request: ColumnRequest) -> list[str]:
    return [name for name, _ in _list_columns(table)]
