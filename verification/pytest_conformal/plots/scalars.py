"""Plots of a scalar output: its labels, residuals and coverage, against the prediction."""

import numpy as np

from pytest_conformal.arrays import BoolArray, FloatArray, take_rows
from pytest_conformal.conformal.method import IntervalMethod
from pytest_conformal.plots.labels import COVERAGE_LABEL, format_axis_label, round_values
from pytest_conformal.records.plots import Plot, Series
from pytest_conformal.scan.batch import LabelledPredictions
from pytest_conformal.scan.points import SampledPoints
from pytest_conformal.scan.results import ScanResults, SplitResult
from pytest_conformal.scan.slicing import Slicing

_MAX_SPLIT_COUNT, _MAX_POINT_COUNT, _MAX_TICK_COUNT = 4, 250, 7
_MAX_RESIDUAL = 4  # in half-widths
_PARITY_CAPTION = f"True against predicted values, on at most {_MAX_POINT_COUNT} rows."
_RESIDUAL_CAPTION = (
    "Residuals on the split where each output has its lowest coverage. A higher label has a higher "
    f"residual. They are clipped to ±{_MAX_RESIDUAL} half-widths."
)
_POINT_CAPTION = " Each row is represented by one of its points, chosen at random."
_COVERAGE_CAPTION = (
    "Coverage in bins of the prediction, with a horizontal line at the nominal coverage. Each bin "
    "has few rows, so only trends are meaningful."
)


def build_parity_plot(results: ScanResults, split: SplitResult, output: str) -> Plot:
    values, covered_mask = _sample_rows(split, output)
    x, y = values.prediction.point_prediction[:, 0], values.labels[:, 0]
    extent = np.array([min(x.min(), y.min()), max(x.max(), y.max())])
    diagonal = Series("true = predicted", round_values(extent), round_values(extent))
    ticks = _compute_ticks(results.calibration.get_interval(output).method, extent)
    return Plot(
        f"{output} on {split.name}",
        _format_prediction_label(results, output),
        format_axis_label(f"true {output}", results.spec.outputs[output].unit),
        (*_build_marks(x, y, covered_mask), diagonal),
        _PARITY_CAPTION + _POINT_CAPTION * split.has_variable_size(output),
        x_ticks=ticks,
        y_ticks=ticks,
    )


def _sample_rows(split: SplitResult, output: str) -> tuple[LabelledPredictions, BoolArray]:
    """Return the values of pseudorandom rows, and whether each is covered."""
    sample = split.table.sample
    count = min(_MAX_POINT_COUNT, len(sample))
    row_indices = np.sort(np.argpartition(sample.row_hashes, count - 1)[:count])
    covered_mask = split.sample_coverage[output].cell_mask[row_indices, 0]
    return take_rows(sample.outputs[output], row_indices), covered_mask


def _build_marks(x: FloatArray, y: FloatArray, covered_mask: BoolArray) -> list[Series]:
    return [
        Series(name, round_values(x[mask]), round_values(y[mask]), "marks")
        for name, mask in (("covered", covered_mask), ("missed", ~covered_mask))
    ]


def build_residual_plot(results: ScanResults, split: SplitResult, output: str) -> Plot:
    """Each row's finite bounds map to ±1, so one band is exact for all rows."""
    interval = results.calibration.get_interval(output)
    values, covered_mask = _sample_rows(split, output)
    x, tails = values.prediction.point_prediction[:, 0], interval.method.score.tails
    below, above = (margins[:, 0] for margins in interval.compute_margins(values.prediction))
    half_widths = interval.compute_half_widths(values.prediction)[:, 0]
    offsets = half_widths - below if tails == "lower" else above - half_widths
    y = np.nan_to_num((values.labels[:, 0] - x - offsets) / half_widths)
    is_centered = np.all(np.abs(offsets) <= 0.01 * half_widths)
    band = Series(
        "prediction interval",
        round_values([x.min(), x.max()]),
        (-_MAX_RESIDUAL if tails == "upper" else -1,) * 2,
        "band",
        (_MAX_RESIDUAL if tails == "lower" else 1,) * 2,
    )
    return Plot(
        f"Residuals of {output} on {split.name}",
        _format_prediction_label(results, output),
        f"true − {'predicted' if is_centered else 'interval center'} (half-widths)",
        (band, *_build_marks(x, y.clip(-_MAX_RESIDUAL, _MAX_RESIDUAL), covered_mask)),
        _RESIDUAL_CAPTION + _POINT_CAPTION * split.has_variable_size(output),
        reference_line=0,
        y_axis_includes=(-2, 2),
        x_ticks=_compute_ticks(interval.method, x),
    )


def build_coverage_plot(results: ScanResults, output: str) -> Plot:
    splits, all_series = list(results.splits.values()), []
    ranked = sorted(splits, key=lambda split: split.get_coverage_counts(output).coverage)
    lowest_names = {split.name for split in ranked[:_MAX_SPLIT_COUNT]}
    for split in (split for split in splits if split.name in lowest_names):
        values = split.table.sample.outputs[output]
        if isinstance(values, SampledPoints):  # the nominal coverage applies to the whole row
            threshold = results.calibration.targets[output].threshold_matrix.item()
            predictions, covered_mask = (
                values.mean_predictions,
                values.row_scores[:, 0] <= threshold,
            )
        else:
            predictions = values.prediction.point_prediction[:, 0]
            covered_mask = split.sample_coverage[output].cell_mask[:, 0]
        slicing = Slicing.from_values(output, predictions, separate_zeros=True)
        slice_indices = slicing.assign_slices(predictions)
        row_counts = np.bincount(slice_indices)
        x = np.bincount(slice_indices, predictions) / row_counts
        y = np.bincount(slice_indices, covered_mask) / row_counts
        order = np.argsort(x)
        all_series.append(Series(split.name, round_values(x[order]), round_values(y[order])))
    all_x = np.concatenate([series.x for series in all_series])
    return Plot(
        f"Coverage of {output}",
        "mean " * splits[0].has_variable_size(output) + _format_prediction_label(results, output),
        COVERAGE_LABEL,
        tuple(all_series),
        _COVERAGE_CAPTION,
        reference_line=float(results.spec.confidence),
        y_axis_includes=(float(2 * results.spec.confidence - 1), 1),
        x_ticks=_compute_ticks(results.calibration.get_interval(output).method, all_x),
    )


def _format_prediction_label(results: ScanResults, output: str) -> str:
    settings = results.spec.outputs[output]
    scale = "" if settings.transform == "identity" else f", {settings.transform} scale"
    return format_axis_label(f"predicted {output}", settings.unit) + scale


def _compute_ticks(method: IntervalMethod, x: FloatArray) -> dict[str, float]:
    """Return ticks at round physical values, for an axis in transformed units."""
    if method.transform == "identity":
        return {}
    low, high = x.min(), x.max()
    min_distance = (high - low) / _MAX_TICK_COUNT
    powers = 10.0 ** np.arange(308, -308 if method.transform == "log" else -1, -1)
    ticks: dict[str, float] = {}
    for factor in (1, 3):
        values = np.concatenate([[0], factor * powers, -factor * powers])
        positions = method.to_transformed(values)
        for index in np.flatnonzero((low <= positions) & (positions <= high)):
            if all(abs(positions[index] - tick) > min_distance for tick in ticks.values()):
                ticks[f"{values[index]:g}"] = float(positions[index])
        if len(ticks) > 2:
            return ticks
    # The range is too narrow for powers of ten.
    physical_values = method.to_physical(np.linspace(low, high, 11)[1::2])
    for digit_count in range(1, 16):
        rounded = (float(f"{value:.{digit_count}g}") for value in physical_values)
        labels = [f"{value:.{max(digit_count, 6)}g}" for value in rounded]
        if len(set(labels)) > 3:
            break
    return {label: float(method.to_transformed(np.array(float(label)))) for label in labels}
