"""Computes the data of the report's plots, for the outputs with the lowest coverage."""

import numpy as np

from pytest_conformal.plots.arrays import build_array_plots
from pytest_conformal.plots.calibration_curve import build_calibration_plot
from pytest_conformal.plots.scalars import (
    build_coverage_plot,
    build_parity_plot,
    build_residual_plot,
)
from pytest_conformal.records.plots import Plot
from pytest_conformal.scan.results import ScanResults, SplitResult

_MAX_SCALAR_OUTPUT_COUNT, _MAX_ARRAY_OUTPUT_COUNT, _MAX_CURVE_COUNT = 3, 2, 3


def build_plots(results: ScanResults) -> tuple[Plot, ...]:
    if not results.splits:
        return ()
    worst_splits = {output: _find_worst_split(results, output) for output in results.spec.outputs}
    outputs = sorted(
        worst_splits, key=lambda output: _get_sort_key(results, worst_splits[output], output)
    )
    array_outputs = [output for output in outputs if results.get_grid(output).cell_count > 1]
    scalar_outputs = [output for output in outputs if output not in array_outputs]
    plots: list[Plot] = []
    with np.errstate(all="ignore"):
        for output in array_outputs[:_MAX_ARRAY_OUTPUT_COUNT]:
            plots += build_array_plots(results, worst_splits[output], output)
        for output in scalar_outputs[:_MAX_SCALAR_OUTPUT_COUNT]:
            plots.append(build_parity_plot(results, worst_splits[output], output))
        plots += _build_calibration_plots(results, outputs)
        for output in scalar_outputs[:_MAX_SCALAR_OUTPUT_COUNT]:
            plots.append(build_residual_plot(results, _find_lowest_split(results, output), output))
        for output in scalar_outputs[:_MAX_SCALAR_OUTPUT_COUNT]:
            plots.append(build_coverage_plot(results, output))
    return tuple(plots)


def _build_calibration_plots(results: ScanResults, outputs: list[str]) -> list[Plot]:
    spec = results.spec
    # The calibration table's own curve is always the diagonal, and points are not in the sample.
    if not spec.has_held_out_data or spec.variable_size_outputs:
        return []
    targets = spec.targets if spec.joint else outputs
    if spec.is_uncalibrated:  # a model's own quantiles state one level only
        sampled = results.calibration.table.sample.outputs
        targets = [name for name in targets if not sampled[name].prediction.quantiles]
    return [
        build_calibration_plot(results, _find_worst_split(results, target), target)
        for target in targets[:_MAX_CURVE_COUNT]
    ]


def _find_worst_split(results: ScanResults, output: str) -> SplitResult:
    return min(results.splits.values(), key=lambda split: _get_sort_key(results, split, output))


def _find_lowest_split(results: ScanResults, output: str) -> SplitResult:
    """Unlike `_find_worst_split`, it gives no priority to a split with a claim."""
    splits = results.splits.values()
    return min(splits, key=lambda split: split.get_coverage_counts(output).coverage)


def _get_sort_key(results: ScanResults, split: SplitResult, output: str) -> tuple[bool, float]:
    """Sort claimed coverages before those that are only measured, then by increasing coverage."""
    target = results.spec.targets[0] if results.spec.joint else output
    is_unclaimed = results.spec.get_required_coverage(split.name, target) is None
    return is_unclaimed, split.get_coverage_counts(output).coverage
