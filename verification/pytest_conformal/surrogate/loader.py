"""Lazy loading of a spec's user code: model, guard, fallback, derived outputs and simulation."""

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any
from uuid import UUID, uuid4

from pytest_conformal.arrays import BoolArray, InputArrays
from pytest_conformal.conformal.scores import get_score
from pytest_conformal.models.boosters import load_booster
from pytest_conformal.models.derived import build_derived_predictor
from pytest_conformal.models.functions import UserFunction, load_function
from pytest_conformal.models.guards import build_guard
from pytest_conformal.models.outputs import OutputLayout, Shape
from pytest_conformal.models.predictor import Predictor
from pytest_conformal.models.python_model import (
    build_function_predictor,
    build_loaded_predictor,
    build_object_predictor,
    load_joblib_predictor,
)
from pytest_conformal.resources import (
    FALLBACK,
    GUARD,
    MODEL,
    FileManifest,
    SectionKey,
    find_single_file,
)
from pytest_conformal.spec.sections import InputFormat


class ModelLoader:
    """Pickling omits the loaded code, so that another process loads it from the same files."""

    def __init__(self, manifest: FileManifest, output_shapes: Mapping[str, Shape]) -> None:
        self._token = uuid4()
        self._worker_packages: dict[str, str] = {}
        self._manifest, self._output_shapes = manifest, output_shapes
        self._source, self._spec = manifest.source, manifest.source.spec
        self._loaded_functions: dict[SectionKey, UserFunction] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_loader, (self._token, self._manifest, self._output_shapes)

    @property
    def is_python_model(self) -> bool:
        return not (self._spec.model.onnx or self._spec.has_stored_predictions)

    @property
    def is_thread_safe(self) -> bool:
        """Whether the scan runs no Python code of the user's. ONNX Runtime is thread-safe."""
        guard = self._spec.guard
        has_guard_code = guard and (guard.python or guard.fallback)
        return not (self.is_python_model or has_guard_code or self._spec.derived_outputs)

    @property
    def model_path(self) -> Path:
        """The ONNX, joblib or booster file, which the spec may name by a pattern."""
        pattern = self._spec.model.onnx or self._spec.model.estimator_file
        assert pattern
        return find_single_file(pattern, self._source.directory)

    @cached_property
    def output_layout(self) -> OutputLayout:
        outputs = self._spec.model_outputs.items()
        return OutputLayout.from_components(
            {name: get_score(output.score).required_components for name, output in outputs},
            self._output_shapes,
            {name: output.component_names for name, output in outputs},
        )

    @cached_property
    def model(self) -> Predictor:
        section, layout = self._spec.model, self.output_layout
        if MODEL in self._source.objects:
            return build_object_predictor(self._source.objects[MODEL], layout, section.takes)
        if section.onnx:
            from pytest_conformal.models.onnx_model import load_onnx_predictor

            return load_onnx_predictor(self.model_path, tuple(self._spec.inputs), layout)
        if section.joblib:
            return load_joblib_predictor(self.model_path, layout, section.takes or "dataframe")
        if section.booster:
            return build_loaded_predictor(*load_booster(self.model_path), layout, None)
        assert section.python, "stored predictions have no model to call"
        function = self.load_function(MODEL, section.python)
        return build_function_predictor(function, layout, section.takes or "array")

    @cached_property
    def guard(self) -> Callable[[InputArrays], BoolArray] | None:
        section = self._spec.guard
        if not (section and section.python):
            return None
        return build_guard(self.load_function(GUARD, section.python), self.guard_takes)

    @cached_property
    def fallback(self) -> Predictor | None:
        """The fallback predicts in physical units."""
        if not (self._spec.guard and self._spec.guard.fallback):
            return None
        function = self.load_function(FALLBACK, self._spec.guard.fallback.python)
        shapes = {name: shape for name, shape in self._output_shapes.items() if shape}
        layout = OutputLayout(tuple(self._spec.model_outputs), shapes=shapes)
        return build_function_predictor(function, layout, self.guard_takes)

    @cached_property
    def derived(self) -> dict[str, Predictor]:
        names = self._spec.derived_outputs
        return {name: self.load_derived(name, self._output_shapes[name]) for name in names}

    def load_derived(self, output: str, shape: Shape | None) -> Predictor:
        reference = self._spec.outputs[output].derived
        assert reference
        function = self.load_function(("outputs", output), reference)
        return build_derived_predictor(function, output, shape)

    @property
    def guard_takes(self) -> InputFormat:
        guard, model = self._spec.guard, self._spec.model
        default: InputFormat = "dataframe" if model.estimator_file else "array"
        return (guard and guard.takes) or model.takes or default

    def evaluate_guard(self, inputs: InputArrays) -> BoolArray:
        """Unlike `guard` itself, this bound method can be pickled."""
        assert self.guard
        return self.guard(inputs)

    def load_function(self, section: SectionKey, reference: str) -> UserFunction:
        self._loaded_functions[section] = load_function(reference, self._source.directory)
        return self._loaded_functions[section]

    def get_model_packages(self) -> dict[str, str]:
        packages = self.model.dependencies.packages if self._is_model_loaded else {}
        return dict(sorted((packages | self._worker_packages).items()))

    def add_worker_packages(self, packages: Mapping[str, str]) -> None:
        """Record what the model imported in another process, since this one may never load it."""
        self._worker_packages |= packages

    def validate_accessed_files(self) -> None:
        """Raise unless every file that user code has read so far is hashed."""
        functions = self._loaded_functions.items()
        accessed = {section: function.dependencies.files for section, function in functions}
        if self._is_model_loaded and MODEL not in self._source.objects:
            accessed[MODEL] = self.model.dependencies.files
        for section, paths in accessed.items():
            self._manifest.raise_if_unlisted(section, paths)

    @property
    def _is_model_loaded(self) -> bool:
        return "model" in vars(self)


_restored_loaders: dict[UUID, ModelLoader] = {}  # only the latest, to release a previous model


def _restore_loader(
    token: UUID, manifest: FileManifest, output_shapes: Mapping[str, Shape]
) -> ModelLoader:
    """A Dask worker loads a spec's model once, although each table's task carries the loader."""
    if not (loader := _restored_loaders.get(token)):
        _restored_loaders.clear()
        loader = _restored_loaders[token] = ModelLoader(manifest, output_shapes)
    return loader
