"""Streaming counts of the default slices: each scalar input, and each target's prediction."""

from collections.abc import Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pytest_conformal.arrays import FloatArray, transform_rows
from pytest_conformal.categories import canonicalize, get_natural_sort_key
from pytest_conformal.conformal.binning import Binning
from pytest_conformal.scan.batch import ScoredBatch
from pytest_conformal.scan.slicing import (
    SliceCounter,
    SliceCounts,
    Slicing,
    format_prediction_column,
)
from pytest_conformal.spec.schema import Spec

if TYPE_CHECKING:
    from pytest_conformal.scan.coverage_counts import CoverageMasks
    from pytest_conformal.scan.results import Calibration, LabelledTable


class DefaultSlicer:
    """Takes its edges and categories from the calibration, so that a split needs one pass."""

    def __init__(self, spec: Spec, split_name: str, calibration: Calibration) -> None:
        self._calibration = calibration.intervals
        self._outputs_by_target = {
            target: [target] if target in spec.outputs else list(spec.outputs)
            for target in spec.get_claims(split_name)
            if spec.get_min_slice_coverage(split_name, target)
        }
        self._input_slicings: dict[str, Slicing] = {}
        self._category_binnings: dict[str, Binning] = {}
        self._prediction_slicings: dict[str, Slicing] = {}
        # The outputs whose cells are separate units, each in the slice of its own prediction.
        self._cellwise_outputs = {
            name
            for name, calibrated in calibration.targets.items()
            if not calibrated.target.required_cell_counts
        }
        if self._outputs_by_target:
            self._build_slicings(calibration.table)

    def count_batch(
        self, batch: ScoredBatch, masks: Mapping[str, CoverageMasks]
    ) -> dict[str, list[SliceCounts]]:
        """Return each target's counts, for each column."""

        def build_counter(slicing: Slicing, values: NDArray[Any], is_array: bool) -> SliceCounter:
            # An array's cells are never independent, so without groups each row is one.
            is_row_group = is_array and batch.rows.group_ids is None
            group_ids = batch.row_ids if is_row_group else batch.rows.group_ids
            return SliceCounter(slicing, values, group_ids)

        @cache
        def build_input_counters(is_array: bool) -> list[SliceCounter]:
            return [
                build_counter(slicing, self._get_input_values(batch, name), is_array)
                for name, slicing in self._input_slicings.items()
            ]

        counts: dict[str, list[SliceCounts]] = {}
        for target, outputs in self._outputs_by_target.items():
            unit_mask = masks[target].unit_mask
            is_array = unit_mask.shape[1] > 1
            is_single_unit = not is_array and masks[target].valid_unit_mask is None
            count_masked = count_rows = partial(
                SliceCounter.count_misses, missed_indices=np.flatnonzero(~unit_mask)
            )
            if not is_single_unit:
                covered, totals = masks[target].count_row_units()
                count_rows = partial(SliceCounter.count_units, covered=covered, totals=totals)
            counts[target] = []
            for output in outputs:
                method = self._calibration.get_interval(output).method
                predictions = method.compute_point_prediction(batch.components[output])
                values = self._reduce_predictions(output, predictions)
                counter = build_counter(self._prediction_slicings[output], values, is_array)
                # Invalid cells count here. They are all in the slice of zero predictions, where
                # excluding them would select the cells by their labels.
                counts[target].append(count_masked(counter) if is_array else count_rows(counter))
            counts[target] += map(count_rows, build_input_counters(is_array))
        return counts

    def _build_slicings(self, table: LabelledTable) -> None:
        for name, values in table.sample.inputs.items():
            if seen := table.categories.get(name):
                names = {"", *(seen.names if seen.is_typed else map(canonicalize, seen.names))}
                categories = tuple(sorted(names, key=get_natural_sort_key))
                self._category_binnings[name] = Binning(name, categories=categories)
                self._input_slicings[name] = Slicing.from_categories(
                    name, [*categories, "any other category"]
                )
            elif values.ndim == 1:
                self._input_slicings[name] = Slicing.from_values(
                    name, values, separate_zeros=False, is_reference=True
                )
        for output, labelled in table.sample.outputs.items():
            method = self._calibration.get_interval(output).method
            predictions = labelled.prediction.point_prediction
            if method.transform != "identity":
                predictions = transform_rows(method.to_physical, predictions)
            self._prediction_slicings[output] = Slicing.from_values(
                format_prediction_column(output),
                self._reduce_predictions(output, predictions),
                separate_zeros=True,
                is_reference=True,
            )

    def _reduce_predictions(self, output: str, predictions: FloatArray) -> FloatArray:
        """Return one value for each unit."""
        if output in self._cellwise_outputs:
            return predictions
        return transform_rows(lambda rows: np.asarray(rows.mean(axis=1)), predictions)

    def _get_input_values(self, batch: ScoredBatch, name: str) -> NDArray[Any]:
        if not (binning := self._category_binnings.get(name)):
            return batch.rows.numbers[name]
        column = batch.rows.categoricals[name]
        # UNKNOWN_BIN is -1, which wraps around to the last slice.
        indices = binning.assign_by_category(column.names) % (len(binning.categories) + 1)
        return indices[column.codes]
