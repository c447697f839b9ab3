"""Exact counts of what the intervals cover on a split, in bounded memory."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import reduce
from operator import add
from typing import TYPE_CHECKING, Any

import numpy as np

from pytest_conformal.arrays import BoolArray, FloatArray, IntArray, add_padded
from pytest_conformal.conformal.limits import widen_limits
from pytest_conformal.conformal.predictor import OutputInterval
from pytest_conformal.scan.accumulators import ExactSum
from pytest_conformal.scan.batch import LabelledPredictions, ScoredBatch, flatten_tails
from pytest_conformal.scan.default_slices import DefaultSlicer
from pytest_conformal.scan.slicing import SliceCounts

if TYPE_CHECKING:
    from pytest_conformal.scan.results import CalibratedIntervals, Calibration

_NO_COUNTS: IntArray = np.zeros(0, dtype=np.int64)


@dataclass(frozen=True)
class CoverageMasks:
    """What one output's interval, or the joint interval, covers of some rows."""

    unit_mask: BoolArray  # (rows, cells) under `cover: cells`, and otherwise (rows, 1)
    strict_unit_mask: BoolArray  # the same, for scores strictly below the threshold
    cell_mask: BoolArray  # of the output's own cells, whatever its `cover`
    valid_unit_mask: BoolArray | None  # the units that have a valid cell; None if all do
    valid_covered_mask: BoolArray  # the valid units that are covered, by their valid cells alone
    bin_indices: IntArray | None
    # The units with a label below, and above, its interval. A row of several cells may be in both.
    side_masks: tuple[BoolArray, BoolArray]
    out_of_bounds_count: int = 0

    def count_side_misses(self) -> IntArray:
        """Count the missed valid units with a label below the interval, and above it."""
        missed_mask = ~self.valid_covered_mask
        if self.valid_unit_mask is not None:
            missed_mask &= self.valid_unit_mask
        return np.array([np.count_nonzero(missed_mask & mask) for mask in self.side_masks])

    def compute_row_mask(self) -> BoolArray:
        """Mask the rows in which every unit is covered."""
        mask = self.unit_mask
        return mask[:, 0] if mask.shape[1] == 1 else np.asarray(mask.all(axis=1))

    def count_row_units(self) -> tuple[IntArray, IntArray]:
        """Return each row's covered valid units, and its valid units."""
        row_count, unit_count = self.unit_mask.shape
        dtype = np.min_scalar_type(unit_count)  # sums are fastest in a narrow type
        covered_counts = self.valid_covered_mask.sum(axis=1, dtype=dtype)
        if self.valid_unit_mask is None:
            return covered_counts, np.full(row_count, unit_count, dtype)
        return covered_counts, self.valid_unit_mask.sum(axis=1, dtype=dtype)


@dataclass(frozen=True)
class TargetCounts:
    """Of one output or target. A unit is a cell under `cover: cells`, and otherwise a row.

    The counts by bin and by cell include invalid cells, as the calibration does.
    """

    bin_row_counts: IntArray
    bin_covered_counts: IntArray  # units
    bin_strict_counts: IntArray
    valid_count: int  # units
    valid_covered_count: int
    group_valid_counts: IntArray  # units; empty without groups
    group_covered_counts: IntArray  # valid units
    # The rows by (covered valid units, valid units), for `cover: cells` without groups.
    row_histogram: Counter[tuple[int, int]]
    cell_covered_counts: IntArray  # rows, for each cell of an array
    missed_cell_histogram: IntArray  # the rows of an array that miss 0, 1, ... cells
    out_of_bounds_count: int
    side_miss_counts: IntArray  # valid units: below the interval, and above it
    # Sums over rows of the mean over cells, in transformed units.
    half_width_sum: ExactSum = field(default_factory=ExactSum)
    interval_score_sum: ExactSum = field(default_factory=ExactSum)
    error_sum: ExactSum = field(default_factory=ExactSum)

    def __add__(self, other: TargetCounts) -> TargetCounts:
        pairs = ((getattr(self, entry.name), getattr(other, entry.name)) for entry in fields(self))
        sums: list[Any] = [
            add_padded(left, right) if isinstance(left, np.ndarray) else left + right
            for left, right in pairs
        ]
        return TargetCounts(*sums)


@dataclass(frozen=True)
class SplitCounts:
    targets: dict[str, TargetCounts]
    jointly_covered_count: int  # the rows that every output covers
    group_row_counts: IntArray
    default_slices: dict[str, list[SliceCounts]]  # by target, for each column


def compute_coverage_masks(
    calibration: CalibratedIntervals,
    outputs: Mapping[str, LabelledPredictions],
    scores: Mapping[str, FloatArray],
    valid_masks: Mapping[str, BoolArray | None],
) -> dict[str, CoverageMasks]:
    """Return masks for each output and each target. `scores` are (rows, cells, tails)."""
    masks: dict[str, CoverageMasks] = {}
    for name, calibrated in calibration.targets.items():
        target = calibrated.target
        for output in target.outputs:
            masks[output] = compute_output_masks(
                calibration.get_interval(output),
                outputs[output],
                scores[output],
                valid_masks[output],
                target.required_cell_counts.get(output),
            )
        if target.required_cell_counts:
            members = [masks[output] for output in target.outputs]
            bin_indices, matrix = members[0].bin_indices, calibrated.threshold_matrix
            unit_mask = reduce(np.logical_and, (member.unit_mask for member in members))
            matrices = {output: flatten_tails(scores[output]) for output in target.outputs}
            thresholds = matrix if bin_indices is None else matrix[bin_indices]
            below_masks, above_masks = zip(*(member.side_masks for member in members), strict=True)
            masks[name] = CoverageMasks(
                unit_mask,
                unit_mask & (calibrated.compute_target_scores(matrices) < thresholds),
                masks[name].cell_mask if name in masks else unit_mask,
                *combine_valid_units(members, unit_mask),
                bin_indices,
                (reduce(np.logical_or, below_masks), reduce(np.logical_or, above_masks)),
                sum(member.out_of_bounds_count for member in members),
            )
    return masks


def combine_valid_units(
    members: list[CoverageMasks], unit_mask: BoolArray
) -> tuple[BoolArray | None, BoolArray]:
    """A row is valid if any member is, and covered if every valid member is."""
    if all(member.valid_unit_mask is None for member in members):
        return None, unit_mask
    valid_mask, missed_mask = np.zeros_like(unit_mask), np.zeros_like(unit_mask)
    for member in members:
        member_mask = True if member.valid_unit_mask is None else member.valid_unit_mask
        valid_mask |= member_mask
        missed_mask |= member_mask & ~member.valid_covered_mask
    return valid_mask, valid_mask & ~missed_mask


def compute_output_masks(
    interval: OutputInterval,
    values: LabelledPredictions,
    scores: FloatArray,
    valid_mask: BoolArray | None,
    required_cell_count: int | None,
) -> CoverageMasks:
    thresholds, score = interval.thresholds.select(values.prediction), interval.method.score
    tails = list(enumerate(thresholds))
    upper_side_mask = score.compute_upper_side_mask(values.prediction, values.labels, thresholds)
    cell_mask = reduce(np.logical_and, (scores[..., tail] <= limit for tail, limit in tails))
    strict_mask = reduce(np.logical_and, (scores[..., tail] < limit for tail, limit in tails))
    out_of_bounds_count = 0
    if interval.bounds:
        # The served interval is clipped, so it cannot cover a label outside the bounds.
        with np.errstate(all="ignore"):
            low, high = interval.method.to_transformed(np.array(widen_limits(interval.bounds)))
        too_low_mask, too_high_mask = values.labels < low, values.labels > high
        outside_mask = too_low_mask | too_high_mask
        upper_side_mask = (upper_side_mask & ~too_low_mask) | too_high_mask
        cell_mask, strict_mask = cell_mask & ~outside_mask, strict_mask & ~outside_mask
        out_of_bounds_count = int(np.count_nonzero(outside_mask))
    unit_mask, cell_count = cell_mask, cell_mask.shape[1]
    valid_covered_mask = cell_mask if valid_mask is None else cell_mask & valid_mask
    missed_mask = ~cell_mask if valid_mask is None else ~cell_mask & valid_mask
    below_mask, above_mask = missed_mask & ~upper_side_mask, missed_mask & upper_side_mask
    if required_cell_count and cell_count > 1:
        below_mask, above_mask = (m.any(axis=1, keepdims=True) for m in (below_mask, above_mask))
        unit_mask = cell_mask.sum(axis=1, keepdims=True) >= required_cell_count
        strict_mask = strict_mask.sum(axis=1, keepdims=True) >= required_cell_count
        if valid_mask is None:
            valid_covered_mask = unit_mask
        else:  # the same fraction is required of the valid cells
            valid_counts = valid_mask.sum(axis=1, keepdims=True)
            covered_counts = valid_covered_mask.sum(axis=1, keepdims=True)
            valid_mask = valid_counts > 0
            valid_covered_mask = valid_mask & (
                covered_counts * cell_count >= required_cell_count * valid_counts
            )
    return CoverageMasks(
        unit_mask,
        strict_mask,
        cell_mask,
        valid_mask,
        valid_covered_mask,
        values.prediction.bin_indices,
        (below_mask, above_mask),
        out_of_bounds_count,
    )


class CoverageAccumulator:
    def __init__(self, calibration: Calibration, slicer: DefaultSlicer) -> None:
        self._calibration, self._slicer = calibration.intervals, slicer

    def summarize_batch(self, batch: ScoredBatch) -> SplitCounts:
        masks = self._compute_masks(batch)
        row_masks = (target.compute_row_mask() for target in masks.values())
        jointly_covered_count = int(np.count_nonzero(reduce(np.logical_and, row_masks)))
        group_ids = batch.rows.group_ids
        group_sizes = _NO_COUNTS if group_ids is None else np.bincount(group_ids)
        targets = {
            name: self._count_target(name, masks[name], batch, group_sizes) for name in masks
        }
        slices = self._slicer.count_batch(batch, masks)
        return SplitCounts(targets, jointly_covered_count, group_sizes, slices)

    def merge_states(self, left: SplitCounts, right: SplitCounts) -> SplitCounts:
        return SplitCounts(
            {name: counts + right.targets[name] for name, counts in left.targets.items()},
            left.jointly_covered_count + right.jointly_covered_count,
            add_padded(left.group_row_counts, right.group_row_counts),
            {
                name: list(map(add, columns, right.default_slices[name], strict=True))
                for name, columns in left.default_slices.items()
            },
        )

    def finalize_state(self, state: SplitCounts) -> SplitCounts:
        return state

    def _compute_masks(self, batch: ScoredBatch) -> dict[str, CoverageMasks]:
        return compute_coverage_masks(
            self._calibration, batch.outputs, batch.scores, batch.valid_mask
        )

    def _count_target(
        self, name: str, masks: CoverageMasks, batch: ScoredBatch, group_sizes: IntArray
    ) -> TargetCounts:
        intervals, cell_mask = self._calibration.predictor.outputs, masks.cell_mask
        interval = intervals.get(name)  # None for the joint target
        cell_counts = missed_cell_histogram = group_counts = group_valid_counts = _NO_COUNTS
        if interval and interval.method.grid.shape:  # sums are fastest in a narrow type
            cell_counts = cell_mask.sum(axis=0, dtype=np.int32).astype(np.int64)
            missed_counts = cell_mask.shape[1] - cell_mask.sum(axis=1, dtype=np.int32)
            missed_cell_histogram = np.bincount(missed_counts)
        bin_sizes = np.array([len(cell_mask)])
        if masks.bin_indices is not None:
            bin_count = (interval or next(iter(intervals.values()))).thresholds.bin_count
            bin_sizes = np.bincount(masks.bin_indices, minlength=bin_count)
        valid_mask, covered_mask = masks.valid_unit_mask, masks.valid_covered_mask
        row_histogram: Counter[tuple[int, int]] = Counter()
        if (group_ids := batch.rows.group_ids) is not None:
            group_counts = _count_by_index(covered_mask, group_ids, group_sizes)
            group_valid_counts = covered_mask.shape[1] * group_sizes
            if valid_mask is not None:
                group_valid_counts = _count_by_index(valid_mask, group_ids, group_sizes)
        elif covered_mask.shape[1] > 1:
            row_histogram = count_pairs(*masks.count_row_units())
        miscoverage = float(1 - self._calibration.guarantee.confidence_level)
        return TargetCounts(
            bin_sizes,
            _count_by_index(masks.unit_mask, masks.bin_indices, bin_sizes),
            _count_by_index(masks.strict_unit_mask, masks.bin_indices, bin_sizes),
            covered_mask.size if valid_mask is None else int(np.count_nonzero(valid_mask)),
            int(np.count_nonzero(covered_mask)),
            group_valid_counts,
            group_counts,
            row_histogram,
            cell_counts,
            missed_cell_histogram,
            masks.out_of_bounds_count,
            masks.count_side_misses(),
            *map(ExactSum, _sum_widths(interval, batch, name, miscoverage) if interval else ()),
        )


def _count_by_index(mask: BoolArray, indices: IntArray | None, row_counts: IntArray) -> IntArray:
    """Count the true values of `mask` in each bin or group."""
    if indices is None:
        return np.array([np.count_nonzero(mask)])
    if mask.shape[1] == 1:  # misses are rare, and so faster to count
        return row_counts - np.bincount(indices[np.flatnonzero(~mask)], minlength=len(row_counts))
    return np.bincount(indices, mask.sum(axis=1), len(row_counts)).astype(np.int64)


def count_pairs(covered_counts: IntArray, valid_counts: IntArray) -> Counter[tuple[int, int]]:
    base = int(valid_counts.max()) + 1
    keys = covered_counts.astype(np.int64) * base + valid_counts
    distinct_keys, row_counts = (array.tolist() for array in np.unique_counts(keys))
    pairs = (divmod(key, base) for key in distinct_keys)
    return Counter(dict(zip(pairs, row_counts, strict=True)))


def _sum_widths(
    interval: OutputInterval, batch: ScoredBatch, output: str, miscoverage: float
) -> tuple[float, float, float]:
    """Return the sums of half-widths, interval scores and absolute errors."""
    values, score = batch.outputs[output], interval.method.score
    prediction, labels = values.prediction, values.labels
    thresholds, (row_count, cell_count) = interval.thresholds.select(prediction), labels.shape
    if score.has_constant_width and score.tails == "symmetric":
        errors = batch.scores[output][..., 0]  # these scores are the absolute errors
        half_width_sum = float(thresholds[0].mean()) * row_count
        overshoot_sum = float(np.maximum(errors, thresholds[0]).sum()) / cell_count - half_width_sum
        interval_score_sum = 2 * (half_width_sum + overshoot_sum / miscoverage)
        return half_width_sum, interval_score_sum, float(errors.sum()) / cell_count
    interval_scores = score.compute_interval_scores(prediction, labels, thresholds, miscoverage)
    return (
        float(score.compute_half_widths(prediction, thresholds).sum()) / cell_count,
        float(interval_scores.sum()) / cell_count,
        float(np.abs(labels - prediction.point_prediction).sum()) / cell_count,
    )
