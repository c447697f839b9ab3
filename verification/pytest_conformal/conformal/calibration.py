"""From a calibration table's scores to the thresholds of every target and bin."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_conformal.arrays import BoolArray, FloatArray, HashArray, IntArray
from pytest_conformal.conformal.binning import UNKNOWN_BIN, group_rows_by_bin
from pytest_conformal.conformal.order_statistics import (
    BinCalibration,
    CoverageGuarantee,
    DiscardedScores,
    calibrate_bin,
)
from pytest_conformal.conformal.predictor import Thresholds
from pytest_conformal.conformal.scores import Tails
from pytest_conformal.conformal.simultaneous import CellScale, compute_joint_scores, select_fit_rows
from pytest_conformal.errors import InputError
from pytest_conformal.stats.tails import can_tails_overlap


@dataclass(frozen=True)
class CalibrationScores:
    scores: dict[str, FloatArray]  # (rows, cells * tails), by output
    bin_indices: dict[str, IntArray]  # of the outputs that have bins
    bin_names: dict[str, list[str]]
    group_ids: IntArray | None
    row_hashes: HashArray
    fit_masks: dict[str, BoolArray]  # the rows that each output's scale model was fitted on
    weights: FloatArray | None  # under covariate-shift weighting
    discarded: dict[str, DiscardedScores]  # of the arrays whose `scores` are only the highest


@dataclass(frozen=True)
class Target:
    """What a confidence level applies to: each cell of one output, or rows of several cells."""

    outputs: tuple[str, ...]
    required_cell_counts: Mapping[str, int]  # to cover a row; empty if cells count separately
    tails: Mapping[str, Tails]

    def get_tail_count(self, output: str) -> int:
        return 2 if self.tails[output] == "equal" else 1


@dataclass(frozen=True)
class TargetCalibration:
    target: Target
    scales: dict[str, CellScale]  # empty if cells count separately
    bins: list[BinCalibration]
    fit_row_count: int  # rows that fitted a scale, and so set no threshold
    # A learned scale is each cell's minimum half-width. Otherwise a cell that is mostly zero would
    # have all its misses on the few rows in which a peak passes through it.
    min_threshold: float | None

    def without_scores(self) -> TargetCalibration:
        """Keep only what applying the thresholds needs."""
        bins = [
            BinCalibration(
                np.empty((0, 0)),
                slice(0),
                None,
                b.ranks,
                b.values,
                b.guarantee,
                tail_count=b.tail_count,
            )
            for b in self.bins
        ]
        return replace(self, bins=bins)

    def compute_target_scores(self, scores: Mapping[str, FloatArray]) -> FloatArray:
        """Combine the (rows, cells) scores of the target's outputs."""
        if self.scales:
            return compute_joint_scores(self.scales, scores)
        return scores[self.target.outputs[0]]

    @property
    def threshold_matrix(self) -> FloatArray:
        """The thresholds of the target's scores, with shape (bins, cells)."""
        return self._clip_thresholds(np.stack([calibration.values for calibration in self.bins]))

    @property
    def tail_count(self) -> int:
        """Of the target's scores. A row score combines the tails, and so has one."""
        return self.bins[0].tail_count

    @property
    def may_overcover(self) -> bool:
        """Whether the coverage can exceed what the ranks imply, although the data are valid."""
        has_overlap = can_tails_overlap(self.threshold_matrix, self.tail_count)
        return has_overlap or self.min_threshold is not None

    def select_calibration_rows(self, values: NDArray[Any]) -> NDArray[Any]:
        """From one value for each table row, select those of the rows that set a threshold."""
        return np.concatenate([values[calibration.row_indices] for calibration in self.bins])

    def build_output_thresholds(self, output: str) -> Thresholds:
        return self.convert_thresholds(output, self.threshold_matrix, slice(None))

    def convert_thresholds(self, output: str, matrix: FloatArray, columns: slice) -> Thresholds:
        """Convert thresholds of the target's scores to those of `columns` of the output's scores.

        `matrix` is (bins, 1) for a row score, and otherwise (bins, `columns`).
        """
        matrix = self._clip_thresholds(matrix)
        if scale := self.scales.get(output):
            matrix = np.stack([scale.compute_cell_thresholds(row[0], columns) for row in matrix])
        return Thresholds.from_matrix(matrix, self.target.get_tail_count(output))

    def _clip_thresholds(self, matrix: FloatArray) -> FloatArray:
        return matrix if self.min_threshold is None else np.maximum(matrix, self.min_threshold)


def calibrate_target(
    target: Target, table: CalibrationScores, guarantee: CoverageGuarantee, scale_level: Fraction
) -> TargetCalibration:
    """All levels fit their scales at `scale_level`, so that their intervals are nested."""
    first_output = target.outputs[0]
    scores, bin_indices = table.scores[first_output], table.bin_indices.get(first_output)
    fit_masks = [table.fit_masks[name] for name in target.outputs if name in table.fit_masks]
    fit_mask = fit_masks[0] if fit_masks else None
    scales: dict[str, CellScale] = {}
    if target.required_cell_counts:
        if fit_mask is None:
            fit_mask = select_fit_rows(table.row_hashes, table.group_ids)
        # At this level, the outputs get about equal fractions of the misses.
        quantile_level = float(1 - (1 - scale_level) / len(target.outputs))
        fit_rows = np.flatnonzero(fit_mask)
        scales = {
            name: CellScale.from_scores(
                table.scores[name], fit_rows, cell_count, quantile_level, target.tails[name]
            )
            for name, cell_count in target.required_cell_counts.items()
        }
        scores = compute_joint_scores(scales, table.scores)
    if fit_mask is not None:
        bin_indices = np.where(fit_mask, UNKNOWN_BIN, 0 if bin_indices is None else bin_indices)
    bin_names, discarded = table.bin_names[first_output], table.discarded.get(first_output)
    bin_count = len(bin_names) or 1
    rows_by_bin = [None] if bin_indices is None else group_rows_by_bin(bin_indices, bin_count)
    bins, tail_count = [], 1 if scales else target.get_tail_count(first_output)
    for bin_index, rows in enumerate(rows_by_bin):
        try:
            bins.append(
                calibrate_bin(
                    scores, table.group_ids, guarantee, table.weights, rows, discarded, tail_count
                )
            )
        except InputError as error:
            message = f"in the bin {bin_names[bin_index]}, {error}" if bin_names else str(error)
            if fit_mask is not None:
                counts = f"{fit_mask.sum():,} of the table's {len(fit_mask):,} rows"
                message += f" The scale of the errors is fitted on {counts}."
            hint = "Give `by` wider bins with `edges`" if bin_names else "Lower `confidence`"
            raise InputError(f"{message} {hint}, or add rows.", code=error.code) from None
    min_threshold = None
    if fit_masks and scores.shape[1] > tail_count:
        min_threshold = compute_min_threshold(
            target.tails[first_output], guarantee.confidence_level, scale_level
        )
    fit_row_count = 0 if fit_mask is None else int(fit_mask.sum())
    return TargetCalibration(target, scales, bins, fit_row_count, min_threshold)


def compute_min_threshold(tails: Tails, level: Fraction, scale_level: Fraction) -> float:
    """Convert a learned scale, a two-sided half-width at `scale_level`, as for normal errors."""
    compute_quantile = NormalDist().inv_cdf
    tail_level = level if tails in ("upper", "lower") else (1 + level) / 2
    return compute_quantile(float(tail_level)) / compute_quantile(float(1 + scale_level) / 2)
