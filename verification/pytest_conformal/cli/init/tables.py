"""The tables that are passed to `init`: their rows, and the role of each."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from copy import replace
from dataclasses import dataclass, field
from functools import cached_property
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_conformal.arrays import BoolArray
from pytest_conformal.categories import BOOLEAN_VALUES, canonicalize
from pytest_conformal.category_arrays import format_categories
from pytest_conformal.errors import InputError, format_list
from pytest_conformal.io.files import expand_patterns, format_path
from pytest_conformal.io.remote import TablePath
from pytest_conformal.io.tables import Categorical, ColumnRequest, open_table, read_column_names

type ColumnArrays = dict[str, NDArray[Any]]  # floats or strings; a missing value is NaN in both

_MAX_SAMPLE_ROW_COUNT = 2_000
# The prefixes of a split column's values, in order of precedence.
_ROLE_PREFIXES = {
    "training": ("train",),
    "calibration": ("cal", "val", "dev"),
    "test": ("test", "hold"),
}


@dataclass
class TableProfile:
    """Statistics of a table that do not depend on the model's residuals."""

    row_count: int = 0
    group_names: set[str] = field(default_factory=set)
    # By column name, one row in which that column is missing.
    incomplete_rows: dict[str, ColumnArrays] = field(default_factory=dict)


@dataclass(frozen=True)
class TableSelection:
    """The rows of the files that match `patterns`, optionally filtered by a split column."""

    patterns: Sequence[str]
    row_dimensions: tuple[str, ...]
    split_column: str | None = None
    split_values: Sequence[str] = ()

    @cached_property
    def paths(self) -> list[TablePath]:
        return expand_patterns(self.patterns, Path.cwd())

    @cached_property
    def column_names(self) -> list[str]:
        """The columns that all files have."""
        first_header, *other_headers = map(read_column_names, self.paths)
        return [name for name in first_header if all(name in header for header in other_headers)]

    def resolve_column_names(self, names: tuple[str, ...]) -> set[str]:
        """Return the header's spelling of `names`. Raise an InputError if any is absent."""
        selection = ColumnRequest(categorical=names).resolve_columns(
            self.column_names, format_path(self.paths[0]), is_numeric=lambda _: False
        )
        return {self.column_names[index] for index in selection.indices}

    def read_sample(self, request: ColumnRequest) -> ColumnArrays:
        """Return evenly spaced rows of the first batch."""
        return {
            name: values[:: ceil(len(values) / _MAX_SAMPLE_ROW_COUNT)]
            for name, values in next(self.iter_batches(request)).items()
        }

    def compute_profile(
        self, request: ColumnRequest, group_column: str | None, nullable_names: Sequence[str] = ()
    ) -> TableProfile:
        """Count only the rows that have no missing value outside `nullable_names`."""
        profile = TableProfile()
        categorical = (*request.categorical, group_column) if group_column else request.categorical
        for batch in self.iter_batches(ColumnRequest(request.numeric, categorical)):
            missing_masks = {name: compute_missing_mask(batch[name]) for name in request.names}
            for column, mask in missing_masks.items():
                if mask.any():
                    row = {name: values[[mask.argmax()]] for name, values in batch.items()}
                    profile.incomplete_rows[column] = row
            dropped_masks = [
                mask & (name not in nullable_names) for name, mask in missing_masks.items()
            ]
            retained_mask = ~np.any(dropped_masks, axis=0)
            profile.row_count += int(retained_mask.sum())
            if group_column:
                profile.group_names.update(format_categories(batch[group_column][retained_mask]))
        return profile

    def iter_batches(self, request: ColumnRequest) -> Iterator[ColumnArrays]:
        split_columns = (self.split_column,) if self.split_column else ()
        split_values = {canonicalize(value) for value in self.split_values}
        categorical = (*request.categorical, *split_columns)
        request = replace(request, categorical=categorical, row_dimensions=self.row_dimensions)
        for path in self.paths:
            for batch in open_table(path, request).iter_batches():
                selected_mask = np.ones(batch.row_count, bool)
                if self.split_column:
                    splits = batch.categoricals[self.split_column]
                    matches = [canonicalize(name) in split_values for name in splits.names]
                    selected_mask = np.array(matches)[splits.codes]
                arrays = {
                    name: _convert_categorical(column, parse_booleans=name not in categorical)
                    for name, column in batch.categoricals.items()
                } | batch.numbers
                if selected_mask.any():
                    yield {name: values[selected_mask] for name, values in arrays.items()}


def _convert_categorical(column: Categorical, *, parse_booleans: bool) -> NDArray[Any]:
    if parse_booleans and {name.lower() for name in column.names} <= {"", *BOOLEAN_VALUES}:
        values = [BOOLEAN_VALUES.get(name.lower(), np.nan) for name in column.names]
        return np.array(values)[column.codes]
    return column.to_objects()


def compute_missing_mask(values: NDArray[Any]) -> BoolArray:
    """An array is missing only if all of its cells are NaN. Otherwise it is a masked array."""
    if values.dtype == object:
        return np.asarray(format_categories(values) == "")
    return np.asarray(np.isnan(values).reshape(len(values), -1).all(axis=1))


def resolve_tables(options: Namespace) -> dict[str, TableSelection]:
    """Return the tables by role. With `--data`, a role's option names split column values."""
    arguments: dict[str, list[str]] = {role: getattr(options, role) for role in _ROLE_PREFIXES}
    split_column, row_dimensions = options.split_column, tuple(options.rows)
    if not (options.data or split_column) and arguments["calibration"] and arguments["test"]:
        all_patterns = [pattern for patterns in arguments.values() for pattern in patterns]
        expand_patterns(all_patterns, Path.cwd())  # raises if a file has two roles
        return {
            role: TableSelection(patterns, row_dimensions)
            for role, patterns in arguments.items()
            if patterns
        }
    if not (options.data and split_column):
        raise InputError(
            "pass either --calibration and --test, or --data and --split-column.",
            code="init-missing-option",
        )
    table = TableSelection(options.data, row_dimensions)
    return {
        role: replace(table, split_column=split_column, split_values=values)
        for role, values in _assign_split_values(table, split_column, arguments).items()
        if values
    }


def _assign_split_values(
    table: TableSelection, split_column: str, explicit: dict[str, list[str]]
) -> dict[str, list[str]]:
    """Return the values of `split_column` by role: the `explicit` ones, or else by prefix."""
    batches = table.iter_batches(ColumnRequest(categorical=(split_column,)))
    arrays = (batch[split_column] for batch in batches)
    values = sorted({value for array in arrays for value in array[~compute_missing_mask(array)]})
    unassigned = [
        value for value in values if not any(value in names for names in explicit.values())
    ]
    assigned = {}
    for role, prefixes in _ROLE_PREFIXES.items():
        candidates = (
            [value for value in unassigned if value.lower().startswith(prefix)]
            for prefix in prefixes
        )
        assigned[role] = explicit[role] or next((c for c in candidates if len(c) == 1), [])
        if not set(assigned[role]) <= set(values) or not (assigned[role] or role == "training"):
            raise InputError(
                f"cannot identify the {role} rows: '{split_column}' contains "
                f"{format_list(values, 20)}. Pass one of these as --{role} VALUE. The calibration "
                "and test rows must be disjoint, and held out from training.",
                code="init-unknown-split",
            )
    used_values = [value for role_values in assigned.values() for value in role_values]
    if duplicates := [value for value in used_values if used_values.count(value) > 1]:
        raise InputError(
            f"the value '{duplicates[0]}' of '{split_column}' is listed twice. "
            "Assign each value to one role.",
            code="init-duplicate-split",
        )
    return assigned
