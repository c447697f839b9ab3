"""A chunk is the part of a table that one task reads, and a tally is what the task saw there."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

from pytest_conformal.arrays import IntArray
from pytest_conformal.io.tables.batch import Batch, Segment
from pytest_conformal.scan.rows import CategoryEncoder


@dataclass(frozen=True)
class Chunk:
    partition_index: int
    segment: Segment
    row_range: range  # within the segment; it is too long if a text file has blank lines
    offset: int = 0  # of its first row in the partition
    group_ids: IntArray | None = None  # the table's id of each of its groups, as they appear

    def select_batches(self, batches: Iterator[Batch], batch_size: int | None) -> Iterator[Batch]:
        """Cut the segment's `batches` to `row_range`, and at each multiple of `batch_size`."""
        first, offset = self.row_range.start, 0
        # The last chunk reads to the end, since that is where a reader validates its segment.
        is_last = self.row_range.stop == self.segment.max_row_count
        last, step = sys.maxsize if is_last else self.row_range.stop, batch_size or sys.maxsize
        for batch in batches:
            start, stop = max(offset, first), min(offset + batch.row_count, last)
            while start < stop:
                end = min(stop, start - start % step + step)
                yield batch.slice_rows(start - offset, end - offset)
                start = end
            if (offset := offset + batch.row_count) >= last:
                return


@dataclass
class ReadTally:
    stored_row_count: int = 0
    row_count: int = 0  # after `where` and `drop_missing`
    dropped_row_count: int = 0
    filter_values: dict[str, set[str]] = field(default_factory=dict)  # that each `where` matched
    units: list[tuple[str, dict[str, str]]] = field(default_factory=list)  # of each file
    groups: CategoryEncoder = field(default_factory=CategoryEncoder)

    def add_tally(self, other: ReadTally) -> None:
        """Add the rows that follow. Units are validated as they are read, and so not kept."""
        self.stored_row_count += other.stored_row_count
        self.row_count += other.row_count
        self.dropped_row_count += other.dropped_row_count
        for column, values in other.filter_values.items():
            self.filter_values.setdefault(column, set()).update(values)
        self.groups.encode_names(other.groups.names)
