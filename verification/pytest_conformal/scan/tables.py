"""The scan of all of a spec's tables: training, then calibration, then each split."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module

from pytest_conformal.conformal.grid import Grid
from pytest_conformal.errors import InputError
from pytest_conformal.io.background import run_in_background
from pytest_conformal.io.extras import MissingExtraError
from pytest_conformal.io.tables import ColumnRequest
from pytest_conformal.io.tables.cache import TableCache
from pytest_conformal.records.schema import History
from pytest_conformal.resources import CALIBRATION, TRAINING, FileManifest, get_reference_key
from pytest_conformal.scan.calibration import calibrate_table
from pytest_conformal.scan.categories import restrict_to_tested_categories
from pytest_conformal.scan.columns import get_input_columns, get_labelled_columns
from pytest_conformal.scan.consistency import UnitRegistry
from pytest_conformal.scan.coverage_counts import CoverageAccumulator
from pytest_conformal.scan.default_slices import DefaultSlicer
from pytest_conformal.scan.derived_grids import infer_derived_grids
from pytest_conformal.scan.executors import ScanExecutor
from pytest_conformal.scan.fingerprints import (
    RecordedTables,
    validate_predictions_are_fresh,
    validate_predictions_match_hash,
)
from pytest_conformal.scan.labelled import LabelledScan
from pytest_conformal.scan.point_counts import PointCoverageAccumulator
from pytest_conformal.scan.reader import TableReader, TableSummary, open_reader
from pytest_conformal.scan.results import Calibration, ScanResults, SplitResult
from pytest_conformal.scan.row_index import RowIndex, RowIndexAccumulator
from pytest_conformal.scan.rows import Rows
from pytest_conformal.scan.sample_coverage import compute_sample_coverage
from pytest_conformal.scan.slice_columns import SliceAccumulator, get_table_columns
from pytest_conformal.scan.table_scan import TableScan
from pytest_conformal.scan.tested_range import restrict_to_tested_bins, restrict_to_tested_ranges
from pytest_conformal.surrogate import Surrogate

_MAX_SPLIT_SAMPLE_SIZE = 50_000


def scan_tables(manifest: FileManifest, history: History, executor: ScanExecutor) -> ScanResults:
    source, spec = manifest.source, manifest.source.spec
    file_hashes = run_in_background(manifest.compute_hashes)
    # This takes a second, so it overlaps the hashing. It must precede the import of user code.
    import_module("pytest_conformal.conformal.mapie_quantile")
    grids, units = infer_array_grids(manifest), UnitRegistry(spec)
    surrogate = Surrogate.from_manifest(manifest, grids)
    if not spec.has_held_out_data and (arrays := [name for name in spec.outputs if name in grids]):
        problem = f"`none` requires scalar outputs, but {arrays[0]} is an array. Add a test split."
        raise source.make_error(problem, "splits", code="spec-requires-scalar")
    training, indexes = None, {}
    if spec.training:
        training, indexes["training"] = _index_training_table(surrogate, grids, units, executor)
    calibration, splits, split_errors = None, {}, {}
    if spec.calibration:
        calibration, surrogate = calibrate_table(surrogate, indexes, units, executor)
        calibration = replace(calibration, predictor=restrict_to_tested_ranges(calibration, spec))
        if not spec.is_uncalibrated:
            indexes["calibration"] = calibration.row_index
        cache = TableCache(
            source
            for name in spec.held_out_splits
            for source in manifest.table_sources["splits", name]
        )
        for name in spec.splits:
            try:
                splits[name] = _scan_split(
                    name, surrogate, calibration, indexes, units, cache, executor
                )
            except MissingExtraError:
                raise  # one error for the spec, not one for each split
            except InputError as error:
                split_errors[name] = error
        region = restrict_to_tested_categories(
            surrogate.region,
            calibration.table.categories,
            [split.table.categories for split in splits.values()],
            [splits[name].table.categories for name in splits if spec.has_required_coverage(name)],
        )
        surrogate = replace(surrogate, region=region)
        predictor = restrict_to_tested_bins(calibration.predictor, spec, splits)
        predictor = replace(predictor, region=replace(predictor.region, inputs=region.inputs))
        calibration = replace(calibration, predictor=predictor)
    # A model in memory is identified by its predictions.
    checksum = calibration.table.predictions_checksum if calibration else ""
    identity = manifest.model_identity
    model_sha256 = identity.sha256 if identity else hashlib.sha256(checksum.encode()).hexdigest()
    results = ScanResults(
        source,
        history,
        manifest,
        file_hashes.result(),
        model_sha256,
        surrogate,
        training,
        calibration,
        splits,
        split_errors,
        executor,
    )
    recorded = RecordedTables(history)
    for table in results.labelled_tables:
        validate_predictions_are_fresh(source, table, model_sha256, recorded)
        validate_predictions_match_hash(source, table, model_sha256, recorded)
    return results


def infer_array_grids(manifest: FileManifest) -> dict[str, Grid]:
    spec = manifest.source.spec
    if not spec.calibration:
        return {}
    reader = TableReader(manifest, get_reference_key(spec), get_labelled_columns(spec))
    grids = reader.infer_grids([*spec.inputs, *spec.model_outputs])
    if spec.derived_outputs:
        grids |= infer_derived_grids(Surrogate.from_manifest(manifest, grids))
    return grids


def _index_training_table(
    surrogate: Surrogate, grids: Mapping[str, Grid], units: UnitRegistry, executor: ScanExecutor
) -> tuple[TableSummary, RowIndex]:
    """The training table is only checked for overlap, so only its row hashes are kept."""
    spec = surrogate.spec
    columns = get_input_columns(spec) if spec.inputs else ColumnRequest(tuple(spec.model_outputs))
    reader = TableReader(surrogate.manifest, TRAINING, columns, grids, units)
    indexer = RowIndexAccumulator(columns.names, next(reader.iter_rows()))
    scan = TableScan(reader, surrogate, executor, calls_model=False)
    summary, reduction = scan.reduce_streams(lambda rows: lambda: [rows], [[indexer]])
    return summary, reduction[indexer]


def _scan_split(
    name: str,
    surrogate: Surrogate,
    calibration: Calibration,
    indexes: Mapping[str, RowIndex],
    units: UnitRegistry,
    cache: TableCache,
    executor: ScanExecutor,
) -> SplitResult:
    spec, predictor = surrogate.spec, calibration.intervals.predictor
    slice_by = slices.by if (slices := spec.splits[name].stated_slices) else ()
    columns = get_labelled_columns(spec, get_table_columns(spec, slice_by))
    table_key = ("splits", name) if spec.has_held_out_data else CALIBRATION
    reader = open_reader(surrogate, table_key, columns, units, cache)
    scan = LabelledScan(TableScan(reader, surrogate, executor))
    counter = CoverageAccumulator(calibration, DefaultSlicer(spec, name, calibration))
    if spec.variable_size_outputs:
        counter = PointCoverageAccumulator(spec, name, calibration)
    level_counters = {
        level: CoverageAccumulator(entry, DefaultSlicer(spec.extra_levels[level], name, entry))
        for level, entry in calibration.extra_levels.items()
        if spec.has_required_coverage(name)
    }
    slicer = SliceAccumulator(spec, slice_by, calibration, scan.first_rows) if slice_by else None
    table, excluded, reduction = scan.run(
        partial(Rows.assign_bins, binning=predictor.binning),
        indexes if spec.has_held_out_data else {},
        _MAX_SPLIT_SAMPLE_SIZE,
        [counter, *level_counters.values(), *([slicer] if slicer else [])],
        predictor,
    )
    split_counts = reduction[counter]
    for target, counts in split_counts.targets.items():
        if not counts.valid_count and spec.get_required_coverage(name, target) is not None:
            problem = (
                f"every label and prediction of {target} is 0 in {table.summary.name}, so its "
                "coverage cannot be tested. Add rows with other values, or set it to `measured`."
            )
            key = ("splits", name, "coverage")
            raise surrogate.source.make_error(problem, *key, code="table-all-cells-zero")
    result = SplitResult(
        name,
        table,
        split_counts,
        compute_sample_coverage(calibration, table.sample),
        reduction[slicer] if slicer else None,
        excluded,
        spec.splits[name].sequential,
        spec.lower_bound_alpha,
    )
    extra_levels = {
        level: replace(
            result,
            counts=reduction[level_counter],
            sample_coverage=compute_sample_coverage(calibration.extra_levels[level], table.sample),
        )
        for level, level_counter in level_counters.items()
    }
    return replace(result, extra_levels=extra_levels)
