"""Where an output's labels and predictions come from: columns, tensors or a function."""

from collections.abc import Mapping
from dataclasses import dataclass

from pytest_conformal.arrays import FloatArray
from pytest_conformal.conformal.grid import Grid
from pytest_conformal.conformal.scores import Component, PredictionComponents, get_score
from pytest_conformal.models.outputs import format_component_name
from pytest_conformal.spec.schema import Spec


@dataclass(frozen=True)
class OutputMapping:
    """Extracts one output's values, each with shape (rows, cells), from named arrays."""

    label_column: str
    component_names: dict[Component, str]
    grid: Grid
    is_stored: bool  # whether the components are table columns, and not model tensors

    def get_labels(self, columns: Mapping[str, FloatArray]) -> FloatArray:
        labels: FloatArray = self.grid.to_cells(columns[self.label_column])
        return labels

    def get_components(self, arrays: Mapping[str, FloatArray]) -> PredictionComponents:
        """An optional component that `arrays` lacks is omitted."""
        names = self.component_names.items()
        if self.grid.is_variable:  # each is a `RaggedArray`
            return {key: arrays[name] for key, name in names if name in arrays}
        return {key: self.grid.to_cells(arrays[name]) for key, name in names if name in arrays}

    def describe_label(self) -> str:
        return self.label_column

    def describe_component(self, component: Component) -> str:
        name = self.component_names[component]
        return name if self.is_stored else f"the model's prediction {name}"


@dataclass(frozen=True)
class DerivedMapping(OutputMapping):
    """An output that `function` computes. `Surrogate.derive_values` adds it to the named arrays."""

    function: str

    def describe_label(self) -> str:
        return f"{self.label_column}, which {self.function} computed from the labels,"

    def describe_component(self, component: Component) -> str:
        return f"{self.label_column}, which {self.function} computed from the predictions,"


def build_mapping(spec: Spec, output: str, grid: Grid) -> OutputMapping:
    if function := spec.outputs[output].derived:
        return DerivedMapping(output, {"prediction": output}, grid, False, function)
    component_names = get_component_names(spec, output)
    return OutputMapping(output, component_names, grid, spec.has_stored_predictions)


def get_component_names(spec: Spec, output: str) -> dict[Component, str]:
    """Return the stored column of each component, or our name for the model's tensor."""
    settings = spec.outputs[output]
    components: list[Component] = ["prediction", *get_score(settings.score).required_components]
    if not spec.has_stored_predictions:
        return {component: format_component_name(output, component) for component in components}
    wildcards = "_*" * (settings.columns or "").count("*")
    suffixes = {name: "pred" if name == "prediction" else name for name in components}
    return {
        component: getattr(settings, component) or f"{output}_{suffix}{wildcards}"
        for component, suffix in suffixes.items()
    }
