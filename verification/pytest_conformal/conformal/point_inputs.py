"""The inputs of a scale model for an output with `variable_size`, in which each value is a row."""

import math
from collections.abc import Mapping

from pytest_conformal.conformal.backend import Array, convert_like, get_namespace
from pytest_conformal.conformal.scale_model import ScaleModel

_LOG_SIZE, _COMPONENT = "log of the size", "index within the point"


def uses_point_input(scale_model: ScaleModel, name: str) -> bool:
    return any(feature.input_name == f"{name}[0]" for feature in scale_model.features)


def build_point_inputs(
    row_inputs: Mapping[str, Array],
    point_inputs: Mapping[str, Array],
    sizes: Array,
    row_indices: Array,
    value_indices: Array,
    values_per_point: int,
) -> dict[str, Array]:
    """Return columns with one element for each of `value_indices` into the flattened output.

    `row_indices` has the row of each. `sizes` is (rows,), and `point_inputs` are (points, ...).
    """
    xp = get_namespace(value_indices)

    def take_values(values: Array, indices: Array) -> Array:
        return xp.take(convert_like(values, sizes), indices, axis=0)

    columns = {
        name: take_values(values, row_indices)
        for name, values in row_inputs.items()
        if values.ndim == 1
    }
    columns[_LOG_SIZE] = take_values(xp.log(sizes), row_indices)
    if values_per_point > 1:
        columns[_COMPONENT] = xp.astype(value_indices % values_per_point, sizes.dtype)
    for name, values in point_inputs.items():
        selected = take_values(values, value_indices // values_per_point)
        matrix = xp.reshape(selected, (selected.shape[0], math.prod(values.shape[1:])))
        columns |= {f"{name}[{index}]": matrix[:, index] for index in range(matrix.shape[1])}
    return columns
