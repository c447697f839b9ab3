"""Rebuilds the gate's `IntervalPredictor` from a record's data."""

from collections.abc import Callable
from copy import replace

import numpy as np
from msgspec import UNSET

from pytest_conformal.arrays import BoolArray, InputArrays
from pytest_conformal.conformal.error_sample import ErrorSample
from pytest_conformal.conformal.method import IntervalMethod
from pytest_conformal.conformal.predictor import IntervalPredictor, OutputInterval, Thresholds
from pytest_conformal.conformal.region import Guard, InputKind, ValidRegion
from pytest_conformal.conformal.scores import get_score
from pytest_conformal.records.schema import OutputEntry, RecordData

type GuardFunction = Callable[[InputArrays], BoolArray]


def build_predictor(data: RecordData, guard_function: GuardFunction | None) -> IntervalPredictor:
    input_kinds = {name: data.input_kinds.get(name, InputKind()) for name in data.inputs}
    guard = Guard(data.guard.box, data.guard.column, guard_function) if data.guard else None
    residuals = {
        name: np.asarray(values, float).reshape(len(values), -1)
        for name, values in (data.residuals or {}).items()
    }
    return IntervalPredictor(
        ValidRegion(input_kinds, data.domain or data.tested_ranges or {}, guard),
        data.calibration.binning if data.calibration else None,
        {name: _build_output_interval(data, output) for name, output in data.outputs.items()},
        ErrorSample(
            residuals, data.residual_bins, data.residual_group_ids, data.residual_layout or None
        ),
    )


def split_extra_levels(data: RecordData) -> dict[float, RecordData]:
    """Return, for each extra confidence level, data whose intervals are those of that level."""
    outputs_by_level: dict[float, dict[str, OutputEntry]] = {}
    for name, output in data.outputs.items():
        for level in output.extra_levels or ():
            outputs_by_level.setdefault(level.confidence, {})[name] = replace(
                output,
                is_claimed=level.coverage_lower_bound is not None,
                coverage_lower_bound=level.coverage_lower_bound,
                half_width=level.half_width,
                cell_thresholds=level.thresholds,
                extra_levels=UNSET,
            )
    levels = {}
    for confidence, outputs in outputs_by_level.items():
        bounds = [output.coverage_lower_bound for output in outputs.values()]
        lower_bound = min((bound for bound in bounds if bound is not None), default=None)
        levels[confidence] = replace(
            data, confidence=confidence, coverage_lower_bound=lower_bound, outputs=outputs
        )
    return levels


def _build_output_interval(data: RecordData, output: OutputEntry) -> OutputInterval:
    method = IntervalMethod(
        transform=output.transform,
        score=get_score(output.score, output.scale_model, output.tails),
        returns="physical" if output.derived else data.model.returns,
        grid=output.grid,
        prediction_binning=output.prediction_binning,
    )
    matrix = output.cell_thresholds
    if matrix is None:
        by_bin = [entry.threshold for entry in output.bins] if output.bins else [output.threshold]
        matrix = np.array(by_bin, float)[:, None]
    return OutputInterval(
        method,
        Thresholds.from_matrix(matrix, method.score.tail_count),
        output.half_width,
        output.bounds,
        output.tested_range or None,
        tuple(index for index, entry in enumerate(output.bins or ()) if entry.is_served is False),
    )
