"""Statistics of a split's sample that explain a deviation in coverage."""

from copy import replace
from functools import cached_property

import numpy as np

from pytest_conformal.arrays import BoolArray, FloatArray, map_row_blocks
from pytest_conformal.conformal.binning import group_rows_by_bin
from pytest_conformal.conformal.nominal import compute_nominal_thresholds
from pytest_conformal.conformal.predictor import compute_typical_half_width
from pytest_conformal.conformal.scores import Prediction
from pytest_conformal.records.metrics import ShiftedInput
from pytest_conformal.scan.batch import LabelledPredictions, compute_valid_mask
from pytest_conformal.scan.coverage_counts import compute_output_masks
from pytest_conformal.scan.results import ScanResults
from pytest_conformal.scan.shift import find_shifted_inputs
from pytest_conformal.spec.schema import LevelSpec
from pytest_conformal.stats.rank import compute_finite_threshold
from pytest_conformal.stats.tails import compute_tail_confidence


class SampleDiagnosis:
    def __init__(self, results: ScanResults, split_name: str) -> None:
        self._spec, self._calibration = results.spec, results.calibration
        self._split = results.splits[split_name]
        self._sample = self._split.table.sample

    def compute_weighted_coverage(self, output: str) -> float | None:
        """Weight cells by |label|: with `cover: cells`, zero tails can mask an uncovered peak."""
        if self._split.get_units_per_row(output) == 1:
            return None
        method = self._calibration.get_interval(output).method

        def sum_weights(rows: tuple[FloatArray, BoolArray]) -> tuple[float, float]:
            labels, covered_mask = rows
            weights = np.abs(method.to_physical(labels))
            return weights.sum(), np.multiply(weights, covered_mask, out=weights).sum()

        arrays = self._sample.outputs[output].labels, self._split.sample_coverage[output].cell_mask
        total_weight, covered_weight = np.sum(map_row_blocks(sum_weights, arrays), axis=0)
        return float(covered_weight / total_weight) if total_weight else None

    def compute_uncalibrated_coverage(self, output: str) -> float | None:
        """Return the fraction of valid cells in the model's own interval, if it states one."""
        labelled, interval = self._sample.outputs[output], self._calibration.get_interval(output)
        if not labelled.score.has_nominal_interval:
            return None
        if labelled.prediction.quantiles and isinstance(self._spec, LevelSpec):
            return None  # a model's own quantiles state one level only
        thresholds = compute_nominal_thresholds(interval.method, self._spec.confidence)

        def count_cells(rows: LabelledPredictions) -> list[int]:
            masks = compute_output_masks(
                replace(interval, thresholds=thresholds),
                replace(rows, prediction=replace(rows.prediction, bin_indices=None)),
                rows.compute_scores(),
                compute_valid_mask(interval.method, rows),
                None,
            )
            return [int(counts.sum()) for counts in masks.count_row_units()]

        covered_count, valid_count = map(
            sum, zip(*map_row_blocks(count_cells, labelled), strict=True)
        )
        return covered_count / valid_count if valid_count else None

    def compute_half_width(self, output: str) -> float:
        interval = self._calibration.get_interval(output)
        prediction = self._sample.outputs[output].prediction
        return compute_typical_half_width(interval.compute_row_half_widths(prediction))

    def compute_median_width(self, output: str) -> float | None:
        """Return None for a one-sided interval that nothing bounds on its other side."""
        interval = self._calibration.get_interval(output)

        def compute_row_means(rows: Prediction) -> FloatArray:
            lower, upper = interval.compute_bounds(rows)
            return np.asarray((upper - lower).mean(axis=1))

        with np.errstate(over="ignore", invalid="ignore"):
            row_means = map_row_blocks(compute_row_means, self._sample.outputs[output].prediction)
            median = float(np.median(np.concatenate(row_means)))
        return median if np.isfinite(median) else None

    def compute_required_half_width(self, output: str) -> float | None:
        """Return the half-width from calibrating on this split, or None for an array."""
        labelled, interval = self._sample.outputs[output], self._calibration.get_interval(output)
        if interval.method.grid.shape:
            return None
        scores, bin_indices = labelled.compute_score_matrix(), labelled.prediction.bin_indices
        thresholds = np.empty(scores.shape)
        level = compute_tail_confidence(self._spec.confidence, labelled.score.tail_count)
        for rows in (
            [slice(None)]
            if bin_indices is None
            else group_rows_by_bin(bin_indices, interval.thresholds.bin_count)
        ):
            if len(scores[rows]):
                thresholds[rows] = [
                    compute_finite_threshold(tail, level) for tail in scores[rows].T
                ]
        by_tail = list(thresholds.T[..., None])
        half_widths = labelled.score.compute_half_widths(labelled.prediction, by_tail)
        return compute_typical_half_width(half_widths)

    @cached_property
    def shifted_inputs(self) -> tuple[ShiftedInput, ...]:
        """The inputs whose distribution differs from calibration's, by decreasing distance."""
        # With `toward`, a split is expected to differ.
        if self._calibration.shift or self._spec.is_uncalibrated:
            return ()
        samples = (self._calibration.table.sample, self._sample)
        sample_sizes = [
            len(sample if sample.group_ids is None else np.unique(sample.group_ids))
            for sample in samples
        ]
        calibration_inputs, split_inputs = (
            {
                name: values
                for name, values in sample.inputs.items()
                if values.dtype != object and values.ndim == 1
            }
            for sample in samples
        )
        return find_shifted_inputs(calibration_inputs, split_inputs, sample_sizes)
