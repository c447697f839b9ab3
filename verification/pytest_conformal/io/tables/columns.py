"""Resolve the columns that a spec requests to indices in a file's header."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from pytest_conformal.arrays import Axis
from pytest_conformal.errors import InputError, format_list, suggest_name
from pytest_conformal.io.names import extract_unit, match_names, normalize_name, strip_unit


@dataclass(frozen=True)
class ColumnRequest:
    """The columns to read, by their names in the spec."""

    numeric: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    numeric_or_categorical: tuple[str, ...] = ()  # numeric if the column contains numbers
    optional: frozenset[str] = frozenset()
    patterns: Mapping[str, str] = field(default_factory=dict)  # for arrays in numbered columns
    row_dimensions: tuple[str, ...] = ()
    outputs: frozenset[str] = frozenset()  # the labels and stored predictions in `numeric`
    variable_size: frozenset[str] = frozenset()
    defers_categoricals: bool = False  # see `Batch.deferred`

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(
            dict.fromkeys((*self.numeric, *self.categorical, *self.numeric_or_categorical))
        )

    def resolve_columns(
        self, header: Sequence[str], location: str, is_numeric: Callable[[int], bool]
    ) -> ColumnSelection:
        """Determine the index in `header` and the type of each requested column."""
        stacks = {
            name: stack
            for name, pattern in self.patterns.items()
            if name in self.numeric and (stack := _match_column_pattern(pattern, header, location))
        }
        unstacked_names = tuple(name for name in self.numeric if name not in stacks)
        indices = replace(self, numeric=unstacked_names)._find_indices(header, location)
        numeric = {name: indices[name] for name in unstacked_names if name in indices}
        categorical = {name: indices[name] for name in self.categorical if name in indices}
        for name in self.numeric_or_categorical:
            if name in indices:
                (numeric if is_numeric(indices[name]) else categorical)[name] = indices[name]
        selection = ColumnSelection(numeric, categorical, stacks, self.defers_categoricals)
        return selection.with_units(lambda index: extract_unit(header[index]))

    def require_dimension_columns(self, header: Sequence[str], location: str) -> None:
        """In a format without dimensions, each of `row_dimensions` must be a column."""
        indices = match_names(self.row_dimensions, header, location, "column")
        if missing_names := [name for name in self.row_dimensions if name not in indices]:
            raise InputError(
                f"{location} has no dimension '{missing_names[0]}'. Remove `rows` for this table.",
                code="table-missing-dimension",
            )

    def _find_indices(self, header: Sequence[str], location: str) -> dict[str, int]:
        """Map each name to its index in `header`. Only optional names may be absent."""
        indices = match_names(self.names, header, location, "column")
        if "index" in self.names and "index" not in indices and "" in header:
            indices["index"] = header.index("")  # pandas' name for an unnamed index
        for name in self.names:
            if name not in indices and name not in self.optional:
                hint = self._suggest_column(name, header, set(indices.values()))
                raise InputError(
                    f"{location}: there is no column '{name}'. {hint}", code="table-missing-column"
                )
        return indices

    def _suggest_column(self, name: str, header: Sequence[str], used_indices: set[int]) -> str:
        unused_names = [
            column for index, column in enumerate(header) if column and index not in used_indices
        ]
        variants = [column for column in header if normalize_name(column) == normalize_name(name)]
        hint = suggest_name(name, variants or unused_names) or "Add it, or remove it from the spec."
        if name in self.patterns:
            return f"No column matches '{self.patterns[name]}', where * is a number. {hint}"
        if "" in header:
            return f"{hint} The unnamed column is available as 'index'."
        return hint


@dataclass(frozen=True)
class ColumnStack:
    """Numbered columns that form one array, with an axis for each `*` in their pattern."""

    indices: list[int]
    axes: tuple[Axis, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis.coordinates or ()) for axis in self.axes)


@dataclass(frozen=True)
class ColumnSelection:
    """A mapping from the names in the spec to column indices in one file."""

    numeric: dict[str, int]
    categorical: dict[str, int]
    stacks: dict[str, ColumnStack]
    defers_categoricals: bool
    units: dict[str, str] = field(default_factory=dict)

    @property
    def numeric_indices(self) -> list[int]:
        stacked_indices = (index for stack in self.stacks.values() for index in stack.indices)
        return list(dict.fromkeys((*self.numeric.values(), *stacked_indices)))

    @property
    def indices(self) -> list[int]:
        return list(dict.fromkeys((*self.numeric_indices, *self.categorical.values())))

    @property
    def stack_sizes(self) -> list[int]:
        return [len(stack.indices) for stack in self.stacks.values()]

    def select_names(self, names: Collection[str] | None) -> Self:
        """None selects every column."""
        if names is None:
            return self
        return replace(
            self,
            numeric={name: index for name, index in self.numeric.items() if name in names},
            categorical={name: index for name, index in self.categorical.items() if name in names},
            stacks={name: stack for name, stack in self.stacks.items() if name in names},
        )

    def get_names_by_index(self, names: Collection[str]) -> dict[int, str]:
        """Return those of `names` that are single numeric columns."""
        return {index: name for name, index in self.numeric.items() if name in names}

    def get_numeric_indices(self, name: str) -> list[int]:
        if name in self.stacks:
            return self.stacks[name].indices
        return [self.numeric[name]] if name in self.numeric else []

    def with_units(self, get_unit: Callable[[int], str]) -> Self:
        """Add the non-empty units that `get_unit` returns for the numeric columns' indices."""
        indices = self.numeric | {name: stack.indices[0] for name, stack in self.stacks.items()}
        units = {name: unit for name, index in indices.items() if (unit := get_unit(index))}
        return replace(self, units=self.units | units)

    def get_axes(self, name: str) -> tuple[Axis, ...]:
        stack = self.stacks.get(name)
        return stack.axes if stack and len(stack.indices) > 1 else ()


def _match_column_pattern(pattern: str, header: Sequence[str], location: str) -> ColumnStack | None:
    if "*" not in pattern:
        return None
    expression = r"(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)".join(map(re.escape, pattern.split("*")))
    indices_by_cell: dict[tuple[float, ...], int] = {}
    for flags in (re.ASCII, re.ASCII | re.IGNORECASE):
        regex = re.compile(expression, flags)
        for index, name in enumerate(header):
            if match := regex.fullmatch(name.strip()) or regex.fullmatch(strip_unit(name)):
                first_index = indices_by_cell.setdefault(tuple(map(float, match.groups())), index)
                if first_index != index:
                    raise InputError(
                        f"{location}: '{header[first_index]}' and '{name}' are the same cell of "
                        f"'{pattern}'. Rename one of them.",
                        code="table-duplicate-cell",
                    )
        if indices_by_cell:
            break
    else:
        return None
    axes = tuple(
        Axis(None, tuple(sorted(set(coordinates))), None)
        for coordinates in zip(*indices_by_cell, strict=True)
    )
    stack = ColumnStack([indices_by_cell[cell] for cell in sorted(indices_by_cell)], axes)
    if math.prod(stack.shape) != len(indices_by_cell):
        raise InputError(
            f"{location}: the {len(indices_by_cell):,} columns that match '{pattern}' do not fill "
            f"a grid of shape ({format_list(map(str, stack.shape))}). Add the missing columns, "
            "and leave them empty if they are masked.",
            code="table-incomplete-grid",
        )
    return stack
