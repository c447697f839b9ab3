"""The scan of a labelled table, which is the same for the calibration and for a split."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pytest_conformal.arrays import IntArray
from pytest_conformal.conformal.predictor import IntervalPredictor
from pytest_conformal.scan.accumulators import Accumulator, Reduction, SumAccumulator
from pytest_conformal.scan.batch import ScoredBatch, compute_accepted_mask, iter_accepted_rows
from pytest_conformal.scan.categories import CategoryAccumulator
from pytest_conformal.scan.columns import get_content_columns
from pytest_conformal.scan.dependence import GroupDependenceAccumulator, RowDependenceAccumulator
from pytest_conformal.scan.excluded_rows import ExcludedRows, evaluate_excluded_rows
from pytest_conformal.scan.points import prepare_point_scoring
from pytest_conformal.scan.prediction_sketch import PredictionSketchAccumulator
from pytest_conformal.scan.prediction_stats import (
    PredictionStatsAccumulator,
    validate_prediction_stats,
)
from pytest_conformal.scan.range_filter import RangeCounts, select_inside_rows
from pytest_conformal.scan.results import LabelledTable
from pytest_conformal.scan.row_index import MatchAccumulator, RowIndex
from pytest_conformal.scan.rows import Rows
from pytest_conformal.scan.sample import SampleAccumulator
from pytest_conformal.scan.table_scan import TableScan
from pytest_conformal.scan.tested_range import ExtremesAccumulator
from pytest_conformal.surrogate import Surrogate

type BinAssigner = Callable[[Rows], IntArray | None]


class LabelledScan:
    """Reads the first batch on construction, since some accumulators are configured by it."""

    def __init__(self, scan: TableScan) -> None:
        self._scan = scan
        self.first_rows = next(iter_accepted_rows(scan.reader, scan.surrogate))

    def run(
        self,
        assign_bins: BinAssigner,
        indexes: Mapping[str, RowIndex],
        max_sample_size: int,
        extra_accumulators: Sequence[Accumulator[ScoredBatch, Any, Any]],
        predictor: IntervalPredictor | None = None,
    ) -> tuple[LabelledTable, ExcludedRows, Reduction]:
        """`indexes` are of the tables that this one must not overlap.

        A split passes `predictor`, whose tested ranges select the rows that are counted.
        """
        surrogate, first_rows = self._scan.surrogate, self.first_rows
        spec = surrogate.spec
        columns = get_content_columns(spec)
        sampler = SampleAccumulator(max_sample_size, surrogate.row_cell_count, columns)
        prediction_stats = PredictionStatsAccumulator(surrogate)
        categories = CategoryAccumulator(surrogate.region)
        sketchers = [PredictionSketchAccumulator(spec)] if spec.has_stored_predictions else []
        dependence: GroupDependenceAccumulator | RowDependenceAccumulator
        if first_rows.group_ids is None:
            dependence = RowDependenceAccumulator(spec)
        else:
            dependence = GroupDependenceAccumulator(spec)
        matchers = {name: MatchAccumulator(index, first_rows) for name, index in indexes.items()}
        extremes = ExtremesAccumulator(spec)
        exclusions, ranges = SumAccumulator[ExcludedRows](), SumAccumulator[RangeCounts]()
        streams: list[list[Any]] = [
            [exclusions],
            # A row outside the tested ranges can still violate `bounds`, or overlap another table.
            [prediction_stats, *matchers.values(), *sketchers],
            [ranges],
            [
                sampler,
                dependence,
                categories,
                *extra_accumulators,
                *([] if predictor else [extremes]),
            ],
        ]
        preparer = _Preparer(surrogate, assign_bins, predictor)
        summary, reduction = self._scan.reduce_streams(preparer.prepare_batches, streams)
        if sampler not in reduction:  # no row is inside, so all are counted, to have a result
            preparer = replace(preparer, keeps_outside_rows=True)
            summary, reduction = self._scan.reduce_streams(preparer.prepare_batches, streams)
        stats, range_counts = reduction[prediction_stats], reduction[ranges]
        validate_prediction_stats(surrogate, summary.name, stats)
        table = LabelledTable(
            summary,
            range_counts.inside_count or range_counts.outside_count,
            stats,
            reduction[sampler],
            reduction[dependence],
            {name: reduction[matcher] for name, matcher in matchers.items()},
            reduction[categories],
            range_counts,
            {} if predictor else reduction[extremes],
            prediction_sketch=reduction[sketchers[0]] if sketchers else None,
        )
        no_rows = ExcludedRows.from_no_rows(surrogate)
        return table, reduction[exclusions] if exclusions in reduction else no_rows, reduction


@dataclass(frozen=True)
class _Preparer:
    surrogate: Surrogate
    assign_bins: BinAssigner
    predictor: IntervalPredictor | None
    keeps_outside_rows: bool = False

    def prepare_batches(self, rows: Rows) -> Callable[[], Sequence[Any]]:
        accepted_mask, excluded = compute_accepted_mask(self.surrogate, rows), None
        if self.predictor and not accepted_mask.all():
            excluded_rows = rows.filter(~accepted_mask)
            excluded = evaluate_excluded_rows(self.surrogate, self.predictor, excluded_rows)
        if not len(rows := rows.filter(accepted_mask)):
            return lambda: (excluded, None, None, None)
        score_rows = prepare_point_scoring(self.surrogate, rows, self.assign_bins(rows))
        return partial(self._build_batches, excluded, score_rows)

    def _build_batches(
        self, excluded: ExcludedRows | None, score_rows: Callable[[], ScoredBatch]
    ) -> Sequence[Any]:
        batch = score_rows()
        counts, inside_batch = select_inside_rows(self.predictor, batch)
        return excluded, batch, counts, batch if self.keeps_outside_rows else inside_batch
