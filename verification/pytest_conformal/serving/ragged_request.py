"""The arguments of one `Record` call, for a record that has columns with `variable_size`."""

import math
from collections.abc import Mapping
from copy import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from pytest_conformal.conformal.backend import (
    Array,
    convert_like,
    get_namespace,
    is_non_numpy_array,
    make_constant,
    reduce_all_cells,
)
from pytest_conformal.conformal.grid import Grid
from pytest_conformal.conformal.limits import is_within
from pytest_conformal.conformal.point_inputs import build_point_inputs, uses_point_input
from pytest_conformal.conformal.predictor import IntervalPredictor, apply_nan_mask
from pytest_conformal.conformal.region import InputKind, intersect_masks
from pytest_conformal.conformal.scores import Prediction, PredictionComponents, get_score
from pytest_conformal.errors import InputError
from pytest_conformal.ragged_arrays import RaggedArray, format_size_column
from pytest_conformal.serving.conversion import get_column_names, split_columns, to_floats
from pytest_conformal.serving.request import Request


class _Samples:
    """A list of arrays, or one array of shape (*batch, points, *point_shape), padded with NaN."""

    def __init__(self, raw: Any, name: str, grid: Grid) -> None:
        assert grid.point_shape is not None
        self.name, self._point_shape = name, grid.point_shape
        raw = raw.to_numpy(zero_copy_only=False) if hasattr(raw, "null_count") else raw
        is_sequence = isinstance(raw, list | tuple) or getattr(raw, "dtype", None) == "O"
        self._is_list = is_sequence and all(hasattr(row, "__len__") for row in raw)
        arrays = [self._convert_array(array) for array in (raw if self._is_list else [raw])]
        self.shapes = [tuple(array.shape) for array in arrays]
        if not self._is_list:
            self.points = get_namespace(arrays[0]).reshape(arrays[0], (-1, *self._point_shape))
            summary = self._summarize_rows(arrays[0])
        elif not arrays:
            self.points, summary = np.empty((0, *self._point_shape)), np.empty((0, 3))
        elif (xp := get_namespace(arrays[0])) is np:  # a few calls in all, not for each sample
            self.points, rows = np.concat(arrays), RaggedArray.from_rows(arrays, lambda _: name)
            summary = np.column_stack([rows.compute_extremes(), rows.sizes])
        else:
            self.points = xp.concat(arrays)
            summary = xp.stack([self._summarize_rows(array) for array in arrays])
        self.extremes, self.sizes = summary[..., :2], summary[..., 2]

    @property
    def layout(self) -> list[tuple[int, ...]]:
        """Equal for two columns whose `points` correspond."""
        stop = -len(self._point_shape) or None
        return [shape[:stop] for shape in self.shapes]

    def compute_row_indices(self) -> Array:
        """Return the row of each value of the flattened `points`."""
        counts = list(map(math.prod, self.shapes))
        if self._is_list:
            return make_constant(np.repeat(np.arange(len(counts)), counts), self.points)
        values_per_row = self.layout[0][-1] * math.prod(self._point_shape)
        return self.compute_value_indices() // max(values_per_row, 1)

    def compute_value_indices(self) -> Array:
        xp, device = get_namespace(self.points), getattr(self.points, "device", None)
        return xp.arange(math.prod(self.points.shape), device=device)

    def restore_layout(self, values: Array) -> Any:
        xp = get_namespace(values)
        if not self._is_list:
            return xp.reshape(values, self.shapes[0])
        points = xp.reshape(values, tuple(self.points.shape))
        bounds = pairwise(accumulate((shape[0] for shape in self.shapes), initial=0))
        return [points[start:stop, ...] for start, stop in bounds]

    def _convert_array(self, raw: Any) -> Array:
        array = to_floats(raw.tolist() if getattr(raw, "dtype", None) == "O" else raw)
        batch_ndim = array.ndim - len(self._point_shape) - 1
        is_valid = batch_ndim == 0 if self._is_list else batch_ndim >= 0
        if not is_valid or tuple(array.shape[batch_ndim + 1 :]) != self._point_shape:
            expected = ", ".join(["points", *map(str, self._point_shape)])
            raise InputError(
                f"{self.name} has an array of shape {tuple(array.shape)}. Pass a list of arrays "
                f"of shape ({expected}), or one array of shape (rows, {expected}), NaN-padded.",
                code="serving-shape-mismatch",
            )
        return array

    def _summarize_rows(self, array: Array) -> Array:
        """Return (*batch, 3): the minimum, maximum and size without the padding."""
        xp, batch_ndim = get_namespace(array), array.ndim - len(self._point_shape) - 1
        batch_shape, width = tuple(array.shape[:batch_ndim]), array.shape[batch_ndim]
        if not width:
            return make_constant(np.broadcast_to([np.nan, np.nan, 0], (*batch_shape, 3)), array)
        values = xp.reshape(array, (*batch_shape, width, math.prod(self._point_shape)))
        positions = make_constant(np.arange(1.0, width + 1), array)
        sizes = xp.max(xp.where(xp.all(xp.isnan(values), axis=-1), 0, positions), axis=-1)
        sample_mask = (positions <= sizes[..., None])[..., None]
        minima = xp.min(xp.where(sample_mask, values, math.inf), axis=(-2, -1))
        maxima = xp.max(xp.where(sample_mask, values, -math.inf), axis=(-2, -1))
        return xp.stack([minima, maxima, xp.astype(sizes, minima.dtype)], axis=-1)


class RaggedRequest(Request):
    """As in the gate, each row's extremes and size decide whether the row is served."""

    def __init__(
        self,
        predictor: IntervalPredictor,
        raw_components: Mapping[str, PredictionComponents],
        inputs: Any,
        accepted: Array | None,
        like: Array = None,
    ) -> None:
        self._point_predictor, kinds = predictor, predictor.region.inputs
        columns = dict(_split_ragged_columns(inputs, kinds))
        self._inputs = {
            name: _Samples(columns[name], name, kind.grid)
            for name, kind in kinds.items()
            if kind.grid.is_variable and name in columns
        }
        self._outputs: dict[str, dict[Any, _Samples]] = {}
        components = dict(raw_components)
        for output, raw in raw_components.items():
            if (method := predictor.outputs[output].method).grid.is_variable:
                self._outputs[output] = {
                    key: _Samples(raw[key], f"the {key} of {output}", method.grid)
                    for key in method.score.required_components
                    if raw.get(key) is not None
                }
                components[output] = {k: v.extremes for k, v in self._outputs[output].items()}
        columns |= {name: samples.extremes for name, samples in self._inputs.items()}
        predictions = {n: v["prediction"] for n, v in self._outputs.items() if "prediction" in v}
        sizes = {format_size_column(n): v.sizes for n, v in (self._inputs | predictions).items()}
        row_predictor = _build_row_predictor(predictor, list(sizes), inputs is not None)
        super().__init__(row_predictor, components, columns | sizes, accepted, like)
        for output in self._outputs:
            self._validate_layouts(output)

    def raise_if_ragged_output(self) -> None:
        for output in self._outputs:
            raise InputError(
                f"{output} has `variable_size`, so the record has no error field that fits its "
                "points. Use `interval`, or draw errors for the other outputs only.",
                code="variable-size-unsupported",
            )

    def build_predictions(self) -> dict[str, Prediction]:
        predictions = super().build_predictions()
        with np.errstate(all="ignore"):
            return predictions | {name: self._predict_points(name) for name in self._outputs}

    def build_response(self, output: str, cell_values: Array) -> Any:
        if output not in self._outputs:
            return super().build_response(output, cell_values)
        samples, xp = self._outputs[output]["prediction"], get_namespace(cell_values)
        row_mask = convert_like(self._compute_valid_mask(output), cell_values)[:, 0]
        row_indices = convert_like(samples.compute_row_indices(), cell_values)
        point_mask = xp.take(row_mask, row_indices, axis=0)
        return samples.restore_layout(apply_nan_mask(cell_values[:, 0], point_mask))

    def _compute_valid_mask(self, output: str) -> Array | None:
        cell_mask = super()._compute_valid_mask(output)
        if output not in self._outputs:
            return cell_mask
        masks = [is_within(values, (None, None)) for values in self._components[output].values()]
        first, *others = (
            convert_like(self._flatten_batch(samples.sizes, ()), masks[0])
            for samples in self._list_aligned_samples(output)
        )
        masks += [(sizes == first)[:, None] for sizes in others]
        return reduce_all_cells(intersect_masks([*masks, cell_mask]))[:, None]

    def _list_aligned_samples(self, output: str) -> list[_Samples]:
        return [*self._outputs[output].values(), *self._get_point_inputs(output).values()]

    def _get_point_inputs(self, output: str) -> dict[str, _Samples]:
        scale_model = self._point_predictor.outputs[output].method.score.scale_model
        inputs = self._inputs.items()
        return {n: v for n, v in inputs if scale_model and uses_point_input(scale_model, n)}

    def _validate_layouts(self, output: str) -> None:
        first, *others = self._list_aligned_samples(output)
        for samples in others:
            if samples.layout != first.layout:
                raise InputError(
                    f"{samples.name} and {first.name} differ in their numbers of points. Pass both "
                    "as lists with equal lengths, or both as arrays with the same padding.",
                    code="serving-shape-mismatch",
                )
        if math.prod(first.sizes.shape) != self.row_count:
            raise InputError(
                f"{first.name} has the batch shape {tuple(first.sizes.shape)}, but the other "
                f"arguments have {self.batch_shape}. Pass one sample for each row.",
                code="serving-shape-mismatch",
            )

    def _predict_points(self, output: str) -> Prediction:
        method, samples = self._point_predictor.outputs[output].method, self._outputs[output]
        like, first = self._components[output]["prediction"], samples["prediction"]
        xp, inputs = get_namespace(like), {}
        if scale_model := method.score.scale_model:
            names = {feature.input_name for feature in scale_model.features}
            inputs = build_point_inputs(
                {n: values for n, values in self._context.columns.items() if n in names},
                {n: values.points for n, values in self._get_point_inputs(output).items()},
                convert_like(self._flatten_batch(first.sizes, ()), like),
                convert_like(first.compute_row_indices(), like),
                convert_like(first.compute_value_indices(), like),
                math.prod(first.points.shape[1:]),
            )
        components = {
            key: xp.reshape(convert_like(values.points, like), (-1, 1))
            for key, values in samples.items()
        }
        return method.build_prediction(components, None, inputs)


def _split_ragged_columns(inputs: Any, kinds: Mapping[str, InputKind]) -> Mapping[str, Any]:
    names = [name for name, kind in kinds.items() if kind.grid.is_variable]
    is_named = not is_non_numpy_array(inputs) and get_column_names(inputs) is not None
    if inputs is None or is_named or not names:
        return split_columns(inputs, kinds)
    if len(kinds) > 1:
        raise InputError(
            f"inputs must be a mapping by name, because the input {names[0]} has `variable_size`, "
            f"but it has the type {type(inputs).__name__}.",
            code="serving-unnamed-inputs",
        )
    return {names[0]: inputs}


def _build_row_predictor(
    predictor: IntervalPredictor, size_columns: list[str], has_inputs: bool
) -> IntervalPredictor:
    """Return a predictor of the rows' extremes, whose inputs include `size_columns`."""
    region, outputs = predictor.region, dict(predictor.outputs)
    for name, interval in outputs.items():
        if (method := interval.method).grid.is_variable:
            grid, score = method.grid.to_extremes_grid(), get_score(method.score.name)
            outputs[name] = replace(interval, method=replace(method, grid=grid, score=score))
    names = {*size_columns, *(region.inputs if has_inputs else ())}
    region = replace(
        region,
        inputs=region.inputs | dict.fromkeys(size_columns, InputKind()),
        domain={name: limits for name, limits in region.domain.items() if name in names},
    )
    return replace(predictor, region=region, outputs=outputs)
