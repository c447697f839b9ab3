"""Convert Arrow arrays to NumPy. pyarrow's conversions import pandas, which takes 0.3 s."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from pytest_conformal.arrays import BoolArray
from pytest_conformal.category_arrays import StoredType
from pytest_conformal.errors import InputError
from pytest_conformal.io.tables.batch import Categorical, RowLocator
from pytest_conformal.io.tables.typed_columns import Column, TypedColumn
from pytest_conformal.ragged_arrays import VARIABLE_SIZE_HINT, RaggedArray


def get_element_type(arrow_type: Any) -> Any:
    """Unwrap all list, dictionary and extension types."""
    inner = getattr(arrow_type, "storage_type", None) or getattr(arrow_type, "value_type", None)
    return arrow_type if inner is None else get_element_type(inner)


def is_list_type(arrow_type: Any) -> bool:
    return hasattr(getattr(arrow_type, "storage_type", arrow_type), "value_field")


def convert_array(array: Any) -> Column:
    """Convert numbers, booleans and times without a copy, and other types to Python objects."""
    arrow_type = array.type
    if pa.types.is_dictionary(arrow_type):
        stored_type = StoredType("category", array.dictionary, arrow_type.ordered)
        if pa.types.is_string(arrow_type.value_type) and not array.null_count:
            return _convert_dictionary(array, stored_type)
        return replace(convert_array(_decode_dictionary(array)), stored_type=stored_type)
    if isinstance(arrow_type, pa.BaseExtensionType):
        if arrow_type.extension_name == "arrow.uuid":
            uuids = np.array(array.to_pylist(), object)
            return TypedColumn(uuids, stored_type=StoredType("object")).to_categorical()
        return convert_array(array.storage)
    if pa.types.is_boolean(arrow_type):
        return TypedColumn(_unpack_bitmap(array.buffers()[1], array), _get_null_mask(array))
    if dtype := _get_numpy_dtype(arrow_type):
        byte_offset = array.offset * arrow_type.byte_width
        data = np.frombuffer(array.buffers()[1], dtype, len(array), byte_offset)
        zone = getattr(arrow_type, "tz", None)
        zoned_type = StoredType(f"datetime64[{arrow_type.unit}, {zone}]") if zone else None
        return TypedColumn(data, _get_null_mask(array), zoned_type)
    is_text = "string" in str(arrow_type) or pa.types.is_null(arrow_type)
    array = array.cast(pa.large_string()) if is_text else array
    encoded = array.dictionary_encode(null_encoding="encode")
    return _convert_dictionary(encoded, StoredType("str" if is_text else "object"))


def convert_to_typed_column(array: Any) -> TypedColumn:
    column = convert_array(array)
    if isinstance(column, TypedColumn):
        return column
    values = np.fromiter(column.values, object)
    return TypedColumn(values[column.codes], stored_type=column.stored_type)


def infer_row_shape(array: Any) -> tuple[int, ...] | None:
    """Return the shape of the first non-null row of a list array, or None if there is none."""
    if tensor_shape := getattr(array.type, "shape", None):
        return tuple(tensor_shape)
    lengths = []
    array = getattr(array, "storage", array)
    while is_list_type(array.type):
        array = array.drop_null()
        if not len(array):
            return None
        array = array.slice(0, 1).flatten()
        lengths.append(len(array))
    return tuple(lengths)


def convert_list_array(
    array: Any,
    shape: tuple[int, ...],
    column_name: str,
    locate_row: RowLocator,
    hint: str = VARIABLE_SIZE_HINT,
) -> TypedColumn:
    """Convert a list array whose rows must have `shape`. A null list becomes missing values."""
    permutation = getattr(array.type, "permutation", None)
    expected_lengths = (math.prod(shape),) if hasattr(array.type, "shape") else shape
    array, row_count = getattr(array, "storage", array), len(array)
    valid_mask = np.ones(row_count, np.bool_)  # one element per list at the current depth
    for expected_length in expected_lengths:
        lengths = convert_to_typed_column(array.value_lengths()).to_floats()
        mismatches = np.flatnonzero((lengths != expected_length) & ~np.isnan(lengths))
        if mismatches.size:
            lists_per_row = len(valid_mask) // row_count
            row_index = int(np.flatnonzero(valid_mask)[mismatches[0]]) // lists_per_row
            raise InputError(
                f"{locate_row(row_index)}: column '{column_name}' has a list of "
                f"{lengths[mismatches[0]]:.0f} values, but its first row has shape {shape}. "
                f"{hint}",
                code="table-ragged-array",
            )
        if array.null_count:
            valid_mask[valid_mask] = ~np.isnan(lengths)
        valid_mask, array = np.repeat(valid_mask, expected_length), array.flatten()
    column = convert_to_typed_column(array) if len(array) else TypedColumn(np.empty(0))
    if not valid_mask.all():
        data, missing_mask = np.zeros(len(valid_mask), column.data.dtype), ~valid_mask
        if data.dtype.kind == "O":
            data[:] = ""
        data[valid_mask] = column.data
        missing_mask[valid_mask] = False if column.missing_mask is None else column.missing_mask
        column = TypedColumn(data, missing_mask)
    axes = (0, *(axis + 1 for axis in permutation or range(len(shape))))
    return column.map_arrays(lambda flat: flat.reshape(row_count, *shape).transpose(axes))


def convert_ragged_array(array: Any, column_name: str, locate_row: RowLocator) -> TypedColumn:
    """Convert a list array whose rows differ in length. A null list becomes an empty row."""
    array = getattr(array, "storage", array)
    sizes = np.nan_to_num(convert_to_typed_column(array.value_lengths()).to_floats()).astype(int)
    points, column = array.flatten(), TypedColumn(np.empty(0))

    def locate_point(index: int) -> str:
        return locate_row(int(np.searchsorted(np.cumsum(sizes), index, side="right")))

    if len(points) and (shape := infer_row_shape(points)):
        hint = "Under `variable_size`, only the outermost lists may differ in length."
        column = convert_list_array(points, shape, column_name, locate_point, hint)
    elif len(points):
        column = convert_to_typed_column(points)
    if column.data.dtype.kind not in "biuf":
        raise InputError(
            f"{locate_row(0)}: column '{column_name}' has type {array.type}, but `variable_size` "
            "requires lists of numbers.",
            code="table-unsupported-type",
        )
    rows = RaggedArray(column.to_floats(), sizes).to_rows()
    return TypedColumn(np.fromiter(rows, object, len(rows)), is_ragged=True)


def is_ragged_type(arrow_type: Any) -> bool:
    """A tensor type has a fixed shape, so it can only be padded."""
    return is_list_type(arrow_type) and not hasattr(arrow_type, "shape")


def _decode_dictionary(array: Any) -> Any:
    """Arrow cannot decode string views, which Polars uses."""
    if not pa.types.is_string_view(array.type.value_type):
        return array.dictionary_decode()
    return array.dictionary.cast(pa.large_string()).take(array.indices)


def _convert_dictionary(array: Any, stored_type: StoredType) -> Categorical:
    """Convert a dictionary array, dropping the entries that its rows do not use."""
    codes, dictionary = convert_to_typed_column(array.indices).data, array.dictionary
    used_mask = np.bincount(codes.astype(np.intp), minlength=len(dictionary)) > 0
    if not used_mask.all():
        bitmap = pa.py_buffer(np.packbits(used_mask, bitorder="little"))
        mask = pa.Array.from_buffers(pa.bool_(), len(used_mask), [None, bitmap])
        dictionary = dictionary.filter(mask)
        codes = (np.cumsum(used_mask, dtype=np.int32) - 1)[codes]
    values = dictionary.to_pylist()
    if dictionary.null_count:
        values = [np.nan if value is None else value for value in values]
    return Categorical.from_values(values, codes, stored_type)


def _get_numpy_dtype(arrow_type: Any) -> str | None:
    if pa.types.is_timestamp(arrow_type):  # with a time zone, the stored values are UTC
        return f"M8[{arrow_type.unit}]"
    if pa.types.is_duration(arrow_type):
        return f"m8[{arrow_type.unit}]"
    if pa.types.is_floating(arrow_type):
        return f"f{arrow_type.byte_width}"
    if pa.types.is_integer(arrow_type):
        return f"{'i' if pa.types.is_signed_integer(arrow_type) else 'u'}{arrow_type.byte_width}"
    return None


def _get_null_mask(array: Any) -> BoolArray | None:
    return ~_unpack_bitmap(array.buffers()[0], array) if array.null_count else None


def _unpack_bitmap(buffer: Any, array: Any) -> BoolArray:
    bits = np.unpackbits(np.frombuffer(buffer, np.uint8), bitorder="little")
    return bits[array.offset : array.offset + len(array)].view(np.bool_)
