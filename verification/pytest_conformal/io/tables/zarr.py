"""Read Zarr directory stores of version 2 or 3, with or without xarray's metadata."""

import asyncio
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from xarray.backends import ZarrStore
from zarr.storage import LocalStore

from pytest_conformal.arrays import BoolArray
from pytest_conformal.errors import InputError
from pytest_conformal.io.files import format_path, translate_read_errors
from pytest_conformal.io.remote import TablePath, ensure_local_path
from pytest_conformal.io.tables.chunk_cache import ChunkCache
from pytest_conformal.io.tables.columns import ColumnRequest
from pytest_conformal.io.tables.store_table import StoreTable, read_variable_names
from pytest_conformal.io.tables.stores import ArrayStore, Variable, build_cf_variable

_ABSENT_CHUNK_OFFSET = 2**64 - 1  # in the index of a shard


class _UntracedStore(LocalStore):
    """Puts a frame of this package on the stack of each read in Zarr's threads.

    Without one, `FileAccessTracer` attributes the read to a model that is running meanwhile.
    """

    def get_sync(self, key: str, **options: Any) -> Any:
        return super().get_sync(key, **options)

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        options = {"prototype": prototype, "byte_range": byte_range}
        return await asyncio.to_thread(self.get_sync, key, **options)


class _ZarrStore(ArrayStore):
    def __init__(self, root: Any, directory: Path) -> None:
        self._root, self._directory = root, directory
        self._xarray_stores: dict[str, Any] = {}

    def list_paths(self, requested_names: Sequence[str]) -> list[str]:
        members = self._root.members(max_depth=None)
        return sorted(path for path, member in members if hasattr(member, "dtype"))

    def get_variable(self, path: str) -> Variable:
        array = self._root[path]
        dimensions, attributes = self._read_metadata(path, array)
        is_numeric = array.dtype.kind in "iuf"
        # The default fill value is 0, which is far more often data than a missing value.
        storage_fill = array.fill_value if is_numeric and array.fill_value else None
        chunk_lengths = array.read_chunk_sizes
        cache = ChunkCache(array.__getitem__, chunk_lengths, array.dtype.itemsize)
        variable = build_cf_variable(
            array.shape, array.dtype, cache.read_slices, dimensions, attributes, storage_fill
        )
        chunk_shape = tuple(max(lengths, default=1) for lengths in chunk_lengths)
        variable = replace(variable, chunk_shape=chunk_shape)
        is_fill_masked = storage_fill is not None or attributes.get("_FillValue") == 0
        if is_fill_masked or array.dtype.kind not in "biuf":
            return variable
        return replace(
            variable,
            is_zero_initialized=is_numeric,
            find_absent_indices=partial(_find_absent_indices, array, self._directory / path),
        )

    def _read_metadata(self, path: str, array: Any) -> tuple[Sequence[str | None], dict[str, Any]]:
        """Return the dimension names and the attributes."""
        names = getattr(array.metadata, "dimension_names", None)
        names = names or array.attrs.get("_ARRAY_DIMENSIONS", ())
        if array.ndim and not (names and all(names)):  # xarray requires a name for each axis
            return names, dict(array.attrs)
        group_path, _, name = path.rpartition("/")
        if group_path not in self._xarray_stores:
            self._xarray_stores[group_path] = ZarrStore(
                self._root[group_path] if group_path else self._root,
                mode="r",
                use_zarr_fill_value_as_mask=array.metadata.zarr_format == 2,  # as in `open_zarr`
            )
        return names, self._xarray_stores[group_path].open_store_variable(name).attrs


def _find_absent_indices(array: Any, directory: Path, axis: int) -> BoolArray:
    """Mask the indices along `axis` that lie in a chunk which is not stored."""
    mask = np.zeros(array.shape[axis], bool)
    edges = [list(pairwise(np.cumsum([0, *sizes]))) for sizes in array.write_chunk_sizes]
    for file_index in np.ndindex(*map(len, edges)):
        file = directory / array.metadata.encode_chunk_key(file_index)
        ranges = [axis_edges[index] for axis_edges, index in zip(edges, file_index, strict=True)]
        file_mask = mask[slice(*ranges[axis])]
        if not file.is_file():
            file_mask[:] = True
        elif array.metadata.zarr_format == 3 and array.shards:
            # A shard at the array's edge has index entries for chunks outside the array.
            absent_chunks = _read_absent_chunks(array, file)[
                tuple(
                    slice(math.ceil((stop - start) / length))
                    for (start, stop), length in zip(ranges, array.chunks, strict=True)
                )
            ]
            is_absent = absent_chunks.any(tuple(set(range(array.ndim)) - {axis}))
            file_mask |= is_absent.repeat(array.chunks[axis])[: len(file_mask)]
    return mask


def _read_absent_chunks(array: Any, shard_path: Path) -> BoolArray:
    """Read a shard's index: an offset and a length for each chunk, then a 4-byte checksum."""
    codec = array.metadata.codecs[0].to_dict()["configuration"]
    shape = tuple(np.floor_divide(array.shards, array.chunks))
    value_count = 2 * math.prod(shape)
    index_size = 8 * value_count + 4 * (len(codec["index_codecs"]) - 1)
    offset = shard_path.stat().st_size - index_size if codec["index_location"] == "end" else 0
    index = np.fromfile(shard_path, "<u8", value_count, offset=offset)
    return np.asarray(index[::2] == _ABSENT_CHUNK_OFFSET).reshape(shape)


@contextmanager
def _open_store(path: TablePath) -> Iterator[ArrayStore]:
    with translate_read_errors(path, "a Zarr group"):
        directory = ensure_local_path(path)
        root = zarr.open(_UntracedStore(directory, read_only=True), mode="r")
        if isinstance(root, zarr.Array):
            raise InputError(
                f"{format_path(path)} is a single Zarr array. Specify the group that contains it.",
                code="table-unsupported-format",
            )
        yield _ZarrStore(root, directory)


def open_table(path: TablePath, request: ColumnRequest) -> StoreTable:
    return StoreTable(format_path(path), partial(_open_store, path), request)


def read_column_names(path: TablePath, _request: ColumnRequest) -> list[str]:
    return read_variable_names(partial(_open_store, path))
