"""The calibrated intervals: the one object that the gate tests, and that a record serves."""

from collections.abc import Iterable
from copy import replace
from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np

from pytest_conformal.arrays import FloatArray, transform_rows
from pytest_conformal.conformal.backend import (
    Array,
    convert_like,
    get_namespace,
    make_constant,
    reduce_all_cells,
)
from pytest_conformal.conformal.binning import UNKNOWN_BIN, Binning
from pytest_conformal.conformal.candidate_bins import list_candidate_bins
from pytest_conformal.conformal.error_sample import ErrorSample
from pytest_conformal.conformal.limits import (
    Limits,
    Rounding,
    clip_to_limits,
    compute_decidable_mask,
    is_within,
)
from pytest_conformal.conformal.method import IntervalMethod
from pytest_conformal.conformal.precision import (
    FLOAT32_INTEGER_LIMIT,
    ROUNDING_ULPS,
    get_float_info,
    is_single_precision,
    round_down,
    round_up,
)
from pytest_conformal.conformal.region import Columns, ValidRegion, intersect_masks
from pytest_conformal.conformal.scores import Prediction, PredictionComponents, TailThresholds


@dataclass(frozen=True)
class Thresholds:
    """The score thresholds of one output."""

    values: FloatArray  # (bins, cells, tails)

    @classmethod
    def from_matrix(cls, matrix: FloatArray, tail_count: int = 1) -> Self:
        """`matrix` has shape (bins, cells * tails)."""
        return cls(matrix.reshape(len(matrix), -1, tail_count))

    def to_matrix(self) -> FloatArray:
        """The inverse of `from_matrix`."""
        return self.values.reshape(self.bin_count, -1)

    @property
    def bin_count(self) -> int:
        return len(self.values)

    def select(self, prediction: Prediction) -> TailThresholds:
        """Return each row's thresholds, as arrays that broadcast to (rows, cells)."""
        like, bin_indices = prediction.point_prediction, prediction.bin_indices
        by_tail = self.values.transpose(2, 0, 1)
        matrices = [make_constant(matrix, like) for matrix in by_tail]
        if bin_indices is None:
            return matrices
        xp, candidates = get_namespace(like), prediction.candidate_bins or [bin_indices]
        return [
            reduce(xp.maximum, (xp.take(matrix, indices, axis=0) for indices in candidates))
            for matrix in matrices
        ]


@dataclass(frozen=True)
class OutputInterval:
    method: IntervalMethod
    thresholds: Thresholds
    typical_half_width: float  # in transformed units
    bounds: Limits | None = None
    tested_range: Limits | None = None  # of the point prediction, in physical units
    untested_bins: tuple[int, ...] = ()  # the indices of the bins that are not served

    def compute_range_mask(self, components: PredictionComponents) -> Array | None:
        """Mask the predictions in `tested_range`. An array's row must be inside in every cell."""
        if self.tested_range is None:
            return None
        values = self.method.compute_required_prediction(components)
        mask = is_within(values, self.tested_range)
        if not self.method.grid.row_shape:
            return mask
        return reduce_all_cells(mask | get_namespace(values).isnan(values))[:, None]

    def compute_tested_bin_mask(
        self, components: PredictionComponents | None, column_bin_indices: Array | None
    ) -> Array | None:
        """Mask the rows in a tested bin. Without `components`, any prediction bin suffices."""
        if not self.untested_bins:
            return None
        tested_mask = ~np.isin(np.arange(self.thresholds.bin_count), self.untested_bins)
        if components is None:
            bin_indices = column_bin_indices
            tested_mask = np.any(tested_mask.reshape(-1, self.method.prediction_bin_count), axis=1)
        else:
            bin_indices = self.method.assign_bins(components, column_bin_indices)
        if bin_indices is None:
            return None
        return get_namespace(bin_indices).take(make_constant(tested_mask, bin_indices), bin_indices)

    def compute_half_widths(self, prediction: Prediction) -> Array:
        return self.method.score.compute_half_widths(prediction, self.thresholds.select(prediction))

    def compute_row_half_widths(self, prediction: Prediction) -> FloatArray:
        """Return each row's mean over its cells, with shape (rows, 1)."""
        return transform_rows(
            lambda rows: np.asarray(self.compute_half_widths(rows).mean(axis=1, keepdims=True)),
            prediction,
        )

    def compute_bounds(self, prediction: Prediction) -> tuple[Array, Array]:
        """In physical units, rounded outward so that a label on a bound is inside the interval."""
        center, score = prediction.point_prediction, self.method.score
        is_single, info = is_single_precision(center), get_float_info(center)
        rounding = ROUNDING_ULPS * float(info.eps)
        relative_error = rounding + score.compute_float32_error() if is_single else rounding
        values = self.thresholds.values
        widened = Thresholds(round_up(values + relative_error * np.abs(values), center))
        slack: Array = None
        if is_single or self.method.transform != "identity":
            terms = [center] if prediction.location is None else [center, prediction.location]
            slack = self.method.compute_rounding_slack(prediction.quantiles or terms)
        if is_single and prediction.location is not None:
            slack = slack + score.compute_float32_location_error()
        if is_single:  # a subnormal prediction, scale or margin may be flushed to zero
            slack = slack + float(info.smallest_normal) * (2 + self._get_max_scaled_threshold())
        lower, upper = score.compute_bounds(prediction, widened.select(prediction), slack)
        return (
            self._to_clipped_physical(lower, round_down),
            self._to_clipped_physical(upper, round_up),
        )

    def compute_margins(self, prediction: Prediction) -> tuple[Array, Array]:
        """Return prediction - lower and upper - prediction, in transformed units."""
        thresholds = self.thresholds.select(prediction)
        lower, upper = self.method.score.compute_bounds(prediction, thresholds)
        return prediction.point_prediction - lower, upper - prediction.point_prediction

    def compute_error_unit(self, prediction: Prediction) -> Array:
        """Return the half-widths, with zeros replaced so that errors can be divided by them."""
        half_widths = self.compute_half_widths(prediction)
        replacement = self.typical_half_width or 1.0
        return get_namespace(half_widths).where(half_widths > 0, half_widths, replacement)

    def add_errors(self, prediction: Prediction, errors: Array) -> Array:
        """Add `errors`, which are in half-widths. The result is in physical units."""
        scaled_errors = errors * self.compute_error_unit(prediction)
        return self._to_clipped_physical(prediction.center + scaled_errors)

    def _get_max_scaled_threshold(self) -> float:
        values = self.thresholds.values
        is_scaled = "std" in self.method.score.required_components
        return float(np.abs(values[np.isfinite(values)]).max(initial=0)) if is_scaled else 0.0

    def _to_clipped_physical(self, transformed: Array, rounding: Rounding | None = None) -> Array:
        return clip_to_limits(self.method.to_physical(transformed), self.bounds, rounding)


@dataclass(frozen=True)
class InputContext:
    """The values that depend on the input rows, and not on the output."""

    columns: Columns
    accepted_mask: Array | None  # None if every row is accepted
    bin_indices: Array | None  # of the `by` column; UNKNOWN_BIN for a row in no bin

    def compute_row_mask(self) -> Array | None:
        """Mask the rows that are accepted and in a bin."""
        binned_mask = None if self.bin_indices is None else self.bin_indices != UNKNOWN_BIN
        return intersect_masks([self.accepted_mask, binned_mask])

    def compute_lookup_indices(self, like: Array) -> Array | None:
        """Return `bin_indices` in the library of `like`, with 0 in place of UNKNOWN_BIN."""
        if (indices := self.bin_indices) is None:
            return None
        return convert_like(get_namespace(indices).where(indices == UNKNOWN_BIN, 0, indices), like)


@dataclass(frozen=True)
class IntervalPredictor:
    region: ValidRegion
    binning: Binning | None  # of the `by` column; an output may also have prediction bins
    outputs: dict[str, OutputInterval]
    error_sample: ErrorSample

    def get_bin_names(self, output: str) -> list[str]:
        return self.outputs[output].method.get_bin_names(self.binning)

    def get_required_columns(self, outputs: Iterable[str]) -> list[str]:
        """Return the columns that determine the widths of `outputs`. A guard may need more."""
        needs_inputs = any(self.outputs[name].method.score.needs_scale_model for name in outputs)
        required = [self.binning.column] if self.binning else []
        return [*required, *self.region.inputs] if needs_inputs else required

    def build_context(self, columns: Columns, accepted: Array | None = None) -> InputContext:
        binning = self.binning
        bin_indices = binning.assign_bins(columns[binning.column]) if binning else None
        accepted_mask = intersect_masks([self.region.compute_accepted_mask(columns), accepted])
        return InputContext(columns, accepted_mask, bin_indices)

    def build_prediction(
        self, output: str, components: PredictionComponents, context: InputContext
    ) -> Prediction:
        """`components` have shape (rows, cells)."""
        method, like = self.outputs[output].method, next(iter(components.values()))
        indices = context.compute_lookup_indices(like)
        prediction = method.build_prediction(components, indices, context.columns)
        column_bins = self._list_candidate_column_bins(context)
        prediction_bins = method.list_candidate_prediction_bins(components)
        if not prediction_bins:
            candidates = [method.assign_bins(components, column_bin) for column_bin in column_bins]
            return replace(prediction, candidate_bins=candidates)
        candidates = [
            column_bin * method.prediction_bin_count + prediction_bin
            for column_bin in column_bins or [0 if indices is None else indices]
            for prediction_bin in prediction_bins
        ]
        return replace(prediction, candidate_bins=candidates)

    def compute_valid_mask(
        self, output: str, components: PredictionComponents, context: InputContext
    ) -> Array | None:
        """Mark the cells that get an interval, broadcastable to (rows, cells). None means all."""
        interval = self.outputs[output]
        indices = context.compute_lookup_indices(next(iter(components.values())))
        column_bins = self._list_candidate_column_bins(context, FLOAT32_INTEGER_LIMIT)
        tested_masks = [
            interval.compute_tested_bin_mask(components, column_bin)
            for column_bin in column_bins or [indices]
        ]
        scale_model = interval.method.score.scale_model
        features = scale_model.features if scale_model else ()
        category_masks = [
            compute_decidable_mask(context.columns[feature.input_name], feature.category)
            for feature in features
            if feature.kind == "category" and feature.input_name in context.columns
        ]
        row_mask = intersect_masks([context.compute_row_mask(), *tested_masks, *category_masks])
        invalid = interval.method.find_invalid_cells(components)
        cell_masks = [~invalid_mask for _, invalid_mask, _ in invalid]
        cell_masks.append(interval.compute_range_mask(components))
        return intersect_masks([None if row_mask is None else row_mask[:, None], *cell_masks])

    def allow_extrapolation(self) -> IntervalPredictor:
        """Return a copy that also serves what was not tested. The guard still applies."""
        inputs = {name: replace(kind, is_closed=False) for name, kind in self.region.inputs.items()}
        outputs = {
            name: replace(interval, tested_range=None, untested_bins=())
            for name, interval in self.outputs.items()
        }
        return replace(self, region=replace(self.region, inputs=inputs, domain={}), outputs=outputs)

    def perturb(self, output: str, prediction: Prediction, draws: Array) -> Array:
        """Return a plausible true value for each row, from the stored errors at indices `draws`."""
        like = prediction.point_prediction
        errors = self.error_sample.get_errors(output, draws, prediction.bin_indices, like)
        return self.outputs[output].add_errors(prediction, errors)

    def _list_candidate_column_bins(
        self, context: InputContext, min_magnitude: float = 0
    ) -> list[Array]:
        if not self.binning or self.binning.column not in context.columns:
            return []
        return list_candidate_bins(
            self.binning, context.columns[self.binning.column], min_magnitude
        )


def apply_nan_mask(values: Array, valid_mask: Array | None) -> Array:
    if valid_mask is None or (isinstance(valid_mask, np.ndarray) and valid_mask.all()):
        return values
    offsets = make_constant(0.0, values), make_constant(np.nan, values)
    return values + get_namespace(values).where(convert_like(valid_mask, values), *offsets)


def compute_typical_half_width(half_widths: FloatArray) -> float:
    """Return the median over rows of the mean over cells, since most cells may have zero width."""
    return float(np.median(half_widths.mean(axis=1)))
