"""Locate each input and prediction in the tensors of an ONNX model, for proofs and the export."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from pytest_conformal.arrays import FloatArray, InputArrays, IntArray
from pytest_conformal.models.onnx_model import OnnxRunner
from pytest_conformal.models.outputs import Predictions


@dataclass(frozen=True)
class TensorSlice:
    """Column indices into a tensor that is reshaped to (rows, width)."""

    tensor_name: str
    width: int
    columns: IntArray


@dataclass(frozen=True)
class TensorMapping:
    runner: OnnxRunner
    inputs: dict[str, TensorSlice]
    results: dict[str, list[TensorSlice]]  # by layout name; an array may span several tensors

    @classmethod
    def from_runner(cls, runner: OnnxRunner, inputs: InputArrays) -> Self:
        """Run the first row of `inputs`, because a graph need not declare its output shapes."""
        row = {
            name: values[:1] if values.dtype == object else values[:1].round()
            for name, values in inputs.items()
        }
        tensors = runner.run_batch(row)
        input_slices = {}
        for feed in runner.feeds:
            sizes = [row[name].size for name in feed.input_names]
            column_names = np.repeat(feed.input_names, sizes)
            for name in feed.input_names:
                columns = np.flatnonzero(column_names == name)
                input_slices[name] = TensorSlice(feed.name, len(column_names), columns)
        return cls(runner, input_slices, _locate_results(runner, tensors))

    @property
    def result_tensor_names(self) -> list[str]:
        names = (part.tensor_name for slices in self.results.values() for part in slices)
        return list(dict.fromkeys(names))

    def extract_first_row(self, tensors: Mapping[str, FloatArray]) -> Predictions:
        """Return each result with shape (1, cells). This only indexes `tensors`."""
        return {
            name: np.concatenate(
                [tensors[part.tensor_name].ravel()[part.columns] for part in slices]
            )[None]
            for name, slices in self.results.items()
        }


def _locate_results(runner: OnnxRunner, tensors: list[FloatArray]) -> dict[str, list[TensorSlice]]:
    """Replace each element by its global index, and pass those through `split_results`."""
    offsets = np.cumsum([0, *(tensor.size for tensor in tensors)])
    batch_size = runner.fixed_batch_size or 1
    index_tensors = [
        offset + np.arange(tensor.size, dtype=float).reshape(tensor.shape)
        for offset, tensor in zip(offsets, tensors, strict=False)
    ]
    slices = {}
    for name, values in runner.split_results(index_tensors, 1).items():
        element_indices = values.ravel().astype(int)
        tensor_indices = np.searchsorted(offsets, element_indices, "right") - 1
        slices[name] = [
            TensorSlice(
                runner.result_names[index],
                tensors[index].size // batch_size,
                element_indices[tensor_indices == index] - offsets[index],
            )
            for index in np.unique(tensor_indices)
        ]
    return slices
