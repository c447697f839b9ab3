"""The three verdicts, on graphs whose extremes are known in closed form."""

import numpy as np
import onnxruntime
import pytest
from verification.test_enclosures import RandomGraph

from pytest_conformal.proofs.branching import Claim, prove_claims
from pytest_conformal.proofs.forms import UnsupportedGraphError
from pytest_conformal.proofs.network import Network

UNIT_CUBE = np.zeros((1, 3)), np.ones((1, 3))


@pytest.fixture
def prove_graph(tmp_path, rng):
    def run_proof(
        add_layers,
        limits,
        regions=UNIT_CUBE,
        budget=2_000,
        guard=None,
        runtime_offset=0.0,
        tightness=None,
    ):
        graph = RandomGraph(rng)
        output = add_layers(graph)
        graph.save(path := tmp_path / "model.onnx", [output])
        session = onnxruntime.InferenceSession(path)

        def run_model(inputs):
            accepted_mask = guard(inputs) if guard else np.ones(len(inputs), dtype=bool)
            return accepted_mask, session.run(None, {"x": inputs.astype("f4")})[0][
                accepted_mask
            ] + runtime_offset

        claim = Claim(lambda region_indices, cells: cells, np.arange(3), limits, tightness)
        network = Network(path, {"x": np.arange(3)[None]}, [output])
        return prove_claims(network, run_model, regions, [claim], budget)[0]

    return run_proof


def add_parabola(graph):
    """Add x (1 - x), whose maximum is 1/4."""
    return graph.add_node("Mul", "x", graph.add_node("Sub", 1.0, "x"))


def test_true_claim_is_proved_with_bound(prove_graph):
    result = prove_graph(add_parabola, (0, 0.26))
    assert (result.verdict, result.proved_volume_fraction) == ("proved", 1)
    assert result.bound[0] == 0
    assert 0.25 <= result.bound[1] <= 0.26


def test_tightness_refines_proved_bound(prove_graph):
    assert prove_graph(add_parabola, (-9, 9)).bound[1] > 0.4
    assert prove_graph(add_parabola, (-9, 9), tightness=1.2).bound[1] <= 0.3


def test_false_claim_is_refuted_with_witness(prove_graph):
    result = prove_graph(add_parabola, (0, 0.2499), (np.zeros((1, 3)), np.full((1, 3), 0.83)))
    x = result.worst_witness.inputs
    assert result.verdict == "refuted"
    assert result.worst_witness.value == pytest.approx((x * (1 - x)).max())
    assert result.worst_witness.value > 0.2499


def test_non_finite_value_refutes_claim_without_limits(prove_graph):
    def add_partial_sqrt(graph):
        return graph.add_node(
            "Sqrt",
            graph.add_node("Sub", graph.add_node("Abs", graph.add_node("Sub", "x", 0.3)), 1e-3),
        )

    result = prove_graph(add_partial_sqrt, (-np.inf, np.inf))
    assert result.verdict == "refuted"
    assert np.abs(result.worst_witness.inputs - 0.3).min() < 1e-3


def test_exhausted_budget_reports_proved_fraction(prove_graph):
    regions = np.array([[0.0] * 3, [0.0] * 3]), np.array([[0.1] * 3, [1.0] * 3])
    result = prove_graph(add_parabola, (0, 0.25001), regions, budget=100)
    assert (result.verdict, result.proved_region_count, result.box_count) == (
        "inconclusive",
        1,
        102,
    )
    assert 0.5 <= result.proved_volume_fraction < 1


def test_proof_is_inconclusive_when_guard_excludes_counterexample(prove_graph):
    def add_identity(graph):
        return graph.add_node("Identity", "x")

    result = prove_graph(add_identity, (0, 0.9), guard=lambda x: (x < 0.8).all(axis=1))
    assert result.verdict == "inconclusive"
    assert 0.6 < result.proved_volume_fraction <= 0.9**3


def test_runtime_value_outside_enclosure_raises(prove_graph):
    with pytest.raises(UnsupportedGraphError, match="rounding error bound"):
        prove_graph(add_parabola, (-99, 99), runtime_offset=5.0)
