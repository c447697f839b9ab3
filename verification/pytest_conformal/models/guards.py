"""Wrap a guard: a user function that selects the rows that the model may serve."""

from collections.abc import Callable

from pytest_conformal.arrays import BoolArray, InputArrays, count_rows
from pytest_conformal.errors import InputError
from pytest_conformal.models.conversion import build_argument, to_float_array
from pytest_conformal.models.functions import UserFunction


def build_guard(function: UserFunction, takes: str = "array") -> Callable[[InputArrays], BoolArray]:
    """Wrap `function` so that it returns a validated boolean mask of shape (rows,)."""

    def compute_accepted_mask(inputs: InputArrays) -> BoolArray:
        row_count = count_rows(inputs)
        result = function(build_argument(inputs, takes)) if row_count else []
        values = to_float_array(result, function)
        if values.shape not in ((row_count,), (row_count, 1)) and not row_count == values.size == 1:
            raise InputError(
                f"{function} returned shape {values.shape} for {row_count:,} rows. "
                f"A guard must return one boolean for each row: shape ({row_count},).",
                code="guard-result-shape",
            )
        values = values.reshape(row_count)
        accepted_mask: BoolArray = values == 1
        if (invalid_values := values[~accepted_mask & (values != 0)]).size:
            raise InputError(
                f"{function} returned {invalid_values[0]:g}. A guard must return True or False, "
                "or 1 or 0, for each row: compare a score with its threshold.",
                code="guard-non-boolean",
            )
        return accepted_mask

    return compute_accepted_mask
