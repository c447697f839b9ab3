"""Read the arrays of a store as the columns of a table."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import batched, chain
from threading import RLock

import numpy as np

from pytest_conformal.arrays import Axis, FloatArray
from pytest_conformal.errors import InputError, format_list
from pytest_conformal.io.tables.axes import COORDINATE_DTYPE_KINDS, build_axis
from pytest_conformal.io.tables.batch import (
    SEGMENT_BATCH_COUNT,
    Batch,
    Segment,
    TableSource,
    compute_batch_size,
    make_row_locator,
)
from pytest_conformal.io.tables.cf_conventions import (
    describe_unsupported_time,
    get_decoded_unit,
)
from pytest_conformal.io.tables.columns import ColumnRequest
from pytest_conformal.io.tables.row_layout import (
    RowLayout,
    build_layout_from_dimensions,
    count_block_rows,
    infer_row_layout,
)
from pytest_conformal.io.tables.stores import ArrayStore, StoreOpener, Variable, VariableDefect
from pytest_conformal.io.tables.typed_columns import TypedColumn, build_batch
from pytest_conformal.io.tables.unwritten import find_unwritten_tail

_STORE_LOCK = RLock()  # the netCDF library is not thread-safe, even for separate files


class StoreTable(TableSource):
    def __init__(self, location: str, open_store: StoreOpener, request: ColumnRequest) -> None:
        self._location, self._open_store = location, open_store
        self._row_dimensions = request.row_dimensions
        with _STORE_LOCK, open_store() as store:
            self._stored_paths = stored_paths = store.list_paths(request.names)
            header = store.build_header(stored_paths, request.names)
            # A row dimension without coordinates is available as a column of indices.
            index_names = [name for name in self._row_dimensions if name not in header]
            paths = stored_paths + index_names

            def is_numeric(index: int) -> bool:
                is_stored = index < len(stored_paths)
                return not is_stored or store.get_variable(paths[index]).dtype.kind in "iufm"

            selection = request.resolve_columns(header + index_names, location, is_numeric)
            self._paths = {index: paths[index] for index in selection.indices}
            self._index_names = {
                path for index, path in self._paths.items() if index >= len(stored_paths)
            }
            variables = {
                path: store.get_variable(path)
                for path in self._paths.values()
                if path not in self._index_names
            }
            units = {}
            for path, variable in variables.items():
                if defect := _find_defect(variable):
                    message = f"{location}: '{path}' {defect.description}."
                    raise InputError(message, code=defect.code)
                units[path] = get_decoded_unit(variable.attributes)
            self._selection = selection.with_units(lambda index: units.get(paths[index], ""))
            self._layout = layout = self._build_layout(store, header, variables)
            cell_counts = [
                math.prod(variable.shape[axis] for axis in layout.get_cell_axes(path, variable))
                for path, variable in variables.items()
            ]
            self._batch_size = compute_batch_size([*cell_counts, *selection.stack_sizes])
            self.segments = self._list_segments(variables) if all(cell_counts) else []
            if self.segments:
                self._raise_if_tail_unwritten(variables)
                self._raise_if_chunks_absent(variables, request.outputs)

    def get_axes(self, name: str) -> tuple[Axis, ...]:
        if name not in self._selection.numeric:
            return self._selection.get_axes(name)
        path = self._paths[self._selection.numeric[name]]
        with _STORE_LOCK, self._open_store() as store:
            variable = self._get_variable(store, path)
            cell_axes = self._layout.get_cell_axes(path, variable)
            if not any(variable.dimensions) or all(variable.shape[axis] == 1 for axis in cell_axes):
                return ()
            return tuple(
                self._read_axis(store, path, variable.dimensions[axis], variable.shape[axis])
                for axis in cell_axes
            )

    def read_segment(
        self, segment: Segment, names: Collection[str] | None = None
    ) -> Iterator[Batch]:
        selection, (blocks, offset) = self._selection.select_names(names), segment.position
        with self._open_variables(selection.indices) as variables:
            for block in blocks:
                with _STORE_LOCK:
                    columns = {
                        index: self._layout.read_block(self._paths[index], variable, block)
                        for index, variable in variables.items()
                    }
                row_count = count_block_rows(block)
                locate_row = make_row_locator(self._location, offset)
                yield build_batch(row_count, columns, selection, locate_row)
                offset += row_count

    @contextmanager
    def _open_variables(self, indices: list[int]) -> Iterator[dict[int, Variable]]:
        """Hold the lock while the store is opened and closed, but not in between."""
        with _STORE_LOCK, self._open_store() as store:
            variables = {index: self._get_variable(store, self._paths[index]) for index in indices}
            _STORE_LOCK.release()
            try:
                yield variables
            finally:
                _STORE_LOCK.acquire()

    def _list_segments(self, variables: dict[str, Variable]) -> list[Segment]:
        length, *inner_lengths = self._layout.lengths
        chunk_lengths = [
            min(length, variable.chunk_shape[axis])
            for path, variable in variables.items()
            if variable.chunk_shape and (axis := self._layout.axes[path][0]) is not None
        ]
        if not (blocks := list(self._layout.iter_blocks(self._batch_size))):
            return []
        chunk_row_count = max(chunk_lengths, default=1) * math.prod(inner_lengths)
        block_count = max(SEGMENT_BATCH_COUNT, -(-chunk_row_count // count_block_rows(blocks[0])))
        segments, offset = [], 0
        for segment_blocks in batched(blocks, block_count, strict=False):
            row_count = sum(map(count_block_rows, segment_blocks))
            segments.append(Segment(row_count, (segment_blocks, offset)))
            offset += row_count
        return segments

    def _build_layout(
        self, store: ArrayStore, header: list[str], variables: dict[str, Variable]
    ) -> RowLayout:
        dimensions = self._row_dimensions
        if not dimensions:
            variables = variables or _find_first_array(store, self._stored_paths)
            return infer_row_layout(variables, self._location, store.allows_row_vectors)
        paths = [self._stored_paths[header.index(name)] for name in dimensions if name in header]
        coordinates = {path: store.get_variable(path) for path in paths}
        layout = build_layout_from_dimensions(variables | coordinates, dimensions, self._location)
        for name in self._index_names:
            layout.axes[name] = tuple(0 if dimension == name else None for dimension in dimensions)
        return layout

    def _get_variable(self, store: ArrayStore, path: str) -> Variable:
        if path not in self._index_names:
            return store.get_variable(path)
        indices = np.arange(self._layout.lengths[self._row_dimensions.index(path)])
        return Variable(indices.shape, indices.dtype, lambda slices: TypedColumn(indices[slices]))

    def _read_axis(
        self, store: ArrayStore, variable_path: str, name: str | None, length: int
    ) -> Axis:
        """Search for coordinates in the variable's group, then in the enclosing groups."""
        groups = variable_path.split("/")[:-1]
        for depth in range(len(groups), -1, -1):
            if name and (path := "/".join([*groups[:depth], name])) in self._stored_paths:
                variable = store.get_variable(path)
                if variable.shape == (length,) and variable.dtype.kind in COORDINATE_DTYPE_KINDS:
                    if _find_defect(variable):
                        break
                    coordinates = variable.read_slices((slice(0, length),))
                    return build_axis(name, coordinates, variable.attributes)
        return Axis(name, None, None)

    def _raise_if_chunks_absent(
        self, variables: dict[str, Variable], output_names: frozenset[str]
    ) -> None:
        """Zarr omits both an unwritten chunk and a chunk of zeros, and cannot tell them apart.

        An input, flag or id may well be 0 in rows for which another column was written. A label
        or prediction is never assumed to be 0, and neither is a row with no stored value.
        """
        selection, absent_masks = self._selection, {}
        paths = [self._paths[index] for index in selection.numeric_indices]
        row_axes = {path: self._layout.axes[path][0] for path in paths if path in variables}
        for path, axis in row_axes.items():
            if (variable := variables[path]).find_absent_indices and variable.shape:
                absent_masks[path] = variable.find_absent_indices(axis or 0)
        output_indices = chain.from_iterable(map(selection.get_numeric_indices, output_names))
        output_paths = {self._paths[index] for index in output_indices}
        absent_paths = [
            path for path, mask in absent_masks.items() if path in output_paths and mask.any()
        ]
        row_paths = [path for path, axis in row_axes.items() if axis is not None]
        if (
            not absent_paths
            and any(variables[path].dtype.kind == "f" for path in row_paths)
            and all(path in absent_masks for path in row_paths)
            and np.all([absent_masks[path] for path in row_paths], axis=0).any()
        ):
            absent_paths = row_paths
        if absent_paths:
            raise InputError(
                f"{self._location}: chunks of {format_list(absent_paths)} are absent, and would be "
                "read as 0. If they were never written, write the store again. If the zeros are "
                "valid data, set `write_empty_chunks` or a fill value of NaN when writing it.",
                code="table-unwritten-rows",
            )

    def _raise_if_tail_unwritten(self, variables: dict[str, Variable]) -> None:
        layout = self._layout
        length, *inner_lengths = layout.lengths
        numeric_paths = {self._paths[index] for index in self._selection.numeric_indices}
        paths = [
            path
            for path, variable in variables.items()
            if path in numeric_paths
            and variable.is_zero_initialized
            and layout.axes[path][0] is not None
        ]

        def read_range(path: str, start: int, stop: int) -> FloatArray:
            block = (slice(start, stop), *(slice(0, size) for size in inner_lengths))
            return layout.read_block(path, variables[path], block).to_floats()

        inner_row_count = math.prod(inner_lengths)
        step = max(1, self._batch_size // inner_row_count)
        if tail := find_unwritten_tail(paths, length, step, read_range):
            tail_paths, tail_length = tail
            raise InputError(
                f"{self._location}: the last {tail_length * inner_row_count:,} rows of "
                f"{format_list(tail_paths)} are all 0, so they were probably never written. "
                "Truncate the arrays to the written rows. If the zeros are valid data, create the "
                "arrays with NaN as the fill value.",
                code="table-unwritten-rows",
            )


def read_variable_names(open_store: StoreOpener) -> list[str]:
    """Return the column names of the non-scalar variables."""
    with _STORE_LOCK, open_store() as store:
        paths = store.list_paths(())
        columns = zip(store.build_header(paths, ()), paths, strict=True)
        return [name for name, path in columns if store.get_variable(path).shape]


def _find_first_array(store: ArrayStore, paths: list[str]) -> dict[str, Variable]:
    """Return a variable that determines the row count when no column is requested."""
    for path in paths:
        if (variable := store.get_variable(path)).shape:
            return {path: variable}
    return {}


def _find_defect(variable: Variable) -> VariableDefect | None:
    if variable.dtype.kind not in "biufSUTMm":
        return VariableDefect(
            "table-unsupported-type",
            f"has dtype {variable.dtype}. Save it as real numbers or strings, without pickling",
        )
    if defect := variable.find_defect():
        return defect
    description = describe_unsupported_time(variable.attributes)
    return VariableDefect("table-unsupported-time", description) if description else None
