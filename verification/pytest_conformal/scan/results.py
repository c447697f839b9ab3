"""What the scan hands to the checks: the calibration, each split, and the whole."""

from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from pytest_conformal.arrays import FloatArray, IntArray, map_row_blocks, take_rows
from pytest_conformal.conformal.binning import group_rows_by_bin
from pytest_conformal.conformal.calibration import CalibrationScores, TargetCalibration
from pytest_conformal.conformal.error_sample import ErrorSample
from pytest_conformal.conformal.grid import Grid
from pytest_conformal.conformal.order_statistics import CoverageGuarantee
from pytest_conformal.conformal.predictor import (
    IntervalPredictor,
    OutputInterval,
    compute_typical_half_width,
)
from pytest_conformal.conformal.scores import Prediction
from pytest_conformal.errors import InputError
from pytest_conformal.records.schema import History, IntervalSummary, PredictionSketch
from pytest_conformal.resources import FileManifest
from pytest_conformal.scan.categories import Categories
from pytest_conformal.scan.coverage_counts import SplitCounts, TargetCounts
from pytest_conformal.scan.dependence import Dependence
from pytest_conformal.scan.excluded_rows import ExcludedRows
from pytest_conformal.scan.executors import ScanExecutor
from pytest_conformal.scan.points import SampledPoints
from pytest_conformal.scan.prediction_stats import PredictionStats
from pytest_conformal.scan.range_filter import RangeCounts
from pytest_conformal.scan.reader import TableSummary
from pytest_conformal.scan.row_index import Matches, RowIndex
from pytest_conformal.scan.sample import Sample
from pytest_conformal.scan.sample_coverage import SampleCoverage
from pytest_conformal.scan.shift import CovariateShift
from pytest_conformal.scan.slice_columns import SliceColumns
from pytest_conformal.scan.tested_range import Extremes
from pytest_conformal.spec.loading import SpecFile
from pytest_conformal.spec.schema import Spec
from pytest_conformal.stats.coverage_counts import CoverageCounts
from pytest_conformal.surrogate import Surrogate


@dataclass(frozen=True)
class LabelledTable:
    """What is computed for every labelled table, whether it calibrates or tests."""

    summary: TableSummary
    row_count: int  # that the guard and the domain accept, inside the tested ranges
    prediction_stats: dict[str, PredictionStats]
    sample: Sample
    dependence: Dependence
    matches: dict[str, Matches]  # by the name of the indexed table
    categories: Categories
    range_counts: RangeCounts
    extremes: Extremes  # empty for a split
    prediction_sketch: PredictionSketch | None  # only for stored predictions

    @property
    def scored_row_count(self) -> int:
        """The rows that the guard and the domain accept, inside the tested ranges or not."""
        return self.range_counts.inside_count + self.range_counts.outside_count

    @property
    def excluded_row_count(self) -> int:
        return self.summary.row_count - self.row_count

    @property
    def duplication_factor(self) -> float:
        return self.dependence.duplication_factor

    @property
    def predictions_checksum(self) -> str:
        checksum = sum(stats.checksum for stats in self.prediction_stats.values()) % 2**64
        return f"{self.scored_row_count}:{checksum:016x}"


@dataclass(frozen=True)
class HalfWidth:
    """Over the calibration rows, in transformed units."""

    median: float
    mean: float


@dataclass(frozen=True)
class OutputWidths:
    overall: HalfWidth
    bins: dict[str, HalfWidth]  # by name


@dataclass(frozen=True)
class CalibratedIntervals:
    """The part of a calibration that a split's scan needs, and so sends to its workers."""

    guarantee: CoverageGuarantee
    targets: dict[str, TargetCalibration]
    predictor: IntervalPredictor

    def get_interval(self, output: str) -> OutputInterval:
        return self.predictor.outputs[output]


@dataclass(frozen=True)
class Calibration(CalibratedIntervals):
    table: LabelledTable
    scores: CalibrationScores
    row_index: RowIndex
    shift: CovariateShift | None
    # Each has this table and these scores, with other thresholds.
    extra_levels: dict[Fraction, Calibration] = field(default_factory=dict, kw_only=True)
    # By output, for `summarize_intervals`. A copy starts with an empty cache.
    summary_cache: dict[str, IntervalSummary] = field(default_factory=dict, init=False)

    @property
    def group_ids(self) -> IntArray | None:
        return self.scores.group_ids

    @property
    def intervals(self) -> CalibratedIntervals:
        targets = {name: target.without_scores() for name, target in self.targets.items()}
        predictor = replace(self.predictor, error_sample=ErrorSample())
        return CalibratedIntervals(self.guarantee, targets, predictor)

    def compute_widths(self, output: str) -> OutputWidths:
        interval, names = self.get_interval(output), self.predictor.get_bin_names(output)
        prediction, bins = self.table.sample.outputs[output].prediction, {}
        if prediction.bin_indices is not None:
            for index, rows in enumerate(group_rows_by_bin(prediction.bin_indices, len(names))):
                # A rare bin may have no row in the sample of a large table.
                subset = take_rows(prediction, rows) if len(rows) else prediction
                subset = replace(subset, bin_indices=np.full(len(subset.point_prediction), index))
                bins[names[index]] = _summarize_half_widths(interval, subset)
        return OutputWidths(_summarize_half_widths(interval, prediction), bins)


@dataclass(frozen=True)
class SplitResult:
    name: str
    table: LabelledTable
    counts: SplitCounts
    sample_coverage: dict[str, SampleCoverage]  # by output and target
    slice_columns: SliceColumns | None
    excluded: ExcludedRows
    is_sequential: bool
    lower_bound_alpha: float
    # Empty for a split without a claim.
    extra_levels: dict[Fraction, SplitResult] = field(default_factory=dict, kw_only=True)

    @property
    def is_grouped(self) -> bool:
        return bool(len(self.counts.group_row_counts))

    def has_variable_size(self, target: str) -> bool:
        """If so, the unmasked counts of `cover: cells` are of one sampled point per row."""
        return isinstance(self.table.sample.outputs.get(target), SampledPoints)

    def get_units_per_row(self, target: str) -> int:
        """Return the number of cells under `cover: cells`, and otherwise 1."""
        return self.sample_coverage[target].units_per_row

    def get_target_counts(self, target: str) -> TargetCounts:
        return self.counts.targets[target]

    def get_coverage_counts(self, target: str) -> CoverageCounts:
        """Return the counts of valid cells, from which the lower bound is computed."""
        return self._coverage_counts[target]

    def get_unmasked_counts(self, target: str) -> CoverageCounts:
        """Return the pooled counts of all cells, which the calibration's guarantee applies to."""
        counts = self.get_target_counts(target)
        covered_count = int(counts.bin_covered_counts.sum())
        return CoverageCounts(
            covered_count,
            self.get_units_per_row(target) * self.table.row_count,
            covered_count - int(counts.bin_strict_counts.sum()),
            duplication_factor=self.table.duplication_factor,
            is_sequential=self.is_sequential,
            alpha=self.lower_bound_alpha,
        )

    def has_masked_units(self, target: str) -> bool:
        """Return whether invalid cells make the two kinds of counts differ."""
        if self.has_variable_size(target):
            return False
        valid, unmasked = self.get_coverage_counts(target), self.get_unmasked_counts(target)
        return valid.total_count < unmasked.total_count or valid.coverage != unmasked.coverage

    def get_bin_coverage_counts(self, target: str) -> list[CoverageCounts]:
        counts, units_per_row = self.get_target_counts(target), self.get_units_per_row(target)
        columns = counts.bin_row_counts, counts.bin_covered_counts, counts.bin_strict_counts
        return [
            CoverageCounts(covered_count, units_per_row * row_count, covered_count - strict_count)
            for row_count, covered_count, strict_count in np.column_stack(columns).tolist()
        ]

    @cached_property
    def _coverage_counts(self) -> dict[str, CoverageCounts]:
        return {target: self._build_coverage_counts(target) for target in self.counts.targets}

    def _build_coverage_counts(self, target: str) -> CoverageCounts:
        counts, unmasked = self.get_target_counts(target), self.get_unmasked_counts(target)
        if not counts.valid_count:  # the scan allows this only for a target without a claim
            return unmasked
        pooled = replace(
            unmasked, covered_count=counts.valid_covered_count, total_count=counts.valid_count
        )
        if self.is_grouped:
            return replace(
                pooled,
                group_covered_counts=counts.group_covered_counts,
                group_sizes=counts.group_valid_counts,
            )
        if not counts.row_histogram:
            return pooled
        # A row is one independent observation, however many cells it has.
        entries = sorted((*pair, row_count) for pair, row_count in counts.row_histogram.items())
        covered_counts, sizes, multiplicities = np.transpose(entries)
        return replace(
            pooled,
            group_covered_counts=covered_counts,
            group_sizes=sizes,
            group_multiplicities=multiplicities,
        )


@dataclass(frozen=True)
class ScanResults:
    source: SpecFile
    history: History
    manifest: FileManifest
    file_hashes: dict[str, str]  # by the path relative to the spec
    model_sha256: str
    surrogate: Surrogate
    training: TableSummary | None
    optional_calibration: Calibration | None  # None for a model without an interval
    splits: dict[str, SplitResult]
    split_errors: dict[str, InputError]  # of the splits that could not be scanned
    executor: ScanExecutor  # for a check that scans a table again
    parent: ScanResults | None = None  # at an extra confidence level, the first level's results

    @property
    def spec(self) -> Spec:
        return self.source.spec

    @property
    def calibration(self) -> Calibration:
        assert self.optional_calibration
        return self.optional_calibration

    @property
    def labelled_tables(self) -> list[LabelledTable]:
        """The calibration table, then those of the splits."""
        calibration = None if self.spec.is_uncalibrated else self.optional_calibration
        scanned = (calibration, *self.splits.values())
        return [result.table for result in scanned if result]

    def select_level(self, level: Fraction) -> ScanResults:
        """Return the results at one of the spec's extra confidence levels."""
        return replace(
            self,
            parent=self,
            source=replace(self.source, spec=self.spec.extra_levels[level]),
            optional_calibration=self.calibration.extra_levels[level],
            splits={
                name: split.extra_levels[level]
                for name, split in self.splits.items()
                if split.extra_levels
            },
        )

    def get_grid(self, output: str) -> Grid:
        return self.surrogate.methods[output].grid


def _summarize_half_widths(interval: OutputInterval, prediction: Prediction) -> HalfWidth:
    # The offset makes the mean exact if all values are equal.
    offset = interval.compute_half_widths(take_rows(prediction, slice(1))).flat[0]

    def summarize_rows(rows: Prediction) -> tuple[FloatArray, float]:
        half_widths = interval.compute_half_widths(rows)
        return half_widths.mean(axis=1, keepdims=True), np.sum(half_widths - offset)

    row_means, sums = zip(*map_row_blocks(summarize_rows, prediction), strict=True)
    mean = float(offset + sum(sums) / prediction.point_prediction.size)
    return HalfWidth(compute_typical_half_width(np.concatenate(row_means)), mean)
