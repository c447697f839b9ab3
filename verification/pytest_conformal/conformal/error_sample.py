"""A compact joint distribution of the signed errors, for Monte Carlo propagation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Literal

import numpy as np

from pytest_conformal.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    map_blocks,
    renumber_by_first_appearance,
    select_evenly_spaced,
    spill_rows,
    take_rows,
)
from pytest_conformal.conformal.backend import Array, convert_like, get_namespace, make_constant
from pytest_conformal.conformal.binning import group_rows_by_bin
from pytest_conformal.conformal.group_matching import (
    GroupLayout,
    match_by_coordinates,
    match_by_order,
)
from pytest_conformal.errors import InputError

# Within one draw: an independent error per row (False), one error for all rows (True), or the
# errors of one calibration group ("run").
HoldMode = bool | Literal["run"]
MAX_ROW_COUNT = 1_000
MAX_GROUPED_ROW_COUNT = 4_000
_MAX_VALUES_PER_OUTPUT = 500_000
_MIN_ROW_COUNT = 20  # in total, and per bin
_MIN_ROWS_PER_GROUP = 40  # groups are dropped rather than subsampled below this size
_WHOLE_GROUP_COUNT = 200  # estimates the std of a group's sum to within about 5%
_SIGNIFICANT_DIGITS = 4


@dataclass(frozen=True)
class ErrorSample:
    """Errors of the same calibration rows for every output, which preserves their dependence."""

    # By output name, with shape (rows, cells), in units of the half-width.
    errors: dict[str, FloatArray] = field(default_factory=dict)
    bin_indices: dict[str, IntArray] = field(default_factory=dict)  # only for binned outputs
    group_ids: IntArray | None = None
    layout: GroupLayout | None = None  # None without groups, and in record formats 1 and 2

    @classmethod
    def from_errors(
        cls,
        compute_errors: Callable[[str, IntArray], FloatArray],
        cell_counts: Mapping[str, int],
        bin_indices: Mapping[str, IntArray],
        group_ids: IntArray | None,
        row_ids: IntArray,
        coordinates: dict[str, FloatArray],
        group_sizes: IntArray | None,
    ) -> ErrorSample:
        """Subsample calibration rows, which must be in random order.

        `compute_errors` returns an output's (rows, cells) errors at the given indices.
        `row_ids` increase in table order, and `group_sizes` are those of the whole table.
        """
        groups = _group_rows(np.zeros(len(row_ids), dtype=int) if group_ids is None else group_ids)

        def are_groups_whole(mask: BoolArray | slice) -> bool:
            if group_ids is None or group_sizes is None:
                return True
            expected_count = group_sizes[np.unique(group_ids[mask])].sum()
            return bool(len(np.unique(row_ids[mask])) == expected_count)

        max_row_count = MAX_ROW_COUNT if group_ids is None else MAX_GROUPED_ROW_COUNT
        min_group_size = _MIN_ROWS_PER_GROUP
        capacity = _MAX_VALUES_PER_OUTPUT // max(cell_counts.values())
        if group_ids is not None and (coordinates or are_groups_whole(slice(None))):
            # Subsampling a group would lose the correlation between its neighbouring rows.
            row_count = len(row_ids) * min(len(groups), _WHOLE_GROUP_COUNT) // len(groups)
            if row_count <= capacity:
                max_row_count = min_group_size = max(max_row_count, row_count)
        max_row_count = max(min(max_row_count, capacity), _MIN_ROW_COUNT)
        selected_mask = _select_rows(groups, max_row_count, min_group_size)
        for output_bins in bin_indices.values():
            for row_indices in _group_rows(output_bins):
                if np.count_nonzero(selected_mask[row_indices]) < _MIN_ROW_COUNT:
                    selected_mask[select_evenly_spaced(row_indices, _MIN_ROW_COUNT)] = True
        selected_errors = {}
        for name, cell_count in cell_counts.items():
            strata = _group_rows(bin_indices[name]) if name in bin_indices else groups
            compute_rows = partial(compute_errors, name)
            selected_errors[name] = _subsample_errors(
                compute_rows, cell_count, selected_mask, strata
            )
        layout = GroupLayout(
            np.argsort(row_ids[selected_mask], kind="stable"),
            take_rows(coordinates, np.flatnonzero(selected_mask)),
            are_groups_whole(selected_mask),
        )
        return cls(
            selected_errors,
            {name: output_bins[selected_mask] for name, output_bins in bin_indices.items()},
            None if group_ids is None else renumber_by_first_appearance(group_ids[selected_mask]),
            None if group_ids is None else layout,
        )

    @property
    def coordinates(self) -> dict[str, FloatArray]:
        return self.layout.coordinates if self.layout else {}

    def __len__(self) -> int:
        return len(next(iter(self.errors.values()), ()))

    def sample_row_indices(
        self,
        draw_count: int,
        row_count: int,
        held: HoldMode,
        rng: np.random.Generator,
        coordinates: Mapping[str, FloatArray],
    ) -> IntArray:
        """Return indices into this sample that broadcast to (draw_count, row_count)."""
        if held != "run":
            return rng.integers(len(self), size=(draw_count, 1 if held else row_count))
        if self.group_ids is None:
            raise InputError(
                "held='run' requires group ids, but the record has none. Set `calibration.group` "
                "and approve again, or pass held=True or held=False.",
                code="serving-missing-groups",
            )
        if self.layout and not (coordinates or self.layout.has_whole_groups):
            raise InputError(
                "held='run' cannot assign errors in table order, because the record holds only a "
                "sample of each run's rows. Set `calibration.coordinates`, approve again and pass "
                "`coordinates`, or pass held=True.",
                code="serving-missing-coordinates",
            )
        order = self.layout.table_order if self.layout else np.arange(len(self))
        for name, values in self.coordinates.items():
            if name not in coordinates:  # it ranks the rows that are equally near
                order = order[np.argsort(values[order], kind="stable")]
        groups = [
            order[rows]
            for rows in group_rows_by_bin(self.group_ids[order], self.group_ids.max() + 1)
        ]
        # Selecting a row selects its group in proportion to its size, and an offset within it.
        positions = rng.integers(len(self), size=draw_count)
        group_ids = np.sort(self.group_ids)[positions]
        indices, start = np.empty((draw_count, row_count), dtype=int), 0
        for rows, draws in zip(groups, group_rows_by_bin(group_ids, len(groups)), strict=True):
            if len(draws):
                offsets = positions[draws] - start
                indices[draws] = rows[self._match_rows(rows, offsets, row_count, coordinates)]
            start += len(rows)
        return indices

    def _match_rows(
        self,
        rows: IntArray,
        offsets: IntArray,
        state_count: int,
        coordinates: Mapping[str, FloatArray],
    ) -> IntArray:
        """Return (draws, states) indices into `rows`, which are those of one group."""
        if not self.layout:
            return np.asarray((offsets[:, None] + np.arange(state_count)) % len(rows))
        fractions = (offsets + 0.5) / len(rows)
        if not coordinates:
            return match_by_order(len(rows), state_count, fractions)
        row_points, state_points = (
            np.column_stack([columns[name] / self._coordinate_ranges[name] for name in coordinates])
            for columns in (take_rows(self.coordinates, rows), coordinates)
        )
        return match_by_coordinates(row_points, state_points, fractions)

    @cached_property
    def _coordinate_ranges(self) -> dict[str, float]:
        """Distances are relative to these, so that they do not depend on a coordinate's unit."""
        return {name: float(np.ptp(values)) or 1.0 for name, values in self.coordinates.items()}

    def get_errors(
        self, output_name: str, row_indices: Array, bin_indices: Array | None, like: Array
    ) -> Array:
        """Return the errors at `row_indices`, or at the rank-matched rows of `bin_indices`."""
        xp, row_indices = get_namespace(like), convert_like(row_indices, like) % len(self)
        if bin_indices is not None and output_name in self.bin_indices:
            table = self._rank_matched_rows[output_name]
            table_indices = xp.clip(bin_indices, 0, len(table) - 1) * len(self) + row_indices
            flat_indices = xp.take(
                make_constant(table.ravel(), like), xp.reshape(table_indices, (-1,))
            )
            row_indices = xp.reshape(flat_indices, table_indices.shape)
        errors = self.errors[output_name]
        flat_errors = xp.take(make_constant(errors, like), xp.reshape(row_indices, (-1,)), axis=0)
        return xp.reshape(flat_errors, (*row_indices.shape, errors.shape[1]))

    @cached_property
    def _rank_matched_rows(self) -> dict[str, IntArray]:
        """Per output, a (bins, rows) table of the bin's row with the same error quantile.

        Matching ranks preserves the dependence between outputs and within a group. An empty bin
        maps each row to itself.
        """
        tables = {}
        for name, bin_indices in self.bin_indices.items():
            errors = self.errors[name].mean(axis=1)
            sorted_bins = [
                rows[np.argsort(errors[rows])]
                for rows in group_rows_by_bin(bin_indices, bin_indices.max() + 2)
            ]
            quantile_levels = np.empty(len(self))
            for rows in sorted_bins:
                quantile_levels[rows] = (np.arange(len(rows)) + 0.5) / max(len(rows), 1)
            identity = np.arange(len(self))
            tables[name] = np.stack(
                [
                    rows[(quantile_levels * len(rows)).astype(int)] if len(rows) else identity
                    for rows in sorted_bins
                ]
            )
        return tables


def _group_rows(ids: IntArray) -> list[IntArray]:
    """Return the row indices of each id, in order of first appearance."""
    ids = renumber_by_first_appearance(ids)
    return group_rows_by_bin(ids, int(ids.max()) + 1)


def _select_rows(groups: list[IntArray], max_row_count: int, min_group_size: int) -> BoolArray:
    """Select a subset of the groups, and the same fraction of the rows of each."""
    row_count, group_count = sum(map(len, groups)), len(groups)
    min_fraction = min(max_row_count, min_group_size) * group_count / row_count
    fraction = min(1.0, max(max_row_count / row_count, min_fraction))
    selected_mask = np.zeros(row_count, dtype=bool)
    selected_count = min(
        group_count, max(1, round(max_row_count * group_count / (fraction * row_count)))
    )
    for index in select_evenly_spaced(np.arange(group_count), selected_count).tolist():
        sample_size = max(1, round(fraction * len(groups[index])))
        selected_mask[select_evenly_spaced(groups[index], sample_size)] = True
    return selected_mask


def _subsample_errors(
    compute_errors: Callable[[IntArray], FloatArray],
    cell_count: int,
    selected_mask: BoolArray,
    strata: list[IntArray],
) -> FloatArray:
    """Replace each selected scalar error by its stratum's quantile, to add no sampling noise."""
    if cell_count > 1 or selected_mask.all():
        indices = np.flatnonzero(selected_mask)
        selected_errors = np.empty((len(indices), cell_count))

        def fill_rows(block: slice) -> None:
            selected_errors[block] = _round_errors(compute_errors(indices[block]))

        map_blocks(fill_rows, *selected_errors.shape)
        return spill_rows(selected_errors)
    errors = compute_errors(np.arange(len(selected_mask)))
    adjusted_errors = errors.copy()
    for rows in strata:
        if len(selected_rows := rows[selected_mask[rows]]):
            quantiles = select_evenly_spaced(np.sort(errors[rows, 0]), len(selected_rows))
            adjusted_errors[selected_rows[np.argsort(errors[selected_rows, 0])], 0] = quantiles
    return _round_errors(adjusted_errors[selected_mask])


def _round_errors(errors: FloatArray) -> FloatArray:
    """Round to `_SIGNIFICANT_DIGITS`, which reduces the size of a record."""
    _, exponents = np.frexp(errors)
    exponent_range = np.arange(exponents.min(), exponents.max() + 1)  # a power is slow to compute
    scales = 10.0 ** np.clip(_SIGNIFICANT_DIGITS - np.ceil(exponent_range * np.log10(2)), 0, 20)
    scale = scales[exponents - exponent_range[0]]
    return np.asarray(np.round(errors * scale) / scale)
