"""Map the arrays that a model returns to the outputs of a spec."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Self

import numpy as np

from pytest_conformal.arrays import FloatArray, squeeze_shape
from pytest_conformal.errors import InputError, format_list, suggest_name
from pytest_conformal.io.names import match_names

type Names = tuple[str, ...]
type Shape = tuple[int, ...]
type Predictions = dict[str, FloatArray]


@dataclass(frozen=True)
class OutputLayout:
    """The names and shapes of the arrays that a model must return."""

    outputs: Names  # point predictions, in the model's order
    extras: Names = ()  # other components, such as `Q_e_std`; matched by name only
    optional: frozenset[str] = frozenset()
    shapes: Mapping[str, Shape] = field(default_factory=dict)  # of one row; omitted for scalars
    renamed: Mapping[str, str] = field(default_factory=dict)  # the model's name, where it differs

    @classmethod
    def from_components(
        cls,
        components: Mapping[str, Sequence[str]],
        shapes: Mapping[str, Shape],
        renamed: Mapping[str, Mapping[str, str]],
    ) -> Self:
        """Build from each output's required components, shape, and model names by component."""
        extras = [
            (output, component)
            for output, required in components.items()
            for component in required
            if component != "prediction"
        ]
        predictions = [(output, "prediction") for output in components]
        return cls(
            outputs=tuple(components),
            extras=tuple(format_component_name(*extra) for extra in extras),
            optional=frozenset(
                output
                for output, required in components.items()
                if "prediction" not in (*required, *renamed[output])
            ),
            shapes={
                format_component_name(output, component): shapes[output]
                for output, component in (*predictions, *extras)
                if shapes[output]
            },
            renamed={
                format_component_name(output, component): name
                for output, names in renamed.items()
                for component, name in names.items()
            },
        )

    @property
    def names(self) -> Names:
        return (*self.outputs, *self.extras)

    def get_shape(self, name: str) -> Shape:
        return tuple(self.shapes.get(name, ()))

    def count_cells(self, names: Names) -> int:
        return sum(prod(self.get_shape(name)) for name in names)

    def split_array(
        self, values: FloatArray, names: Names, row_count: int, model_name: str
    ) -> Predictions:
        """Split `values` into `names`, which are stacked or concatenated along axis 1."""
        row_shape = ensure_row_axis(values, row_count, model_name).shape[1:]
        shapes = [self.get_shape(name) for name in names]
        matrix = values.reshape(row_count, -1)
        is_shared = len(names) > 1 and matrix.shape[1] == self.count_cells(names[:1])
        # A Gaussian process returns a single std for all of its outputs.
        if is_shared and set(names) <= set(self.extras):
            return {
                name: self.split_array(values, (name,), row_count, model_name)[name]
                for name in names
            }
        squeezed = squeeze_shape(row_shape)
        is_stacked = len(set(shapes)) == 1 and squeezed == squeeze_shape((len(names), *shapes[0]))
        is_concatenated = len(names) > 1 and squeezed == (self.count_cells(names),)
        if not (is_stacked or is_concatenated):
            raise InputError(
                f"{model_name} returned {self._describe_mismatch(row_shape, names)}",
                code="model-output-shape",
            )
        offsets = np.cumsum([prod(shape) for shape in shapes[:-1]], dtype=int)
        blocks = np.split(matrix, offsets, axis=1)
        return {
            name: np.ascontiguousarray(block).reshape(row_count, *shape)
            for name, block, shape in zip(names, blocks, shapes, strict=True)
        }

    def _describe_mismatch(self, row_shape: Shape, names: Names) -> str:
        if len(squeeze_shape(row_shape)) > 1 or any(map(self.get_shape, names)):
            expected = format_list(f"{name} has the shape {self.get_shape(name)}" for name in names)
            return (
                f"the shape {row_shape} for each row, but in the tables {expected}. "
                "Return each output in the shape of its labels."
            )
        return (
            f"{prod(row_shape)} value(s) for each row, but the spec expects {len(names)} "
            f"output(s): {format_list(names)}. List every output in the model's order, or give "
            "the model's outputs the names in the spec."
        )


def format_component_name(output: str, component: str) -> str:
    return output if component == "prediction" else f"{output}_{component}"


def match_outputs(
    layout: OutputLayout, result_names: Sequence[str], model_name: str, *, allow_positional: bool
) -> dict[str, Names]:
    """Map the model's `result_names` to the names in `layout` that each provides.

    With `allow_positional`, `layout.outputs` are omitted if none of them is matched or renamed.
    """
    expected_names = {name: layout.renamed.get(name, name) for name in layout.names}
    indices = match_names(expected_names.values(), result_names, model_name, "output")
    has_named_output = any(
        expected_names[name] in indices or expected_names[name] != name for name in layout.outputs
    )
    matches: dict[str, Names] = {}
    for name in layout.extras if allow_positional and not has_named_output else layout.names:
        if (expected := expected_names[name]) in indices:
            result_name = result_names[indices[expected]]
            matches[result_name] = (*matches.get(result_name, ()), name)
        elif name not in layout.optional:
            unmatched = [other for i, other in enumerate(result_names) if i not in indices.values()]
            raise InputError(
                f"{model_name} has no output named '{expected}'. "
                f"{suggest_name(expected, unmatched)} Set an output's `prediction`, `std`, `lower` "
                "and `upper` to the model's names.",
                code="model-missing-output",
            )
    return matches


def ensure_row_axis(values: FloatArray, row_count: int, model_name: str) -> FloatArray:
    """Validate the length of axis 0, and insert that axis if it was omitted for a single row."""
    if values.shape[:1] == (row_count,):
        return values
    if row_count == 1:
        return values[None]
    raise InputError(
        f"{model_name} returned shape {values.shape} for {row_count:,} rows of inputs. "
        "Return shape (rows, outputs), or (rows,) for one output.",
        code="model-row-count",
    )
