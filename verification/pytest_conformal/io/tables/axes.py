"""Convert a dimension's coordinates to an `Axis`, for a table and for a served array alike."""

from pytest_conformal.arrays import ABSOLUTE_TIME_UNIT, Axis
from pytest_conformal.io.tables.cf_conventions import Attributes, get_text_attribute
from pytest_conformal.io.tables.typed_columns import TypedColumn

COORDINATE_DTYPE_KINDS = "iufMm"


def build_axis(name: str, coordinates: TypedColumn, attributes: Attributes) -> Axis:
    """`coordinates` must be decoded. Times are converted to seconds."""
    unit = {"M": ABSOLUTE_TIME_UNIT, "m": "s"}.get(coordinates.data.dtype.kind)
    unit = unit or get_text_attribute(attributes, "units") or None
    return Axis(name, tuple(coordinates.to_floats().tolist()), unit)
