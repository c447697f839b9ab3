"""A bounded sample of a table's scored rows. A small table is kept whole."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pytest_conformal.arrays import (
    HashArray,
    InputArrays,
    IntArray,
    concatenate_rows,
    drain_chunks,
    spill_rows,
    take_rows,
)
from pytest_conformal.scan.accumulators import PriorityAccumulator
from pytest_conformal.scan.batch import LabelledPredictions, ScoredBatch
from pytest_conformal.scan.hashing import GOLDEN_RATIO_MULTIPLIER, MAX_PRIORITY, HashInputs
from pytest_conformal.scan.rows import RowIds

_MAX_VALUE_COUNT = 3_000_000  # over all cells of all inputs and outputs
_MIN_ROW_COUNT = 40
_MAX_SMALL_ROW_SIZE = 10_000  # values


@dataclass(frozen=True)
class Sample:
    """Rows in table order."""

    row_ids: RowIds
    row_hashes: HashArray
    group_ids: IntArray | None
    inputs: InputArrays
    outputs: dict[str, LabelledPredictions]

    def __len__(self) -> int:
        return len(self.row_ids)


@dataclass(frozen=True)
class _Chunk:
    row_ids: RowIds
    hash_inputs: HashInputs
    group_ids: IntArray | None
    inputs: InputArrays
    outputs: dict[str, LabelledPredictions]


@dataclass(frozen=True)
class _Candidates:
    chunks: list[_Chunk]
    max_priority: np.uint64 = MAX_PRIORITY  # a row above it cannot be in the sample


class SampleAccumulator(PriorityAccumulator[ScoredBatch, _Candidates]):
    """Keeps the rows whose ids hash lowest, which no order of processing can change."""

    def __init__(self, max_row_count: int, values_per_row: int, columns: Sequence[str]) -> None:
        self._columns = columns
        self._capacity = min(max_row_count, max(_MIN_ROW_COUNT, _MAX_VALUE_COUNT // values_per_row))
        self._has_large_rows = values_per_row > _MAX_SMALL_ROW_SIZE

    def summarize_batch(
        self, batch: ScoredBatch, max_priority: np.uint64 = MAX_PRIORITY
    ) -> _Candidates:
        indices = np.flatnonzero(_compute_priorities(batch.row_ids) <= max_priority)
        if not len(indices):
            return _Candidates([], max_priority)
        subset = None if len(indices) == len(batch.row_ids) else indices
        arrays = batch.row_ids, batch.rows.group_ids, dict(batch.inputs), batch.outputs
        row_ids, group_ids, inputs, outputs = (
            arrays if subset is None else take_rows(arrays, subset)
        )
        hash_inputs = HashInputs.from_rows(batch.rows, self._columns, indices=subset)
        chunk = _Chunk(row_ids, hash_inputs, group_ids, inputs, outputs)
        return _Candidates([spill_rows(chunk)], max_priority)

    def get_max_priority(self, state: _Candidates) -> np.uint64:
        return state.max_priority

    def merge_states(self, left: _Candidates, right: _Candidates) -> _Candidates:
        merged = _Candidates(left.chunks + right.chunks, min(left.max_priority, right.max_priority))
        # The slack makes evictions, which copy small rows, infrequent.
        return self._evict_rows(merged, self._capacity * (1 if self._has_large_rows else 2))

    def finalize_state(self, state: _Candidates) -> Sample:
        chunks = list(self._evict_rows(state, self._capacity).chunks)
        state.chunks.clear()
        rows = drain_chunks(chunks)
        row_hashes = rows.hash_inputs.compute_hashes()
        return Sample(rows.row_ids, row_hashes, rows.group_ids, rows.inputs, rows.outputs)

    def _evict_rows(self, state: _Candidates, max_row_count: int) -> _Candidates:
        if sum(len(chunk.row_ids) for chunk in state.chunks) <= max_row_count:
            return state
        # Many short chunks are slow to filter, but large rows are slow to copy.
        chunks = state.chunks if self._has_large_rows else [concatenate_rows(state.chunks)]
        priorities = _compute_priorities(np.concatenate([chunk.row_ids for chunk in chunks]))
        cutoff = np.partition(priorities, self._capacity - 1)[self._capacity - 1]
        max_priority = min(cutoff, state.max_priority)
        return _Candidates(_filter_chunks(chunks, max_priority), max_priority)


def _filter_chunks(unfiltered: list[_Chunk], max_priority: np.uint64) -> list[_Chunk]:
    chunks = []
    for chunk in unfiltered:
        indices = np.flatnonzero(_compute_priorities(chunk.row_ids) <= max_priority)
        if len(indices):
            chunks.append(
                chunk if len(indices) == len(chunk.row_ids) else take_rows(chunk, indices)
            )
    return chunks


def _compute_priorities(row_ids: RowIds) -> HashArray:
    return row_ids.view(np.uint64) * GOLDEN_RATIO_MULTIPLIER
