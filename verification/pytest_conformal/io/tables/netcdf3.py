"""Detect a truncated classic netCDF file, past whose end the netCDF library reads zeros."""

import math
import os
from typing import IO, NamedTuple

_ITEM_SIZES = dict(enumerate((1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8), 1))  # by type code


class _Extent(NamedTuple):
    offset: int
    size: int  # in bytes; of one record if `has_records`
    has_records: bool


class _HeaderReader:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.file_size = file, os.fstat(file.fileno()).st_size
        version = self._read_integer(4) & 0xFF
        self._count_size, self._offset_size = 8 if version == 5 else 4, 4 if version == 1 else 8
        self.record_count = self._read_count()

    def read_extents(self) -> list[_Extent]:
        lengths = []
        for _ in range(self._read_list_length()):
            self._skip_values(1)
            lengths.append(self._read_count())  # 0 for the record dimension
        self._skip_attributes()
        extents = []
        for _ in range(self._read_list_length()):
            self._skip_values(1)
            shape = [lengths[self._read_count()] for _ in range(self._read_count())]
            self._skip_attributes()
            size = _ITEM_SIZES[self._read_integer(4)] * math.prod(filter(None, shape))
            self._read_count()  # the padded size, which overflows for a large variable
            extents.append(_Extent(self._read_integer(self._offset_size), size, 0 in shape))
        return extents

    def _read_integer(self, size: int) -> int:
        if self._file.tell() + size > self.file_size:
            raise ValueError("it ends inside its header")
        return int.from_bytes(self._file.read(size))

    def _read_count(self) -> int:
        return self._read_integer(self._count_size)

    def _read_list_length(self) -> int:
        self._read_integer(4)  # the list's tag, which is implied by the order of the lists
        return self._read_count()

    def _skip_values(self, item_size: int) -> None:
        size = self._read_count() * item_size
        self._file.seek(size + -size % 4, os.SEEK_CUR)

    def _skip_attributes(self) -> None:
        for _ in range(self._read_list_length()):
            self._skip_values(1)
            self._skip_values(_ITEM_SIZES[self._read_integer(4)])


def raise_if_truncated(file: IO[bytes]) -> None:
    """Raise ValueError if `file` is shorter than its header states."""
    header = _HeaderReader(file)
    extents = header.read_extents()
    sizes = [extent.size for extent in extents if extent.has_records]
    record_size = sizes[0] if len(sizes) == 1 else sum(size + -size % 4 for size in sizes)
    ends = (
        offset + size + (header.record_count - 1) * record_size * has_records
        for offset, size, has_records in extents
        if header.record_count or not has_records
    )
    if (expected_size := max(ends, default=0)) > header.file_size:
        raise ValueError(f"it has {header.file_size:,} of {expected_size:,} bytes")
