"""The calibration rows that are reserved for fitting scale models."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from pytest_conformal.scan.accumulators import ColumnAccumulator
from pytest_conformal.scan.batch import ScoredBatch
from pytest_conformal.scan.points import prepare_point_scoring
from pytest_conformal.scan.rows import RowIds, Rows
from pytest_conformal.scan.table_scan import TableScan
from pytest_conformal.surrogate import Surrogate


@dataclass(frozen=True)
class FitRows:
    scan: TableScan
    row_ids: RowIds  # ascending

    def collect_columns[T](self, scorer: Surrogate, extract_chunk: Callable[[ScoredBatch], T]) -> T:
        """The model is called on these rows only."""
        accumulator = ColumnAccumulator(extract_chunk)
        prepare = partial(_prepare_batches, scorer, self.row_ids)
        scan = replace(self.scan, surrogate=scorer)
        return scan.reduce_streams(prepare, [[accumulator]])[1][accumulator]


def limit_blas_threads() -> AbstractContextManager[object]:
    """A fit's matrices are small, so on a busy machine additional threads only spin-wait."""
    limits: AbstractContextManager[object] = threadpool_limits(1, "blas")
    return limits


def _prepare_batches(
    scorer: Surrogate, fit_row_ids: RowIds, rows: Rows
) -> Callable[[], Sequence[ScoredBatch | None]]:
    row_ids = rows.compute_row_ids()
    fit_mask = fit_row_ids.take(np.searchsorted(fit_row_ids, row_ids), mode="clip") == row_ids
    if not fit_mask.any():
        return lambda: [None]
    score_rows = prepare_point_scoring(scorer, rows.filter(fit_mask))
    return lambda: [score_rows()]
