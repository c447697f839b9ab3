"""An interval for a plasma's stored energy, from the errors of the ITER transport surrogate.

A toy flux-matching solver: at each radius it finds the ion temperature gradient whose turbulent
flux balances the heating. Run it from the repository root; it needs JAX.
On trajectories the surrogate underpredicts the flux, so the interval lies below its nominal result.
"""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime

from pytest_conformal import load_record

MODEL_PATH = "fixtures/transport-iter/model.onnx"
RADII = np.linspace(0.4, 0.8, 12, dtype=np.float32)
HEATING = 4 + 20 * (RADII - 0.4)  # the flux that must cross each radius, in gyro-Bohm units
EDGE_TEMPERATURE = 4.0  # keV
DRAW_COUNT = 300

record = load_record("reports/approved/transport-iter-trajectories.json", model=MODEL_PATH)
session = onnxruntime.InferenceSession(MODEL_PATH)


def run_model(inputs):
    rows = np.asarray(inputs).reshape(-1, inputs.shape[-1])
    return session.run(["Q_i"], {"x": rows})[0].reshape(inputs.shape[:-1])


def predict_flux(gradient):
    columns = (RADII, 2.5, gradient, 0.5, 1.0, -1.8, 1 + 2.5 * RADII**2, 2 * RADII**2)
    inputs = jnp.stack(jnp.broadcast_arrays(*columns), axis=-1)
    result_type = jax.ShapeDtypeStruct(RADII.shape, jnp.float32)
    return jax.pure_callback(run_model, result_type, inputs, vmap_method="broadcast_all")


def compute_stored_energy(compute_flux):
    def bisect_bracket(_, bracket):
        lower, upper = bracket
        midpoint = (lower + upper) / 2
        is_too_steep = compute_flux(midpoint) > HEATING
        return jnp.where(is_too_steep, lower, midpoint), jnp.where(is_too_steep, midpoint, upper)

    training_range = jnp.full_like(RADII, 0.5), jnp.full_like(RADII, 4.0)
    gradient, _ = jax.lax.fori_loop(0, 14, bisect_bracket, training_range)
    radial_step = RADII[1] - RADII[0]
    temperature = EDGE_TEMPERATURE * jnp.exp(jnp.cumsum(gradient[::-1] * radial_step)[::-1])
    return jnp.sum(temperature * RADII) / RADII.sum()


def compute_perturbed_energy(draw):
    def predict_perturbed_flux(gradient):
        return record.perturb({"Q_i": predict_flux(gradient)}, draw)["Q_i"]

    return compute_stored_energy(predict_perturbed_flux)


draws = record.draws(DRAW_COUNT, len(RADII), held="run", seed=0)
lower, upper = np.quantile(jax.jit(jax.vmap(compute_perturbed_energy))(draws), [0.05, 0.95])
print(f"Stored energy, as a mean temperature: {compute_stored_energy(predict_flux):.2f} keV")
print(f"Central 90% of the draws: {lower:.2f} to {upper:.2f} keV")
