"""The common interface of all model formats."""

from collections.abc import Callable

import numpy as np

from pytest_conformal.arrays import FloatArray, InputArrays, count_rows
from pytest_conformal.errors import InputError
from pytest_conformal.models.dependencies import Dependencies
from pytest_conformal.models.outputs import OutputLayout, Predictions
from pytest_conformal.ragged_arrays import RaggedArray

type PredictFunction = Callable[[InputArrays], Predictions]

_PROBE_ROW_COUNT = 11
# Relative to an output's largest magnitude. The batch size selects kernels that round differently.
_SAME_BATCH_TOLERANCE = 1e-5
_OTHER_BATCH_TOLERANCE = 1e-2


class Predictor:
    """Calls a model. The first call verifies that it is deterministic and independent by row."""

    def __init__(
        self,
        name: str,
        layout: OutputLayout,
        predict: PredictFunction,
        get_dependencies: Callable[[], Dependencies],
    ) -> None:
        self._name = name
        self._layout = layout
        self._predict = predict
        self._get_dependencies = get_dependencies
        self._verified_row_count = 0

    @property
    def dependencies(self) -> Dependencies:
        return self._get_dependencies()

    def predict(self, inputs: InputArrays) -> Predictions:
        """Return an array of shape (rows, *shape) for each name in the layout. It may hold NaN."""
        layout = self._layout
        if not (row_count := count_rows(inputs)):
            return {name: np.empty((0, *layout.get_shape(name))) for name in layout.names}
        predictions = self._predict(inputs)
        if self._verified_row_count < min(row_count, 2):  # batch dependence needs two rows to show
            self._verify_repeatability(inputs, predictions)
            self._verified_row_count = row_count
        return predictions

    def _verify_repeatability(self, inputs: InputArrays, predictions: Predictions) -> None:
        # The reversed order also detects a model that sorts or transposes its rows.
        row_count = count_rows(inputs)
        indices = np.linspace(row_count - 1, 0, min(row_count, _PROBE_ROW_COUNT)).astype(np.intp)
        probe = {name: values[indices] for name, values in inputs.items()}
        first_result, second_result = self._predict(probe), self._predict(probe)
        for name, values in predictions.items():
            probed = _list_values(values[indices])
            missing = np.full_like(probed, np.nan)
            first, second = (
                _list_values(result.get(name, missing)) for result in (first_result, second_result)
            )
            if difference := _describe_difference(first, second, _SAME_BATCH_TOLERANCE):
                raise InputError(
                    f"{self._name} is not deterministic: for the same rows, {name} {difference}. "
                    "Disable dropout and sampling (model.eval() in PyTorch).",
                    code="model-nondeterministic",
                )
            if difference := _describe_difference(probed, first, _OTHER_BATCH_TOLERANCE):
                raise InputError(
                    f"{self._name} depends on the batch: for the same row in two batches, "
                    f"{name} {difference}. Predict rows independently and in order: normalize with "
                    "stored statistics, not batch statistics (model.eval() in PyTorch).",
                    code="model-batch-dependent",
                )


def _list_values(values: FloatArray | RaggedArray) -> FloatArray:
    return values.values if isinstance(values, RaggedArray) else values


def _describe_difference(before: FloatArray, after: FloatArray, tolerance: float) -> str | None:
    if before.shape != after.shape:
        return f"had {before.size:,} values, then {after.size:,}"
    magnitude = np.abs(before[np.isfinite(before)]).max(initial=0)
    close_mask = np.isclose(before, after, rtol=0, atol=tolerance * magnitude, equal_nan=True)
    if close_mask.all():
        return None
    index = close_mask.argmin()
    return f"was {before.flat[index]:.7g}, then {after.flat[index]:.7g}"
