"""The interface to collections of named arrays: NPZ, HDF5, netCDF, Zarr and in-memory tables."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pytest_conformal.arrays import BoolArray
from pytest_conformal.io.tables.cf_conventions import Attributes, decode_array, get_decoded_dtype
from pytest_conformal.io.tables.typed_columns import TypedColumn

type Slices = tuple[slice, ...]  # one per axis

_MIN_CHUNK_CACHE_SIZE, MAX_CHUNK_CACHE_SIZE = 4 << 20, 256 << 20  # bytes per column


class VariableDefect(NamedTuple):
    """Why a variable cannot be read. `description` follows its name in the error message."""

    code: str
    description: str


@dataclass(frozen=True)
class Variable:
    """A lazily read array and its metadata."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read_slices: Callable[[Slices], TypedColumn]
    dimensions: tuple[str | None, ...] = ()  # one per axis, or empty
    attributes: Attributes = field(default_factory=dict)
    find_defect: Callable[[], VariableDefect | None] = lambda: None
    is_zero_initialized: bool = False  # unwritten elements are read as 0
    # Masks the indices along an axis that lie in a chunk which is not stored and is read as data.
    find_absent_indices: Callable[[int], BoolArray] | None = None
    # Of the blocks that are decompressed as a whole, so that a segment should not be shorter.
    chunk_shape: tuple[int, ...] = ()


class ArrayStore(ABC):
    allows_row_vectors = True  # a column may have shape (1, n)

    @abstractmethod
    def list_paths(self, requested_names: Sequence[str]) -> list[str]:
        """List the paths of the arrays, including any aliases in `requested_names`."""

    @abstractmethod
    def get_variable(self, path: str) -> Variable: ...

    def build_header(self, paths: list[str], requested_names: Sequence[str]) -> list[str]:
        """Name `fluxes/Q_e` as `Q_e`, unless its path is requested or `Q_e` is ambiguous."""
        base_names = [path.rpartition("/")[2] for path in paths]
        name_counts = Counter(base_names)
        return [
            next(
                (name for name in (path, f"/{path}") if name in requested_names),
                base_name if name_counts[base_name] == 1 else path,
            )
            for path, base_name in zip(paths, base_names, strict=True)
        ]


type StoreOpener = Callable[[], AbstractContextManager[ArrayStore]]


def compute_chunk_cache_size(
    shape: Sequence[int], chunk_shape: Sequence[int], item_size: int
) -> int:
    """Size an HDF5 cache for a row of chunks, because an evicted chunk is decompressed again."""
    size = 2 * chunk_shape[0] * math.prod(shape[1:]) * item_size
    return min(max(size, _MIN_CHUNK_CACHE_SIZE), MAX_CHUNK_CACHE_SIZE)


def build_cf_variable(
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    read_raw: Callable[[Slices], NDArray[Any]],
    dimensions: Sequence[str | None],
    attributes: Attributes,
    storage_fill: Any = None,
) -> Variable:
    """Decode by the CF conventions, in which strings have a trailing axis of characters.

    `storage_fill` is the value of unwritten elements, if it marks them as missing.
    """
    variable = Variable(
        shape,
        get_decoded_dtype(dtype, attributes) if dtype.kind in "iuf" else dtype,
        lambda slices: decode_array(np.asarray(read_raw(slices)), attributes, storage_fill),
        tuple(dimensions),
        attributes,
    )
    if dtype != "S1" or len(shape) < 2:
        return variable

    def read_strings(slices: Slices) -> TypedColumn:
        characters = np.ascontiguousarray(read_raw((*slices, slice(None))))
        return decode_array(characters.view(f"S{shape[-1]}")[..., 0], attributes)

    return replace(
        variable, shape=shape[:-1], read_slices=read_strings, dimensions=tuple(dimensions[:-1])
    )
