"""Assign the inputs of a spec to the input tensors of an ONNX model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_conformal.arrays import InputArrays, squeeze_shape
from pytest_conformal.category_arrays import factorize_objects, format_category
from pytest_conformal.errors import InputError, format_list
from pytest_conformal.io.names import match_names
from pytest_conformal.models.outputs import Shape

_NUMPY_DTYPES = {
    "tensor(float)": "float32",
    "tensor(double)": "float64",
    "tensor(float16)": "float16",
    "tensor(int64)": "int64",
    "tensor(int32)": "int32",
    "tensor(bool)": "bool",
    "tensor(string)": "object",
}


@dataclass(frozen=True)
class InputFeed:
    """An input tensor, and the spec inputs that are concatenated to fill it."""

    name: str
    input_names: list[str]
    dtype: np.dtype[Any]
    shape: Shape
    fixed_batch_size: int | None

    def build_tensor(self, inputs: InputArrays, model_name: str) -> NDArray[Any]:
        blocks = [self._cast(inputs[name], name, model_name) for name in self.input_names]
        return np.hstack([block.reshape(len(block), -1) for block in blocks]).reshape(self.shape)

    def _cast(self, values: NDArray[Any], name: str, model_name: str) -> NDArray[Any]:
        if (is_string := self.dtype == object) != (values.dtype == object):
            hint = f"Write `{name}: {{type: category}}`" if is_string else "Remove its `type`"
            expected = "a string" if is_string else "a number"
            raise InputError(
                f"{model_name} takes {name} as {expected}. {hint} under `inputs`.",
                code="model-input-type",
            )
        if is_string:
            codes, distinct = factorize_objects(values)
            strings = [v if isinstance(v, str) else format_category(v) or "nan" for v in distinct]
            return np.asarray(np.array(strings, object)[codes])
        with np.errstate(over="ignore", invalid="ignore"):
            converted = values.astype(self.dtype, copy=False)
        # An input that overflows can still produce a finite but incorrect prediction.
        lossy_mask = np.isinf(converted) if self.dtype.kind == "f" else converted != values
        if lossy_mask.any() and (invalid := values[lossy_mask & (converted != values)]).size:
            raise InputError(
                f"{model_name} takes {self.dtype}, which cannot represent {name} = {invalid[0]:g}. "
                "Check that column, or export the model for float64.",
                code="model-input-overflow",
            )
        return converted


def plan_feeds(
    tensors: Sequence[Any], shapes: Mapping[str, Shape], model_name: str
) -> list[InputFeed]:
    """Assign the inputs in `shapes` to `tensors` by name, or by position if no name matches."""
    input_names, tensor_names = list(shapes), [tensor.name for tensor in tensors]
    if len(tensors) == 1:
        assignments = [input_names]
    elif indices := match_names(input_names, tensor_names, model_name, "input"):
        if not len(indices) == len(tensor_names) == len(input_names):
            raise InputError(
                f"{model_name} has the inputs {format_list(tensor_names, 20)}, which only "
                f"partially match the spec's: {format_list(input_names, 20)}. "
                "Use the model's names under `inputs`.",
                code="model-input-names",
            )
        assignments = [[name] for name in sorted(indices, key=indices.__getitem__)]
    else:
        assignments, remaining = [[] for _ in tensors], input_names[::-1]
        for tensor, names in zip(tensors, assignments, strict=True):
            width = get_tensor_width(tensor) or 1
            while remaining and sum(prod(shapes[name]) for name in names) < width:
                names.append(remaining.pop())
        assignments[-1] += remaining[::-1]
    return [
        _build_feed(tensor, names, shapes, model_name)
        for tensor, names in zip(tensors, assignments, strict=True)
    ]


def get_tensor_width(tensor: Any) -> int | None:
    """Return the number of values in one row, or None if an axis is dynamic."""
    shape = tensor.shape
    if shape and all(isinstance(length, int) for length in shape[1:]):
        return int(prod(shape[1:]))
    return None


def _build_feed(
    tensor: Any, input_names: list[str], shapes: Mapping[str, Shape], model_name: str
) -> InputFeed:
    if tensor.type not in _NUMPY_DTYPES:
        raise InputError(
            f"{model_name}: the input '{tensor.name}' has the unsupported type {tensor.type}. "
            "Export the model with numeric or string tensors as inputs, or call it from a Python "
            "function.",
            code="model-unsupported-input",
        )
    input_shapes = [shapes[name] for name in input_names]
    width = sum(map(prod, input_shapes))
    is_stackable = len(set(input_shapes)) == 1
    row_shape = squeeze_shape((len(input_shapes), *input_shapes[0]) if is_stackable else (width,))
    batch_axis, *row_axes = tensor.shape or [None] * (1 + max(len(row_shape), 1))
    fixed_batch_size = batch_axis if isinstance(batch_axis, int) and batch_axis > 0 else None
    resolved_shape = _resolve_row_shape(row_shape, row_axes)
    if not row_axes and batch_axis == width > 1:  # a 1-D tensor with the features of a single row
        resolved_shape, fixed_batch_size = (), 1
    if resolved_shape is None or not input_names:
        if any(input_shapes):
            expected = f"the shape {tuple(row_axes)}"
        else:
            expected = f"{get_tensor_width(tensor)} input(s)"
        actual = format_list((f"{name} {shapes[name] or ''}".strip() for name in input_names), 20)
        raise InputError(
            f"{model_name} takes {expected} for each row of '{tensor.name}', but the spec has "
            f"{len(input_names)}: {actual}. List every input, in the model's order.",
            code="model-input-shape",
        )
    dtype = np.dtype(_NUMPY_DTYPES[tensor.type])
    return InputFeed(tensor.name, input_names, dtype, (-1, *resolved_shape), fixed_batch_size)


def _resolve_row_shape(row_shape: Shape, axes: Sequence[Any]) -> Shape | None:
    """Match `row_shape` to `axes` by flattening it or adding axes of length 1, or return None."""
    non_unit_axes = tuple(axis for axis in axes if axis != 1)
    rank = len(non_unit_axes)
    if all(isinstance(axis, int) for axis in axes):
        has_same_order = row_shape == non_unit_axes or 1 in (len(row_shape), rank)
        return tuple(axes) if prod(axes) == prod(row_shape) and has_same_order else None
    lengths = [prod(row_shape)] if rank == 1 else [*[1] * (rank - len(row_shape)), *row_shape]
    if len(lengths) != rank:
        return None
    shape = tuple(1 if axis == 1 else lengths.pop(0) for axis in axes)
    is_compatible = all(
        axis == length for axis, length in zip(axes, shape, strict=True) if isinstance(axis, int)
    )
    return shape if is_compatible else None
