"""Finding one table's rows in another, in a few bytes per row."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pytest_conformal.arrays import (
    BoolArray,
    FloatArray,
    HashArray,
    IntArray,
    drain_chunks,
    find_segment_starts,
    iter_blocks,
)
from pytest_conformal.scan.batch import ScoredBatch
from pytest_conformal.scan.hashing import compute_row_hashes
from pytest_conformal.scan.rows import Rows

_PROBE_ROW_COUNT = 2_000
_PRECISION_PROBE_ROW_COUNT = 20
_PREFILTER_COLUMN_COUNT = 2
_FLOAT32_DIGIT_COUNT = 9
_MAX_FILTER_BITS_LOG2 = 25  # so that a filter fits in the cache


@dataclass(frozen=True)
class BloomFilter:
    """One bit for each prefix of a row hash. It is much faster than a binary search."""

    columns: Sequence[str]
    bits: NDArray[np.uint8]

    @classmethod
    def from_hashes(cls, columns: Sequence[str], hashes: HashArray) -> Self:
        bit_count = 1 << min((32 * len(hashes)).bit_length(), _MAX_FILTER_BITS_LOG2)
        bits = np.zeros(bit_count, dtype=bool)
        for block in iter_blocks(len(hashes), 1):
            bits[_compute_bit_indices(hashes[block], bit_count)] = True
        return cls(columns, np.packbits(bits, bitorder="little"))

    def contains(self, hashes: HashArray) -> BoolArray:
        """False positives are possible, but false negatives are not."""
        indices = _compute_bit_indices(hashes, 8 * len(self.bits))
        return (self.bits.take(indices >> 3) >> (indices.astype(np.uint8) & 7) & 1).view(bool)


@dataclass(frozen=True)
class RowIndex:
    """The hashes of a table's rows.

    On few columns, distinct rows can collide in float32, so a float64 index is then kept too.
    """

    filters: list[BloomFilter]  # the last covers all the columns
    exact_columns: Sequence[str]
    hashes: HashArray  # sorted
    float64_index: RowIndex | None = None

    def select_precision(self, rows: Rows) -> RowIndex:
        """Return the index whose precision suits the table that starts with `rows`."""
        if self.float64_index and _exceeds_float32(rows, self.filters[-1].columns):
            return self.float64_index
        return self

    def find_rows(self, rows: Rows) -> tuple[IntArray, IntArray]:
        """Return the indices of the matching rows, and the first index of each in `hashes`."""
        candidates = np.arange(len(rows))
        for bloom_filter in self.filters:
            subset = None if len(candidates) == len(rows) else candidates
            hashes = compute_row_hashes(rows, bloom_filter.columns, self.exact_columns, subset)
            passed = np.flatnonzero(bloom_filter.contains(hashes))
            candidates, hashes = candidates[passed], hashes[passed]
        order = np.argsort(hashes)
        positions = np.searchsorted(self.hashes, hashes[order]).clip(max=len(self.hashes) - 1)
        match_mask = self.hashes[positions] == hashes[order]
        return candidates[order][match_mask], positions[match_mask]


type _HashChunks = list[tuple[tuple[HashArray, ...], ...]]  # by batch, precision and filter


class RowIndexAccumulator:
    def __init__(self, columns: Sequence[str], first_rows: Rows) -> None:
        """`first_rows` determine the precision of each column, and the prefilter's columns."""
        scalars = _get_scalar_columns(first_rows, columns, _PROBE_ROW_COUNT)
        distinct_counts = {name: len(np.unique(values)) for name, values in scalars.items()}
        exact_columns = [
            tuple(n for n in scalars if _collides_in_float32(scalars[n], distinct_counts[n]))
        ]
        if len(columns) <= _PREFILTER_COLUMN_COUNT and _exceeds_float32(first_rows, columns):
            exact_columns.append(tuple(scalars))
        self._precisions = list(dict.fromkeys(exact_columns))
        # The most varied columns reject most rows, whose other columns then need no hash.
        varied = sorted(scalars, key=lambda n: -distinct_counts[n])[:_PREFILTER_COLUMN_COUNT]
        self._filter_columns = [varied, columns] if 0 < len(varied) < len(columns) else [columns]

    def summarize_batch(self, batch: Rows | ScoredBatch) -> _HashChunks:
        rows = batch if isinstance(batch, Rows) else batch.rows
        hashes = (
            tuple(compute_row_hashes(rows, columns, exact) for columns in self._filter_columns)
            for exact in self._precisions
        )
        return [tuple(hashes)]

    def merge_states(self, left: _HashChunks, right: _HashChunks) -> _HashChunks:
        return left + right

    def finalize_state(self, state: _HashChunks) -> RowIndex:
        indexes = []
        for exact_columns, hashes in zip(self._precisions, drain_chunks(state), strict=True):
            hashes[-1].sort()
            filters = list(map(BloomFilter.from_hashes, self._filter_columns, hashes, strict=True))
            indexes.append(RowIndex(filters, exact_columns, hashes[-1]))
        return replace(indexes[0], float64_index=indexes[1] if len(indexes) > 1 else None)


@dataclass(frozen=True)
class Matches:
    """The rows of a table that an indexed table also holds."""

    row_count: int
    indexed_hashes: HashArray  # sorted
    matched_positions: IntArray  # in `indexed_hashes`, at the first of equal hashes
    locate_first: Callable[[], str] | None  # lazy, since finding a row's line is slow

    def count_occurrences(self) -> tuple[IntArray, IntArray]:
        """Return the multiplicity in the indexed table of each distinct row, and of each match."""
        starts = find_segment_starts(self.indexed_hashes)
        counts = np.diff(starts, append=len(self.indexed_hashes))
        return counts, counts[np.searchsorted(starts, self.matched_positions)]


@dataclass(frozen=True)
class _MatchState:
    row_count: int
    positions: list[IntArray]
    locate_first: Callable[[], str] | None


class MatchAccumulator:
    def __init__(self, index: RowIndex, first_rows: Rows) -> None:
        self._index = index.select_precision(first_rows)

    def summarize_batch(self, batch: ScoredBatch) -> _MatchState:
        indices, positions = self._index.find_rows(batch.rows)
        locate_first = batch.rows.make_locator(int(indices.min())) if len(indices) else None
        return _MatchState(len(indices), [np.unique(positions)], locate_first)

    def merge_states(self, left: _MatchState, right: _MatchState) -> _MatchState:
        positions = left.positions + right.positions
        if sum(map(len, positions)) > 2 * len(self._index.hashes):  # bounds the memory
            positions = [np.unique(np.concatenate(positions))]
        row_count = left.row_count + right.row_count
        return _MatchState(row_count, positions, left.locate_first or right.locate_first)

    def finalize_state(self, state: _MatchState) -> Matches:
        positions = np.unique(np.concatenate(state.positions))
        return Matches(state.row_count, self._index.hashes, positions, state.locate_first)


def _compute_bit_indices(hashes: HashArray, bit_count: int) -> IntArray:
    return (hashes >> np.uint64(65 - bit_count.bit_length())).view(np.int64)


def _get_scalar_columns(
    rows: Rows, columns: Sequence[str], max_row_count: int
) -> dict[str, FloatArray]:
    numbers = {name: rows.numbers[name] for name in columns if name in rows.numbers}
    return {name: values[:max_row_count] for name, values in numbers.items() if values.ndim == 1}


def _exceeds_float32(rows: Rows, columns: Sequence[str]) -> bool:
    """Whether the first rows have more precision than a stored or printed float32 has."""
    scalars = _get_scalar_columns(rows, columns, _PRECISION_PROBE_ROW_COUNT)
    return not all(
        value == float(f"{value:.{_FLOAT32_DIGIT_COUNT}g}")
        or struct.pack(">d", value).endswith(bytes(3))
        for column in scalars.values()
        for value in column.tolist()
    )


def _collides_in_float32(column: FloatArray, distinct_count: int) -> bool:
    with np.errstate(over="ignore"):
        return len(np.unique(column.astype(np.float32))) < 0.99 * distinct_count
