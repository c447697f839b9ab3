"""A record gives the same bounds in NumPy, under JAX transformations, in PyTorch and in ONNX."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from pytest_conformal import load_record
from serving.onnx_projects import (
    SpecOptions,
    assert_rounded_outwards,
    build_example,
    certify_model,
    compute_exported_bounds,
)
from support import REPOSITORY, Project, raises_code

# The first value of each option is its default.
OPTION_VALUES = {
    "score": ["absolute", "normalized", "quantile", "learned"],
    "transform": ["identity", "log", "signed-log"],
    "by": [None, "edges", "category", "prediction"],
    "guard": [None, "box", "column", "python", "domain"],
    "cover": [None, "cells", "whole", 0.8],
    "returns": ["physical", "transformed"],
    "joint": [False, True],
    "tails": ["symmetric", "equal", "upper", "lower"],
    "confidence": [None, 0.68],
}


def assert_libraries_agree(project, options):
    torch = pytest.importorskip("torch")
    paths = certify_model(project, options)
    example = build_example(*paths, options)
    record, arguments = example.record, (example.predictions, example.inputs, example.accepted)

    def serve(predictions, inputs, accepted):
        keywords = {"inputs": inputs, "accepted": accepted}
        bounds = record.intervals(predictions, confidence=options.confidence, **keywords)
        return bounds, record.perturb(predictions, 7, **keywords)

    _, expected_perturbed = serve(*arguments)
    for convert, function in ((jnp.asarray, jax.jit(serve)), (torch.asarray, serve)):
        bounds, perturbed = function(*jax.tree.map(convert, arguments))
        assert type(bounds["y"][0]) is type(perturbed["y"]) is type(convert(example.inputs))
        assert_rounded_outwards(bounds, example.bounds)
        np.testing.assert_allclose(perturbed["y"], expected_perturbed["y"], rtol=1e-3, atol=1e-4)
    assert_rounded_outwards(compute_exported_bounds(*paths, example), example.bounds)


@pytest.mark.exporters
@pytest.mark.parametrize(
    ("option", "value"),
    [(option, value) for option, values in OPTION_VALUES.items() for value in values[1:]],
)
def test_libraries_agree_for_each_option(project, option, value):
    assert_libraries_agree(project, SpecOptions(**{option: value}))


@pytest.mark.exporters
@pytest.mark.parametrize("score", OPTION_VALUES["score"])
@pytest.mark.parametrize(
    ("tails", "options"),
    [
        ("equal", {"by": "edges"}),
        ("upper", {"transform": "signed-log"}),
        ("lower", {"transform": "log", "cover": "cells"}),
    ],
)
def test_libraries_agree_for_tails_at_an_extra_level(project, score, tails, options):
    assert_libraries_agree(project, SpecOptions(score, tails=tails, confidence=0.68, **options))


@pytest.mark.exporters
@settings(max_examples=15, phases=[Phase.generate])  # shrinking would take minutes
@given(
    st.builds(
        SpecOptions, **{option: st.sampled_from(values) for option, values in OPTION_VALUES.items()}
    )
)
def test_libraries_agree_for_combinations_of_options(tmp_path_factory, options):
    assert_libraries_agree(Project(tmp_path_factory.mktemp("options")), options)


@pytest.mark.exporters
def test_grad_and_vmap_match_numpy(project):
    torch = pytest.importorskip("torch")
    record = load_record(*certify_model(project, SpecOptions(transform="signed-log", by="edges")))
    inputs, predictions = {"a": 0.5, "b": 0.5, "mode": 1}, [-2.0, 0.0, 3.0]

    def compute_upper(prediction):
        return record.interval("y", prediction, inputs=inputs)[1]

    slopes = [(compute_upper(y + 1e-6) - compute_upper(y - 1e-6)) / 2e-6 for y in predictions]
    np.testing.assert_allclose(
        jax.jit(jax.vmap(jax.grad(compute_upper)))(jnp.array(predictions)), slopes, rtol=1e-4
    )
    np.testing.assert_allclose(
        torch.vmap(torch.func.grad(compute_upper))(torch.tensor(predictions)), slopes, rtol=1e-4
    )

    def perturb(draw):
        return record.perturb({"y": np.array(predictions)}, draw, inputs=inputs)["y"]

    expected = [perturb(draw) for draw in range(5)]
    for actual in (jax.jit(jax.vmap(perturb))(jnp.arange(5)), torch.vmap(perturb)(torch.arange(5))):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


def test_invalid_traced_values_give_nan(project):
    record = load_record(*certify_model(project, SpecOptions(score="normalized", by="category")))
    compute_bounds = jax.jit(
        lambda std, mode: record.interval(
            "y", jnp.zeros(3), std=std, inputs={"a": 0.5, "b": 0.5, "mode": mode}
        )
    )
    _, upper = compute_bounds(jnp.array([1.0, -1, 1]), jnp.array([0, 0, 5]))
    assert np.isnan(upper).tolist() == [False, True, True]


def test_python_guard_rejects_jax_inputs(project):
    paths = certify_model(project, SpecOptions(guard="python"))
    record = load_record(*paths, guard=f"{project.root}/specs/guard.py:accepts")
    with raises_code("serving-missing-guard") as error:
        record.interval("y", jnp.zeros(2), inputs=jnp.zeros((2, 3)))
    assert "accepted=" in str(error.value)


def test_solver_example_interval_reflects_the_bias_of_the_record():
    process = Project(REPOSITORY).run_process(sys.executable, "docs/examples/heat_solver.py")
    nominal, lower, upper = (
        float(token) for token in process.stdout.split() if token[0].isdigit() and "." in token
    )
    content = json.loads(
        (REPOSITORY / "reports/approved/transport-iter-trajectories.json").read_bytes()
    )
    assert np.mean(content["errors"]["Q_i"]) > 0.2  # more flux than predicted, so less energy
    assert 0.8 * nominal < lower < upper - 0.02
    assert (lower + upper) / 2 < nominal
