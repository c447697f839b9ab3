"""Read a file of Arrow record batches as a table."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from pytest_conformal.arrays import Axis
from pytest_conformal.category_arrays import StoredType
from pytest_conformal.errors import InputError
from pytest_conformal.io.files import format_path, translate_read_errors
from pytest_conformal.io.remote import TablePath, get_file_size
from pytest_conformal.io.tables.arrow import (
    convert_array,
    convert_list_array,
    convert_ragged_array,
    get_element_type,
    infer_row_shape,
    is_list_type,
    is_ragged_type,
)
from pytest_conformal.io.tables.batch import (
    SEGMENT_BATCH_COUNT,
    Batch,
    Segment,
    TableSource,
    compute_batch_size,
    make_row_locator,
)
from pytest_conformal.io.tables.columns import ColumnRequest, ColumnSelection
from pytest_conformal.io.tables.typed_columns import Column, TypedColumn, build_batch
from pytest_conformal.ragged_arrays import VARIABLE_SIZE_HINT

# pandas' nullable dtypes, which only its metadata distinguishes from NumPy's.
_NULLABLE_DTYPE = re.compile(r"(U?Int|Float)\d+|boolean|string")


class ArrowFile(ABC):
    format_name: str
    path: TablePath
    schema: Any
    group_row_counts: list[int]  # of the groups of rows that can be read separately

    @property
    def row_count(self) -> int:
        return sum(self.group_row_counts)

    @abstractmethod
    def iter_record_batches(
        self, names: Sequence[str], batch_size: int, groups: range
    ) -> Iterator[Any]:
        """Yield non-empty batches of at most `batch_size` rows that have the columns `names`."""

    def estimate_value_count(self) -> int:
        """Estimate the number of values in the largest column."""
        return get_file_size(self.path) // np.dtype(float).itemsize


class ArrowTable(TableSource):
    def __init__(self, file: ArrowFile, request: ColumnRequest) -> None:
        self._file, self._location, schema = file, format_path(file.path), file.schema
        with translate_read_errors(file.path, file.format_name):
            header, ranges = _read_header(file)
            self._stored_types = _read_nullable_types(schema)
            request.require_dimension_columns(header, self._location)
            self._selection = request.resolve_columns(
                header,
                self._location,
                lambda index: index in ranges or _is_numeric_type(schema.field(index).type),
            )
            indices = self._selection.indices
            self._ranges = {index: ranges[index] for index in indices if index in ranges}
            self._field_names = {
                index: schema.field(index).name for index in indices if index not in ranges
            }
            self._ragged_indices = {
                index
                for index in self._selection.get_names_by_index(request.variable_size)
                if index in self._field_names and is_ragged_type(schema.field(index).type)
            }
            self._shapes = {
                index: self._infer_shape(schema.field(index))
                for index in self._field_names
                if index not in self._ragged_indices
            }
            cell_counts = list(map(math.prod, self._shapes.values()))
            if self._ragged_indices:
                cell_counts.append(file.estimate_value_count() // max(file.row_count, 1))
        self._batch_size = compute_batch_size([*cell_counts, *self._selection.stack_sizes])
        self.segments = list(_merge_row_groups(file, SEGMENT_BATCH_COUNT * self._batch_size))

    def get_axes(self, name: str) -> tuple[Axis, ...]:
        return self._selection.get_axes(name)

    def read_segment(
        self, segment: Segment, names: Collection[str] | None = None
    ) -> Iterator[Batch]:
        file, (groups, offset) = self._file, segment.position
        selection, stop_offset = self._selection.select_names(names), offset + segment.max_row_count
        indices = set(selection.indices)
        fields = {index: name for index, name in self._field_names.items() if index in indices}
        with translate_read_errors(file.path, file.format_name):
            for batch in file.iter_record_batches(list(fields.values()), self._batch_size, groups):
                yield self._convert_batch(batch, offset, fields, selection)
                offset += batch.num_rows
            if offset != stop_offset:
                raise ValueError(
                    f"it has {offset:,} rows where its metadata declares {stop_offset:,}"
                )
        if segment == self.segments[-1]:
            pa.default_memory_pool().release_unused()

    def _convert_batch(
        self, record_batch: Any, offset: int, fields: dict[int, str], selection: ColumnSelection
    ) -> Batch:
        locate_row, row_count = make_row_locator(self._location, offset), record_batch.num_rows
        columns: dict[int, Column] = {
            index: TypedColumn(values.start + values.step * np.arange(offset, offset + row_count))
            for index, values in self._ranges.items()
        }
        for index, name in fields.items():
            array = record_batch.column(name)
            if index in self._ragged_indices:
                columns[index] = convert_ragged_array(array, name, locate_row)
            elif shape := self._shapes[index]:
                columns[index] = convert_list_array(array, shape, name, locate_row)
            elif stored_type := self._stored_types.get(name):
                columns[index] = replace(convert_array(array), stored_type=stored_type)
            else:
                columns[index] = convert_array(array)
        return build_batch(row_count, columns, selection, locate_row)

    def _infer_shape(self, field: Any) -> tuple[int, ...]:
        subject = f"{self._location}: column '{field.name}'"
        if pa.types.is_nested(get_element_type(field.type)) or pa.types.is_map(field.type):
            raise InputError(
                f"{subject} has type {field.type}. Store each field in a separate column.",
                code="table-unsupported-type",
            )
        if getattr(field.type, "extension_name", None) == "pandas.period":
            raise InputError(
                f"{subject} contains periods. Convert them with `to_timestamp()`.",
                code="table-unsupported-type",
            )
        if not is_list_type(field.type) or not self._file.row_count:
            return ()
        groups = range(len(self._file.group_row_counts))
        batches = self._file.iter_record_batches([field.name], 16, groups)
        shapes = (infer_row_shape(batch.column(field.name)) for batch in batches)
        shape = next(filter(None, shapes), (0,))
        if not math.prod(shape):
            raise InputError(
                f"{subject} contains empty lists. {VARIABLE_SIZE_HINT}",
                code="table-ragged-array",
            )
        return shape


def list_column_names(file: ArrowFile) -> list[str]:
    with translate_read_errors(file.path, file.format_name):
        return _read_header(file)[0]


def _merge_row_groups(file: ArrowFile, min_row_count: int) -> Iterator[Segment]:
    first_group = offset = row_count = 0
    for stop_group, group_row_count in enumerate(file.group_row_counts, 1):
        row_count += group_row_count
        if row_count >= min_row_count or (row_count and stop_group == len(file.group_row_counts)):
            yield Segment(row_count, (range(first_group, stop_group), offset))
            first_group, offset, row_count = stop_group, offset + row_count, 0


def _read_pandas_metadata(schema: Any) -> Any:
    return json.loads((schema.metadata or {}).get(b"pandas", "{}"))


def _read_nullable_types(schema: Any) -> dict[str, StoredType]:
    return {
        column.get("field_name"): StoredType(column["numpy_type"])
        for column in _read_pandas_metadata(schema).get("columns", ())
        if _NULLABLE_DTYPE.fullmatch(str(column.get("numpy_type")))
    }


def _read_header(file: ArrowFile) -> tuple[list[str], dict[int, range]]:
    """Return the names, and by column index each RangeIndex that pandas stored as metadata."""
    schema = file.schema
    names = ["" if name.startswith("__index_level_") else name for name in schema.names]
    ranges = {}
    for index in _read_pandas_metadata(schema).get("index_columns", ()):
        if isinstance(index, dict) and index["name"] and str(index["name"]) not in names:
            values = range(index["start"], index["stop"], index["step"])
            if len(values) == file.row_count:  # otherwise the metadata is stale
                ranges[len(names)] = values
                names.append(str(index["name"]))
    return names, ranges


def _is_numeric_type(arrow_type: Any) -> bool:
    types = pa.types
    predicates = (types.is_floating, types.is_integer, types.is_decimal, types.is_duration)
    return any(predicate(get_element_type(arrow_type)) for predicate in predicates)
