"""Exact coverage counts, overall and by default slice, for a spec with `variable_size` outputs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from pytest_conformal.arrays import BoolArray, IntArray
from pytest_conformal.scan.accumulators import ExactSum
from pytest_conformal.scan.batch import ScoredBatch
from pytest_conformal.scan.coverage_counts import (
    CoverageAccumulator,
    CoverageMasks,
    TargetCounts,
    compute_output_masks,
    count_pairs,
)
from pytest_conformal.scan.default_slices import DefaultSlicer
from pytest_conformal.scan.points import SampledPoints, count_required_points
from pytest_conformal.scan.slicing import (
    SliceCounter,
    SliceCounts,
    Slicing,
    format_prediction_column,
)
from pytest_conformal.spec.schema import Spec

if TYPE_CHECKING:
    from pytest_conformal.scan.results import Calibration

# Within a group every row has this many units, since rows, not points, have equal weights.
_UNITS_PER_GROUPED_ROW = 1_000


@dataclass(frozen=True, kw_only=True)
class _PointMasks(CoverageMasks):
    """Under `cover: cells` the inherited masks are those of each row's sampled point."""

    by_point: CoverageMasks  # in which each point is a row
    covered_counts: IntArray  # the points of each row
    covered_row_mask: BoolArray  # under `cover: cells`, the rows that miss no point

    def compute_row_mask(self) -> BoolArray:
        return self.covered_row_mask


class PointCoverageAccumulator(CoverageAccumulator):
    def __init__(self, spec: Spec, split_name: str, calibration: Calibration) -> None:
        super().__init__(calibration, _PointSlicer(spec, split_name, calibration))
        self._spec = spec

    def _compute_masks(self, batch: ScoredBatch) -> dict[str, CoverageMasks]:
        masks = super()._compute_masks(batch)
        for name, points in batch.points.items():
            interval, settings = self._calibration.get_interval(name), self._spec.outputs[name]
            by_point = compute_output_masks(interval, points.values, points.scores, None, None)
            covered_counts = points.group_by_row(by_point.cell_mask).reduce_rows(np.add)
            row_mask = covered_counts >= count_required_points(settings, points.sizes)
            by_row = replace(masks[name], out_of_bounds_count=by_point.out_of_bounds_count)
            if not settings.is_pointwise:
                unit_mask = row_mask[:, None]
                (threshold,) = interval.thresholds.select(batch.outputs[name].prediction)
                strict_mask = unit_mask & (batch.scores[name][..., 0] < threshold)
                below_mask, above_mask = (
                    points.group_by_row(mask).reduce_rows(np.logical_or)[:, None]
                    for mask in by_point.side_masks
                )
                by_row = replace(
                    by_row,
                    unit_mask=unit_mask,
                    valid_covered_mask=unit_mask,
                    strict_unit_mask=strict_mask,
                    side_masks=(below_mask, above_mask),
                )
            masks[name] = _PointMasks(
                **vars(by_row),
                by_point=by_point,
                covered_counts=covered_counts,
                covered_row_mask=row_mask,
            )
        return masks

    def _count_target(
        self, name: str, masks: CoverageMasks, batch: ScoredBatch, group_sizes: IntArray
    ) -> TargetCounts:
        counts = super()._count_target(name, masks, batch, group_sizes)
        if not isinstance(masks, _PointMasks):
            return counts
        points, covered_counts = batch.points[name], masks.covered_counts
        prediction, miscoverage = points.values.prediction, float(1 - self._spec.confidence)
        errors = np.abs(points.values.labels - prediction.point_prediction)
        half_widths = self._calibration.get_interval(name).compute_half_widths(prediction)
        half_width_sum, error_sum, outer_sum = (
            float(points.group_by_row(values).compute_means().sum())
            for values in (half_widths, errors, np.maximum(errors, half_widths))
        )
        counts = replace(
            counts,
            missed_cell_histogram=np.bincount(points.sizes - covered_counts),
            half_width_sum=ExactSum(half_width_sum),
            interval_score_sum=ExactSum(
                2 * (half_width_sum + (outer_sum - half_width_sum) / miscoverage)
            ),
            error_sum=ExactSum(error_sum),
        )
        if not self._spec.outputs[name].is_pointwise:
            return counts
        counts = replace(
            counts,
            side_miss_counts=masks.by_point.count_side_misses(),
            valid_count=int(points.sizes.sum()),
            valid_covered_count=int(covered_counts.sum()),
        )
        if (group_ids := batch.rows.group_ids) is None:
            return replace(counts, row_histogram=count_pairs(covered_counts, points.sizes))
        covered_units = covered_counts * _UNITS_PER_GROUPED_ROW // points.sizes
        return replace(
            counts,
            group_valid_counts=group_sizes * _UNITS_PER_GROUPED_ROW,
            group_covered_counts=np.bincount(group_ids, covered_units).astype(np.int64),
        )


class _PointSlicer(DefaultSlicer):
    """The slices of a row's size need no code here, since the size is one of the inputs."""

    def __init__(self, spec: Spec, split_name: str, calibration: Calibration) -> None:
        super().__init__(spec, split_name, calibration)
        self._spec, self._sliced_outputs = spec, []
        for name, sampled in calibration.table.sample.outputs.items():
            if isinstance(sampled, SampledPoints) and name in self._outputs_by_target:
                del self._outputs_by_target[name]
                self._sliced_outputs.append(name)
                if spec.outputs[name].is_pointwise:
                    continue
                method = calibration.get_interval(name).method
                self._prediction_slicings[name] = Slicing.from_values(
                    format_prediction_column(name),
                    method.to_physical(sampled.mean_predictions),
                    separate_zeros=True,
                    is_reference=True,
                )

    def count_batch(
        self, batch: ScoredBatch, masks: Mapping[str, CoverageMasks]
    ) -> dict[str, list[SliceCounts]]:
        counts = super().count_batch(batch, masks)
        for name in self._sliced_outputs:
            counts[name] = self._count_output(batch, name, masks[name])
        return counts

    def _count_output(
        self, batch: ScoredBatch, name: str, masks: CoverageMasks
    ) -> list[SliceCounts]:
        points, sampled, group_ids = batch.points[name], batch.outputs[name], batch.rows.group_ids
        assert isinstance(masks, _PointMasks)
        assert isinstance(sampled, SampledPoints)
        method, slicing = (
            self._calibration.get_interval(name).method,
            self._prediction_slicings[name],
        )
        row_units: tuple[np.ndarray, IntArray | None] = masks.unit_mask, None
        if self._spec.outputs[name].is_pointwise:
            # Points are never independent, so without groups each row is one.
            group_ids = batch.row_ids if group_ids is None else group_ids
            predictions = method.compute_point_prediction(points.components)
            counter = SliceCounter(slicing, predictions, np.repeat(group_ids, points.sizes))
            counts = [counter.count_units(masks.by_point.cell_mask)]
            row_units = masks.covered_counts, points.sizes
        else:
            predictions = method.to_physical(sampled.mean_predictions)
            counts = [SliceCounter(slicing, predictions, group_ids).count_units(*row_units)]
        for column, slicing in self._input_slicings.items():
            counter = SliceCounter(slicing, self._get_input_values(batch, column), group_ids)
            counts.append(counter.count_units(*row_units))
        return counts
