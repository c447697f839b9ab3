"""The tested ranges and bins: their derivation from the tables, and their use on a split."""

from collections.abc import Mapping
from copy import replace
from typing import TYPE_CHECKING

import numpy as np

from pytest_conformal.arrays import FloatArray
from pytest_conformal.conformal.predictor import IntervalPredictor
from pytest_conformal.conformal.tested_range import Range, compute_tail_ratio, compute_tested_range
from pytest_conformal.ragged_arrays import format_size_column
from pytest_conformal.scan.batch import ScoredBatch
from pytest_conformal.scan.points import SampledPoints
from pytest_conformal.scan.sample import Sample
from pytest_conformal.spec.schema import JOINT, Spec

if TYPE_CHECKING:
    from pytest_conformal.scan.results import Calibration, SplitResult

type _Key = tuple[str, str]  # "inputs" or "outputs", and a name
type Extremes = dict[_Key, Range]


class ExtremesAccumulator:
    """The exact minimum and maximum of each column that gets a tested range."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec

    def summarize_batch(self, batch: ScoredBatch) -> Extremes:
        return {
            key: (np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None))
            for key, values in _select_columns(self._spec, batch).items()
        }

    def merge_states(self, left: Extremes, right: Extremes) -> Extremes:
        return {
            key: (np.fmin(lower, right[key][0]), np.fmax(upper, right[key][1]))
            for key, (lower, upper) in left.items()
        }

    def finalize_state(self, state: Extremes) -> Extremes:
        return state


def restrict_to_tested_ranges(calibration: Calibration, spec: Spec) -> IntervalPredictor:
    predictor, table, group_ids = calibration.predictor, calibration.table, calibration.group_ids
    extremes = table.extremes
    if not extremes:
        return predictor
    unit_count = table.row_count if group_ids is None else np.count_nonzero(np.bincount(group_ids))
    tail_ratio = compute_tail_ratio(len(extremes), float(unit_count / table.duplication_factor))
    domain, outputs = dict(predictor.region.domain), dict(predictor.outputs)
    for (section, name), values in _select_columns(spec, table.sample).items():
        observed = extremes[section, name]
        arguments = observed, values, table.sample.group_ids, tail_ratio
        if section == "outputs":
            limits = compute_tested_range(*arguments, outputs[name].method.transform)
            outputs[name] = replace(outputs[name], tested_range=limits)
        elif not np.isnan(observed[0]):  # else the input is missing in every row
            domain[name] = compute_tested_range(*arguments)
    return replace(predictor, region=replace(predictor.region, domain=domain), outputs=outputs)


def restrict_to_tested_bins(
    predictor: IntervalPredictor, spec: Spec, splits: Mapping[str, SplitResult]
) -> IntervalPredictor:
    """Exclude each bin that has no row in any split with a claim on its output."""
    outputs = dict(predictor.outputs)
    for output, interval in predictor.outputs.items():
        row_counts = [
            split.get_target_counts(output).bin_row_counts
            for name, split in splits.items()
            if any(
                spec.get_required_coverage(name, target) is not None
                for target in ([output, JOINT] if spec.joint else [output])
            )
        ]
        if row_counts:
            untested_bins = tuple(np.flatnonzero(np.sum(row_counts, axis=0) == 0).tolist())
            outputs[output] = replace(interval, untested_bins=untested_bins)
    return replace(predictor, outputs=outputs)


def _select_columns(spec: Spec, rows: ScoredBatch | Sample) -> dict[_Key, FloatArray]:
    """Return the numeric inputs unless `domain` is stated, and the transformed predictions."""
    if not spec.has_tested_ranges:
        return {}
    columns = {
        ("inputs", name): rows.inputs[name]
        for name, settings in spec.inputs.items()
        if not (settings.is_category or spec.domain)
    }
    sizes = map(format_size_column, spec.variable_size_columns)
    columns |= {("inputs", name): rows.inputs[name] for name in sizes}
    for name, values in rows.outputs.items():
        if isinstance(values, SampledPoints):
            columns["outputs", name] = values.prediction_extremes
            continue
        center, quantiles = values.prediction.point_prediction, values.prediction.quantiles
        # Serving may receive only the quantiles.
        columns["outputs", name] = (quantiles[0] + quantiles[1]) / 2 if quantiles else center
    return columns
