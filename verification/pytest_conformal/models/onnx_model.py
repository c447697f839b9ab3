"""Run a model with ONNX Runtime."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from pytest_conformal.arrays import FloatArray, InputArrays, count_rows
from pytest_conformal.errors import InputError, format_list
from pytest_conformal.io.extras import require_extra
from pytest_conformal.io.files import format_path, read_file_prefix
from pytest_conformal.io.onnx_files import list_onnx_files
from pytest_conformal.models.classifiers import raise_if_onnx_classifier
from pytest_conformal.models.conversion import to_float_array
from pytest_conformal.models.dependencies import Dependencies, get_package_versions
from pytest_conformal.models.onnx_inputs import InputFeed, get_tensor_width, plan_feeds
from pytest_conformal.models.outputs import (
    Names,
    OutputLayout,
    Predictions,
    Shape,
    ensure_row_axis,
    match_outputs,
)
from pytest_conformal.models.predictor import Predictor

# These limits keep a network's activations in the CPU cache.
_MAX_BATCH_ROW_COUNT = 4096
_MAX_BATCH_CELL_COUNT = 1 << 19


@dataclass(frozen=True)
class ModelSignature:
    """The number of values in a row (None if dynamic) and the tensor names, on each side."""

    input_count: int | None
    input_names: tuple[str, ...]
    output_count: int | None
    output_names: tuple[str, ...]


def read_onnx_signature(path: Path) -> ModelSignature:
    session = _create_session(path)
    return ModelSignature(
        *_summarize_tensors(session.get_inputs()), *_summarize_tensors(session.get_outputs())
    )


def load_onnx_predictor(path: Path, input_names: Sequence[str], layout: OutputLayout) -> Predictor:
    runner = OnnxRunner(path, input_names, layout)
    return Predictor(format_path(path), layout, runner.predict, runner.collect_dependencies)


class OnnxRunner:
    """An inference session, with the mapping between its tensors and the names in a spec."""

    def __init__(self, path: Path, input_names: Sequence[str], layout: OutputLayout) -> None:
        self.path = path
        self.feeds: list[InputFeed] = []
        self._name = format_path(path)
        self._input_names = list(input_names)
        self._input_shapes: dict[str, Shape] = {}  # those that `feeds` was planned for
        self._layout = layout
        self._session = _create_session(path)
        raise_if_onnx_classifier(self._session.get_outputs(), self._name)

        tensor_names = [tensor.name for tensor in self._session.get_outputs()]
        self._named_results = match_outputs(layout, tensor_names, self._name, allow_positional=True)
        matched_names = {name for names in self._named_results.values() for name in names}
        self._positional_results: list[str] = []
        if matched_names.isdisjoint(layout.outputs):
            self._positional_results = [n for n in tensor_names if n not in self._named_results]
        if not self._positional_results:  # raises if a required output has no tensor
            match_outputs(layout, tensor_names, self._name, allow_positional=False)

    @property
    def fixed_batch_size(self) -> int | None:
        return next((feed.fixed_batch_size for feed in self.feeds if feed.fixed_batch_size), None)

    @property
    def result_names(self) -> list[str]:
        return [*self._named_results, *self._positional_results]

    def collect_dependencies(self) -> Dependencies:
        files = tuple(list_onnx_files(self.path))
        return Dependencies(files, get_package_versions({"onnxruntime"}))

    def predict(self, inputs: InputArrays) -> Predictions:
        self._update_feeds(inputs)
        cell_count = max(map(prod, [*self._input_shapes.values(), *self._layout.shapes.values()]))
        batch_size = self.fixed_batch_size or max(
            1, min(_MAX_BATCH_ROW_COUNT, _MAX_BATCH_CELL_COUNT // cell_count)
        )
        results = []
        for start in range(0, count_rows(inputs), batch_size):
            batch = {name: inputs[name][start : start + batch_size] for name in self._input_names}
            results.append(self.split_results(self.run_batch(batch), count_rows(batch)))
        if len(results) == 1:
            return results[0]
        return {name: np.concatenate([result[name] for result in results]) for name in results[0]}

    def run_batch(self, inputs: InputArrays) -> list[FloatArray]:
        """Return the tensors of `result_names`. `inputs` are padded to a fixed batch size."""
        self._update_feeds(inputs)
        if self.fixed_batch_size and self.fixed_batch_size > (row_count := count_rows(inputs)):
            indices = np.arange(self.fixed_batch_size).clip(max=row_count - 1)
            inputs = {name: values[indices] for name, values in inputs.items()}
        tensors = {feed.name: feed.build_tensor(inputs, self._name) for feed in self.feeds}
        try:
            results = self._session.run(self.result_names, tensors)
        except Exception as error:  # ONNX Runtime's errors have no narrower common base class
            shapes = format_list(str(tensor.shape) for tensor in tensors.values())
            raise InputError(
                f"{self._name} failed on inputs of shape {shapes} ({_format_reason(error)}). "
                "Check `inputs`, and that the model was exported with rows as its first axis.",
                code="model-inference-failed",
            ) from error
        return [to_float_array(result, self._name) for result in results]

    def split_results(self, tensors: list[FloatArray], row_count: int) -> Predictions:
        """Rearrange the result of `run_batch` by layout name, and remove the padding rows."""
        batch_size = self.fixed_batch_size or row_count
        assignments = list(zip(self._named_results.values(), tensors, strict=False))
        if self._positional_results:
            assignments += self._assign_by_position(tensors[len(assignments) :], batch_size)
        predictions: Predictions = {}
        for names, tensor in assignments:
            # skl2onnx flattens a network's outputs to one column. Predictor verifies the row order.
            is_flattened = tensor.shape == (batch_size * self._layout.count_cells(names), 1)
            values = tensor.reshape(batch_size, -1) if is_flattened else tensor
            predictions |= self._layout.split_array(values, names, batch_size, self._name)
        return {name: values[:row_count] for name, values in predictions.items()}

    def _update_feeds(self, inputs: InputArrays) -> None:
        shapes = {name: inputs[name].shape[1:] for name in self._input_names}
        if shapes != self._input_shapes:
            self.feeds = plan_feeds(self._session.get_inputs(), shapes, self._name)
            self._input_shapes = shapes

    def _assign_by_position(
        self, tensors: list[FloatArray], row_count: int
    ) -> list[tuple[Names, FloatArray]]:
        outputs = self._layout.outputs
        if len(tensors) == 1:
            return [(outputs, tensors[0])]
        if len(tensors) == len(outputs):
            return [((name,), tensor) for name, tensor in zip(outputs, tensors, strict=True)]
        blocks = [
            ensure_row_axis(tensor, row_count, self._name).reshape(row_count, -1)
            for tensor in tensors
        ]
        return [(outputs, np.hstack(blocks))]


def _create_session(path: Path) -> Any:
    read_file_prefix(path)  # a missing file is reported before a missing extra
    require_extra("onnx", format_path(path))
    import onnxruntime

    list_onnx_files(path)  # raises if the model is empty or its external weights are missing
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # errors are raised, so logging would duplicate them
    # Spin-waiting would take a core from the threads that read and hash tables.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.inter_op.allow_spinning", "0")
    try:
        return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise InputError(
            f"{format_path(path)} cannot be loaded by ONNX Runtime {onnxruntime.__version__} "
            f"({_format_reason(error)}). Export it again, with opset 17 and IR version 9.",
            code="model-load-failed",
        ) from error


def _summarize_tensors(tensors: Sequence[Any]) -> tuple[int | None, tuple[str, ...]]:
    widths = [get_tensor_width(tensor) or 0 for tensor in tensors]
    return sum(widths) if all(widths) else None, tuple(tensor.name for tensor in tensors)


def _format_reason(error: Exception) -> str:
    return " ".join(str(error).split()).rpartition(" : ")[2].rstrip(".")
