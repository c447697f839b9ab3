"""LightGBM's and XGBoost's boosters get their columns by name, in memory and from native files."""

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.linear_model import LinearRegression

from pytest_conformal import certify
from pytest_conformal.cli import main
from pytest_conformal.models.boosters import load_booster
from pytest_conformal.models.outputs import OutputLayout
from pytest_conformal.models.python_model import build_loaded_predictor, build_object_predictor
from support import raises_code

lightgbm, xgboost = pytest.importorskip("lightgbm"), pytest.importorskip("xgboost")

ONE_OUTPUT = OutputLayout(("y",))
FILE_NAMES = ["model.txt", "model.json", "model.ubj"]
FEATURE_NAMES = ["x", "mode", "heating power", "coil"]


@pytest.fixture
def frame(rng):
    frame = pd.DataFrame({name: rng.random(1500).round(6) for name in ("x", "heating power")})
    frame["mode"] = pd.Categorical(rng.choice(["L", "H", "1.10"], 1500), ["L", "H", "1.10"])
    frame["coil"] = pd.Categorical(rng.choice([20, 3, 7], 1500))
    signal = 80 * frame["heating power"] + 9 * frame["mode"].cat.codes + 7 * frame.coil.cat.codes
    return frame.assign(y=signal + frame.x + rng.normal(0, 3, 1500))


def train_booster(file_name, features, labels):
    """Return the booster, and its own predictions for `features`."""
    if file_name.endswith(".txt"):
        options = {"verbose": -1, "num_threads": 1, "num_leaves": 8}
        booster = lightgbm.train(options, lightgbm.Dataset(features, labels), 40)
        return booster, booster.predict(features)
    matrix = xgboost.DMatrix(features, labels, enable_categorical=True)
    booster = xgboost.train({"nthread": 1, "max_depth": 2}, matrix, 20)
    return booster, booster.predict(matrix)


def predict_from_file(path, inputs):
    return build_loaded_predictor(*load_booster(path), ONE_OUTPUT, None).predict(inputs)["y"]


@pytest.mark.parametrize("coil_type", [float, str])
@pytest.mark.parametrize("file_name", FILE_NAMES)
def test_booster_gets_columns_by_name(frame, tmp_path, file_name, coil_type):
    booster, expected = train_booster(file_name, frame[FEATURE_NAMES], frame.y)
    booster.save_model(tmp_path / file_name)
    row_mask = (frame["mode"] != "H") & (frame.coil != 3)  # so that a batch lacks categories
    rows = frame[row_mask].astype({"mode": object, "coil": coil_type})
    inputs = {name: rows[name].to_numpy() for name in reversed(FEATURE_NAMES)}
    in_memory = build_object_predictor(booster, ONE_OUTPUT).predict(inputs)["y"]
    np.testing.assert_array_equal(in_memory, expected[row_mask])
    np.testing.assert_array_equal(predict_from_file(tmp_path / file_name, inputs), in_memory)
    del inputs["x"]
    with raises_code("model-input-names"):
        build_object_predictor(booster, ONE_OUTPUT).predict(inputs)


@pytest.mark.parametrize("file_name", FILE_NAMES[:2])
def test_booster_without_names_gets_columns_by_position(frame, file_name):
    inputs = {name: frame[name].to_numpy() for name in ("heating power", "x")}
    booster, expected = train_booster(file_name, np.column_stack([*inputs.values()]), frame.y)
    actual = build_object_predictor(booster, ONE_OUTPUT).predict(inputs)["y"]
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_array_argument_follows_the_order_of_the_feature_names(frame):
    features = frame[["x", "heating power"]]
    model = LinearRegression().fit(features, frame.y)
    inputs = {name: frame[name].to_numpy() for name in reversed(features.columns)}
    actual = build_object_predictor(model, ONE_OUTPUT, "array").predict(inputs)["y"]
    np.testing.assert_allclose(actual, model.predict(features))


def test_file_of_an_early_stopped_estimator_predicts_with_its_best_iteration(frame, tmp_path):
    features = frame[["x", "heating power"]]
    model = xgboost.XGBRegressor(early_stopping_rounds=3, n_jobs=1)
    model.fit(features[:99], frame.y[:99], eval_set=[(features[99:], frame.y[99:])], verbose=False)
    model.save_model(tmp_path / "model.json")
    assert model.best_iteration + 1 < model.get_booster().num_boosted_rounds()
    actual = predict_from_file(tmp_path / "model.json", {n: frame[n].to_numpy() for n in features})
    np.testing.assert_array_equal(actual, model.predict(features))


@pytest.mark.parametrize("kept_fraction", [0, 0.5, 0.99])
@pytest.mark.parametrize("file_name", FILE_NAMES)
def test_truncated_file_is_an_error(frame, tmp_path, file_name, kept_fraction):
    path = tmp_path / file_name
    train_booster(file_name, frame[FEATURE_NAMES], frame.y)[0].save_model(path)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with raises_code("model-load-failed"):
        load_booster(path)


def test_lightgbm_file_may_have_windows_line_endings(frame, tmp_path):
    booster, expected = train_booster("model.txt", frame[["x"]], frame.y)
    (tmp_path / "model.txt").write_text(booster.model_to_string(), newline="\r\n")
    actual = predict_from_file(tmp_path / "model.txt", {"x": frame.x.to_numpy()})
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("file_name", FILE_NAMES[::2])
def test_init_writes_a_spec_for_a_native_file(frame, tmp_path, monkeypatch, capsys, file_name):
    monkeypatch.chdir(tmp_path)
    train_booster(file_name, frame[FEATURE_NAMES][:500], frame.y[:500])[0].save_model(file_name)
    frame[500:1000].to_csv("calibration.csv", index=False)
    frame[1000:].to_feather("test.feather")
    tables = ["--calibration", "calibration.csv", "--test", "test.feather"]
    assert main(["init", "--model", file_name, *tables]) == 0
    assert ("lightgbm==" if file_name.endswith(".txt") else "xgboost") in capsys.readouterr().out
    (spec_path,) = tmp_path.glob("specs/*.yaml")
    assert yaml.safe_load(spec_path.read_text())["model"] == {"booster": f"../{file_name}"}
    assert certify(spec_path).record.parsed.model.kind == "booster"
