"""The gate's enclosure property detects faulty rules, and the correct rules are tight."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import onnxruntime
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from verification import test_enclosures as gate

from pytest_conformal.proofs import elementwise, forms, operators
from pytest_conformal.proofs.forms import UnsupportedGraphError
from pytest_conformal.proofs.network import Network

FEEDS = {"x": np.arange(gate.WIDTH)[None]}


def make_rule_fault(operator, rule, **changes):
    return lambda monkeypatch: monkeypatch.setitem(
        operators.RULES, operator, replace(rule, **changes)
    )


def multiply_without_remainder(a, b):
    linear = forms.add(
        a.apply_affine(b.center, -a.center * b.center, 0), b.apply_affine(a.center, 0, 0)
    )
    product = forms.multiply(a, b)
    return linear.with_bounds(product.lower, product.upper).round_to_float32()


FAULTS = {
    "ReLU without its knot": make_rule_fault("Relu", elementwise.RELU, knots=()),
    "SiLU assumed monotone": make_rule_fault("SiLU pattern", elementwise.SILU, knots=()),
    "tanh without curvature": make_rule_fault("Tanh", elementwise.TANH, curvature=0.0),
    "sigmoid without approximation error": make_rule_fault(
        "Sigmoid", elementwise.SIGMOID, error_scale=None
    ),
    "sums without rounding error": lambda monkeypatch: monkeypatch.setattr(
        forms, "compute_relative_rounding_error", lambda count: 0.0
    ),
    "product without remainder": lambda monkeypatch: monkeypatch.setitem(
        operators.RULES,
        "Mul",
        lambda a, b: multiply_without_remainder(*forms.broadcast_values(a, b)),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_enclosure_property_detects_faulty_rule(monkeypatch, fault):
    FAULTS[fault](monkeypatch)
    check = gate.test_runtime_values_are_inside_enclosure.hypothesis.inner_test
    with_examples = given(gate.STEM_LAYERS, st.integers(0, 2**32))
    with pytest.raises(AssertionError):
        settings(phases=[Phase.generate], report_multiple_bugs=False)(with_examples(check))()


@pytest.mark.parametrize("layer_name", gate.LAYERS)
def test_small_box_has_tight_enclosure(tmp_path, rng, layer_name):
    graph = gate.RandomGraph(rng)
    output = gate.LAYERS[layer_name](graph, "x", graph.add_node("Sqrt", "x"))
    graph.save(path := tmp_path / "model.onnx", [output])
    x = np.array([[0.4, 0.7, 1.6]])
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": x.astype("f4")})
    enclosure = Network(path, FEEDS, [output]).enclose(x - 1e-6, x + 1e-6)
    for bounds in (enclosure.lower, enclosure.upper):
        np.testing.assert_allclose(bounds, y, rtol=1e-3, atol=1e-2)


ELEMENTWISE_RULES = {
    name: rule
    for name, rule in vars(elementwise).items()
    if isinstance(rule, elementwise.ElementwiseRule)
}
ELEMENTWISE_RULES |= {
    "elu": elementwise.build_elu(1.7),
    "leaky": elementwise.build_leaky_relu(-0.2),
    "cube": elementwise.build_power(3),
}


@pytest.mark.parametrize("name", ELEMENTWISE_RULES)
def test_declared_knots_and_curvature_match_function(name):
    rule, step = ELEMENTWISE_RULES[name], 1e-3
    edges = [0.1 if name == "LOG" else -9, *rule.knots, 9]
    for start, end in pairwise(edges):
        x = np.arange(start, end, step)
        y = rule.function(x)
        assert (np.diff(y) >= -1e-14).all() or (np.diff(y) <= 1e-14).all()
        curvature = rule.curvature(x[1:-1]) if callable(rule.curvature) else rule.curvature
        assert (np.abs(np.diff(y, 2)) / step**2 <= curvature * 1.0001 + 1e-6).all()
    if any(rule.knots):
        assert (
            rule.function(rule.knots[0] + np.array([-1e-7, 1e-7])) > rule.function(*rule.knots)
        ).all()


@pytest.mark.parametrize(
    "add_non_finite_layer",
    [
        lambda g: g.add_node("Log", "x"),
        lambda g: g.add_node("Div", 1.0, "x"),
        lambda g: g.add_node("Exp", g.add_node("Mul", "x", 100.0)),
        lambda g: g.add_node("MatMul", "x", np.full((3, 3), 3e38)),
    ],
    ids=["log", "pole", "exp", "sum"],
)
def test_clip_propagates_possibly_non_finite_values(tmp_path, rng, add_non_finite_layer):
    graph = gate.RandomGraph(rng)
    output = graph.add_node(
        "Clip", graph.add_node("Mul", add_non_finite_layer(graph), 0.0), 0.0, 1.0
    )
    graph.save(path := tmp_path / "model.onnx", [output])
    enclosure = Network(path, FEEDS, [output]).enclose(-np.ones((1, 3)), np.ones((1, 3)))
    assert np.isnan([enclosure.lower, enclosure.upper]).all()


@pytest.mark.parametrize(
    ("layer", "pattern"),
    [
        (lambda g: g.add_node("Sin", "x"), "operator Sin"),
        (lambda g: g.add_node("Relu", "x", domain="custom"), "operator custom.Relu"),
        (lambda g: g.add_node("Cast", "x", to=10), "Cast.*float16"),
        (lambda g: g.add_node("Pow", "x", "x"), "Pow.*constant"),
        (lambda g: g.add_node("Add", "x", "x", broadcast=1), "Add.*attributes"),
    ],
)
def test_unsupported_node_raises_only_if_an_output_depends_on_it(tmp_path, rng, layer, pattern):
    graph = gate.RandomGraph(rng)
    outputs = [layer(graph), graph.add_node("Relu", "x")]
    graph.save(path := tmp_path / "model.onnx", outputs)
    Network(path, FEEDS, outputs[1:])
    with pytest.raises(UnsupportedGraphError, match=pattern):
        Network(path, FEEDS, outputs)
