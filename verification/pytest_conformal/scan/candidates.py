"""The unlabelled rows that could be added to a spec's tables, in a random order of priority."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from pytest_conformal.arrays import IntArray, concatenate_rows
from pytest_conformal.resources import CALIBRATION, DRIFT, TOWARD, TRAINING, FileManifest, TableKey
from pytest_conformal.scan.batch import iter_accepted_rows
from pytest_conformal.scan.columns import get_input_columns, get_unlabelled_columns
from pytest_conformal.scan.reader import TableReader, TableSummary, open_reader
from pytest_conformal.scan.row_index import RowIndex, RowIndexAccumulator
from pytest_conformal.surrogate import Surrogate

_SEED = 0  # not an option: trying seeds until the gate passes would invalidate its bound


@dataclass(frozen=True)
class Candidates:
    """Every prefix of these rows is a random sample that is spread evenly over the groups."""

    partition_indices: IntArray
    row_offsets: IntArray
    group_ids: IntArray | None
    total_row_count: int
    accepted_row_count: int
    labelled_tables: dict[TableKey, TableSummary]


def find_candidates(manifest: FileManifest) -> Candidates:
    """Return the accepted rows of the `DRIFT` table, without those that a split must not have."""
    spec = manifest.source.spec
    columns = get_unlabelled_columns(spec, None)
    # Stored predictions are optional here, and do not affect which rows are accepted.
    required = tuple(name for name in columns.numeric if name not in columns.optional)
    columns = replace(columns, numeric=required)
    grids = TableReader(manifest, DRIFT, columns).infer_grids(spec.inputs)
    surrogate = Surrogate.from_manifest(manifest, grids)
    indexes, summaries, labelled_counts = [], {}, Counter[str]()
    for key in manifest.tables.keys() - {DRIFT, TOWARD}:
        index, summaries[key], group_sizes = _index_table(surrogate, key)
        indexes.append(index)
        labelled_counts += group_sizes

    reader, accepted_count = open_reader(surrogate, DRIFT, columns), 0
    chunks = []
    for rows in iter_accepted_rows(reader, surrogate):
        if not accepted_count:
            indexes = [index.select_precision(rows) for index in indexes]
        accepted_count += len(rows)
        unlabelled_mask = np.ones(len(rows), dtype=bool)
        for index in indexes:
            unlabelled_mask[index.find_rows(rows)[0]] = False
        offsets = np.arange(len(rows)) if rows.batch_indices is None else rows.batch_indices
        partitions = np.full(len(rows), rows.partition.index)
        chunks.append((partitions, offsets + rows.batch_offset, rows.group_ids, unlabelled_mask))
    partitions, offsets, group_ids, unlabelled_mask = concatenate_rows(chunks)

    summary, rng = reader.summary, np.random.default_rng(_SEED)
    order = rng.permutation(np.flatnonzero(unlabelled_mask))
    if group_ids is not None:
        # A split must share no group with the tables that the model and the thresholds come from.
        fitted = (summaries[key] for key in (TRAINING, CALIBRATION) if key in summaries)
        excluded = set[str]().union(*(table.global_group_names for table in fitted))
        names = summary.group_names
        order = order[np.array([name not in excluded for name in names])[group_ids[order]]]
        previous_counts = np.array([labelled_counts[name] for name in names])
        order = order[_interleave_groups(group_ids[order], previous_counts, rng)]
        group_ids = group_ids[order]
    return Candidates(
        partitions[order], offsets[order], group_ids, summary.row_count, accepted_count, summaries
    )


def _index_table(
    surrogate: Surrogate, key: TableKey
) -> tuple[RowIndex, TableSummary, Counter[str]]:
    """Also return the row count of each group whose name means the same in other tables."""
    columns = get_input_columns(surrogate.spec)
    reader, indexer, hashes = open_reader(surrogate, key, columns), None, []
    sizes = Counter[int]()
    for rows in reader.iter_rows():
        indexer = indexer or RowIndexAccumulator(columns.names, rows)
        hashes += indexer.summarize_batch(rows)
        sizes.update([] if rows.group_ids is None else rows.group_ids.tolist())
    assert indexer
    summary = reader.summary
    names, global_names = summary.group_names, summary.global_group_names
    group_sizes = Counter({names[i]: size for i, size in sizes.items() if names[i] in global_names})
    return indexer.finalize_state(hashes), summary, group_sizes


def _interleave_groups(
    group_ids: IntArray, previous_counts: IntArray, rng: np.random.Generator
) -> IntArray:
    """Order the rows so that each comes from a group that has the fewest labels so far."""
    by_group = np.argsort(group_ids, kind="stable")
    sorted_ids = group_ids[by_group]
    ranks = np.arange(len(group_ids)) - np.searchsorted(sorted_ids, sorted_ids)
    # Ties are broken independently of a group's size, since the bound weights groups equally.
    return by_group[np.lexsort((rng.random(len(ranks)), ranks + previous_counts[sorted_ids]))]
