"""Operators that only move elements. ONNX Runtime runs them on indices, and so defines them."""

from dataclasses import dataclass
from functools import lru_cache
from math import prod

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from pytest_conformal.arrays import IntArray
from pytest_conformal.proofs.forms import (
    Array,
    UnsupportedGraphError,
    Value,
    as_constant,
    reorder_elements,
)

SHAPE_OPERATORS = frozenset(
    {
        *("Concat", "Expand", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze"),
        *("Transpose", "Unsqueeze", "ai.onnx.ml.ArrayFeatureExtractor"),
    }
)
_FATAL_LOG_LEVEL = 4


@dataclass(frozen=True)
class ShapeRule:
    """The enclosure rule for `node`, under the operator set versions of `model`."""

    node: onnx.NodeProto
    model: onnx.ModelProto

    def __call__(self, *operands: Value | None) -> list[Value]:
        data_count = len(operands) if self.node.op_type == "Concat" else 1
        data = [operand for operand in operands[:data_count] if operand is not None]
        content = self._serialize_node(data, operands[data_count:])
        return [_take_elements(data, indices) for indices in _compute_source_indices(content)]

    def _serialize_node(self, data: list[Value], parameters: tuple[Value | None, ...]) -> bytes:
        """Build a model of the node alone, with `data` as inputs and `parameters` as constants."""
        inputs = [
            helper.make_tensor_value_info(f"data{index}", onnx.TensorProto.DOUBLE, value.shape)
            for index, value in enumerate(data)
        ]
        names = ["" if value is None else f"parameter{i}" for i, value in enumerate(parameters)]
        constants = [
            numpy_helper.from_array(as_constant(value), name)
            for name, value in zip(names, parameters, strict=True)
            if value is not None
        ]
        node = onnx.NodeProto(
            op_type=self.node.op_type,
            domain=self.node.domain,
            attribute=self.node.attribute,
            input=[*(tensor.name for tensor in inputs), *names],
            output=[f"result{index}" for index in range(len(self.node.output))],
        )
        outputs = [
            helper.make_tensor_value_info(name, onnx.TensorProto.DOUBLE, None)
            for name in node.output
        ]
        model = helper.make_model(
            helper.make_graph([node], "node", inputs, outputs, constants),
            opset_imports=self.model.opset_import,
            ir_version=max(self.model.ir_version, 4),  # before 4, a constant had to be an input
        )
        return bytes(model.SerializeToString())


@lru_cache(maxsize=1024)
def _compute_source_indices(content: bytes) -> list[IntArray]:
    """For each result, return each element's index in the concatenation of the flat inputs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, _FATAL_LOG_LEVEL
    try:
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        feeds, offset = {}, 0
        for tensor in session.get_inputs():
            size = prod(tensor.shape)
            feeds[tensor.name] = np.arange(offset, offset + size, dtype=float).reshape(tensor.shape)
            offset += size
        results = session.run(None, feeds)
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise UnsupportedGraphError("ONNX Runtime rejects its attributes or shapes") from error
    for result, output in zip(results, session.get_outputs(), strict=True):
        # The graph optimizer uses the inferred shape, so the result would depend on its settings.
        if output.shape and None not in output.shape and tuple(output.shape) != result.shape:
            raise UnsupportedGraphError(
                f"ONNX Runtime infers the shape {tuple(output.shape)}, but computes {result.shape}"
            )
    return [result.astype(np.intp) for result in results]


def _take_elements(data: list[Value], indices: IntArray) -> Value:
    def take(*arrays: Array) -> Array:
        return np.asarray(np.concatenate(arrays, axis=None)[indices])

    return reorder_elements(take, *data)
