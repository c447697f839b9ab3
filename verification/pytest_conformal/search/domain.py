"""The spec's `domain` as a unit hypercube, and evaluation of the model at points in it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from pytest_conformal.arrays import BoolArray, FloatArray, InputArrays, count_rows
from pytest_conformal.category_arrays import (
    build_category_array,
    find_common_dtype,
    format_category,
)
from pytest_conformal.conformal.method import IntervalMethod
from pytest_conformal.conformal.scores import Prediction, PredictionComponents
from pytest_conformal.scan.results import ScanResults

ALL_EXCLUDED_HINT = "Widen the guard, or set `domain` to the ranges that the guard accepts."
_MAX_NUMERIC_DIMENSIONS = 2_000
_MAX_BATCH_CELL_COUNT = 2_000_000
_MISSING_THRESHOLD = 0.75  # a missing-value coordinate above this makes its input NaN


@dataclass(frozen=True)
class ProbeResult:
    """One output at inputs that come from no table. Arrays have the shape (rows, cells)."""

    physical_values: FloatArray  # the point prediction in physical units
    prediction: Prediction
    valid_mask: BoolArray  # whether an interval can be computed


def probe_model(results: ScanResults, inputs: InputArrays) -> dict[str, ProbeResult]:
    """Keep invalid values. If the binning column is not an input, use the most frequent bin."""
    methods = results.surrogate.methods
    binning = results.calibration.predictor.binning if results.spec.calibration else None
    bin_indices = None
    if binning and binning.column in inputs:
        bin_indices = np.maximum(binning.assign_bins(inputs[binning.column]), 0)
    elif binning:
        output, calibration_bins = next(iter(results.calibration.scores.bin_indices.items()))
        column_bins = calibration_bins // methods[output].prediction_bin_count
        bin_indices = np.full(count_rows(inputs), np.bincount(column_bins).argmax())
    probes = {}
    for output, components in results.surrogate.predict(inputs).items():
        method = methods[output]
        with np.errstate(all="ignore"):
            probes[output] = ProbeResult(
                method.compute_point_prediction(components),
                method.build_prediction(components, bin_indices, inputs),
                compute_valid_mask(method, components),
            )
    return probes


def compute_valid_mask(method: IntervalMethod, components: PredictionComponents) -> BoolArray:
    invalid_masks = [mask for _, mask, _ in method.find_invalid_cells(components)]
    invalid_masks += [~np.isfinite(values) for values in components.values()]
    return np.asarray(~np.any(invalid_masks, axis=0))


class SearchDomain:
    """Converts between points in [0, 1]^dimension_count and model inputs, and counts evaluations.

    A point has one coordinate for each cell of a numeric input, then one for each such cell that
    may be missing, then one for each categorical input. `values` are the numeric cells in their
    own units, with the shape (rows, numeric_dimension_count).
    """

    def __init__(self, results: ScanResults) -> None:
        self._results = results
        self._kinds = kinds = results.surrogate.region.inputs
        self._categories = {
            name: _collect_categories(results, name) for name in kinds if kinds[name].is_category
        }
        numeric_names = [name for name in kinds if not kinds[name].is_category]
        cell_counts = [kinds[name].grid.cell_count for name in numeric_names]
        column_names = np.repeat(numeric_names, cell_counts)
        if len(column_names) > _MAX_NUMERIC_DIMENSIONS:
            problem = (
                f"the inputs have {len(column_names):,} numeric values, but the search supports at "
                f"most {_MAX_NUMERIC_DIMENSIONS:,}. Replace `domain` with a `guard`."
            )
            raise results.source.make_error(problem, "domain", code="domain-too-many-dimensions")
        self.column_indices = {name: np.flatnonzero(column_names == name) for name in numeric_names}
        limits = [results.spec.domain[name] for name in column_names]
        self.lower, self.upper = np.array(limits, dtype=float).T
        self._nullable_columns = np.flatnonzero(
            [kinds[name].allows_missing for name in column_names]
        )
        self.numeric_dimension_count = len(column_names)
        self.dimension_count = (
            len(column_names) + len(self._nullable_columns) + len(self._categories)
        )
        self.rng = np.random.default_rng(results.spec.search.seed)
        self.evaluation_count = 0

    def decode_points(self, points: FloatArray) -> InputArrays:
        boundaries = np.cumsum([self.numeric_dimension_count, len(self._nullable_columns)])
        fractions, missing_coordinates, category_coordinates = np.split(points, boundaries, 1)
        # This form of interpolation maps 0 and 1 exactly to the limits.
        values = self.lower * (1 - fractions) + self.upper * fractions
        values = np.clip(values, self.lower, self.upper)
        missing_mask = missing_coordinates > _MISSING_THRESHOLD
        values[:, self._nullable_columns] += np.where(missing_mask, np.nan, 0)
        inputs = dict(self.split_values(values))
        for (name, categories), coordinates in zip(
            self._categories.items(), category_coordinates.T, strict=True
        ):
            indices = (coordinates * len(categories)).astype(int)
            inputs[name] = categories[indices.clip(max=len(categories) - 1)]
        return {name: inputs[name] for name in self._kinds}

    def encode_inputs(self, inputs: InputArrays) -> FloatArray:
        span = np.where(self.upper > self.lower, self.upper - self.lower, 1)
        fractions = (self.stack_values(inputs) - self.lower) / span
        category_coordinates = []
        for name, categories in self._categories.items():
            indices = {repr(category): index for index, category in enumerate(categories)}
            category_coordinates.append(
                [(indices[repr(value)] + 0.5) / len(categories) for value in inputs[name]]
            )
        missing_mask = np.isnan(fractions[:, self._nullable_columns])
        numeric_coordinates = np.nan_to_num(fractions).clip(0, 1)
        return np.column_stack([numeric_coordinates, missing_mask, *category_coordinates])

    def split_values(self, values: FloatArray) -> InputArrays:
        """Return the numeric inputs by name. This is the inverse of `stack_values`."""
        return {
            name: self._kinds[name].grid.from_cells(values[:, columns])
            for name, columns in self.column_indices.items()
        }

    def stack_values(self, inputs: InputArrays) -> FloatArray:
        return np.hstack(
            [self._kinds[name].grid.to_cells(inputs[name]) for name in self.column_indices]
        )

    def describe_point(self, point: FloatArray) -> dict[str, object]:
        """Return the inputs at one point as built-in types, for metrics and messages."""
        return _extract_first_row(self.decode_points(point[None]))

    def describe_values(self, values: FloatArray) -> dict[str, object]:
        return _extract_first_row(self.split_values(values[None]))

    def iter_batches(self, points: FloatArray) -> Iterator[FloatArray]:
        """Split points, or groups of points, into batches whose predictions fit in memory."""
        cell_count = self._results.surrogate.output_cell_count
        divisor = cell_count * points[:1].size or 1
        batch_size = max(1, _MAX_BATCH_CELL_COUNT * self.dimension_count // divisor)
        return (points[start : start + batch_size] for start in range(0, len(points), batch_size))

    def sample_sobol(self, count: int) -> FloatArray:
        sobol = scipy.stats.qmc.Sobol(self.dimension_count, rng=self.rng)
        return sobol.random_base2((count - 1).bit_length())[:count]

    def sample_corners(self, max_count: int) -> FloatArray:
        if 2**self.dimension_count <= max_count:
            return np.array(list(product((0.0, 1.0), repeat=self.dimension_count)))
        return self.rng.integers(2, size=(max_count, self.dimension_count)).astype(float)

    def sample_faces(self, count: int) -> FloatArray:
        """Return points that have between one and all of their coordinates at 0 or 1."""
        points = self.sample_sobol(count)
        boundary_mask = self.rng.random(points.shape) < self.rng.random((count, 1))
        boundary_mask[np.arange(count), self.rng.integers(self.dimension_count, size=count)] = True
        return np.where(boundary_mask, np.round(points), points)

    def compute_accepted_mask(self, points: FloatArray) -> BoolArray:
        return self._results.surrogate.compute_accepted_mask(self.decode_points(points))

    def probe_points(self, points: FloatArray) -> dict[str, ProbeResult]:
        """`points` must not be empty."""
        self.evaluation_count += len(points)
        return probe_model(self._results, self.decode_points(points))


def _collect_categories(results: ScanResults, name: str) -> NDArray[Any]:
    """Return the categories in the labelled tables, including the missing value if it occurs."""
    columns = [table.sample.inputs[name] for table in results.labelled_tables]
    categories = {repr(value): value for column in columns for value in column}
    if not categories:
        problem = (
            f"the search requires a labelled table that contains the categories of {name}. "
            "Replace `no_interval` with `calibration` and `splits`, or remove `domain` and "
            "every `bounds`."
        )
        raise results.source.make_error(problem, "domain", code="domain-no-categories")
    values = (categories[text] for text in sorted(categories))
    return build_category_array(values, None).view(find_common_dtype(columns))


def _extract_first_row(inputs: InputArrays) -> dict[str, object]:
    return {
        name: (format_category(values[0]) or np.nan)
        if values.dtype == object
        else values[0].tolist()
        for name, values in inputs.items()
    }
