"""An output's mean half-width and interval score on the calibration, with standard errors.

Each is a vector over partitions: all rows, then each bin, then each cell of an array.
"""

from collections.abc import Callable
from copy import replace
from dataclasses import dataclass
from functools import reduce

import numpy as np

from pytest_conformal.arrays import (
    FloatArray,
    IntArray,
    concatenate_rows,
    map_cell_blocks,
    select_evenly_spaced,
    take_cells,
    take_rows,
)
from pytest_conformal.conformal.binning import group_rows_by_bin
from pytest_conformal.conformal.calibration import TargetCalibration
from pytest_conformal.conformal.order_statistics import BinCalibration
from pytest_conformal.conformal.scores import INFINITE_SCORE
from pytest_conformal.ragged_arrays import RaggedArray
from pytest_conformal.records.schema import IntervalSummary
from pytest_conformal.scan.batch import LabelledPredictions
from pytest_conformal.scan.results import Calibration
from pytest_conformal.stats.widening import compute_variance_of_mean, find_quantile_window

_MIN_SCORE_COUNT = 100  # of a rare bin, which has few rows in the sample of a large table
_VALUE_DIGITS, _ERROR_DIGITS = 5, 2  # significant digits, to keep a record small
_POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(23)])  # exact in float64


@dataclass(frozen=True)
class _Partitions:
    """How the rows of a (rows, cells) array divide into bins and groups."""

    rows_by_bin: list[IntArray]  # empty without bins
    group_ids: IntArray | None
    shape: tuple[int, int]

    def compute_moments(
        self, compute_values: Callable[[slice], FloatArray]
    ) -> tuple[FloatArray, FloatArray]:
        """Return each mean and its variance. `compute_values` returns a slice of the cells."""
        cell_count = self.shape[1]

        def summarize_cells(cells: slice) -> tuple[FloatArray, FloatArray, FloatArray]:
            values = compute_values(cells)
            if cell_count == 1:
                return values[:, 0], np.zeros(0), np.zeros(0)
            variances = compute_variance_of_mean(values, self.group_ids)
            return values.sum(axis=1), values.mean(axis=0), variances

        blocks = map_cell_blocks(summarize_cells, *self.shape)
        row_sums, cell_means, cell_variances = zip(*blocks, strict=True)
        row_means = np.sum(row_sums, axis=0)[:, None] / cell_count
        means, variances = [row_means.mean()], [compute_variance_of_mean(row_means, self.group_ids)]
        for rows in self.rows_by_bin:
            subset = take_rows((row_means, self.group_ids), rows)
            means.append(subset[0].sum() / max(len(rows), 1))
            variances.append(compute_variance_of_mean(*subset) if len(rows) else np.zeros(1))
        return np.concatenate([means, *cell_means]), np.concatenate([*variances, *cell_variances])


def summarize_intervals(calibration: Calibration, output: str) -> IntervalSummary:
    """Cached, since the comparison with the approved record and the new record both need it."""
    if output not in calibration.summary_cache:
        calibration.summary_cache[output] = _compute_summary(calibration, output)
    return calibration.summary_cache[output]


def _compute_summary(calibration: Calibration, output: str) -> IntervalSummary:
    sample, interval = calibration.table.sample, calibration.get_interval(output)
    labels, prediction = sample.outputs[output].labels, sample.outputs[output].prediction
    (target,) = (t for t in calibration.targets.values() if output in t.target.outputs)
    bin_indices = prediction.bin_indices
    rows_by_bin = [] if bin_indices is None else group_rows_by_bin(bin_indices, len(target.bins))
    partitions = _Partitions(rows_by_bin, sample.group_ids, labels.shape)
    score, miscoverage = interval.method.score, float(1 - calibration.guarantee.confidence_level)

    def compute_half_widths(cells: slice) -> FloatArray:
        thresholds, block = take_cells((interval.thresholds, prediction), cells)
        return np.asarray(score.compute_half_widths(block, thresholds.select(block)))

    def compute_interval_scores(cells: slice) -> FloatArray:
        thresholds, block = take_cells((interval.thresholds, prediction), cells)
        arguments = labels[:, cells], thresholds.select(block), miscoverage
        return score.compute_interval_scores(block, *arguments)

    mean_half_widths, variances = partitions.compute_moments(compute_half_widths)
    if target.bins[0].rank:  # a nominal threshold has no sampling variance
        variances += _compute_threshold_variances(calibration, target, output, rows_by_bin)
    if target.fit_row_count:
        cell_half_widths = (
            mean_half_widths[-labels.shape[1] :] if labels.shape[1] > 1 else mean_half_widths[:1]
        )
        variances += _compute_scale_variances(
            sample.outputs[output], target, partitions, cell_half_widths
        )
    half_width_errors = np.sqrt(variances * calibration.table.duplication_factor)
    bin_slice = slice(1, 1 + len(rows_by_bin))
    if rows_by_bin:
        mean_half_widths[bin_slice] = [
            w.mean for w in calibration.compute_widths(output).bins.values()
        ]

    mean_scores, score_variances = partitions.compute_moments(compute_interval_scores)
    # One side's distance depends on the model's bias, and is no part of its interval score.
    mean_widths = mean_half_widths * (0 if score.is_one_sided else 2)
    mean_scores = np.maximum(mean_scores, mean_widths)
    row_counts = np.full(len(mean_scores), len(sample))
    row_counts[bin_slice] = [max(len(rows), 1) for rows in rows_by_bin]
    # Rows without a miss show no variance, although the score is as noisy as the half-width.
    relative_errors = np.maximum(
        2 * half_width_errors / np.where(mean_widths, mean_widths, np.inf), row_counts**-0.5
    )
    score_errors = np.maximum(
        np.sqrt(score_variances * calibration.table.duplication_factor),
        relative_errors * mean_scores,
    )
    return IntervalSummary(
        half_widths=round_significant(mean_half_widths, _VALUE_DIGITS),
        half_width_errors=round_significant(half_width_errors, _ERROR_DIGITS),
        interval_scores=round_significant(mean_scores, _VALUE_DIGITS),
        interval_score_errors=round_significant(score_errors, _ERROR_DIGITS),
        unit_counts=_count_units(target.bins)[: bin_slice.stop],
    )


def _compute_threshold_variances(
    calibration: Calibration, target: TargetCalibration, output: str, rows_by_bin: list[IntArray]
) -> FloatArray:
    """Return the variance that the thresholds contribute to each mean half-width."""
    sample, interval = calibration.table.sample, calibration.get_interval(output)
    labelled, score = sample.outputs[output], interval.method.score
    sample_rows = rows_by_bin or [np.arange(len(sample))]
    # Of each bin's rows, those whose scores are used.
    selections = [
        select_evenly_spaced(np.arange(calibrated.row_count), max(len(rows), _MIN_SCORE_COUNT))
        for calibrated, rows in zip(target.bins, sample_rows, strict=True)
    ]
    group_ids = [
        take_rows(b.group_ids, rows) for b, rows in zip(target.bins, selections, strict=True)
    ]
    table_rows = [
        np.arange(len(calibrated.all_scores))[calibrated.row_indices][selected]
        for calibrated, selected in zip(target.bins, selections, strict=True)
        if not calibrated.discarded
    ]
    if not table_rows:  # only the sample still has whole rows
        selections, group_ids = sample_rows, [sample.group_ids]

    def compute_bin_influences(bin_index: int, cells: slice) -> FloatArray:
        calibrated, block = target.bins[bin_index], take_cells(labelled, cells)
        columns = slice(cells.start * score.tail_count, cells.stop * score.tail_count)
        target_columns = slice(None) if target.scales else columns
        if calibrated.discarded:
            scores = block.compute_score_matrix()
        else:
            scores = calibrated.all_scores[table_rows[bin_index], target_columns]
        window = find_quantile_window(
            np.where(abs(scores) < INFINITE_SCORE, scores, 0), levels[bin_index]
        )
        prediction = replace(block.prediction, bin_indices=None)
        if rows_by_bin and len(rows_by_bin[bin_index]):
            prediction = take_rows(prediction, rows_by_bin[bin_index])
        misses: np.ndarray = window.miss_mask
        if (points := calibrated.point_scores) is not None:  # all points set the threshold
            point_misses = RaggedArray(points.values > calibrated.values, points.sizes)
            misses = point_misses.compute_means()[selections[bin_index], None]
        miss_deviations, influences = misses - misses.mean(axis=0), []
        for tail in range(calibrated.tail_count):
            tail_columns, mean_half_widths = slice(tail, None, calibrated.tail_count), []
            for window_values in (window.lower, window.upper):
                values = calibrated.values[target_columns].copy()
                values[tail_columns] = window_values[tail_columns]
                moved = target.convert_thresholds(output, values[None], columns)
                half_widths = score.compute_half_widths(prediction, moved.select(prediction))
                mean_half_widths.append(half_widths.mean(axis=0))
            slopes = (mean_half_widths[1] - mean_half_widths[0]) / window.level_span
            if (weights := calibrated.weights) is not None:  # Kish's design effect
                slopes *= np.sqrt(np.mean(weights**2)) / np.mean(weights)
            influences.append(slopes * miss_deviations[:, tail_columns])
        return reduce(np.add, influences)

    def compute_influences(cells: slice) -> FloatArray:
        return np.concatenate([compute_bin_influences(i, cells) for i in range(len(target.bins))])

    levels = [float(entry.ranks.mean() / (entry.row_count + 1)) for entry in target.bins]
    ends = np.cumsum([*map(len, selections)])
    partitions = _Partitions(
        np.split(np.arange(ends[-1]), ends[:-1]) if rows_by_bin else [],
        concatenate_rows(group_ids),
        (int(ends[-1]), labelled.labels.shape[1]),
    )
    return partitions.compute_moments(compute_influences)[1]


def _compute_scale_variances(
    labelled: LabelledPredictions,
    target: TargetCalibration,
    partitions: _Partitions,
    cell_half_widths: FloatArray,
) -> FloatArray:
    """Return the variance from scales that are fitted as a root mean square."""

    def compute_relative_influences(cells: slice) -> FloatArray:
        scores = take_cells(labelled, cells).compute_cell_scores()
        scores = np.where(abs(scores) < INFINITE_SCORE, scores, 0)
        squares = (scores - np.minimum(scores.min(axis=0), 0)) ** 2
        mean_squares = squares.mean(axis=0)
        return np.asarray(squares / np.where(mean_squares, 2 * mean_squares, 1))

    row_count, cell_count = partitions.shape
    shared_influences = np.zeros((row_count, 1))
    if len(target.target.outputs) == 1:  # the threshold cancels an error that all cells share
        row_sums = map_cell_blocks(
            lambda cells: compute_relative_influences(cells).sum(axis=1), row_count, cell_count
        )
        shared_influences[:, 0] = np.sum(row_sums, axis=0) / cell_count

    def compute_influences(cells: slice) -> FloatArray:
        influences = compute_relative_influences(cells) - shared_influences
        return np.asarray(
            influences * np.sqrt(row_count / target.fit_row_count) * cell_half_widths[cells]
        )

    return partitions.compute_moments(compute_influences)[1]


def _count_units(bins: list[BinCalibration]) -> tuple[int, ...]:
    """Count the groups, or else the rows, in all bins together and then in each."""
    group_ids = [entry.group_ids for entry in bins if entry.group_ids is not None]
    if group_ids:
        return tuple(len(np.unique(ids)) for ids in (np.concatenate(group_ids), *group_ids))
    return sum(entry.row_count for entry in bins), *(entry.row_count for entry in bins)


def round_significant(values: FloatArray, digit_count: int) -> FloatArray:
    """Equal to formatting with `g`, which is slow and so used only near ties and for extremes."""
    with np.errstate(all="ignore"):
        exponents = digit_count - 1 - np.floor(np.log10(np.abs(values)))
        is_exact = np.abs(exponents) < len(_POWERS_OF_TEN)
        scales = _POWERS_OF_TEN[np.where(is_exact, np.abs(exponents), 0).astype(int)]
        scaled = np.where(exponents < 0, values / scales, values * scales)
        digits = np.rint(scaled)
        rounded = np.where(exponents < 0, digits * scales, digits / scales)
        is_certain = is_exact & (np.abs(scaled - digits) < 0.5 - 1e-6)
    fallback_mask = ~is_certain & (values != 0)
    rounded[fallback_mask] = [float(f"{v:.{digit_count}g}") for v in values[fallback_mask].tolist()]
    return np.asarray(rounded)
