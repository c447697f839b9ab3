"""Determine which axes of a store's arrays index rows, and read blocks of rows along them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, product

import numpy as np

from pytest_conformal.errors import InputError, suggest_name
from pytest_conformal.io.tables.stores import Slices, Variable
from pytest_conformal.io.tables.typed_columns import TypedColumn

type RowAxes = tuple[int | None, ...]  # a variable's axis for each row dimension, if it has one


@dataclass(frozen=True)
class RowLayout:
    """The rows are the Cartesian product of the row dimensions, in row-major order."""

    lengths: tuple[int, ...]
    axes: dict[str, RowAxes]

    def get_cell_axes(self, path: str, variable: Variable) -> list[int]:
        return [axis for axis in range(len(variable.shape)) if axis not in self.axes[path]]

    def iter_blocks(self, max_row_count: int) -> Iterator[Slices]:
        """Yield slices of the row dimensions that select consecutive rows, in order."""
        steps: list[int] = []
        for length in reversed(self.lengths):
            steps.insert(0, max(1, min(length, max_row_count)))
            max_row_count //= max(1, length)
        return product(
            *(
                [slice(start, min(start + step, length)) for start in range(0, length, step)]
                for length, step in zip(self.lengths, steps, strict=True)
            )
        )

    def read_block(self, path: str, variable: Variable, block: Slices) -> TypedColumn:
        """Return shape `(row_count, *cell_shape)`, broadcast along absent row dimensions."""
        row_axes, cell_axes = self.axes[path], self.get_cell_axes(path, variable)
        row_slices = {
            axis: rows for axis, rows in zip(row_axes, block, strict=True) if axis is not None
        }
        cell_shape = [variable.shape[axis] for axis in cell_axes]
        block_shape = [rows.stop - rows.start for rows in block]
        stored_shape = [
            1 if axis is None else size for axis, size in zip(row_axes, block_shape, strict=True)
        ]
        slices = tuple(
            row_slices.get(axis, slice(0, size)) for axis, size in enumerate(variable.shape)
        )
        return variable.read_slices(slices).map_arrays(
            lambda data: np.broadcast_to(
                data.transpose([*row_slices, *cell_axes]).reshape(stored_shape + cell_shape),
                block_shape + cell_shape,
            ).reshape(-1, *cell_shape)
        )


def count_block_rows(block: Slices) -> int:
    return math.prod(rows.stop - rows.start for rows in block)


def infer_row_layout(
    variables: Mapping[str, Variable], location: str, allows_row_vectors: bool
) -> RowLayout:
    """Use the first axis, unless dimension names or an unnamed `(1, n)` indicate another."""
    if not variables:
        return RowLayout((0,), {})
    data_variables = [
        variable for path, variable in variables.items() if variable.dimensions != (path,)
    ]
    reference = min(data_variables or variables.values(), key=lambda variable: len(variable.shape))
    has_single_row = any(math.prod(variable.shape) == 1 for variable in variables.values())
    dimension = reference.dimensions[0] if reference.dimensions else None
    related_dimensions = {
        name
        for variable in variables.values()
        if dimension in variable.dimensions
        for name, size in zip(variable.dimensions, variable.shape, strict=True)
        if name and size > 1
    }
    axes, lengths = {}, {}
    for path, variable in variables.items():
        shape = variable.shape
        if not shape:
            raise InputError(
                f"{location}: '{path}' is a scalar. {_suggest_layout_fix(variables)}",
                code="table-scalar-column",
            )
        if dimension and dimension in variable.dimensions:
            axis = variable.dimensions.index(dimension)
        elif dimension and related_dimensions & {*variable.dimensions}:
            raise InputError(
                f"{location}: '{path}' does not have the row dimension '{dimension}'. "
                f"{_suggest_layout_fix(variables)}",
                code="table-dimension-mismatch",
            )
        elif any(variable.dimensions):
            axis = 0
        elif allows_row_vectors and not has_single_row and max(shape) == math.prod(shape):
            axis = shape.index(max(shape))
        else:
            axis = 0
        axes[path], lengths[path] = (axis,), shape[axis]
    first_path = next(iter(variables))
    for path, length in lengths.items():
        if length != lengths[first_path]:
            raise InputError(
                f"{location}: '{path}' has {length:,} rows, but '{first_path}' has "
                f"{lengths[first_path]:,} (shapes {variables[path].shape} and "
                f"{variables[first_path].shape}). {_suggest_layout_fix(variables)}",
                code="table-length-mismatch",
            )
    return RowLayout((lengths[first_path],), dict(axes))


def build_layout_from_dimensions(
    variables: Mapping[str, Variable], row_dimensions: tuple[str, ...], location: str
) -> RowLayout:
    """`variables` must include the coordinates of `row_dimensions` that the file contains."""
    if any(any(variable.dimensions) for variable in variables.values()):
        dimensions = {path: variable.dimensions for path, variable in variables.items()}
    else:
        dimensions = _infer_dimensions_from_lengths(variables, row_dimensions, location)
    all_names = [name for name in chain.from_iterable(dimensions.values()) if name]
    lengths: dict[str, int] = {}
    for path, variable in variables.items():
        if math.prod(variable.shape) > 1 and not any(dimensions[path]) and all_names:
            raise InputError(
                f"{location}: '{path}' has no named dimension. Name its axes.",
                code="table-unnamed-dimensions",
            )
        for name, length in zip(dimensions[path], variable.shape, strict=False):
            if name in row_dimensions and lengths.setdefault(name, length) != length:
                raise InputError(
                    f"{location}: '{path}' has {length:,} values along '{name}', but other "
                    f"variables have {lengths[name]:,}. Write the file again.",
                    code="table-length-mismatch",
                )
    for name in row_dimensions:
        if name not in lengths:
            hint = suggest_name(name, all_names)
            raise InputError(
                f"{location}: no column has the dimension '{name}'. {hint}".strip(),
                code="table-missing-dimension",
            )
    _raise_if_grids_differ(variables, dimensions, row_dimensions, location)
    axes = {
        path: tuple(names.index(name) if name in names else None for name in row_dimensions)
        for path, names in dimensions.items()
    }
    return RowLayout(tuple(lengths[name] for name in row_dimensions), axes)


def _raise_if_grids_differ(
    variables: Mapping[str, Variable],
    dimensions: Mapping[str, tuple[str | None, ...]],
    row_dimensions: tuple[str, ...],
    location: str,
) -> None:
    """A variable that lacks a row dimension may have only the axes of those that lack none.

    Any other axis may be a different grid for the same quantity, and not an array for each row.
    """
    axes = {
        path: list(zip(dimensions[path], variable.shape, strict=False))
        for path, variable in variables.items()
    }
    absent_names = {
        path: [name for name in row_dimensions if name not in dimensions[path]] for path in axes
    }
    shared_axes = {axis for path in axes if not absent_names[path] for axis in axes[path]}
    for path in axes:
        for name, length in axes[path]:
            if length > 1 and name not in row_dimensions and (name, length) not in shared_axes:
                actual = f"the dimension '{name}'" if name else f"an axis of length {length:,}"
                quoted_names = [f"'{absent_name}'" for absent_name in absent_names[path]]
                expected = " or ".join(quoted_names)
                raise InputError(
                    f"{location}: '{path}' has {actual}, but not the row dimension {expected}. "
                    f"Interpolate it onto {expected}. If each row needs the whole array, "
                    f"broadcast it along {' and '.join(quoted_names)}.",
                    code="table-dimension-mismatch",
                )


def _infer_dimensions_from_lengths(
    variables: Mapping[str, Variable], row_dimensions: tuple[str, ...], location: str
) -> dict[str, tuple[str | None, ...]]:
    """In a file without dimension names, identify each axis by the length of its coordinates."""
    names_by_length = {
        math.prod(variable.shape): base_name
        for path, variable in variables.items()
        if (base_name := path.rpartition("/")[2]) in row_dimensions
    }
    dimensions = {
        path: tuple(map(names_by_length.get, variable.shape))
        for path, variable in variables.items()
    }
    is_ambiguous = any(
        names.count(name) > 1 for names in dimensions.values() for name in row_dimensions
    )
    if len(names_by_length) < len(row_dimensions) or is_ambiguous:
        raise InputError(
            f"{location} has no dimension names, and the lengths of its axes do not identify "
            f"`rows: [{', '.join(row_dimensions)}]`. Save it as netCDF, or remove `rows`.",
            code="table-unnamed-dimensions",
        )
    return dimensions


def _suggest_layout_fix(variables: Mapping[str, Variable]) -> str:
    names = max((variable.dimensions for variable in variables.values()), key=len)
    if len(names) > 1 and all(names):
        return f"To read each grid point as a row, write `rows: [{', '.join(map(str, names))}]`."
    return "Save columns of the same length, with the rows along the first axis."
