"""`score: learned` with tails that are not symmetric, which also fits the residual's location."""

import numpy as np
import pytest

from pytest_conformal import certify, load_record
from pytest_conformal.conformal.location_model_fit import fit_location_model
from serving.onnx_projects import predict, run_export
from support import MODEL_SHA256

NOISE_STD = 0.1


def compute_bias(a, b):
    return 0.5 + np.sin(4 * a) * b


def generate_table(rng, row_count):
    a, b = rng.uniform(size=(2, row_count)).astype(np.float32).astype(float)
    labels = 20 * a + compute_bias(a, b) + NOISE_STD * rng.normal(size=row_count)
    return {"a": a, "b": b, "y_pred": 20 * a, "y": labels}


def certify_biased_model(rng, tails):
    test = generate_table(rng, 2_000)
    spec = {
        "model": {"sha256": MODEL_SHA256},
        "inputs": ["a", "b"],
        "outputs": {"y": {"score": "learned", "tails": tails}},
        "calibration": {"data": generate_table(rng, 800)},
        "splits": {"test": {"data": test, "coverage": "exchangeable"}},
    }
    return certify(spec), test


@pytest.mark.parametrize(
    ("tails", "quantiles"),
    [("equal", (-1.645, 1.645)), ("upper", (None, 1.282)), ("lower", (-1.282, None))],
)
def test_bounds_approach_the_true_conditional_quantiles(rng, tails, quantiles):
    certificate, test = certify_biased_model(rng, tails)
    lower, upper = certificate.record.interval("y", test["y_pred"], inputs=test)
    means = test["y_pred"] + compute_bias(test["a"], test["b"])
    for bound, quantile in zip((lower, upper), quantiles, strict=True):
        if quantile:
            assert np.abs(bound - means - quantile * NOISE_STD).mean() < 0.5 * NOISE_STD
    (figures,) = (case.figures for case in certificate.cases if case.check == "coverage")
    assert ((lower <= test["y"]) & (test["y"] <= upper)).sum() == figures["covered"]


def test_symmetric_interval_stays_centered_on_the_prediction(rng):
    certificate, test = certify_biased_model(rng, "symmetric")
    bounds = certificate.record.interval("y", test["y_pred"], inputs=test)
    assert np.mean(bounds, axis=0) == pytest.approx(test["y_pred"])


def test_samples_are_distributed_like_the_labels(rng):
    certificate, test = certify_biased_model(rng, "equal")
    (draws,) = certificate.record.draws(1, len(test["y"]), seed=0)
    samples = certificate.record.perturb({"y": test["y_pred"]}, draws, inputs=test)["y"]
    errors = samples - test["y_pred"] - compute_bias(test["a"], test["b"])
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(NOISE_STD, rel=0.3)


def test_location_is_usually_not_fitted_to_noise(rng):
    def fit_noise():
        return fit_location_model(*(rng.normal(size=(60, width)) for width in (3, 1, 1)))[0]

    assert sum(fit_noise() is None for _ in range(20)) >= 17


def test_group_effects_are_not_mistaken_for_a_bias(rng):
    """Each of 20 groups has its own inputs and its own error, which no new group shares."""
    group_ids = np.arange(200) // 10
    features = rng.uniform(size=(20, 3))[group_ids] + 0.01 * rng.normal(size=(200, 3))
    residuals = rng.normal(size=(20, 1))[group_ids] + 0.1 * rng.normal(size=(200, 1))
    arguments = features, features[:, :1], residuals
    assert fit_location_model(*arguments)[1].std() < 0.5 * residuals.std()
    assert fit_location_model(*arguments, group_ids)[1].std() > 0.8 * residuals.std()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("factor", [1e-100, 1, 1e100])
def test_fit_is_equivariant_to_units_and_row_order(rng, factor):
    table, order = generate_table(rng, 100), rng.permutation(100)
    features, predictions = np.c_[table["a"], table["b"]], table["y_pred"][:, None]
    residuals = table["y"][:, None] - predictions
    expected = fit_location_model(features, predictions, residuals)[0]
    actual = fit_location_model(features[order], predictions[order], factor * residuals[order])[0]
    assert actual.predict(features, predictions) / factor == pytest.approx(
        expected.predict(features, predictions), abs=1e-4
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("residuals", [[0.0] * 30, [3.0] * 30, [0.0] * 29 + [1e9], [2.0]])
def test_degenerate_residuals_never_grow(rng, residuals):
    residuals = np.array(residuals)[:, None]
    features = rng.normal(size=(len(residuals), 2))
    _, remaining = fit_location_model(features, features[:, :1], residuals)
    assert np.abs(remaining).sum() <= np.abs(residuals).sum()


def test_numpy_jax_and_export_agree(project, rng):
    jax, ndx, onnx = map(pytest.importorskip, ("jax", "ndonnx", "onnx"))
    x = ndx.argument(shape=("rows", 2), dtype=ndx.float32)
    model_path = project.write_file("specs/m.onnx", "")
    onnx.save(ndx.build({"x": x}, {"y": 20 * x[:, 0]}), model_path)
    for name in ("cal.csv", "test.csv"):
        project.write_table(name, generate_table(rng, 600))
    outputs = {"y": {"score": "learned", "tails": "equal"}}
    project.write_spec(model={"onnx": "m.onnx"}, inputs=["a", "b"], outputs=outputs)
    record_path, exported_path = project.write_record(), project.root / "served.onnx"
    assert run_export(record_path, model_path, exported_path) == 0
    record, inputs = load_record(record_path, model_path), rng.random((500, 2), np.float32)
    exported = predict(exported_path, inputs)
    assert np.array_equal(exported["y"], 20 * inputs[:, 0])

    def compute_bounds(predictions, inputs):
        return record.interval("y", predictions, inputs=inputs)

    lower, upper = compute_bounds(exported["y"].astype(float), inputs.astype(float))
    assert np.median(upper - lower) < 5 * NOISE_STD
    for actual_lower, actual_upper in (
        (exported["y_lower"], exported["y_upper"]),
        jax.jit(compute_bounds)(exported["y"], inputs),
    ):
        excesses = np.r_[lower - np.asarray(actual_lower), np.asarray(actual_upper) - upper]
        assert 0 <= excesses.min() <= excesses.max() < 0.02 * NOISE_STD
