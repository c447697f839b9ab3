"""Open and decode a table once, if several readers in one run need it."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from operator import getitem
from threading import Lock
from typing import Any

from pytest_conformal.arrays import Axis
from pytest_conformal.io.remote import TablePath
from pytest_conformal.io.tables import open_table, read_column_names
from pytest_conformal.io.tables.batch import Batch, MemoryTable, Segment, TableSource
from pytest_conformal.io.tables.columns import ColumnRequest

_MAX_BYTE_COUNT = 256 << 20  # of all tables together; a table that does not fit is read each time
_BYTES_PER_CATEGORY = 160  # beside its characters: the objects of its name, value and hashes

type _Source = TablePath | MemoryTable


@dataclass
class _Entry:
    source: _Source
    table: TableSource
    batches: dict[int, list[Batch]] = field(default_factory=dict)  # by the `id` of their segment
    reserved_byte_count: int = 0


class TableCache:
    """It lasts for one run, which fails if a file is modified. One thread opens the tables."""

    def __init__(self, sources: Iterable[_Source] = ()) -> None:
        """`sources` has each table once for each of its readers."""
        self._reader_counts = Counter(map(_identify_source, sources))
        self._entries: dict[Hashable, _Entry] = {}
        self._column_names: dict[Hashable, list[str]] = {}
        self._free_byte_count, self._lock = _MAX_BYTE_COUNT, Lock()

    def open_table(self, source: _Source, request: ColumnRequest) -> TableSource:
        if self._reader_counts[_identify_source(source)] < 2 or request.variable_size:
            return open_table(source, request)
        if (key := _build_key(source, request)) not in self._entries:
            self._entries[key] = _Entry(source, open_table(source, request))
        return _CachedTable(self, self._entries[key], source, request)

    def read_column_names(self, source: _Source, request: ColumnRequest) -> list[str]:
        if (key := _build_key(source, request)) not in self._column_names:
            self._column_names[key] = read_column_names(source, request)
        return self._column_names[key]

    def reserve_memory(self, entry: _Entry, byte_count: int) -> bool:
        """Raise the reservation of `entry` to `byte_count`, and return whether that fits."""
        with self._lock:
            increase = max(0, byte_count - entry.reserved_byte_count)
            if increase > self._free_byte_count:
                return False
            self._free_byte_count -= increase
            entry.reserved_byte_count += increase
            return True


class _CachedTable(TableSource):
    """Yields the same batches as the table itself, and is pickled as that table."""

    def __init__(
        self, cache: TableCache, entry: _Entry, source: _Source, request: ColumnRequest
    ) -> None:
        self._cache, self._entry, self._source, self._request = cache, entry, source, request
        self.segments = entry.table.segments
        # Each reader gives an in-memory table its own name, which messages must use.
        self._is_renamed = isinstance(source, MemoryTable) and source is not entry.source

    def __reduce__(self) -> tuple[Any, ...]:
        return getitem, ([self._get_uncached_table()], 0)

    def get_axes(self, name: str) -> tuple[Axis, ...]:
        return self._entry.table.get_axes(name)

    def is_cached(self, segment: Segment) -> bool:
        return id(segment) in self._entry.batches

    def read_segment(
        self, segment: Segment, names: Collection[str] | None = None
    ) -> Iterator[Batch]:
        if not self.is_cached(segment):
            batches = self._get_uncached_table().read_segment(segment, names)
            return self._store_batches(segment, batches) if names is None else batches
        cached = self._entry.batches[id(segment)]
        if not isinstance(self._source, MemoryTable):
            return iter(cached)
        return (
            replace(batch, locate_row=partial(self._locate_row, segment, index))
            for index, batch in enumerate(cached)
        )

    def _store_batches(self, segment: Segment, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Reserve memory for the whole table, so that no part of a large one is kept in vain."""
        stored, byte_count, row_count, table_row_count = [], 0, 0, self.max_row_count
        for batch in batches:
            byte_count += _estimate_byte_count(batch)
            row_count += batch.row_count
            stored.append(batch)
            yield batch
            table_byte_count = byte_count * table_row_count // row_count
            if not self._cache.reserve_memory(self._entry, table_byte_count):
                stored.clear()
                yield from batches
                return
        self._entry.batches[id(segment)] = stored

    def _get_uncached_table(self) -> TableSource:
        return open_table(self._source, self._request) if self._is_renamed else self._entry.table

    def _locate_row(self, segment: Segment, batch_index: int, index: int) -> str:
        batches = self._get_uncached_table().read_segment(segment)
        return next(islice(batches, batch_index, None)).locate_row(index)


def _identify_source(source: _Source) -> Hashable:
    return id(source.data) if isinstance(source, MemoryTable) else source


def _build_key(source: _Source, request: ColumnRequest) -> Hashable:
    fields = vars(request) | {"patterns": tuple(request.patterns.items())}
    return _identify_source(source), *fields.values()


def _estimate_byte_count(batch: Batch) -> int:
    return sum(values.nbytes for values in batch.numbers.values()) + sum(
        column.codes.nbytes + _BYTES_PER_CATEGORY * len(column.names) + sum(map(len, column.names))
        for column in batch.categoricals.values()
    )
