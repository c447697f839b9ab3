"""Validate and convert the `coordinates` argument of `Record.draws` and `Record.sample`."""

from typing import Any

import numpy as np

from pytest_conformal.arrays import FloatArray
from pytest_conformal.conformal.error_sample import ErrorSample, HoldMode
from pytest_conformal.errors import InputError, format_list
from pytest_conformal.serving.conversion import get_column_names, to_floats


def parse_coordinates(
    coordinates: Any, shape: tuple[int, ...], held: HoldMode, error_sample: ErrorSample
) -> dict[str, FloatArray]:
    """Return each coordinate, broadcast to `shape` and flattened."""
    names = () if coordinates is None else get_column_names(coordinates)
    if names is None:
        raise InputError(
            "coordinates must be a mapping by column name, such as {'radius': values}, but has "
            f"the type {type(coordinates).__name__}.",
            code="serving-invalid-coordinates",
        )
    names, stored_names = list(names), list(error_sample.coordinates)
    if names and held != "run":
        raise InputError(
            f"coordinates requires held='run', but held is {held!r}.",
            code="serving-invalid-coordinates",
        )
    if held == "run" and stored_names and not names:
        raise InputError(
            f"held='run' requires coordinates, because the record stores its errors by "
            f"{format_list(stored_names)}. Pass coordinates={{{stored_names[0]!r}: values}}.",
            code="serving-missing-coordinates",
        )
    if unknown_names := [name for name in names if name not in stored_names]:
        raise InputError(
            f"coordinates has {unknown_names[0]!r}, but the record stores "
            f"{format_list(stored_names) if stored_names else 'no coordinates'}. Correct the "
            "name, or add it to `calibration.coordinates` and approve again.",
            code="serving-unknown-coordinate",
        )
    return {name: _parse_column(coordinates[name], name, shape) for name in names}


def _parse_column(column: Any, name: str, shape: tuple[int, ...]) -> FloatArray:
    values = np.asarray(to_floats(column), float)
    try:
        values = np.broadcast_to(values, shape).ravel()
    except ValueError:
        raise InputError(
            f"coordinates[{name!r}] has the shape {values.shape}, which does not broadcast to "
            f"the states' shape {shape}.",
            code="serving-shape-mismatch",
        ) from None
    if not np.isfinite(values).all():
        raise InputError(
            f"coordinates[{name!r}] must be finite, but holds {values[~np.isfinite(values)][0]}.",
            code="serving-invalid-coordinates",
        )
    return values
