"""Selects real rows, with the intervals that are served for them, as the report's examples."""

import numpy as np

from pytest_conformal.arrays import take_rows, transform_rows
from pytest_conformal.records.plots import ExampleRow
from pytest_conformal.scan.results import ScanResults, SplitResult

_QUANTILE_LEVELS = (0.1, 0.5, 0.9)  # of the prediction


def select_example_rows(results: ScanResults) -> dict[str, tuple[ExampleRow, ...]]:
    """Return rows by output, in order of increasing prediction."""
    if not results.splits:
        return {}
    with np.errstate(all="ignore"):
        return {
            output: _select_output_rows(results, _select_split(results, output), output)
            for output in results.spec.outputs
        }


def _select_split(results: ScanResults, output: str) -> SplitResult:
    """Prefer the first split with a claim, since another may have rows that are not served."""
    spec = results.spec
    target = spec.targets[0] if spec.joint else output
    return min(
        results.splits.values(),
        key=lambda split: spec.get_required_coverage(split.name, target) is None,
    )


def _select_output_rows(
    results: ScanResults, split: SplitResult, output: str
) -> tuple[ExampleRow, ...]:
    """An array is represented by the cell where the prediction's magnitude is largest."""
    interval, sample = results.calibration.get_interval(output), split.table.sample
    method, values = interval.method, sample.outputs[output]
    predictions = values.prediction.point_prediction
    cell_indices = transform_rows(
        lambda rows: np.fmax(np.abs(method.to_physical(rows)), 0).argmax(axis=1), predictions
    )
    ranks = sorted({int(level * len(predictions)) for level in _QUANTILE_LEVELS})
    order = np.argpartition(predictions[np.arange(len(predictions)), cell_indices], ranks)
    rows = []
    for index in order[ranks].tolist():
        row, cell_index = take_rows(values, slice(index, index + 1)), int(cell_indices[index])
        physical = map(method.to_physical, (row.prediction.point_prediction, row.labels))
        prediction, label, lower, upper = (
            float(array[0, cell_index])
            for array in (*physical, *interval.compute_bounds(row.prediction))
        )
        inputs = {
            name: str(column[index]) if column.dtype == object else f"{column[index]:.4g}"
            for name, column in sample.inputs.items()
            if column.ndim == 1
        }
        cell = method.grid.describe_cell(cell_index) if method.grid.shape else ""
        rows.append(ExampleRow(split.name, inputs, cell, prediction, lower, upper, label))
    return tuple(rows)
