from functools import partial

import numpy as np
import pytest

from pytest_conformal.conformal.grid import Grid
from pytest_conformal.conformal.scale_model_fit import fit_scale_model


def fit_predictor(features, predictions, errors, grid=None, group_ids=None):
    """Return a function from (features, predictions) to the fitted scales."""
    grid = grid or Grid()
    model = fit_scale_model(features, predictions, errors, 0.9, grid, group_ids)
    return partial(model.predict_from_features, grid=grid)


def compute_true_std(features, predictions):
    return (0.2 + 2 * features[:, :1]) * np.exp(0.4 * predictions)


def generate_heteroscedastic_data(rng, row_count, cell_count=1):
    """Return features, predictions and absolute errors."""
    features = rng.uniform(size=(row_count, 3))
    predictions = rng.normal(size=(row_count, cell_count))
    errors = compute_true_std(features, predictions) * rng.normal(size=(row_count, cell_count))
    return features, predictions, np.abs(errors)


@pytest.fixture(scope="module")
def masked_field():
    """A predictor for a two-dimensional output with a mask, followed by its arguments."""
    rng = np.random.default_rng(0)
    features, predictions, errors = generate_heteroscedastic_data(rng, 100, cell_count=12)
    predict = fit_predictor(features, predictions, errors, Grid((2, 7), np.arange(1, 13)))
    return predict, features, predictions


def test_scales_approximate_true_quantile(rng):
    predict = fit_predictor(*generate_heteroscedastic_data(rng, 2_000))
    features, predictions, _ = generate_heteroscedastic_data(rng, 2_000)
    std = compute_true_std(features, predictions)
    assert np.std(np.log(std)) > 0.6
    assert np.abs(np.log(predict(features, predictions) / (1.645 * std))).mean() < 0.12


def test_homoscedastic_errors_give_nearly_constant_scale(rng):
    features, predictions, _ = generate_heteroscedastic_data(rng, 600)
    predict = fit_predictor(features, predictions, np.abs(rng.normal(size=(600, 1))))
    assert np.log(predict(features, predictions)).std() < 0.07


def test_scale_is_usually_constant_for_few_heavy_tailed_errors(rng):
    def is_scale_constant():
        features, predictions, _ = generate_heteroscedastic_data(rng, 40)
        predict = fit_predictor(features, predictions, np.abs(rng.standard_t(2, (40, 1))))
        return np.ptp(predict(features, predictions)) == 0

    assert sum(is_scale_constant() for _ in range(20)) >= 14


def test_group_ids_reduce_overfitting_to_group_effects(rng):
    group_ids = np.arange(300) // 30

    def compute_log_scale_std(declared_ids):
        features = rng.uniform(size=(10, 3))[group_ids] + 0.01 * rng.normal(size=(300, 3))
        errors = np.abs(rng.normal(size=(10, 1))[group_ids] + 0.2 * rng.normal(size=(300, 1)))
        predict = fit_predictor(features, features[:, :1], errors, group_ids=declared_ids)
        return np.log(predict(features, features[:, :1])).std()

    grouped_total = sum(compute_log_scale_std(group_ids) for _ in range(6))
    ungrouped_total = sum(compute_log_scale_std(None) for _ in range(6))
    assert grouped_total < ungrouped_total / 2


def test_informative_feature_is_selected_among_hundreds(rng):
    features, predictions = rng.uniform(size=(600, 300)), rng.normal(size=(600, 1))
    noisy_mask = features[:, 217] > 0.5
    errors = np.abs(rng.normal(size=600) * np.where(noisy_mask, 5, 1))[:, None]
    scales = fit_predictor(features, predictions, errors)(features, predictions)
    assert 3 < np.median(scales[noisy_mask]) / np.median(scales[~noisy_mask]) < 7


@pytest.mark.parametrize("cell_count", [1, 5])
def test_fit_is_invariant_to_row_order(rng, cell_count):
    data, order = generate_heteroscedastic_data(rng, 300, cell_count), rng.permutation(300)
    expected, actual = (
        fit_predictor(*(array[rows] for array in data), Grid((cell_count,)))(*data[:2])
        for rows in (slice(None), order)
    )
    assert np.array_equal(actual, expected)


# Each function transforms the features `x`, the predictions `y` and the errors.
DEGENERATE_DATA = {
    "no features": lambda x, y, errors: (x[:, :0], y, errors),
    "zero errors": lambda x, y, errors: (x, y, 0 * errors),
    "one nonzero error": lambda x, y, errors: (x, y, errors * (errors == errors.max())),
    "constant": lambda x, y, errors: (0 * x, 0 * y, 1 + 0 * errors),
    "one row": lambda x, y, errors: (x[:1], y[:1], errors[:1]),
    "missing values": lambda x, y, errors: (np.where(x > [0.5, 0, 2], np.nan, x), y, errors),
    "scaled by 1e100": lambda x, y, errors: (1e100 * x, 1e100 * y, 1e100 * errors),
    "scaled by 1e-100": lambda x, y, errors: (1e-100 * x, 1e-100 * y, 1e-100 * errors),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scenario", DEGENERATE_DATA)
def test_scales_are_positive_and_finite_when_extrapolating_from_degenerate_data(rng, scenario):
    data = generate_heteroscedastic_data(rng, 80)
    features, predictions, errors = DEGENERATE_DATA[scenario](*data)
    predict = fit_predictor(features, predictions, errors)
    for factor in (1, -1e30):
        scales = predict(factor * features, factor * predictions)
        assert scales.shape == predictions.shape
        assert np.all((scales > 0) & np.isfinite(scales))


def test_jax_jit_matches_numpy(masked_field):
    jax = pytest.importorskip("jax")
    predict, *arguments = masked_field
    assert np.allclose(jax.jit(predict)(*arguments), predict(*arguments), rtol=1e-3)


@pytest.mark.exporters
def test_pytorch_matches_numpy(masked_field):
    torch = pytest.importorskip("torch")
    predict, *arguments = masked_field
    assert np.allclose(predict(*map(torch.tensor, arguments)).numpy(), predict(*arguments))


def test_onnx_matches_numpy(masked_field):
    ndx, onnxruntime = pytest.importorskip("ndonnx"), pytest.importorskip("onnxruntime")
    predict, *arguments = masked_field
    feeds = dict(zip(["features", "predictions"], arguments, strict=True))
    graph_inputs = {
        name: ndx.argument(shape=("N", array.shape[1]), dtype=ndx.float64)
        for name, array in feeds.items()
    }
    graph = ndx.build(graph_inputs, {"scales": predict(*graph_inputs.values())})
    (scales,) = onnxruntime.InferenceSession(graph.SerializeToString()).run(None, feeds)
    assert np.allclose(scales, predict(*arguments))
