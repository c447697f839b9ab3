"""Converts a caller's values as the table readers do. Non-NumPy arrays keep their library."""

from collections.abc import Mapping
from copy import replace
from typing import Any

import numpy as np

from pytest_conformal.arrays import Axis
from pytest_conformal.category_arrays import IN_MEMORY_OBJECTS, StoredType
from pytest_conformal.conformal.backend import Array, get_namespace, is_non_numpy_array
from pytest_conformal.conformal.grid import Grid
from pytest_conformal.conformal.precision import is_integer_array
from pytest_conformal.conformal.region import InputKind, parse_guard_values
from pytest_conformal.errors import InputError, format_list
from pytest_conformal.io.tables.axes import COORDINATE_DTYPE_KINDS, build_axis
from pytest_conformal.io.tables.batch import Categorical
from pytest_conformal.io.tables.cf_conventions import decode_array, describe_unsupported_time
from pytest_conformal.io.tables.parsing import parse_numeric_column
from pytest_conformal.io.tables.typed_columns import TypedColumn


def get_column_names(frame: Any) -> Any:
    """Return None if `frame` is not a data frame, a structured array or a mapping."""
    if hasattr(frame, "keys"):
        return frame.keys()
    field_names = getattr(getattr(frame, "dtype", None), "names", None)
    return getattr(frame, "column_names", getattr(frame, "columns", field_names))


def split_columns(inputs: Any, input_kinds: Mapping[str, InputKind]) -> Mapping[str, Any]:
    """Split a data frame, a mapping, or an array in the order of `input_kinds`, by column name."""
    if inputs is None:
        return {}
    if not is_non_numpy_array(inputs) and (names := get_column_names(inputs)) is not None:
        return {name: inputs[name] for name in names}
    array = inputs if is_non_numpy_array(inputs) else np.asanyarray(inputs)
    if array_inputs := [name for name, kind in input_kinds.items() if kind.grid.shape]:
        if len(input_kinds) > 1:
            raise InputError(
                f"inputs must be a mapping by name, because the input {array_inputs[0]} is an "
                f"array, but it has the type {type(inputs).__name__}.",
                code="serving-unnamed-inputs",
            )
        return {array_inputs[0]: array}
    if tuple(array.shape[-1:]) != (len(input_kinds),):
        raise InputError(
            f"inputs has the shape {array.shape}, but its last axis must have the length "
            f"{len(input_kinds)} ({format_list(input_kinds)}).",
            code="serving-shape-mismatch",
        )
    return {name: array[..., index] for index, name in enumerate(input_kinds)}


def validate_coordinates(values: Any, grid: Grid, name: str) -> None:
    """Compare an xarray array's coordinates with `grid`, as the gate compares a table's."""
    if not grid.axes or not hasattr(values, "coords"):
        return
    axes = [_read_axis(values, dimension) for dimension in values.dims[-len(grid.axes) :]]
    if mismatch := grid.describe_mismatch(axes):
        raise InputError(f"{name} {mismatch}", code="serving-grid-mismatch")


def to_floats(values: Any) -> Array:
    """Times are converted to seconds."""
    if is_non_numpy_array(values):
        xp = get_namespace(values)
        return values if values.dtype in (xp.float32, xp.float64) else xp.astype(values, xp.float32)
    column = _to_typed_column(values)
    try:
        return np.asarray(column.to_floats())
    except TypeError, ValueError:  # such as times with a zone, or `pandas.NA`
        categorical = _to_categorical(column)
        numbers = parse_numeric_column(categorical.names, "value", lambda _: "a record's argument")
        return numbers[categorical.codes].reshape(column.data.shape)


def to_numbers(values: Any) -> Array:
    """Like `to_floats`, but keep another library's integers, which float32 would round."""
    if not is_non_numpy_array(values):
        return to_floats(values)
    xp = get_namespace(values)
    if values.dtype == xp.bool:
        return xp.astype(values, xp.int32)
    return values if is_integer_array(values) else to_floats(values)


def to_categories(values: Any) -> Array:
    """Keep the caller's values and dtype, as the gate keeps those of a typed table."""
    if is_non_numpy_array(values):
        return to_numbers(values)
    dtype = getattr(values, "dtype", None)
    if hasattr(dtype, "na_value"):  # pandas
        column = TypedColumn(np.asarray(values, object), None, StoredType(dtype, is_in_memory=True))
    elif isinstance(values, list | tuple) and len(set(map(type, values))) > 1:
        column = TypedColumn(np.asarray(values, object))  # NumPy would turn NaN into "nan"
    else:
        column = _to_typed_column(values)
    if column.data.dtype == object and not column.stored_type:
        column = replace(column, stored_type=IN_MEMORY_OBJECTS)
    return column.to_categorical().to_objects().reshape(column.data.shape)


def to_text_categories(values: Any) -> Array:
    """Return stripped strings, with NaN for a missing value, as the gate reads a text file."""
    if is_non_numpy_array(values):
        return to_numbers(values)
    column = _to_typed_column(values)
    return _to_categorical(column).to_objects().reshape(column.data.shape)


def to_guard_values(values: Any) -> Array:
    """Convert any spelling of true and false to 1 and 0."""
    if is_non_numpy_array(values):
        return values
    column = _to_typed_column(values)
    if column.data.dtype == bool and column.missing_mask is None:
        return column.data
    categorical = _to_categorical(column)
    guard_values = parse_guard_values(categorical.names)
    if (invalid_mask := np.isnan(guard_values)).any():
        raise InputError(
            "the guard's values must be true or false, yes or no, or 1 or 0, but one is "
            f"{categorical.names[int(invalid_mask.argmax())]!r}.",
            code="serving-invalid-guard-value",
        )
    return guard_values[categorical.codes].reshape(column.data.shape)


def _read_axis(values: Any, dimension: Any) -> Axis:
    if dimension not in values.coords:
        return Axis(str(dimension))
    coordinates, attributes = values[dimension].values, values[dimension].attrs
    is_numeric = coordinates.dtype.kind in COORDINATE_DTYPE_KINDS
    if not is_numeric or describe_unsupported_time(attributes):
        return Axis(str(dimension))
    return build_axis(str(dimension), decode_array(coordinates, attributes), attributes)


def _to_typed_column(values: Any) -> TypedColumn:
    """A masked element, as netCDF readers return, is missing; its fill value is ignored."""
    is_masked = isinstance(values, np.ma.MaskedArray)
    return TypedColumn(np.asarray(values), np.ma.getmaskarray(values) if is_masked else None)


def _to_categorical(column: TypedColumn) -> Categorical:
    categorical = column.to_categorical()
    return Categorical.from_strings(categorical.names, categorical.codes)
