"""Decode arrays by the CF conventions with xarray, and mask the missing values that it ignores."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_conformal.arrays import BoolArray
from pytest_conformal.io.tables.typed_columns import TypedColumn

type Attributes = Mapping[str, Any]

_PACKING_ATTRIBUTE_NAMES = ("scale_factor", "add_offset", "_Unsigned")
_ENCODING_ATTRIBUTE_NAMES = ("_FillValue", "missing_value", "dtype", *_PACKING_ATTRIBUTE_NAMES)
CF_ATTRIBUTE_NAMES = (
    *_ENCODING_ATTRIBUTE_NAMES,
    *("valid_range", "valid_min", "valid_max", "units", "calendar", "_Encoding"),
)
_NETCDF_FLOAT_FILL = 9.969209968386869e36  # marks unwritten elements, also in a converted file
_GREGORIAN_CALENDARS = ("", "standard", "gregorian", "proleptic_gregorian")


def get_text_attribute(attributes: Attributes, key: str) -> str:
    value = attributes.get(key, "")
    value = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
    return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()


def decode_array(
    raw: NDArray[Any], attributes: Attributes, storage_fill: Any = None
) -> TypedColumn:
    """Decode `raw`. `storage_fill` is the value of unwritten elements, or None."""
    if raw.dtype.kind not in "iuf":
        is_encoded = raw.dtype.kind == "S" and "_Encoding" in attributes
        return TypedColumn(_decode_with_xarray(raw, attributes) if is_encoded else raw)
    missing_mask = _find_invalid_values(raw, attributes, storage_fill)
    if not _is_encoded(attributes):
        return TypedColumn(raw, missing_mask)
    if missing_mask is not None and _is_time(attributes):  # a fill value would overflow
        valid_values = raw[~missing_mask]
        raw = np.where(missing_mask, valid_values[0] if valid_values.size else 0, raw)
    data = _decode_with_xarray(raw, attributes)
    if data.dtype.kind == "O":
        raise ValueError("it has times before 1582, or outside the range of numpy.datetime64")
    if data.dtype.kind in "Mm" and raw.dtype.kind == "f":
        data = _round_times(data, raw, attributes)
    is_packed = any(name in attributes for name in _PACKING_ATTRIBUTE_NAMES)
    if raw.dtype.kind in "iu" and data.dtype.kind == "f" and not is_packed:
        # xarray converts integers to floats to mask them, which would merge 64-bit ids.
        data, nan_mask = raw, np.isnan(data)
        missing_mask = nan_mask if missing_mask is None else nan_mask | missing_mask
    return TypedColumn(data, missing_mask)


def get_decoded_dtype(dtype: np.dtype[Any], attributes: Attributes) -> np.dtype[Any]:
    """Return a dtype of the same category as the decoded values: time, boolean or other."""
    if _is_absolute_time(attributes):
        return np.dtype("M8[us]")
    if _is_time(attributes):
        return np.dtype("m8[us]")
    return np.dtype(bool) if get_text_attribute(attributes, "dtype") == "bool" else dtype


def get_decoded_unit(attributes: Attributes) -> str:
    """Return the unit of the decoded values. Times have none, because they are converted."""
    return "" if _is_time(attributes) else get_text_attribute(attributes, "units")


def describe_unsupported_time(attributes: Attributes) -> str | None:
    """Return why a variable's times are not comparable with those of other tables, if so."""
    if not _is_absolute_time(attributes):
        return None
    calendar = get_text_attribute(attributes, "calendar").lower()
    if calendar not in _GREGORIAN_CALENDARS:
        return (
            f"has the calendar '{calendar}'. "
            "Convert it to the standard calendar with xarray's `convert_calendar`"
        )
    try:
        _compute_unit_microseconds(attributes)
    except ValueError:
        units = get_text_attribute(attributes, "units")
        return f"has units '{units}', which are ambiguous. Save it in days since a date"
    return None


def _decode_with_xarray(raw: NDArray[Any], attributes: Attributes) -> NDArray[Any]:
    import xarray as xr  # slow to import, and most plain HDF5 files do not need it

    encoding = {key: attributes[key] for key in CF_ATTRIBUTE_NAMES if key in attributes}
    for key in encoding.keys() & {"units", "calendar", "dtype", "_Encoding"}:
        encoding[key] = get_text_attribute(attributes, key)  # HDF5 attributes may be bytes
    if "_Unsigned" in encoding:  # netCDF4 accepts "True", which xarray would read as signed
        encoding["_Unsigned"] = get_text_attribute(attributes, "_Unsigned").lower()
    for key in encoding.keys() & {"_FillValue", "scale_factor", "add_offset"}:
        encoding[key] = np.ravel(encoding[key])[0]
    # Not `catch_warnings`, which is not thread-safe.
    warnings.filterwarnings("ignore", category=xr.SerializationWarning, module=__name__)
    dataset = xr.decode_cf(
        xr.Dataset({"values": ("index", raw.ravel(), encoding)}),
        decode_times=_is_absolute_time(attributes) and xr.coders.CFDatetimeCoder(None, "us"),
        decode_timedelta=_is_time(attributes),
        concat_characters=raw.dtype != "S1",
    )
    return np.asarray(dataset.variables["values"]).reshape(raw.shape)


def _find_invalid_values(
    raw: NDArray[Any], attributes: Attributes, storage_fill: Any
) -> BoolArray | None:
    """Mask unwritten elements and values outside the valid range. xarray reads both as data."""
    fills = [] if storage_fill is None or np.isnan(storage_fill).all() else [storage_fill]
    if raw.dtype.kind == "f" and raw.itemsize > 2:
        fills.append(_NETCDF_FLOAT_FILL)
    masks = [raw == fill for fill in fills]
    is_unsigned = get_text_attribute(attributes, "_Unsigned").lower() == "true"
    values = raw.view(raw.dtype.str.replace("i", "u")) if is_unsigned else raw
    limits = attributes.get(
        "valid_range", (attributes.get("valid_min"), attributes.get("valid_max"))
    )
    for limit, is_outside in zip(limits, (np.less, np.greater), strict=True):
        if limit is not None:
            # For float32 data, a float64 limit denotes the nearest float32.
            dtype = values.dtype if is_unsigned or raw.dtype.kind == "f" else np.float64
            with np.errstate(over="ignore"):
                masks.append(is_outside(values, np.ravel(limit).astype(dtype)[0]))
    masks = [mask for mask in masks if mask.any()]
    return np.asarray(np.any(masks, axis=0)) if masks else None


def _is_encoded(attributes: Attributes) -> bool:
    """A fill value of NaN needs no decoding, which would copy the array."""
    names = attributes.keys() & _ENCODING_ATTRIBUTE_NAMES
    has_only_nan_fill = names == {"_FillValue"} and np.isnan(attributes["_FillValue"]).all()
    return _is_time(attributes) or (bool(names) and not has_only_nan_fill)


def _is_absolute_time(attributes: Attributes) -> bool:
    """Units such as `seconds since breakdown` name no date, so such values stay numeric."""
    return bool(re.match(r"\w+ +since +-?\d", get_text_attribute(attributes, "units")))


def _is_time(attributes: Attributes) -> bool:
    """A label in seconds stays numeric: only xarray's `dtype` attribute marks a duration."""
    is_duration = get_text_attribute(attributes, "dtype").startswith("timedelta")
    return is_duration or _is_absolute_time(attributes)


def _compute_unit_microseconds(attributes: Attributes) -> float:
    time_attributes = {key: attributes[key] for key in attributes.keys() & {"units", "calendar"}}
    if not _is_absolute_time(attributes):
        time_attributes["dtype"] = "timedelta64[ns]"
    start, end = _decode_with_xarray(np.arange(2), time_attributes)
    return float(np.timedelta64(end - start) / np.timedelta64(1, "us"))


def _round_times(times: NDArray[Any], raw: NDArray[Any], attributes: Attributes) -> NDArray[Any]:
    """Round to microseconds, or to milliseconds if `raw` is too imprecise for that.

    Otherwise rounding error would give one time different group ids in different files.
    """
    resolutions = np.spacing(np.abs(raw)) * np.float64(_compute_unit_microseconds(attributes))
    kind = times.dtype.kind
    truncated = times.astype(f"{kind}8[us]")
    microseconds = truncated + (times - truncated >= np.timedelta64(500, "ns")).astype("m8[us]")
    milliseconds = (truncated + np.timedelta64(500, "us")).astype(f"{kind}8[ms]")
    return np.asarray(np.where(resolutions < 0.25, microseconds, milliseconds))
