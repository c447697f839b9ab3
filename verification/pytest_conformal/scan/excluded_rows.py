"""The errors of the model and of the fallback on the rows that the guard or domain excludes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from pytest_conformal.arrays import FloatArray, IntArray, add_padded
from pytest_conformal.conformal.predictor import IntervalPredictor
from pytest_conformal.errors import InputError
from pytest_conformal.scan.accumulators import ExactSum
from pytest_conformal.scan.batch import add_derived_labels, predict_rows
from pytest_conformal.scan.rows import Rows
from pytest_conformal.surrogate import Surrogate


@dataclass(frozen=True)
class ErrorTotals:
    """A predictor's absolute errors on labelled cells, in transformed units."""

    cell_count: int = 0
    finite_count: int = 0
    error_sum: ExactSum = field(default_factory=ExactSum)
    within_half_width_count: int = 0

    def __add__(self, other: ErrorTotals) -> ErrorTotals:
        return ErrorTotals(
            self.cell_count + other.cell_count,
            self.finite_count + other.finite_count,
            self.error_sum + other.error_sum,
            self.within_half_width_count + other.within_half_width_count,
        )

    @property
    def mean(self) -> float | None:
        return self.error_sum.compute_mean(self.finite_count) if self.finite_count else None


@dataclass(frozen=True)
class ExcludedRows:
    group_row_counts: IntArray
    surrogate_errors: dict[str, ErrorTotals]
    fallback_errors: dict[str, ErrorTotals]
    surrogate_failure: str | None = None
    fallback_nonfinite_count: int = 0
    locate_first_fallback_nonfinite: Callable[[], str] | None = None

    @classmethod
    def from_no_rows(cls, surrogate: Surrogate) -> ExcludedRows:
        no_errors = dict.fromkeys(surrogate.methods, ErrorTotals())
        return cls(np.zeros(0, dtype=np.int64), no_errors, no_errors)

    def __add__(self, other: ExcludedRows) -> ExcludedRows:
        outputs = self.surrogate_errors
        return ExcludedRows(
            add_padded(self.group_row_counts, other.group_row_counts),
            {name: self.surrogate_errors[name] + other.surrogate_errors[name] for name in outputs},
            {name: self.fallback_errors[name] + other.fallback_errors[name] for name in outputs},
            self.surrogate_failure or other.surrogate_failure,
            self.fallback_nonfinite_count + other.fallback_nonfinite_count,
            self.locate_first_fallback_nonfinite or other.locate_first_fallback_nonfinite,
        )


def evaluate_excluded_rows(
    surrogate: Surrogate, predictor: IntervalPredictor, rows: Rows
) -> ExcludedRows:
    """This calls the model and the fallback."""
    state, spec = ExcludedRows.from_no_rows(surrogate), surrogate.spec
    if rows.group_ids is not None:
        state = replace(state, group_row_counts=np.bincount(rows.group_ids))
    complete_mask = predictor.region.compute_complete_mask(rows.get_inputs(spec))
    if complete_mask is not None:
        rows = rows.filter(complete_mask)
    if not len(rows) or not spec.guard:
        return state
    evaluator = _Evaluator(surrogate, predictor)
    with np.errstate(all="ignore"):
        return evaluator.evaluate_fallback(evaluator.evaluate_surrogate(state, rows), rows)


class _Evaluator:
    def __init__(self, surrogate: Surrogate, predictor: IntervalPredictor) -> None:
        self._surrogate, self._predictor = surrogate, predictor

    def evaluate_surrogate(self, state: ExcludedRows, rows: Rows) -> ExcludedRows:
        surrogate = self._surrogate
        try:
            inputs = rows.get_inputs(surrogate.spec)
            rows = add_derived_labels(surrogate, rows, inputs)
            components = predict_rows(surrogate, rows, inputs)
        except InputError as error:  # a model may fail on the rows that its guard excludes
            return replace(state, surrogate_failure=str(error))
        predictions = {
            name: method.compute_point_prediction(components[name])
            for name, method in surrogate.methods.items()
        }
        return replace(state, surrogate_errors=self._sum_errors(rows, predictions))

    def evaluate_fallback(self, state: ExcludedRows, rows: Rows) -> ExcludedRows:
        surrogate = self._surrogate
        if not (fallback := surrogate.loader.fallback):
            return state
        inputs = rows.get_inputs(surrogate.spec)
        rows, outputs = add_derived_labels(surrogate, rows, inputs), fallback.predict(inputs)
        predictions = {
            name: surrogate.methods[name].grid.to_cells(values)
            for name, values in (outputs | surrogate.derive_values(outputs, inputs)).items()
        }
        finite_masks = [np.isfinite(cells).all(axis=1) for cells in predictions.values()]
        indices = np.flatnonzero(~np.all(finite_masks, axis=0)).tolist()
        return replace(
            state,
            fallback_errors=self._sum_errors(rows, predictions),
            fallback_nonfinite_count=len(indices),
            locate_first_fallback_nonfinite=rows.make_locator(indices[0]) if indices else None,
        )

    def _sum_errors(
        self, rows: Rows, physical_predictions: Mapping[str, FloatArray]
    ) -> dict[str, ErrorTotals]:
        totals = {}
        for name, method in self._surrogate.methods.items():
            labels = method.to_transformed(self._surrogate.mappings[name].get_labels(rows.numbers))
            predictions = method.to_transformed(physical_predictions[name])
            errors = np.abs(labels - predictions)[np.isfinite(labels)]
            finite = errors[np.isfinite(errors)]
            within_count = np.count_nonzero(
                finite <= self._predictor.outputs[name].typical_half_width
            )
            totals[name] = ErrorTotals(
                len(errors), len(finite), ExactSum(float(finite.sum())), int(within_count)
            )
        return totals
