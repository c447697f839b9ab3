"""A spec's model, with the method of each output and the region that it may serve."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from pytest_conformal.arrays import BoolArray, FloatArray, InputArrays, count_rows
from pytest_conformal.conformal.binning import Binning
from pytest_conformal.conformal.grid import Grid
from pytest_conformal.conformal.method import IntervalMethod
from pytest_conformal.conformal.region import Guard, InputKind, ValidRegion
from pytest_conformal.conformal.scale_model import ScaleModel
from pytest_conformal.conformal.scores import PredictionComponents, get_score
from pytest_conformal.resources import FileManifest
from pytest_conformal.spec.loading import SpecFile
from pytest_conformal.spec.schema import Spec
from pytest_conformal.surrogate.loader import ModelLoader
from pytest_conformal.surrogate.output_mapping import OutputMapping, build_mapping

if TYPE_CHECKING:
    from pytest_conformal.models.tensor_mapping import TensorMapping


@dataclass(frozen=True)
class Surrogate:
    manifest: FileManifest
    loader: ModelLoader
    methods: dict[str, IntervalMethod]
    mappings: dict[str, OutputMapping]
    region: ValidRegion

    @classmethod
    def from_manifest(cls, manifest: FileManifest, grids: Mapping[str, Grid]) -> Self:
        """`grids` has the grid of each input and output that is an array."""
        spec, methods, mappings = manifest.source.spec, {}, {}
        for name, output in spec.outputs.items():
            grid, score = grids.get(name, Grid()), get_score(output.score, tails=output.tails)
            binning = Binning(f"predicted {name}", output.by.prediction) if output.by else None
            returns = "physical" if output.derived else spec.model.returns
            methods[name] = IntervalMethod(
                output.transform, score, returns, grid.to_point_grid(), binning
            )
            mappings[name] = build_mapping(spec, name, grid.to_extremes_grid())
        loader = ModelLoader(manifest, {name: methods[name].grid.row_shape for name in methods})
        inputs = {
            name: InputKind(
                settings.is_category, bool(settings.missing), grids.get(name, Grid()), settings.unit
            )
            for name, settings in spec.inputs.items()
        }
        guard_function = loader.evaluate_guard if loader.guard else None
        guard = Guard(spec.guard.box, spec.guard.column, guard_function) if spec.guard else None
        region = ValidRegion(inputs, dict(spec.domain), guard)
        return cls(manifest, loader, methods, mappings, region)

    @property
    def source(self) -> SpecFile:
        return self.manifest.source

    @property
    def spec(self) -> Spec:
        return self.source.spec

    @property
    def output_cell_count(self) -> int:
        return sum(method.grid.cell_count for method in self.methods.values())

    @property
    def row_cell_count(self) -> int:
        """The number of values in one row's inputs and outputs."""
        input_cell_count = sum(kind.grid.cell_count for kind in self.region.inputs.values())
        return self.output_cell_count + input_cell_count

    def with_scale_models(self, scale_models: Mapping[str, ScaleModel]) -> Self:
        methods = {
            name: replace(
                method,
                score=get_score(method.score.name, scale_models.get(name), method.score.tails),
            )
            for name, method in self.methods.items()
        }
        return replace(self, methods=methods)

    def predict(self, inputs: InputArrays) -> dict[str, PredictionComponents]:
        """Return each output's components, with shape (rows, cells). They may be non-finite."""
        return self.add_derived(self.get_components(self.loader.model.predict(inputs)), inputs)

    def get_components(self, arrays: Mapping[str, FloatArray]) -> dict[str, PredictionComponents]:
        """`arrays` are a table's stored columns, or the model's tensors."""
        names = self.spec.model_outputs
        return {name: self.mappings[name].get_components(arrays) for name in names}

    def derive_values(
        self, outputs: Mapping[str, FloatArray], inputs: InputArrays
    ) -> dict[str, FloatArray]:
        """Return the derived outputs for the model's `outputs`: either labels or predictions.

        All are in physical units, with shape (rows, *shape). This calls user code.
        """
        values = {**inputs, **{name: outputs[name] for name in self.spec.model_outputs}}
        with np.errstate(all="ignore"):
            for function in self.loader.derived.values():
                values |= function.predict(values)
        return {name: values[name] for name in self.spec.derived_outputs}

    def add_derived(
        self, components: dict[str, PredictionComponents], inputs: InputArrays
    ) -> dict[str, PredictionComponents]:
        """Extend the model's `components`, unless an unlabelled table lacks some of them."""
        methods = {name: self.methods[name] for name in components}
        if not self.spec.derived_outputs or any(
            set(method.score.required_components) - components[name].keys()
            for name, method in methods.items()
        ):
            return components
        with np.errstate(all="ignore"):
            predictions = {
                name: method.grid.from_cells(method.compute_point_prediction(components[name]))
                for name, method in methods.items()
            }
        derived = self.derive_values(predictions, inputs)
        return components | {name: self.mappings[name].get_components(derived) for name in derived}

    def compute_accepted_mask(self, inputs: InputArrays) -> BoolArray:
        """A `column` guard cannot evaluate new inputs, so it accepts all of them."""
        accepted_mask = self.region.compute_accepted_mask(inputs)
        return np.ones(count_rows(inputs), dtype=bool) if accepted_mask is None else accepted_mask

    def build_tensor_mapping(self, inputs: InputArrays) -> TensorMapping:
        from pytest_conformal.models.onnx_model import OnnxRunner
        from pytest_conformal.models.tensor_mapping import TensorMapping

        runner = OnnxRunner(self.loader.model_path, tuple(inputs), self.loader.output_layout)
        return TensorMapping.from_runner(runner, inputs)
