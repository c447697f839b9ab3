"""Where ONNX Runtime differs from the specification, a proof follows the runtime or refuses."""

import numpy as np
import onnxruntime
import pytest
from verification.test_enclosures import WIDTH, RandomGraph

from pytest_conformal.proofs.forms import UnsupportedGraphError
from pytest_conformal.proofs.network import Network

INPUTS = np.array([[1.0, 2.0, 100.0]])
MAX_INT64 = np.iinfo(np.int64).max


def add_slice_sum(graph, start, end, step):
    sliced = graph.add_node("Slice", "x", [start], [end], [1], [step])
    return graph.add_node("ReduceSum", graph.add_node("Concat", "x", sliced, axis=1), [1])


def add_regressor(graph, intercepts):
    attributes = {"coefficients": [1.0] * 2 * WIDTH, "intercepts": intercepts, "targets": 2}
    return graph.add_node("LinearRegressor", "x", domain="ai.onnx.ml", **attributes)


def add_squeeze_sum(graph):
    squeezed = graph.add_node("Squeeze", "x", np.zeros(0, int))
    return graph.add_node("ReduceSum", squeezed, [0])


def add_scaler_of_three_axes(graph):
    cube = graph.add_node("Unsqueeze", "x", [1])
    attributes = {"offset": [0.0] * WIDTH, "scale": [1.0, 2.0, 3.0]}
    return graph.add_node("Scaler", cube, domain="ai.onnx.ml", **attributes)


def build_network(path, rng, add_layer):
    graph = RandomGraph(rng)
    output = add_layer(graph)
    graph.save(path, [output])
    return Network(path, {"x": np.arange(WIDTH)[None]}, [output])


@pytest.mark.parametrize(
    ("add_layer", "expected"),
    [
        (lambda graph: add_slice_sum(graph, -9, -9, -1), [104]),
        (lambda graph: add_slice_sum(graph, -1, -MAX_INT64, -2), [204]),
        (lambda graph: add_regressor(graph, [5.0, 7.0]), [108, 110]),
    ],
    ids=["reverse slice from below -n", "reverse slice", "two intercepts"],
)
def test_enclosure_equals_runtime_result(tmp_path, rng, add_layer, expected):
    network = build_network(path := tmp_path / "model.onnx", rng, add_layer)
    (actual,) = onnxruntime.InferenceSession(path).run(None, {"x": INPUTS.astype(np.float32)})
    assert actual.ravel().tolist() == expected
    enclosure = network.enclose(INPUTS, INPUTS)
    np.testing.assert_allclose([enclosure.lower, enclosure.upper], [[expected]] * 2, rtol=1e-5)


@pytest.mark.parametrize(
    ("add_layer", "operator"),
    [
        (lambda graph: add_slice_sum(graph, -1, MAX_INT64, -1), "Slice"),
        (lambda graph: add_regressor(graph, [5.0]), "LinearRegressor"),
        (add_squeeze_sum, "Squeeze"),
        (add_scaler_of_three_axes, "Scaler"),
        (lambda graph: graph.add_node("Gather", "x", [WIDTH], axis=1), "Gather"),
    ],
)
def test_ambiguous_or_invalid_form_is_unsupported(tmp_path, rng, add_layer, operator):
    with pytest.raises(UnsupportedGraphError, match=operator):
        build_network(tmp_path / "model.onnx", rng, add_layer)
