"""The coverage of a record's intervals on labelled rows, in their order of arrival."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pytest_conformal.arrays import BoolArray, FloatArray, IntArray, concatenate_rows
from pytest_conformal.conformal.calibration import Target
from pytest_conformal.conformal.predictor import IntervalPredictor
from pytest_conformal.resources import MONITORED, FileManifest
from pytest_conformal.scan.batch import iter_accepted_rows, prepare_scoring
from pytest_conformal.scan.calibration import build_targets
from pytest_conformal.scan.columns import get_labelled_columns
from pytest_conformal.scan.coverage_counts import combine_valid_units, compute_output_masks
from pytest_conformal.scan.reader import open_reader
from pytest_conformal.scan.rows import Rows
from pytest_conformal.surrogate import Surrogate

type _RowCounts = tuple[IntArray, IntArray]  # each row's covered units and valid units


@dataclass(frozen=True)
class CoverageStream:
    """One target's independent observations: rows, or groups in the order of their last row."""

    row_numbers: IntArray  # 1-based; of a group's last row
    coverages: FloatArray
    served_row_count: int


def scan_stream(
    manifest: FileManifest, predictor: IntervalPredictor
) -> tuple[int, dict[str, CoverageStream]]:
    """Return the row count of the `MONITORED` table, and a stream for each output and target."""
    methods = {name: interval.method for name, interval in predictor.outputs.items()}
    grids = {name: entry.grid for name, entry in (predictor.region.inputs | methods).items()}
    grids = {name: grid for name, grid in grids.items() if grid.shape}
    surrogate = replace(Surrogate.from_manifest(manifest, grids), methods=methods)
    reader = open_reader(surrogate, MONITORED, get_labelled_columns(surrogate.spec))
    targets, chunks = build_targets(surrogate), []
    partition_sizes: dict[int, int] = {}

    def record_partition_size(rows: Rows) -> None:
        partition_sizes[rows.partition.index] = rows.batch_offset + rows.batch.row_count

    for rows in iter_accepted_rows(reader, surrogate, record_partition_size):
        record_partition_size(rows)
        previous_count = sum(partition_sizes.values()) - rows.batch.row_count
        indices = np.arange(len(rows)) if rows.batch_indices is None else rows.batch_indices
        counts = _count_units(surrogate, predictor, targets, rows)
        chunks.append((previous_count + indices.astype(np.int64) + 1, rows.group_ids, counts))
    row_numbers, group_ids, counts = concatenate_rows(chunks)
    streams = {name: _build_stream(row_numbers, group_ids, *counts[name]) for name in counts}
    return sum(partition_sizes.values()), streams


def _count_units(
    surrogate: Surrogate, predictor: IntervalPredictor, targets: Mapping[str, Target], rows: Rows
) -> dict[str, _RowCounts]:
    """A row to which the record serves no interval has no valid unit."""
    spec, binning = surrogate.spec, predictor.binning
    columns = rows.numbers | dict(rows.get_inputs(spec))
    if binning and not binning.edges:
        columns[binning.column] = rows.categoricals[binning.column].to_objects()
    context = predictor.build_context(columns)
    batch = prepare_scoring(surrogate, rows, context.compute_lookup_indices(np.zeros(1)))()

    def compute_served_mask(outputs: Sequence[str]) -> BoolArray:
        served_mask = np.ones(len(rows), dtype=bool)
        for output in outputs:
            mask = predictor.compute_valid_mask(output, batch.components[output], context)
            served_mask &= True if mask is None else mask.all(axis=1)
        return served_mask

    counts = {}
    for name, target in targets.items():
        masks = {
            output: compute_output_masks(
                predictor.outputs[output],
                batch.outputs[output],
                batch.scores[output],
                batch.valid_mask[output],
                target.required_cell_counts.get(output),
            )
            for output in target.outputs
        }
        if name not in masks:  # the joint target
            members = list(masks.values())
            unit_mask = np.logical_and.reduce([member.unit_mask for member in members])
            valid_mask, covered_mask = combine_valid_units(members, unit_mask)
            masks[name] = replace(
                members[0], valid_unit_mask=valid_mask, valid_covered_mask=covered_mask
            )
        for key, mask in masks.items():
            served_mask = compute_served_mask(target.outputs if key == name else [key])
            covered_counts, valid_counts = mask.count_row_units()
            counts[key] = covered_counts * served_mask, valid_counts * served_mask
    return counts


def _build_stream(
    row_numbers: IntArray,
    group_ids: IntArray | None,
    covered_counts: IntArray,
    valid_counts: IntArray,
) -> CoverageStream:
    served_row_count = int(np.count_nonzero(valid_counts))
    if group_ids is not None:
        last_row_numbers = np.zeros(group_ids.max() + 1, dtype=np.int64)
        np.maximum.at(last_row_numbers, group_ids, row_numbers)
        order = np.argsort(last_row_numbers)
        row_numbers = last_row_numbers[order]
        covered_counts = np.bincount(group_ids, covered_counts).astype(np.int64)[order]
        valid_counts = np.bincount(group_ids, valid_counts).astype(np.int64)[order]
    observed_mask = valid_counts > 0
    coverages = covered_counts[observed_mask] / valid_counts[observed_mask]
    return CoverageStream(row_numbers[observed_mask], coverages, served_row_count)
