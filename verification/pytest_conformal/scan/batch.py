"""From a labelled table's rows to a `ScoredBatch`: apply the guard, predict, validate and score."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from pytest_conformal.arrays import BoolArray, FloatArray, InputArrays, IntArray
from pytest_conformal.conformal.grid import Grid
from pytest_conformal.conformal.method import NOT_POSITIVE_MESSAGE, IntervalMethod
from pytest_conformal.conformal.region import intersect_masks, parse_guard_values
from pytest_conformal.conformal.scores import ConformityScore, Prediction, PredictionComponents
from pytest_conformal.ragged_arrays import VARIABLE_SIZE_HINT
from pytest_conformal.scan.reader import TableReader
from pytest_conformal.scan.rows import RowIds, Rows, format_categories, map_categories
from pytest_conformal.surrogate import Surrogate

if TYPE_CHECKING:
    from pytest_conformal.scan.points import ScoredPoints

_MISSING_HINT = "Fill it in, or set `drop_missing: true` to drop and count such rows."
_ALLOW_HINT = "If the model accepts missing values, give the input `missing: allow`."
_MASK_HINT = "A mask must be the same in every row and table."
_DERIVED_HINT = "Fix the `derived` function, or exclude such rows with a `guard`."
_MODEL_HINT = "Fix the model or its stored predictions, or exclude such rows with a `guard`."


@dataclass(frozen=True)
class LabelledPredictions:
    """One output on some rows, with shape (rows, cells), in transformed units."""

    labels: FloatArray
    prediction: Prediction
    score: ConformityScore

    def compute_scores(self) -> FloatArray:
        """Not cached, since for a sample of fields that would take 50% more memory."""
        with np.errstate(all="ignore"):
            return self.score.compute_scores(self.prediction, self.labels)

    def compute_score_matrix(self) -> FloatArray:
        return flatten_tails(self.compute_scores())

    def compute_cell_scores(self) -> FloatArray:
        return compute_max_over_tails(self.compute_scores())


@dataclass(frozen=True)
class ScoredBatch:
    """Rows that the guard and the domain accept."""

    rows: Rows
    row_ids: RowIds
    inputs: InputArrays
    components: dict[str, PredictionComponents]
    outputs: dict[str, LabelledPredictions]
    scores: dict[str, FloatArray]  # (rows, cells, tails)
    valid_mask: dict[str, BoolArray | None]  # (rows, cells): those that count; None if all do
    points: dict[str, ScoredPoints] = field(default_factory=dict)  # under `variable_size`


def flatten_tails(scores: FloatArray) -> FloatArray:
    """Reshape (rows, cells, tails) to a matrix with one column for each threshold."""
    return scores.reshape(len(scores), scores.shape[1] * scores.shape[2])


def compute_max_over_tails(scores: FloatArray) -> FloatArray:
    """Reduce (rows, cells, tails) to (rows, cells). A mean of two signed tails would be 0."""
    return scores[..., 0] if scores.shape[2] == 1 else np.maximum(scores[..., 0], scores[..., 1])


def compute_valid_mask(method: IntervalMethod, values: LabelledPredictions) -> BoolArray | None:
    """Exclude an array's cells whose label and prediction are both 0, as padding is."""
    if not method.grid.shape or method.transform == "log":  # the other transforms map 0 to 0
        return None
    valid_mask = values.labels != 0
    if not valid_mask.all():
        valid_mask |= values.prediction.point_prediction != 0
    return None if valid_mask.all() else valid_mask


def iter_accepted_rows(
    reader: TableReader, surrogate: Surrogate, on_excluded: Callable[[Rows], None] | None = None
) -> Iterator[Rows]:
    """Yield non-empty batches of the rows that the guard and the domain accept: at least one."""
    has_accepted_rows = False
    for rows in reader.iter_rows():
        accepted_mask = compute_accepted_mask(surrogate, rows)
        if on_excluded and not accepted_mask.all():
            on_excluded(rows.filter(~accepted_mask))
        if accepted_mask.any():
            has_accepted_rows = True
            yield rows.filter(accepted_mask)
    if not has_accepted_rows:
        table = reader.summary
        problem = (
            f"accepts none of the {table.row_count:,} rows of {table.name}, so nothing can be "
            "tested. Check its limits and their units."
        )
        key = "guard" if surrogate.spec.guard else "domain"
        raise surrogate.source.make_error(problem, key, code="table-all-rows-excluded")


def compute_accepted_mask(surrogate: Surrogate, rows: Rows) -> BoolArray:
    """A missing input that no guard excludes is an error here, whereas serving returns NaN."""
    region, guard = surrogate.region, surrogate.spec.guard
    columns = rows.numbers | dict(rows.get_inputs(surrogate.spec))
    if guard and guard.column:
        columns[guard.column] = _parse_guard_column(rows, guard.column)
    guard_mask = region.compute_guard_mask(columns)
    for name in region.inputs:
        value_mask = region.compute_value_mask(name, columns[name])
        if value_mask is not None and not value_mask.all():
            rows.raise_if_any(
                ~value_mask if guard_mask is None else ~value_mask & guard_mask,
                f"{name} is missing or not finite",
                _format_missing_input_hint(region.inputs[name].grid),
                code="table-missing-value",
            )
    accepted_mask = intersect_masks([guard_mask, region.compute_domain_mask(columns)])
    return np.ones(len(rows), dtype=bool) if accepted_mask is None else accepted_mask


def _format_missing_input_hint(grid: Grid) -> str:
    if grid.is_variable:
        return _MISSING_HINT
    return f"{_MISSING_HINT} {_ALLOW_HINT} {VARIABLE_SIZE_HINT if grid.shape else ''}".rstrip()


def predict_rows(
    surrogate: Surrogate, rows: Rows, inputs: InputArrays
) -> dict[str, PredictionComponents]:
    if surrogate.spec.has_stored_predictions:
        return surrogate.add_derived(
            surrogate.get_components(rows.restore_ragged(rows.numbers)), inputs
        )
    return surrogate.predict(rows.restore_ragged(inputs))


def add_derived_labels(surrogate: Surrogate, rows: Rows, inputs: InputArrays) -> Rows:
    if not surrogate.spec.derived_outputs:
        return rows
    return replace(rows, numbers=rows.numbers | surrogate.derive_values(rows.numbers, inputs))


def prepare_scoring(
    surrogate: Surrogate, rows: Rows, bin_indices: IntArray | None = None
) -> Callable[[], ScoredBatch]:
    """Call the model on this thread. The returned task runs no user code."""
    inputs = rows.get_inputs(surrogate.spec)
    rows = add_derived_labels(surrogate, rows, inputs)
    components = predict_rows(surrogate, rows, inputs)
    inputs = dict(inputs) | rows.get_sizes(surrogate.spec.variable_size_inputs)
    return partial(_score_rows, surrogate, rows, inputs, components, bin_indices)


def _score_rows(
    surrogate: Surrogate,
    rows: Rows,
    inputs: InputArrays,
    components: dict[str, PredictionComponents],
    bin_indices: IntArray | None,
) -> ScoredBatch:
    outputs, scores, masks = {}, {}, {}
    for name, method in surrogate.methods.items():
        if method.grid.is_variable:  # see `prepare_point_scoring`
            continue
        with np.errstate(all="ignore"):
            labels = method.to_transformed(surrogate.mappings[name].get_labels(rows.numbers))
            prediction = method.build_prediction(components[name], bin_indices, inputs)
        outputs[name] = LabelledPredictions(labels, prediction, method.score)
        scores[name] = outputs[name].compute_scores()
        masks[name] = compute_valid_mask(method, outputs[name])
        # An unscaled residual is finite only if the label and the prediction are both valid.
        is_self_checking = method.score.has_constant_width and method.grid.unmasked_indices is None
        is_self_checking &= not method.score.is_one_sided  # its maximum would hide -inf
        if not is_self_checking or not np.isfinite(scores[name].max()):
            validate_values(surrogate, rows, name, components[name], scores[name])
    return ScoredBatch(rows, rows.compute_row_ids(), inputs, components, outputs, scores, masks)


def validate_values(
    surrogate: Surrogate,
    rows: Rows,
    output: str,
    components: PredictionComponents,
    scores: FloatArray,
) -> None:
    method, mapping = surrogate.methods[output], surrogate.mappings[output]
    labels, grid = mapping.get_labels(rows.numbers), method.grid
    if output in surrogate.spec.derived_outputs:  # its arguments precede it, so they are valid
        code, predictions = "derived-non-finite-result", components["prediction"]
        rows.require_finite(labels, mapping.describe_label(), _DERIVED_HINT, code)
        rows.require_finite(
            predictions, mapping.describe_component("prediction"), _DERIVED_HINT, code
        )
    if method.transform == "log":
        problem, hint = f"{output} {NOT_POSITIVE_MESSAGE}", "Change `transform`, or fix the label."
        rows.raise_if_any(labels <= 0, problem, hint, code="table-label-not-positive")
    for component, invalid_mask, reason in method.find_invalid_cells(components):
        problem = f"{mapping.describe_component(component)} {reason}"
        rows.raise_if_any(invalid_mask, problem, _MODEL_HINT, code="model-invalid-prediction")
    if grid.shape and not (finite_mask := np.isfinite(labels)).all():
        cell = grid.describe_cell(int(finite_mask.argmin()) % grid.cell_count)
        hint = f"The first missing value is at {cell}. {_MASK_HINT} {_MISSING_HINT}"
        rows.require_finite(labels, output, f"{hint} {VARIABLE_SIZE_HINT}")
    rows.require_finite(labels, output, _MISSING_HINT)
    if grid.unmasked_indices is not None:
        finite_counts = np.isfinite(rows.numbers[output]).reshape(len(rows), -1).sum(axis=1)
        problem = f"{output} has values in cells that are masked in the calibration table"
        extra_mask = finite_counts > grid.cell_count
        rows.raise_if_any(extra_mask, problem, _MASK_HINT, code="table-mask-mismatch")
    code = "model-non-finite-prediction"
    for component, values in components.items():
        rows.require_finite(values, mapping.describe_component(component), _MODEL_HINT, code)
    rows.require_finite(scores, f"the score of {output}", _MODEL_HINT, code)


def _parse_guard_column(rows: Rows, name: str) -> FloatArray:
    column = rows.categoricals[name]
    values = map_categories(column, parse_guard_values(column.names).tolist())
    if (invalid_mask := np.isnan(values)).any():
        problem = f"{name} holds {format_categories(column, invalid_mask)}"
        hint = "A guard column must hold true/false or 1/0."
        rows.raise_if_any(invalid_mask, problem, hint, code="guard-invalid-column")
    return values
