"""Read plain HDF5 files, including MATLAB version 7.3 files."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import h5py
import numpy as np

from pytest_conformal.errors import InputError
from pytest_conformal.io.files import format_path, translate_read_errors
from pytest_conformal.io.remote import TablePath, ensure_local_path
from pytest_conformal.io.tables.cf_conventions import CF_ATTRIBUTE_NAMES, get_text_attribute
from pytest_conformal.io.tables.columns import ColumnRequest
from pytest_conformal.io.tables.store_table import StoreTable, read_variable_names
from pytest_conformal.io.tables.stores import (
    ArrayStore,
    Slices,
    Variable,
    VariableDefect,
    build_cf_variable,
    compute_chunk_cache_size,
)
from pytest_conformal.io.tables.typed_columns import TypedColumn

_MATLAB_NUMERIC_CLASSES = re.compile(r"double|single|logical|u?int\d+")
# pandas cannot be used to read these, because PyTables unpickles their attributes.
_PANDAS_DATA = VariableDefect(
    "table-unsupported-format",
    "was written by pandas' `to_hdf`, which stores categories and times as integer codes. "
    "Convert it with `pandas.read_hdf(...).to_parquet(...)`",
)
_EXTERNAL_DATA = VariableDefect(
    "table-external-data",
    "is stored in other files, which the hash would not cover. Give those files as `data`, or "
    "copy the values into this file",
)
_BROKEN_LINK = VariableDefect("table-broken-link", "is a dangling HDF5 link. Write the file again")
_UNWRITTEN_CHUNKS = VariableDefect(
    "table-unwritten-rows",
    "has rows that were never written, and would be read as 0. Write the file again",
)


class _Hdf5Store(ArrayStore):
    def __init__(self, file: Any) -> None:
        self._file = file

    def list_paths(self, requested_names: Sequence[str]) -> list[str]:
        paths = list(self._walk_group(self._file, "", {self._file["/"].id}))
        requested_paths = (name.removeprefix("/") for name in requested_names if "/" in name)
        paths += [
            path for path in requested_paths if isinstance(self._file.get(path), h5py.Dataset)
        ]
        return list(dict.fromkeys(paths))

    def has_only_pandas_data(self) -> bool:
        has_data = False
        for path in self._walk_group(self._file, "", {self._file["/"].id}):
            if not _is_in_pandas_group(self._file[path.rpartition("/")[0] or "/"]):
                return False
            has_data = True
        return has_data

    def _walk_group(self, group: Any, prefix: str, visited: set[object]) -> Iterator[str]:
        """Yield every link, except to a visited group or a dataset visited under the same name."""
        subgroups = []
        for key in group:
            is_external = isinstance(group.get(key, getlink=True), h5py.ExternalLink)
            item = None if is_external else group.get(key)
            if item is None:
                yield prefix + key
            elif isinstance(item, h5py.Group):
                subgroups.append((key, item))
            elif isinstance(item, h5py.Dataset) and (key, item.id) not in visited:
                visited.add((key, item.id))
                if item.dtype.names:
                    yield from (f"{prefix}{key}/{field}" for field in item.dtype.names)
                else:
                    yield prefix + key
        for key, subgroup in subgroups:
            if subgroup.id not in visited:
                visited.add(subgroup.id)
                yield from self._walk_group(subgroup, f"{prefix}{key}/", visited)

    def get_variable(self, path: str) -> Variable:
        parent_path, _, key = path.rpartition("/")
        parent = self._file[parent_path or "/"]
        if isinstance(parent, h5py.Dataset):
            return self._build_variable(parent, key)
        if isinstance(parent.get(key, getlink=True), h5py.ExternalLink):
            return _build_unreadable_variable(_EXTERNAL_DATA)
        if parent.get(key) is None:
            return _build_unreadable_variable(_BROKEN_LINK)
        return self._build_variable(_open_with_chunk_cache(parent, key), None)

    def _build_variable(self, dataset: Any, field: str | None) -> Variable:
        dtype = dataset.dtype[field] if field else dataset.dtype
        rank, filter_ids = len(dataset.shape or ()), _list_filter_ids(dataset)
        source = dataset.fields(field) if field else dataset
        attributes = {key: dataset.attrs[key] for key in CF_ATTRIBUTE_NAMES if key in dataset.attrs}
        # HDF5's default fill value is 0, which is far more often data than a missing value.
        is_numeric = dtype.base.kind in "iuf"
        fill_value = (dataset.fillvalue[field] if field else dataset.fillvalue) if is_numeric else 0
        has_fill_value = bool(np.any(fill_value))

        def find_defect() -> VariableDefect | None:
            if dataset.is_virtual or dataset.external or dataset.file != self._file:
                return _EXTERNAL_DATA
            if _is_in_pandas_group(dataset):
                return _PANDAS_DATA
            if defect := _find_matlab_defect(dataset.attrs):
                return defect
            if not all(map(h5py.h5z.filter_avail, filter_ids)):
                import_module("hdf5plugin")  # registers zstd, Blosc, bzip2 and others
            for filter_id in filter_ids:
                if not h5py.h5z.filter_avail(filter_id):
                    return VariableDefect(
                        "table-unsupported-compression",
                        f"is compressed with HDF5 filter {filter_id}. Save it with gzip or zstd",
                    )
            return None if has_fill_value else _find_unwritten_chunks(dataset)

        is_string = dtype.kind == "O" and h5py.check_string_dtype(dtype)
        variable = build_cf_variable(
            (dataset.shape or ()) + dtype.shape,
            np.dtype("S") if is_string else dtype.base,
            lambda slices: (
                source[slices[:rank]][(..., *slices[rank:])] if dtype.shape else source[slices]
            ),
            _get_dimension_names(dataset) + [None] * len(dtype.shape),
            attributes,
            fill_value if has_fill_value else None,
        )
        variable = replace(
            variable,
            find_defect=find_defect,
            is_zero_initialized=is_numeric and not has_fill_value,
            chunk_shape=dataset.chunks + dtype.shape if filter_ids else (),
        )
        # MATLAB stores the axes in reverse order.
        return _transpose_variable(variable) if "MATLAB_class" in dataset.attrs else variable


def _build_unreadable_variable(defect: VariableDefect) -> Variable:
    return Variable(
        (), np.dtype(float), lambda _: TypedColumn(np.empty(0)), find_defect=lambda: defect
    )


def _is_in_pandas_group(item: Any) -> bool:
    return "pandas_type" in item.attrs or (item.name != "/" and _is_in_pandas_group(item.parent))


def _find_matlab_defect(attributes: Any) -> VariableDefect | None:
    """MATLAB stores text as character codes, and an object as six integers that refer to it."""
    class_name = get_text_attribute(attributes, "MATLAB_class")
    if attributes.get("MATLAB_empty"):  # the dataset holds the array's shape
        return VariableDefect("table-no-rows", "is an empty MATLAB array. Write the file again")
    if class_name and not _MATLAB_NUMERIC_CLASSES.fullmatch(class_name):
        return VariableDefect(
            "table-unsupported-type",
            f"has the MATLAB class `{class_name}`. Save it as numbers, or use `parquetwrite`",
        )
    return None


def _transpose_variable(variable: Variable) -> Variable:
    def read_transposed(slices: Slices) -> TypedColumn:
        return variable.read_slices(slices[::-1]).map_arrays(np.transpose)

    shape, chunk_shape = variable.shape[::-1], variable.chunk_shape[::-1]
    return replace(variable, shape=shape, chunk_shape=chunk_shape, read_slices=read_transposed)


def _list_filter_ids(dataset: Any) -> list[int]:
    properties = dataset.id.get_create_plist()
    return [properties.get_filter(index)[0] for index in range(properties.get_nfilters())]


def _open_with_chunk_cache(group: Any, key: str) -> Any:
    dataset = group[key]
    if not _list_filter_ids(dataset):
        return dataset
    cache_size = compute_chunk_cache_size(dataset.shape, dataset.chunks, dataset.dtype.itemsize)
    del dataset  # an open dataset keeps its existing cache
    access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    access.set_chunk_cache(10_007, cache_size, 1.0)
    return h5py.Dataset(h5py.h5d.open(group.id, key.encode(), access), readonly=True)


def _get_dimension_names(dataset: Any) -> list[str | None]:
    if dataset.is_scale and dataset.ndim == 1:
        paths = [dataset.name]
    else:
        paths = [
            _get_scale_path(axis) or axis.label for axis in (dataset.dims if dataset.shape else ())
        ]
    return [path.rpartition("/")[2] if path else None for path in paths]


def _get_scale_path(axis: Any) -> str | None:
    # A dataset copied from another file has dangling references to its dimension scales.
    with suppress(RuntimeError, OSError, KeyError):
        return str(axis[0].name or "") if len(axis) else None
    return None


def _find_unwritten_chunks(dataset: Any) -> VariableDefect | None:
    if dataset.chunks is None:
        return _UNWRITTEN_CHUNKS if dataset.size and not dataset.id.get_storage_size() else None
    chunk_counts = (
        math.ceil(length / chunk_length)
        for length, chunk_length in zip(dataset.shape, dataset.chunks, strict=True)
    )
    return _UNWRITTEN_CHUNKS if dataset.id.get_num_chunks() < math.prod(chunk_counts) else None


@contextmanager
def _open_file(path: TablePath) -> Iterator[Any]:
    with (
        translate_read_errors(path, "HDF5"),
        h5py.File(ensure_local_path(path), "r", locking="best-effort") as file,
    ):
        yield file


@contextmanager
def _open_store(path: TablePath) -> Iterator[ArrayStore]:
    with _open_file(path) as file:
        store = _Hdf5Store(file)
        if store.has_only_pandas_data():  # its column names are not the names of datasets
            message = f"{format_path(path)} {_PANDAS_DATA.description}."
            raise InputError(message, code=_PANDAS_DATA.code)
        yield store


def is_netcdf_file(path: TablePath) -> bool:
    with _open_file(path) as file:
        return "_NCProperties" in file.attrs


def find_unwritten_chunks(path: TablePath, variable_path: str) -> VariableDefect | None:
    """Check a netCDF-4 variable, whose dataset has a prefix if a dimension has the same name."""
    group_path, _, name = variable_path.rpartition("/")
    with _open_file(path) as file:
        group = file[group_path or "/"]
        return _find_unwritten_chunks(group.get(f"_nc4_non_coord_{name}", group[name]))


def open_table(path: TablePath, request: ColumnRequest) -> StoreTable:
    return StoreTable(format_path(path), partial(_open_store, path), request)


def read_column_names(path: TablePath, _request: ColumnRequest) -> list[str]:
    return read_variable_names(partial(_open_store, path))
