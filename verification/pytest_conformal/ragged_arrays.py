"""Rows whose first axis differs in length, stored without padding."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pytest_conformal.errors import InputError

VARIABLE_SIZE_HINT = "If the size differs from row to row, give the column `variable_size: true`."

type _Integers = NDArray[np.integer[Any]]


class RaggedArray:
    """Row i is the next `sizes[i]` points of `values`, whose shape is (points, *point_shape)."""

    def __init__(self, values: NDArray[Any], sizes: _Integers) -> None:
        self.values, self.sizes = values, sizes
        self.starts = np.cumsum(sizes) - sizes

    @classmethod
    def from_padded(cls, padded: NDArray[Any]) -> Self:
        """Remove the trailing points that are entirely NaN from (rows, points, *point_shape)."""
        present_mask = ~np.isnan(padded).all(axis=tuple(range(2, padded.ndim)))
        positions = np.arange(1, padded.shape[1] + 1)
        sizes = (present_mask * positions).max(axis=1, initial=0)
        return cls(padded[positions <= sizes[:, None]], sizes)

    @classmethod
    def from_rows(cls, rows: Sequence[NDArray[Any]], describe_row: Callable[[int], str]) -> Self:
        """Concatenate arrays that have at least one axis. NaN padding is removed from them too."""
        point_shape = next((row.shape[1:] for row in rows if len(row)), ())
        for index, row in enumerate(rows):
            if len(row) and row.shape[1:] != point_shape:
                raise InputError(
                    f"{describe_row(index)} has the shape {row.shape}, but an earlier row has "
                    f"points of shape {point_shape}. Only the first axis may differ.",
                    code="variable-size-shape-mismatch",
                )
        rows = [
            cls.from_padded(row[None]).values if row.size and math.isnan(row.item(-1)) else row
            for row in rows
        ]
        values = np.concatenate([np.empty((0, *point_shape)), *filter(len, rows)])
        return cls(values, np.array(list(map(len, rows))))

    @property
    def point_shape(self) -> tuple[int, ...]:
        return self.values.shape[1:]

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, rows: _Integers) -> RaggedArray:
        return RaggedArray(self.values[self.get_point_indices(rows)], self.sizes[rows])

    def get_point_indices(self, rows: _Integers) -> _Integers:
        """Return the indices in `values` of the points of `rows`."""
        sizes = self.sizes[rows]
        shifts = self.starts[rows] - (np.cumsum(sizes) - sizes)
        return np.asarray(np.arange(sizes.sum()) + np.repeat(shifts, sizes))

    def to_rows(self) -> list[NDArray[Any]]:
        """Return a view of each row."""
        bounds = zip(self.starts.tolist(), self.sizes.tolist(), strict=True)
        return [self.values[start : start + size] for start, size in bounds]

    def flatten_points(self) -> RaggedArray:
        """Make each value a point of its own."""
        return RaggedArray(self.values.reshape(-1), self.sizes * math.prod(self.point_shape))

    def reduce_rows(self, ufunc: np.ufunc, empty_value: Any = 0) -> NDArray[Any]:
        """Reduce all values of each row. A row without points gives `empty_value`."""
        flat = self.flatten_points()
        nonempty_mask = flat.sizes > 0
        reduced = ufunc.reduceat(flat.values, flat.starts[nonempty_mask])
        result = np.full(len(self), empty_value, reduced.dtype)
        result[nonempty_mask] = reduced
        return result

    def compute_means(self) -> NDArray[Any]:
        return np.asarray(self.reduce_rows(np.add) / self.flatten_points().sizes)

    def compute_extremes(self) -> NDArray[Any]:
        """Return each row's minimum and maximum, which are NaN if it is empty or has a NaN."""
        return np.column_stack([self.reduce_rows(f, np.nan) for f in (np.minimum, np.maximum)])


def format_size_column(name: str) -> str:
    """Return the name under which the number of points of the column `name` is tested."""
    return f"size of {name}"
