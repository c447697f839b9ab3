"""Observed against nominal coverage, from calibrating a sample of the scores at many levels."""

from copy import replace
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from pytest_conformal.arrays import (
    FloatArray,
    IntArray,
    select_evenly_spaced,
    take_rows,
    transform_rows,
)
from pytest_conformal.conformal.calibration import TargetCalibration, compute_min_threshold
from pytest_conformal.conformal.nominal import compute_nominal_thresholds
from pytest_conformal.conformal.order_statistics import calibrate_bin
from pytest_conformal.errors import InputError
from pytest_conformal.plots.labels import round_values
from pytest_conformal.records.plots import Plot, Series
from pytest_conformal.scan.batch import LabelledPredictions
from pytest_conformal.scan.results import ScanResults, SplitResult
from pytest_conformal.scan.sample import Sample
from pytest_conformal.stats.covariate_shift import compute_kish_size
from pytest_conformal.stats.independence import compute_effective_sample_size
from pytest_conformal.stats.tails import reduce_all_tails

_LEVELS = [Fraction(percent, 100) for percent in (10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99)]
_MAX_CELL_COUNT, _MAX_SCORE_COUNT, _MIN_ROWS_PER_BIN = 8, 10_000, 500
_Z_SCORE = 1.96
_CAPTION = (
    "Calibration curve: the coverage that the same method gives at each nominal level, on a sample "
    "of rows. Below the diagonal, intervals are too narrow. The band is an approximate pointwise "
    "confidence interval. Only the levels in `confidence` are tested and served."
)
_TICKS = {f"{index / 5:g}": index / 5 for index in range(6)}


@dataclass(frozen=True)
class CurvePoint:
    nominal: float
    observed: float
    lower: float
    upper: float


@dataclass(frozen=True)
class _BinSample:
    scores: FloatArray  # (rows, cells * tails)
    group_ids: IntArray | None
    weights: FloatArray | None = None


def build_calibration_plot(results: ScanResults, split: SplitResult, target: str) -> Plot:
    points = compute_calibration_curve(results, split, target)
    nominal, observed, lower, upper = (
        round_values([getattr(point, name) for point in points])
        for name in ("nominal", "observed", "lower", "upper")
    )
    series = (
        Series("95% confidence interval", nominal, lower, "band", upper),
        Series("observed", nominal, observed, "line" if len(points) > 1 else "marks"),
        Series("observed = nominal", (0, 1), (0, 1)),
    )
    title = f"Calibration of {target} on {split.name}"
    return Plot(
        title,
        "nominal coverage",
        "observed coverage",
        series,
        _CAPTION,
        x_ticks=_TICKS,
        y_ticks=_TICKS,
    )


def compute_calibration_curve(
    results: ScanResults, split: SplitResult, target: str
) -> list[CurvePoint]:
    """Omits the levels for which some bin has too few calibration rows."""
    calibration, points = results.calibration, []
    calibrated = calibration.targets[target]
    tail_count, pairs = calibrated.tail_count, _sample_bins(results, split, calibrated)
    for level in sorted({*_LEVELS, *results.spec.confidence_levels}):
        try:
            thresholds = [
                _compute_thresholds(results, target, sample, level) for sample, _ in pairs
            ]
        except InputError:
            break
        (_, calibration_size), (coverage, test_size) = (
            _measure_coverage(samples, thresholds, tail_count)
            for samples in zip(*pairs, strict=True)
        )
        inverse_size = split.table.duplication_factor / test_size
        if not results.spec.is_uncalibrated:
            inverse_size += calibration.table.duplication_factor / calibration_size
        bounds = _compute_wilson_interval(coverage, 1 / inverse_size)
        points.append(CurvePoint(float(level), coverage, *bounds))
    return points


def _compute_thresholds(
    results: ScanResults, target: str, sample: _BinSample, level: Fraction
) -> FloatArray:
    calibrated = results.calibration.targets[target]
    if results.spec.is_uncalibrated:  # all cells and tails have the same threshold
        return compute_nominal_thresholds(results.surrogate.methods[target], level).values.ravel()[
            :1
        ]
    guarantee = replace(results.calibration.guarantee, confidence_level=level)
    values = calibrate_bin(
        sample.scores, sample.group_ids, guarantee, sample.weights, tail_count=calibrated.tail_count
    ).values
    if calibrated.min_threshold is None:
        return values
    tails = calibrated.target.tails[target]
    return np.maximum(values, compute_min_threshold(tails, level, results.spec.confidence))


def _sample_bins(
    results: ScanResults, split: SplitResult, calibrated: TargetCalibration
) -> list[tuple[_BinSample, _BinSample]]:
    """Return a calibration sample and a test sample of each bin."""
    outputs, tail_count = calibrated.target.outputs, calibrated.tail_count
    cell_count = len(calibrated.bins[0].values) // tail_count
    cells = select_evenly_spaced(np.arange(cell_count), _MAX_CELL_COUNT)
    columns = (cells[:, None] * tail_count + np.arange(tail_count)).ravel()
    max_row_count = max(_MAX_SCORE_COUNT // len(cells) // len(calibrated.bins), _MIN_ROWS_PER_BIN)

    def select_indices(row_count: int) -> IntArray:
        return select_evenly_spaced(np.arange(row_count), max_row_count)

    def compute_scores(sample: Sample) -> FloatArray:
        def compute_block(labelled: dict[str, LabelledPredictions]) -> FloatArray:
            scores = {name: values.compute_score_matrix() for name, values in labelled.items()}
            return calibrated.compute_target_scores(scores)[:, columns]

        return transform_rows(compute_block, {name: sample.outputs[name] for name in outputs})

    sample, pairs = split.table.sample, []
    test_rows = select_evenly_spaced(np.arange(len(sample)), max_row_count * len(calibrated.bins))
    test = take_rows(_BinSample(compute_scores(sample), sample.group_ids), test_rows)
    test_bins = take_rows(sample.outputs[outputs[0]].prediction.bin_indices, test_rows)
    for index, entry in enumerate(calibrated.bins):
        if entry.discarded:  # only the table's sample still has the low scores
            scores = compute_scores(results.calibration.table.sample)
            calibration = _BinSample(scores[select_indices(len(scores))], None)
        else:
            selected = select_indices(entry.row_count)
            rows = selected if isinstance(entry.row_indices, slice) else entry.row_indices[selected]
            calibration = _BinSample(
                entry.all_scores[np.ix_(rows, columns)],
                *take_rows((entry.group_ids, entry.weights), selected),
            )
        bin_test = (
            test if test_bins is None else take_rows(test, np.flatnonzero(test_bins == index))
        )
        pairs.append((calibration, bin_test))
    return pairs


def _measure_coverage(
    samples: tuple[_BinSample, ...], thresholds: list[FloatArray], tail_count: int
) -> tuple[float, float]:
    """Return the coverage over all bins, and its effective number of independent rows."""
    row_coverages = np.concatenate(
        [
            reduce_all_tails(sample.scores <= values, tail_count).mean(axis=1)
            for sample, values in zip(samples, thresholds, strict=True)
        ]
    )
    size = float(len(row_coverages))
    if group_ids := [sample.group_ids for sample in samples if sample.group_ids is not None]:
        ids = np.concatenate(group_ids)
        size = compute_effective_sample_size(np.bincount(ids, row_coverages), np.bincount(ids))
    if weights := [sample.weights for sample in samples if sample.weights is not None]:
        size *= compute_kish_size(np.concatenate(weights)) / len(row_coverages)
    return float(row_coverages.mean()), size


def _compute_wilson_interval(fraction: float, size: float) -> tuple[float, float]:
    shrinkage = _Z_SCORE**2 / size
    center = (fraction + shrinkage / 2) / (1 + shrinkage)
    radius = (shrinkage * fraction * (1 - fraction) + shrinkage**2 / 4) ** 0.5 / (1 + shrinkage)
    return center - radius, center + radius
