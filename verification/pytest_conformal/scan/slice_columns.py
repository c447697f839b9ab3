"""The columns of `slices.by`, kept for every row beside its coverage.

Unlike the default slices they cannot stream: their edges are quantiles of the split itself, since
the calibration table need not have these columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pytest_conformal.arrays import IntArray, drain_chunks
from pytest_conformal.errors import InputError
from pytest_conformal.scan.batch import ScoredBatch
from pytest_conformal.scan.coverage_counts import compute_coverage_masks
from pytest_conformal.scan.rows import CategoryEncoder, Rows
from pytest_conformal.scan.slicing import format_prediction_column
from pytest_conformal.spec.schema import Spec

if TYPE_CHECKING:
    from pytest_conformal.scan.results import Calibration

PREDICTION_KEY = "prediction"


@dataclass(frozen=True)
class SliceColumns:
    values: dict[str, NDArray[Any]]  # by column: numbers, or codes into its `categories`
    categories: dict[str, list[str]]
    unit_counts: dict[str, tuple[IntArray, IntArray]]  # each row's covered and valid, by target
    group_ids: IntArray | None


def get_predicted_outputs(spec: Spec, column: str, target: str) -> list[str]:
    """Return the outputs whose predictions a name in `slices.by` means; none for a column."""
    if column == PREDICTION_KEY:
        return [target] if target in spec.outputs else list(spec.outputs)
    output = column.removesuffix("_pred")
    return [output] if output != column and output in spec.outputs else []


def get_table_columns(spec: Spec, by: Sequence[str]) -> list[str]:
    return [column for column in by if not get_predicted_outputs(spec, column, spec.targets[0])]


class SliceAccumulator:
    def __init__(
        self, spec: Spec, by: Sequence[str], calibration: Calibration, first_rows: Rows
    ) -> None:
        self._calibration, self._targets = calibration.intervals, spec.targets
        self._is_numeric = {
            name: name in first_rows.numbers or name in spec.derived_outputs
            for name in get_table_columns(spec, by)
        }
        predicted = (get_predicted_outputs(spec, name, t) for name in by for t in spec.targets)
        self._outputs = list(dict.fromkeys(name for outputs in predicted for name in outputs))

    def summarize_batch(self, batch: ScoredBatch) -> list[SliceColumns]:
        rows, categories = batch.rows, {}
        values: dict[str, NDArray[Any]] = {}
        for column in self._is_numeric:
            self._validate_column(rows, column)
            if column in rows.numbers:
                values[column] = rows.numbers[column].copy()  # a view may retain the whole batch
            else:
                values[column] = rows.categoricals[column].codes
                categories[column] = rows.categoricals[column].list_keys()
        for output in self._outputs:
            method = self._calibration.get_interval(output).method
            predictions = method.compute_point_prediction(batch.components[output])
            values[format_prediction_column(output)] = predictions.mean(axis=1)
        masks = compute_coverage_masks(
            self._calibration, batch.outputs, batch.scores, batch.valid_mask
        )
        counts = {target: masks[target].count_row_units() for target in self._targets}
        group_ids = rows.group_ids
        if group_ids is not None:
            group_ids = group_ids.astype(np.min_scalar_type(group_ids.max()))
        return [SliceColumns(values, categories, counts, group_ids)]

    def merge_states(
        self, left: list[SliceColumns], right: list[SliceColumns]
    ) -> list[SliceColumns]:
        return left + right

    def finalize_state(self, state: list[SliceColumns]) -> SliceColumns:
        encoders = {column: CategoryEncoder() for column in state[0].categories}
        for index, chunk in enumerate(state):
            codes = {
                column: encoder.encode_keys(chunk.values[column], chunk.categories[column])
                for column, encoder in encoders.items()
            }
            state[index] = replace(chunk, values=chunk.values | codes)
        categories = {column: encoder.names for column, encoder in encoders.items()}
        return replace(drain_chunks(state), categories=categories)

    def _validate_column(self, rows: Rows, column: str) -> None:
        if (column in rows.numbers) != self._is_numeric[column]:
            raise InputError(
                f"{rows.locate_row(0)}: {column} holds text in one of the table's files and "
                "numbers in another. Use one type.",
                code="table-mixed-column-types",
            )
        if column in rows.numbers:
            kind = self._calibration.predictor.region.inputs.get(column)
            if rows.numbers[column].ndim > 1 or not (kind and kind.allows_missing):
                rows.get_finite_scalars(column, "slices")
