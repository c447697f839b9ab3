"""Parse an ONNX file into constants and topologically sorted nodes."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import inliner, numpy_helper

from pytest_conformal.errors import format_list
from pytest_conformal.proofs.forms import Array, UnsupportedGraphError
from pytest_conformal.proofs.operators import RULES
from pytest_conformal.proofs.shape_operators import SHAPE_OPERATORS, ShapeRule

# A tuple is (operator, *operands), a string binds any tensor, and a number matches that constant.
type Pattern = tuple[Any, ...] | str | float
type Bindings = dict[str, str]

# Each of these subgraphs is fused into one node, which has its own rule.
_FUSION_PATTERNS: dict[str, Pattern] = {
    "SiLU pattern": ("Mul", "x", ("Sigmoid", "x")),
    "signed Exp pattern": ("Mul", ("Sign", "x"), ("Sub", ("Exp", ("Abs", "x")), 1.0)),
    "biased MatMul pattern": ("Add", ("MatMul", "a", "b"), "c"),
}


@dataclass(frozen=True)
class Node:
    operator: str
    inputs: tuple[str, ...]  # "" for an omitted optional input
    outputs: tuple[str, ...]
    attributes: dict[str, Any] = field(default_factory=dict)
    shape_rule: ShapeRule | None = None  # replaces `attributes`, for one of SHAPE_OPERATORS


class Graph:
    """The subgraph that `output_names` depend on."""

    def __init__(self, path: Path, output_names: Collection[str]) -> None:
        model = onnx.load(path, format="protobuf")
        model = inliner.inline_local_functions(model) if model.functions else model
        graph = model.graph
        if graph.sparse_initializer:
            raise UnsupportedGraphError("the graph has sparse weights")
        self.constants: dict[str, Array] = {
            tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer
        }
        nodes = []
        for node in (_parse_node(proto, model) for proto in graph.node):
            if node.operator == "Constant" and "sparse_value" not in node.attributes:
                (value,) = node.attributes.values()
                self.constants[node.outputs[0]] = np.asarray(value)
            else:
                nodes.append(node)
        self._producers = {name: node for node in nodes for name in node.outputs}

        required = set(output_names)
        self.nodes: list[Node] = []
        for node in reversed(nodes):
            if required.intersection(node.outputs):
                self.nodes.insert(0, self._apply_fusion(node))
                required.update(filter(None, self.nodes[0].inputs))
        operators = {node.operator for node in self.nodes}
        if unsupported := sorted(operators - RULES.keys() - SHAPE_OPERATORS):
            raise UnsupportedGraphError(
                f"there is no rule for the operator {format_list(unsupported)}"
            )
        for tensor in graph.input:
            dtype = onnx.TensorProto.DataType.Name(tensor.type.tensor_type.elem_type).lower()
            if tensor.name in required - self.constants.keys() and dtype not in ("float", "double"):
                raise UnsupportedGraphError(f"the input '{tensor.name}' is of type {dtype}")
        required_constants = required & self.constants.keys()
        if any(self.constants[name].dtype == np.float16 for name in required_constants):
            raise UnsupportedGraphError("the graph computes in float16")

    def _apply_fusion(self, node: Node) -> Node:
        for name, pattern in _FUSION_PATTERNS.items():
            for bindings in self._match_pattern(pattern, node.outputs[0], {}):
                return Node(name, tuple(bindings[key] for key in sorted(bindings)), node.outputs)
        return node

    def _match_pattern(
        self, pattern: Pattern, tensor_name: str, bindings: Bindings
    ) -> Iterator[Bindings]:
        if isinstance(pattern, str):
            if bindings.get(pattern, tensor_name) == tensor_name:
                yield bindings | {pattern: tensor_name}
        elif not isinstance(pattern, tuple):
            if np.array_equal(self.constants.get(tensor_name, ()), pattern):
                yield bindings
        elif (node := self._producers.get(tensor_name)) and node.operator == pattern[0]:
            is_commutative = node.operator in ("Add", "Mul")
            for operands in permutations(node.inputs) if is_commutative else [node.inputs]:
                matches = [bindings]
                for subpattern, operand in zip(pattern[1:], operands, strict=True):
                    matches = [
                        extended
                        for partial in matches
                        for extended in self._match_pattern(subpattern, operand, partial)
                    ]
                yield from matches


def _parse_node(node: onnx.NodeProto, model: onnx.ModelProto) -> Node:
    prefix = "" if node.domain in ("", "ai.onnx") else f"{node.domain}."
    operator, inputs, outputs = prefix + node.op_type, tuple(node.input), tuple(node.output)
    if operator in SHAPE_OPERATORS:
        return Node(operator, inputs, outputs, shape_rule=ShapeRule(node, model))
    attributes = {
        attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute
    }
    for name, value in attributes.items():
        if isinstance(value, onnx.TensorProto):
            attributes[name] = numpy_helper.to_array(value)
    return Node(operator, inputs, outputs, attributes)
