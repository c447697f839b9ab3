"""The rows of a table that a spec selects, in chunks of batches, with their group ids encoded."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
from tqdm import tqdm

from pytest_conformal.arrays import BoolArray, IntArray
from pytest_conformal.conformal.grid import Grid
from pytest_conformal.errors import InputError
from pytest_conformal.io.tables import Batch, ColumnRequest, MemoryTable
from pytest_conformal.io.tables.cache import TableCache
from pytest_conformal.io.tables.ragged_columns import iter_ragged_batches
from pytest_conformal.progress import get_progress_stream
from pytest_conformal.resources import DRIFT, TOWARD, TRAINING, FileManifest, TableKey
from pytest_conformal.scan.chunks import Chunk, ReadTally
from pytest_conformal.scan.columns import get_variable_size_columns
from pytest_conformal.scan.consistency import UnitRegistry, validate_batch_shapes
from pytest_conformal.scan.rows import (
    CategoryEncoder,
    Partition,
    Rows,
    compute_missing_mask,
)
from pytest_conformal.scan.selection import RowSelector
from pytest_conformal.spec.tables import Table
from pytest_conformal.stats.independence import is_group_id_name
from pytest_conformal.surrogate import Surrogate

_PROGRESS_DELAY_SECONDS = 1.5


@dataclass(frozen=True)
class TableSummary:
    key: TableKey
    settings: Table
    row_count: int  # after `where` and `drop_missing`
    dropped_row_count: int
    group_names: tuple[str, ...]  # by group id; a table without `group` may have some too

    @property
    def name(self) -> str:
        return self.key[-1]

    @property
    def global_group_names(self) -> set[str]:
        """The group names that mean the same in other tables."""
        is_local = self.settings.grouping and self.settings.grouping.scope == "table"
        return set() if is_local else set(self.group_names) - {""}


def find_undeclared_group_column(
    manifest: FileManifest, key: TableKey, cache: TableCache | None = None
) -> str | None:
    """In a table without `group`, find a column that groups another table or has an id's name."""
    if manifest.tables[key].group is not None:
        return None
    spec = manifest.source.spec
    declared = {grouping.column for grouping in manifest.groupings}
    variables = {*spec.inputs, *spec.model_outputs}
    request = ColumnRequest(tuple(variables))
    names = (cache or TableCache()).read_column_names(manifest.table_sources[key][0], request)
    candidates = [name for name in names if name not in variables]
    matches = [*filter(declared.__contains__, candidates), *filter(is_group_id_name, candidates)]
    return matches[0] if matches else None


def open_reader(
    surrogate: Surrogate,
    key: TableKey,
    columns: ColumnRequest,
    units: UnitRegistry | None = None,
    cache: TableCache | None = None,
) -> TableReader:
    """Open a table whose array columns must have the grids of `surrogate`."""
    grids = {name: kind.grid for name, kind in surrogate.region.inputs.items()}
    for mapping in surrogate.mappings.values():
        names = [mapping.label_column, *mapping.component_names.values()]
        grids |= dict.fromkeys(names, mapping.grid)
    return TableReader(surrogate.manifest, key, columns, grids, units, cache)


class TableReader:
    """Chunks can be read in any order, on any thread, and in another process."""

    summary: TableSummary  # once `iter_rows` is exhausted

    def __init__(
        self,
        manifest: FileManifest,
        key: TableKey,
        columns: ColumnRequest,
        grids: Mapping[str, Grid] = {},
        units: UnitRegistry | None = None,
        cache: TableCache | None = None,
    ) -> None:
        """Array columns must match `grids`, and stated units those in `units`."""
        self.key, cache = key, cache or TableCache()
        self.settings = settings = manifest.tables[key]
        self._manifest, self._source, self._grids = manifest, manifest.source, grids
        self._units = units or UnitRegistry(self._source.spec)
        self._selector = RowSelector(manifest, key, grids)
        grouping = settings.grouping
        self._group_column = grouping.column if grouping else self._find_shared_group_column()
        if key not in (TRAINING, TOWARD, DRIFT):
            self._validate_groups_are_declared(cache)
        columns = self._add_selection_columns(columns)
        self._partitions = [
            Partition(
                index,
                source.name
                if isinstance(source, MemoryTable)
                else manifest.to_relative_path(source),
                source,
                columns,
            )
            for index, source in enumerate(manifest.table_sources[key])
        ]
        self._tables = [cache.open_table(source, columns) for source in manifest.table_sources[key]]
        self.max_row_count = sum(table.max_row_count for table in self._tables)
        self._validate_coordinates()

    def list_chunks(self, max_row_count: int | None = None) -> list[Chunk]:
        """Return one chunk for each segment, or for each `max_row_count` of its rows."""
        chunks = []
        for index, table in enumerate(self._tables):
            offset = 0
            for segment in table.segments:
                row_offsets = range(segment.max_row_count)
                for start in row_offsets[:: max_row_count or len(row_offsets)]:
                    row_range = row_offsets[start:][:max_row_count]
                    chunks.append(Chunk(index, segment, row_range, offset + start))
                offset += segment.max_row_count
        return chunks

    def is_cached(self, chunk: Chunk) -> bool:
        return self._tables[chunk.partition_index].is_cached(chunk.segment)

    def read_chunk(
        self,
        chunk: Chunk,
        tally: ReadTally,
        batch_size: int | None = None,
        *,
        only_selection_columns: bool = False,
    ) -> Iterator[Rows]:
        """Yield the selected rows of each batch, which may be none, and add them to `tally`.

        Batches also end at each multiple of `batch_size` rows of the segment.
        """
        names = None
        if only_selection_columns and not self.settings.drop_missing:
            names = {*self.settings.where, *filter(None, [self._group_column])}
        for rows in self._iter_batches(chunk, batch_size, names):
            self._validate_shapes(rows.batch)
            if (units := (rows.partition.name, rows.batch.units)) not in tally.units[-1:]:
                tally.units.append(units)
            tally.stored_row_count += len(rows)
            rows = self._selector.apply_filters(rows, tally)
            if self.settings.drop_missing:
                rows = self._selector.drop_incomplete_rows(rows, tally)
            tally.row_count += len(rows)
            yield self._assign_groups(rows, tally.groups, chunk.group_ids) if len(rows) else rows

    def iter_rows(self) -> Iterator[Rows]:
        """Yield the selected rows in order, on this thread. No batch is empty."""
        tally, partition_start = ReadTally(), 0
        with self.open_progress_bar() as progress_bar:
            for chunk in self.list_chunks():
                partition_start = partition_start if chunk.offset else tally.stored_row_count
                offset = tally.stored_row_count - partition_start
                for rows in self.read_chunk(replace(chunk, offset=offset), tally):
                    self.register_units(tally)
                    if len(rows):
                        yield rows
                    progress_bar.update(rows.batch.row_count)
        self.summary = self.summarize(tally)

    def open_progress_bar(self) -> tqdm[Any]:
        stream = get_progress_stream()
        return tqdm(
            desc=f"{self._source.spec.name} {self.key[-1]}",
            total=self.max_row_count,
            unit=" rows",
            unit_scale=True,
            leave=False,
            delay=_PROGRESS_DELAY_SECONDS,
            file=stream,
            disable=stream is None,
        )

    def register_units(self, tally: ReadTally) -> None:
        """Compare the units that `tally` has collected with those of the previous files."""
        try:
            while tally.units:
                self._units.register_units(*tally.units.pop(0))
        except InputError as error:
            raise self._source.make_error(str(error), *self.key, code=error.code) from None

    def summarize(self, tally: ReadTally) -> TableSummary:
        """`tally` is of the whole table."""
        batches = (batch for table in self._tables for batch in table.iter_batches())
        self._selector.validate_selection(tally, batches)
        counts = tally.row_count, tally.dropped_row_count
        return TableSummary(self.key, self.settings, *counts, tuple(tally.groups.names))

    def infer_grids(self, names: Iterable[str]) -> dict[str, Grid]:
        """Mask the cells that are NaN in every row. If there are none, one batch shows that."""
        names = list(names)
        empty_masks: dict[str, BoolArray] = {}
        ragged_grids: dict[str, Grid] = {}
        batches = (rows for chunk in self.list_chunks() for rows in self._iter_batches(chunk))
        for rows in filter(
            len, (self._selector.apply_filters(rows, ReadTally()) for rows in batches)
        ):
            for name in (name for name in names if name in rows.numbers):
                if name in rows.ragged:
                    grid = Grid(point_shape=rows.ragged[name].point_shape).to_extremes_grid()
                    ragged_grids.setdefault(name, grid)
                    continue
                mask = np.asarray(np.isnan(rows.numbers[name]).all(axis=0))
                if empty_masks.setdefault(name, mask).shape == mask.shape:  # else the scan raises
                    empty_masks[name] = empty_masks[name] & mask
            if not any(mask.ndim and mask.any() for mask in empty_masks.values()):
                break
        return ragged_grids | {
            name: Grid.from_empty_mask(mask, self._tables[0].get_axes(name))
            for name, mask in empty_masks.items()
            if mask.ndim
        }

    def _iter_batches(
        self, chunk: Chunk, batch_size: int | None = None, names: set[str] | None = None
    ) -> Iterator[Rows]:
        index, offset = chunk.partition_index, chunk.offset
        partition, batches = (
            self._partitions[index],
            self._tables[index].read_segment(chunk.segment, names),
        )
        for stored_batch in chunk.select_batches(batches, batch_size):
            for batch in iter_ragged_batches(stored_batch, partition.columns.variable_size):
                columns = batch.numbers, batch.categoricals
                yield Rows(partition, offset, batch, *columns, ragged=batch.ragged)
                offset += batch.row_count

    def _add_selection_columns(self, columns: ColumnRequest) -> ColumnRequest:
        """Add the columns of `where` and `group`, and the patterns of numbered columns."""
        settings, spec = self.settings, self._source.spec
        ranged = [name for name, selection in settings.where.items() if selection.values is None]
        categorical = [*columns.categorical, *(n for n in settings.where if n not in ranged)]
        optional = columns.optional - {*settings.where}
        if (group_column := self._group_column) and group_column not in categorical:
            categorical.append(group_column)
            is_requested = group_column in (*columns.numeric, *columns.numeric_or_categorical)
            if not settings.grouping and not is_requested:
                optional |= {group_column}
        numeric = tuple(dict.fromkeys([*columns.numeric, *ranged]))
        typed = {*numeric, *categorical}
        variables = [*(spec.inputs | spec.outputs).items()]
        patterns = {name: variable.columns for name, variable in variables if variable.columns}
        patterns |= {name: name for name in numeric if "*" in name and name not in patterns}
        return ColumnRequest(
            numeric,
            tuple(dict.fromkeys(categorical)),
            tuple(name for name in columns.numeric_or_categorical if name not in typed),
            optional,
            {name: pattern for name, pattern in patterns.items() if name in numeric},
            settings.rows,
            columns.outputs,
            get_variable_size_columns(spec) & set(numeric),
        )

    def _find_shared_group_column(self) -> str | None:
        """A table without `group` may still hold groups that another table is tested on."""
        groupings = self._manifest.groupings
        return next((g.column for g in groupings if g.column and g.scope == "all"), None)

    def _validate_groups_are_declared(self, cache: TableCache) -> None:
        if name := find_undeclared_group_column(self._manifest, self.key, cache):
            problem = (
                f"has a column '{name}', whose name indicates group ids. Rows of one group are not "
                f"independent: set `group: {name}`, or `group: none` if they are."
            )
            raise self._source.make_error(problem, *self.key, code="table-undeclared-group")

    def _validate_coordinates(self) -> None:
        grids = {name: grid for name, grid in self._grids.items() if grid.axes}
        tables = zip(self._partitions, self._tables, strict=True)
        for (partition, table), (name, grid) in product(tables, grids.items()):
            if mismatch := grid.describe_mismatch(table.get_axes(name)):
                problem = f"{partition.source.name}: {name} {mismatch}"
                raise self._source.make_error(problem, *self.key, code="table-grid-mismatch")

    def _validate_shapes(self, batch: Batch) -> None:
        try:
            validate_batch_shapes(batch, self._grids)
        except InputError as error:
            raise self._source.make_error(str(error), *self.key, code=error.code) from None

    def _assign_groups(
        self, rows: Rows, encoder: CategoryEncoder, table_ids: IntArray | None
    ) -> Rows:
        """`table_ids` maps the codes of `encoder` to the table's, unless they are the same."""
        grouping = self.settings.grouping
        if grouping and grouping.each:
            group_ids = encoder.encode_names([rows.partition.name]).repeat(len(rows))
        elif self._group_column not in rows.categoricals:
            return rows
        elif not grouping:
            encoder.encode(rows.categoricals[self._group_column])
            return rows
        else:
            column = rows.categoricals[self._group_column]
            problem, hint = f"{self._group_column} is empty", "Give every row a group id."
            missing_mask = compute_missing_mask(column)
            rows.raise_if_any(missing_mask, problem, hint, code="table-missing-group")
            is_per_file = grouping.scope == "table" and len(self._tables) > 1
            group_ids = encoder.encode(column, f"{rows.partition.name}:" if is_per_file else "")
        return replace(rows, group_ids=group_ids if table_ids is None else table_ids[group_ids])
