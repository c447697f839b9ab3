"""Read NumPy NPZ archives incrementally, without unpickling."""

import math
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from pytest_conformal.errors import InputError
from pytest_conformal.io.files import format_path, translate_read_errors
from pytest_conformal.io.remote import TablePath, ensure_local_path
from pytest_conformal.io.tables.columns import ColumnRequest
from pytest_conformal.io.tables.store_table import StoreTable, read_variable_names
from pytest_conformal.io.tables.stores import ArrayStore, Slices, Variable
from pytest_conformal.io.tables.typed_columns import TypedColumn


class _NpzStore(ArrayStore):
    def __init__(self, archive: zipfile.ZipFile, exit_stack: ExitStack) -> None:
        self._archive, self._exit_stack = archive, exit_stack

    def list_paths(self, requested_names: Sequence[str]) -> list[str]:
        names = self._archive.namelist()
        return [name.removesuffix(".npy") for name in names if name.endswith(".npy")]

    def get_variable(self, path: str) -> Variable:
        stream = self._exit_stack.enter_context(self._archive.open(f"{path}.npy"))
        is_version_1 = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, is_fortran_order, dtype = read_header(stream)
        data_offset, cell_count = stream.tell(), math.prod(shape[1:])

        def read_elements(start: int, count: int) -> NDArray[Any]:
            if stream.tell() != (offset := data_offset + start * dtype.itemsize):
                stream.seek(offset)
            return np.frombuffer(stream.read(count * dtype.itemsize), dtype, count)

        @cache
        def read_array() -> NDArray[Any]:
            elements = read_elements(0, math.prod(shape))
            return elements.reshape(shape, order="F" if is_fortran_order else "C")

        def read_slices(slices: Slices) -> TypedColumn:
            rows = range(shape[0])[slices[0]] if shape else range(0)
            if is_fortran_order or not shape or len(rows) == shape[0]:
                return TypedColumn(np.asarray(read_array()[slices]))
            elements = read_elements(rows.start * cell_count, len(rows) * cell_count)
            return TypedColumn(elements.reshape(-1, *shape[1:])[(slice(None), *slices[1:])])

        return Variable(shape, dtype, read_slices, chunk_shape=shape)


@contextmanager
def _open_store(path: TablePath) -> Iterator[ArrayStore]:
    with (
        translate_read_errors(path, "NPZ"),
        zipfile.ZipFile(ensure_local_path(path)) as archive,
        ExitStack() as exit_stack,
    ):
        store = _NpzStore(archive, exit_stack)
        if not store.list_paths(()):
            raise InputError(
                f"{format_path(path)} is a spreadsheet or another ZIP archive without NumPy "
                "arrays. Save the table as CSV, or extract the archive.",
                code="table-unsupported-format",
            )
        yield store


def open_table(path: TablePath, request: ColumnRequest) -> StoreTable:
    return StoreTable(format_path(path), partial(_open_store, path), request)


def read_column_names(path: TablePath, _request: ColumnRequest) -> list[str]:
    return read_variable_names(partial(_open_store, path))
