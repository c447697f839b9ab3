"""Read classic netCDF and netCDF-4 files through xarray."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import netCDF4
import numpy as np
from numpy.typing import NDArray
from xarray.backends import NetCDF4DataStore
from xarray.backends.netCDF4_ import NETCDF4_PYTHON_LOCK

from pytest_conformal.errors import InputError
from pytest_conformal.io.extras import require_extra
from pytest_conformal.io.files import format_path, read_file_prefix, translate_read_errors
from pytest_conformal.io.remote import TablePath, ensure_local_path
from pytest_conformal.io.tables.columns import ColumnRequest
from pytest_conformal.io.tables.netcdf3 import raise_if_truncated
from pytest_conformal.io.tables.store_table import StoreTable, read_variable_names
from pytest_conformal.io.tables.stores import (
    ArrayStore,
    Slices,
    Variable,
    VariableDefect,
    build_cf_variable,
    compute_chunk_cache_size,
)


class _NetcdfStore(ArrayStore):
    """The netCDF library is not thread-safe, so each call to it holds xarray's lock."""

    def __init__(self, path: TablePath, root: Any) -> None:
        self._path = path
        self._sources: dict[str, tuple[Any, str, str | None]] = {}  # group, variable and field
        with NETCDF4_PYTHON_LOCK:
            self._is_hdf5 = root.ds.disk_format == "HDF5"
            # The library would follow links to other files, which the hash would not cover.
            if self._is_hdf5 and not root.ds.getncattr("_IsNetcdf4"):
                raise InputError(
                    f"{format_path(path)} is plain HDF5, not netCDF. Change its suffix to .h5.",
                    code="table-unsupported-format",
                )
            self._add_sources(root, "")

    def _add_sources(self, group: Any, prefix: str) -> None:
        for name, source in group.ds.variables.items():
            for field in getattr(source.dtype, "names", None) or [None]:
                self._sources[prefix + name + (f"/{field}" if field else "")] = group, name, field
        for name in group.ds.groups:
            self._add_sources(group.get_child_store(name), f"{prefix}{name}/")

    def list_paths(self, requested_names: Sequence[str]) -> list[str]:
        return list(self._sources)

    def get_variable(self, path: str) -> Variable:
        group, name, field = self._sources[path]
        with NETCDF4_PYTHON_LOCK:
            source = group.ds.variables[name]
            stored = group.open_store_variable(name, source)
            is_string = source.dtype is str
            is_ragged = isinstance(source.datatype, netCDF4.VLType)
            is_prefilled = is_ragged or field is not None or source.get_fill_value() is not None
            if chunk_shape := stored.encoding.get("chunksizes"):
                size = compute_chunk_cache_size(stored.shape, chunk_shape, stored.dtype.itemsize)
                source.set_var_chunk_cache(size, 10_007, 1.0)
        dtype = stored.dtype[field] if field else stored.dtype

        def read_raw(slices: Slices) -> NDArray[Any]:
            raw = stored[slices[: stored.ndim]].to_numpy()
            return np.asarray(raw[field][(..., *slices[stored.ndim :])] if field else raw)

        variable = build_cf_variable(
            stored.shape + dtype.shape,
            np.dtype("U" if is_string else object) if is_ragged else dtype.base,
            read_raw,
            [*stored.dims, *[None] * dtype.ndim],
            stored.attrs,
            _get_default_fill(dtype.base) if "_FillValue" not in stored.attrs else None,
        )
        variable = replace(variable, chunk_shape=chunk_shape + dtype.shape if chunk_shape else ())
        if is_prefilled or not self._is_hdf5:
            return variable
        return replace(
            variable,
            find_defect=partial(self._find_unwritten_chunks, path),
            is_zero_initialized=dtype.kind in "iuf",
        )

    def _find_unwritten_chunks(self, path: str) -> VariableDefect | None:
        """Without prefilling, the netCDF library reads an absent chunk as uninitialized memory."""
        subject = f"{format_path(self._path)}: '{path}' was written without fill values, so it"
        require_extra("hdf5", subject, ["h5py"])
        from pytest_conformal.io.tables.hdf5 import find_unwritten_chunks

        return find_unwritten_chunks(self._path, path)


def _get_default_fill(dtype: np.dtype[Any]) -> Any:
    """Return the value of unwritten elements. By netCDF's conventions, every byte is valid data."""
    is_masked = dtype.kind in "iuf" and dtype.itemsize > 1
    return netCDF4.default_fillvals[dtype.str[1:]] if is_masked else None


@contextmanager
def _open_store(path: TablePath) -> Iterator[ArrayStore]:
    with translate_read_errors(path, "netCDF"):
        local_path = ensure_local_path(path)
        if read_file_prefix(path).startswith(b"CDF"):
            with local_path.open("rb") as file:
                raise_if_truncated(file)
        with NETCDF4_PYTHON_LOCK:
            root = NetCDF4DataStore.open(str(local_path.absolute()))  # type: ignore[no-untyped-call]
        with closing(root):
            yield _NetcdfStore(path, root)


def open_table(path: TablePath, request: ColumnRequest) -> StoreTable:
    return StoreTable(format_path(path), partial(_open_store, path), request)


def read_column_names(path: TablePath, _request: ColumnRequest) -> list[str]:
    return read_variable_names(partial(_open_store, path))
