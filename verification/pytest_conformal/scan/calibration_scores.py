"""The calibration table's scores, as they are kept until the thresholds are selected."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from pytest_conformal.arrays import (
    FloatArray,
    HashArray,
    IntArray,
    drain_chunks,
    map_blocks,
    spill_rows,
)
from pytest_conformal.conformal.method import IntervalMethod
from pytest_conformal.conformal.order_statistics import DiscardedScores, select_mapie_cells
from pytest_conformal.mapped_arrays import should_spill
from pytest_conformal.resources import DRIFT, TOWARD
from pytest_conformal.scan.batch import ScoredBatch, flatten_tails
from pytest_conformal.scan.columns import get_content_columns
from pytest_conformal.scan.hashing import compute_row_hashes
from pytest_conformal.scan.rows import RowIds
from pytest_conformal.stats.rank import compute_conformal_rank, partition_columns
from pytest_conformal.stats.tails import compute_tail_confidence
from pytest_conformal.surrogate import Surrogate

_BUFFER_FACTOR = 3  # times the rows that must be kept; a smaller buffer is compacted more often
_SPILLED_BUFFER_FACTOR = 5  # the buffer then takes no memory


@dataclass(frozen=True)
class ScoreColumns:
    """One value, or one row of scores, for each calibration row."""

    row_ids: RowIds
    row_hashes: HashArray
    group_ids: IntArray | None
    bin_indices: dict[str, IntArray]
    scores: dict[str, FloatArray]


def extract_score_columns(
    surrogate: Surrogate, outputs: list[str], batch: ScoredBatch
) -> ScoreColumns:
    """Keep the scores of `outputs` only."""
    bins = {name: values.prediction.bin_indices for name, values in batch.outputs.items()}
    return ScoreColumns(
        batch.row_ids,
        compute_row_hashes(batch.rows, get_content_columns(surrogate.spec)),
        batch.rows.group_ids,
        {name: indices.astype(np.int32) for name, indices in bins.items() if indices is not None},
        spill_rows({name: flatten_tails(batch.scores[name]) for name in outputs}),
    )


def can_discard_low_scores(surrogate: Surrogate, output: str) -> bool:
    """Groups, weights, bins and fit rows all need to know the row of each score."""
    spec, method, tables = surrogate.spec, surrogate.methods[output], surrogate.manifest.tables
    assert spec.calibration
    return method.grid.cell_count > 1 and not (
        spec.joint
        or spec.calibration.by
        or spec.calibration.guarantee != "marginal"
        or spec.outputs[output].cover not in (None, "cells")
        or method.score.needs_scale_model
        or any(table.grouping or key in (TOWARD, DRIFT) for key, table in tables.items())
    )


@dataclass(frozen=True)
class _TopKBuffer:
    chunks: list[FloatArray]  # (rows, cells)
    mapie_chunks: list[FloatArray]  # every score of the cells that MAPIE checks
    discarded_count: int = 0
    max_discarded: FloatArray | None = None


class TopKAccumulator:
    """Discards an array's scores that are too low to become the threshold of their cell."""

    def __init__(
        self, output: str, max_row_count: int, method: IntervalMethod, confidence_level: Fraction
    ) -> None:
        tail_count = method.score.tail_count
        self._output, self._column_count = output, method.grid.cell_count * tail_count
        tail_level = compute_tail_confidence(confidence_level, tail_count)
        rank = compute_conformal_rank(max_row_count, tail_level)
        self._retained_count = max(1, max_row_count + 1 - rank)
        self._mapie_cells = list(select_mapie_cells(self._column_count))

    def summarize_batch(self, batch: ScoredBatch) -> _TopKBuffer:
        scores = flatten_tails(batch.scores[self._output])
        return _TopKBuffer([spill_rows(scores)], [scores[:, self._mapie_cells]])

    def merge_states(self, left: _TopKBuffer, right: _TopKBuffer) -> _TopKBuffer:
        chunks, mapie_chunks = left.chunks + right.chunks, left.mapie_chunks + right.mapie_chunks
        discarded_count = left.discarded_count + right.discarded_count
        max_discarded = _compute_maximum(left.max_discarded, right.max_discarded)
        row_count = sum(map(len, chunks))
        factor = _SPILLED_BUFFER_FACTOR if should_spill(chunks[0]) else _BUFFER_FACTOR
        if row_count < factor * self._retained_count:
            return _TopKBuffer(chunks, mapie_chunks, discarded_count, max_discarded)
        low_count = row_count - self._retained_count
        retained = np.empty((self._retained_count, self._column_count))
        max_low = np.empty(self._column_count)

        def compact_block(cells: slice) -> None:
            block = np.concatenate([chunk[:, cells] for chunk in chunks])
            block[:] = partition_columns(block, low_count).T
            max_low[cells], retained[:, cells] = block[:low_count].max(axis=0), block[low_count:]

        map_blocks(compact_block, self._column_count, row_count)
        max_discarded, chunks = _compute_maximum(max_discarded, max_low), [spill_rows(retained)]
        return _TopKBuffer(chunks, mapie_chunks, discarded_count + low_count, max_discarded)

    def finalize_state(self, state: _TopKBuffer) -> tuple[FloatArray, DiscardedScores]:
        columns = dict(zip(self._mapie_cells, drain_chunks(state.mapie_chunks).T, strict=True))
        max_discarded = -np.inf if state.max_discarded is None else state.max_discarded
        max_scores = np.broadcast_to(max_discarded, self._column_count)
        return drain_chunks(state.chunks), DiscardedScores(
            state.discarded_count, max_scores, columns
        )


def _compute_maximum(left: FloatArray | None, right: FloatArray | None) -> FloatArray | None:
    if left is None or right is None:
        return right if left is None else left
    return np.maximum(left, right)
