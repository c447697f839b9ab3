"""Plots of an array output: example profiles, heatmaps of a field, and means along time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pytest_conformal.arrays import Axis, FloatArray, take_rows
from pytest_conformal.conformal.grid import Grid
from pytest_conformal.conformal.predictor import OutputInterval
from pytest_conformal.conformal.scores import Prediction
from pytest_conformal.plots.labels import COVERAGE_LABEL, format_axis_label, round_values
from pytest_conformal.records.plots import Heatmap, Plot, Series
from pytest_conformal.scan.results import ScanResults, SplitResult

_MAX_LINE_POINT_COUNT, _MAX_HEATMAP_SIDE_LENGTH = 200, 48
_MAX_WIDTH_SAMPLE_SIZE = 500_000  # rows × cells
_EXAMPLE_CAPTION = (
    "A label outside the band is not covered by its prediction interval. A positive residual is a "
    "label higher than the prediction."
)
_WHOLE_ROW_CAPTION = " The nominal coverage applies to whole rows, so each cell's is higher."
_TIME_NAMES = {"t", "time", "step", "timestep", "time_step", "lead_time"}


@dataclass(frozen=True, eq=False)
class _Dimension:
    index: int
    name: str
    label: str
    coordinates: FloatArray

    @property
    def is_time(self) -> bool:
        return self.name.casefold() in _TIME_NAMES


@dataclass(frozen=True, eq=False)
class _CellMetric:
    title: str
    label: str
    values: FloatArray  # in the grid's shape; NaN in masked cells
    target: float | None
    y_axis_includes: tuple[float, ...]


def build_array_plots(results: ScanResults, split: SplitResult, output: str) -> Iterator[Plot]:
    metrics = _compute_cell_metrics(results, split, output)
    dimensions = _get_dimensions(results.get_grid(output))
    primary = next((dimension for dimension in dimensions if dimension.is_time), dimensions[0])
    if len(dimensions) == 1:
        yield from _build_example_plots(results, split, output, primary)
    else:
        yield from _build_heatmap_plots(metrics, dimensions, primary)
    if len(dimensions) != 2 or primary.is_time:
        yield from _build_line_plots(metrics, primary)


def _compute_cell_metrics(
    results: ScanResults, split: SplitResult, output: str
) -> list[_CellMetric]:
    interval, spec = results.calibration.get_interval(output), results.spec
    prediction = split.table.sample.outputs[output].prediction
    stride = math.ceil(prediction.point_prediction.size / _MAX_WIDTH_SAMPLE_SIZE)
    lower, upper = _compute_finite_bounds(
        interval, take_rows(prediction, slice(None, None, stride))
    )
    side_count = 1 if interval.method.score.is_one_sided else 2
    cell_coverages = split.get_target_counts(output).cell_covered_counts / split.table.row_count
    half_widths, coverages = interval.method.grid.from_cells(
        np.stack([np.abs(upper - lower).mean(axis=0) / side_count, cell_coverages])
    )
    # Except with `cover: cells`, the coverage of a single cell exceeds `confidence`.
    target = float(spec.confidence) if split.get_units_per_row(output) > 1 else None
    subject = f"{output} on {split.name}"
    half_width_label = format_axis_label("half-width", spec.outputs[output].unit)
    coverage_range = (float(2 * spec.confidence - 1), 1)
    return [
        _CellMetric(f"Mean half-width of {subject}", half_width_label, half_widths, None, (0,)),
        _CellMetric(f"Coverage of {subject}", COVERAGE_LABEL, coverages, target, coverage_range),
    ]


def _compute_finite_bounds(
    interval: OutputInterval, prediction: Prediction
) -> tuple[FloatArray, FloatArray]:
    """The prediction replaces the infinite side of a one-sided interval."""
    (lower, upper), tails = interval.compute_bounds(prediction), interval.method.score.tails
    center = interval.method.to_physical(prediction.point_prediction)
    return center if tails == "upper" else lower, center if tails == "lower" else upper


def _get_dimensions(grid: Grid) -> list[_Dimension]:
    """Return the dimensions that have more than one cell."""
    dimensions = []
    for index, length in enumerate(grid.shape):
        axis = grid.axes[index] if grid.axes else Axis()
        name = axis.name or ("cell" if len(grid.shape) == 1 else f"axis {index}")
        label = format_axis_label(name, axis.unit if axis.coordinates else "index")
        coordinates = np.array(axis.coordinates or range(length), float)
        if len(coordinates) > 1:
            dimensions.append(_Dimension(index, name, label, coordinates))
    return dimensions


def _build_example_plots(
    results: ScanResults, split: SplitResult, output: str, dimension: _Dimension
) -> Iterator[Plot]:
    interval, sample = results.calibration.get_interval(output), split.table.sample.outputs[output]
    method, unit = interval.method, results.spec.outputs[output].unit
    row_coverages = split.sample_coverage[output].cell_mask.mean(axis=1)
    order = np.lexsort([-sample.compute_cell_scores().mean(axis=1), row_coverages])
    point_slice = slice(None, None, math.ceil(len(dimension.coordinates) / _MAX_LINE_POINT_COUNT))
    x = round_values(dimension.coordinates[point_slice])
    caption = f"{output} on two rows of {split.name}. {_EXAMPLE_CAPTION}"
    for name, index in ("The median row", order[len(order) // 2]), ("The worst row", order[0]):
        row = take_rows(sample, slice(index, index + 1))
        values = map(method.to_physical, (row.prediction.point_prediction, row.labels))
        curves = np.concatenate([*_compute_finite_bounds(interval, row.prediction), *values])
        curves = method.grid.from_cells(curves).reshape(4, -1)[:, point_slice]
        # Around an accurate prediction, the band is visible only with the prediction subtracted.
        views = (
            (f"{name}: {row_coverages[index]:.1%} of cells covered", output, curves),
            (f"Residuals of {name.lower()}", "true − predicted", curves - curves[2]),
        )
        for title, label, view_curves in views:
            lower, upper, predictions, labels = map(round_values, view_curves)
            series = (
                Series("prediction interval", x, lower, "band", upper),
                Series("predicted", x, predictions),
                Series("true", x, labels),
            )
            y_label = format_axis_label(label, unit)
            yield Plot(title, dimension.label, y_label, series, caption)


def _build_heatmap_plots(
    metrics: list[_CellMetric], dimensions: list[_Dimension], primary: _Dimension
) -> Iterator[Plot]:
    secondary = [dimension for dimension in dimensions if dimension is not primary]
    y_dimension, x_dimension = axes = dimensions if len(dimensions) == 2 else secondary[-2:]
    averaged = " and ".join(dimension.name for dimension in dimensions if dimension not in axes)
    caption = "Half-width and coverage in each cell"
    caption += f", averaged over {averaged}." if averaged else "."
    if any(metric.target for metric in metrics):
        caption += " Red is below the nominal coverage, and blue above it."
    else:
        caption += _WHOLE_ROW_CAPTION
    y, x = (
        round_values(_compute_block_means(axis.coordinates, _MAX_HEATMAP_SIDE_LENGTH))
        for axis in axes
    )
    for metric in metrics:
        values = _compute_marginal_means(metric.values, axes)
        values = _compute_block_means(values, _MAX_HEATMAP_SIDE_LENGTH)
        values = _compute_block_means(values.T, _MAX_HEATMAP_SIDE_LENGTH).T
        heatmap = Heatmap(metric.label, x, y, tuple(map(round_values, values)), metric.target)
        yield Plot(
            metric.title, x_dimension.label, y_dimension.label, caption=caption, heatmap=heatmap
        )


def _build_line_plots(metrics: list[_CellMetric], dimension: _Dimension) -> Iterator[Plot]:
    caption = f"Mean half-width and coverage along {dimension.name}."
    if any(metric.target for metric in metrics):
        caption += " The dashed line is the nominal coverage."
    else:
        caption += _WHOLE_ROW_CAPTION
    x = round_values(_compute_block_means(dimension.coordinates, _MAX_LINE_POINT_COUNT))
    for metric in metrics:
        means = _compute_marginal_means(metric.values, [dimension])
        y = round_values(_compute_block_means(means, _MAX_LINE_POINT_COUNT))
        yield Plot(
            metric.title,
            dimension.label,
            metric.label,
            (Series("", x, y),),
            caption,
            reference_line=metric.target,
            y_axis_includes=metric.y_axis_includes,
        )


def _compute_marginal_means(values: FloatArray, retained: list[_Dimension]) -> FloatArray:
    """Average over all dimensions except `retained`. Masked cells are ignored."""
    axes = tuple(set(range(values.ndim)) - {dimension.index for dimension in retained})
    return np.asarray(np.nansum(values, axes) / np.sum(~np.isnan(values), axes))


def _compute_block_means(values: FloatArray, max_block_count: int) -> FloatArray:
    """Return the means of consecutive blocks along the first axis. NaNs are ignored."""
    starts = np.arange(0, len(values), math.ceil(len(values) / max_block_count))
    valid_mask = ~np.isnan(values)
    sums = np.add.reduceat(np.where(valid_mask, values, 0), starts)
    return sums / np.add.reduceat(1.0 * valid_mask, starts)
