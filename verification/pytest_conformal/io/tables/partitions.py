"""Read a directory of Parquet files as one table, with Hive-style `key=value` partitions."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import takewhile
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

import numpy as np

from pytest_conformal.arrays import Axis
from pytest_conformal.categories import get_time_type
from pytest_conformal.errors import InputError
from pytest_conformal.io.files import format_path, is_parquet_file, list_member_files, make_absolute
from pytest_conformal.io.names import match_names
from pytest_conformal.io.remote import TablePath
from pytest_conformal.io.tables.batch import Batch, Categorical, Segment, TableSource
from pytest_conformal.io.tables.columns import ColumnRequest
from pytest_conformal.io.tables.parsing import parse_float, parse_numeric_column


def parse_partition_values(path: TablePath) -> dict[str, str]:
    """Parse the `key=value` directories directly above `path`, outermost first."""
    location = make_absolute(path) if isinstance(path, Path) else PurePosixPath(path.url)
    parent_names = (parent.name for parent in location.parents)
    pairs = [name.split("=", 1) for name in takewhile(lambda name: "=" in name[1:], parent_names)]
    return {
        unquote(key): "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, value in reversed(pairs)
    }


class PartitionedTable(TableSource):
    """A column stored in a file takes precedence over a partition key of the same name."""

    def __init__(
        self,
        source: TablePath,
        request: ColumnRequest,
        open_file: Callable[[TablePath, ColumnRequest], TableSource],
    ) -> None:
        self._request = request
        self._partitions: list[tuple[TableSource, dict[str, str]]] = []
        self._non_numeric_names: set[str] = set()
        for path in list_member_files(source):
            if path != source and not is_parquet_file(path):
                raise InputError(
                    f"{format_path(path)} is not Parquet, unlike the other files in its directory. "
                    "Move it, or append /**/*.parquet to the table's path.",
                    code="table-mixed-formats",
                )
            values = parse_partition_values(path)
            keys = list(values)
            indices = match_names(request.names, keys, format_path(path), "partition key")
            constants = {name: values[keys[index]] for name, index in indices.items()}
            self._non_numeric_names |= {
                name for name, text in constants.items() if parse_float(text) is None
            }
            table = open_file(path, replace(request, optional=request.optional | {*constants}))
            if table.max_row_count:
                self._partitions.append((table, constants))
        self.segments = [
            Segment(segment.max_row_count, (index, segment))
            for index, (table, _) in enumerate(self._partitions)
            for segment in table.segments
        ]

    def get_axes(self, name: str) -> tuple[Axis, ...]:
        return self._partitions[0][0].get_axes(name)

    def read_segment(
        self, segment: Segment, names: Collection[str] | None = None
    ) -> Iterator[Batch]:
        index, file_segment = segment.position
        table, constants = self._partitions[index]
        # A stored column must not be omitted, or its partition key would replace it.
        for batch in table.read_segment(
            file_segment, None if names is None else {*names, *constants}
        ):
            for name in constants.keys() - batch.numbers.keys() - batch.categoricals.keys():
                self._add_constant_column(batch, name, constants[name])
            yield batch

    def _add_constant_column(self, batch: Batch, name: str, text: str) -> None:
        request, is_numeric = self._request, name not in self._non_numeric_names
        is_type_inferred = name in request.numeric_or_categorical
        if name in request.numeric or (is_type_inferred and is_numeric):
            value = parse_numeric_column([text], name, batch.locate_row)
            batch.numbers[name] = value.repeat(batch.row_count)
            if time_type := get_time_type(text):
                batch.time_types[name] = time_type
        if name in request.categorical or (is_type_inferred and not is_numeric):
            codes = np.zeros(batch.row_count, np.int32)
            batch.categoricals[name] = Categorical.from_strings([text], codes)
