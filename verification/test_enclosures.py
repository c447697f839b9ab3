"""Proofs are valid only if every value that ONNX Runtime returns is enclosed_mask the enclosure."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from pytest_conformal.proofs.network import Network

pytestmark = pytest.mark.conformal_gate

WIDTH = 3


class RandomGraph:
    """Builds an ONNX graph whose layers take and return tensors of shape (rows, WIDTH)."""

    def __init__(self, rng):
        self.rng, self.nodes, self.constants = rng, [], []

    def add_node(self, operator, *operands, output_count=1, **attributes):
        names = [
            operand if isinstance(operand, str) else self.add_constant(operand)
            for operand in operands
        ]
        output_names = [f"t{len(self.nodes)}_{index}" for index in range(output_count)]
        self.nodes.append(helper.make_node(operator, names, output_names, **attributes))
        return output_names if output_count > 1 else output_names[0]

    def add_constant(self, value):
        value = np.asarray(value)
        value = value.astype(np.float32 if value.dtype.kind == "f" else np.int64)
        self.constants.append(numpy_helper.from_array(value, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def draw_array(self, *shape):
        return self.rng.normal(size=shape) * self.rng.choice([0.3, 1, 3])

    def draw_list(self, count=WIDTH):
        return self.draw_array(count).tolist()

    def add_dense_layer(self, x, *shape):
        return self.add_node(
            "Add", self.add_node("MatMul", x, self.draw_array(*shape)), self.draw_array(shape[-1])
        )

    def add_ensemble(self, x, y):
        hidden = self.add_node("Tanh", self.add_dense_layer(x, 2, WIDTH, 8))
        members = self.add_node("Add", self.add_dense_layer(hidden, 2, 8, WIDTH), y)
        deviations = self.add_node("Sub", members, self.add_node("ReduceMean", members, [0]))
        return self.add_node(
            "ReduceSum", self.add_node("Mul", deviations, members), [-3], keepdims=0
        )

    def add_permutation(self, x, y):
        combined = self.add_node("Reshape", self.add_node("Concat", x, y, axis=-1), [0, WIDTH, 2])
        combined = self.add_node("Flatten", self.add_node("Transpose", combined, perm=[0, 2, 1]))
        reversed_columns = self.add_node("Slice", combined, [-1], [-99], [1], [-1])
        return self.add_node("Split", reversed_columns, axis=1, num_outputs=2, output_count=2)[1]

    def save(self, path, outputs):
        tensors = [helper.make_tensor_value_info(n, 1, ["rows", WIDTH]) for n in ["x", *outputs]]
        graph = helper.make_graph(self.nodes, "random", tensors[:1], tensors[1:], self.constants)
        opsets = [helper.make_opsetid("", 20), helper.make_opsetid("ai.onnx.ml", 1)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)


UNARY = "Abs Elu Erf Exp Gelu LeakyRelu Log Neg Reciprocal Relu Sigmoid Sign Softplus Sqrt Tanh"
BINARY = "Add Div Max Mean Min Mul Sub Sum"
COMPARISONS = "Greater GreaterOrEqual Less LessOrEqual"
ML_DOMAIN = {"domain": "ai.onnx.ml"}
LAYERS = {
    **{k: lambda g, x, y, k=k: g.add_node(k, x) for k in UNARY.split()},
    **{k: lambda g, x, y, k=k: g.add_node(k, x, y) for k in BINARY.split()},
    **{
        f"{k} constant": lambda g, x, y, k=k: g.add_node(k, x, g.draw_array(WIDTH))
        for k in BINARY.split()
    },
    **{
        k: lambda g, x, y, k=k: g.add_node("Where", g.add_node(k, x, y), y, 0.5)
        for k in COMPARISONS.split()
    },
    "square": lambda g, x, y: g.add_node("Mul", x, x),
    "Pow": lambda g, x, y: g.add_node("Pow", x, g.rng.choice([-2, 1, 1.5, 3])),
    "Clip": lambda g, x, y: g.add_node("Clip", x, *np.sort(g.draw_array(2))),
    "SiLU": lambda g, x, y: g.add_node("Mul", x, g.add_node("Sigmoid", x)),
    "tanh Gelu": lambda g, x, y: g.add_node("Gelu", x, approximate="tanh"),
    "signed Exp": lambda g, x, y: g.add_node(
        "Mul",
        g.add_node("Sign", x),
        g.add_node("Sub", g.add_node("Exp", g.add_node("Abs", x)), 1.0),
    ),
    "dense": lambda g, x, y: g.add_dense_layer(g.add_dense_layer(x, WIDTH, 40), 40, WIDTH),
    "residual": lambda g, x, y: g.add_node(
        "Add", g.add_node("MatMul", x, g.draw_array(WIDTH, WIDTH)), y
    ),
    "Gemm": lambda g, x, y: g.add_node(
        "Gemm", x, g.draw_array(WIDTH, WIDTH), g.draw_array(WIDTH), alpha=0.7, beta=-2.0, transB=1
    ),
    "left MatMul": lambda g, x, y: g.add_node(
        "Squeeze",
        g.add_node("MatMul", g.draw_array(WIDTH, WIDTH), g.add_node("Unsqueeze", x, [2])),
        [2],
    ),
    "BatchNormalization": lambda g, x, y: g.add_node(
        "BatchNormalization", x, *g.draw_array(3, WIDTH), g.draw_array(WIDTH) ** 2
    ),
    "Scaler": lambda g, x, y: g.add_node(
        "Scaler", x, offset=g.draw_list(), scale=g.draw_list(), **ML_DOMAIN
    ),
    "LinearRegressor": lambda g, x, y: g.add_node(
        "LinearRegressor",
        x,
        coefficients=g.draw_list(9),
        intercepts=g.draw_list(),
        targets=3,
        **ML_DOMAIN,
    ),
    "Gather": lambda g, x, y: g.add_node("Gather", x, g.rng.integers(-WIDTH, WIDTH, WIDTH), axis=1),
    "ensemble": RandomGraph.add_ensemble,
    "permutation": RandomGraph.add_permutation,
}


STEM_LAYERS = st.lists(st.sampled_from(list(LAYERS)), max_size=3)


@given(STEM_LAYERS, st.integers(0, 2**32))
def test_runtime_values_are_inside_enclosure(stem_layers, seed):
    """Test sequential layers followed by parallel heads, on boxes with radii from 0 to 10."""
    rng = np.random.default_rng(seed)
    graph = RandomGraph(rng)
    tensors = ["x", graph.add_dense_layer("x", WIDTH, WIDTH)]
    for layer_name in stem_layers:
        tensors.append(LAYERS[layer_name](graph, tensors[-1], str(rng.choice(tensors))))
    layer_names = rng.choice(list(LAYERS), 8, replace=False).tolist()
    heads = [
        LAYERS[layer_name](graph, tensors[-1], str(rng.choice(tensors)))
        for layer_name in layer_names
    ]
    # Subtracting a linear term exposes the affine part, which the interval bounds would mask.
    layer_names += [f"{layer_name} minus a linear term" for layer_name in layer_names]
    linear_term = graph.add_node("Mul", tensors[-1], rng.random(WIDTH))
    heads += [graph.add_node("Sub", head, linear_term) for head in heads]

    centers = rng.normal(size=(16, WIDTH)) * rng.choice([0, 0.1, 1, 1, 10], (16, 1))
    radii = rng.random((16, WIDTH)) * rng.choice([0, 1e-5, 0.01, 0.3, 1, 10], (16, 1))
    inputs = centers + radii * rng.uniform(-1.5, 1.5, (40, 16, WIDTH)).clip(-1, 1)
    with tempfile.TemporaryDirectory() as directory:
        graph.save(path := Path(directory, "model.onnx"), heads)
        network = Network(path, {"x": np.arange(WIDTH)[None]}, heads)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options)
    enclosure = network.enclose(centers - radii, centers + radii, coarse=seed % 4 == 1)
    results = session.run(heads, {"x": inputs.reshape(-1, WIDTH).astype(np.float32)})
    values = np.hstack(results).reshape(40, 16, -1)

    enclosed_mask = np.isnan(enclosure.lower) | (
        (enclosure.lower <= values) & (values <= enclosure.upper)
    )
    assert not {
        layer_names[cell // WIDTH] for cell in np.flatnonzero(~enclosed_mask.all(axis=(0, 1)))
    }
