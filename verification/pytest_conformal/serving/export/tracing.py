"""Traces a model and its `IntervalPredictor` into one ONNX graph."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import replace
from itertools import groupby
from typing import Any

import ndonnx
import numpy as np
import onnx
import spox
from ndonnx.extensions import static_map
from onnx.inliner import inline_local_functions

from pytest_conformal.categories import BOOLEAN_VALUES, canonicalize
from pytest_conformal.conformal.backend import Array, is_string_array
from pytest_conformal.conformal.binning import UNKNOWN_BIN
from pytest_conformal.conformal.grid import Grid
from pytest_conformal.conformal.predictor import (
    InputContext,
    IntervalPredictor,
    OutputInterval,
    Thresholds,
    apply_nan_mask,
)
from pytest_conformal.conformal.region import InputKind
from pytest_conformal.conformal.scores import Component, PredictionComponents
from pytest_conformal.models.outputs import format_component_name
from pytest_conformal.models.tensor_mapping import TensorMapping, TensorSlice

ACCEPTED_INPUT = "accepted"
_OUTPUT_SUFFIXES = ("", "_lower", "_upper")


def get_extra_input_dtypes(predictor: IntervalPredictor) -> dict[str, np.dtype[Any]]:
    """Return the inputs of shape (rows,) that the intervals require but the model does not."""
    guard, binning = predictor.region.guard, predictor.binning
    dtypes: dict[str, np.dtype[Any]] = {}
    if guard and guard.box:
        dtypes = dict.fromkeys(guard.box, np.dtype(np.float64))
    elif guard:
        dtypes = {ACCEPTED_INPUT: np.dtype(bool)}
    if binning:
        dtypes.setdefault(binning.column, np.dtype(np.float64 if binning.edges else object))
    return {name: dtype for name, dtype in dtypes.items() if name not in predictor.region.inputs}


def get_result_names(output: str, input_names: Collection[str]) -> list[str]:
    """Name the prediction, lower and upper tensors. ONNX forbids the name of an input."""
    names = []
    for suffix in _OUTPUT_SUFFIXES:
        name = output + suffix
        while name in input_names:
            name += "_output"
        names.append(name)
    return names


def list_spellings(categories: Iterable[str]) -> list[str]:
    """Return `categories`, and the ways in which Python and pandas write booleans and integers."""
    spellings = []
    for category in categories:
        name = canonicalize(category)
        spellings += [category, name]
        if name in BOOLEAN_VALUES:
            spellings += [name.title(), name.upper()]
        elif name.removeprefix("-").isdecimal():
            spellings.append(f"{name}.0")
    return list(dict.fromkeys(spellings))


def select_components[T](
    predictor: IntervalPredictor, output: str, model_outputs: Mapping[str, T]
) -> dict[Component, T]:
    score = predictor.outputs[output].method.score
    components: list[Component] = ["prediction", *score.required_components]
    return {
        component: model_outputs[name]
        for component in components
        if (name := format_component_name(output, component)) in model_outputs
    }


def trace_graph(
    model: onnx.ModelProto,
    mapping: TensorMapping,
    predictor: IntervalPredictor,
    output_names: Sequence[str],
) -> onnx.ModelProto:
    """Build a graph that returns `<name>`, `<name>_lower` and `<name>_upper` for each output."""
    feed_names = {feed.name for feed in mapping.runner.feeds}
    arguments = {
        tensor.name: _make_argument(tensor)
        for tensor in model.graph.input
        if tensor.name in feed_names
    }
    result_names = mapping.result_tensor_names
    model = inline_local_functions(model)
    model = onnx.utils.Extractor(model).extract_model(list(arguments), sorted(result_names))
    results = spox.inline(model)(**{name: array.unwrap_spox() for name, array in arguments.items()})
    tensors = arguments | {name: ndonnx.asarray(results[name]) for name in result_names}
    extra_arguments = {
        name: ndonnx.argument(shape=("rows",), dtype=_to_ndonnx_dtype(dtype))
        for name, dtype in get_extra_input_dtypes(predictor).items()
    }
    columns = dict(extra_arguments)
    for name, kind in predictor.region.inputs.items():
        values = _concatenate_slices(tensors, [mapping.inputs[name]])
        values = ndonnx.reshape(values, (-1, *kind.grid.shape))
        columns[name] = values if is_string_array(values) else _to_comparable(values)
    predictor, fused_columns = _fuse_scalar_inputs(predictor, mapping, tensors)
    context = predictor.build_context(columns | fused_columns, extra_arguments.get(ACCEPTED_INPUT))
    context = _match_spellings(predictor, context)
    traced: dict[str, Array] = {}
    for group in _group_fusable_outputs(predictor, output_names):
        traced |= _trace_output_group(group, predictor, context, mapping, tensors)
    arguments |= extra_arguments
    outputs = {
        result_name: traced[name + suffix]
        for name in output_names
        for suffix, result_name in zip(
            _OUTPUT_SUFFIXES, get_result_names(name, arguments), strict=True
        )
    }
    graph: onnx.ModelProto = ndonnx.build(arguments, outputs)
    return graph


def _match_spellings(predictor: IntervalPredictor, context: InputContext) -> InputContext:
    """ONNX cannot canonicalize a string, so look up the result for each known spelling."""
    binning, bin_indices, columns = predictor.binning, context.bin_indices, dict(context.columns)
    for name, values in context.columns.items():
        if not is_string_array(values):
            continue
        categories = predictor.region.inputs.get(name, InputKind()).categories
        if binning and binning.column == name:
            spellings = list_spellings([*categories, *binning.categories])
            indices = binning.assign_by_category(spellings).tolist()
            bin_indices = static_map(
                values, dict(zip(spellings, indices, strict=True)), UNKNOWN_BIN
            )
        names = {spelling: canonicalize(spelling) for spelling in list_spellings(["", *categories])}
        columns[name] = static_map(values, names, " ")  # no canonical name is a space
    return replace(context, columns=columns, bin_indices=bin_indices)


def _group_fusable_outputs(
    predictor: IntervalPredictor, output_names: Sequence[str]
) -> list[list[str]]:
    """Scalars with equal methods are traced as the cells of one array, to save operators."""
    groups: dict[object, list[str]] = {}
    for name in output_names:
        method = predictor.outputs[name].method
        is_fusable = (
            not method.grid.shape
            and not predictor.outputs[name].untested_bins
            and not method.prediction_binning
            and not method.score.needs_scale_model
            and "prediction" in method.score.required_components
        )
        key = (method.transform, type(method.score), method.score.tails) if is_fusable else name
        groups.setdefault(key, []).append(name)
    return list(groups.values())


def _trace_output_group(
    group: list[str],
    predictor: IntervalPredictor,
    context: InputContext,
    mapping: TensorMapping,
    tensors: Mapping[str, Array],
) -> dict[str, Array]:
    first_name, is_fused = group[0], len(group) > 1
    output_slices = [select_components(predictor, name, mapping.results) for name in group]
    components: PredictionComponents = {}
    for component in output_slices[0]:
        slices = [item for by_component in output_slices for item in by_component[component]]
        components[component] = _to_floating(_concatenate_slices(tensors, slices))
    interval = predictor.outputs[first_name]
    grid = interval.method.grid
    if is_fused:
        interval = _fuse_intervals([predictor.outputs[name] for name in group])
    else:
        components = {component: grid.to_cells(values) for component, values in components.items()}
    predictor = replace(predictor, outputs={first_name: interval})
    valid_mask = predictor.compute_valid_mask(first_name, components, context)
    prediction = predictor.build_prediction(first_name, components, context)
    lower, upper = interval.compute_bounds(prediction)
    cells_by_suffix = {
        "": interval.method.compute_point_prediction(components),
        "_lower": apply_nan_mask(lower, valid_mask),
        "_upper": apply_nan_mask(upper, valid_mask),
    }
    return {
        name + suffix: cells[:, index] if is_fused else grid.from_cells(cells)
        for suffix, cells in cells_by_suffix.items()
        for index, name in enumerate(group)
    }


def _fuse_intervals(intervals: list[OutputInterval]) -> OutputInterval:
    """Build an interval with one cell for each of the scalar `intervals`."""
    limits = np.array([interval.bounds or (None, None) for interval in intervals], dtype=float).T
    bounds: Any = tuple(
        None if np.isnan(side).all() else np.where(np.isnan(side), unbounded, side)
        for side, unbounded in zip(limits, (-np.inf, np.inf), strict=True)
    )
    values = np.concatenate([interval.thresholds.values for interval in intervals], axis=1)
    fused = replace(intervals[0], thresholds=Thresholds(values), bounds=bounds)
    if not fused.tested_range:  # a record has a range for every output or for none
        return fused
    tested_range: Any = tuple(np.array([interval.tested_range for interval in intervals]).T)
    return replace(fused, tested_range=tested_range)


def _fuse_scalar_inputs(
    predictor: IntervalPredictor, mapping: TensorMapping, tensors: Mapping[str, Array]
) -> tuple[IntervalPredictor, dict[str, Array]]:
    """Treat each tensor of plain numeric inputs as one array input, to save operators.

    Returns a predictor with an equivalent region, and the columns that this region reads.
    """
    region, fused_columns = predictor.region, {}
    inputs, domain = dict(region.inputs), dict(region.domain)
    for feed in mapping.runner.feeds:
        kinds = [region.inputs[name] for name in feed.input_names]
        if len(kinds) > 1 and not any(
            kind.is_category or kind.allows_missing or kind.grid.shape for kind in kinds
        ):
            fused_name = f"tensor {feed.name}"
            matrix = ndonnx.reshape(tensors[feed.name], (-1, len(kinds)))
            fused_columns[fused_name] = _to_comparable(matrix)
            inputs = {name: kind for name, kind in inputs.items() if name not in feed.input_names}
            inputs[fused_name] = InputKind(grid=Grid((len(kinds),)))
            if region.domain:
                limits = np.array([domain.pop(name) for name in feed.input_names])
                domain[fused_name] = tuple(limits.T)
    return replace(predictor, region=replace(region, inputs=inputs, domain=domain)), fused_columns


def _make_argument(tensor: onnx.ValueInfoProto) -> Array:
    tensor_type = tensor.type.tensor_type
    shape = tuple(axis.dim_value or axis.dim_param or None for axis in tensor_type.shape.dim)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
    return ndonnx.argument(shape=shape, dtype=_to_ndonnx_dtype(dtype))


def _to_ndonnx_dtype(dtype: np.dtype[Any]) -> Any:
    return ndonnx.utf8 if dtype.kind == "O" else ndonnx.from_numpy_dtype(dtype)


def _concatenate_slices(tensors: Mapping[str, Array], slices: list[TensorSlice]) -> Array:
    """Return a matrix of shape (rows, columns of all `slices`)."""
    blocks = []
    for (tensor_name, width), group in groupby(slices, lambda item: (item.tensor_name, item.width)):
        columns = np.concatenate([item.columns for item in group])
        matrix = ndonnx.reshape(tensors[tensor_name], (-1, width))
        if not np.array_equal(columns, np.arange(width)):
            matrix = ndonnx.take(matrix, ndonnx.asarray(columns), axis=1)
        blocks.append(matrix)
    return blocks[0] if len(blocks) == 1 else ndonnx.concat(blocks, axis=1)


def _to_comparable(values: Array) -> Array:
    """Keep integers exact. ONNX Runtime compares int64, but not every narrower type."""
    is_integer = ndonnx.isdtype(values.dtype, ("integral", "bool"))
    return ndonnx.astype(values, ndonnx.int64) if is_integer else _to_floating(values)


def _to_floating(values: Array) -> Array:
    return values if values.dtype == ndonnx.float64 else ndonnx.astype(values, ndonnx.float32)
