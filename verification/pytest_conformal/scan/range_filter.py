"""Selects a split's rows in the tested ranges, which are those that a record serves."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_conformal.arrays import BoolArray, IntArray, add_padded, take_rows
from pytest_conformal.conformal.predictor import IntervalPredictor
from pytest_conformal.conformal.region import intersect_masks
from pytest_conformal.scan.batch import ScoredBatch


@dataclass(frozen=True)
class RangeCounts:
    inside_count: int
    outside_count: int
    outside_group_counts: IntArray  # empty without groups

    def __add__(self, other: RangeCounts) -> RangeCounts:
        return RangeCounts(
            self.inside_count + other.inside_count,
            self.outside_count + other.outside_count,
            add_padded(self.outside_group_counts, other.outside_group_counts),
        )

    @property
    def inside_fraction(self) -> float:
        return self.inside_count / (self.inside_count + self.outside_count)


def select_inside_rows(
    predictor: IntervalPredictor | None, batch: ScoredBatch
) -> tuple[RangeCounts, ScoredBatch | None]:
    """`predictor` is None for the calibration table, which defines the ranges."""
    inside_mask = _compute_inside_mask(predictor, batch) if predictor else None
    group_ids, outside_group_counts = batch.rows.group_ids, np.zeros(0, dtype=np.int64)
    if inside_mask is None or inside_mask.all():
        return RangeCounts(len(batch.rows), 0, outside_group_counts), batch
    indices = np.flatnonzero(inside_mask)
    if group_ids is not None:
        outside_group_counts = np.bincount(group_ids[~inside_mask])
    counts = RangeCounts(len(indices), len(inside_mask) - len(indices), outside_group_counts)
    if not len(indices):
        return counts, None
    arrays: dict[str, Any] = take_rows(vars(batch) | {"rows": None, "points": {}}, indices)
    arrays["rows"] = batch.rows.filter(inside_mask)
    arrays["points"] = {name: points.select_rows(indices) for name, points in batch.points.items()}
    return counts, ScoredBatch(**arrays)


def _compute_inside_mask(predictor: IntervalPredictor, batch: ScoredBatch) -> BoolArray | None:
    masks = [predictor.region.compute_domain_mask(batch.inputs)]
    for name, interval in predictor.outputs.items():
        with np.errstate(all="ignore"):
            mask = interval.compute_range_mask(batch.components[name])
        masks.append(None if mask is None else mask[:, 0])
    return intersect_masks(masks)
