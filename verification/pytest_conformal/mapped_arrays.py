"""Read-only arrays that are backed by temporary files, so that large fields need little memory."""

import mmap
import tempfile
from collections.abc import Sequence
from threading import Lock
from typing import Any
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from pytest_conformal.errors import InputError

_MAX_IN_MEMORY_ROW_SIZE = 1 << 17  # values
# Linux maps the pages of one write together, and a block of cells touches them in every row.
_VALUES_PER_WRITE = 1 << 15
_mappings: WeakSet[mmap.mmap] = WeakSet()
_mappings_lock = Lock()


def should_spill(array: NDArray[Any]) -> bool:
    """Windows has no `madvise`, so arrays stay in memory there."""
    return array[:1].size > _MAX_IN_MEMORY_ROW_SIZE and hasattr(mmap.mmap, "madvise")


def concatenate_on_disk(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """The file has no name, so its space is freed with the array, or when the process ends."""
    dtype = np.result_type(*{array.dtype for array in arrays})
    try:
        with tempfile.TemporaryFile() as file:
            for array in arrays:
                for row in array:
                    values = np.ascontiguousarray(row, dtype).ravel()
                    for start in range(0, len(values), _VALUES_PER_WRITE):
                        file.write(values[start : start + _VALUES_PER_WRITE].data)
                    if source := _find_mapping(array):
                        source.madvise(mmap.MADV_DONTNEED)
            file.flush()
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False)
    except OSError as error:
        raise InputError(
            f"cannot write a temporary file for rows of {arrays[0][:1].size:,} values: "
            f"{error.strerror}. Free disk space, or set TMPDIR to another directory.",
            code="file-write-failed",
        ) from None
    with _mappings_lock:
        _mappings.add(mapping)
    return np.frombuffer(mapping, dtype).reshape(-1, *arrays[0].shape[1:])


def release_mapped_pages() -> None:
    """Remove the pages that were read from the resident set. The next access maps them again."""
    with _mappings_lock:
        mappings = list(_mappings)
    for mapping in mappings:
        mapping.madvise(mmap.MADV_DONTNEED)


def _find_mapping(array: NDArray[Any]) -> mmap.mmap | None:
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    owner = owner.obj if isinstance(owner, memoryview) else owner
    return owner if isinstance(owner, mmap.mmap) and owner in _mappings else None
