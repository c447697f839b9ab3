"""Rerun the first test scenario of fixtures/torax in TORAX, against the committed tables."""

import re
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from support import REPOSITORY

pytestmark = pytest.mark.torax

DIRECTORY = REPOSITORY / "fixtures/torax"
SCENARIO_ID = 2000
# Rounding differs between processors, and the solver amplifies it.
RELATIVE_TOLERANCE = 5e-3


def import_fixture(name):
    """Other environments collect this file without TORAX."""
    return import_module(f"fixtures.torax.{name}")


@pytest.fixture(scope="module")
def expected():
    return pd.read_csv(DIRECTORY / "first-test-traces.csv")


@pytest.fixture(scope="module")
def qlknn_run():
    simulator = import_fixture("simulator").Simulator()
    parameters = simulator.build_parameters(SCENARIO_ID)
    return parameters, *simulator.run_scenario(parameters)


def test_qlknn_run_reproduces_the_true_traces(qlknn_run, expected):
    *_, results = qlknn_run
    for name in ("stored_energy", "fusion_gain"):
        np.testing.assert_allclose(results[name], expected[name], rtol=RELATIVE_TOLERANCE)


def test_labels_give_the_transport_coefficients_of_torax(qlknn_run):
    import jax

    parameters, states, _ = qlknn_run
    state = jax.tree.map(lambda history: history[-1], states)
    geometry, profiles = state.geometry, state.core_profiles
    model = parameters.transport_model.build_transport_model()
    runtime = parameters(state.t)
    arguments = runtime.transport, geometry, profiles
    inputs = import_fixture("simulator").compute_inputs(model, *arguments)
    fluxes = import_fixture("label").compute_fluxes(pd.DataFrame(inputs)).values()
    normalization = model._prepare_qualikiz_inputs(*arguments, 1.0)
    actual = model._make_core_transport(
        *fluxes, normalization, *arguments, geometry.R_major, geometry.a_minor
    )
    pedestal = SimpleNamespace(rho_norm_ped_top=0.9)
    reference = model.call_implementation(runtime.transport, runtime, geometry, profiles, pedestal)
    core = import_fixture("scenarios").CORE_FACES
    for name in ("chi_face_ion", "chi_face_el", "d_face_el", "v_face_el"):
        np.testing.assert_allclose(
            getattr(actual, name)[core], getattr(reference, name)[core], rtol=1e-4, atol=1e-6
        )


def test_surrogate_runs_reproduce_the_band(expected):
    draw = import_fixture("transport").NO_DRAW
    simulator = import_fixture("simulator").Simulator(model_name="surrogate", draw=draw)
    actual = import_fixture("propagate").compute_scenario_traces(simulator, SCENARIO_ID)
    pd.testing.assert_frame_equal(
        actual, expected, check_dtype=False, rtol=RELATIVE_TOLERANCE, atol=1e-3
    )


def test_documented_example_reproduces_the_final_band(expected):
    page = (REPOSITORY / "docs/coupled-simulations.md").read_text("utf-8")
    exec(re.findall(r"```python\n(.*?)```", page, re.S)[-1], namespace := {})
    np.testing.assert_allclose(
        [namespace["lower"], namespace["upper"]],
        expected[["stored_energy_lower", "stored_energy_upper"]].iloc[-1],
        rtol=RELATIVE_TOLERANCE,
    )
