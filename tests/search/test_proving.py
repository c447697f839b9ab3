"""`prove`, on a four-input network whose faults are too narrow for a search."""

import numpy as np
import onnx
import onnxruntime
import pytest
from fixtures.graph import INPUT, GraphBuilder

from pytest_conformal import certify
from support import get_rejecting_cases

INPUTS = list("abcd")
SPIKE_CENTER = [0.3141, 0.5926, 0.5358, 0.7793]
PROVABLE_CHECKS = ["bounds", "robustness"]


def add_spike(graph, center=SPIKE_CENTER, height=10.0):
    """A pyramid 0.002 wide, made of two ReLU layers."""
    sides = graph.add_node(
        "MatMul", graph.add_node("Sub", INPUT, center), np.hstack([np.eye(4), -np.eye(4)])
    )
    distance = graph.add_node("MatMul", graph.add_node("Relu", sides), np.full((8, 1), -1_000))
    return graph.add_node(
        "Mul", graph.add_node("Relu", graph.add_node("Add", distance, 1.0)), height
    )


@pytest.fixture
def input_rows(rng):
    return rng.random((2, 400, 4))


@pytest.fixture
def get_cases(tmp_path, rng, input_rows):
    """The label is 1 plus the mean input, with noise of std 0.02."""

    def generate_table(x):
        return dict(zip(INPUTS, x.T, strict=True)) | {"y": 1 + x.mean(1) + rng.normal(0, 0.02, 400)}

    def certify_network(fault=None, final_operator=None, output=(), returns="physical", **keys):
        graph = GraphBuilder(4)
        y = graph.add_node("Add", graph.add_node("MatMul", INPUT, np.full((4, 1), 0.25)), 1.0)
        y = graph.add_node("Add", y, fault(graph)) if fault else y
        graph.add_output("y", graph.add_node(final_operator, y) if final_operator else y, 1)
        graph.add_output("y_std", graph.add_node("Add", graph.select_columns(INPUT, [0]), 0.2), 1)
        graph.save(certify_network.path)
        spec = {
            "model": {"onnx": str(certify_network.path), "returns": returns},
            "inputs": INPUTS,
            "outputs": {"y": {"bounds": [0.5, 2.1], **dict(output)}},
            "calibration": {"data": generate_table(input_rows[0])},
            "splits": {"test": {"data": generate_table(input_rows[1]), "coverage": [0.7, 1]}},
            "domain": {name: [0, 1] for name in INPUTS},
            "robustness": {},
            "search": {"budget": 4_000},
            "prove": PROVABLE_CHECKS,
        }
        return {case.name: case for case in certify(spec | keys).cases}

    certify_network.path = tmp_path / "model.onnx"
    return certify_network


def test_valid_network_is_proved_with_exact_extremes(get_cases):
    cases = get_cases()
    bounds, robustness = cases["bounds[y]"], cases["robustness[y]"]
    assert not get_rejecting_cases(cases)
    assert bounds.figures["proved"] is robustness.figures["proved"] is True
    assert bounds.figures["proof"]["bound"] == pytest.approx([1, 2], abs=1e-5)
    assert (bounds.code, robustness.code) == ("bounds-proved", "robustness-proved")
    assert all(bound in bounds.message for bound in (" 0.9999 ", " 2.001 "))  # rounded outward
    expected_change = 0.01 / cases["width[y]"].figures["half_width"]
    assert robustness.figures["proof"]["bound"] == pytest.approx(
        [-expected_change, expected_change], rel=1e-3
    )
    assert " 400 " in robustness.message


@pytest.mark.parametrize(
    ("final_operator", "returns"), [(None, "physical"), ("Log", "transformed")]
)
def test_change_is_in_transformed_units_and_per_row_half_widths(
    get_cases, input_rows, final_operator, returns
):
    output = {"transform": "log", "score": "normalized"}
    cases = get_cases(
        final_operator=final_operator, returns=returns, output=output, robustness={"max_change": 3}
    )
    x = input_rows[1]
    half_widths = cases["exact_rank[y]"].figures["threshold"] * (x[:, 0] + 0.2)
    decreases = np.log(1 + (x - 0.01).clip(0).mean(1)) - np.log(1 + x.mean(1))
    lower_bound = cases["robustness[y]"].figures["proof"]["bound"][0]
    assert lower_bound == pytest.approx((decreases / half_widths).min(), rel=1e-3)
    assert cases["bounds[y]"].figures["proved"]


def test_a_spike_that_the_search_misses_is_refuted(get_cases):
    searched = get_cases(add_spike, prove=[], search={})
    assert not get_rejecting_cases(searched)
    assert not searched["bounds[y]"].figures["proved"]
    assert searched["bounds[y]"].code == "bounds-pass"
    assert searched["robustness[y]"].code == "robustness-pass"
    assert "roved" not in searched["bounds[y]"].message + searched["robustness[y]"].message

    cases = get_cases(add_spike)
    figures = cases["bounds[y]"].figures
    assert (get_rejecting_cases(cases), cases["bounds[y]"].verdict) == (["bounds[y]"], "fail")
    x = np.array([list(figures["input"].values())], dtype="f4")
    assert onnxruntime.InferenceSession(get_cases.path).run(["y"], {INPUT: x})[0] > 2.1
    assert not figures["proved"]


def test_spike_near_test_row_refutes_robustness(get_cases, input_rows):
    test_row = input_rows[1, 7]
    cases = get_cases(
        lambda graph: add_spike(graph, test_row + np.array([3, -7, 2, 6]) / 1e3, 0.08)
    )
    assert (get_rejecting_cases(cases), cases["robustness[y]"].verdict) == (
        ["robustness[y]"],
        "fail",
    )
    start, end = (list(inputs.values()) for inputs in cases["robustness[y]"].figures["inputs"])
    assert start == test_row.tolist()
    assert np.abs(end - test_row).max() <= 0.01


def test_box_guard_restricts_proof_and_python_guard_is_inconclusive(get_cases, tmp_path):
    box = {"box": {name: [0, 0.7 if name == "d" else 1] for name in INPUTS}}
    assert not get_rejecting_cases(get_cases(add_spike, guard=box))

    code = "def f(x): return ((x >= 0) & (x <= [1, 1, 1, 0.7])).all(axis=1)"
    (tmp_path / "guard.py").write_text(code)
    case = get_cases(add_spike, guard={"python": f"{tmp_path}/guard.py:f"})["bounds[y]"]
    assert (case.verdict, case.figures["proved"]) == ("inconclusive", False)
    assert case.code == "bounds-unproved"
    assert all(text in case.message for text in ("99.99%", "Python guard"))


def test_final_clip_proves_limit_not_representable_in_float32(get_cases):
    graph = GraphBuilder(4)
    y = graph.add_node(
        "Add", graph.add_node("MatMul", INPUT, np.full((4, 1), 0.25)), add_spike(graph)
    )
    graph.add_output("y", graph.add_node("Clip", graph.add_node("Add", y, 1.0), 1.05, 1.95), 1)
    graph.save(path := get_cases.path.with_name("clipped.onnx"))
    case = get_cases(model={"onnx": str(path)}, output={"bounds": [1.05, 1.95]})["bounds[y]"]
    assert (case.verdict, case.figures["proof"]["boxes"]) == ("pass", 1)


def test_rows_beyond_budget_count_as_unproved(get_cases, rng):
    x = rng.random((1_250, 4))
    data = dict(zip(INPUTS, x.T, strict=True)) | {"y": 1 + x.mean(1) + rng.normal(0, 0.02, 1_250)}
    splits = {"test": {"data": data, "coverage": [0.7, 1]}}
    case = get_cases(splits=splits, search={"budget": 1_000})["robustness[y]"]
    assert (case.verdict, case.figures["proved"]) == ("inconclusive", False)
    assert case.code == "robustness-unproved"
    assert all(text in case.message for text in (" 80% ", " 1,250 "))


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        (
            {
                "fault": lambda graph: graph.add_node(
                    "Floor", graph.add_node("Mul", add_spike(graph), 0.01)
                )
            },
            "Floor",
        ),
        ({"model": lambda x: 1 + x.mean(axis=1)}, "ONNX"),
    ],
)
def test_unsupported_model_is_inconclusive_and_still_searched(get_cases, keys, reason):
    cases = get_cases(**keys)
    for name in ("bounds[y]", "robustness[y]"):
        assert (cases[name].verdict, cases[name].figures["proved"]) == ("inconclusive", False)
        assert cases[name].code == f"{cases[name].check}-proof-unsupported"
        assert reason in cases[name].figures["proof"]["obstacle"]
        assert cases[name].figures["proof"]["obstacle"] in cases[name].message
        assert cases[name].figures["evaluations"] > 0
    assert get_cases(**keys, output={"bounds": [0, 1.99]})["bounds[y]"].verdict == "fail"


def test_nullable_inputs_are_unsupported(get_cases):
    inputs = {name: {"missing": "allow"} for name in INPUTS}
    graph = GraphBuilder(4)
    mean = graph.add_node(
        "MatMul",
        graph.add_node("Where", graph.add_node("IsNaN", INPUT), 0.0, INPUT),
        np.full((4, 1), 0.25),
    )
    graph.add_output("y", graph.add_node("Add", mean, 1.0), 1)
    graph.save(path := get_cases.path.with_name("missing.onnx"))
    case = get_cases(model={"onnx": str(path)}, inputs=inputs)["bounds[y]"]
    assert (case.verdict, case.code) == ("inconclusive", "bounds-proof-unsupported")
    assert "(a, b, c, d)" in case.message


@pytest.mark.parametrize(("batch_size", "dtype"), [("N", "float"), (1, "float"), (8, "double")])
@pytest.mark.parametrize(("limit", "verdict"), [(6.001, "pass"), (5.999, "fail")])
def test_arrays_and_named_tensors_map_to_correct_columns(
    tmp_path, rng, batch_size, dtype, limit, verdict
):
    """The tensor order differs from the input order. The maximum of y is 2 * 3; z is -gain."""
    scalar_type, vector_type = f"{dtype}[{batch_size}, 1]", f"{dtype}[{batch_size}, 5]"
    text = f"""<ir_version: 9, opset_import: ["": 17]>
        g ({scalar_type} gain, {vector_type} x) => ({scalar_type} z, {vector_type} y)
        {{ y = Mul(x, gain) z = Neg(gain) }}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")

    def generate_table():
        x, gain = rng.uniform(0, 2, (200, 5)), rng.uniform(1, 3, 200)
        y, z = rng.normal(x * gain[:, None], 0.2), rng.normal(-gain, 0.2)
        return {"x": x, "gain": gain, "y": y, "z": z}

    spec = {
        "model": {"onnx": str(tmp_path / "model.onnx")},
        "inputs": ["x", "gain"],
        "outputs": {"y": {"bounds": [-1, limit]}, "z": {}},
        "calibration": {"data": generate_table()},
        "splits": {"test": {"data": generate_table(), "coverage": "conservative"}},
        "domain": {"x": [0, 2], "gain": [1, 3]},
        "robustness": {},
        "search": {"budget": 1_000},
        "prove": PROVABLE_CHECKS,
    }
    cases = {case.name: case for case in certify(spec).cases}
    assert cases["bounds[y]"].verdict == verdict
    assert cases["bounds[z]"].figures["proof"]["bound"] == pytest.approx([-3, -1])
    assert cases["robustness[y]"].figures["proved"]
