"""The inputs for which intervals are valid: complete, in the domain, and accepted by the guard."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from operator import and_

import msgspec
import numpy as np

from pytest_conformal.arrays import BoolArray, FloatArray, InputArrays
from pytest_conformal.categories import parse_number
from pytest_conformal.category_arrays import factorize_objects, get_stored_type
from pytest_conformal.conformal.backend import (
    Array,
    convert_like,
    get_namespace,
    is_missing_category,
    is_non_numpy_array,
    reduce_all_cells,
)
from pytest_conformal.conformal.binning import UNKNOWN_BIN, Binning
from pytest_conformal.conformal.grid import Grid
from pytest_conformal.conformal.limits import Limits, is_within

type Columns = Mapping[str, Array]  # by name; axis 0 indexes rows
_GUARD_LITERALS = {"true": 1, "t": 1, "yes": 1, "y": 1, "false": 0, "f": 0, "no": 0, "n": 0}


class InputKind(msgspec.Struct, frozen=True):
    is_category: bool = False
    allows_missing: bool = msgspec.field(default=False, name="allows_gaps")
    grid: Grid = msgspec.field(default_factory=Grid)
    unit: str | None = None
    categories: tuple[str, ...] = ()  # observed in the labelled tables
    is_closed: bool = False  # no split tested an unseen category, so unseen ones are excluded
    is_typed: bool = False  # else the tables were text, and a caller's strings are parsed as fields

    @property
    def is_plain(self) -> bool:
        """Whether the input is a scalar number with no unit and no missing values."""
        return not (self.is_category or self.allows_missing or self.grid.shape or self.unit)


@dataclass(frozen=True)
class Guard:
    """A box, a boolean column or a Python function. At most one field is set."""

    box: dict[str, Limits] | None = None
    column: str | None = None
    function: Callable[[InputArrays], BoolArray] | None = None  # None if the caller passed none


@dataclass(frozen=True)
class ValidRegion:
    """Row masks over the available columns. A mask is None if no available column constrains it."""

    inputs: dict[str, InputKind]
    domain: dict[str, Limits] = field(default_factory=dict)
    guard: Guard | None = None

    def compute_accepted_mask(self, columns: Columns) -> Array | None:
        unbounded_columns = {
            name: values for name, values in columns.items() if name not in self.domain
        }
        return intersect_masks(
            [
                self.compute_guard_mask(columns),
                self.compute_complete_mask(unbounded_columns),
                self.compute_domain_mask(columns),
            ]
        )

    def compute_guard_mask(self, columns: Columns) -> Array | None:
        guard = self.guard
        if guard and guard.box:
            box_mask = self._compute_box_mask(guard.box, columns)
            return intersect_masks([box_mask, self.compute_complete_mask(columns)])
        if guard and guard.column and guard.column in columns:
            return columns[guard.column] == 1
        if guard and guard.function and columns.keys() >= self.inputs.keys():
            return guard.function({name: columns[name] for name in self.inputs})
        return None

    def compute_complete_mask(self, columns: Columns) -> Array | None:
        """Mask the rows with no disallowed missing value and no untested category."""
        return intersect_masks(
            self.compute_value_mask(name, columns[name]) for name in self.inputs if name in columns
        )

    def compute_value_mask(self, name: str, values: Array) -> Array | None:
        """Mask the rows in which the input `name` has an allowed value."""
        kind = self.inputs[name]
        if not kind.is_category:
            return self._compute_box_mask({name: (None, None)}, {name: values})
        missing_mask = is_missing_category(values)
        if kind.is_closed:
            known_mask = Binning(name, None, kind.categories).assign_bins(values) != UNKNOWN_BIN
            if not is_non_numpy_array(values) and get_stored_type(values):
                # To the model, a string in another spelling is another category.
                codes, distinct = factorize_objects(values)
                spellings = set(kind.categories)
                known_mask &= np.array(
                    [not isinstance(v, str) or v in spellings for v in distinct], bool
                )[codes]
            return known_mask | missing_mask if kind.allows_missing else known_mask
        return None if kind.allows_missing else ~missing_mask

    def compute_domain_mask(self, columns: Columns) -> Array | None:
        return self._compute_box_mask(self.domain, columns)

    def _compute_box_mask(self, box: Mapping[str, Limits], columns: Columns) -> Array | None:
        masks = []
        for name, limits in box.items():
            if name not in columns:
                continue
            kind, xp = self.inputs.get(name, InputKind()), get_namespace(columns[name])
            values = kind.grid.to_cells(columns[name]) if kind.grid.shape else columns[name]
            mask = is_within(values, limits)
            if kind.allows_missing:
                mask = mask | xp.isnan(values)
            masks.append(reduce_all_cells(mask) if kind.grid.shape else mask)
        return intersect_masks(masks)


def intersect_masks(masks: Iterable[Array | None]) -> Array | None:
    """Return the logical AND of the masks that are not None, or None if all are."""
    operands = [mask for mask in masks if mask is not None]
    if not operands:
        return None
    like = next(filter(is_non_numpy_array, operands), None)
    return reduce(and_, (mask if like is None else convert_like(mask, like) for mask in operands))


def parse_guard_values(values: Iterable[object]) -> FloatArray:
    """Parse the boolean spellings of a guard column as 1 or 0, and any other value as NaN."""
    texts = (str(value).strip().lower() for value in values)
    numbers = np.array(
        [_GUARD_LITERALS.get(text.strip("."), parse_number(text)) for text in texts], float
    )
    return np.where((numbers == 0) | (numbers == 1), numbers, np.nan)
