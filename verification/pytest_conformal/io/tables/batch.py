"""The interface that every table reader implements, and the batches that it yields."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Self

import numpy as np

from pytest_conformal.arrays import Axis, FloatArray, IntArray
from pytest_conformal.categories import TimeType
from pytest_conformal.category_arrays import (
    CategoryNames,
    ObjectArray,
    StoredType,
    assign_codes,
    build_category_array,
    format_distinct_categories,
)
from pytest_conformal.ragged_arrays import RaggedArray

MAX_BATCH_ROW_COUNT = 65_536
MAX_BATCH_VALUE_COUNT = 3 << 17  # per column
SEGMENT_BATCH_COUNT = 4  # enough to make opening a file cheap beside reading it

# In text files only. Excludes `None` and `missing`, which are valid category names.
MISSING_CATEGORY_NAMES = frozenset(
    {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "nan", "NaN", "NAN", "NaT", "null", "NULL"}
)

# Maps a row's index in a batch to its location for error messages, such as `test.csv:12`.
type RowLocator = Callable[[int], str]


@dataclass(frozen=True)
class MemoryTable:
    """A data frame, an Arrow table, an xarray Dataset, a structured array or a dict of arrays."""

    name: str
    data: object


@dataclass(frozen=True)
class Categorical:
    """Row i has the value `values[codes[i]]`, whose name is `names[codes[i]]`.

    The model receives the values, and everything else uses the names. Codes are local to a batch.
    Names may repeat: None and NaN are two values with the name "".
    """

    codes: IntArray
    names: CategoryNames
    values: Sequence[Any]
    stored_type: StoredType | None = None  # None for the fields of a text file

    @classmethod
    def from_values(cls, values: Sequence[Any], codes: IntArray, stored_type: StoredType) -> Self:
        """Keep the distinct `values` of a typed column unchanged."""
        return cls(codes, format_distinct_categories(values), values, stored_type)

    @classmethod
    def from_strings(cls, fields: Sequence[str], codes: IntArray | None = None) -> Self:
        """Parse the fields of a text file, which may be padded, repeated or spell a missing value.

        Without `codes`, there is one field per row.
        """
        names = list(map(str.strip, fields))
        distinct_names = set(names)
        if not distinct_names.isdisjoint(MISSING_CATEGORY_NAMES):
            names = ["" if name in MISSING_CATEGORY_NAMES else name for name in names]
        elif codes is not None and len(distinct_names) == len(names):
            return cls(codes, CategoryNames(names), names)
        codes_by_name: dict[str, int] = {}
        field_codes, names = assign_codes(names, codes_by_name), list(codes_by_name)
        codes = field_codes if codes is None else field_codes[codes]
        return cls(codes, CategoryNames(names), [name or np.nan for name in names])

    def take_rows(self, indices: IntArray) -> Self:
        """Drop unused categories if they outnumber the rows, since each one takes time."""
        codes = self.codes[indices]
        if len(codes) >= len(self.names):
            return replace(self, codes=codes)
        used_codes, codes = np.unique(codes, return_inverse=True)
        names = CategoryNames(map(self.names.__getitem__, used_codes.tolist()))
        values = list(map(self.values.__getitem__, used_codes.tolist()))
        return replace(self, codes=codes, names=names, values=values)

    def list_keys(self) -> list[str]:
        return list(map(self.get_key, range(len(self.names))))

    def get_key(self, code: int) -> str:
        """Identify a category: a stored string by itself, any other by its canonical name."""
        return self.names[code] if self.is_stored_string(code) else self.names.canonical[code]

    def is_stored_string(self, code: int) -> bool:
        return self.stored_type is not None and isinstance(self.values[code], str)

    def to_objects(self) -> ObjectArray:
        """Return the value of each row."""
        return build_category_array(self.values, self.stored_type)[self.codes]


@dataclass(frozen=True)
class Batch:
    """Consecutive rows, with columns keyed by the names in the spec.

    The arrays in `numbers` have shape `(row_count,)` or `(row_count, *cell_shape)` and may be
    read-only. A missing value is NaN in `numbers` and "" in `categoricals`.
    """

    row_count: int
    numbers: dict[str, FloatArray]
    categoricals: dict[str, Categorical]
    locate_row: RowLocator
    units: dict[str, str]  # of the numeric columns for which the file declares one
    time_types: dict[str, TimeType]  # of the numeric columns that hold times, as seconds
    # The columns with `variable_size`. For each, `numbers` has the rows' extremes and sizes.
    ragged: dict[str, RaggedArray] = field(default_factory=dict)
    # On request, these replace `categoricals`. Each converts only the rows at the given indices.
    deferred: dict[str, Callable[[IntArray], Categorical]] = field(default_factory=dict)

    def slice_rows(self, start: int, stop: int) -> Self:
        """`ragged` and `deferred` must be empty."""
        if stop - start == self.row_count:
            return self
        return replace(
            self,
            row_count=stop - start,
            numbers={name: values[start:stop] for name, values in self.numbers.items()},
            categoricals={
                name: replace(column, codes=column.codes[start:stop])
                for name, column in self.categoricals.items()
            },
            locate_row=lambda index: self.locate_row(start + index),
        )


@dataclass(frozen=True)
class Segment:
    """Consecutive rows that can be read without the previous ones, such as a Parquet row group."""

    max_row_count: int  # exact, unless a text file has lines that are not rows
    position: Any = None  # in its table's own terms


class TableSource(ABC):
    """An opened table. It holds no open file, so several threads or processes can read it."""

    segments: list[Segment]

    @property
    def max_row_count(self) -> int:
        return sum(segment.max_row_count for segment in self.segments)

    def iter_batches(self) -> Iterator[Batch]:
        return chain.from_iterable(map(self.read_segment, self.segments))

    def is_cached(self, segment: Segment) -> bool:
        """Whether `read_segment` would return batches that are already decoded."""
        return False

    @abstractmethod
    def read_segment(
        self, segment: Segment, names: Collection[str] | None = None
    ) -> Iterator[Batch]:
        """Yield non-empty batches in order. Columns that are not in `names` may be omitted."""

    @abstractmethod
    def get_axes(self, name: str) -> tuple[Axis, ...]:
        """Return the cell axes of an array column, or () if the file does not describe them."""


def compute_batch_size(cell_counts: Iterable[int]) -> int:
    """Return the number of rows per batch, for columns with `cell_counts` values per row."""
    return max(1, min(MAX_BATCH_ROW_COUNT, MAX_BATCH_VALUE_COUNT // max([1, *cell_counts])))


def make_row_locator(location: str, row_offset: int) -> RowLocator:
    """Locate rows by 1-based row number, for formats that have no line numbers."""
    return lambda index: f"{location}, row {row_offset + index + 1}"
