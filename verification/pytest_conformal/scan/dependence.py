"""The data that shows whether a table's rows, or its groups, are independent."""

from dataclasses import dataclass

import numpy as np

from pytest_conformal.arrays import (
    FloatArray,
    HashArray,
    IntArray,
    add_padded,
    concatenate_rows,
    count_rows,
    find_segment_starts,
    take_rows,
)
from pytest_conformal.scan.accumulators import PriorityAccumulator
from pytest_conformal.scan.batch import ScoredBatch, compute_max_over_tails
from pytest_conformal.scan.columns import get_content_columns
from pytest_conformal.scan.hashing import MAX_PRIORITY, compute_row_hashes
from pytest_conformal.scan.points import SampledPoints
from pytest_conformal.spec.schema import Spec
from pytest_conformal.stats.duplicates import estimate_duplication_factor
from pytest_conformal.stats.independence import MAX_SERIAL_TEST_ROWS

_MAX_DISTINCT_ROW_COUNT = 100_000


@dataclass(frozen=True)
class Dependence:
    duplication_factor: float  # of the rows, or of the groups under other ids
    leading_scores: dict[str, FloatArray]  # of the first rows; for an array, the mean over cells


class GroupDependenceAccumulator:
    """Finds duplicate groups by a checksum of each. Duplicates within a group do no harm."""

    def __init__(self, spec: Spec) -> None:
        self._priority_columns = _select_priority_columns(spec)

    def summarize_batch(self, batch: ScoredBatch) -> IntArray:
        group_ids, columns = batch.rows.group_ids, self._priority_columns
        assert group_ids is not None
        hashes = compute_row_hashes(batch.rows, columns, columns)
        checksums = np.zeros(group_ids.max() + 1, dtype=np.int64)  # the sums wrap around
        np.add.at(checksums, group_ids, (hashes ^ (hashes >> np.uint64(29))).view(np.int64))
        return checksums

    def merge_states(self, left: IntArray, right: IntArray) -> IntArray:
        return add_padded(left, right)

    def finalize_state(self, state: IntArray) -> Dependence:
        _, counts = np.unique(state[state != 0], return_counts=True)
        return Dependence(estimate_duplication_factor(counts) if len(counts) else 1.0, {})


@dataclass(frozen=True)
class _RowCounts:
    priorities: HashArray
    counts: IntArray
    hashes: HashArray


@dataclass(frozen=True)
class _RowState:
    leading_scores: dict[str, FloatArray]
    counted: tuple[_RowCounts, ...]
    max_priority: np.uint64


class RowDependenceAccumulator(PriorityAccumulator[ScoredBatch, _RowState]):
    """Counts all duplicates of the rows with the lowest priorities, which hash three columns."""

    def __init__(self, spec: Spec) -> None:
        self._columns = get_content_columns(spec)
        self._priority_columns = _select_priority_columns(spec)

    def summarize_batch(
        self, batch: ScoredBatch, max_priority: np.uint64 = MAX_PRIORITY
    ) -> _RowState:
        priorities = compute_row_hashes(batch.rows, self._priority_columns, self._columns)
        indices = np.flatnonzero(priorities <= max_priority)
        hashes = compute_row_hashes(batch.rows, self._columns, self._columns, indices)
        counts = _RowCounts(priorities[indices], np.ones(len(indices), dtype=np.int64), hashes)
        scores = {}
        for name, values in batch.scores.items():
            if isinstance(sampled := batch.outputs[name], SampledPoints):
                scores[name] = sampled.mean_scores[:MAX_SERIAL_TEST_ROWS]
                continue
            leading = compute_max_over_tails(values[:MAX_SERIAL_TEST_ROWS])
            scores[name] = leading[:, 0] if leading.shape[1] == 1 else leading.mean(axis=1)
        return _RowState(scores, (counts,), max_priority)

    def get_max_priority(self, state: _RowState) -> np.uint64:
        return state.max_priority

    def merge_states(self, left: _RowState, right: _RowState) -> _RowState:
        scores = left.leading_scores
        if (capacity := MAX_SERIAL_TEST_ROWS - count_rows(scores)) > 0:
            scores = concatenate_rows([scores, take_rows(right.leading_scores, slice(capacity))])
        max_priority = min(left.max_priority, right.max_priority)
        counted = left.counted + right.counted
        if sum(len(chunk.hashes) for chunk in counted) > 2 * _MAX_DISTINCT_ROW_COUNT:
            compacted, max_priority = _compact_counts(counted, max_priority)
            counted = (compacted,)
        return _RowState(scores, counted, max_priority)

    def finalize_state(self, state: _RowState) -> Dependence:
        compacted, _ = _compact_counts(state.counted, state.max_priority)
        return Dependence(estimate_duplication_factor(compacted.counts), state.leading_scores)


def _select_priority_columns(spec: Spec) -> list[str]:
    columns = get_content_columns(spec)
    return list(dict.fromkeys([columns[0], next(iter(spec.outputs)), columns[-1]]))


def _compact_counts(
    chunks: tuple[_RowCounts, ...], max_priority: np.uint64
) -> tuple[_RowCounts, np.uint64]:
    """Merge equal rows, and lower `max_priority` until few enough distinct rows remain."""
    rows = concatenate_rows(chunks)
    order = np.argsort(rows.hashes)
    starts = find_segment_starts(rows.hashes[order])
    distinct, counts = order[starts], np.add.reduceat(rows.counts[order], starts)
    priorities = rows.priorities[distinct]
    if len(distinct) > _MAX_DISTINCT_ROW_COUNT:
        # Rows of one priority are kept or dropped together, or their counts would be too low.
        cutoff = np.partition(priorities, _MAX_DISTINCT_ROW_COUNT)[_MAX_DISTINCT_ROW_COUNT]
        max_priority = min(max_priority, cutoff - np.uint64(cutoff > priorities.min()))
    merged = _RowCounts(priorities, counts, rows.hashes[distinct])
    return take_rows(merged, np.flatnonzero(priorities <= max_priority)), max_priority
