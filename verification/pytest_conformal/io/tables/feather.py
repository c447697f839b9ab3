"""Read Arrow IPC files, which are Feather files of version 2, and Arrow IPC streams."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from pytest_conformal.io.files import read_file_prefix, translate_read_errors
from pytest_conformal.io.remote import TablePath
from pytest_conformal.io.tables.arrow_table import ArrowFile, ArrowTable, list_column_names
from pytest_conformal.io.tables.columns import ColumnRequest

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class _IpcFile(ArrowFile):
    format_name = "Feather or Arrow"

    def __init__(self, path: TablePath) -> None:
        self.path, self._is_stream = path, not read_file_prefix(path).startswith(b"ARROW1")
        with translate_read_errors(path, self.format_name):
            if self._is_stream:
                _validate_stream_end(path)
            with self._open_batches([]) as (schema, _):
                self.schema = schema
            with self._open_batches([0]) as (_, batches):
                row_counts = [batch.num_rows for batch in batches]
        self.group_row_counts = [sum(row_counts)] if self._is_stream else row_counts

    def iter_record_batches(
        self, names: Sequence[str], batch_size: int, groups: range
    ) -> Iterator[Any]:
        indices = [self.schema.names.index(name) for name in names]
        with self._open_batches(indices or [0], groups) as (_, batches):
            for batch in batches:
                batch.validate(full=True)  # the format has no checksum, and offsets are trusted
                starts = range(0, batch.num_rows, batch_size)
                yield from (batch.slice(start, batch_size) for start in starts)

    @contextmanager
    def _open_batches(
        self, field_indices: list[int], groups: range | None = None
    ) -> Iterator[tuple[Any, Iterator[Any]]]:
        """Yield the schema and the record batches. Empty `field_indices` selects every field.

        A stream cannot seek, so it is a single group.
        """
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=field_indices)
        path = self.path
        with pa.OSFile(str(path)) if isinstance(path, Path) else path.open("rb") as source:
            if self._is_stream:
                reader = pa.ipc.open_stream(source, options=options)
                yield reader.schema, iter(reader)
            else:
                reader = pa.ipc.open_file(source, options=options)
                groups = groups or range(reader.num_record_batches)
                yield reader.schema, map(reader.get_batch, groups)


def _validate_stream_end(path: TablePath) -> None:
    """pyarrow reads a stream that is truncated between two batches without an error."""
    with path.open("rb") as file:
        file.seek(-len(_END_OF_STREAM), os.SEEK_END)
        if file.read() != _END_OF_STREAM:
            raise ValueError("it has no end-of-stream marker")


def open_table(path: TablePath, request: ColumnRequest) -> ArrowTable:
    return ArrowTable(_IpcFile(path), request)


def read_column_names(path: TablePath, _request: ColumnRequest) -> list[str]:
    return list_column_names(_IpcFile(path))
