"""Read Parquet files."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from pytest_conformal.io.files import translate_read_errors
from pytest_conformal.io.remote import REQUEST_SIZE, TablePath
from pytest_conformal.io.tables.arrow_table import ArrowFile, ArrowTable, list_column_names
from pytest_conformal.io.tables.columns import ColumnRequest

_BUFFER_SIZE = 1 << 16  # without a buffer, pyarrow reads a whole row group at once


class _ParquetFile(ArrowFile):
    format_name = "Parquet"

    def __init__(self, path: TablePath) -> None:
        self.path, self._metadata = path, None
        with translate_read_errors(path, self.format_name), self._open_file() as file:
            self._metadata, self.schema = file.metadata, file.schema_arrow
            row_groups = map(file.metadata.row_group, range(file.num_row_groups))
            self.group_row_counts = [group.num_rows for group in row_groups]
            if self.row_count != file.metadata.num_rows:
                raise ValueError(
                    f"its row groups have {self.row_count:,} rows, "
                    f"but its metadata declares {file.metadata.num_rows:,}"
                )

    def iter_record_batches(
        self, names: Sequence[str], batch_size: int, groups: range
    ) -> Iterator[Any]:
        with self._open_file() as file:
            yield from file.iter_batches(batch_size, groups, columns=names, use_threads=False)

    def estimate_value_count(self) -> int:
        metadata: Any = self._metadata
        groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
        columns = range(metadata.num_columns)
        return max(sum(int(group.column(i).num_values) for group in groups) for i in columns)

    def _open_file(self) -> Any:
        path = self.path
        return pq.ParquetFile(
            path if isinstance(path, Path) else path.open("rb", buffering=0),
            metadata=self._metadata,
            buffer_size=_BUFFER_SIZE if isinstance(path, Path) else REQUEST_SIZE,
            pre_buffer=False,
            page_checksum_verification=True,
        )


def open_table(path: TablePath, request: ColumnRequest) -> ArrowTable:
    return ArrowTable(_ParquetFile(path), request)


def read_column_names(path: TablePath, _request: ColumnRequest) -> list[str]:
    return list_column_names(_ParquetFile(path))
