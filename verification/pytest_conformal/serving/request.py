"""The arguments of one `Record` call: validated, broadcast and reshaped to (rows, cells)."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import replace
from typing import Any

import numpy as np

from pytest_conformal.conformal.backend import (
    Array,
    convert_like,
    get_namespace,
    is_non_numpy_array,
    reduce_all_cells,
)
from pytest_conformal.conformal.binning import UNKNOWN_BIN
from pytest_conformal.conformal.limits import is_within
from pytest_conformal.conformal.predictor import IntervalPredictor, apply_nan_mask
from pytest_conformal.conformal.region import InputKind, intersect_masks
from pytest_conformal.conformal.scores import Prediction, PredictionComponents
from pytest_conformal.errors import InputError, format_list, suggest_name
from pytest_conformal.models.outputs import format_component_name
from pytest_conformal.serving.conversion import (
    split_columns,
    to_categories,
    to_floats,
    to_guard_values,
    to_numbers,
    to_text_categories,
    validate_coordinates,
)

type Shape = tuple[int, ...]


class Request:
    """An invalid NumPy value raises an InputError. Other arrays may be traced, so they give NaN.

    Results use the library of the first non-NumPy array among the arguments, including `like`.
    """

    def __init__(
        self,
        predictor: IntervalPredictor,
        raw_components: Mapping[str, PredictionComponents],
        inputs: Any,
        accepted: Array | None,
        like: Array = None,
        allows_partial_inputs: bool = False,
    ) -> None:
        self._predictor = predictor
        components = {
            output: self._convert_components(output, raw) for output, raw in raw_components.items()
        }
        columns = self._convert_columns(inputs, allows_partial_inputs)
        accepted_mask = None if accepted is None else to_guard_values(accepted) == 1
        guard = predictor.region.guard
        if guard and guard.function and any(map(is_non_numpy_array, columns.values())):
            if accepted_mask is None:
                raise InputError(
                    "the record's `guard.python` requires NumPy arrays, but inputs= holds arrays "
                    "of another library. Pass the guard's result as accepted=.",
                    code="serving-missing-guard",
                )
            predictor = replace(predictor, region=replace(predictor.region, guard=None))
        required_names = predictor.get_required_columns(components)
        self._require_columns(columns, required_names, has_accepted_mask=accepted_mask is not None)

        self.batch_shape = self._infer_batch_shape(components, columns, accepted_mask)
        self.row_count = math.prod(self.batch_shape)
        columns = {
            name: self._flatten_batch(values, self._get_input_shape(name))
            for name, values in columns.items()
        }
        flat_mask = None if accepted_mask is None else self._flatten_batch(accepted_mask, ())
        self._context = predictor.build_context(columns, flat_mask)

        arrays = [array for by_component in components.values() for array in by_component.values()]
        arrays += [*columns.values(), accepted_mask, like]
        self._like = like = next(filter(is_non_numpy_array, arrays), None)
        self._components = {
            output: self._reshape_to_cells(output, by_component, like)
            for output, by_component in components.items()
        }

    def build_predictions(self) -> dict[str, Prediction]:
        self._validate_categories()
        return {output: self._build_prediction(output) for output in self._components}

    def compute_supported_mask(self) -> Array:
        """Mask the rows that get an interval: for the given outputs, or else for every output."""
        context, all_mask = self._context, np.ones(self.row_count, dtype=bool)
        like = all_mask if self._like is None else self._like
        masks = [convert_like(all_mask, like), context.compute_row_mask()]
        for output, components in self._components.items():
            cell_masks = [is_within(values, (None, None)) for values in components.values()]
            cell_masks.append(self._compute_valid_mask(output))
            masks.append(reduce_all_cells(intersect_masks(cell_masks)))
        if not self._components:
            bin_indices = context.compute_lookup_indices(like)
            intervals = self._predictor.outputs.values()
            masks += [interval.compute_tested_bin_mask(None, bin_indices) for interval in intervals]
        return get_namespace(like).reshape(intersect_masks(masks), self.batch_shape)

    def build_response(self, output: str, cell_values: Array) -> Array:
        """Reshape (..., rows, cells) to the caller's shape, with NaN where nothing is served."""
        xp, grid = get_namespace(cell_values), self._predictor.outputs[output].method.grid
        cell_values = apply_nan_mask(cell_values, self._compute_valid_mask(output))
        values = grid.from_cells(xp.reshape(cell_values, (-1, grid.cell_count)))
        return xp.reshape(values, (*cell_values.shape[:-2], *self.batch_shape, *grid.shape))

    def _compute_valid_mask(self, output: str) -> Array | None:
        components = self._components[output]
        with np.errstate(all="ignore"):
            return self._predictor.compute_valid_mask(output, components, self._context)

    def _convert_components(self, output: str, raw: PredictionComponents) -> PredictionComponents:
        method = self._predictor.outputs[output].method
        required = method.score.required_components
        if missing := [component for component in required if raw.get(component) is None]:
            keywords = " and ".join(
                "predictions" if component == "prediction" else f"{component}="
                for component in missing
            )
            keys = " and ".join(repr(format_component_name(output, name)) for name in missing)
            raise InputError(
                f"{output} has a {method.score.name} score, which requires {keywords} in "
                f"`interval`, or {keys} in a mapping of predictions.",
                code="serving-missing-component",
            )
        used = [component for component in raw if component in ("prediction", *required)]
        for component in used:
            validate_coordinates(raw[component], method.grid, output)
        return {
            component: to_floats(raw[component]) for component in used if raw[component] is not None
        }

    def _convert_columns(self, inputs: Any, allows_partial_inputs: bool) -> dict[str, Array]:
        """Convert the columns of `inputs` that the guard, domain, bins or scale model read."""
        region, binning = self._predictor.region, self._predictor.binning
        guard, raw_columns = region.guard, split_columns(inputs, region.inputs)
        converters = {name: _select_converter(kind) for name, kind in region.inputs.items()}
        converters |= dict.fromkeys(guard.box or () if guard else (), to_numbers)
        if binning:
            converters.setdefault(binning.column, to_numbers if binning.edges else to_categories)
        if guard and guard.column:
            converters[guard.column] = to_guard_values
        unknown_names = [str(name) for name in raw_columns if name not in converters]
        missing_names = [name for name in region.domain if name not in raw_columns]
        # Records of formats 1 and 2 allow an omitted input, but not a misspelled one.
        if missing_names and inputs is not None and (unknown_names or not allows_partial_inputs):
            suggestion = suggest_name(missing_names[0], unknown_names) if unknown_names else ""
            raise InputError(
                f"inputs has no {format_list(map(repr, missing_names))}, which the record's domain "
                f"or tested range limits. Add it, or pass extrapolate=True. {suggestion}".strip(),
                code="serving-missing-input",
            )
        for name in region.inputs.keys() & raw_columns.keys():
            validate_coordinates(raw_columns[name], region.inputs[name].grid, name)
        return {
            name: convert(raw_columns[name])
            for name, convert in converters.items()
            if name in raw_columns
        }

    def _require_columns(
        self, columns: Mapping[str, Array], required_names: list[str], *, has_accepted_mask: bool
    ) -> None:
        region, alternative = self._predictor.region, ""
        if (guard := region.guard) and not has_accepted_mask:
            if not (guard.box or guard.function or guard.column in columns):
                hint = "" if guard.column else ", or load it with guard='guard.py:accepts'"
                raise InputError(
                    f"this record has a guard: pass accepted={hint}.", code="serving-missing-guard"
                )
            guard_names = guard.box or (region.inputs if guard.function else ())
            required_names = [*required_names, *guard_names]
            alternative = " (or, for the guard, accepted=)"
        for name in required_names:
            if name not in columns:
                # Once `inputs` is passed, it must also have every input of the domain.
                all_names = dict.fromkeys([name, *required_names, *region.domain])
                entries = format_list((f"{key!r}: ..." for key in all_names), 20)
                raise InputError(
                    f"this record requires {name}: pass inputs={{{entries}}}{alternative}.",
                    code="serving-missing-input",
                )

    def _infer_batch_shape(
        self,
        components: Mapping[str, PredictionComponents],
        columns: Mapping[str, Array],
        accepted_mask: Array | None,
    ) -> Shape:
        shapes = {}
        for output, by_component in components.items():
            row_shape = self._predictor.outputs[output].method.grid.shape
            for component, values in by_component.items():
                shapes[f"the {component} of {output}"] = _get_batch_shape(values, row_shape, output)
        for name, values in columns.items():
            shapes[name] = _get_batch_shape(values, self._get_input_shape(name), name)
        if accepted_mask is not None:
            shapes["accepted="] = accepted_mask.shape
        return _broadcast_batch_shapes(shapes)

    def _validate_categories(self) -> None:
        binning, context = self._predictor.binning, self._context
        is_traced = any(map(is_non_numpy_array, (context.bin_indices, context.accepted_mask)))
        if not binning or binning.edges or is_traced:
            return
        if (unknown_mask := self._restrict_to_accepted(context.bin_indices == UNKNOWN_BIN)).any():
            categories = np.unique(context.columns[binning.column][unknown_mask].astype(str))
            raise InputError(
                f"{binning.column} is {format_list(categories)}, which is not a calibration "
                f"category, so there is no interval. Pass one of "
                f"{format_list(binning.categories, 20)}, or calibrate on rows of the new category.",
                code="serving-unknown-category",
            )

    def _reshape_to_cells(
        self, output: str, components: PredictionComponents, like: Array | None
    ) -> PredictionComponents:
        grid = self._predictor.outputs[output].method.grid
        if like is not None:
            components = {
                component: convert_like(values, to_floats(like))
                for component, values in components.items()
            }
        return {
            component: grid.to_cells(self._flatten_batch(values, grid.shape))
            for component, values in components.items()
        }

    def _build_prediction(self, output: str) -> Prediction:
        components, method = self._components[output], self._predictor.outputs[output].method
        is_traced = any(map(is_non_numpy_array, components.values()))
        for component, cell_mask, problem in (
            () if is_traced else method.find_invalid_cells(components)
        ):
            if not cell_mask.any():
                continue
            if (row_mask := self._restrict_to_accepted(cell_mask.any(axis=1))).any():
                raise InputError(
                    f"{output}: the {component} {problem} ({int(row_mask.sum()):,} values, "
                    f"the first at flat index {int(row_mask.argmax())}).",
                    code="serving-invalid-prediction",
                )
        with np.errstate(all="ignore"):
            return self._predictor.build_prediction(output, components, self._context)

    def _restrict_to_accepted(self, row_mask: Array) -> Array:
        return intersect_masks([row_mask, self._context.accepted_mask])

    def _get_input_shape(self, column_name: str) -> Shape:
        return self._predictor.region.inputs.get(column_name, InputKind()).grid.shape

    def _flatten_batch(self, values: Array, row_shape: Shape) -> Array:
        xp = get_namespace(values)
        values = xp.broadcast_to(values, (*self.batch_shape, *row_shape))
        return xp.reshape(values, (self.row_count, *row_shape))


def _select_converter(kind: InputKind) -> Callable[[Any], Array]:
    if not kind.is_category:
        return to_numbers
    return to_categories if kind.is_typed else to_text_categories


def _get_batch_shape(values: Array, row_shape: Shape, name: str) -> Shape:
    """Return the leading axes of `values`, which precede `row_shape`."""
    batch_ndim = values.ndim - len(row_shape)
    if tuple(values.shape[batch_ndim:]) != row_shape:
        raise InputError(
            f"{name} has the shape {values.shape}, but its shape must end in {row_shape}.",
            code="serving-shape-mismatch",
        )
    return tuple(values.shape[:batch_ndim])


def _broadcast_batch_shapes(shapes: Mapping[str, Shape]) -> Shape:
    """The result must be one of `shapes`, so that (n, 1) and (n,) never broadcast to (n, n)."""
    with suppress(ValueError):
        if (batch_shape := np.broadcast_shapes(*shapes.values())) in [(), *shapes.values()]:
            return batch_shape
    descriptions = format_list(f"{name} {tuple(shape)}" for name, shape in shapes.items())
    raise InputError(
        f"these arguments differ in shape: {descriptions}. "
        "Pass one value for each row, for example with ravel().",
        code="serving-shape-mismatch",
    )
