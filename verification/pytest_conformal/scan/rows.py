"""A selection of a batch's rows, which can be traced back to their position in a file."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pytest_conformal.arrays import (
    BoolArray,
    FloatArray,
    HashArray,
    InputArrays,
    IntArray,
    find_segment_starts,
)
from pytest_conformal.category_arrays import assign_codes
from pytest_conformal.conformal.binning import UNKNOWN_BIN, Binning
from pytest_conformal.errors import InputError, format_list
from pytest_conformal.io.remote import TablePath
from pytest_conformal.io.tables import Batch, Categorical, ColumnRequest, MemoryTable, open_table
from pytest_conformal.ragged_arrays import RaggedArray, format_size_column
from pytest_conformal.spec.schema import Spec

# The partition's index in the high bits, and the row's offset within it in the low bits.
type RowIds = NDArray[np.int64]

_OFFSET_BIT_COUNT = 40
_MAX_LISTED_ROW_COUNT = 4


@dataclass(frozen=True)
class Partition:
    """One file, store or in-memory table of those that make up a spec's table."""

    index: int
    name: str
    source: TablePath | MemoryTable
    columns: ColumnRequest

    def locate_row(self, offset: int) -> str:
        """Read the partition again, since only messages need the location of a row."""
        for batch in open_table(self.source, self.columns).iter_batches():
            if offset < batch.row_count:
                return batch.locate_row(offset)
            offset -= batch.row_count
        return self.name


@dataclass(frozen=True)
class Rows:
    partition: Partition
    batch_offset: int  # of the batch's first row in the partition
    batch: Batch
    numbers: dict[str, FloatArray]
    categoricals: dict[str, Categorical]
    batch_indices: IntArray | None = None  # None if every row of the batch is selected
    group_ids: IntArray | None = None
    array_hash_cache: dict[str, HashArray] = field(default_factory=dict)  # for the whole batch
    ragged: dict[str, RaggedArray] = field(default_factory=dict)  # see `Batch.ragged`

    def __len__(self) -> int:
        return self.batch.row_count if self.batch_indices is None else len(self.batch_indices)

    def compute_row_ids(self) -> RowIds:
        first_id = (self.partition.index << _OFFSET_BIT_COUNT) + self.batch_offset
        if self.batch_indices is None:
            return np.arange(first_id, first_id + len(self), dtype=np.int64)
        return self.batch_indices.astype(np.int64) + first_id

    def filter(self, mask: BoolArray) -> Self:
        if mask.all():
            return self
        indices = np.flatnonzero(mask)
        return replace(
            self,
            numbers={name: values[indices] for name, values in self.numbers.items()},
            ragged={name: values[indices] for name, values in self.ragged.items()},
            categoricals={
                name: column.take_rows(indices) for name, column in self.categoricals.items()
            },
            batch_indices=indices if self.batch_indices is None else self.batch_indices[indices],
            group_ids=None if self.group_ids is None else self.group_ids[indices],
        )

    def get_inputs(self, spec: Spec) -> InputArrays:
        return {
            name: self.categoricals[name].to_objects() if kind.is_category else self.numbers[name]
            for name, kind in spec.inputs.items()
        }

    def get_sizes(self, names: Iterable[str]) -> dict[str, FloatArray]:
        return {column: self.numbers[column] for column in map(format_size_column, names)}

    def restore_ragged(self, columns: InputArrays) -> dict[str, Any]:
        """Replace the extremes of each column with `variable_size` by all its values."""
        return {name: self.ragged.get(name, values) for name, values in columns.items()}

    def assign_bins(self, binning: Binning | None) -> IntArray | None:
        if not binning:
            return None
        if binning.edges:
            return np.asarray(
                binning.assign_by_edges(self.get_finite_scalars(binning.column, "by"))
            )
        column = self.categoricals[binning.column]
        bin_indices = binning.assign_by_category(column.names)[column.codes]
        unknown_mask = bin_indices == UNKNOWN_BIN
        self.raise_if_any(
            unknown_mask,
            f"{binning.column} is {format_categories(column, unknown_mask)}, which the calibration "
            "table lacks",
            f"It has {format_list(binning.categories)}. Add rows of the new category to it.",
            code="table-unknown-category",
        )
        return bin_indices

    def get_finite_scalars(self, column: str, spec_key: str) -> FloatArray:
        """Return `column`, which `spec_key` requires to hold one finite number per row."""
        if (values := self.numbers[column]).ndim > 1:
            raise InputError(
                f"{self.locate_row(0)}: {column} is an array of shape {values.shape[1:]}, but "
                f"`{spec_key}` requires one number per row. Name another column.",
                code="table-unexpected-array",
            )
        self.require_finite(values, column, f"`{spec_key}` requires a value. Fill it in.")
        return values

    def locate_row(self, index: int) -> str:
        return self.batch.locate_row(self._get_batch_index(index))

    def make_locator(self, index: int) -> Callable[[], str]:
        """Defer `locate_row`. The result can be pickled, and holds no reference to the batch."""
        return partial(self.partition.locate_row, self.batch_offset + self._get_batch_index(index))

    def raise_if_any(self, invalid_mask: BoolArray, problem: str, hint: str, *, code: str) -> None:
        """`invalid_mask` has one value for each row, or for each cell."""
        if not invalid_mask.any():
            return
        indices = np.flatnonzero(invalid_mask.reshape(len(self), -1).any(axis=1)).tolist()
        first, *others = map(self.locate_row, indices[:_MAX_LISTED_ROW_COUNT])
        details = f"{len(indices):,} of {len(self):,} rows examined"
        details += f"; also {', '.join(others)}" if others else ""
        if len(indices) > _MAX_LISTED_ROW_COUNT:
            details += f" and {len(indices) - _MAX_LISTED_ROW_COUNT:,} more"
        raise InputError(f"{first}: {problem} ({details}). {hint}", code=code)

    def require_finite(
        self, values: FloatArray, name: str, hint: str, code: str = "table-missing-value"
    ) -> None:
        if not (finite_mask := np.isfinite(values)).all():
            problem = f"{name} is missing or not finite (NaN or infinity)"
            self.raise_if_any(~finite_mask, problem, hint, code=code)

    def _get_batch_index(self, index: int) -> int:
        return index if self.batch_indices is None else int(self.batch_indices[index])


class CategoryEncoder:
    """Assigns consecutive codes to a table's group ids or categories, as they appear."""

    def __init__(self) -> None:
        self._codes: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._codes)

    @property
    def names(self) -> list[str]:
        return list(self._codes)

    def encode_names(self, names: Iterable[str]) -> IntArray:
        return assign_codes(names, self._codes)

    def encode(self, column: Categorical, prefix: str = "") -> IntArray:
        """Encode group ids, whose equivalent spellings are one group."""
        keys = column.names.canonical
        return self.encode_keys(column.codes, [prefix + key for key in keys] if prefix else keys)

    def encode_keys(self, codes: IntArray, keys: list[str]) -> IntArray:
        """Encode `keys[codes]`. New keys are numbered in row order, whatever the batch size."""
        row_count, lookup = len(codes), np.zeros(len(keys), dtype=np.int32)
        segment_starts = find_segment_starts(codes)
        first_rows = np.full(len(keys), row_count)
        np.minimum.at(first_rows, codes[segment_starts], segment_starts)
        used_codes = codes[np.sort(first_rows[first_rows < row_count])]
        lookup[used_codes] = self.encode_names(map(keys.__getitem__, used_codes.tolist()))
        return lookup[codes]


def map_categories(column: Categorical, values: list[Any]) -> NDArray[Any]:
    """Expand one value for each category to one for each row."""
    return np.array(values)[column.codes]


def compute_missing_mask(column: Categorical) -> BoolArray:
    return ~np.fromiter(map(bool, column.names), bool)[column.codes]


def format_categories(column: Categorical, mask: BoolArray) -> str:
    return format_list(f"'{column.names[code]}'" for code in np.unique(column.codes[mask]))
