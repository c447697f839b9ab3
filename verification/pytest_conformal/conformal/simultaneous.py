"""One score for a row of many cells, so that one threshold gives simultaneous coverage.

This implements `joint` across outputs, and `cover: whole` or a fraction within an array.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from typing import Self

import numpy as np

from pytest_conformal.arrays import (
    BoolArray,
    FloatArray,
    HashArray,
    IntArray,
    iter_blocks,
    select_evenly_spaced,
)
from pytest_conformal.conformal.scores import INFINITE_SCORE, Tails

FIT_FRACTION = Fraction(1, 5)
_MAX_FIT_UNIT_COUNT = 5_000
_ZERO_ERROR_SCALE = 1e-100  # of an output without errors, in any units
_MIN_RELATIVE_SCALE = 0.05  # of the mean over cells, since the fit rows may miss a cell's errors


def select_fit_rows(
    row_hashes: HashArray, group_ids: IntArray | None, fraction: Fraction = FIT_FRACTION
) -> BoolArray:
    """Select the rows, or whole groups, that fit a scale and so cannot set a threshold.

    They are evenly spaced in hash order. The selection therefore ignores the table's row order,
    and divides equal rows in proportion.
    """
    unit_indices, unit_hashes = np.arange(len(row_hashes)), row_hashes
    if group_ids is not None:
        _, unit_indices = np.unique(group_ids, return_inverse=True)
        unit_hashes = np.zeros(unit_indices.max() + 1, dtype=np.uint64)
        np.add.at(unit_hashes, unit_indices, row_hashes)
    selected_count = min(max(1, int(fraction * len(unit_hashes))), _MAX_FIT_UNIT_COUNT)
    selected_mask = np.zeros(len(unit_hashes), dtype=bool)
    selected_mask[select_evenly_spaced(np.argsort(unit_hashes), selected_count)] = True
    return selected_mask[unit_indices]


@dataclass(frozen=True)
class CellScale:
    """A row's score is the `required_cell_count`-th smallest of (score - offset) / scale.

    A cell with two tails takes the larger of its two values.
    """

    offsets: FloatArray  # (cells * tails,)
    scales: FloatArray
    required_cell_count: int
    tail_count: int = 1

    @classmethod
    def from_scores(
        cls,
        scores: FloatArray,
        fit_rows: IntArray,
        required_cell_count: int,
        quantile_level: float,
        tails: Tails = "symmetric",
    ) -> Self:
        """Fit the scales so that the row scores of `fit_rows` are 1 at `quantile_level`."""
        if tails == "equal":  # each tail gets half of the missed rows and of the missed cells
            cell_count = (scores.shape[1] // 2 + required_cell_count + 1) // 2
            sides = [
                cls.from_scores(side, fit_rows, cell_count, (1 + quantile_level) / 2, "upper")
                for side in (scores[:, 0::2], scores[:, 1::2])
            ]
            offsets = np.column_stack([side.offsets for side in sides]).ravel()
            scales = np.column_stack([side.scales for side in sides]).ravel()
            return cls(offsets, scales, required_cell_count, 2)
        cell_count = scores.shape[1]
        offsets, scales = np.empty(cell_count), np.ones(cell_count)
        for cells in iter_blocks(cell_count, len(fit_rows)):
            block = scores[fit_rows, cells]
            if tails == "symmetric":
                offsets[cells] = np.minimum(0.0, block.min(axis=0))
            else:  # the median of a signed score is the cell's bias
                offsets[cells] = np.median(np.where(abs(block) < INFINITE_SCORE, block, 0), axis=0)
            if cell_count > 1:
                scales[cells] = np.sqrt(np.mean((block - offsets[cells]).clip(0, 1e100) ** 2, 0))
        scales = np.maximum(scales, _MIN_RELATIVE_SCALE * scales.mean() or _ZERO_ERROR_SCALE)
        unnormalized = cls(offsets, scales, required_cell_count)
        row_blocks = (scores[fit_rows[rows]] for rows in iter_blocks(len(fit_rows), cell_count))
        row_scores = np.vstack([*map(unnormalized.compute_row_scores, row_blocks)])
        factor = max(np.quantile(row_scores, quantile_level), 0) or abs(row_scores).max()
        return cls(offsets, scales * float(factor or _ZERO_ERROR_SCALE), required_cell_count)

    def compute_row_scores(self, scores: FloatArray) -> FloatArray:
        """Reduce (rows, cells * tails) to (rows, 1)."""
        row_scores, index = np.empty((len(scores), 1)), self.required_cell_count - 1
        for rows in iter_blocks(*scores.shape):
            with np.errstate(over="ignore"):
                scaled = (scores[rows] - self.offsets) / self.scales
            if self.tail_count > 1:
                scaled = np.maximum(scaled[:, 0::2], scaled[:, 1::2])
            if self.required_cell_count == scaled.shape[1]:
                row_scores[rows, 0] = scaled.max(axis=1)
            else:
                row_scores[rows, 0] = np.partition(scaled, index, axis=1)[:, index]
        return np.clip(row_scores, -INFINITE_SCORE, INFINITE_SCORE, out=row_scores)

    def compute_cell_thresholds(self, row_threshold: float, columns: slice) -> FloatArray:
        """Round upward, so that a score within `row_threshold` is within its cell's threshold."""
        offsets, scales = self.offsets[columns], self.scales[columns]
        thresholds = offsets + row_threshold * scales
        magnitudes = np.abs(offsets) + abs(row_threshold) * scales
        return np.asarray(thresholds + 4 * np.spacing(magnitudes))


def compute_joint_scores(
    scales: Mapping[str, CellScale], scores: Mapping[str, FloatArray]
) -> FloatArray:
    """Return the maximum of the outputs' row scores, with shape (rows, 1)."""
    row_scores = (scale.compute_row_scores(scores[name]) for name, scale in scales.items())
    return reduce(np.maximum, row_scores)
