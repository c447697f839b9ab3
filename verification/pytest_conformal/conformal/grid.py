"""The cell layout of an array input or output. A scalar has one cell."""

import math
from collections.abc import Sequence

import msgspec
import numpy as np

from pytest_conformal.arrays import ABSOLUTE_TIME_UNIT, Axis, BoolArray, IntArray
from pytest_conformal.conformal.backend import Array, get_namespace, make_constant

_SPACING_TOLERANCE = 0.1  # of the distance to the nearest coordinate, for rounded coordinates
_SECONDS_BY_UNIT = {
    spelling: seconds
    for name, seconds in {"second": 1, "minute": 60, "hour": 3_600, "day": 86_400}.items()
    for spelling in (name, f"{name}s", "min" if name == "minute" else name[0])
}


class Grid(msgspec.Struct, frozen=True):
    shape: tuple[int, ...] = ()
    # Flat indices of the cells that a fixed mask keeps. None if there is no mask.
    unmasked_indices: IntArray | None = msgspec.field(default=None, name="unmasked")
    axes: tuple[Axis, ...] = ()
    # Set under `variable_size`: the shape after the first axis. `shape` is then () where each
    # value is a row of its own, and (2,) where a row is represented by its minimum and maximum.
    point_shape: tuple[int, ...] | None = None

    @property
    def is_variable(self) -> bool:
        return self.point_shape is not None

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of one row in a table, with -1 for an axis of variable size."""
        return self.shape if self.point_shape is None else (-1, *self.point_shape)

    def to_extremes_grid(self) -> Grid:
        return Grid((2,), point_shape=self.point_shape) if self.is_variable else self

    def to_point_grid(self) -> Grid:
        return Grid(point_shape=self.point_shape) if self.is_variable else self

    @classmethod
    def from_empty_mask(cls, empty_mask: BoolArray, axes: tuple[Axis, ...] = ()) -> Grid:
        """Mask the cells that have no value, unless no cell has one."""
        indices = np.flatnonzero(~empty_mask) if 0 < empty_mask.mean() < 1 else None
        return cls(empty_mask.shape, indices, axes)

    @property
    def cell_count(self) -> int:
        if self.unmasked_indices is None:
            return math.prod(self.shape)
        return len(self.unmasked_indices)

    def to_cells(self, values: Array) -> Array:
        """Convert from shape (rows, *shape) to (rows, cells)."""
        xp = get_namespace(values)
        flat_values = xp.reshape(values, (-1, math.prod(self.shape)))
        if self.unmasked_indices is None:
            return flat_values
        return xp.take(flat_values, make_constant(self.unmasked_indices, flat_values), axis=1)

    def from_cells(self, cells: Array) -> Array:
        """Convert from shape (rows, cells) to (rows, *shape), with NaN in the masked cells."""
        xp = get_namespace(cells)
        if self.unmasked_indices is not None:
            source_indices = np.full(math.prod(self.shape), self.cell_count)
            source_indices[self.unmasked_indices] = np.arange(self.cell_count)
            # A product with NaN would put NaN in the gradient of the first cell.
            padded_cells = xp.concat([cells, xp.full_like(cells[:, :1], math.nan)], axis=1)
            cells = xp.take(padded_cells, make_constant(source_indices, cells), axis=1)
        return xp.reshape(cells, (-1, *self.shape))

    def describe_mismatch(self, axes: Sequence[Axis]) -> str | None:
        """Describe how the `axes` of an array of this shape differ in order or coordinates.

        The result is a predicate that follows the column name in an error message.
        """
        actual_names = [axis.name or "" for axis in axes]
        expected_names = [axis.name or "" for axis in self.axes]
        if actual_names != expected_names and sorted(actual_names) == sorted(expected_names):
            return (
                f"has dimensions ({', '.join(actual_names)}), but the calibration data has "
                f"({', '.join(expected_names)}). Transpose it to that order."
            )
        for actual, expected in zip(axes, self.axes, strict=False):
            if actual.name == expected.name and (detail := _describe_offset(actual, expected)):
                return (
                    f"has different coordinates along {expected.name or 'its numbered columns'}: "
                    f"{detail}. Regrid it to the calibration coordinates, in the same order. If "
                    "cells correspond by index alone, remove the coordinates."
                )
        return None

    def describe_cell(self, cell_index: int) -> str:
        """Format a cell's location, with dimension names and coordinates if the file has them."""
        unmasked_indices = self.unmasked_indices
        flat_index = cell_index if unmasked_indices is None else int(unmasked_indices[cell_index])
        indices = [int(index) for index in np.unravel_index(flat_index, self.shape)]
        if not self.axes or not all(axis.name for axis in self.axes):
            return f"cell {', '.join(map(str, indices))}"
        return ", ".join(
            f"{axis.name} = {axis.coordinates[index] if axis.coordinates else index:.4g}"
            for axis, index in zip(self.axes, indices, strict=True)
        )


def _describe_offset(actual_axis: Axis, expected_axis: Axis) -> str | None:
    """Describe the worst coordinate if any differs. Only absolute times may start elsewhere."""
    actual = np.array(actual_axis.coordinates or ())
    expected = np.array(expected_axis.coordinates or ())
    if len(actual) != len(expected) or not len(expected):
        return None
    units = actual_axis.unit or "", expected_axis.unit or ""
    if set(units) <= _SECONDS_BY_UNIT.keys():  # a reader may have decoded only one of them
        actual = actual * _SECONDS_BY_UNIT[units[0]] / _SECONDS_BY_UNIT[units[1]]
    suffix = f" {expected_axis.unit}" if expected_axis.unit else ""
    if set(units) == {ABSOLUTE_TIME_UNIT}:
        actual, expected, suffix = actual - actual[0], expected - expected[0], " s from the start"
    steps = np.abs(np.diff(expected))
    spacings = np.minimum(np.append(steps, np.inf), np.append(np.inf, steps))
    if len(expected) > 1:
        tolerances = _SPACING_TOLERANCE * spacings
    else:
        tolerances = np.finfo(np.float32).eps * np.abs(expected)
    distances = np.abs(actual - expected)
    if not (distances > tolerances).any():
        return None
    index = int(np.argmax(np.where(distances > tolerances, distances, 0)))
    return (
        f"cell {index + 1:,} is at {actual[index]:g}, "
        f"but at {expected[index]:g}{suffix} in the calibration data"
    )
