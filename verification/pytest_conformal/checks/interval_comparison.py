"""Pairs an output's approved half-widths and interval scores with the current ones."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from pytest_conformal.arrays import FloatArray, IntArray, take_rows
from pytest_conformal.conformal.grid import Grid
from pytest_conformal.conformal.scores import get_score
from pytest_conformal.records.schema import BinEntry, IntervalSummary, OutputEntry, RecordData
from pytest_conformal.scan.interval_summary import summarize_intervals
from pytest_conformal.scan.results import Calibration
from pytest_conformal.stats.widening import Estimates

Statistic = Literal["half-width", "interval score"]


@dataclass(frozen=True)
class Comparison:
    """Element 0 is for all rows. The bins follow, and then the cells of an array."""

    statistic: Statistic
    approved: Estimates
    current: Estimates
    bin_names: list[str]
    grid: Grid

    def describe_location(self, index: int) -> str | None:
        if index > len(self.bin_names):
            return self.grid.describe_cell(index - len(self.bin_names) - 1)
        return self.bin_names[index - 1] if index else None


def build_comparisons(
    approved: RecordData, calibration: Calibration, output: str
) -> list[Comparison]:
    """Return the half-widths, then the interval scores, of the bins and cells that both have."""
    entry, grid = approved.outputs[output], calibration.get_interval(output).method.grid
    summary = summarize_intervals(calibration, output)
    approved_bins = {item.bin_name: index for index, item in enumerate(entry.bins or (), 1)}
    current_bins = {
        name: index for index, name in enumerate(calibration.predictor.get_bin_names(output), 1)
    }
    bin_names = [name for name in approved_bins if name in current_bins]
    has_cells = grid.cell_count > 1 and _has_same_cells(entry.grid, grid)
    cell_indices = np.arange(grid.cell_count if has_cells else 0)
    approved_indices, current_indices = (
        np.append([0, *(bins[name] for name in bin_names)], 1 + len(bins) + cell_indices)
        for bins in (approved_bins, current_bins)
    )
    current = _select_estimates(summary, current_indices)
    if entry.summary:
        pairs = list(zip(_select_estimates(entry.summary, approved_indices), current, strict=True))
    else:
        pairs = _pair_legacy_estimates(approved, calibration, output, current, approved_indices)
    statistics: tuple[Statistic, ...] = ("half-width", "interval score")
    return [
        Comparison(statistic, *pair, bin_names, grid)
        for statistic, pair in zip(statistics, pairs, strict=True)
    ]


def _has_same_cells(approved: Grid, current: Grid) -> bool:
    approved_mask, current_mask = (np.asarray(g.unmasked_indices) for g in (approved, current))
    return approved.shape == current.shape and np.array_equal(approved_mask, current_mask)


def _select_estimates(summary: IntervalSummary, indices: IntArray) -> list[Estimates]:
    unit_counts = np.array(summary.unit_counts)
    unit_counts = unit_counts[np.where(indices < len(unit_counts), indices, 0)]
    return [
        Estimates(values[indices], errors[indices], unit_counts)
        for values, errors in (
            (summary.half_widths, summary.half_width_errors),
            (summary.interval_scores, summary.interval_score_errors),
        )
    ]


def _pair_legacy_estimates(
    approved: RecordData,
    calibration: Calibration,
    output: str,
    current: list[Estimates],
    indices: IntArray,
) -> list[tuple[Estimates, Estimates]]:
    """Formats 1 and 2 have no summary, so its values are derived from what they do store."""
    entry, (half_widths, scores) = approved.outputs[output], current
    entries: list[OutputEntry | BinEntry] = [entry, *(entry.bins or ())]
    values = [e.half_width if e.mean_half_width is None else e.mean_half_width for e in entries]
    if entry.cell_thresholds is not None and get_score(entry.score).has_constant_width:
        row_counts = [item.row_count for item in entry.bins] if entry.bins else None
        values += np.average(entry.cell_thresholds, axis=0, weights=row_counts).tolist()
    indices = indices[indices < len(values)]
    half_widths = take_rows(half_widths, slice(len(indices)))
    if entry.mean_half_width is None:  # only medians are stored
        widths = calibration.compute_widths(output)
        names = [item.bin_name for item in entry.bins or () if item.bin_name in widths.bins]
        medians = [widths.overall.median, *(widths.bins[name].median for name in names)]
        half_widths = _rescale_estimates(half_widths, np.array(medians))

    assert approved.calibration
    assert approved.residuals
    # The interval score in widths, from the residual sample of each side, which are thinned alike.
    miscoverage = float(1 - calibration.guarantee.confidence_level)
    approved_factor, current_factor = (
        1 + np.maximum(np.abs(residuals) - 1, 0).mean() / miscoverage
        for residuals in (
            approved.residuals[output],
            calibration.predictor.error_sample.errors[output],
        )
    )
    overall_scores = take_rows(scores, slice(1))
    unit_count = approved.calibration.group_count or approved.calibration.row_count
    if bool(approved.calibration.group_count) != (calibration.group_ids is not None):
        unit_count = int(half_widths.unit_counts[0])
    size_ratio = unit_count / half_widths.unit_counts[0]
    approved_scores = np.array([2 * values[0] * approved_factor])
    current_scores = 2 * half_widths.values[:1] * current_factor
    return [
        (_rescale_estimates(half_widths, np.array(values)[indices], size_ratio), half_widths),
        (
            _rescale_estimates(overall_scores, approved_scores, size_ratio),
            _rescale_estimates(overall_scores, current_scores),
        ),
    ]


def _rescale_estimates(source: Estimates, values: FloatArray, size_ratio: float = 1) -> Estimates:
    """Give `values` the relative errors of `source`, on a table `size_ratio` times as large."""
    relative_errors = source.standard_errors / np.where(source.values, source.values, np.inf)
    unit_counts = np.ceil(source.unit_counts * size_ratio).astype(int)
    return Estimates(values, values * relative_errors / np.sqrt(size_ratio), unit_counts)
