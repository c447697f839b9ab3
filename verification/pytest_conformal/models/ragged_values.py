"""Convert the arguments and results of a Python model that has columns with `variable_size`."""

from collections.abc import Mapping
from typing import Any

from pytest_conformal.errors import InputError, format_list
from pytest_conformal.models.conversion import build_argument, to_float_array
from pytest_conformal.models.outputs import Names
from pytest_conformal.ragged_arrays import RaggedArray


def has_ragged_values(inputs: Mapping[str, Any]) -> bool:
    return any(isinstance(values, RaggedArray) for values in inputs.values())


def build_ragged_argument(inputs: Mapping[str, Any], takes: str) -> Any:
    """Copy `inputs` to a dict in which a ragged input is a list. A single input needs no dict."""
    argument = {
        name: [row.copy() for row in values.to_rows()]
        if isinstance(values, RaggedArray)
        else build_argument({name: values}, "dict")[name]
        for name, values in inputs.items()
    }
    return argument if takes == "dict" or len(argument) > 1 else next(iter(argument.values()))


def parse_ragged_result(
    result: Any, names: Names, row_count: int, model_name: str
) -> dict[str, Any]:
    """`result` is a sequence with one array for each row, or an array that is padded with NaN."""
    if len(names) > 1:
        raise InputError(
            f"{model_name} returned one value for {format_list(names)}. With `variable_size`, "
            "return a dict from each name to its list of arrays.",
            code="model-unnamed-result",
        )
    is_list = isinstance(result, list | tuple) or getattr(result, "dtype", None) == "O"
    rows = (
        [to_float_array(row, model_name) for row in result]
        if is_list
        else to_float_array(result, model_name)
    )
    if getattr(rows, "ndim", 2) < 2 or len(rows) != row_count or not all(r.ndim for r in rows):
        raise InputError(
            f"{model_name} did not return one array of {names[0]} for each of {row_count:,} rows. "
            "With `variable_size`, return a list that has an array for each row.",
            code="model-row-count",
        )
    return {
        names[0]: RaggedArray.from_rows(list(rows), lambda _: f"a row that {model_name} returned")
    }
