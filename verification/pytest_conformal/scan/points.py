"""Score an output with `variable_size` point by point, and reduce each row to one score.

The rest of the pipeline then treats it as a scalar output, so the sample is the unit of evidence.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial

import numpy as np

from pytest_conformal.arrays import FloatArray, InputArrays, IntArray, squeeze_shape, take_rows
from pytest_conformal.conformal.point_inputs import build_point_inputs, uses_point_input
from pytest_conformal.conformal.scores import INFINITE_SCORE, Component, PredictionComponents
from pytest_conformal.errors import InputError
from pytest_conformal.ragged_arrays import RaggedArray
from pytest_conformal.scan.batch import (
    LabelledPredictions,
    ScoredBatch,
    prepare_scoring,
    validate_values,
)
from pytest_conformal.scan.hashing import compute_row_hashes
from pytest_conformal.scan.rows import Rows
from pytest_conformal.spec.sections import Output
from pytest_conformal.surrogate import Surrogate

_SIZE_HINT = "Each prediction needs one label. Trailing NaN is padding, and does not count."


@dataclass(frozen=True)
class ScoredPoints:
    """The points of a batch that count. Each is one row of `values`, `components` and `scores`."""

    sizes: IntArray  # (rows,); none is 0
    value_indices: IntArray | None  # in the flattened labels; None if every value counts
    values: LabelledPredictions
    components: PredictionComponents
    scores: FloatArray  # (points, 1, tails)

    def group_by_row(self, point_values: np.ndarray) -> RaggedArray:
        return RaggedArray(point_values.reshape(-1), self.sizes)

    def select_rows(self, rows: IntArray) -> ScoredPoints:
        indices = self.group_by_row(self.scores).get_point_indices(rows)
        arrays = take_rows((self.values, self.components, self.scores), indices)
        value_indices = indices if self.value_indices is None else self.value_indices[indices]
        return ScoredPoints(self.sizes[rows], value_indices, *arrays)


@dataclass(frozen=True)
class SampledPoints(LabelledPredictions):
    """One pseudorandom point of each row, with statistics of all its points."""

    row_scores: FloatArray  # (rows, 1); under `cover: cells`, that of the sampled point
    mean_scores: FloatArray  # (rows,)
    mean_predictions: FloatArray  # (rows,), in transformed units
    prediction_extremes: FloatArray  # (rows, 2), in transformed units

    def compute_score_matrix(self) -> FloatArray:
        return self.row_scores

    def compute_cell_scores(self) -> FloatArray:
        return self.mean_scores[:, None]


def count_required_points(settings: Output, sizes: IntArray) -> IntArray:
    """Return how many of each row's points `cover: whole` or a fraction requires."""
    if not isinstance(settings.cover, float):
        return sizes
    fraction = Fraction(str(settings.cover))
    distinct_sizes, indices = np.unique(sizes, return_inverse=True)
    return np.array([math.ceil(fraction * size) for size in distinct_sizes.tolist()])[indices]


def prepare_point_scoring(
    surrogate: Surrogate, rows: Rows, bin_indices: IntArray | None = None
) -> Callable[[], ScoredBatch]:
    """Like `prepare_scoring`, but the task also scores the outputs with `variable_size`."""
    task = prepare_scoring(surrogate, rows, bin_indices)
    return partial(_add_points, surrogate, task) if surrogate.spec.variable_size_outputs else task


def _add_points(surrogate: Surrogate, task: Callable[[], ScoredBatch]) -> ScoredBatch:
    batch, spec = task(), surrogate.spec
    rows = batch.rows
    for name in spec.variable_size_outputs:
        components = batch.components[name]
        _validate_point_sizes(surrogate, rows, name, components)
        batch.components[name] = {key: v.compute_extremes() for key, v in components.items()}
        validate_values(surrogate, rows, name, batch.components[name], np.zeros(len(rows)))
        batch.points[name] = points = _score_points(surrogate, rows, batch.inputs, name, components)
        batch.outputs[name] = sampled = _sample_points(points, rows, name, spec.outputs[name])
        batch.scores[name], batch.valid_mask[name] = sampled.row_scores[..., None], None
    return replace(batch, inputs=dict(batch.inputs) | rows.get_sizes(spec.variable_size_outputs))


def _validate_point_sizes(
    surrogate: Surrogate, rows: Rows, output: str, components: Mapping[Component, RaggedArray]
) -> None:
    labels, mapping = rows.ragged[output], surrogate.mappings[output]
    hint = "Fill it in, or set `drop_missing: true` to drop and count such rows."
    rows.raise_if_any(labels.sizes == 0, f"{output} is empty", hint, code="table-missing-value")
    for component, values in components.items():
        name = mapping.describe_component(component)
        _require_equal_sizes(rows, output, name, values, _SIZE_HINT)
        if squeeze_shape(values.point_shape) != squeeze_shape(labels.point_shape):
            raise InputError(
                f"{rows.locate_row(0)}: {name} has points of shape {values.point_shape}, but "
                f"{output} has points of shape {labels.point_shape}. Give them the same shape.",
                code="variable-size-shape-mismatch",
            )


def _score_points(
    surrogate: Surrogate,
    rows: Rows,
    inputs: InputArrays,
    output: str,
    components: Mapping[Component, RaggedArray],
) -> ScoredPoints:
    method, labels = surrogate.methods[output], rows.ragged[output].flatten_points()
    columns = {key: values.values.reshape(-1, 1) for key, values in components.items()}
    point_inputs = {}
    if scale_model := method.score.scale_model:
        names = [n for n in surrogate.spec.variable_size_inputs if uses_point_input(scale_model, n)]
        for name in names:
            hint = f"`score: learned` reads {name} at each point of {output}."
            _require_equal_sizes(rows, output, name, rows.ragged[name], hint)
        indices = np.arange(len(labels.values))
        point_inputs = gather_point_inputs(surrogate, rows, inputs, output, names, indices)
    with np.errstate(all="ignore"):
        prediction = method.build_prediction(columns, None, point_inputs)
        values = LabelledPredictions(
            method.to_transformed(labels.values[:, None]), prediction, method.score
        )
    points = ScoredPoints(labels.sizes, None, values, columns, values.compute_scores())
    return points if method.transform == "log" else _exclude_zero_points(points)


def gather_point_inputs(
    surrogate: Surrogate,
    rows: Rows,
    inputs: InputArrays,
    output: str,
    point_input_names: list[str],
    value_indices: IntArray,
) -> dict[str, np.ndarray]:
    """Return the scale model's inputs at `value_indices` of the flattened labels."""
    labels = rows.ragged[output]
    return build_point_inputs(
        {name: inputs[name] for name in surrogate.spec.inputs},
        {name: rows.ragged[name].values for name in point_input_names},
        labels.sizes.astype(float),
        np.searchsorted(labels.flatten_points().starts, value_indices, side="right") - 1,
        value_indices,
        math.prod(labels.point_shape),
    )


def _sample_points(
    points: ScoredPoints, rows: Rows, output: str, settings: Output
) -> SampledPoints:
    """The labels' hash selects the point, so that neither the batch nor the row order matters."""
    scores = points.group_by_row(points.scores)
    offsets = (compute_row_hashes(rows, [output]) >> np.uint64(32)).astype(np.int64) % points.sizes
    indices = scores.starts + offsets
    if settings.is_pointwise:
        row_scores = scores.values[indices]
    elif settings.cover == "whole":
        row_scores = scores.reduce_rows(np.maximum)
    else:
        ranks = (count_required_points(settings, points.sizes) - 1).tolist()
        pairs = zip(scores.to_rows(), ranks, strict=True)
        row_scores = np.array([np.partition(row, rank)[rank] for row, rank in pairs])
    predictions = points.group_by_row(points.values.prediction.point_prediction)
    with np.errstate(over="ignore"):
        mean_scores = np.minimum(scores.compute_means(), INFINITE_SCORE)
    return SampledPoints(
        **vars(take_rows(points.values, indices)),
        row_scores=row_scores[:, None],
        mean_scores=mean_scores,
        mean_predictions=predictions.compute_means(),
        prediction_extremes=predictions.compute_extremes(),
    )


def _exclude_zero_points(points: ScoredPoints) -> ScoredPoints:
    """Exclude the points whose label and prediction are 0, unless the row has no other point."""
    valid_mask = points.values.labels[:, 0] != 0
    if not valid_mask.all():
        valid_mask |= points.values.prediction.point_prediction[:, 0] != 0
    if valid_mask.all():
        return points
    valid_counts = points.group_by_row(valid_mask).reduce_rows(np.add)
    indices = np.flatnonzero(valid_mask | np.repeat(valid_counts == 0, points.sizes))
    arrays = take_rows((points.values, points.components, points.scores), indices)
    return ScoredPoints(np.where(valid_counts, valid_counts, points.sizes), indices, *arrays)


def _require_equal_sizes(
    rows: Rows, output: str, name: str, values: RaggedArray, hint: str
) -> None:
    label_sizes = rows.ragged[output].sizes
    mismatch_mask = values.sizes != label_sizes
    row = mismatch_mask.argmax()
    problem = f"{output} has {label_sizes[row]:,} points, but {name} has {values.sizes[row]:,}"
    rows.raise_if_any(mismatch_mask, problem, hint, code="variable-size-mismatch")
