"""Wrap a `derived` function, which computes one output from the inputs and the other outputs."""

from pytest_conformal.arrays import InputArrays, count_rows
from pytest_conformal.errors import InputError
from pytest_conformal.models.conversion import build_argument, to_float_array
from pytest_conformal.models.functions import UserFunction
from pytest_conformal.models.outputs import OutputLayout, Predictions, Shape
from pytest_conformal.models.predictor import Predictor


def build_derived_predictor(function: UserFunction, output: str, shape: Shape | None) -> Predictor:
    """`shape` is that of one row's result. If it is None, the first call determines it.

    Serving calls the function on other batches, so it needs the same verification as a model.
    """

    def compute_output(arguments: InputArrays) -> Predictions:
        nonlocal shape
        row_count = count_rows(arguments)
        values = to_float_array(function(build_argument(arguments, "dict")), function)
        if values.shape[1:] == (1,):
            values = values[:, 0]
        shape = values.shape[1:] if shape is None else shape
        if values.shape != (row_count, *shape) or not values.size:
            raise InputError(
                f"{function} returned shape {values.shape} for {row_count:,} rows of {output}. "
                "Return one value for each row, or one array of a fixed shape: the first axis of "
                "every argument is the row, so reduce over the other axes only.",
                code="derived-result-shape",
            )
        return {output: values}

    layout = OutputLayout((output,), shapes={output: shape or ()})
    return Predictor(str(function), layout, compute_output, lambda: function.dependencies)
