"""A table's `where` and `drop_missing`."""

from collections.abc import Iterable, Mapping

import numpy as np

from pytest_conformal.arrays import BoolArray
from pytest_conformal.categories import canonicalize, canonicalize_names, get_time_type
from pytest_conformal.category_arrays import find_members
from pytest_conformal.conformal.grid import Grid
from pytest_conformal.conformal.limits import is_within
from pytest_conformal.errors import format_list
from pytest_conformal.io.tables import Batch
from pytest_conformal.resources import FileManifest, TableKey
from pytest_conformal.scan.chunks import ReadTally
from pytest_conformal.scan.rows import Rows, compute_missing_mask
from pytest_conformal.spec.values import Time


class RowSelector:
    def __init__(self, manifest: FileManifest, key: TableKey, grids: Mapping[str, Grid]) -> None:
        self._source, self._key, self._grids = manifest.source, key, grids
        self._where = manifest.tables[key].where
        self._selected_names = {
            column: (set(selection.values), set(canonicalize_names(selection.values)))
            for column, selection in self._where.items()
            if selection.values is not None
        }

    def validate_selection(self, tally: ReadTally, batches: Iterable[Batch]) -> None:
        """`batches` are those of the table. They are read only for the message of an error."""
        for column, selection in self._where.items():
            matched = tally.filter_values.get(column, set())
            values = selection.values or ()
            if absent := [v for v in values if matched.isdisjoint((v, canonicalize(v)))]:
                present = {
                    key.strip()
                    for batch in batches
                    for key in batch.categoricals[column].list_keys()
                }
                problem = (
                    f"no row has {format_list(absent)}. The table has "
                    f"{format_list(sorted(present))}. Correct the filter."
                )
                key = (*self._key, "where", column)
                raise self._source.make_error(problem, *key, code="table-filter-unmatched")
        if not tally.row_count:
            problem = "has 0 rows after `where` and `drop_missing`. Check both keys and the file."
            raise self._source.make_error(problem, *self._key, code="table-no-rows-selected")

    def apply_filters(self, rows: Rows, tally: ReadTally) -> Rows:
        for column in self._where:
            rows = rows.filter(self._compute_filter_mask(rows, column, tally))
        return rows

    def _compute_filter_mask(self, rows: Rows, column: str, tally: ReadTally) -> BoolArray:
        selection = self._where[column]
        if selection.values is None:
            values = rows.get_finite_scalars(column, "where")
            self._validate_limit_types(rows, column)
            return np.asarray(is_within(values, (selection.min, selection.max)))
        # The batch's column, since a previous filter may have dropped categories from `rows`.
        categorical = rows.batch.categoricals[column]
        (exact, canonical), selected_codes = self._selected_names[column], []
        for code in categorical.names.find_candidates(exact | canonical):
            key = categorical.get_key(code).strip()
            tally.filter_values.setdefault(column, set()).add(key)
            if key in (exact if categorical.is_stored_string(code) else canonical):
                selected_codes.append(code)
        mask = find_members(categorical.codes, selected_codes)
        return mask if rows.batch_indices is None else mask[rows.batch_indices]

    def _validate_limit_types(self, rows: Rows, column: str) -> None:
        """Times are compared as seconds, so a limit of another type would keep all rows or none."""
        selection, column_type = self._where[column], rows.batch.time_types.get(column)
        for key, limit in (("min", selection.min), ("max", selection.max)):
            if limit is None or not len(rows):
                continue
            text = limit.text if isinstance(limit, Time) else canonicalize(limit)
            limit_type = get_time_type(text)
            if limit_type != column_type and (limit_type or column_type == "date"):
                example = canonicalize(rows.numbers[column][0])
                contents = f"{column_type}s" if column_type else f"plain numbers, such as {example}"
                problem = (
                    f"{text} is a {limit_type or 'number'}, but the column '{column}' of "
                    f"{rows.partition.name} holds {contents}. Write the limit as a "
                    f"{column_type or 'number'} too, or convert the column."
                )
                location = (*self._key, "where", column, key)
                raise self._source.make_error(problem, *location, code="table-filter-type")

    def drop_incomplete_rows(self, rows: Rows, tally: ReadTally) -> Rows:
        # A missing prediction is the model's failure, so dropping its row would bias the coverage.
        spec = self._source.spec
        complete_mask = np.ones(len(rows), dtype=bool)
        required_inputs = [name for name, settings in spec.inputs.items() if not settings.missing]
        for name in (*required_inputs, *spec.outputs):
            if name in rows.numbers:
                cells = self._grids.get(name, Grid()).to_cells(rows.numbers[name])
                complete_mask &= ~np.isnan(cells).any(axis=1)
            elif name in rows.categoricals:
                complete_mask &= ~compute_missing_mask(rows.categoricals[name])
        tally.dropped_row_count += len(rows) - int(complete_mask.sum())
        return rows.filter(complete_mask)
