"""The scan of the calibration table, and the interval predictor that its scores give."""

import math
from collections.abc import Mapping
from copy import replace
from fractions import Fraction
from functools import partial

import numpy as np

from pytest_conformal.arrays import FloatArray, IntArray, take_rows
from pytest_conformal.conformal.binning import Binning
from pytest_conformal.conformal.calibration import (
    CalibrationScores,
    Target,
    TargetCalibration,
    calibrate_target,
)
from pytest_conformal.conformal.error_sample import ErrorSample
from pytest_conformal.conformal.nominal import build_nominal_target
from pytest_conformal.conformal.order_statistics import CoverageGuarantee
from pytest_conformal.conformal.predictor import (
    IntervalPredictor,
    OutputInterval,
    compute_typical_half_width,
)
from pytest_conformal.conformal.scores import INFINITE_SCORE
from pytest_conformal.errors import InputError
from pytest_conformal.resources import CALIBRATION, TOWARD, get_reference_key
from pytest_conformal.scan.accumulators import ColumnAccumulator
from pytest_conformal.scan.batch import ScoredBatch
from pytest_conformal.scan.calibration_scores import (
    TopKAccumulator,
    can_discard_low_scores,
    extract_score_columns,
)
from pytest_conformal.scan.category_bins import CategoryBinAccumulator
from pytest_conformal.scan.columns import get_identity_columns, get_labelled_columns
from pytest_conformal.scan.consistency import UnitRegistry
from pytest_conformal.scan.executors import ScanExecutor, ThreadExecutor
from pytest_conformal.scan.labelled import LabelledScan
from pytest_conformal.scan.point_calibration import calibrate_on_points, extract_point_scores
from pytest_conformal.scan.reader import open_reader
from pytest_conformal.scan.results import Calibration, LabelledTable
from pytest_conformal.scan.row_index import RowIndex, RowIndexAccumulator
from pytest_conformal.scan.rows import Rows
from pytest_conformal.scan.sample import Sample
from pytest_conformal.scan.scale_models import fit_scale_models
from pytest_conformal.scan.shift import estimate_shift
from pytest_conformal.scan.table_scan import TableScan
from pytest_conformal.spec.loading import SpecFile
from pytest_conformal.spec.schema import JOINT
from pytest_conformal.spec.tables import PacSettings
from pytest_conformal.surrogate import Surrogate

_MAX_SAMPLE_SIZE = 100_000


def calibrate_table(
    surrogate: Surrogate,
    indexes: Mapping[str, RowIndex],
    units: UnitRegistry | None = None,
    executor: ScanExecutor | None = None,
) -> tuple[Calibration, Surrogate]:
    """Return the calibration, and `surrogate` with its fitted scale models.

    `indexes` are of the tables that the calibration table must not overlap. Under
    `calibration: none`, a split takes that table's role, except that it sets no threshold.
    """
    source, spec, fit_masks = surrogate.source, surrogate.spec, {}
    assert spec.calibration
    executor = executor or ThreadExecutor()
    if learned := [n for n, method in surrogate.methods.items() if method.score.needs_scale_model]:
        scale_models, fit_mask = fit_scale_models(surrogate, learned, executor)
        surrogate = surrogate.with_scale_models(scale_models)
        fit_masks = dict.fromkeys(learned, fit_mask)

    request, coordinate_names = get_labelled_columns(spec), spec.calibration.coordinates
    request = replace(request, numeric=(*request.numeric, *coordinate_names))
    reader = open_reader(surrogate, get_reference_key(spec), request, units)
    scan, by = LabelledScan(TableScan(reader, surrogate, executor)), spec.calibration.by
    binning = Binning(by.column, by.edges) if by else None
    binners = [CategoryBinAccumulator(source, binning)] if binning and not binning.edges else []
    top_k = {
        name: TopKAccumulator(name, reader.max_row_count, method, min(spec.confidence_levels))
        for name, method in surrogate.methods.items()
        if can_discard_low_scores(surrogate, name)
    }
    other_outputs = [name for name in spec.outputs if name not in top_k]
    collector = ColumnAccumulator(partial(extract_score_columns, surrogate, other_outputs))
    locator = ColumnAccumulator(partial(_extract_coordinates, coordinate_names))
    point_collector = ColumnAccumulator(partial(extract_point_scores, spec))
    indexer = RowIndexAccumulator(get_identity_columns(spec), scan.first_rows)
    table, _, reduction = scan.run(
        binners[0].assign_first_bin if binners else partial(Rows.assign_bins, binning=binning),
        indexes,
        _MAX_SAMPLE_SIZE,
        [collector, locator, point_collector, indexer, *binners, *top_k.values()],
    )

    columns = reduction[collector]
    sample_indices = np.searchsorted(columns.row_ids, table.sample.row_ids)
    bin_indices = columns.bin_indices
    if binners:
        binning, category_indices = reduction[binners[0]]
        bin_indices = {
            name: category_indices * surrogate.methods[name].prediction_bin_count + indices
            for name, indices in bin_indices.items()
        }
        table = replace(table, sample=_replace_bins(table.sample, bin_indices, sample_indices))
    shift = estimate_shift(surrogate, TOWARD) if spec.calibration.toward else None
    top_scores = {name: reduction[accumulator] for name, accumulator in top_k.items()}
    scores = CalibrationScores(
        columns.scores | {name: retained for name, (retained, _) in top_scores.items()},
        bin_indices,
        {name: method.get_bin_names(binning) for name, method in surrogate.methods.items()},
        columns.group_ids,
        columns.row_hashes,
        fit_masks,
        shift.weights.calibration if shift else None,
        {name: discarded for name, (_, discarded) in top_scores.items()},
    )

    guarantee = _build_guarantee(source, table)
    targets = _calibrate_targets(surrogate, table, scores, guarantee)
    targets = calibrate_on_points(targets, reduction[point_collector])
    intervals = _build_intervals(surrogate, targets, table.sample)
    error_sample = _build_error_sample(
        intervals, table.sample, sample_indices, scores, reduction[locator]
    )
    predictor = IntervalPredictor(surrogate.region, binning, intervals, error_sample)
    row_index = reduction[indexer]
    calibration = Calibration(guarantee, targets, predictor, table, scores, row_index, shift)
    levels = {level: _calibrate_level(surrogate, calibration, level) for level in spec.extra_levels}
    return replace(calibration, extra_levels=levels), surrogate


def _calibrate_level(
    surrogate: Surrogate, calibration: Calibration, level: Fraction
) -> Calibration:
    """Select other thresholds from the same scores."""
    guarantee = replace(calibration.guarantee, confidence_level=level)
    targets = _calibrate_targets(surrogate, calibration.table, calibration.scores, guarantee)
    intervals = _build_intervals(surrogate, targets, calibration.table.sample)
    predictor = replace(calibration.predictor, outputs=intervals)
    return replace(calibration, guarantee=guarantee, targets=targets, predictor=predictor)


def _build_guarantee(source: SpecFile, table: LabelledTable) -> CoverageGuarantee:
    assert source.spec.calibration
    setting = source.spec.calibration.guarantee
    probability = setting.probability if isinstance(setting, PacSettings) else None
    guarantee = CoverageGuarantee(source.spec.confidence, setting == "new-run", probability)
    if not guarantee.is_marginal and table.duplication_factor > 1:
        problem = (
            "requires independent rows or groups, but the table holds each about "
            f"{table.duplication_factor:.3g} times. Remove the duplicates."
        )
        raise source.make_error(problem, *CALIBRATION, "guarantee", code="calibration-duplicates")
    return guarantee


def _calibrate_targets(
    surrogate: Surrogate,
    table: LabelledTable,
    scores: CalibrationScores,
    guarantee: CoverageGuarantee,
) -> dict[str, TargetCalibration]:
    targets, settings = build_targets(surrogate), surrogate.spec.calibration
    if surrogate.spec.is_uncalibrated:
        return {
            name: build_nominal_target(target, surrogate.methods[name], scores, guarantee)
            for name, target in targets.items()
        }
    try:
        return {
            name: calibrate_target(targets[name], scores, guarantee, surrogate.spec.confidence)
            for name in targets
        }
    except InputError as error:
        problem = str(error)
        if table.excluded_row_count:
            problem += f" The guard or domain excluded {table.excluded_row_count:,} rows."
        key = (*CALIBRATION, "by") if settings and settings.by else CALIBRATION
        raise surrogate.source.make_error(problem, *key, code=error.code) from None


def build_targets(surrogate: Surrogate) -> dict[str, Target]:
    spec, cell_counts = surrogate.spec, {}
    for name, output in spec.outputs.items():
        if output.variable_size:  # each row already has a single score
            continue
        grid = surrogate.methods[name].grid
        if output.by and grid.shape:
            problem = (
                f"requires a scalar output, but {name} is an array. "
                "Replace `by` with `score: learned`."
            )
            code = "spec-requires-scalar"
            raise surrogate.source.make_error(problem, "outputs", name, "by", code=code)
        if output.cover and not grid.shape:
            problem = (
                f"requires an array output, but {name} has one value in each row. Remove `cover`, "
                "or store each array as one row, with the rows along the first dimension."
            )
            code = "spec-requires-array"
            raise surrogate.source.make_error(problem, "outputs", name, "cover", code=code)
        if isinstance(output.cover, float):
            cell_counts[name] = math.ceil(Fraction(str(output.cover)) * grid.cell_count)
        elif spec.joint or output.cover == "whole":
            cell_counts[name] = grid.cell_count
    tails = {name: method.score.tails for name, method in surrogate.methods.items()}
    if spec.joint:
        return {JOINT: Target(tuple(spec.outputs), cell_counts, tails)}
    return {
        name: Target(
            (name,),
            {name: cell_counts[name]} if name in cell_counts and method.grid.shape else {},
            tails,
        )
        for name, method in surrogate.methods.items()
    }


def _build_intervals(
    surrogate: Surrogate, targets: Mapping[str, TargetCalibration], sample: Sample
) -> dict[str, OutputInterval]:
    intervals = {}
    for calibrated in targets.values():
        for name in calibrated.target.outputs:
            thresholds = calibrated.build_output_thresholds(name)
            matrices = thresholds.values, calibrated.threshold_matrix
            if max(np.abs(matrix).max() for matrix in matrices) >= INFINITE_SCORE:
                problem = (
                    "the threshold is infinite: std is 0 while the error is not in more "
                    "calibration rows than `confidence` allows. Make std positive, or use "
                    "`score: learned` without the `std` key."
                )
                code = "calibration-infinite-threshold"
                raise surrogate.source.make_error(problem, "outputs", name, code=code)
            bounds = surrogate.spec.outputs[name].bounds
            interval = OutputInterval(surrogate.methods[name], thresholds, 0.0, bounds)
            half_widths = interval.compute_row_half_widths(sample.outputs[name].prediction)
            intervals[name] = replace(
                interval, typical_half_width=compute_typical_half_width(half_widths)
            )
    return intervals


def _extract_coordinates(names: tuple[str, ...], batch: ScoredBatch) -> dict[str, FloatArray]:
    return {name: batch.rows.get_finite_scalars(name, "coordinates") for name in names}


def _build_error_sample(
    intervals: Mapping[str, OutputInterval],
    sample: Sample,
    sample_indices: IntArray,
    scores: CalibrationScores,
    coordinates: dict[str, FloatArray],
) -> ErrorSample:
    """`sample_indices` are the indices of the sample's rows in `scores` and `coordinates`."""
    bin_indices = {
        name: indices
        for name in intervals
        if (indices := sample.outputs[name].prediction.bin_indices) is not None
    }
    rows = np.argsort(sample.row_hashes)  # a random order that ignores the table's
    for fit_mask in scores.fit_masks.values():  # a scale model overfits its own rows
        rows = rows[~fit_mask[sample_indices[rows]]]
    if scores.weights is not None:  # systematic resampling toward the target distribution
        cumulative_weights = np.cumsum(scores.weights[sample_indices[rows]])
        steps = (np.arange(len(rows)) + 0.5) / len(rows) * cumulative_weights[-1]
        rows = rows[np.searchsorted(cumulative_weights, steps)]

    def compute_errors(name: str, indices: IntArray) -> FloatArray:
        values = take_rows(sample.outputs[name], rows[indices])
        errors: FloatArray = values.labels - values.prediction.center
        errors /= intervals[name].compute_error_unit(values.prediction)
        return errors

    cell_counts = {name: sample.outputs[name].labels.shape[1] for name in intervals}
    bin_indices, group_ids = take_rows((bin_indices, sample.group_ids), rows)
    coordinates = take_rows(coordinates, sample_indices[rows])
    group_sizes = None if scores.group_ids is None else np.bincount(scores.group_ids)
    return ErrorSample.from_errors(
        compute_errors, cell_counts, bin_indices, group_ids, rows, coordinates, group_sizes
    )


def _replace_bins(
    sample: Sample, bin_indices: Mapping[str, IntArray], sample_indices: IntArray
) -> Sample:
    outputs = {}
    for name, values in sample.outputs.items():
        prediction = replace(values.prediction, bin_indices=bin_indices[name][sample_indices])
        outputs[name] = replace(values, prediction=prediction)
    return replace(sample, outputs=outputs)
